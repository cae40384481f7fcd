"""What a row may know. A scheme or a fitted state supplies it, and a statistic turns it into a number."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.accumulators import Summary, divide, squares, take_cells

STRONGEST_FOR_SPREADS = 10.0
FADED_AWAY = 1e-8
"""With a half-life, "auto" gives the prior to a category of less weight than this, whose variance is rounding error."""


@dataclass(frozen=True)
class Baseline:
    """What all the usable rows say of a target, whatever their key: one entry per fold, or one per row."""

    summary: Summary
    by_row: bool
    fixed_prior: Array | None
    target_type: str
    smooth: float | str
    fades: bool = False
    starts_uniform: bool = True

    @cached_property
    def prior(self) -> Array:
        if self.fixed_prior is not None:
            return namespace(self.summary.sums).zeros(self.summary.sums[..., 1:].shape) + self.fixed_prior
        # Before any label is usable, all classes are equally likely. Nothing can be said of an amount.
        n_classes = 2 if self.target_type == "binary" else self.summary.sums.shape[-1] - 1
        is_uniform = self.starts_uniform and self.target_type != "continuous"
        return self.where_known(self.summary.mean, 1 / n_classes if is_uniform else float("nan"))

    @cached_property
    def variance(self) -> Array:
        return divide(squares(self.summary, self.target_type), self.summary.n)

    def where_known(self, values: Array, otherwise: Array) -> Array:
        return namespace(values).where(self.summary.n > 0, values, otherwise)


@dataclass(frozen=True)
class Evidence:
    """What each row may know about one target through one key."""

    table: Summary
    """(cells, folds), where a fold axis of length 1 serves every fold."""
    cells: Array | None
    """Each row's cell; None means its own number."""
    folds: Array | None
    baseline: Baseline
    strength: Array | None
    """(folds, width), or None for `smooth="auto"`."""

    @cached_property
    def rows(self) -> Summary:
        """Each row's own cell."""
        return self.table.map(self.by_row)

    @cached_property
    def is_known(self) -> Array:
        """(1, rows): whether a row's category has any weight that it may use."""
        if self.cells is not None and len(self.table.sums) > len(self.cells):
            return self.rows.n.T > 0
        return self.by_row(self.table.n > 0).T

    def by_row(self, table: Array) -> Array:
        """Each row's entry of a (cells, folds, any) array."""
        flat, n_folds = table.reshape(-1, table.shape[-1]), table.shape[1]
        if self.cells is None:
            return flat
        return flat.take(self.cells if n_folds == 1 else self.cells.astype("int64") * n_folds + self.folds, axis=0)

    def baseline_rows(self, values: Array) -> Array:
        """One of the baseline's arrays, in a shape that broadcasts against rows."""
        return values if self.baseline.by_row else self._by_fold(values)

    @cached_property
    def row_strength(self) -> Array:
        if self.strength is not None:
            return self._by_fold(self.strength)
        own_variance = divide(squares(self.rows, self.baseline.target_type), self.rows.n)
        strength = divide(own_variance, self.baseline_rows(self.baseline.variance))
        return strength + FADED_AWAY**2 / self.rows.n.clip(1e-100, None) if self.baseline.fades else strength

    @property
    def spread_strength(self) -> Array:
        """For spreads and quantiles, which can differ where the means that "bayes" goes by do not."""
        strength = self.row_strength
        return strength.clip(None, STRONGEST_FOR_SPREADS) if self.baseline.smooth == "bayes" else strength

    @property
    def suits_kernels(self) -> bool:
        """They take folds as bytes, and know "auto" only with a variance for each fold and without a half-life."""
        if self.strength is None and (self.baseline.fades or self.baseline.by_row):
            return False
        return self.folds is None or self.folds.dtype == "uint8"

    def _by_fold(self, values: Array) -> Array:
        return values if self.folds is None or len(values) == 1 else take_cells(values, self.folds)


class Activity(NamedTuple):
    """What each row may know about how often its key occurs, targets aside. What no statistic reads may be None."""

    count: Array = None  # type: ignore[assignment]
    """The number of the key's rows."""
    total: Array = None
    """That of all rows."""
    recent: Array = None
    """(half-lives, rows): `count`, faded."""
    idle: Array = None
    """The time since the key's latest row, in seconds for datetimes, or NaN."""

    def of_other_rows(self) -> "Activity":
        """For training rows, which must not count themselves, since a served row does not."""
        return self._replace(count=None if self.count is None else (self.count - 1).clip(0, None), total=self.total - 1)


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


def fewest_rows(min_count: float) -> float:
    """A little under it, so that ten weights of 0.1 make a row in whichever order they were added."""
    return min_count * (1 - 1e-9)


def without_rare(evidence: Evidence, min_count: float) -> tuple[Evidence, Array]:
    """The evidence with nothing left for the rows of rare categories, and a flag for each such row."""
    is_rare = evidence.rows.n < fewest_rows(min_count)
    table = evidence.rows.emptied(is_rare).map(lambda part: part[:, None])
    return replace(evidence, table=table, cells=None), is_rare[:, 0]
