"""Counting labels with the kernels of `counting.cu`."""

from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend


def count_matrix(backend: Backend, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
    largest = cupy.zeros(1, dtype="int32")
    matrix = _count("confusion", _alike(true, predicted), weights, most, (most, most), largest)
    side = largest.item() + 1
    return None if side > most else _widened(matrix[:side, :side])


def count_margins(backend: Backend, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
    table = _widened(_count("outcomes", _alike(true, predicted), weights, size, (3, size)))
    table[1:] += table[0]
    return table


def count_columns(backend: Backend, flags: Array, weights: Array | None) -> Array:
    n_columns = flags.shape[1]
    return _widened(_count("column_totals", [packed(flags)], weights, n_columns, (n_columns,)))


def _count(kernel: str, columns: list[Array], weights: Array | None, size: int, shape: Any, *more: Array) -> Array:
    """One call has fewer than 2**31 rows, so counts fit in int32."""
    table = cupy.zeros(shape, dtype="int32" if weights is None else "float64")
    tables = (table, None) if weights is None else (None, table)
    rows = (*columns, packed(weights, "float64"), len(columns[0]))
    launch("counting.cu", kernel, columns[0].size, *rows, size, *tables, *more, item=columns[0].dtype)
    return table


def _widened(table: Array) -> Array:
    return table.astype("int64" if table.dtype == "int32" else "float64", order="C")


def _alike(*columns: Array) -> list[Array]:
    """Labels in one type. Those past 2**63 become negative, and so are out of range either way."""
    signed = [packed(labels).view("int64") if labels.dtype == "uint64" else packed(labels) for labels in columns]
    return [packed(labels, np.promote_types(*(labels.dtype for labels in signed))) for labels in signed]
