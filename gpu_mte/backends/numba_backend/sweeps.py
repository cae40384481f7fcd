"""One pass through rows in order of time, for all half-lives at once.

Fading every sum at every step would take two exponentials a row and half-life. Instead later rows *grow*: time is cut
into epochs, a row weighs `2 ** (half-lives since its epoch began)`, and a reader divides by its own growth. That is
worked out once for all keys. Only a cell that was last changed in another epoch is rescaled.

A cell is a row of a table. It begins with the start of its epoch. An empty array stands for None, so that each loop is
compiled only once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, CACHED, frozen, helper, kernel, prefetch
from gpu_mte.backends.protocol import UNKNOWN, Response
from gpu_mte.backends.threads import Threads, blocks

HALF_LIVES_IN_EPOCH = 128

_COUNT, _LATEST, _RECENT = 1, 2, 3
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
    def __init__(self, rates: Sequence[float], threads: Threads) -> None:
        """`rates` are in half-lives per tick, and 0 for no fading."""
        self.rates, self._threads = frozen(np.array(rates, dtype="float64")), threads
        # A power of two makes the start of an epoch exact.
        self.epoch = 2.0 ** math.floor(math.log2(HALF_LIVES_IN_EPOCH / max(*rates, 1e-300)))
        once = self.moments(np.zeros(1))  # Loads or compiles the loops now, while `auto` can still choose otherwise.
        self.of_labels(None, 1, once, Response(once.times)).sums_at(1, [0.0] * len(rates))
        self.of_rows(np.zeros(1, dtype="int32"), 1, once, None).activity_at(1, 0.0)

    def moments(self, times: Array) -> Moments:
        growth = np.empty((len(self.rates), len(times)))

        def grow(rows: slice) -> None:
            since = times[rows] - np.floor(times[rows] / self.epoch) * self.epoch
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


class LabelSweep:
    """Adds labels to their codes' cells, in order, and to a last cell for all rows.

    For each half-life a cell has a weight and a sum for each target column. Without codes there is only that last
    cell, which may have the spread of numbers too. No call may go back before the labels that an earlier one added.
    """

    def __init__(
        self, sweeps: Sweeps, codes: Array | None, size: int, moments: Moments, labels: Response, with_spread: bool
    ) -> None:
        self._sweeps, self._n_added, self._width = sweeps, 0, labels.width
        self._n_channels = 1 + labels.width + with_spread
        self._table = np.zeros((1 if codes is None else size + 1, 1 + len(sweeps.rates) * self._n_channels))
        values = (_NO_NUMBERS, frozen(labels.values)) if labels.n_classes else (frozen(labels.values), _NO_CODES)
        self._labels = _or(codes, _NO_CODES), *moments, *values, _or(labels.weights, _NO_NUMBERS)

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
        reading = _reading(readers, rows)
        smoothing = first_used, frozen(strengths).reshape(-1), _or(toward, frozen(_NO_COLUMNS))
        self._run(0, *reading, *smoothing, out, _NO_FLAGS if is_known is None else is_known)

    def sums_at(self, stop: int, times: Sequence[float], codes: Array | None = None) -> Array:
        """(half-lives, codes, channels) of the first `stop` labels, weighed as of a time for each half-life."""
        self._run(stop, *_NO_READING, 0, _NO_NUMBERS, frozen(_NO_COLUMNS), _NO_COLUMNS, _NO_FLAGS)
        cells = self._table[: max(1, len(self._table) - 1)] if codes is None else self._table[codes]
        return _faded(cells, 1, self._n_channels, self._sweeps.rates, times)

    def _run(self, stop: int, *reading: Any) -> None:
        shape = self._table, self._sweeps.rates, self._sweeps.epoch, self._width, self._n_channels
        self._n_added = _sweep_labels(*shape, *self._labels, self._n_added, stop, *reading)


class RowSweep:
    """Likewise for rows, targets aside. A cell has their weight, the latest time, and the weight by each half-life."""

    def __init__(self, sweeps: Sweeps, codes: Array, size: int, moments: Moments, weights: Array | None) -> None:
        self._sweeps, self._n_added = sweeps, 0
        self._table = np.zeros((size, _RECENT + len(sweeps.rates)))
        self._table[:, _LATEST] = np.nan
        self._rows = frozen(codes), *moments, _or(weights, _NO_NUMBERS)

    def write_activity(
        self, readers: Readers, rows: slice, times: Array, tick: float, outs: Sequence[Array | None]
    ) -> None:
        """`outs` are for the count, the recent counts and the time since the latest row, as (columns, rows).

        That time goes by the readers' own `times`, and is in units of which a tick has `tick`.
        """
        self._run(
            0, *_reading(readers, rows), frozen(times), tick, *(_NO_COLUMNS if out is None else out for out in outs)
        )

    def activity_at(self, stop: int, time: float) -> tuple[Array, Array, Array]:
        """Each code's count, recent counts and idle ticks, of the first `stop` rows and as of `time`."""
        self._run(stop, *_NO_READING, _NO_NUMBERS, 1.0, _NO_COLUMNS, _NO_COLUMNS, _NO_COLUMNS)
        table, rates = self._table, self._sweeps.rates
        recent = _faded(table, _RECENT, 1, rates, [time] * len(rates))[..., 0]
        return table[:, _COUNT].copy(), recent, time - table[:, _LATEST]

    def _run(self, stop: int, *reading: Any) -> None:
        shape = self._table, self._sweeps.rates, self._sweeps.epoch
        self._n_added = _sweep_rows(*shape, *self._rows, self._n_added, stop, *reading)


