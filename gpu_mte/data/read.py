"""Reading one column from any container."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import is_cudf, is_cupy, is_instance
from gpu_mte.backends import Backend, Place
from gpu_mte.data.column import (
    Column,
    categorical_column,
)
from gpu_mte.data.plain_columns import read_array, read_arrow, read_objects


def unwrap(data: Any) -> Any:
    """The real object behind a `cudf.pandas` proxy: cuDF if it is on the GPU now, else pandas or NumPy."""
    return data._fsproxy_wrapped if hasattr(type(data), "_fsproxy_fast_type") else data


def place_of(*inputs: Any) -> Place:
    """Where the inputs live; a device wins over the host."""
    real = [unwrap(data) for data in inputs]
    return "cudf" if any(map(is_cudf, real)) else "cupy" if any(map(is_cupy, real)) else "host"


def read_column(data: Any, name: Hashable, backend: Backend | None = None) -> Column:
    """Read a Series, Index, 1-D array or list of any library. `name` is for error messages.

    A `backend` may read Python's strings faster.
    """
    if isinstance(data, Column):
        return replace(data, name=name)
    data = unwrap(data)
    if is_instance(data, "pandas", "Series", "Index", "Categorical") or is_instance(
        data, "pandas.api.extensions", "ExtensionArray"
    ):
        return _read_pandas(data, name, backend)
    if is_instance(data, "polars", "Series"):
        return _read_polars(data, name)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return read_arrow(data, name)
    if is_cudf(data) and data.ndim == 1:
        from gpu_mte.data.cudf_columns import read_cudf

        return read_cudf(data, name)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        # NumPy would turn [1, "a"] into text, and [2**53 + 1, 0.5] into floats.
        return read_objects(np.fromiter(data, dtype=object, count=len(data)), name, backend)
    array = data if is_cupy(data) else np.asanyarray(data)
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else type(data).__name__
        raise ValueError(f"{name!r} must be one column (a Series, a 1-D array or a list), got {got}.")
    if isinstance(array, np.ma.MaskedArray):
        return read_array(array.data, name, np.ma.getmaskarray(array))
    return read_array(array if is_cupy(array) else np.asarray(array), name, backend=backend)


def _read_pandas(data: Any, name: Hashable, backend: Backend | None) -> Column:
    if isinstance(data.dtype, np.dtype):
        return read_array(np.asarray(data), name, backend=backend)
    array = getattr(data, "array", data)
    if data.dtype.name == "category":
        return categorical_column(read_column(array.categories, name), array.codes, array.codes < 0)
    if is_instance(array, "pandas.arrays", "DatetimeArray"):
        return read_arrow(pa.array(array), name)
    is_python_text = getattr(data.dtype, "storage", None) == "python"
    if is_python_text or not hasattr(array, "__arrow_array__"):
        return read_array(np.asarray(array, dtype=object), name, backend=backend)
    return read_arrow(pa.array(array), name)


def _read_polars(series: Any, name: Hashable) -> Column:
    if str(series.dtype) in ("Object", "Int128", "UInt128"):  # Arrow has no such types.
        return read_column(series.to_list(), name)
    return read_arrow(series.to_arrow(), name)
