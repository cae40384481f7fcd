"""The counting sort of `sorting.py` as one loop."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import inline, kernel


def deal_keys(keys: Array, shift: int, first: int, table: Array | None, n_buckets: int) -> tuple[Array, Array]:
    dealt, starts = np.empty_like(keys), np.zeros(n_buckets + 2, dtype=np.uint32)
    _deal(keys, shift, first, table, dealt, starts)
    return dealt, starts[:-1].astype(np.int64)


@inline
def _bucket(key: int, shift: int, first: int, table: Array | None) -> np.uint64:
    cell = (key >> shift) - first
    if table is None:
        return np.uint64(cell)
    return np.uint64(table[np.uint64(min(max(cell, 0), len(table) - 1))])


@kernel
def _deal(keys: Array, shift: int, first: int, table: Array | None, dealt: Array, starts: Array) -> None:
    """Counts are kept two places on and cursors one, so that the cursors end as the starts of the next buckets."""
    counts, cursors = starts[2:], starts[1:]
    for row in range(len(keys)):
        counts[_bucket(keys[row], shift, first, table)] += 1
    for bucket in range(1, len(counts)):
        counts[bucket] += counts[bucket - 1]
    for row in range(len(keys)):
        own = _bucket(keys[row], shift, first, table)
        dealt[cursors[own]] = keys[row]
        cursors[own] += 1
