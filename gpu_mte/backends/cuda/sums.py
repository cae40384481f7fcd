"""Tables of sums on the device."""

from typing import NamedTuple

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed, packed_response
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import SIZE_BINS, Response


class Table(NamedTuple):
    """A table of zeros and the rows to add to it, as the first arguments of the kernels in `sums.cu`."""

    codes: Array
    size: int
    numbers: Array
    labels: Array
    weights: Array
    n_classes: int
    sums: Array

    @classmethod
    def empty(cls, codes: Array | None, size: int, n_folds: int, response: Response, compact: bool) -> "Table":
        """If `compact`, counts of rows are int32: half the memory, with atomics that never have to retry."""
        counts_rows = compact and response.weights is None and response.values.dtype.kind != "f"
        sums = cupy.zeros((size, n_folds, 1 + response.width), dtype="int32" if counts_rows else "float64")
        return cls(packed(codes, "int32"), size, *packed_response(response), sums)


def group_sums(
    backend: Backend, codes: Array, size: int, folds: Array, n_folds: int, response: Response, compact: bool = False
) -> Array:
    table, n_rows = Table.empty(codes, size, n_folds, response, compact), len(response.values)
    launch("sums.cu", "group_sums", n_rows, *table, n_rows, packed(folds, "uint8"), n_folds, item=table.sums.dtype)
    return table.sums


def group_squares(
    backend: Backend, codes: Array | None, folds: Array | None, response: Response, centres: Array
) -> Array:
    n_rows, squares = len(response.values), cupy.zeros(centres.shape)
    cells = (packed(codes, "int32"), packed(folds, "uint8"))
    targets = (packed(response.values, "float64"), packed(response.weights, "float64"))
    tables = (*centres.shape, packed(centres, "float64"), squares)
    launch("sums.cu", "group_squares", n_rows, *cells, *targets, n_rows, *tables, item="float64")
    return squares


def sum_other_folds(backend: Backend, sums: Array) -> Array:
    size, n_folds, n_channels = sums.shape
    totals = cupy.empty((size, n_channels))
    launch("sums.cu", "sum_other_folds", totals.size, sums, size, n_folds, n_channels - 1, totals, item=sums.dtype)
    return totals


def sum_others_and_profile(backend: Backend, sums: Array, centre: Array) -> tuple[Array, Array]:
    totals, profile = cupy.empty((len(sums), sums.shape[2])), _empty_profile(centre)
    table = (sums, len(sums), *centre.shape, totals, packed(centre, "float64"))
    launch("sums.cu", "sum_others_and_profile", len(sums), *table, profile, item=sums.dtype)
    return totals, profile


def pool_other_folds(backend: Backend, sums: Array, spread: Array) -> Array:
    totals = cupy.empty(len(sums))
    launch("sums.cu", "pool_other_folds", len(sums), sums, spread, *spread.shape, totals, item="float64")
    return totals


def size_profile(backend: Backend, sums: Array, centre: Array) -> Array:
    profile, table = _empty_profile(centre), (packed(sums), len(sums), *centre.shape, packed(centre, "float64"))
    launch("sums.cu", "size_profile", len(sums) * len(centre), *table, profile, item=sums.dtype)
    return profile


def _empty_profile(centre: Array) -> Array:
    n_folds, width = centre.shape
    return cupy.zeros((n_folds, SIZE_BINS, 2 + width))