def _or(array: Array | None, empty: Array) -> Array:
    return empty if array is None else frozen(array)


def _reading(readers: Readers, rows: slice) -> tuple[Any, ...]:
    codes, cutoffs, usable = readers
    return frozen(codes), *cutoffs, _or(usable, _NO_INTEGERS), rows.start, rows.stop


def _faded(cells: Array, first: int, n_channels: int, rates: Array, times: Sequence[float]) -> Array:
    out = np.empty((len(rates), len(cells), n_channels))
    _copy_faded(cells, first, rates, np.array(times, dtype="float64"), np.full((len(rates), 2), np.nan), out)
    return out


@helper
def _fade(ticks: float, rate: float) -> Any:
    return np.exp2(-ticks * rate)


@helper
def _enter_epoch(table: Array, cell: int, first: int, n_channels: int, rates: Array, epoch: float) -> None:
    """Rescale a cell that is about to take a row of a later epoch."""
    for h in range(len(rates)):
        at = np.uint64(first + h * n_channels)
        if table[cell, at] > 0:
            kept = _fade(epoch - table[cell, 0], rates[h])
            for channel in range(at, at + np.uint64(n_channels)):
                table[cell, channel] *= kept
    table[cell, 0] = epoch


@helper
def _add_label(
    table: Array, cell: int, rates: Array, n_channels: int, has_spread: bool, epoch: float, growth: Array, row: int,
    weight: float, channel: int, value: float,
) -> None:  # fmt: skip
    if epoch > table[cell, 0]:
        _enter_epoch(table, cell, 1, n_channels, rates, epoch)
    behind, at, h = table[cell, 0] - epoch, np.uint64(1), np.uint64(0)
    while h < len(rates):
        grown = weight * growth[h, row]
        if behind:
            grown *= _fade(behind, rates[h])
        n = table[cell, at]
        if has_spread and n > 0:
            distance = value - table[cell, at + np.uint64(1)] / n
            table[cell, at + np.uint64(2)] += grown * (n / (n + grown)) * distance * distance
        table[cell, at] = n + grown
        table[cell, at + channel] += grown * value
        at += np.uint64(n_channels)
        h += np.uint64(1)


