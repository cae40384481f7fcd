"""Loops over tables of sums, which are passed flat. An argument that is None compiles away."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import (
    AHEAD,
    CACHED,
    frozen,
    helper,
    inline,
    kernel,
    load_word,
    prefetch,
    store_word,
)
from gpu_mte.backends.numpy import sums as reference
from gpu_mte.backends.numpy.sums import FEW, as_pairs, holds_counts
from gpu_mte.backends.threads import split
from gpu_mte.backends.types import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Decay, Response

_LISTED = 2048
"""Rows whose cells are listed at a time."""
_TILE = 64
"""Codes that are worked on together, so that several share an instruction."""


# Adding rows.


def add_rows(backend: Backend, table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
    """Threads share a large table by ranges of codes."""
    size, n_folds, n_channels = table.shape
    codes, folds, n_rows = frozen(codes), frozen(folds), len(response.values)
    arguments = table.reshape(-1), n_folds, n_channels, codes, folds, *unpack(response)
    is_shared = codes is not None and table.nbytes > 8 * CACHED

    def add(rows: tuple[int, int], owned: tuple[int, int]) -> None:
        if holds_counts(table) and owned == (0, size):
            _count_pairs(as_pairs(table).reshape(-1), n_folds, codes, folds, frozen(response.values), *rows)
        else:
            _add_rows(*arguments, *rows, *owned, np.zeros((2, _LISTED + AHEAD), dtype=np.uint64))

    # Each thread reads every row, so only those that are idle are asked, and asked again now and then.
    for rows in split(n_rows, n_rows // 2**19 if is_shared else 1):
        n_owners = backend.threads.n_free if is_shared and rows[1] >= 2**17 else 1
        backend.threads.map(partial(add, rows), _balanced_ranges(codes, size, n_owners))


def add_squares(
    backend: Backend, centres: Array, squares: Array, codes: Array | None, folds: Array | None, response: Response
) -> None:
    numbers, _, weights = unpack(response)
    flat = squares.reshape(-1), frozen(centres).reshape(-1)
    _add_squares(*flat, centres.shape[1], frozen(codes), frozen(folds), numbers, weights)


def _balanced_ranges(codes: Array, size: int, n_ranges: int) -> list[tuple[int, int]]:
    """Ranges of codes with about as many rows each."""
    if n_ranges == 1:
        return [(0, size)]
    sample = np.sort(codes[:: max(1, len(codes) // 2048)])
    edges = sorted({0, size, *sample[len(sample) * np.arange(1, n_ranges) // n_ranges].tolist()})
    return list(pairwise(edges))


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
    weights: Array, start: int, stop: int, low: int, high: int, listed: Array,
) -> None:  # fmt: skip
    """A large table gets only the rows whose codes are from `low` up to `high`, so that threads can share it."""
    stride, n_owned = np.uint64(n_channels), np.uint64((high - low) * n_folds)
    if len(sums) * sums.itemsize <= CACHED:
        for row in range(np.uint64(start), np.uint64(stop)):
            _add(sums, _cell(codes, folds, n_folds, row) * stride, row, numbers, classes, weights)
        return
    for first in range(start, stop, _LISTED):
        n_listed = np.uint64(0)
        for row in range(np.uint64(first), np.uint64(min(first + _LISTED, stop))):
            cell = _cell(codes, folds, n_folds, row)
            # Written first and kept or not after, because a branch here could not be predicted.
            listed[0, n_listed], listed[1, n_listed] = cell * stride, row
            n_listed += np.uint64(cell - np.uint64(low * n_folds) < n_owned)
        for i in range(n_listed):
            prefetch(sums, listed[0, i + np.uint64(AHEAD)])
            _add(sums, listed[0, i], listed[1, i], numbers, classes, weights)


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
def _count_pairs(pairs: Array, n_folds: int, codes: Array, folds: Array, labels: Array, start: int, stop: int) -> None:
    """Each cell's two int32 counts are passed as one int64, so that one addition serves both."""
    last_ahead = np.uint64(max(stop - 2 * AHEAD, 0) if len(pairs) * 8 > CACHED else 0)
    for row in range(np.uint64(start), np.uint64(stop)):
        if row < last_ahead:
            prefetch(pairs, _cell(codes, folds, n_folds, row + np.uint64(2 * AHEAD)))
        pairs[_cell(codes, folds, n_folds, row)] += 1 + (np.int64(labels[row]) << 32)


