"""Sweeps through rows in order of time: means under all half-lives at once, and running quantiles.

To fade every sum at every step takes two exponentials for each row, key and half-life. Here later rows *grow* instead.
Time is cut into epochs, a row weighs `2 ** (half-lives since its epoch began)`, and a reader divides by its own growth,
which all keys share. Only a cell that was last changed in another epoch is rescaled.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, CACHED, frozen, helper, kernel, prefetch
from gpu_mte.backends.numpy import time as reference
from gpu_mte.backends.numpy.keys import stable_order
from gpu_mte.backends.numpy.smoothing import parents_prior
from gpu_mte.backends.threads import blocks
from gpu_mte.backends.types import UNKNOWN, KeyJob, MeanSpace, Response, SweepJob, Sweeps, SweptKey, Window
from gpu_mte.limits import MOST_HALF_LIVES

_HALF_LIVES_IN_EPOCH = 512
_EPOCHS_LOOKED_UP = 256
_LARGEST_SQUARES = 1e140
"""The total weight times the largest squared target must be under this, to leave room for growth in float64."""

# An empty array stands for None, so that the loop is compiled once for each number of half-lives.
_NO_STOPS, _NO_CODES, _NO_NUMBERS = (frozen(np.empty(0, dtype)) for dtype in ("int64", "int32", "float64"))
_NO_COLUMNS, _NO_FLAGS = np.empty((0, 0)), np.empty((0, 0), dtype=bool)
_LATEST, _COUNT, _SUMS = map(np.uint64, range(3))
"""A cell has the time of its latest row, their unfaded weight, and for each half-life a weight and any sums."""
_1 = np.uint64(1)


class Epochs(NamedTuple):
    per_tick: float
    spans: tuple[float, ...]
    """Their length in each half-life, as a tuple for the compiler to unroll."""
    roots: Array
    """(epochs, half-lives): the square root of what is left after so many."""


class Rows(NamedTuple):
    """In the order in which they join the sums."""

    times: Array = _NO_NUMBERS
    """Ticks, from an origin that no row precedes."""
    growth: Array = _NO_COLUMNS
    """(half-lives, rows)."""
    codes: Array = _NO_CODES
    weights: Array = _NO_NUMBERS
    values: Array = _NO_NUMBERS
    n_classes: int = 0
    n_channels: int = 1
    """Of a cell, for each half-life: the weight, the sums and perhaps the spread."""


class Readers(NamedTuple):
    cutoffs: Array = _NO_NUMBERS
    growth: Array = _NO_COLUMNS
    codes: Array = _NO_CODES
    usable: Array = _NO_STOPS
    """How many rows each may use. Empty: as many as precede it."""


class Means(NamedTuple):
    out: Array = _NO_COLUMNS
    """(half-lives * width, readers)."""
    is_known: Array = _NO_FLAGS
    strengths: Array = _NO_COLUMNS
    """(half-lives, width)."""
    toward: Array = _NO_COLUMNS
    """Like `out`, or one column for all. Empty is the mean of all usable labels, or `first_prior` without any."""
    first_prior: float = 0.0
    first_used: int = 0


class Activity(NamedTuple):
    """The first three are (columns, readers)."""

    n_seen: Array = _NO_COLUMNS
    recent: Array = _NO_COLUMNS
    idle: Array = _NO_COLUMNS
    times: Array = _NO_NUMBERS
    tick_in_seconds: float = 1.0


def sweeps(backend: Backend, job: SweepJob) -> Sweeps | None:
    if not job.suits_host_loops:
        return None
    for labels, is_amount, *_ in job.targets:
        largest = max(1.0, float(labels.values.max()), -float(labels.values.min())) if is_amount else 1.0
        weight = len(labels.values) if labels.weights is None else float(labels.weights.sum())
        if weight * largest * largest >= _LARGEST_SQUARES:
            return None
    return _Sweeps(backend, job)


class _Sweeps:
    """See `Sweeps`. Rows are written in order of time, and then put back in input order."""

    def __init__(self, backend: Backend, job: SweepJob) -> None:
        self._backend, self._job, self._timeline, self._rates = backend, job, job.timeline, np.array(job.rates)
        _Sweep(self._rates, 0, Rows()).sums_at(0)  # Loads or compiles now, while `auto` can still choose otherwise.
        seen, queue, cutoffs = job.timeline.seen, job.timeline.labels, job.timeline.cutoff_times
        self._seen = self._grown(seen.times)
        self._due = self._seen if queue is seen else self._grown(queue.times)
        self._cutoffs = Readers(*(self._seen if cutoffs is seen.times else self._grown(cutoffs))[:2])
        self._n_summed = job.targets[0].stops[-1]
        self._last_summed = float(queue.decay_times[self._n_summed - 1]) if self._n_summed else 0.0
        self._labels = [
            self._due._replace(
                weights=_given(weights),
                values=_given(values.astype("float64", copy=False)),
                n_classes=n,
                n_channels=1 + max(n, 1),
            )
            for (values, weights, n), *_ in job.targets
        ]

    def overall(self, target: int) -> Array:
        labels, own = self._labels[target], self._job.targets[target]
        sweep = _Sweep(self._rates, 0, labels._replace(n_channels=labels.n_channels + own.is_amount))
        at_stops = [sweep.sums_at(stop) for stop in own.stops[:-1]]
        return np.concatenate([*at_stops, sweep.sums_at(self._n_summed, self._last_summed)], axis=1)

    def encode_key(self, key: KeyJob) -> SweptKey:
        order, label_order, n_targets = self._timeline.order, self._timeline.labels.order, len(key.means)
        reading = frozen(order.arrange(key.codes))
        own = key, reading, reading if label_order is order else frozen(label_order.arrange(key.codes))
        steps: list[Callable[[], Any]] = [partial(self._write_means, *own, target) for target in range(n_targets)]
        if self._job.has_activity:
            steps.append(partial(self._write_activity, *own))
        found = self._backend.map(lambda step: step(), steps)
        totals = [sums[h] for h in range(len(self._rates)) for sums, _ in found[:n_targets]]
        return SweptKey(totals, *(found[-1] if self._job.has_activity else found[0][1:]))

    def _write_means(self, key: KeyJob, reading: Array, joining: Array, target: int) -> tuple[Array, Array | None]:
        """Returns the totals, and the counts unless there are weights. It pauses at each checkpoint for a strength."""
        own, usable, readers, means = self._job.targets[target], self._timeline.n_usable, Readers(), Means()
        strengths, out = np.full((len(self._rates), own.labels.width), self._job.strength), key.means[target]
        if out is not None:
            readers = self._cutoffs._replace(codes=reading, usable=_given(usable, _NO_STOPS))
            if own.units is not None:
                readers = readers._replace(growth=readers.growth * self._timeline.by_reader(own.units))
            spaces = self._space(out.values), _NO_FLAGS if out.is_known is None else self._space(out.is_known)
            first_prior = 1 / own.n_outcomes if own.n_outcomes else math.nan
            means = Means(*spaces, strengths, self._toward(out, own.prior), first_prior, key.first_used)
        sweep = _Sweep(self._rates, key.size, self._labels[target]._replace(codes=joining), readers, means, Activity())
        for phase, stop in enumerate(own.stops[:-1]):
            for h, sums in enumerate(sweep.sums_at(stop)):
                strengths[h] = key.estimate(h * len(self._labels) + target, slice(phase, phase + 1), sums[:, None])
        totals, counts = sweep.sums_at(self._n_summed, self._last_summed), sweep.column(_COUNT)
        sweep.advance(len(reading) + 1)
        if out is not None:
            self._restore(means[:2], (out.values, out.is_known))
        return totals, counts if own.labels.weights is None else None

    def _toward(self, out: MeanSpace, prior: Array | None) -> Array:
        if not out.parents:
            return _NO_COLUMNS if prior is None else np.tile(prior, len(self._rates)).reshape(-1, 1)
        toward, rows = np.concatenate([parents_prior(own) for own in out.parents]), self._timeline.order.rows
        return np.ascontiguousarray(toward if rows is None else toward.take(rows, axis=1))

    def _write_activity(self, key: KeyJob, reading: Array, joining: Array) -> tuple[Array, Array, Array]:
        """Returns the counts, recent counts and idle times at the last stop."""
        timeline, weights, tick = self._timeline, self._job.row_weights, self._job.tick_in_seconds
        count, recent, idle = (_NO_COLUMNS if out is None else self._space(out) for out in key.activity)
        rows = self._seen._replace(codes=reading, weights=_given(timeline.order.arrange(weights)))
        readers = self._cutoffs._replace(codes=reading, usable=_given(timeline.n_seen, _NO_STOPS))
        sweep = _Sweep(self._rates, key.size, rows, readers, Means(), Activity(count, recent, idle, rows.times, tick))
        summed = sweep
        if timeline.labels is not timeline.seen:
            rows = self._due._replace(codes=joining, weights=_given(timeline.labels.order.arrange(weights)))
            summed = _Sweep(self._rates, key.size, rows)
        faded, counts = summed.sums_at(self._n_summed, self._last_summed)[..., 0], summed.column(_COUNT)
        faded[:, UNKNOWN] = counts[UNKNOWN] = 0
        since = np.where(counts > 0, (self._last_summed - summed.column(_LATEST)) * tick, np.nan)
        sweep.advance(len(reading) + 1)
        self._restore((count, recent, idle), key.activity)
        return counts, faded, since

    def _grown(self, times: Array) -> Rows:
        growth, epoch = np.empty((len(self._rates), len(times))), _epoch_length(self._rates)

        def grow(rows: slice) -> None:
            since = times[rows] - np.floor(times[rows] / epoch) * epoch
            for rate, out in zip(self._rates, growth, strict=True):
                np.exp2(since * rate, out=out[rows])

        self._backend.threads.map(grow, blocks(len(times), 2**15))
        return Rows(frozen(times), growth)

    def _space(self, columns: Array) -> Array:
        """Where the loop writes these columns. It is compiled for float64 alone."""
        if self._timeline.order.rows is None and columns.dtype != "float32":
            return columns
        return np.empty(columns.shape, bool if columns.dtype == bool else "float64")

    def _restore(self, written: Sequence[Array], outs: Sequence[Array | None]) -> None:
        positions = self._timeline.order.positions
        for columns, out in zip(written, outs, strict=True):
            for number in range(0 if out is None or out is columns else len(out)):
                out[number] = columns[number] if positions is None else self._backend.take(columns[number], positions)  # type: ignore[index]


class _Sweep:
    """Adds rows to their codes' cells and to a last cell for all rows, and serves readers on the way."""

    def __init__(self, rates: Array, size: int, rows: Rows, *reading: Any) -> None:
        """`reading` is the `Readers`, `Means` and `Activity`, if any."""
        self._rates, self._rows, self._reading = rates, rows, reading or (Readers(), Means(), Activity())
        self._table, self._progress = np.zeros((size + 1, int(_SUMS) + len(rates) * rows.n_channels)), (0, 0)
        spans = rates * _epoch_length(rates)
        roots = np.exp2(-np.outer(np.arange(_EPOCHS_LOOKED_UP), spans) / 2)
        self._epochs = Epochs(1 / _epoch_length(rates), tuple(spans.tolist()), roots)

    def advance(self, stop: int) -> None:
        """Serves the readers that may use fewer rows than this, and adds the rows up to it."""
        self._progress = sweep(self._table, self._epochs, self._rows, *self._reading, *self._progress, stop)

    def column(self, place: Any) -> Array:
        return self._table[:-1, place].copy()

    def sums_at(self, stop: int, time: float | None = None) -> Array:
        """(half-lives, cells, channels). Without a `time`, as of the newest row and of the cells that have rows.

        The decay is capped, so that later rows without a label cannot underflow the labels.
        """
        self.advance(stop)
        cells, newest = self._table[: max(1, len(self._table) - 1)], self._table[-1, _LATEST]
        if time is None and 0 < 32 * stop < len(cells):
            cells = cells.take(np.unique(self._rows.codes[:stop]), axis=0)
        epoch = np.floor(newest * self._epochs.per_tick)
        ages = np.minimum((0.0 if time is None else time - newest) * self._rates, MOST_HALF_LIVES)
        factors = np.exp2((epoch / self._epochs.per_tick - newest) * self._rates - ages)
        out = np.empty((len(self._rates), len(cells), self._rows.n_channels))
        return out[:, : copy_faded(cells, self._epochs, newest, factors, time is None, out)]


