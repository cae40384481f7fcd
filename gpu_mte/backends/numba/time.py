"""Sweeps through rows in order of time: means under all half-lives at once, and running quantiles.

To fade every sum at every step takes two exponentials for each row, key and half-life. Here later rows *grow* instead.
Time is cut into epochs, a row weighs `2 ** (half-lives since its epoch began)`, and a reader divides by its own growth,
which all keys share. Only a cell that was last changed in another epoch is rescaled.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, CACHED, frozen, helper, kernel, prefetch
from gpu_mte.backends.numpy import time as reference
from gpu_mte.backends.threads import Threads, blocks
from gpu_mte.backends.types import UNKNOWN, Response, Window

_HALF_LIVES_IN_EPOCH = 512
_EPOCHS_LOOKED_UP = 256
_NO_INTEGERS, _NO_CODES, _NO_NUMBERS = (frozen(np.empty(0, dtype)) for dtype in ("int64", "int32", "float64"))
_NO_COLUMNS, _NO_FLAGS = np.empty((0, 0)), np.empty((0, 0), dtype=bool)
_NO_READING = _NO_CODES, _NO_NUMBERS, frozen(_NO_COLUMNS), _NO_INTEGERS, 0, 0


class Growth(NamedTuple):
    times: Array
    """float64 ticks, from an origin that no row precedes."""
    growth: Array
    """(half-lives, rows)."""


Readers = tuple[Array, Growth, Array | None]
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

    def moments(self, times: Array) -> Growth:
        growth = np.empty((len(self.rates), len(times)))

        def grow(rows: slice) -> None:
            since = times[rows] - np.floor(times[rows] / self._epoch) * self._epoch
            for rate, out in zip(self.rates, growth, strict=True):
                np.exp2(since * rate, out=out[rows])

        self._threads.map(grow, blocks(len(times), 2**15))
        return Growth(frozen(times), frozen(growth))

    def of_labels(
        self, codes: Array | None, size: int, moments: Growth, labels: Response, with_spread: bool = False
    ) -> "LabelSweep":
        return LabelSweep(self, codes, size, moments, labels, with_spread)

    def of_rows(self, codes: Array, size: int, moments: Growth, weights: Array | None) -> "RowSweep":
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
        self, sweeps: Sweeps, codes: Array | None, size: int, moments: Growth, labels: Response, with_spread: bool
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

    def __init__(self, sweeps: Sweeps, codes: Array, size: int, moments: Growth, weights: Array | None) -> None:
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


def sweeps(backend: Backend, rates: Sequence[float], labels: Sequence[Response], n_keys: int) -> Any:
    return Sweeps(rates, labels, backend.threads)


# The loops. Tables are flat, and a cell begins with the number of its epoch. An empty array stands for None, so that a
# loop is compiled once for each number of half-lives. `spans` is the length of an epoch in each half-life, as a tuple
# for the compiler to unroll.

COUNT, LATEST, RECENT = 1, 2, 3
"""The places in a cell of `sweep_rows`."""
_1, _AHEAD, _COUNT, _LATEST, _RECENT = map(np.uint64, (1, AHEAD, COUNT, LATEST, RECENT))


@helper
def _root_of_fade(n_epochs: float, h: int, spans: Any, roots: Array) -> Any:
    """To be applied twice: the whole factor could round to zero where the faded sum does not."""
    return roots[np.uint64(n_epochs), h] if n_epochs < len(roots) else np.exp2(-n_epochs * spans[h] / 2)


@helper
def _enter_epoch(table: Array, cell: Any, first: Any, n_channels: Any, spans: Any, roots: Array, epoch: float) -> None:
    """Rescale a cell that is about to take a row of a later epoch."""
    at = cell + first
    for h in range(len(spans)):
        root, stop = _root_of_fade(epoch - table[cell], h, spans, roots), at + n_channels
        while at < stop:
            table[at] = table[at] * root * root
            at += _1
    table[cell] = epoch


@helper
def _add_label(
    table: Array, cell: Any, n_channels: Any, spans: Any, roots: Array, epoch: float, growth: Array, row: Any,
    weight: float, channel: Any, value: float, has_spread: bool,
) -> None:  # fmt: skip
    if epoch > table[cell]:
        _enter_epoch(table, cell, _1, n_channels, spans, roots, epoch)
    behind, at = table[cell] - epoch, cell + _1
    for h in range(len(spans)):
        grown = weight * growth[h, row]
        if behind:
            root = _root_of_fade(behind, h, spans, roots)
            grown = grown * root * root
        n = table[at]
        if has_spread and n > 0:
            distance = value - table[at + _1] / n
            table[at + _1 + _1] += grown * (n / (n + grown)) * distance * distance
        table[at] = n + grown
        table[at + channel] += grown * value
        at += n_channels


@helper
def _fetch(table: Array, code: Any, stride: Any) -> None:
    prefetch(table, np.uint64(code) * stride)
    prefetch(table, np.uint64(code) * stride + stride - _1)


@kernel
def sweep_labels(
    table: Array, spans: Any, roots: Array, epochs_per_tick: float, n_classes: int | None, has_spread: bool,
    codes: Array, times: Array, growth: Array, labels: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    first_used: int, strengths: Array, toward: Array, out: Array, is_known: Array,
) -> int:  # fmt: skip
    """Serves the readers from `start` to `stop`, then adds labels up to `last`. Returns how many are added by then."""
    width = _1 if n_classes is None else np.uint64(n_classes)
    n_channels = _1 + width + np.uint64(has_spread)
    stride = _1 + np.uint64(len(spans)) * n_channels
    overall, last_ahead = np.uint64(len(table)) - stride, len(codes) - AHEAD if len(table) * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        goal = last if reader == stop else usable[row] if len(usable) else reader
        while n_added < goal:
            other = np.uint64(n_added)
            if n_added < last_ahead:
                _fetch(table, codes[other + _AHEAD], stride)
            n_added += 1
            weight = weights[other] if len(weights) else 1.0
            if weight > 0:
                epoch = np.floor(times[other] * epochs_per_tick)
                channel = _1 if n_classes is None else _1 + np.uint64(labels[other])
                value = np.float64(labels[other]) if n_classes is None else 1.0
                label = epoch, growth, other, weight, channel, value
                _add_label(table, overall, n_channels, spans, roots, *label, has_spread)
                if len(codes):
                    _add_label(table, np.uint64(codes[other]) * stride, n_channels, spans, roots, *label, False)
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            _fetch(table, readers[row + _AHEAD], stride)
        cell, used = np.uint64(readers[row]) * stride, np.float64(readers[row] >= first_used)
        behind, at, column = np.floor(cutoffs[row] * epochs_per_tick) - table[cell], _1, np.uint64(0)
        for h in range(len(spans)):
            root, grown = used * _root_of_fade(behind, h, spans, roots) if behind > 0 else used, read_growth[h, row]
            n = table[cell + at] * root * root
            has_rows = n * 2.0**600 > grown * 2.0**-475  # Whether `n / grown` would round to more than zero.
            if len(is_known):
                is_known[h, row] = has_rows
            k = _1
            while k <= width:
                if len(toward):
                    prior = toward[column, row if toward.shape[1] > 1 else np.uint64(0)]
                else:
                    prior = table[overall + at + k] / table[overall + at]
                strength = strengths[column] * grown
                mean = (table[cell + at + k] * root * root + strength * prior) / (n + strength)
                out[column, row] = mean if has_rows else prior
                k += _1
                column += _1
            at += n_channels
    return n_added


@kernel
def sweep_rows(
    table: Array, spans: Any, roots: Array, epochs_per_tick: float,
    codes: Array, times: Array, growth: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    read_times: Array, tick: float, count: Array, recent: Array, idle: Array,
) -> int:  # fmt: skip
    """As `sweep_labels`."""
    stride = _RECENT + np.uint64(len(spans))
    last_ahead = len(codes) - AHEAD if len(table) * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        goal = last if reader == stop else usable[row] if len(usable) else reader
        while n_added < goal:
            other = np.uint64(n_added)
            if n_added < last_ahead:
                _fetch(table, codes[other + _AHEAD], stride)
            n_added += 1
            if codes[other] == UNKNOWN:
                continue
            cell, time, weight = np.uint64(codes[other]) * stride, times[other], weights[other] if len(weights) else 1.0
            epoch = np.floor(time * epochs_per_tick)
            if epoch > table[cell]:
                _enter_epoch(table, cell, _RECENT, _1, spans, roots, epoch)
            table[cell + _COUNT] += weight
            table[cell + _LATEST] = table[cell + _LATEST] if table[cell + _LATEST] > time else time
            behind = table[cell] - epoch
            for h in range(len(spans)):
                root = _root_of_fade(behind, h, spans, roots) if behind else 1.0
                table[cell + _RECENT + np.uint64(h)] += weight * growth[h, other] * root * root
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            _fetch(table, readers[row + _AHEAD], stride)
        cell = np.uint64(readers[row]) * stride
        if len(count):
            count[0, row] = table[cell + _COUNT]
        if len(idle):
            idle[0, row] = (read_times[row] - table[cell + _LATEST]) * tick
        if len(recent):
            behind = np.floor(cutoffs[row] * epochs_per_tick) - table[cell]
            for h in range(len(spans)):
                root = _root_of_fade(behind, h, spans, roots) if behind > 0 else 1.0
                recent[h, row] = table[cell + _RECENT + np.uint64(h)] / read_growth[h, row] * root * root
    return n_added


@kernel
def copy_faded(
    cells: Array, first: int, spans: Any, roots: Array, epoch: float, factors: Array, skips_empty: bool, out: Array
) -> int:
    """`out`, (half-lives, cells, channels), gets the sums brought to `epoch`, times each half-life's factor.

    Returns how many cells it holds.
    """
    n_channels, n_copied = np.uint64(out.shape[2]), np.uint64(0)
    for cell in range(np.uint64(len(cells))):
        at, behind, weight = np.uint64(first), epoch - cells[cell, 0], 0.0
        for h in range(len(spans)):
            root, channel = _root_of_fade(behind, h, spans, roots), np.uint64(0)
            weight += cells[cell, at]
            while channel < n_channels:
                out[h, n_copied, channel] = cells[cell, at + channel] * factors[h] * root * root
                channel += _1
            at += n_channels
        n_copied += np.uint64(weight > 0 or not skips_empty)
    return int(n_copied)


def running_quantiles(
    backend: Backend, window: Window, after: Array | None, response: Response, levels: Sequence[float]
) -> Array:
    """Each code has a Fenwick tree, whose leaves are its rows in order of value."""
    if after is not None or window.decay is not None:
        return reference.running_quantiles(backend, window, after, response, levels)
    totals = backend.running_sums(window.codes, window.size, response, window.before, None, window.readers)[:, 0].copy()
    n_rows, values = len(totals), frozen(response.values.astype(np.float64, copy=False))
    codes = frozen(np.zeros(n_rows, dtype=np.int32) if window.codes is None else window.codes)
    readers = codes if window.readers is None else frozen(window.readers)
    starts = np.append(0, np.bincount(codes, minlength=window.size).cumsum())
    leaves, sorted_values = np.empty(n_rows, dtype=np.int32), np.empty(n_rows)
    _place(values.argsort(), codes, values, starts.copy(), leaves, sorted_values)

    trees = starts, np.full(n_rows, 0.0), sorted_values
    rows = codes, leaves, frozen(response.weights)
    out, n_added = np.empty((n_rows, len(levels))), 0
    for block in blocks(n_rows, 2**14):
        total = totals[block]
        usable = np.arange(block.start, block.start + len(total)) if window.before is None else window.before[block]
        probes = np.array([reference.probe_depths(total, level) for level in levels])
        n_added = _descend(*trees, *rows, n_added, readers[block], frozen(usable), probes.reshape(-1, len(total)))
        for column, (level, (lower, upper)) in enumerate(zip(levels, probes, strict=True)):
            out[block, column] = reference.between(lower, upper, total, level)
    return out


@kernel
def _place(by_value: Array, codes: Array, values: Array, cursors: Array, leaves: Array, sorted_values: Array) -> None:
    for i in range(len(by_value)):
        if i + AHEAD < len(by_value):
            prefetch(codes, by_value[i + AHEAD])
            prefetch(values, by_value[i + AHEAD])
        row = by_value[i]
        leaves[row] = leaf = cursors[codes[row]]
        sorted_values[leaf] = values[row]
        cursors[codes[row]] = leaf + 1


@kernel
def _descend(
    starts: Array, trees: Array, sorted_values: Array, codes: Array, leaves: Array, weights: Array, n_added: int,
    readers: Array, usable: Array, probes: Array,
) -> int:  # fmt: skip
    """Replace each depth in `probes` by the value found there. Returns how many rows the trees then hold."""
    for reader in range(len(readers)):
        while n_added < usable[reader]:
            if n_added + AHEAD < len(codes):
                prefetch(starts, codes[n_added + AHEAD])
                prefetch(trees, leaves[n_added + AHEAD])
                prefetch(sorted_values, leaves[n_added + AHEAD])
            start = starts[codes[n_added]]
            node, length = leaves[n_added] - start + 1, starts[codes[n_added] + 1] - start
            while node <= length:
                trees[np.uint64(start + node - 1)] += 1.0 if weights is None else weights[n_added]
                node += node & -node
            n_added += 1
        start = starts[readers[reader]]
        length, top = starts[readers[reader] + 1] - start, 1
        while 2 * top < length:
            top *= 2
        for probe in range(len(probes)):
            depth, below, step = probes[probe, reader], 0, top
            while step:
                if below + step < length:
                    weight = trees[np.uint64(start + below + step - 1)]
                    depth, below = depth - weight * (weight <= depth), below + step * (weight <= depth)
                step >>= 1
            probes[probe, reader] = sorted_values[start + below] if length else 0.0
    return n_added
