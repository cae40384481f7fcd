"""How strongly categories are shrunk. `backends/likelihood.py` has the search behind `smooth="bayes"`."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend
from gpu_mte.encoding.accumulators.spread import squares
from gpu_mte.encoding.accumulators.summary import Summary

STRENGTH_WITHOUT_PAST = 1.0


class Centre(NamedTuple):
    """(folds, width): the mean of all rows taken together, and their total squared distance from it."""

    mean: Array
    squares: Array

    @classmethod
    def of(cls, overall: Summary, target_type: str, backend: Backend) -> "Centre":
        return cls(backend.asarray(overall.mean[0]), backend.asarray(squares(overall, target_type)[0]))


def choose_strength(
    smooth: float | str,
    summaries: Iterable[tuple[Summary, Summary]],
    shape: tuple[int, int],
    target_type: str,
    backend: Backend,
) -> Array | None:
    """The strength for each fold and target column, or None for "auto", where each category has its own.

    `summaries` is read only for "bayes". It gives, for one or more folds at a time, the (codes, folds) summary
    of the categories and the (1, folds) summary of the same rows taken together.
    """
    if smooth != "bayes":
        return None if smooth == "auto" else backend.xp.full(shape, smooth)
    profiles, spreads = [], []
    for categories, overall in summaries:
        centre = Centre.of(overall, target_type, backend)
        profiles.append(backend.size_profile(categories.sums, centre.mean))
        spreads.append(centre.squares)
    return backend.likeliest_strength(backend.xp.concatenate(profiles), backend.xp.concatenate(spreads))


def strength_of_absent_class(overall: Summary, backend: Backend) -> Array:
    """(1, 1): the "bayes" strength of a class that none of these rows have."""
    no_rows = Summary(backend.xp.concatenate([overall.n, 0 * overall.n], axis=-1))
    return choose_strength("bayes", [(no_rows, no_rows)], (1, 1), "binary", backend)