def _epoch_length(rates: Array) -> float:
    """A power of two, which makes the start of an epoch exact."""
    return float(2.0 ** math.floor(math.log2(_HALF_LIVES_IN_EPOCH / max(rates.max(), 1e-300))))


def _given(array: Array | None, empty: Array = _NO_NUMBERS) -> Array:
    return empty if array is None else frozen(array)


@helper
def _epochs_between(earlier: float, later: float, epochs: Epochs) -> Any:
    return np.floor(later * epochs.per_tick) - np.floor(earlier * epochs.per_tick)


@helper
def _root_of_fade(n_epochs: float, h: int, epochs: Epochs) -> Any:
    """To be applied twice: the whole factor could round to zero where the faded sum does not."""
    if n_epochs <= 0:
        return 1.0
    return (
        epochs.roots[np.uint64(n_epochs), h]
        if n_epochs < _EPOCHS_LOOKED_UP
        else np.exp2(-n_epochs * epochs.spans[h] / 2)
    )


@helper
def _add(table: Array, cell: Any, epochs: Epochs, rows: Rows, row: Any, weight: float) -> None:
    value, channel = 1.0, _1
    if len(rows.values):
        value, channel = (1.0, _1 + np.uint64(rows.values[row])) if rows.n_classes else (rows.values[row], _1)
    ahead, n_channels = _epochs_between(table[cell, _LATEST], rows.times[row], epochs), np.uint64(rows.n_channels)
    table[cell, _LATEST] = max(table[cell, _LATEST], rows.times[row])
    table[cell, _COUNT] += weight
    if ahead > 0:
        for h in range(len(epochs.spans)):
            at, root = _SUMS + np.uint64(h) * n_channels, _root_of_fade(ahead, h, epochs)
            for place in range(at, at + n_channels):
                table[cell, place] = table[cell, place] * root * root
    for h in range(len(epochs.spans)):
        at, grown = _SUMS + np.uint64(h) * n_channels, weight * rows.growth[h, row]
        if ahead < 0:
            root = _root_of_fade(-ahead, h, epochs)
            grown = grown * root * root
        n = table[cell, at]
        if rows.n_channels == 3 and not rows.n_classes and n > 0:  # The spread.
            distance = value - table[cell, at + _1] / n
            table[cell, at + _1 + _1] += grown * (n / (n + grown)) * distance * distance
        table[cell, at] = n + grown
        if len(rows.values):
            table[cell, at + channel] += grown * value