@kernel
def _sweep_labels(
    table: Array, rates: Array, epoch_length: float, width: int, n_channels: int,
    codes: Array, times: Array, growth: Array, numbers: Array, classes: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    first_used: int, strengths: Array, toward: Array, out: Array, is_known: Array,
) -> int:  # fmt: skip
    """Serves the readers from `start` to `stop`, then adds labels up to `last`. Returns how many are added by then."""
    one, overall, stride = np.uint64(1), np.uint64(len(table) - 1), table.shape[1]
    has_spread, per_tick = n_channels > 1 + width, 1 / epoch_length
    last_ahead = len(times) - AHEAD if table.size * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        while n_added < (last if reader == stop else usable[row] if len(usable) else reader):
            label = np.uint64(n_added)
            if n_added < last_ahead:
                ahead = codes[label + np.uint64(AHEAD)] * stride
                prefetch(table, ahead)
                prefetch(table, ahead + stride - 1)
            n_added += 1
            weight = weights[label] if len(weights) else 1.0
            if weight > 0:
                epoch = np.floor(times[label] * per_tick) * epoch_length
                channel, value = (np.uint64(classes[label]) + one, 1.0) if len(classes) else (one, numbers[label])
                _add_label(table, overall, rates, n_channels, has_spread, epoch, growth, label, weight, channel, value)
                if len(codes):
                    cell = np.uint64(codes[label])
                    _add_label(table, cell, rates, n_channels, False, epoch, growth, label, weight, channel, value)
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            ahead = readers[row + np.uint64(AHEAD)] * stride
            prefetch(table, ahead)
            prefetch(table, ahead + stride - 1)
        cell, is_used = np.uint64(readers[row]), readers[row] >= first_used
        behind = np.floor(cutoffs[row] * per_tick) * epoch_length - table[cell, 0]
        at, h, column = one, np.uint64(0), np.uint64(0)
        while h < len(rates):
            share = is_used / read_growth[h, row]
            if behind > 0 and table[cell, at] > 0:
                share *= _fade(behind, rates[h])
            n, k = table[cell, at] * share, one
            if len(is_known):
                is_known[h, row] = n > 0
            while k <= width:
                if len(toward):
                    prior = toward[column, row if toward.shape[1] > 1 else np.uint64(0)]
                else:
                    prior = table[overall, at + k] / table[overall, at]
                mean = (table[cell, at + k] * share + strengths[column] * prior) / (n + strengths[column])
                out[column, row] = mean if n > 0 else prior
                k += one
                column += one
            at += np.uint64(n_channels)
            h += one
    return n_added


@kernel
def _sweep_rows(
    table: Array, rates: Array, epoch_length: float,
    codes: Array, times: Array, growth: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    read_times: Array, tick: float, count: Array, recent: Array, idle: Array,
) -> int:  # fmt: skip
    """As `_sweep_labels`."""
    one, stride, per_tick = np.uint64(1), table.shape[1], 1 / epoch_length
    last_ahead = len(times) - AHEAD if table.size * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        while n_added < (last if reader == stop else usable[row] if len(usable) else reader):
            other = np.uint64(n_added)
            if n_added < last_ahead:
                ahead = codes[other + np.uint64(AHEAD)] * stride
                prefetch(table, ahead)
                prefetch(table, ahead + stride - 1)
            n_added += 1
            cell, time, weight = np.uint64(codes[other]), times[other], weights[other] if len(weights) else 1.0
            if codes[other] == UNKNOWN:
                continue
            epoch = np.floor(time * per_tick) * epoch_length
            if epoch > table[cell, 0]:
                _enter_epoch(table, cell, _RECENT, 1, rates, epoch)
            table[cell, _COUNT] += weight
            table[cell, _LATEST] = table[cell, _LATEST] if table[cell, _LATEST] > time else time
            behind, h = table[cell, 0] - epoch, np.uint64(0)
            while h < len(rates):
                grown = weight * growth[h, other]
                if behind:
                    grown *= _fade(behind, rates[h])
                table[cell, h + np.uint64(_RECENT)] += grown
                h += one
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            ahead = readers[row + np.uint64(AHEAD)] * stride
            prefetch(table, ahead)
            prefetch(table, ahead + stride - 1)
        cell = np.uint64(readers[row])
        if len(count):
            count[0, row] = table[cell, _COUNT]
        if len(idle):
            idle[0, row] = (read_times[row] - table[cell, _LATEST]) * tick
        behind, h = np.floor(cutoffs[row] * per_tick) * epoch_length - table[cell, 0], np.uint64(0)
        while h < len(recent):
            value = table[cell, h + np.uint64(_RECENT)] / read_growth[h, row]
            if behind > 0 and value > 0:
                value *= _fade(behind, rates[h])
            recent[h, row] = value
            h += one
    return n_added


@kernel
def _copy_faded(cells: Array, first: int, rates: Array, times: Array, latest: Array, out: Array) -> None:
    """`latest` is scratch: for each half-life an epoch and its factor, which the next cell most likely shares."""
    n_channels = np.uint64(out.shape[2])
    for cell in range(np.uint64(len(cells))):
        at, h = np.uint64(first), np.uint64(0)
        while h < len(rates):
            if cells[cell, 0] != latest[h, 0] and cells[cell, at] > 0:
                latest[h, 0], latest[h, 1] = cells[cell, 0], _fade(times[h] - cells[cell, 0], rates[h])
            factor, channel = latest[h, 1] if cells[cell, at] > 0 else 0.0, np.uint64(0)
            while channel < n_channels:
                out[h, cell, channel] = cells[cell, at + channel] * factor
                channel += np.uint64(1)
            at += n_channels
            h += np.uint64(1)
