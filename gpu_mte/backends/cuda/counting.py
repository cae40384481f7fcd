"""Counting labels with the kernel of `counting.cu`."""

import cupy
import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy import counting

_FIRST_SIDE = 32
"""A matrix that a block holds whole in shared memory. Labels that outgrow it are counted again."""
_LONGEST_SIDE = 1024


def count_matrix(backend: Backend, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
    matrix, largest = _count(true, predicted, weights, _FIRST_SIDE, most)
    side = largest.item() + 1
    if side > most:
        return None
    if side > _FIRST_SIDE:
        matrix, _ = _count(true, predicted, weights, side, most)
    return matrix[:side, :side].astype("int64" if weights is None else "float64", order="C")


def count_margins(backend: Backend, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
    """Through the matrix for few classes, where the atomic additions of CuPy's `bincount` would take turns."""
    if size > _LONGEST_SIDE:
        return counting.count_margins(backend, true, predicted, weights, size)
    matrix, _ = _count(true, predicted, weights, size, size)
    return cupy.stack([matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)])


def _count(true: Array, predicted: Array, weights: Array | None, side: int, most: int) -> tuple[Array, Array]:
    """The matrix and the largest label. One call has fewer than 2**31 rows, so counts fit in int32."""
    matrix, largest = cupy.zeros((side, side), "int32" if weights is None else "float64"), cupy.zeros(1, "int32")
    tables = (matrix, None) if weights is None else (None, matrix)
    true, predicted = _alike(true, predicted)
    rows = true, predicted, packed(weights, "float64"), len(true)
    launch("counting.cu", "confusion", len(true), *rows, side, most, *tables, largest, item=true.dtype)
    return matrix, largest


def _alike(*columns: Array) -> list[Array]:
    """Labels in one type. Those past 2**63 become negative, and so are out of range either way."""
    signed = [packed(labels).view("int64") if labels.dtype == "uint64" else packed(labels) for labels in columns]
    return [packed(labels, np.promote_types(*(labels.dtype for labels in signed))) for labels in signed]
