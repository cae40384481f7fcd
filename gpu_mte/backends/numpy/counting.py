"""The row-sized work behind the metrics: counting labels, and sorting scores.

Arrays are not empty. Weights are float64, or None for ones. Counts are int64 without weights and float64 with them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from timeit import timeit
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.threads import Threads, blocks

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

_NETWORK = 256
_FEW = 2**12
"""So few keys do not repay a round of partitioning."""
_IN_CACHE = 2**16
_PER_THREAD = 2**18
_TABLE_BITS = 18

Partition = Callable[[Array, int, int, Array | None, int], tuple[Array, Array]]
"""A counting sort like `_partition`."""


def count_matrix(backend: "Backend", true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
    """A square matrix whose row and column numbers are the labels, which are integers of any width.

    It may end in empty rows and columns. None if a label is negative or reaches `most`, a power of two.
    """
    # Read as unsigned, a negative label is a large one, so a maximum checks both ends.
    tops = [labels.view(f"u{labels.dtype.itemsize}").max() for labels in (true, predicted)]
    if backend.on_device:  # One wait serves both.
        tops = to_host(backend.xp.stack([top.astype("uint64") for top in tops]))
    side = max(map(int, tops)) + 1
    if side > most or (side > 128 and "int8" in (true.dtype.name, predicted.dtype.name)):
        return None
    return _bincount(backend, [true, predicted], weights, side).reshape(side, side)


def add_to_matrix(backend: "Backend", matrix: Array, true: Array, predicted: Array) -> bool:
    """Add rows in place to an int64 `matrix` whose side is a power of two, if they all fit; else none."""
    added = backend.count_matrix(true, predicted, None, len(matrix))
    if added is not None:
        matrix[: len(added), : len(added)] += added
    return added is not None


def count_margins(backend: "Backend", true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
    """Shape (3, size): the diagonal, row totals and column totals for int32 codes below `size`."""
    # Hits and misses get a bin each, which spares a row-sized selection.
    by_outcome = _bincount(backend, [true != predicted, true], weights, size, n_bins=2 * size).reshape(2, size)
    return backend.xp.stack([by_outcome[0], by_outcome.sum(axis=0), _bincount(backend, [predicted], weights, size)])


def count_cells(backend: "Backend", columns: Sequence[Array], weights: Array | None, size: int) -> tuple[Array, Array]:
    """The distinct rows of codes as ascending int64 numbers in base `size`, and the count of each.

    Rows that count for 0 may be left out.
    """
    xp = backend.xp
    if size ** len(columns) <= min(2 * len(columns[0]), 2**24):
        table = _bincount(backend, columns, weights, size)
        keys = xp.flatnonzero(table)
        return keys, table[keys]
    keys = _join_digits(columns, size, "int64")
    if weights is None:
        keys.sort()
    else:
        order = xp.argsort(keys)
        keys, weights = keys[order], weights[order]
    is_first = xp.ones(len(keys), dtype=bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first], xp.bincount(is_first.cumsum() - 1, weights)


def _bincount(backend: "Backend", columns: Sequence[Array], weights: Array | None, base: int, n_bins: int = 0) -> Array:
    n_bins = n_bins or base ** len(columns)
    dtype = "int16" if n_bins < 2**15 else "int32" if n_bins < 2**31 else "int64"
    table: Any = 0
    # On the host a block stays in cache. On a device each block costs waits.
    for rows in blocks(len(columns[0]), max(2**28 if backend.on_device else 2**16, 4 * n_bins)):
        bins = _join_digits([column[rows] for column in columns], base, dtype)
        table += backend.xp.bincount(bins, None if weights is None else weights[rows], n_bins)
    return table


def _join_digits(columns: Sequence[Array], base: int, dtype: str) -> Array:
    number = columns[0].astype(dtype)
    for column in columns[1:]:
        number *= base
        number += column.astype(dtype, copy=False)
    return number


def sort_integers(backend: "Backend", keys: Array) -> Array:
    """The sorted keys, which are contiguous int32 or int64. `keys` is used up, and may be the result.

    NumPy's vectorised quicksort is the best there is on most processors. On AMD's Zen 4 one AVX-512 instruction of its
    partitioning step is microcoded, which makes it six times as slow as without AVX-512. There the keys are split into
    buckets instead, and only NumPy's sorting networks, which serve up to 256 keys, are used.
    """
    if not backend.on_device and len(keys) >= _IN_CACHE and _partitioning_is_slow():
        return sort_by_buckets(backend, keys)
    _sort_by_halves(keys, backend.threads, backend.threads.n_free)
    return keys


def sort_by_buckets(backend: "Backend", keys: Array) -> Array:
    return bucket_sort(keys, backend.threads, _partition)


def _partition(keys: Array, shift: int, first: int, table: Array | None, n_buckets: int) -> tuple[Array, Array]:
    """The keys in order of bucket, and where each bucket starts and the last ends.

    A key's bucket is its cell, `(key >> shift) - first`, or with a `table` the entry nearest to that.
    """
    cells = keys >> shift
    cells -= first
    buckets = cells.astype(np.int32) if table is None else table.take(cells, mode="clip")
    # Transposing a sparse row is a counting sort.
    row = csr_array((keys, buckets, np.array([0, len(keys)], dtype=np.int32)), shape=(1, n_buckets)).tocsc()
    return row.data, row.indptr


@cache
def _partitioning_is_slow() -> bool:
    """Measured, in a millisecond, since it depends on NumPy's build too. The ratio is about 15, or under 3."""
    keys = np.random.default_rng(0).integers(2**62, size=2**12)

    def seconds(width: int) -> float:
        return min(timeit(lambda: np.sort(keys.reshape(-1, width)), number=1) for _ in range(3))

    return seconds(len(keys)) > 6 * seconds(_NETWORK)


