"""One pass through rows in order of time, for all half-lives at once.

To fade every sum at every step takes two exponentials for each row, key and half-life. Here later rows *grow* instead.
Time is cut into epochs, a row weighs `2 ** (half-lives since its epoch began)`, and a reader divides by its own growth,
which all keys share. Only a cell that was last changed in another epoch is rescaled.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import frozen
from gpu_mte.backends.numba_backend.sweep_loops import COUNT, LATEST, RECENT, copy_faded, sweep_labels, sweep_rows
from gpu_mte.backends.protocol import Response
from gpu_mte.backends.threads import Threads, blocks

_HALF_LIVES_IN_EPOCH = 512
_EPOCHS_LOOKED_UP = 256

_NO_INTEGERS, _NO_CODES, _NO_NUMBERS = (frozen(np.empty(0, dtype)) for dtype in ("int64", "int32", "float64"))
_NO_COLUMNS, _NO_FLAGS = np.empty((0, 0)), np.empty((0, 0), dtype=bool)
_NO_READING = _NO_CODES, _NO_NUMBERS, frozen(_NO_COLUMNS), _NO_INTEGERS, 0, 0


class Moments(NamedTuple):
    times: Array
    """float64 ticks, from an origin that no row precedes."""
    growth: Array
    """(half-lives, rows)."""


Readers = tuple[Array, Moments, Array | None]
"""Their codes, their cut-offs, and how many of the sweep's rows each may use. None: as many as precede it."""


