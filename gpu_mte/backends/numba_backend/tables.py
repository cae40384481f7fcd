"""Loops over tables of sums, which are passed flat. An argument that is None compiles away."""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, CACHED, inline, kernel, prefetch
from gpu_mte.backends.protocol import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS

TILE = 2048
"""Rows whose cells are listed at a time."""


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
def add_rows(
    sums: Array, n_folds: int, n_channels: int, codes: Array, folds: Array, numbers: Array, classes: Array,
    weights: Array, start: int, stop: int, low: int, high: int, listed: Array,
) -> None:  # fmt: skip
    """A large table gets only the rows whose codes are from `low` up to `high`, so that threads can share it."""
    stride, n_owned = np.uint64(n_channels), np.uint64((high - low) * n_folds)
    if len(sums) * sums.itemsize <= CACHED:
        for row in range(np.uint64(start), np.uint64(stop)):
            _add(sums, _cell(codes, folds, n_folds, row) * stride, row, numbers, classes, weights)
        return
    for first in range(start, stop, TILE):
        n_listed = np.uint64(0)
        for row in range(np.uint64(first), np.uint64(min(first + TILE, stop))):
            cell = _cell(codes, folds, n_folds, row)
            # Written first and kept or not after, because a branch here is a coin toss.
            listed[0, n_listed], listed[1, n_listed] = cell * stride, row
            n_listed += np.uint64(cell - np.uint64(low * n_folds) < n_owned)
        for i in range(n_listed):
            prefetch(sums, listed[0, i + np.uint64(AHEAD)])
            _add(sums, listed[0, i], listed[1, i], numbers, classes, weights)


@kernel
def add_squares(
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
def sum_other_folds(sums: Array, n_folds: int, n_channels: int, totals: Array, before: Array, after: Array) -> None:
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
def sum_other_wide_folds(sums: Array, totals: Array, before: Array, after: Array) -> None:
    """For many classes, where the channels make the innermost loops long. `before[0]` holds zeros."""
    size, n_folds, n_channels = sums.shape
    for code in range(size):
        for fold in range(n_folds):
            for channel in range(n_channels):
                before[fold + 1, channel] = before[fold, channel] + sums[code, fold, channel]
        for channel in range(n_channels):
            totals[code, channel] = before[n_folds, channel]
            after[channel] = 0
        for fold in range(n_folds - 1, -1, -1):
            cell, earlier = sums[code, np.uint64(fold)], before[np.uint64(fold)]
            for channel in range(n_channels):
                own = cell[channel]
                cell[channel] = earlier[channel] + after[channel]
                after[channel] += own


@kernel
def size_profile(sums: Array, centre: Array, profile: Array) -> None:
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
def running_sums(
    table: Array, codes: Array, readers: Array, numbers: Array, classes: Array, weights: Array, usable: Array,
    added: Array, read: Array, out: Array,
) -> None:  # fmt: skip
    """With decay, each group's sums are followed in `table` by the time at which they last changed."""
    n_rows, n_channels = out.shape
    stamp = np.uint64(n_channels)
    stride = np.uint64(n_channels + (added is not None))
    is_large = len(table) * 8 > CACHED
    n_added = 0
    for row in range(n_rows):
        if is_large and row + AHEAD < n_rows:
            prefetch(table, _cell(readers, None, 1, row + AHEAD) * stride)
        while n_added < (row if usable is None else usable[row]):
            at = _cell(codes, None, 1, np.uint64(n_added)) * stride
            if added is not None:
                kept = np.exp2(-abs(added[n_added] - table[at + stamp]))
                table[at + stamp] = added[n_added]
                for channel in range(stamp):
                    table[at + channel] *= kept
            _add(table, at, np.uint64(n_added), numbers, classes, weights)
            n_added += 1
        at = _cell(readers, None, 1, row) * stride
        kept = 1.0 if read is None else np.exp2(-abs(read[row] - table[at + stamp]))
        out[row, 0] = table[at] * kept
        out[row, 1] = table[at + np.uint64(1)] * kept
        for channel in range(np.uint64(2), stamp):
            out[row, channel] = table[at + channel] * kept