def running_sums(
    backend: Backend,
    codes: Array | None,
    size: int,
    response: Response,
    usable: Array | None,
    decay: Decay | None,
    readers: Array | None = None,
) -> Array:
    """Here, and not with the other kernels of time, because it shares the helpers above."""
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


def sum_other_folds_part(backend: Backend, sums: Array, totals: Array) -> None:
    size, n_folds, n_channels = sums.shape
    if size == 1 or not sums.flags.c_contiguous:  # Not worth compiling for.
        reference.sum_other_folds_part(backend, sums, totals)
    elif sums.dtype == np.int32:
        _count_other_folds(sums.reshape(-1), n_folds, n_channels, totals.reshape(-1))
    else:
        scratch = np.empty((n_folds, _TILE)), np.zeros(_TILE)
        _sum_other_folds(sums.reshape(-1), n_folds, n_channels, totals.reshape(-1), *scratch)


@kernel
def _sum_other_folds(sums: Array, n_folds: int, n_channels: int, totals: Array, before: Array, after: Array) -> None:
    """`before` is scratch of shape (n_folds, block) and `after` of (block,).

    Blocks of codes make the innermost loops long, though there are few folds and channels.
    """
    block, stride, size = len(after), np.uint64(n_folds * n_channels), len(totals) // n_channels
    for start in range(0, size, block):
        n_codes = np.uint64(min(block, size - start))
        for channel in range(n_channels):
            for fold in range(n_folds):
                at = np.uint64((start * n_folds + fold) * n_channels + channel)
                for i in range(n_codes):
                    before[fold, i] = after[i]
                    after[i] += sums[at + i * stride]
            for i in range(n_codes):
                totals[np.uint64(start * n_channels + channel) + i * np.uint64(n_channels)] = after[i]
                after[i] = 0
            for fold in range(n_folds - 1, -1, -1):
                at = np.uint64((start * n_folds + fold) * n_channels + channel)
                for i in range(n_codes):
                    own = sums[at + i * stride]
                    sums[at + i * stride] = before[fold, i] + after[i]
                    after[i] += own
            for i in range(n_codes):
                after[i] = 0


