"""What a state says of the columns that it was fitted on, for the warnings about doubtful keys."""

from collections.abc import Hashable

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import MISSING
from gpu_mte.data.column import FLOAT
from gpu_mte.data.doubts.watches import Look, Trained, Watches
from gpu_mte.encoding.keys.base import Coder, Key
from gpu_mte.encoding.state import State
from gpu_mte.errors import DataWarning, warn

MEASUREMENT_VALUES, MEASUREMENT_SHARE = 30, 0.9
"""A column of fractions is a measurement if it has this many distinct values, and this many for each row."""


class WatchedCoder:
    """A context that gives a coder for new rows. Afterwards, each column that looks like a mistake gets its warning."""

    __slots__ = ("_coder", "_look")

    def __init__(self, coder: Coder, watches: Watches, n_rows: int) -> None:
        self._coder, self._look = coder, Look(watches, n_rows)
        coder.watch = self._look.see

    def __enter__(self) -> Coder:
        return self._coder

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._look.report()


def watches_for(state: State, warned: set[Hashable]) -> Watches:
    """Only plain columns are watched: a new bin, year or combination is no mistake."""
    columns = {
        key.column: Trained(state.codebooks[key], _counts(state, key), state.settings.fixed_categories)
        for key in state.schema.plain_keys
    }
    return Watches(columns, _counts(state, None), state.n_rows, warned)


def warn_of_measurements(state: State) -> None:
    for key in () if state.settings.fixed_categories else state.schema.plain_keys:
        vocabulary = state.codebooks[key]
        if vocabulary.type != FLOAT or len(vocabulary) < MEASUREMENT_VALUES or state.n_rows is None:
            continue
        gaps = float(_counts(state, key)[MISSING] / _counts(state, None)[0]) if vocabulary.has_missing else 0
        n_rows = round(state.n_rows * (1 - gaps))
        # Whole numbers are ids that a gap has turned into floats.
        if len(vocabulary) >= MEASUREMENT_SHARE * n_rows and _has_fractions(vocabulary.values):
            warn(
                f"Column {key.column!r} has {len(vocabulary):,} distinct fractional values in {n_rows:,} rows, so it "
                "looks like a measurement, and nearly every row will get the prior. Encode ranges of it with "
                f"Bins({key.column!r}, 20), or leave it out of columns.",
                DataWarning,
            )


def _counts(state: State, key: Key | None) -> Array:
    """Of a key or of all rows, with those that a history holds back."""
    sums = state.overall if key is None else state.sums[key]
    if state.history is None:
        return sums.counts
    codes = np.zeros(len(state.history.rows), dtype=int) if sums.waiting is None else to_host(sums.waiting)
    return to_host(sums.counts) + np.bincount(codes, to_host(state.history.rows.weights), len(sums.counts))


def _has_fractions(values: Array) -> bool:
    sample = to_host(values[:: 1 + len(values) // 100])
    return bool((sample.round() != sample).any())
