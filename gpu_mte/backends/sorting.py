"""Sorting integers on the host, on every core and with nothing to compile.

NumPy's vectorised quicksort is the best there is on most processors. On AMD's Zen 4 one AVX-512 instruction of its
partitioning step is microcoded, which makes it six times as slow as without AVX-512. There the keys are dealt into
buckets instead, and only NumPy's sorting networks, which serve up to 256 keys, are used.
"""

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


def sort_integers(keys: Array, threads: Threads) -> Array:
    """The sorted keys, which are contiguous int32 or int64. `keys` is used up, and may be the result."""
    if len(keys) >= _IN_CACHE and _partitioning_is_slow():
        return _sort_by_buckets(keys, threads)
    _sort_by_halves(keys, threads, threads.n_free)
    return keys


@cache
def _partitioning_is_slow() -> bool:
    """Measured, in a few milliseconds, since it depends on NumPy's build too. The ratio is about 15, or under 3."""
    keys = np.random.default_rng(0).integers(2**62, size=2**13)

    def seconds(width: int) -> float:
        return min(timeit(lambda: np.sort(keys.reshape(-1, width)), number=1) for _ in range(3))

    return seconds(len(keys)) > 6 * seconds(_NETWORK)


def _sort_by_halves(keys: Array, threads: Threads, n_threads: int) -> None:
    if n_threads < 2 or len(keys) < 2 * _PER_THREAD:
        keys.sort()
        return
    middle = len(keys) // 2
    keys.partition(middle)
    threads.map(lambda half: _sort_by_halves(half, threads, (n_threads + 1) // 2), [keys[:middle], keys[middle:]])


def _sort_by_buckets(keys: Array, threads: Threads) -> Array:
    """A sample gives buckets of about equal numbers of keys, each of which is then sorted in cache."""
    n_buckets = min(len(keys) // _IN_CACHE + 1, 2048)
    sample = np.sort(keys[np.random.default_rng(0).integers(len(keys), size=32 * n_buckets)])
    shift, first, n_cells = _cells(sample[0], sample[-1], _TABLE_BITS)
    if not shift:  # Else a key far from the sample could overflow, once the first cell is taken from it.
        shift, first, n_cells = _cells(keys.min(), keys.max(), _TABLE_BITS)
    bucket_of_cell = np.bincount((sample[32::32] >> shift) - first, minlength=n_cells).cumsum(dtype=np.int32)

    def deal_block(rows: slice) -> tuple[Array, list[int]]:
        cells = keys[rows] >> shift
        cells -= first
        keys[rows], starts = _deal(keys[rows], bucket_of_cell.take(cells, mode="clip"), n_buckets)
        return keys[rows], starts.tolist()

    parts = threads.map(deal_block, blocks(len(keys), max(_IN_CACHE, 512 * n_buckets)))
    ends, result = np.sum([starts for _, starts in parts], axis=0), np.empty_like(keys)

    def sort_bucket(bucket: int) -> None:
        own = result[ends[bucket] : ends[bucket + 1]]
        np.concatenate([dealt[starts[bucket] : starts[bucket + 1]] for dealt, starts in parts], out=own)
        _sort_evenly_spread(own)

    threads.map(sort_bucket, range(n_buckets))
    return result


def _sort_evenly_spread(keys: Array) -> None:
    """Any keys are sorted, but only those spread evenly over their range take a single round."""
    if len(keys) <= _FEW:
        keys.sort()
        return
    shift, first, n_cells = _cells(keys.min(), keys.max(), min(len(keys).bit_length() - 5, 12))
    if not shift:  # Each cell is one value.
        keys[:] = (first + np.arange(n_cells)).repeat(np.bincount(keys - first))
        return
    keys[:], starts = _deal(keys, ((keys >> shift) - first).astype(np.int32), n_cells)
    sizes = np.diff(starts)
    is_crowded = sizes > _NETWORK // 2
    for cell in np.flatnonzero(is_crowded).tolist():
        _sort_evenly_spread(keys[starts[cell] : starts[cell + 1]])
    if (sizes[~is_crowded] > 1).any():
        # Each of the other cells lies whole in some window of one of two passes that overlap by half.
        for rest in (keys, keys[_NETWORK // 2 :]):
            whole = len(rest) - len(rest) % _NETWORK
            rest[:whole].reshape(-1, _NETWORK).sort(axis=1)
            rest[whole:].sort()


def _cells(lowest: int, highest: int, n_bits: int) -> tuple[int, int, int]:
    """`(shift, first, count)` such that `(key >> shift) - first` cuts the range into about `2**n_bits` cells."""
    shift = max(0, (int(highest) - int(lowest)).bit_length() - n_bits)
    return shift, int(lowest) >> shift, (int(highest) >> shift) - (int(lowest) >> shift) + 1


def _deal(keys: Array, buckets: Array, n_buckets: int) -> tuple[Array, Array]:
    """The keys in order of bucket, and where each bucket starts. Transposing a sparse row is a counting sort."""
    row = csr_array((keys, buckets, np.array([0, len(keys)], dtype=np.int32)), shape=(1, n_buckets)).tocsc()
    return row.data, row.indptr
