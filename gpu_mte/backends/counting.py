"""Counting labels: the row-sized work behind every metric.

Arrays live where the backend computes, and are not empty. Weights are float64, or None for ones.
Counts are int64 without weights and float64 with them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import Backend


class LabelCounter(Protocol):
    def matrix(self, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
        """A square matrix whose row and column numbers are the labels, which are integers of any width.

        It may end in empty rows and columns. None if a label is negative or reaches `most`, a power of two.
        """

    def add_pairs(self, matrix: Array, true: Array, predicted: Array) -> bool:
        """Add rows in place to an int64 `matrix` whose side is a power of two, if they all fit; else none."""

    def margins(self, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
        """Shape (3, size): the diagonal, row totals and column totals for int32 codes below `size`."""

    def column_totals(self, flags: Array, weights: Array | None) -> Array:
        """The count of the rows that are set in each column of a boolean matrix."""

    def cells(self, columns: Sequence[Array], weights: Array | None, size: int) -> tuple[Array, Array]:
        """The distinct rows of codes as ascending int64 numbers in base `size`, and the count of each.

        Rows that count for 0 may be left out.
        """


class PortableCounter:
    """`bincount`, for NumPy and CuPy alike."""

    def __init__(self, backend: Backend) -> None:
        self.xp: Any = backend.xp
        self._is_on_device = backend.on_device
        # On the host a block stays in cache. On a device each block costs synchronisations.
        self._block = 2**28 if backend.on_device else 2**16

    def matrix(self, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
        # Read as unsigned, a negative label is a large one, so a maximum checks both ends.
        tops = [self._unsigned(labels).max() for labels in (true, predicted)]
        if self._is_on_device:  # One wait serves both.
            tops = to_host(self.xp.stack([top.astype("uint64") for top in tops]))
        side = max(map(int, tops)) + 1
        if side > most or (side > 128 and "int8" in (true.dtype.name, predicted.dtype.name)):
            return None
        return self._table([true, predicted], weights, side).reshape(side, side)

    def add_pairs(self, matrix: Array, true: Array, predicted: Array) -> bool:
        added = self.matrix(true, predicted, None, len(matrix))
        if added is not None:
            matrix[: len(added), : len(added)] += added
        return added is not None

    def margins(self, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
        # Hits and misses get a bin each, which spares a row-sized selection.
        by_outcome = self._table([true != predicted, true], weights, size, n_bins=2 * size).reshape(2, size)
        return self.xp.stack([by_outcome[0], by_outcome.sum(axis=0), self._table([predicted], weights, size)])

    def column_totals(self, flags: Array, weights: Array | None) -> Array:
        if weights is None:
            return flags.sum(axis=0, dtype="int64")
        step = max(1, 2**22 // flags.shape[1])  # The product turns its rows into floats.
        return sum(weights[row : row + step] @ flags[row : row + step] for row in range(0, len(weights), step))

    def cells(self, columns: Sequence[Array], weights: Array | None, size: int) -> tuple[Array, Array]:
        xp = self.xp
        if size ** len(columns) <= min(2 * len(columns[0]), 2**24):
            table = self._table(columns, weights, size)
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

    def _table(self, columns: Sequence[Array], weights: Array | None, base: int, n_bins: int = 0) -> Array:
        n_bins = n_bins or base ** len(columns)
        step = max(self._block, 4 * n_bins)
        table: Array = 0
        for start in range(0, len(columns[0]), step):
            rows = slice(start, start + step)
            bins = _join_digits([column[rows] for column in columns], base, _narrowest(n_bins))
            table += self.xp.bincount(bins, None if weights is None else weights[rows], n_bins)
        return table

    def _unsigned(self, labels: Array) -> Array:
        return labels.view(f"u{labels.dtype.itemsize}")


def _narrowest(n_bins: int) -> str:
    return "int16" if n_bins < 2**15 else "int32" if n_bins < 2**31 else "int64"


def _join_digits(columns: Sequence[Array], base: int, dtype: str) -> Array:
    number = columns[0].astype(dtype)
    for column in columns[1:]:
        number *= base
        number += column.astype(dtype, copy=False)
    return number
