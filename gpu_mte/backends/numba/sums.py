"""Loops over tables of sums, which are passed flat. An argument that is None compiles away."""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, CACHED, frozen, helper, inline, kernel, prefetch
from gpu_mte.backends.numpy import sums as reference
from gpu_mte.backends.numpy.sums import FEW, as_pairs, holds_counts
from gpu_mte.backends.types import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Response, Window

# Adding rows.


def add_rows(backend: Backend, table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
    (_, n_folds, n_channels), n_rows = table.shape, len(response.values)
    if holds_counts(table):
        _count_pairs(as_pairs(table).reshape(-1), n_folds, frozen(codes), frozen(folds), frozen(response.values))
    else:
        _add_rows(table.reshape(-1), n_folds, n_channels, frozen(codes), frozen(folds), *unpack(response), n_rows)


def add_squares(
    backend: Backend, centres: Array, squares: Array, codes: Array | None, folds: Array | None, response: Response
) -> None:
    numbers, _, weights = unpack(response)
    flat = squares.reshape(-1), frozen(centres).reshape(-1)
    _add_squares(*flat, centres.shape[1], frozen(codes), frozen(folds), numbers, weights)


def unpack(response: Response) -> tuple[Array, Array, Array]:
    """Numbers, classes and weights, of which one of the first two is None."""
    values, weights = frozen(response.values), frozen(response.weights)
    return (None, values, weights) if response.n_classes else (values, None, weights)


@inline
def _add(sums: Array, at: Any, row: Any, numbers: Array, classes: Array, weights: Array) -> None:
    weight = sums.dtype.type(1 if weights is None else weights[row])
    sums[at] += weight
    if numbers is not None:
        sums[at + np.uint64(1)] += weight * numbers[row]
    if classes is not None:
        sums[at + np.uint64(1 + classes[row])] += weight


@inline
def _cell(codes: Array, folds: Array, n_folds: int, row: Any) -> Any:
    code = 0 if codes is None else codes[row]
    fold = 0 if folds is None else folds[row]
    return np.uint64(code * n_folds + fold)


@kernel
def _add_rows(
    sums: Array, n_folds: int, n_channels: int, codes: Array, folds: Array, numbers: Array, classes: Array,
    weights: Array, n_rows: int,
) -> None:  # fmt: skip
    stride = np.uint64(n_channels)
    last_ahead = np.uint64(max(n_rows - 2 * AHEAD, 0) if len(sums) * sums.itemsize > CACHED else 0)
    for row in range(np.uint64(n_rows)):
        if row < last_ahead:
            prefetch(sums, _cell(codes, folds, n_folds, row + np.uint64(2 * AHEAD)) * stride)
        _add(sums, _cell(codes, folds, n_folds, row) * stride, row, numbers, classes, weights)


@kernel
def _add_squares(
    squares: Array, centres: Array, n_folds: int, codes: Array, folds: Array, numbers: Array, weights: Array
) -> None:
    last_ahead = np.uint64(max(len(numbers) - AHEAD, 0) if len(squares) * 16 > CACHED else 0)
    for row in range(np.uint64(len(numbers))):
        if row < last_ahead:
            ahead = _cell(codes, folds, n_folds, row + np.uint64(AHEAD))
            prefetch(centres, ahead)
            prefetch(squares, ahead)
        cell = _cell(codes, folds, n_folds, row)
        distance = numbers[row] - centres[cell]
        squares[cell] += distance * distance * (1.0 if weights is None else weights[row])


@kernel
def _count_pairs(pairs: Array, n_folds: int, codes: Array, folds: Array, labels: Array) -> None:
    """Each cell's two int32 counts are passed as one int64, so that one addition serves both."""
    last_ahead = np.uint64(max(len(labels) - 2 * AHEAD, 0) if len(pairs) * 8 > CACHED else 0)
    for row in range(np.uint64(len(labels))):
        if row < last_ahead:
            prefetch(pairs, _cell(codes, folds, n_folds, row + np.uint64(2 * AHEAD)))
        pairs[_cell(codes, folds, n_folds, row)] += 1 + (np.int64(labels[row]) << 32)


def running_sums(backend: Backend, window: Window, response: Response) -> Array:
    """Here, and not with the other kernels of time, because it shares the helpers above."""
    codes, size, usable, decay, readers = window
    out = np.empty((len(response.values), 1 + response.width))
    table = np.zeros(size * (out.shape[1] + (decay is not None)))
    times = (None, None) if decay is None else map(frozen, decay)
    readers = codes if readers is None else readers
    _running_sums(table, frozen(codes), frozen(readers), *unpack(response), frozen(usable), *times, out)
    return out


@kernel
def _running_sums(
    table: Array, codes: Array, readers: Array, numbers: Array, classes: Array, weights: Array, usable: Array,
    added: Array, read: Array, out: Array,
) -> None:  # fmt: skip
    """With decay, each group's sums are followed in `table` by the time at which they last changed."""
    n_rows, n_channels = out.shape
    decay_time = np.uint64(n_channels)
    stride = np.uint64(n_channels + (added is not None))
    is_large = len(table) * 8 > CACHED
    n_added = 0
    for row in range(n_rows):
        if is_large and row + AHEAD < n_rows:
            prefetch(table, _cell(readers, None, 1, row + AHEAD) * stride)
        while n_added < (row if usable is None else usable[row]):
            at = _cell(codes, None, 1, np.uint64(n_added)) * stride
            if added is not None:
                kept = np.exp2(-abs(added[n_added] - table[at + decay_time]))
                table[at + decay_time] = added[n_added]
                for channel in range(decay_time):
                    table[at + channel] *= kept
            _add(table, at, np.uint64(n_added), numbers, classes, weights)
            n_added += 1
        at = _cell(readers, None, 1, row) * stride
        kept = 1.0 if read is None else np.exp2(-abs(read[row] - table[at + decay_time]))
        out[row, 0] = table[at] * kept
        out[row, 1] = table[at + np.uint64(1)] * kept
        for channel in range(np.uint64(2), decay_time):
            out[row, channel] = table[at + channel] * kept


# Leaving folds out.


def _each_fold(sums: Array) -> tuple[int, ...]:
    """A tuple's length is known to the compiler, which then unrolls these short loops."""
    return tuple(range(sums.shape[1]))


def sum_other_folds_part(backend: Backend, sums: Array, totals: Array) -> None:
    if len(sums) == 1:  # Not worth compiling for.
        reference.sum_other_folds_part(backend, sums, totals)
    else:
        _sum_other_folds(sums, _each_fold(sums), totals, np.empty(sums.shape[1], sums.dtype))


@kernel
def _sum_other_folds(sums: Array, folds: tuple[int, ...], totals: Array, before: Array) -> None:
    size, n_folds, n_channels = len(sums), len(folds), sums.shape[2]
    for code in range(size):
        for channel in range(n_channels):
            total = after = sums.dtype.type(0)
            for fold in range(n_folds):
                before[fold] = total
                total += sums[code, fold, channel]
            totals[code, channel] = total
            for from_end in range(n_folds):
                at = np.uint64(n_folds - 1 - from_end)
                own = sums[code, at, channel]
                sums[code, at, channel] = before[at] + after
                after += own


def pool_other_folds_part(backend: Backend, sums: Array, spread: Array, totals: Array) -> None:
    if len(sums) == 1:  # Not worth compiling for.
        reference.pool_other_folds_part(backend, sums, spread, totals)
    else:
        _pool_other_folds(frozen(sums), spread, totals, np.empty((sums.shape[1], 3)))


@helper
def _pooled(a: Any, b: Any) -> Any:
    """Chan's update. Each is a weight, a mean and a spread."""
    n, distance = a[0] + b[0], b[1] - a[1]
    share = b[0] / (n + (n == 0))
    return n, a[1] + share * distance, a[2] + b[2] + a[0] * share * distance * distance


@kernel
def _pool_other_folds(sums: Array, spread: Array, totals: Array, before: Array) -> None:
    size, n_folds = spread.shape
    for code in range(size):
        pooled = after = 0.0, 0.0, 0.0
        for fold in range(n_folds):
            before[fold, 0], before[fold, 1], before[fold, 2] = pooled
            n = sums[code, fold, 0]
            pooled = _pooled(pooled, (n, sums[code, fold, 1] / (n + (n == 0)), spread[code, fold]))
        totals[code] = pooled[2]
        for fold in range(n_folds - 1, -1, -1):
            n, own = sums[code, fold, 0], spread[code, fold]
            spread[code, fold] = _pooled((before[fold, 0], before[fold, 1], before[fold, 2]), after)[2]
            after = _pooled(after, (n, sums[code, fold, 1] / (n + (n == 0)), own))


# Profiles, and the kinds of small cells.


def size_profile_part(backend: Backend, sums: Array, centre: Array) -> Array:
    profile = np.zeros((len(centre), SIZE_BINS, 2 + centre.shape[1]))
    _size_profile(frozen(sums), frozen(centre), profile)
    return profile


def sum_others_and_tally_part(backend: Backend, sums: Array, totals: Array) -> tuple[Array, Array]:
    tally, large = np.zeros(sums.shape[1] * FEW**2, dtype=np.int64), np.empty(len(sums), dtype=np.int64)
    return tally, large[: _count_and_tally(as_pairs(sums), _each_fold(sums), totals, tally, large)]


@kernel
def _size_profile(sums: Array, centre: Array, profile: Array) -> None:
    size, n_folds, n_channels = sums.shape
    for code in range(size):
        for fold in range(n_folds):
            n = np.float64(sums[code, fold, 0])
            rounded = int(np.float64(n).view(np.int64) + (1 << (SIZE_BIN_SHIFT - 1))) >> SIZE_BIN_SHIFT
            at = np.uint64(min(max(rounded - SIZE_BIN_ZERO, 0), SIZE_BINS - 1))
            share = 1 / max(n, 1e-300)  # An empty cell has a sum of zero, and so adds nothing.
            profile[fold, at, 0] += n > 0
            profile[fold, at, 1] += n
            for k in range(np.uint64(n_channels - 1)):
                distance = sums[code, fold, k + np.uint64(1)] - n * centre[fold, k]
                profile[fold, at, k + np.uint64(2)] += distance * distance * share


@kernel
def _count_and_tally(pairs: Array, folds: tuple[int, ...], totals: Array, tally: Array, large: Array) -> int:
    """Leaves each fold out of int32 pairs. Tallies the kinds of the new cells, or lists their code if it is large."""
    n_large = 0
    for code in range(len(totals)):
        total = 0
        for fold in range(len(folds)):
            total += pairs[code, fold]
        is_large = total & 0xFFFFFFFF >= FEW
        large[np.uint64(n_large)] = code
        n_large += is_large
        for fold in range(len(folds)):
            pairs[code, fold] = others = total - pairs[code, fold]
            kind = 0 if is_large else (others & 0xFFFFFFFF) * FEW + (others >> 32)
            tally[np.uint64(fold * FEW * FEW + kind)] += 1
        totals[code, 0], totals[code, 1] = total & 0xFFFFFFFF, total >> 32
    return n_large
