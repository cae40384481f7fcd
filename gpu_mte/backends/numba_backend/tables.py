"""Loops over tables of sums, which are passed flat. An argument that is None compiles away."""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, inline, kernel, prefetch
from gpu_mte.backends.protocol import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS

_BLOCK = 2048
_CACHED = 2**18
"""Bytes of a table that stays in a core's own cache, where prefetching only costs."""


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
    weights: Array, start: int, stop: int,
) -> None:  # fmt: skip
    is_large, stride, end = sums.nbytes > _CACHED, np.uint64(n_channels), np.uint64(stop)
    for row in range(np.uint64(start), end):
        if is_large and row + np.uint64(AHEAD) < end:
            prefetch(sums, _cell(codes, folds, n_folds, row + np.uint64(AHEAD)) * stride)
        _add(sums, _cell(codes, folds, n_folds, row) * stride, row, numbers, classes, weights)


@kernel
def add_owned_rows(
    sums: Array, n_folds: int, n_channels: int, codes: Array, folds: Array, numbers: Array, classes: Array,
    weights: Array, low: int, high: int,
) -> None:  # fmt: skip
    """Add only the rows with codes from `low` up to `high`, so that threads can share one large table."""
    owned = np.empty(_BLOCK, dtype=np.uint32)
    stride = np.uint64(n_channels)
    for start in range(0, len(codes), _BLOCK):
        n_owned = np.uint64(0)
        for row in range(np.uint64(start), np.uint64(min(start + _BLOCK, len(codes)))):
            owned[n_owned] = row  # Written first and kept or not after, because a branch here is a coin toss.
            n_owned += np.uint64(np.uint64(codes[row] - low) < np.uint64(high - low))
        for i in range(n_owned):
            if i + np.uint64(AHEAD) < n_owned:
                prefetch(sums, _cell(codes, folds, n_folds, owned[i + np.uint64(AHEAD)]) * stride)
            _add(sums, _cell(codes, folds, n_folds, owned[i]) * stride, owned[i], numbers, classes, weights)


@kernel
def add_squares(
    centres: Array,
    n_folds: int,
    codes: Array,
    folds: Array,
    numbers: Array,
    weights: Array,
    start: int,
    stop: int,
) -> Array:
    squares = np.zeros(len(centres))
    for row in range(np.uint64(start), np.uint64(stop)):
        cell = _cell(codes, folds, n_folds, row)
        squares[cell] += (1.0 if weights is None else weights[row]) * (numbers[row] - centres[cell]) ** 2
    return squares


