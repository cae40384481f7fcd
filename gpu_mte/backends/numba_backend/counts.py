"""Tables that only count rows, as those of a class target without weights do.

A large table is read and written at random, so its speed is that of the memory that it fits in. These loops touch
one or two bytes for each row, and leave the full table to passes that run in order.
"""

import threading

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, CACHED, frozen, kernel, load_word, prefetch, store_word
from gpu_mte.backends.numpy_tables import FEW
from gpu_mte.backends.protocol import Response
from gpu_mte.backends.threads import Threads, blocks

_MOST_COPIES = 4
"""Of a large table of bytes, which then take no more memory than the table that they fill."""


def count_rows(table: Array, codes: Array | None, folds: Array | None, response: Response, threads: Threads) -> None:
    """Fill a (size, n_folds, 1 + width) table. Each thread counts in bytes of its own, and lists those that wrap."""
    size, n_folds, n_channels = table.shape
    n_labels = response.n_classes or 2
    n_counters = size * n_folds * n_labels
    n_copies = min(threads.n_threads, 1 + len(response.values) // max(n_counters // 4, 2**16))
    n_copies = min(n_copies, _MOST_COPIES if n_counters > CACHED else 256)
    # Rows are a cache line longer than they need be, so that no two threads write to one line.
    counters, copy_of = np.zeros((n_copies, n_counters + 64), dtype=np.uint8), {}
    unused = iter(range(n_copies))
    labels, codes, folds = frozen(response.values), frozen(codes), frozen(folds)
    wrapped = []

    def count(rows: slice) -> None:
        if (thread := threading.get_ident()) not in copy_of:
            copy_of[thread] = next(unused)
        found = np.empty(len(labels[rows]), dtype=np.int64)  # Pages that are never written cost nothing.
        ids = (None if ids is None else ids[rows] for ids in (codes, folds))
        wrapped.append(found[: _count(counters[copy_of[thread]], n_folds, n_labels, *ids, labels[rows], found)].copy())

    threads.map(count, blocks(len(labels), 2**18), most=n_copies)
    cells = table.reshape(-1, n_channels)

    def widen(start: int, stop: int) -> None:
        for first in range(start, stop, step := max(1, 2**17 // n_labels)):
            own = counters[: max(1, len(copy_of)), first * n_labels : min(first + step, stop) * n_labels]
            _widen(own.sum(axis=0, dtype=np.uint16), n_labels, cells[first : min(first + step, stop)].reshape(-1))

    threads.each_range(widen, len(cells), 2**19 // n_labels + 1)
    cell, label = np.divmod(np.concatenate([np.empty(0, dtype=np.int64), *wrapped]), n_labels)
    entries, full_byte = table.reshape(-1), table.dtype.type(256)
    np.add.at(entries, cell * n_channels, full_byte)
    np.add.at(entries, cell * n_channels + 1 + label if response.n_classes else cell[label == 1] * 2 + 1, full_byte)


@kernel
def _count(
    counters: Array, n_folds: int, n_labels: int, codes: Array, folds: Array, labels: Array, wrapped: Array
) -> int:
    n_wrapped, code_step = 0, n_folds * n_labels
    last_ahead = np.uint64(len(labels) - 2 * AHEAD if len(counters) > CACHED and len(labels) > 2 * AHEAD else 0)
    for row in range(np.uint64(len(labels))):
        if codes is not None:  # noqa: SIM102 (Numba drops only a test that stands alone.)
            if row < last_ahead:
                ahead = row + np.uint64(2 * AHEAD)
                prefetch(counters, codes[ahead] * code_step + (0 if folds is None else folds[ahead]) * n_labels)
        code, fold = 0 if codes is None else codes[row], 0 if folds is None else folds[row]
        at = np.uint64(code * code_step + fold * n_labels + labels[row])
        counters[at] += 1
        if not counters[at]:
            wrapped[n_wrapped] = at
            n_wrapped += 1
    return n_wrapped


@kernel
def _widen(counts: Array, n_labels: int, table: Array) -> None:
    """From a count for each label to each cell's total and then its ones, or each of its classes."""
    if len(table) == len(counts):
        for cell in range(len(table) // 2):
            table[2 * cell], table[2 * cell + 1] = counts[2 * cell] + counts[2 * cell + 1], counts[2 * cell + 1]
        return
    for cell in range(len(counts) // n_labels):
        total, source, target = 0, np.uint64(cell * n_labels), np.uint64(cell * (n_labels + 1))
        for label in range(np.uint64(n_labels)):
            table[target + np.uint64(1) + label] = counts[source + label]
            total += counts[source + label]
        table[target] = total


@kernel
def count_other_folds(pairs: Array, n_folds: int, totals: Array) -> None:
    """`sum_other_folds` for int32 pairs, passed as int64. Subtracting whole numbers leaves no trace of them."""
    at, step = np.uint64(0), np.uint64(n_folds)
    for code in range(len(totals)):
        total = 0
        for fold in range(step):
            total += pairs[at + fold]
            if total < 0:  # Never so, but it stops the compiler from vectorising so short a loop.
                return
        for fold in range(step):
            pairs[at + fold] = total - pairs[at + fold]
        totals[code, 0], totals[code, 1] = total & 0xFFFFFFFF, total >> 32
        at += step


@kernel
def count_and_tally(pairs: Array, n_folds: int, totals: Array, tally: Array, large: Array) -> int:
    """`count_other_folds`, which also tallies the kinds of the new cells, or lists their code if one is large."""
    at, step, n_large = np.uint64(0), np.uint64(n_folds), 0
    for code in range(len(totals)):
        total, fewest = 0, 2**31
        for fold in range(step):
            total += pairs[at + fold]
            fewest = min(fewest, pairs[at + fold] & 0xFFFFFFFF)
            if total < 0:  # As above.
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
def count_other_folds_by_class(table: Array, n_folds: int, n_channels: int, totals: Array) -> None:
    """`sum_other_folds` for a flat int32 table, two channels to a word. With an odd number, the first goes alone."""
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


@kernel
def classify_cells(pairs: Array, n_folds: int, kinds: Array, large: Array) -> int:
    """`numpy_tables.classify_cells`: fills `kinds`, lists the large cells in `large`, and returns their number."""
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


@kernel
def tally(kinds: Array, counts: Array) -> None:
    for cell in range(len(kinds)):
        counts[kinds[cell]] += 1