@helper
def _write_means(table: Array, epochs: Epochs, readers: Readers, row: Any, means: Means, width: Any) -> None:
    cell, overall = np.uint64(readers.codes[row]), np.uint64(len(table) - 1)
    behind = _epochs_between(table[cell, _LATEST], readers.cutoffs[row], epochs)
    for h in range(len(epochs.spans)):
        at, root, grown = _SUMS + np.uint64(h) * (_1 + width), _root_of_fade(behind, h, epochs), readers.growth[h, row]
        n, n_all = table[cell, at] * root * root, table[overall, at]
        # Whether `n / grown` would round to more than zero.
        has_rows = (n * 2.0**600 > grown * 2.0**-475) & (readers.codes[row] >= means.first_used)
        if len(means.is_known):
            means.is_known[h, row] = has_rows
        for k in range(width):
            column, strength = np.uint64(h) * width + k, means.strengths[h, k] * grown
            if len(means.toward):
                prior = means.toward[column, row if means.toward.shape[1] > 1 else np.uint64(0)]
            else:
                prior = table[overall, at + _1 + k] / n_all if n_all > 0 else means.first_prior
            mean = (table[cell, at + _1 + k] * root * root + strength * prior) / (n + strength)
            means.out[column, row] = mean if has_rows else prior