@kernel
def _count_other_folds(table: Array, n_folds: int, n_channels: int, totals: Array) -> None:
    """For a flat int32 table, two channels to a word. With an odd number, the first goes alone.

    Whole numbers subtract exactly, so here the total less a fold's own counts cannot leak them.
    """
    stride, length = np.uint64(n_channels), np.uint64(n_folds * n_channels)
    for code in range(np.uint64(len(totals) // n_channels)):
        first, end = code * length, code * length + length
        if n_channels & 1:
            at, total = first, 0
            while at < end:
                total += table[at]
                at += stride
            at, totals[code * stride] = first, total
            while at < end:
                table[at] = total - table[at]
                at += stride
        for channel in range(np.uint64(n_channels & 1), stride, np.uint64(2)):
            at, pair = first + channel, np.uint64(0)
            while at < end:
                pair += load_word(table, at)
                at += stride
            totals[code * stride + channel] = np.int32(pair)
            totals[code * stride + channel + np.uint64(1)] = np.int32(pair >> np.uint64(32))
            at = first + channel
            while at < end:
                store_word(table, at, pair - load_word(table, at))
                at += stride


def pool_other_folds_part(backend: Backend, sums: Array, spread: Array, totals: Array) -> None:
    if len(sums) == 1:  # Not worth compiling for.
        reference.pool_other_folds_part(backend, sums, spread, totals)
        return
    own, before = np.zeros((2, sums.shape[1] + 1, 3, _TILE))
    _pool_other_folds(frozen(sums), spread, totals, own, before, np.empty((3, _TILE)), np.empty((3, _TILE)))


@helper
def _divide(numerator: Any, denominator: Any) -> Any:
    return numerator / (denominator + (denominator == 0))


@kernel
def _pool(a: Array, b: Array, out: Array) -> None:
    """Each is (3, tile): weights, sums and spreads."""
    for i in range(_TILE):
        distance = _divide(a[1, i], a[0, i]) - _divide(b[1, i], b[0, i])
        out[2, i] = a[2, i] + b[2, i] + _divide(a[0, i] * b[0, i], a[0, i] + b[0, i]) * (distance * distance)
    for i in range(_TILE):
        out[0, i], out[1, i] = a[0, i] + b[0, i], a[1, i] + b[1, i]


@kernel
def _pool_other_folds(
    sums: Array, spread: Array, totals: Array, own: Array, before: Array, after: Array, spare: Array
) -> None:
    """`before[0]` and the last of `own` hold zeros."""
    size, n_folds = spread.shape
    for first in range(0, size, _TILE):
        base, length = np.uint64(first), np.uint64(min(_TILE, size - first))
        for fold in range(n_folds):
            for i in range(length):
                own[fold, 0, i], own[fold, 1, i] = sums[base + i, fold, 0], sums[base + i, fold, 1]
                own[fold, 2, i] = spread[base + i, fold]
            _pool(before[fold], own[fold], before[fold + 1])
        for i in range(length):
            totals[base + i] = before[n_folds, 2, i]
        later = own[n_folds]
        for fold in range(n_folds - 1, -1, -1):
            _pool(before[fold], later, spare)
            for i in range(length):
                spread[base + i, fold] = spare[2, i]
            if fold:
                _pool(own[fold], later, spare)
                after, spare = spare, after
                later = after


# Profiles, and the kinds of small cells.


def size_profile_part(backend: Backend, sums: Array, centre: Array) -> Array:
    profile = np.zeros((len(centre), SIZE_BINS, 2 + centre.shape[1]))
    _size_profile(frozen(sums), frozen(centre), profile)
    return profile


def sum_others_and_tally_part(backend: Backend, sums: Array, totals: Array) -> tuple[Array, Array]:
    tally, large = np.zeros(sums.shape[1] * FEW**2, dtype=np.int64), np.empty(len(sums), dtype=np.int64)
    return tally, large[: _count_and_tally(as_pairs(sums).reshape(-1), sums.shape[1], totals, tally, large)]


def classify_cells(backend: Backend, sums: Array, kinds: Array) -> Array:
    large = np.empty(len(kinds), dtype=np.int64)  # Pages that are never written cost nothing.
    return large[: _classify_cells(frozen(as_pairs(sums)).reshape(-1), sums.shape[1], kinds, large)]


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
def _count_and_tally(pairs: Array, n_folds: int, totals: Array, tally: Array, large: Array) -> int:
    """Leaves each fold out of int32 pairs. Tallies the kinds of the new cells, or lists their code if one is large."""
    at, step, n_large = np.uint64(0), np.uint64(n_folds), 0
    for code in range(len(totals)):
        total, fewest = 0, 2**31
        for fold in range(step):
            total += pairs[at + fold]
            fewest = min(fewest, pairs[at + fold] & 0xFFFFFFFF)
            if total < 0:  # Never so, but it stops the compiler from vectorising so short a loop.
                return 0
        is_large = (total & 0xFFFFFFFF) - fewest >= FEW
        large[n_large] = code
        n_large += is_large
        for fold in range(step):
            pairs[at + fold] = others = total - pairs[at + fold]
            kind = 0 if is_large else (others & 0xFFFFFFFF) * FEW + (others >> 32)
            tally[fold * np.uint64(FEW * FEW) + np.uint64(kind)] += 1
        totals[code, 0], totals[code, 1] = total & 0xFFFFFFFF, total >> 32
        at += step
    return n_large


@kernel
def _classify_cells(pairs: Array, n_folds: int, kinds: Array, large: Array) -> int:
    """Fills `kinds`, lists the large cells in `large`, and returns their number."""
    n_large, fold_start, n_small = 0, 0, n_folds * FEW * FEW
    for cell in range(len(pairs)):
        n, ones = pairs[cell] & 0xFFFFFFFF, pairs[cell] >> 32
        kinds[cell] = fold_start + n * FEW + ones
        if n >= FEW:
            large[n_large] = cell
            n_large += 1
        fold_start += FEW * FEW
        if fold_start == n_small:
            fold_start = 0
    return n_large
