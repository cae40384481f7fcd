"""Counting labels in one pass, without looking at their range first. Each thread fills a table of its own."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import frozen, inline, kernel, prefetch
from gpu_mte.backends.numpy.counting import bucket_sort
from gpu_mte.backends.numpy.sums import add_up, part_of
from gpu_mte.backends.threads import split

_FIRST_SIDE = 32
_CACHED_SIDE = 256
_AHEAD = 96
"""Rows. Most land on the diagonal, which is cached already, so this is further than other loops look."""
_ROWS_PER_THREAD = 2**18


def count_matrix(backend: Backend, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
    def count(part: slice) -> Array | None:
        return _growing_matrix(true[part], predicted[part], frozen(part_of(weights, part)), most)

    parts = backend.threads.map(count, _parts(backend, len(true), 0))
    counted = [part for part in parts if part is not None]
    if len(counted) < len(parts):
        return None
    total, *others = sorted(counted, key=len, reverse=True)
    for other in others:
        total[: len(other), : len(other)] += other
    return total


def add_to_matrix(backend: Backend, matrix: Array, true: Array, predicted: Array) -> bool:
    return bool(_add_all_or_none(frozen(true), frozen(predicted), matrix))


def count_margins(backend: Backend, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
    def count(part: slice) -> Array:
        table = np.zeros((size, 3), dtype=np.int64 if weights is None else np.float64)
        _add_margins(frozen(true[part]), frozen(predicted[part]), frozen(part_of(weights, part)), table)
        return table

    return add_up(backend.threads.map(count, _parts(backend, len(true), 4 * size))).T


def _parts(backend: Backend, n_rows: int, fewest_rows: int) -> list[slice]:
    n_parts = min(backend.threads.n_threads, n_rows // max(_ROWS_PER_THREAD, fewest_rows))
    return [slice(*part) for part in split(n_rows, n_parts)]


def _growing_matrix(true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
    """Count until a label falls outside the matrix, enlarge it, and carry on from that row."""
    true, predicted = frozen(true), frozen(predicted)
    side = min(_FIRST_SIDE, most)
    matrix = np.zeros((side, side), dtype=np.int64 if weights is None else np.float64)
    row = 0
    while (row := _add_pairs(true, predicted, weights, row, matrix)) < len(true):
        labels = int(true[row]), int(predicted[row])
        if min(labels) < 0 or max(labels) >= most:
            return None
        side = 1 << max(labels).bit_length()
        smaller, matrix = matrix, np.zeros((side, side), dtype=matrix.dtype)
        matrix[: len(smaller), : len(smaller)] = smaller
    return matrix


@kernel
def _add_pairs(true: Array, predicted: Array, weights: Array, start: int, matrix: Array) -> int:
    """The first row that does not fit the matrix, whose side is a power of two; else the row count."""
    side = np.uint64(len(matrix))
    last_ahead = len(true) - _AHEAD if len(matrix) > _CACHED_SIDE else 0
    for row in range(np.uint64(start), np.uint64(len(true))):
        if np.int64(row) < last_ahead:
            ahead = row + np.uint64(_AHEAD)
            prefetch(matrix, np.uint64(true[ahead]) * side + np.uint64(predicted[ahead]))
        # As unsigned numbers, negative labels are too large, and no index is checked for wrapping.
        i, j = np.uint64(true[row]), np.uint64(predicted[row])
        if (i | j) >= side:
            return np.int64(row)  # type: ignore[return-value]
        if weights is None:
            matrix[i, j] += 1
        else:
            matrix[i, j] += weights[row]
    return len(true)


@kernel
def _add_all_or_none(true: Array, predicted: Array, matrix: Array) -> bool:
    n_added = _add_pairs(true, predicted, None, 0, matrix)
    if n_added == len(true):
        return True
    for row in range(n_added):
        matrix[np.uint64(true[row]), np.uint64(predicted[row])] -= 1
    return False


@kernel
def _add_margins(true: Array, predicted: Array, weights: Array, table: Array) -> None:
    for row in range(len(true)):
        i, j = np.uint64(true[row]), np.uint64(predicted[row])
        weight = 1 if weights is None else weights[row]
        table[i, 0] += weight * (i == j)
        table[i, 1] += weight
        table[j, 2] += weight


def sort_by_buckets(backend: Backend, keys: Array) -> Array:
    return bucket_sort(keys, backend.threads, _partition)


def _partition(keys: Array, shift: int, first: int, table: Array | None, n_buckets: int) -> tuple[Array, Array]:
    out, starts = np.empty_like(keys), np.zeros(n_buckets + 2, dtype=np.uint32)
    _counting_sort(keys, shift, first, table, out, starts)
    return out, starts[:-1].astype(np.int64)


@inline
def _bucket(key: int, shift: int, first: int, table: Array | None) -> np.uint64:
    cell = (key >> shift) - first
    if table is None:
        return np.uint64(cell)
    return np.uint64(table[np.uint64(min(max(cell, 0), len(table) - 1))])


@kernel
def _counting_sort(keys: Array, shift: int, first: int, table: Array | None, out: Array, starts: Array) -> None:
    """Counts are kept two places on and cursors one, so that the cursors end as the starts of the next buckets."""
    counts, cursors = starts[2:], starts[1:]
    for row in range(len(keys)):
        counts[_bucket(keys[row], shift, first, table)] += 1
    for bucket in range(1, len(counts)):
        counts[bucket] += counts[bucket - 1]
    for row in range(len(keys)):
        own = _bucket(keys[row], shift, first, table)
        out[cursors[own]] = keys[row]
        cursors[own] += 1
