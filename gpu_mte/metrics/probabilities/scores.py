"""A matrix of scores, read from any container and checked."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpu_mte.arrays import Array, is_array, is_cupy, is_instance, namespace, to_host
from gpu_mte.backends import Backend, Place, Result, select_backend
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import DECIMAL, EMPTY, as_floats
from gpu_mte.data.frames import read_column, read_frame, unwrap
from gpu_mte.errors import ColumnTypeError
from gpu_mte.metrics.labels import HOST

_BLOCK_VALUES = 2**16


@dataclass(frozen=True)
class Scores:
    """What is known of the scores without their rows."""

    argument: str
    n_columns: int
    names: list[Hashable] | None
    dtype: np.dtype[Any]
    lowest: float
    highest: float

    def require_probabilities(self) -> None:
        remedy = "Probabilities cannot have values outside [0, 1]: pass predict_proba, not decision_function."
        if self.highest > 1:
            raise ValueError(f"{self.argument} contains values greater than 1: {self.highest}. {remedy}")
        if self.lowest < 0:
            raise ValueError(f"{self.argument} contains values less than 0: {self.lowest}. {remedy}")

    def merge(self, other: "Scores") -> "Scores":
        if (self.n_columns, self.names) != (other.n_columns, other.names):
            raise ValueError(f"The partitions of {self.argument} have different columns. Give all the same ones.")
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return replace(self, dtype=np.promote_types(self.dtype, other.dtype), lowest=lowest, highest=highest)


def block_size(n_values: int) -> int:
    """Large blocks let threads work side by side. In a small job, touching their fresh memory would cost most."""
    return min(max(n_values // 64, _BLOCK_VALUES // 8), _BLOCK_VALUES)


def each_block(function: Callable[[slice], Result], array: Array, backend: Backend) -> list[Result]:
    """On the host, blocks of rows keep temporaries in cache and use every core. A device takes all rows at once."""
    width = array.size // len(array)  # Most temporaries have one value a row, so a wide block may hold more.
    step = len(array) if backend.on_device else max(1, block_size(array.size) * min(width, 4) // width)
    return backend.map(function, blocks(len(array), step))


def array_backend(name: str, place: Place, n_values: int) -> Backend:
    """Compiled loops save little here, so `auto` loads none for the sake of one call, however large."""
    return select_backend(name, place, n_values, saved_per_value=0)


def read_scores(data: Any, argument: str) -> tuple[Array, list[Hashable] | None]:
    """Shape (rows, columns), left where it lives and as narrow as it came, and the columns' names if any."""
    data = unwrap(data)
    if data is None or isinstance(data, Number):
        raise TypeError(f"{argument} must hold a score for each row, got {data!r}. Pass a list, an array or a frame.")
    if issparse(data):
        raise TypeError(f"Sparse data was passed for {argument}, but dense data is required. Use .toarray().")
    if isinstance(data, list | tuple) and data and is_array(data[0]) and data[0].ndim == 2:
        raise ValueError(
            f"{argument} is a list of matrices, as a multi-output model gives. Stack the positive column of "
            "each: np.column_stack([p[:, 1] for p in proba])."
        )
    if is_array(data) and data.ndim in (1, 2) and data.dtype.char in "?bBhHiIlLqQefd" and not hasattr(data, "mask"):
        matrix = data if is_cupy(data) else np.asarray(data, dtype=data.dtype.newbyteorder("="))
        matrix, names = matrix[:, None] if matrix.ndim == 1 else matrix, None
    elif is_instance(data, "pandas.api.extensions", "ExtensionArray") or isinstance(data, range):
        matrix, names = _numbers(data, argument)[:, None], None
    else:
        frame = read_frame(data)
        columns = [_numbers(frame.native_column(at), argument) for at in range(len(frame.names))]
        names = frame.names if frame.has_names else None
        if len(columns) < 2:
            matrix = columns[0][:, None] if columns else np.empty((frame.n_rows, 0))
        else:
            xp = namespace(columns[0])
            matrix = xp.stack([xp.asarray(column) for column in columns]).T
    if not matrix.shape[1]:
        raise ValueError(f"{argument} has no columns. Pass one for each class, or the positive class's alone.")
    return matrix, names


def _numbers(data: Any, argument: str) -> Array:
    try:
        column = read_column(data, argument)
    except ColumnTypeError as error:
        raise ColumnTypeError(
            f"{argument} must hold one number in each cell. If each row holds a list, pass np.stack of those lists."
        ) from error
    if column.type.kind != "number" and column.type != EMPTY:
        raise ColumnTypeError(f"{column.name} must hold numbers, but holds {column.type}. Pass scores, not labels.")
    if column.missing is not None:
        raise _missing(column.name, int(column.missing.sum()))
    return as_floats(column, HOST) if column.type == DECIMAL else column.decoded().values


def check_scores(matrix: Array, names: list[Hashable] | None, argument: str, backend: Backend) -> Scores:
    """Refuses NaN and infinity. `matrix` has rows, and lives where the backend computes."""
    xp = backend.xp
    ends = each_block(lambda rows: to_host(xp.stack([matrix[rows].min(), matrix[rows].max()])), matrix, backend)
    lowest, highest = float(np.min(ends)), float(np.max(ends))
    if math.isnan(highest):
        raise _missing(argument, int(xp.isnan(matrix).any(axis=1).sum()))
    if math.isinf(lowest) or math.isinf(highest):
        raise ValueError(f"Input contains infinity in {argument}. Clip the scores to finite values.")
    return Scores(argument, matrix.shape[1], names, matrix.dtype, lowest, highest)


def _missing(argument: Hashable, n_rows: int) -> ValueError:
    return ValueError(
        f"Input contains NaN: {argument} has missing scores in {n_rows:,} rows. Drop those rows or fill the scores in."
    )


def count_unnormalised(matrix: Array, tolerance: float) -> Array:
    """How many rows do not sum to one."""
    dtype = matrix.dtype if matrix.dtype == "float32" else "float64"
    xp = namespace(matrix)
    # A product is several times as fast as a sum along short rows.
    excess = matrix.astype(dtype, copy=False) @ xp.ones(matrix.shape[1], dtype)
    excess -= 1
    return xp.count_nonzero(xp.abs(excess, out=excess) > tolerance)
