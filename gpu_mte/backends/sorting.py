"""Sorting integers on the host, on every core.

NumPy's vectorised quicksort is the best there is on most processors. On AMD's Zen 4 one AVX-512 instruction of its
partitioning step is microcoded, which makes it six times as slow as without AVX-512. There the keys are dealt into
buckets instead, and only NumPy's sorting networks, which serve up to 256 keys, are used.
"""

from collections.abc import Callable
from functools import cache
from timeit import timeit

import numpy as np
from scipy.sparse import csr_array

from gpu_mte.arrays import Array
from gpu_mte.backends.threads import Threads, blocks

_NETWORK = 256
_FEW = 2**12
"""So few keys do not repay a round of dealing."""
_IN_CACHE = 2**16
_PER_THREAD = 2**18
_TABLE_BITS = 18


Deal = Callable[[Array, int, int, Array | None, int], tuple[Array, Array]]


def deal_keys(keys: Array, shift: int, first: int, table: Array | None, n_buckets: int) -> tuple[Array, Array]:
    """The keys in order of bucket, and where each bucket starts and the last ends.

    A key's bucket is its cell, `(key >> shift) - first`, or with a `table` the entry nearest to that.
    """
    cells = keys >> shift
    cells -= first
    buckets = cells.astype(np.int32) if table is None else table.take(cells, mode="clip")
    # Transposing a sparse row is a counting sort.
    row = csr_array((keys, buckets, np.array([0, len(keys)], dtype=np.int32)), shape=(1, n_buckets)).tocsc()
    return row.data, row.indptr


def suits_buckets(n_keys: int) -> bool:
    return n_keys >= _IN_CACHE and _partitioning_is_slow()


@cache
def _partitioning_is_slow() -> bool:
    """Measured, in a millisecond, since it depends on NumPy's build too. The ratio is about 15, or under 3."""
    keys = np.random.default_rng(0).integers(2**62, size=2**12)

    def seconds(width: int) -> float:
        return min(timeit(lambda: np.sort(keys.reshape(-1, width)), number=1) for _ in range(3))

    return seconds(len(keys)) > 6 * seconds(_NETWORK)


def sort_by_halves(keys: Array, threads: Threads, n_threads: int) -> None:
    """In place."""
    if n_threads < 2 or len(keys) < 2 * _PER_THREAD:
        keys.sort()
        return
    middle = len(keys) // 2
    keys.partition(middle)
    threads.map(lambda half: sort_by_halves(half, threads, (n_threads + 1) // 2), [keys[:middle], keys[middle:]])


def sort_by_buckets(keys: Array, threads: Threads, deal: Deal) -> Array:
    """A new array; `keys` is left shuffled. A sample gives buckets of like size, which are then sorted in cache."""
    n_buckets = min(len(keys) // _IN_CACHE + 1, 2048)
    sample = np.sort(keys[np.random.default_rng(0).integers(len(keys), size=32 * n_buckets)])
    shift, first, n_cells = _cells(sample[0], sample[-1], _TABLE_BITS)
    if not shift:  # Else a key far from the sample could overflow, once the first cell is taken from it.
        shift, first, n_cells = _cells(keys.min(), keys.max(), _TABLE_BITS)
    bucket_of_cell = np.bincount((sample[32::32] >> shift) - first, minlength=n_cells).cumsum(dtype=np.int32)

    def deal_block(rows: slice) -> tuple[Array, list[int]]:
        keys[rows], starts = deal(keys[rows], shift, first, bucket_of_cell, n_buckets)
        return keys[rows], starts.tolist()

    parts = threads.map(deal_block, blocks(len(keys), max(_IN_CACHE, 1024 * n_buckets)))
    ends, result = np.sum([starts for _, starts in parts], axis=0), np.empty_like(keys)

    def sort_bucket(bucket: int) -> None:
        own = result[ends[bucket] : ends[bucket + 1]]
        np.concatenate([dealt[starts[bucket] : starts[bucket + 1]] for dealt, starts in parts], out=own)
        _sort_evenly_spread(own, deal)

    threads.map(sort_bucket, range(n_buckets))
    return result


def _sort_evenly_spread(keys: Array, deal: Deal) -> None:
    """Any keys are sorted, but only those spread evenly over their range take a single round."""
    if len(keys) <= _FEW:
        keys.sort()
        return
    shift, first, n_cells = _cells(keys.min(), keys.max(), min(len(keys).bit_length() - 4, 13))
    if not shift:  # Each cell is one value.
        keys[:] = (first + np.arange(n_cells)).repeat(np.bincount(keys - first))
        return
    keys[:], starts = deal(keys, shift, first, None, n_cells)
    sizes = np.diff(starts)
    is_crowded = sizes > _NETWORK // 2
    for cell in np.flatnonzero(is_crowded).tolist():
        _sort_evenly_spread(keys[starts[cell] : starts[cell + 1]], deal)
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