def _sort_by_halves(keys: Array, threads: Threads, n_threads: int) -> None:
    """In place."""
    if n_threads < 2 or len(keys) < 2 * _PER_THREAD:
        keys.sort()
        return
    middle = len(keys) // 2
    keys.partition(middle)
    threads.map(lambda half: _sort_by_halves(half, threads, (n_threads + 1) // 2), [keys[:middle], keys[middle:]])


def bucket_sort(keys: Array, threads: Threads, partition: Partition) -> Array:
    """A new array; `keys` is left shuffled. A sample gives buckets of like size, which are then sorted in cache."""
    n_buckets = min(len(keys) // _IN_CACHE + 1, 2048)
    sample = np.sort(keys[np.random.default_rng(0).integers(len(keys), size=32 * n_buckets)])
    shift, first, n_cells = _cells(sample[0], sample[-1], _TABLE_BITS)
    if not shift:  # Else a key far from the sample could overflow, once the first cell is taken from it.
        shift, first, n_cells = _cells(keys.min(), keys.max(), _TABLE_BITS)
    bucket_of_cell = np.bincount((sample[32::32] >> shift) - first, minlength=n_cells).cumsum(dtype=np.int32)

    def partition_block(rows: slice) -> tuple[Array, list[int]]:
        keys[rows], starts = partition(keys[rows], shift, first, bucket_of_cell, n_buckets)
        return keys[rows], starts.tolist()

    parts = threads.map(partition_block, blocks(len(keys), max(_IN_CACHE, 1024 * n_buckets)))
    ends, result = np.sum([starts for _, starts in parts], axis=0), np.empty_like(keys)

    def sort_bucket(bucket: int) -> None:
        own = result[ends[bucket] : ends[bucket + 1]]
        np.concatenate([block[starts[bucket] : starts[bucket + 1]] for block, starts in parts], out=own)
        _sort_evenly_spread(own, partition)

    threads.map(sort_bucket, range(n_buckets))
    return result


def _sort_evenly_spread(keys: Array, partition: Partition) -> None:
    """Any keys are sorted, but only those spread evenly over their range take a single round."""
    if len(keys) <= _FEW:
        keys.sort()
        return
    shift, first, n_cells = _cells(keys.min(), keys.max(), min(len(keys).bit_length() - 4, 13))
    if not shift:  # Each cell is one value.
        keys[:] = (first + np.arange(n_cells)).repeat(np.bincount(keys - first))
        return
    keys[:], starts = partition(keys, shift, first, None, n_cells)
    sizes = np.diff(starts)
    is_crowded = sizes > _NETWORK // 2
    for cell in np.flatnonzero(is_crowded).tolist():
        _sort_evenly_spread(keys[starts[cell] : starts[cell + 1]], partition)
    longest = int(sizes[~is_crowded].max(initial=0))
    if longest > 1:  # Each other cell lies whole in a window, or else in a narrower one across two windows' border.
        _sort_windows(keys, _NETWORK)
        _sort_windows(keys[_NETWORK - longest :], 2 * longest)


def _sort_windows(keys: Array, width: int) -> None:
    whole = len(keys) - len(keys) % _NETWORK
    keys[:whole].reshape(-1, _NETWORK)[:, :width].sort(axis=1)
    keys[whole:].sort()


def _cells(lowest: int, highest: int, n_bits: int) -> tuple[int, int, int]:
    """`(shift, first, count)` such that `(key >> shift) - first` cuts the range into about `2**n_bits` cells."""
    shift = max(0, (int(highest) - int(lowest)).bit_length() - n_bits)
    return shift, int(lowest) >> shift, (int(highest) >> shift) - (int(lowest) >> shift) + 1
