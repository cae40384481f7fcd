"""Filling and reading tables of sums in NumPy, in blocks whose temporary arrays stay in cache."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Response
from gpu_mte.backends.smoothing import cell_numbers
from gpu_mte.backends.threads import blocks

BLOCK = 2**15
FEW = 32
"""A cell of counts is small if it has fewer rows than this."""


def holds_counts(table: Array) -> bool:
    """Whether each cell is a pair of int32 counts: of its rows, and of the ones among them."""
    return bool(table.dtype == np.int32 and table.shape[2] == 2)


def as_pairs(table: Array) -> Array:
    """Each cell of a weight and one sum as a single number, so that one operation adds both."""
    return table.view(np.int64 if table.dtype == np.int32 else np.complex128)[..., 0]


def add_rows(table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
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


def add_squares(squares: Array, centres: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
    for rows in blocks(len(response.values), BLOCK):
        values, weights, _ = response.take(rows)
        cells = _cells(codes, folds, centres.shape[1], rows, len(values))
        terms = (values - centres.reshape(-1).take(cells)) ** 2
        np.add.at(squares.reshape(-1), cells, terms if weights is None else terms * weights)


def _cells(codes: Array | None, folds: Array | None, n_folds: int, rows: slice, n_rows: int) -> Array:
    if codes is None:
        return np.zeros(n_rows, dtype=np.int64) if folds is None else folds[rows].astype(np.int64)
    return cell_numbers(codes[rows], None if folds is None else folds[rows], n_folds)


def sum_other_folds(sums: Array, totals: Array) -> None:
    size, n_folds, n_channels = sums.shape
    if holds_counts(sums) and sums.flags.c_contiguous:
        _count_other_folds(as_pairs(sums), totals)
        return
    is_paired = n_channels == 2 and sums.flags.c_contiguous
    for codes in blocks(size, max(1, 2 * BLOCK // (n_folds * n_channels))):
        block = (as_pairs(sums[codes]) if is_paired else sums[codes]).swapaxes(0, 1)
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
    """Subtracting whole numbers leaves no trace of them."""
    for codes in blocks(len(pairs), max(1, 2 * BLOCK // pairs.shape[1])):
        block = pairs[codes]
        total = np.einsum("ij->i", block)  # `sum` is several times slower over so short an axis.
        np.subtract(total.repeat(block.shape[1]), block.reshape(-1), out=block.reshape(-1))
        totals[codes] = total.view(np.int32).reshape(-1, 2)


def size_bins(n: Array) -> Array:
    bins = n.view(np.int64) + ((1 << SIZE_BIN_SHIFT - 1) - (SIZE_BIN_ZERO << SIZE_BIN_SHIFT))
    bins >>= SIZE_BIN_SHIFT
    return np.clip(bins, np.int64(0), np.int64(SIZE_BINS - 1), out=bins)


def size_profile(sums: Array, centre: Array) -> Array:
    n_folds, width = centre.shape
    profile = np.zeros((2 + width, n_folds * SIZE_BINS))
    step = max(1, min(len(sums), BLOCK // n_folds))
    first_bins, centres = np.tile(np.arange(n_folds) * SIZE_BINS, step), np.tile(centre.T, step)
    for codes in blocks(len(sums), step):
        cells = sums[codes].reshape(-1, 1 + width)
        n = cells[:, 0].astype(np.float64)
        bins = size_bins(n)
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


def classify_cells(sums: Array, kinds: Array) -> Array:
    """Write each small cell's kind, its flat position in `small_cells`, and return the positions of the large cells.

    A wide column has millions of small cells of counts, but only a few thousand kinds of them.
    """
    n_folds, pairs = sums.shape[1], as_pairs(sums).reshape(-1)
    step, large = BLOCK // n_folds * n_folds, []
    fold_starts = np.tile(np.arange(n_folds, dtype=np.uint16) * FEW**2, min(step // n_folds, len(sums)))
    for block in blocks(len(pairs), step):
        large.append(np.flatnonzero(pairs[block].astype(np.int32) >= FEW) + block.start)
        products = pairs[block] * (1 + (FEW << 32))  # The upper half of each is n * FEW + ones.
        np.add(products.view(np.uint16)[2::4], fold_starts[: len(products)], out=kinds[block])
    return np.concatenate(large)


def small_cells(n_folds: int) -> Array:
    """Shape (n_folds, FEW, FEW, 2): every small cell that there can be in each fold."""
    return np.stack(list(np.indices((n_folds, FEW, FEW), dtype=np.int32)[1:]), axis=-1)


def tallied_profile(tally: Array, centre: Array) -> Array:
    """The `size_profile` of small cells, from how many there are of each kind."""
    tally = tally.reshape(-1, FEW, FEW)[:, 1:]
    n, ones, n_cells = np.arange(1.0, FEW), np.arange(FEW), tally.sum(axis=2)
    squares = (tally * (ones - n[:, None] * centre[:, None]) ** 2).sum(axis=2)
    profile = np.zeros((len(centre), SIZE_BINS, 3))
    profile[:, size_bins(n)] = np.stack([n_cells, n_cells * n, squares / n], axis=2)
    return profile


def plain_means(sums: Array, codes: Array, folds: Array | None, terms: Array, out: Array) -> None:
    """For one target column. `terms` are `smoothing.terms_by_fold`."""
    pairs, added = as_pairs(sums).reshape(-1), terms.reshape(-1, 2).T.copy()
    for rows in blocks(len(codes), BLOCK):
        own_folds = None if folds is None else folds[rows]
        cells = pairs.take(cell_numbers(codes[rows], own_folds, sums.shape[1]), mode="clip").view(sums.dtype)
        n, total = cells[::2], cells[1::2]
        own = (n <= 0).astype(np.int64)
        if own_folds is not None:
            own += own_folds * np.uint16(2)
        numerator, denominator = (part.take(own, mode="clip") for part in added)
        numerator += total
        denominator += n
        np.divide(numerator, denominator, out=out[rows])


def gather(finished: Array, kinds: Array | None, codes: Array, folds: Array | None, n_folds: int, out: Array) -> None:
    """`out[:, i] = finished[:, kinds[codes[i] * n_folds + folds[i]]]`, where None makes each cell its own kind."""
    for rows in blocks(len(codes), BLOCK):
        cells = cell_numbers(codes[rows], None if folds is None else folds[rows], n_folds)
        if kinds is not None:
            cells = kinds.take(cells, mode="clip").astype(np.int64)
        for column, part in zip(finished, out[:, rows], strict=True):
            column.take(cells, out=part, mode="clip")  # The default mode writes through a buffer.
