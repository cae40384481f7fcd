"""Tables of sums by code and fold, filled and read in blocks whose temporary arrays stay in cache.

A wide column with a binary target has millions of *small* cells, each a count of rows and a count of ones. There are
only a few thousand *kinds* of them, so the profile tallies them by kind.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.threads import Threads, blocks, split
from gpu_mte.backends.types import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Response

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

BLOCK = 2**15
FEW = 32
"""A cell of counts is small if it has fewer rows than this."""
_FEWEST_CODES_TALLIED = 4096
_MOST_PARTS = 16


def group_sums(
    backend: "Backend", codes: Array, size: int, folds: Array, n_folds: int, response: Response, compact: bool = False
) -> Array:
    """Shape (size, n_folds, 1 + width), float64: each cell's weight, then its weighted sums. None for ids means zeros.

    With `compact`, counts of rows may be int32, which halves a table whose speed is that of memory. Only kernels may
    compute with those.
    """
    counts_rows = response.weights is None and response.values.dtype.kind != "f"
    is_narrow = counts_rows and (compact or not response.n_classes)  # One addition serves a pair of counts.
    shape, dtype = (size, n_folds, 1 + response.width), "int32" if is_narrow else "float64"
    sums = _add_in_parts(backend.add_rows, shape, dtype, codes, folds, response, backend.threads)
    return sums if compact else sums.astype("float64", copy=False)


def group_squares(
    backend: "Backend", codes: Array | None, folds: Array | None, response: Response, centres: Array
) -> Array:
    """Each cell's weighted squared distance of numbers from its centre. Both are (size, n_folds)."""
    add = partial(backend.add_squares, np.ascontiguousarray(centres))
    return _add_in_parts(add, centres.shape, "float64", codes, folds, response, backend.threads)


def group_minima(
    backend: "Backend", codes: Array | None, size: int, folds: Array | None, n_folds: int, values: Array
) -> Array:
    """Shape (size, n_folds): each cell's least float64 value, or infinity."""
    xp = backend.xp
    minima = xp.full(size * n_folds, float("inf"))
    cells = cell_numbers(xp.zeros(len(values), "int32") if codes is None else codes, folds, n_folds)
    xp.minimum.at(minima, cells, values)
    return minima.reshape(size, n_folds)


def sum_other_folds(backend: "Backend", sums: Array) -> Array:
    """Replace each fold's sums, in place, by those of the others. Returns the totals, (size, 1 + width).

    `sums` is contiguous, with at most `MAX_FOLDS` folds. The others are added up, never subtracted from the total, so
    that not even a rounding error depends on the fold's own targets.
    """
    totals = np.empty((len(sums), sums.shape[2]))
    backend.threads.each_range(lambda a, b: backend.sum_other_folds_part(sums[a:b], totals[a:b]), len(sums), 2**14)
    return totals


def pool_other_folds(backend: "Backend", sums: Array, spread: Array) -> Array:
    """Replace each fold's spread, in place, by that of the others taken together. Returns that of all, (size,).

    `sums` are each fold's own, of numbers, and `spread` is (size, n_folds). Both are contiguous.
    """
    totals = np.empty(len(sums))
    backend.threads.each_range(
        lambda a, b: backend.pool_other_folds_part(sums[a:b], spread[a:b], totals[a:b]), len(sums), 2**14
    )
    return totals


def size_profile(backend: "Backend", sums: Array, centre: Array) -> Array:
    """Summarise the cells of positive weight n by size bin: (n_folds, SIZE_BINS, 2 + width).

    Per bin: the number of cells, the total of n, and the totals of `(sum - n * centre)**2 / n`.
    `centre` is (n_folds, width).
    """
    profiles = backend.threads.map(lambda codes: backend.size_profile_part(sums[codes], centre), _profile_parts(sums))
    return add_up(profiles)


def sum_others_and_profile(backend: "Backend", sums: Array, centre: Array) -> tuple[Array, Array]:
    """The results of `sum_other_folds` and then of `size_profile`."""
    if not holds_counts(sums) or len(sums) < _FEWEST_CODES_TALLIED:
        return backend.sum_other_folds(sums), backend.size_profile(sums, centre)
    totals = np.empty((len(sums), 2))

    def profile(codes: slice) -> Array:
        tally, large = backend.sum_others_and_tally_part(sums[codes], totals[codes])
        return _tallied_profile(backend, sums[codes], tally, large, centre)

    return totals, add_up(backend.threads.map(profile, _profile_parts(sums)))


# Adding rows.


