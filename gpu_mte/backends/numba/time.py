"""Sweeps through rows in order of time: means under all half-lives at once, and running quantiles.

To fade every sum at every step takes two exponentials for each row, key and half-life. Here later rows *grow* instead.
Time is cut into epochs, a row weighs `2 ** (half-lives since its epoch began)`, and a reader divides by its own growth,
which all keys share. Only a cell that was last changed in another epoch is rescaled.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, CACHED, frozen, helper, kernel, prefetch
from gpu_mte.backends.numpy import time as reference
from gpu_mte.backends.numpy.smoothing import parents_prior
from gpu_mte.backends.threads import Threads, blocks
from gpu_mte.backends.types import (
    ROUNDING_MARGIN,
    UNKNOWN,
    MeanSpace,
    Response,
    SweepJob,
    Sweeps,
    SweptKey,
    SweptTarget,
    Window,
)
from gpu_mte.limits import MOST_HALF_LIVES

_HALF_LIVES_IN_EPOCH = 512
_EPOCHS_LOOKED_UP = 256
_LARGEST_SQUARES = 1e140
"""The total weight times the largest squared target must be under this, to leave room for growth in float64."""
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


def sweeps(backend: Backend, job: SweepJob) -> Sweeps | None:
    if not job.suits_host_loops:
        return None
    loops = _Loops(job.rates, job.targets, backend.threads)
    for labels, is_amount, *_ in job.targets:
        largest = max(1.0, float(labels.values.max()), -float(labels.values.min())) if is_amount else 1.0
        weight = len(labels.values) if labels.weights is None else float(labels.weights.sum())
        if weight * largest * largest >= _LARGEST_SQUARES:
            return None
    if job.row_weights is not None and job.row_weights.sum() >= _LARGEST_SQUARES:
        return None
    return _Sweeps(job, loops)


class _Sweeps:
    """See `Sweeps`. Rows are written in order of time, and then put back in input order."""

    def __init__(self, job: SweepJob, loops: "_Loops") -> None:
        self._job, self._loops, self._timeline = job, loops, job.timeline
        self._backend, seen, queue = job.timeline.backend, job.timeline.seen, job.timeline.labels
        self._seen = loops.growth(seen.times)
        self._labelled = self._seen if queue is seen else loops.growth(queue.times)
        cutoffs = job.timeline.cutoff_times
        self._cutoffs = self._seen if cutoffs is seen.times else loops.growth(cutoffs)
        self._n_summed = job.targets[0].stops[-1]
        self._last_summed = float(queue.decay_times[self._n_summed - 1]) if self._n_summed else 0.0
        self._labels = [target.labels._replace(values=_as_swept(target.labels)) for target in job.targets]
        self._stops = [self._faded_stops(target) for target in job.targets]

    def overall(self, target: int) -> Array:
        has_spread = self._job.targets[target].is_amount
        sweep = _LabelSweep(self._loops, None, 1, self._labelled, self._labels[target], has_spread)
        return np.concatenate([sweep.sums_at(*stop) for stop in self._stops[target]], axis=1)

    def encode_key(
        self,
        codes: Array,
        size: int,
        first_used: int,
        centres: Sequence[tuple[Array, Array]],
        means: Sequence[MeanSpace | None],
        activity: Sequence[Array | None],
    ) -> SweptKey:
        order, label_order = self._timeline.order, self._timeline.labels.order
        reading = order.arrange(codes)
        key = reading, reading if label_order is order else label_order.arrange(codes), size
        steps: list[Callable[[], Any]] = [
            partial(self._write_means, *key, first_used, target, centres[target], out)
            for target, out in enumerate(means)
        ]
        if self._job.has_activity:
            steps.append(partial(self._write_activity, *key, activity))
        found = self._backend.map(lambda step: step(), steps)
        totals, strengths = zip(*found[: len(means)], strict=True)
        return SweptKey(totals, strengths, *(found[-1] if self._job.has_activity else ()))

    def _faded_stops(self, target: SweptTarget) -> list[tuple[int, list[float], Array]]:
        """Each stop, and for each half-life the time to which its sums are faded and a factor for them."""
        queue, rates, weights, newest = self._timeline.labels, self._job.rates, target.labels.weights, self._last_summed
        if weights is not None:  # Cap the decay, so that later unlabelled rows cannot underflow the labels.
            newest = queue.times[: self._n_summed].max(where=weights[: self._n_summed] > 0, initial=0.0)
        last = [min(self._last_summed, newest + MOST_HALF_LIVES / rate) if rate else newest for rate in rates]
        stops = []
        for stop in target.stops[:-1]:  # A checkpoint is weighed as of its newest label.
            time = queue.decay_times[stop - 1]
            age = 0.0 if weights is None else time - queue.times[:stop].max(where=weights[:stop] > 0, initial=0.0)
            stops.append((stop, [time] * len(rates), np.exp2(np.minimum(age * np.array(rates), MOST_HALF_LIVES))))
        return [*stops, (target.stops[-1], last, np.ones(len(rates)))]

    def _write_means(
        self,
        reading: Array,
        joining: Array,
        size: int,
        first_used: int,
        target: int,
        centres: tuple[Array, Array],
        out: MeanSpace | None,
    ) -> tuple[Array, Array]:
        """Returns the totals and the strengths. The sweep pauses at each checkpoint for a new strength."""
        timeline, backend, rates, labels = self._timeline, self._backend, self._job.rates, self._labels[target]
        sweep = _LabelSweep(self._loops, joining, size, self._labelled, labels, False)
        readers, (*checkpoints, last) = (reading, self._cutoffs, timeline.n_usable), self._stops[target]
        strengths = np.full((len(rates), labels.width), self._job.strength)
        if out is not None:
            values, is_known = map(self._ordered_space, (out.values, out.is_known))
            toward, n_outcomes = (
                self._toward(out, self._job.targets[target].prior),
                self._job.targets[target].n_outcomes,
            )
            first_prior = 1 / n_outcomes if n_outcomes else math.nan
        starts = timeline.first_rows(timeline.n_usable, [stop for stop, *_ in checkpoints])
        for phase, rows in enumerate(pairwise([0, *starts, len(reading)])):
            if phase:
                stop, times, factors = checkpoints[phase - 1]
                sums = sweep.sums_at(stop, times, factors * (ROUNDING_MARGIN if any(rates) else 1.0), only_used=True)
                mean, squares = (part[:, phase - 1] for part in centres)
                profiles = [backend.size_profile(own[:, None], mean[h : h + 1]) for h, own in enumerate(sums)]
                strengths = backend.likeliest_strength(np.concatenate(profiles), squares)
            if out is not None:
                sweep.write_means(readers, slice(*rows), first_used, strengths, first_prior, toward, values, is_known)
        if out is not None:
            self._restore((values, is_known), (out.values, out.is_known))
        return sweep.sums_at(*last), strengths

    def _toward(self, out: MeanSpace, prior: Array | None) -> Array | None:
        rows = self._timeline.order.rows
        if out.parents:
            toward = np.concatenate([parents_prior(parents) for parents in out.parents])
            return toward if rows is None else toward.take(rows, axis=1)
        return None if prior is None else np.tile(prior, len(self._job.rates)).reshape(-1, 1)

    def _write_activity(
        self, reading: Array, joining: Array, size: int, activity: Sequence[Array | None]
    ) -> tuple[Array, Array, Array]:
        """Returns the counts, recent counts and idle times at the last stop."""
        timeline, weights, tick = self._timeline, self._job.row_weights, self._job.tick_in_seconds
        outs, readers = [self._ordered_space(part) for part in activity], (reading, self._cutoffs, timeline.n_seen)
        sweep = summed = _RowSweep(self._loops, reading, size, self._seen, timeline.order.arrange(weights))
        if timeline.labels is not timeline.seen:
            summed = _RowSweep(self._loops, joining, size, self._labelled, timeline.labels.order.arrange(weights))
        (turn,) = timeline.first_rows(timeline.n_seen, [self._n_summed])
        sweep.write_activity(readers, slice(0, turn), self._seen.times, tick, outs)
        counts, recent, idle = summed.activity_at(self._n_summed, self._last_summed)
        sweep.write_activity(readers, slice(turn, len(reading)), self._seen.times, tick, outs)
        self._restore(outs, activity)
        return counts, recent, idle * tick

    def _ordered_space(self, columns: Array | None) -> Array | None:
        """Where the loops write these columns. They are compiled for float64 alone."""
        if columns is None or (self._timeline.order.rows is None and columns.dtype != "float32"):
            return columns
        return np.empty(columns.shape, bool if columns.dtype == bool else "float64")

    def _restore(self, ordered: Sequence[Array | None], spaces: Sequence[Array | None]) -> None:
        positions = self._timeline.order.positions
        for columns, space in zip(ordered, spaces, strict=True):
            if columns is not None and space is not None and columns is not space:
                for values, out in zip(columns, space, strict=True):
                    out[...] = values if positions is None else self._backend.take(values, positions)


class _Loops:
    """The epochs of some half-lives, and the loops for that many."""

    def __init__(self, rates: Sequence[float], targets: Sequence[SweptTarget], threads: Threads) -> None:
        self.rates, self._threads = np.array(rates, dtype="float64"), threads
        # A power of two makes the start of an epoch exact.
        self._epoch = 2.0 ** math.floor(math.log2(_HALF_LIVES_IN_EPOCH / max(*rates, 1e-300)))
        spans = self.rates * self._epoch
        roots = np.exp2(-np.outer(np.arange(_EPOCHS_LOOKED_UP), spans) / 2)
        self.fading = tuple(spans.tolist()), roots, 1 / self._epoch
        once = self.growth(np.zeros(1))  # Loads or compiles the loops now, while `auto` can still choose otherwise.
        _RowSweep(self, _NO_CODES, 1, once, None).activity_at(0, 0.0)
        for target in targets:
            _LabelSweep(self, None, 1, once, target.labels.take(slice(0)), False).sums_at(0, [0.0] * len(rates))

    def growth(self, times: Array) -> Growth:
        growth = np.empty((len(self.rates), len(times)))

        def grow(rows: slice) -> None:
            since = times[rows] - np.floor(times[rows] / self._epoch) * self._epoch
            for rate, out in zip(self.rates, growth, strict=True):
                np.exp2(since * rate, out=out[rows])

        self._threads.map(grow, blocks(len(times), 2**15))
        return Growth(frozen(times), frozen(growth))

    def faded(
        self,
        cells: Array,
        first: int,
        n_channels: int,
        times: Sequence[float],
        margin: Array | float,
        skips_empty: bool,
    ) -> Array:
        """(half-lives, cells, channels), as of a time for each half-life that none of the cells' rows is later than."""
        epoch, out = float(min(times) // self._epoch), np.empty((len(self.rates), len(cells), n_channels))
        factors = np.exp2((epoch * self._epoch - np.array(times)) * self.rates) * margin
        return out[:, : max(1, copy_faded(cells, first, *self.fading[:2], epoch, factors, skips_empty, out))]


class _LabelSweep:
    """Adds labels to their codes' cells, in order, and to a last cell for all rows.

    For each half-life a cell has a weight and a sum for each target column. Without codes there is only that last
    cell, which may have the spread of numbers too. No call may go back before the labels that an earlier one added.
    """

    def __init__(
        self, loops: _Loops, codes: Array | None, size: int, growth: Growth, labels: Response, with_spread: bool
    ) -> None:
        self._loops, self._n_added, self._size, self._n_channels = loops, 0, size, 1 + labels.width + with_spread
        self._table = np.zeros((size + (codes is not None), 1 + len(loops.rates) * self._n_channels))
        self._codes = _or(codes, _NO_CODES)
        rows = self._codes, *growth, _as_swept(labels), _or(labels.weights, _NO_NUMBERS)
        self._fixed = self._table.reshape(-1), *loops.fading, labels.n_classes or None, with_spread, *rows

    def write_means(
        self,
        readers: Readers,
        rows: slice,
        first_used: int,
        strengths: Array,
        first_prior: float,
        toward: Array | None,
        out: Array,
        is_known: Array | None,
    ) -> None:
        """Fill these readers' part of `out`, (half-lives * width, rows), and of `is_known`, (half-lives, rows).

        `strengths` is (half-lives, width). `toward` is like `out`, or the same for all rows. None is the mean of
        all usable labels, or `first_prior` while there is none.
        """
        smoothing = first_used, frozen(strengths).reshape(-1), first_prior, _or(toward, frozen(_NO_COLUMNS))
        self._run(0, *_reading(readers, rows), *smoothing, out, _NO_FLAGS if is_known is None else is_known)

    def sums_at(self, stop: int, times: Sequence[float], margin: Array | float = 1.0, only_used: bool = False) -> Array:
        """`_Loops.faded` of the first `stop` labels, times `margin`: for each code, or for those that have a label."""
        self._run(stop, *_NO_READING, 0, _NO_NUMBERS, 0.0, frozen(_NO_COLUMNS), _NO_COLUMNS, _NO_FLAGS)
        cells = self._table[: self._size]
        if only_used and 32 * stop < self._size:
            cells = cells.take(np.unique(self._codes[:stop]), axis=0)
        return self._loops.faded(cells, 1, self._n_channels, times, margin, only_used)

    def _run(self, stop: int, *reading: Any) -> None:
        self._n_added = sweep_labels(*self._fixed, self._n_added, stop, *reading)


class _RowSweep:
    """Counts rows, whatever their targets. A cell has their weight, the latest time, and each faded weight."""

    def __init__(self, loops: _Loops, codes: Array, size: int, growth: Growth, weights: Array | None) -> None:
        self._loops, self._n_added = loops, 0
        self._table = np.zeros((size, RECENT + len(loops.rates)))
        self._table[:, LATEST] = np.nan
        self._fixed = self._table.reshape(-1), *loops.fading, frozen(codes), *growth, _or(weights, _NO_NUMBERS)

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
        recent = self._loops.faded(self._table, RECENT, 1, [time] * len(self._loops.rates), 1.0, False)[..., 0]
        return self._table[:, COUNT].copy(), recent, time - self._table[:, LATEST]

    def _run(self, stop: int, *reading: Any) -> None:
        self._n_added = sweep_rows(*self._fixed, self._n_added, stop, *reading)


def _as_swept(labels: Response) -> Array:
    """Numbers become float64, so that one compiled loop serves every type of them."""
    return frozen(labels.values if labels.n_classes else labels.values.astype("float64", copy=False))


def _or(array: Array | None, empty: Array) -> Array:
    return empty if array is None else frozen(array)


def _reading(readers: Readers, rows: slice) -> tuple[Any, ...]:
    codes, cutoffs, usable = readers
    return frozen(codes), *cutoffs, _or(usable, _NO_INTEGERS), rows.start, rows.stop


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
    first_used: int, strengths: Array, first_prior: float, toward: Array, out: Array, is_known: Array,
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
                    prior = table[overall + at + k] / table[overall + at] if table[overall + at] > 0 else first_prior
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
    """Like `sweep_labels`, for the cells of a `_RowSweep`."""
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