@helper
def _write_activity(table: Array, epochs: Epochs, readers: Readers, row: Any, out: Activity) -> None:
    cell, is_used = np.uint64(readers.codes[row]), np.float64(readers.codes[row] != UNKNOWN)
    count, latest = is_used * table[cell, _COUNT], table[cell, _LATEST]
    if len(out.n_seen):
        out.n_seen[0, row] = count
    if len(out.idle):
        out.idle[0, row] = (out.times[row] - latest) * out.tick_in_seconds if count else np.nan
    if len(out.recent):
        behind = _epochs_between(latest, readers.cutoffs[row], epochs)
        for h in range(len(epochs.spans)):
            root = is_used * _root_of_fade(behind, h, epochs)
            out.recent[h, row] = table[cell, _SUMS + np.uint64(h)] / readers.growth[h, row] * root * root


@helper
def _fetch(table: Array, codes: Array, row: int) -> None:
    if row + AHEAD < len(codes):
        prefetch(table, codes[np.uint64(row + AHEAD)] * table.shape[1])
        prefetch(table, (codes[np.uint64(row + AHEAD)] + 1) * table.shape[1] - 1)


@kernel
def sweep(
    table: Array, epochs: Epochs, rows: Rows, readers: Readers, means: Means, activity: Activity,
    n_added: int, n_served: int, stop: int,
) -> tuple[int, int]:  # fmt: skip
    """See `_Sweep.advance`. Returns how many rows are added by then, and how many readers served."""
    is_large, overall = table.size * 8 > CACHED, np.uint64(len(table) - 1)
    while True:
        is_left, reader = n_served < len(readers.codes), np.uint64(n_served)
        usable = len(rows.times) if not is_left else readers.usable[reader] if len(readers.usable) else n_served
        while n_added < min(usable, stop):
            row = np.uint64(n_added)
            if is_large:
                _fetch(table, rows.codes, n_added)
            weight = rows.weights[row] if len(rows.weights) else 1.0
            if weight > 0:
                if len(rows.values):
                    _add(table, overall, epochs, rows, row, weight)
                else:  # Counts need only the latest time of all rows.
                    table[overall, _LATEST] = max(table[overall, _LATEST], rows.times[row])
                if len(rows.codes):
                    _add(table, np.uint64(rows.codes[row]), epochs, rows, row, weight)
            n_added += 1
        if usable >= stop or not is_left:
            return n_added, n_served
        if is_large and len(readers.usable):
            _fetch(table, readers.codes, n_served)
        if means.strengths.shape[1] == 1:  # As a constant, the usual width compiles to a much shorter loop.
            _write_means(table, epochs, readers, reader, means, _1)
        elif len(means.out):
            _write_means(table, epochs, readers, reader, means, np.uint64(means.strengths.shape[1]))
        else:
            _write_activity(table, epochs, readers, reader, activity)
        n_served += 1


