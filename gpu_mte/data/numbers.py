"""Columns that hold quantities rather than keys: targets and weights."""

import math
from typing import Any

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import Backend
from gpu_mte.data.column import DECIMAL, EMPTY, TEXT, Column
from gpu_mte.data.doubts.spelling import show
from gpu_mte.data.doubts.targets import first_word
from gpu_mte.data.read import read_column
from gpu_mte.errors import ColumnTypeError


def as_floats(column: Column, backend: Backend) -> Array:
    """One float64 per row, where the backend computes."""
    if column.type.kind != "number" and column.type != EMPTY:
        word = first_word(to_host(column.values).unique().to_pylist()) if column.type == TEXT else None
        such_as = "" if word is None else f", such as {show(word)}"
        raise ColumnTypeError(f"{column.name!r} must hold numbers, but holds {column.type}{such_as}. Convert it first.")
    values = column.decoded().values
    if column.type == DECIMAL:
        values = to_host(values).cast("float64").to_numpy()
    return backend.asarray(values).astype("float64", copy=False)


def require_length(column: Column, n_rows: int, other: str = "X") -> Column:
    if len(column) != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: {column.name!r} has {len(column):,} rows and {other} "
            f"has {n_rows:,}. Rows pair by position, so pass one value for each."
        )
    return column


def read_weights(data: Any, n_rows: int, backend: Backend, other: str = "X") -> Array:
    """Finite, non-negative float64 weights, one for each row of `other`."""
    column = read_column(data, "sample_weight")
    weights = as_floats(require_length(column, n_rows, other), backend)
    if column.missing is not None:
        raise ValueError("sample_weight has missing values (NaN). Use 0 to leave a row out.")
    if n_rows and float(weights.min()) < 0:
        raise ValueError("sample_weight has negative values. A weight is a count of rows; use 0 or more.")
    if n_rows and math.isinf(float(weights.max())):
        raise ValueError("sample_weight has infinite values. Replace them with finite weights.")
    return weights