@kernel
def sum_other_folds(sums: Array, n_folds: int, n_channels: int, totals: Array) -> None:
    # Blocks of codes make the innermost loops long, though there are few folds and channels.
    block = max(1, 128 // n_channels)
    before = np.empty((n_folds, block), sums.dtype)
    after = np.empty(block, sums.dtype)
    stride, size = np.uint64(n_folds * n_channels), len(totals) // n_channels
    for start in range(0, size, block):
        n_codes = np.uint64(min(block, size - start))
        for channel in range(n_channels):
            after[:] = 0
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


@kernel
def size_profile(sums: Array, centre: Array) -> Array:
    n_folds, width = centre.shape
    profile = np.zeros((n_folds, SIZE_BINS, 2 + width))
    cells, bins = sums.reshape(-1), profile.reshape(-1)
    one, cell = np.uint64(1), np.uint64(0)
    for _ in range(len(sums)):
        for fold in range(n_folds):
            n = np.float64(cells[cell])
            rounded = np.int64(np.float64(n).view(np.int64) + (1 << (SIZE_BIN_SHIFT - 1))) >> SIZE_BIN_SHIFT
            at = np.uint64((fold * SIZE_BINS + min(max(int(rounded) - SIZE_BIN_ZERO, 0), SIZE_BINS - 1)) * (2 + width))
            divisor = max(n, 1e-300)  # An empty cell has a sum of zero, and so adds nothing.
            bins[at] += n > 0
            bins[at + one] += n
            bins[at + one + one] += (cells[cell + one] - n * centre[fold, 0]) ** 2 / divisor
            if width > 1:
                for k in range(one, np.uint64(width)):
                    bins[at + one + one + k] += (cells[cell + one + k] - n * centre[fold, k]) ** 2 / divisor
            cell += np.uint64(1 + width)
    return profile


@kernel
def smoothed_means(
    sums: Array, n_folds: int, cells: Array, folds: Array, fold_prior: Array, row_prior: Array, strength: Array,
    out: Array, start: int, stop: int,
) -> None:  # fmt: skip
    width = len(out)
    is_large, end = cells is not None and sums.nbytes > _CACHED, np.uint64(stop)
    fold_stride = np.uint64((1 + width) * (n_folds > 1))
    cell_stride = np.uint64((1 + width) * n_folds)
    # One class at a time over a block of rows: the block's cells are still cached for the next class.
    for first in range(start, stop, 512 if width > 1 else max(stop, 1)):
        last = np.uint64(min(first + 512, stop) if width > 1 else stop)
        for k in range(np.uint64(width)):
            for row in range(np.uint64(first), last):
                ahead = row + np.uint64(AHEAD)
                if is_large and ahead < end:
                    fold = np.uint64(0 if folds is None else folds[ahead])
                    cell = np.uint64(ahead if cells is None else cells[ahead])
                    prefetch(sums, cell * cell_stride + fold * fold_stride + k)
                fold = np.uint64(0 if folds is None else folds[row])
                cell = np.uint64(row if cells is None else cells[row])
                at = cell * cell_stride + fold * fold_stride
                prior = 0.0
                if fold_prior is not None:
                    prior = fold_prior[fold, k]
                if row_prior is not None:
                    prior = row_prior[row, k]
                n, m = sums[at], strength[fold, k]
                out[k, row] = _choose(n > 0, (sums[at + k + np.uint64(1)] + m * prior) / (n + m), prior)


@inline
def _choose(condition: Any, if_true: float, if_false: float) -> Any:
    """Select by bit mask: whether a rare category has rows in other folds cannot be predicted."""
    mask = -np.int64(condition)
    bits = (np.float64(if_true).view(np.int64) & mask) | (np.float64(if_false).view(np.int64) & ~mask)
    return np.int64(bits).view(np.float64)


@kernel
def running_sums(
    table: Array, codes: Array, numbers: Array, classes: Array, weights: Array, usable: Array, added: Array,
    read: Array, out: Array,
) -> None:  # fmt: skip
    """With decay, each group's sums are followed in `table` by the time at which they last changed."""
    n_rows, n_channels = out.shape
    stamp = np.uint64(n_channels)
    stride = np.uint64(n_channels + (added is not None))
    is_large = table.nbytes > _CACHED
    n_added = 0
    for row in range(n_rows):
        if is_large and row + AHEAD < n_rows:
            prefetch(table, _cell(codes, None, 1, row + AHEAD) * stride)
        while n_added < (row if usable is None else usable[row]):
            at = _cell(codes, None, 1, np.uint64(n_added)) * stride
            if added is not None:
                kept = np.exp2(-abs(added[n_added] - table[at + stamp]))
                table[at + stamp] = added[n_added]
                for channel in range(stamp):
                    table[at + channel] *= kept
            _add(table, at, np.uint64(n_added), numbers, classes, weights)
            n_added += 1
        at = _cell(codes, None, 1, row) * stride
        kept = 1.0 if read is None else np.exp2(-abs(read[row] - table[at + stamp]))
        out[row, 0] = table[at] * kept
        out[row, 1] = table[at + np.uint64(1)] * kept
        for channel in range(np.uint64(2), stamp):
            out[row, channel] = table[at + channel] * kept