class Sweeps:
    LARGEST_SQUARES = 1e140
    """The total weight times the largest squared target must be under this, to leave room for growth in float64."""

    def __init__(self, rates: Sequence[float], labels: Sequence[Response], threads: Threads) -> None:
        """`rates` are in half-lives per tick, and 0 for no fading. `labels` are of the kinds that will be swept."""
        self.rates, self._threads = np.array(rates, dtype="float64"), threads
        # A power of two makes the start of an epoch exact.
        self._epoch = 2.0 ** math.floor(math.log2(_HALF_LIVES_IN_EPOCH / max(*rates, 1e-300)))
        spans = self.rates * self._epoch
        self.fading = (
            tuple(spans.tolist()),
            np.exp2(-np.outer(np.arange(_EPOCHS_LOOKED_UP), spans) / 2),
            1 / self._epoch,
        )
        once = self.moments(np.zeros(1))  # Loads or compiles the loops now, while `auto` can still choose otherwise.
        self.of_rows(_NO_CODES, 1, once, None).activity_at(0, 0.0)
        for own in labels:
            self.of_labels(None, 1, once, own.take(slice(0))).sums_at(0, [0.0] * len(rates))

    def moments(self, times: Array) -> Moments:
        growth = np.empty((len(self.rates), len(times)))

        def grow(rows: slice) -> None:
            since = times[rows] - np.floor(times[rows] / self._epoch) * self._epoch
            for rate, out in zip(self.rates, growth, strict=True):
                np.exp2(since * rate, out=out[rows])

        self._threads.map(grow, blocks(len(times), 2**15))
        return Moments(frozen(times), frozen(growth))

    def of_labels(
        self, codes: Array | None, size: int, moments: Moments, labels: Response, with_spread: bool = False
    ) -> "LabelSweep":
        return LabelSweep(self, codes, size, moments, labels, with_spread)

    def of_rows(self, codes: Array, size: int, moments: Moments, weights: Array | None) -> "RowSweep":
        return RowSweep(self, codes, size, moments, weights)

    def faded(
        self, cells: Array, first: int, n_channels: int, times: Sequence[float], margin: float, skips_empty: bool
    ) -> Array:
        """(half-lives, cells, channels), as of a time for each half-life that none of the cells' rows is later than."""
        epoch, out = float(min(times) // self._epoch), np.empty((len(self.rates), len(cells), n_channels))
        factors = np.exp2((epoch * self._epoch - np.array(times)) * self.rates) * margin
        return out[:, : max(1, copy_faded(cells, first, *self.fading[:2], epoch, factors, skips_empty, out))]


class LabelSweep:
    """Adds labels to their codes' cells, in order, and to a last cell for all rows.

    For each half-life a cell has a weight and a sum for each target column. Without codes there is only that last
    cell, which may have the spread of numbers too. No call may go back before the labels that an earlier one added.
    """

    def __init__(
        self, sweeps: Sweeps, codes: Array | None, size: int, moments: Moments, labels: Response, with_spread: bool
    ) -> None:
        self._sweeps, self._n_added, self._size, self._n_channels = sweeps, 0, size, 1 + labels.width + with_spread
        self._table = np.zeros((size + (codes is not None), 1 + len(sweeps.rates) * self._n_channels))
        self._codes = _or(codes, _NO_CODES)
        rows = self._codes, *moments, _as_swept(labels), _or(labels.weights, _NO_NUMBERS)
        self._fixed = self._table.reshape(-1), *sweeps.fading, labels.n_classes or None, with_spread, *rows

    def write_means(
        self,
        readers: Readers,
        rows: slice,
        first_used: int,
        strengths: Array,
        toward: Array | None,
        out: Array,
        is_known: Array | None,
    ) -> None:
        """Fill these readers' part of `out`, (half-lives * width, rows), and of `is_known`, (half-lives, rows).

        `strengths` is (half-lives, width). `toward` is like `out`, or the same for all rows. None is the mean of
        all usable labels.
        """
        smoothing = first_used, frozen(strengths).reshape(-1), _or(toward, frozen(_NO_COLUMNS))
        self._run(0, *_reading(readers, rows), *smoothing, out, _NO_FLAGS if is_known is None else is_known)

    def sums_at(self, stop: int, times: Sequence[float], margin: float = 1.0, only_used: bool = False) -> Array:
        """`Sweeps.faded` of the first `stop` labels, times `margin`: for each code, or for those that have a label."""
        self._run(stop, *_NO_READING, 0, _NO_NUMBERS, frozen(_NO_COLUMNS), _NO_COLUMNS, _NO_FLAGS)
        cells = self._table[: self._size]
        if only_used and 32 * stop < self._size:
            cells = cells.take(np.unique(self._codes[:stop]), axis=0)
        return self._sweeps.faded(cells, 1, self._n_channels, times, margin, only_used)

    def _run(self, stop: int, *reading: Any) -> None:
        self._n_added = sweep_labels(*self._fixed, self._n_added, stop, *reading)


class RowSweep:
    """Likewise for rows, targets aside. A cell has their weight, the latest time, and the weight by each half-life."""

    def __init__(self, sweeps: Sweeps, codes: Array, size: int, moments: Moments, weights: Array | None) -> None:
        self._sweeps, self._n_added = sweeps, 0
        self._table = np.zeros((size, RECENT + len(sweeps.rates)))
        self._table[:, LATEST] = np.nan
        self._fixed = self._table.reshape(-1), *sweeps.fading, frozen(codes), *moments, _or(weights, _NO_NUMBERS)

    def write_activity(
        self, readers: Readers, rows: slice, times: Array, tick: float, outs: Sequence[Array | None]
    ) -> None:
        """`outs` are for the count, the recent counts and the time since the latest row, as (columns, rows).

        That time goes by the readers' own `times`, and is in units of which a tick has `tick`.
        """
        columns = (_NO_COLUMNS if out is None else out for out in outs)
        self._run(0, *_reading(readers, rows), frozen(times), tick, *columns)

    def activity_at(self, stop: int, time: float) -> tuple[Array, Array, Array]:
        """Each code's count, recent counts and idle ticks, of the first `stop` rows and as of `time`."""
        self._run(stop, *_NO_READING, _NO_NUMBERS, 1.0, _NO_COLUMNS, _NO_COLUMNS, _NO_COLUMNS)
        recent = self._sweeps.faded(self._table, RECENT, 1, [time] * len(self._sweeps.rates), 1.0, False)[..., 0]
        return self._table[:, COUNT].copy(), recent, time - self._table[:, LATEST]

    def _run(self, stop: int, *reading: Any) -> None:
        self._n_added = sweep_rows(*self._fixed, self._n_added, stop, *reading)


def _as_swept(labels: Response) -> Array:
    """One type for numbers spares a compilation."""
    return frozen(labels.values if labels.n_classes else labels.values.astype("float64", copy=False))


def _or(array: Array | None, empty: Array) -> Array:
    return empty if array is None else frozen(array)


def _reading(readers: Readers, rows: slice) -> tuple[Any, ...]:
    codes, cutoffs, usable = readers
    return frozen(codes), *cutoffs, _or(usable, _NO_INTEGERS), rows.start, rows.stop