@kernel
def copy_faded(cells: Array, epochs: Epochs, time: float, factors: Array, skips_empty: bool, out: Array) -> int:
    """`out` gets the sums in the epoch of `time`, times each half-life's factor. Returns how many cells it holds."""
    n_channels, n_copied = np.uint64(out.shape[2]), np.uint64(0)
    for cell in range(np.uint64(len(cells))):
        behind = _epochs_between(cells[cell, _LATEST], time, epochs)
        for h in range(len(epochs.spans)):
            at, root = _SUMS + np.uint64(h) * n_channels, _root_of_fade(behind, h, epochs)
            for channel in range(n_channels):
                out[h, n_copied, channel] = cells[cell, at + channel] * factors[h] * root * root
        n_copied += np.uint64(cells[cell, _COUNT] > 0 or not skips_empty)
    return int(n_copied)


def running_quantiles(
    backend: Backend, window: Window, after: Array | None, response: Response, levels: Sequence[float]
) -> Array:
    """Each code has a Fenwick tree, whose leaves are its rows in order of value."""
    if after is not None or window.decay is not None:
        return reference.running_quantiles(backend, window, after, response, levels)
    totals = backend.running_sums(window, response)[:, 0].copy()
    n_rows, values = len(totals), frozen(response.values.astype(np.float64, copy=False))
    codes = frozen(np.zeros(n_rows, dtype=np.int32) if window.codes is None else window.codes)
    readers = codes if window.readers is None else frozen(window.readers)
    starts = np.append(0, np.bincount(codes, minlength=window.size).cumsum())
    by_value = values.argsort()
    in_trees, leaves = by_value[stable_order(codes[by_value], window.size)], np.empty(n_rows, dtype=np.int32)
    leaves[in_trees] = np.arange(n_rows, dtype=np.int32)
    trees, rows = (starts, np.full(n_rows, 0.0), values[in_trees]), (codes, leaves, frozen(response.weights))
    del by_value, in_trees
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