def _add_in_parts(
    add: Callable[[Array, Array | None, Array | None, Response], None],
    shape: tuple[int, ...],
    dtype: str,
    codes: Array | None,
    folds: Array | None,
    response: Response,
    threads: Threads,
) -> Array:
    """A table for each range of rows, added up in order. Float sums use the same ranges on any number of threads."""
    n_rows, most = len(response.values), _MOST_PARTS if dtype == "float64" else threads.n_free

    def fill(ends: tuple[int, int]) -> Array:
        rows, table = slice(*ends), np.full(shape, 0, dtype)  # Pages from `zeros` fault twice: when read and written.
        add(table, part_of(codes, rows), part_of(folds, rows), response.take(rows))
        return table

    return add_up(threads.map(fill, split(n_rows, min(most, n_rows // max(4 * math.prod(shape), 2**16)))))


def add_rows(backend: "Backend", table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
    """Add the rows to a (size, n_folds, 1 + width) table, in order. `bincount` would need copies of both."""
    _, n_folds, n_channels = table.shape
    for rows in blocks(len(response.values), BLOCK):
        values, weights, n_classes = response.take(rows)
        cells = _cells(codes, folds, n_folds, rows, len(values))
        if not n_classes:
            terms = np.empty((len(values), 2), table.dtype)
            terms[:, 0] = 1 if weights is None else weights
            terms[:, 1] = values if weights is None else values * weights
            np.add.at(as_pairs(table).reshape(-1), cells, as_pairs(terms))
            continue
        weights = table.dtype.type(1) if weights is None else weights
        cells *= n_channels
        np.add.at(table.reshape(-1), cells, weights)
        cells += values
        np.add.at(table.reshape(-1)[1:], cells, weights)


def add_squares(
    backend: "Backend", centres: Array, squares: Array, codes: Array | None, folds: Array | None, response: Response
) -> None:
    for rows in blocks(len(response.values), BLOCK):
        values, weights, _ = response.take(rows)
        cells = _cells(codes, folds, centres.shape[1], rows, len(values))
        terms = (values - centres.reshape(-1).take(cells)) ** 2
        np.add.at(squares.reshape(-1), cells, terms if weights is None else terms * weights)


def _cells(codes: Array | None, folds: Array | None, n_folds: int, rows: slice, n_rows: int) -> Array:
    if codes is None:
        return np.zeros(n_rows, dtype=np.int64) if folds is None else folds[rows].astype(np.int64)
    return cell_numbers(codes[rows], part_of(folds, rows), n_folds)


def cell_numbers(codes: Array, folds: Array | None, n_folds: int) -> Array:
    """Each row's place in a flattened (codes, folds) table, as a new int64 array."""
    cells = codes.astype("int64")
    if n_folds > 1:
        cells *= n_folds
        cells += 0 if folds is None else folds
    return cells


def part_of(ids: Array | None, rows: slice) -> Array | None:
    return None if ids is None else ids[rows]


def add_up(parts: list[Array]) -> Array:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def holds_counts(table: Array) -> bool:
    """Whether each cell is a pair of int32 counts: of its rows, and of the ones among them."""
    return bool(table.dtype == np.int32 and table.shape[2] == 2)


def as_pairs(table: Array) -> Array:
    """Each cell of a weight and one sum as a single number, so that one operation adds both."""
    return table.view(np.int64 if table.dtype == np.int32 else np.complex128)[..., 0]


# Leaving folds out.


def sum_other_folds_part(backend: "Backend", sums: Array, totals: Array) -> None:
    size, n_folds, n_channels = sums.shape
    if holds_counts(sums):
        _count_other_folds(as_pairs(sums), totals)
        return
    for codes in blocks(size, max(1, 2 * BLOCK // (n_folds * n_channels))):
        block = (as_pairs(sums[codes]) if n_channels == 2 else sums[codes]).swapaxes(0, 1)
        own = block.copy()  # With the fold axis first, each addition is contiguous.
        others = np.zeros_like(own)
        for fold in range(1, n_folds):
            np.add(others[fold - 1], own[fold - 1], out=others[fold])
        totals[codes] = (others[-1] + own[-1]).view(sums.dtype).reshape(-1, n_channels)
        for fold in range(n_folds - 2, -1, -1):
            others[fold] += own[fold + 1]
            own[fold] += own[fold + 1]
        for fold in range(n_folds):
            block[fold] = others[fold]


def _count_other_folds(pairs: Array, totals: Array) -> None:
    """Whole numbers subtract exactly, so here the total less a fold's own counts cannot leak them."""
    for codes in blocks(len(pairs), max(1, 2 * BLOCK // pairs.shape[1])):
        block = pairs[codes]
        total = np.einsum("ij->i", block)  # `sum` is several times slower over so short an axis.
        np.subtract(total.repeat(block.shape[1]), block.reshape(-1), out=block.reshape(-1))
        totals[codes] = total.view(np.int32).reshape(-1, 2)


def pool_other_folds_part(backend: "Backend", sums: Array, spread: Array, totals: Array) -> None:
    for codes in blocks(len(sums), BLOCK // sums.shape[1]):
        own = np.stack([sums[codes, :, 0].T, sums[codes, :, 1].T, spread[codes].T], axis=1)
        before = list(accumulate(own, _pooled, initial=np.zeros_like(own[0])))
        after = accumulate(own[:0:-1], _pooled, initial=before[0])
        totals[codes] = before.pop()[2]
        for fold, later in zip(reversed(range(len(own))), after, strict=True):
            spread[codes, fold] = _pooled(before[fold], later)[2]


def _pooled(a: Array, b: Array) -> Array:
    """Each is (3, codes): weights, sums and spreads."""
    both = a + b
    both[2] += pooling_gain(a[0], a[1], b[0], b[1])
    return both


def pooling_gain(a_n: Array, a_total: Array, b_n: Array, b_total: Array) -> Array:
    """What pooling two cells adds to their spreads: Chan's update, which does not cancel as sums of squares do."""
    return divide(a_n * b_n, a_n + b_n) * (divide(a_total, a_n) - divide(b_total, b_n)) ** 2


def divide(numerator: Array, denominator: Array) -> Array:
    """For a numerator that is 0 wherever the denominator is: 0/0 gives 0."""
    return numerator / (denominator + (denominator == 0))


# Profiles, and the kinds of small cells.


def size_profile_part(backend: "Backend", sums: Array, centre: Array) -> Array:
    n_folds, width = centre.shape
    profile = np.zeros((2 + width, n_folds * SIZE_BINS))
    step = max(1, min(len(sums), BLOCK // n_folds))
    first_bins, centres = np.tile(np.arange(n_folds) * SIZE_BINS, step), np.tile(centre.T, step)
    for codes in blocks(len(sums), step):
        cells = sums[codes].reshape(-1, 1 + width)
        n = cells[:, 0].astype(np.float64)
        bins = _size_bins(n)
        bins += first_bins[: len(n)]
        np.add.at(profile[0], bins, np.sign(n))
        np.add.at(profile[1], bins, n)
        divisor = np.maximum(n, 1e-300)  # An empty cell has a sum of zero, and so adds nothing.
        for k in range(width):
            terms = n * centres[k, : len(n)]
            terms -= cells[:, 1 + k]
            terms *= terms
            terms /= divisor
            np.add.at(profile[2 + k], bins, terms)
    return profile.T.reshape(n_folds, SIZE_BINS, 2 + width)


def _size_bins(n: Array) -> Array:
    bins = n.view(np.int64) + ((1 << SIZE_BIN_SHIFT - 1) - (SIZE_BIN_ZERO << SIZE_BIN_SHIFT))
    bins >>= SIZE_BIN_SHIFT
    return np.clip(bins, np.int64(0), np.int64(SIZE_BINS - 1), out=bins)


def _profile_parts(sums: Array) -> list[slice]:
    return [slice(*part) for part in split(len(sums), min(_MOST_PARTS, len(sums) // 2**16))]


def sum_others_and_tally_part(backend: "Backend", sums: Array, totals: Array) -> tuple[Array, Array]:
    """`sum_other_folds_part` for a contiguous table of counts.

    Returns how many of the new cells are of each kind, (n_folds, FEW, FEW) laid flat, and the codes that are left out
    because they have `FEW` rows or more.
    """
    sum_other_folds_part(backend, sums, totals)
    n_folds, is_large = sums.shape[1], totals[:, 0] >= FEW
    tally, step = np.zeros(n_folds * FEW**2, dtype=np.int64), min(len(sums), BLOCK // 4)
    fold_starts = np.tile(np.arange(n_folds) * FEW**2, step)
    for codes in blocks(len(sums), step):
        kinds = as_pairs(sums[codes]) * (1 + (FEW << 32)) >> 32  # The upper half of each product is n * FEW + ones.
        kinds[np.flatnonzero(is_large[codes])] = 0  # That of an empty cell.
        tally += np.bincount(kinds.reshape(-1) + fold_starts[: kinds.size], minlength=len(tally))
    return tally, np.flatnonzero(is_large)


def _tallied_profile(backend: "Backend", sums: Array, tally: Array, large: Array, centre: Array) -> Array:
    tally = tally.reshape(-1, FEW, FEW)[:, 1:]
    n, ones, n_cells = np.arange(1.0, FEW), np.arange(FEW), tally.sum(axis=2)
    squares = (tally * (ones - n[:, None] * centre[:, None]) ** 2).sum(axis=2)
    profile = backend.size_profile_part(sums.take(large, axis=0), centre)
    profile[:, _size_bins(n)] += np.stack([n_cells, n_cells * n, squares / n], axis=2)
    return profile
