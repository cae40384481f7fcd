"""Containers of any library: their columns going in, and the same kind of container coming out."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from scipy.sparse import issparse

from gpu_mte.arrays import Array, is_array, is_cudf, is_cupy, is_dask, is_instance, take, to_host, unproxied
from gpu_mte.backends import Backend, Place, select_backend
from gpu_mte.data.column import (
    Column,
    as_floats,
    categorical_column,
    require_length,
)
from gpu_mte.data.plain_columns import read_array, read_arrow, read_objects
from gpu_mte.errors import quote
from gpu_mte.limits import require_rows

_DLPACK_CUDA = (2, 13)
"""DLPack's numbers for device memory and managed memory."""


def unwrap(data: Any) -> Any:
    """The object behind a `cudf.pandas` proxy, wherever it is now, or a tensor as a CuPy or NumPy view."""
    if _is_proxy(data):
        return data._fsproxy_wrapped
    if not _is_tensor(data):
        return data
    data = data.detach() if getattr(data, "requires_grad", False) else data  # Otherwise torch refuses to share it.
    if not is_device_tensor(data):
        return data if hasattr(data, "__array__") else np.from_dlpack(data)
    cupy = select_backend("cupy", "cupy", 0).xp
    return cupy.from_dlpack(data) if hasattr(type(data), "__dlpack__") else cupy.asarray(data)


def is_device_tensor(data: Any) -> bool:
    """Whether it is on a GPU and belongs to a library other than CuPy and cuDF, such as torch, JAX or Numba."""
    if not _is_tensor(data):
        return False
    return not hasattr(type(data), "__dlpack__") or data.__dlpack_device__()[0] in _DLPACK_CUDA


def _is_tensor(data: Any) -> bool:
    # These come first: some have the attributes below, and reading one from a proxy would upload it.
    if isinstance(data, np.ndarray | pa.Array) or _is_proxy(data) or is_cupy(data) or is_cudf(data):
        return False
    return hasattr(type(data), "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def _is_proxy(data: Any) -> bool:
    return hasattr(type(data), "_fsproxy_fast_type")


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


class Frame:
    """A table whose columns are read on demand. Columns without names are called 0, 1, 2 and so on."""

    names: list[Hashable]
    n_rows: int
    place: Place = "host"
    has_names = True
    library = "pandas"
    _data: Any

    @property
    def native(self) -> Any:
        """The table in its own library."""
        return self._data

    def native_column(self, position: int) -> Any:
        raise NotImplementedError

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        """A container like this: the rows of `block` as columns `names`, and the input columns `kept`."""
        raise NotImplementedError

    def position(self, name: Hashable) -> int:
        if name not in self._positions:
            raise ValueError(f"X has no column {quote(name)}. Its columns are {quote(self.names, 120)}.")
        if self._repeats[name] > 1:
            raise ValueError(f"X has duplicate columns named {name!r}. Rename or drop all but one.")
        return self._positions[name]

    def column(self, name: Hashable, backend: Backend | None = None) -> Column:
        return read_column(self._array(self.position(name)), name, backend)

    def sample(self, rows: Array) -> Callable[[Hashable], Any]:
        """A function that copies these rising rows of a column to the host, for `read_column`."""
        if self.place == "host":
            return lambda name: _take(self._array(self.position(name)), rows)
        taken = take(self.native, rows) if is_cudf(self.native) else self.native[sys.modules["cupy"].asarray(rows)]
        return read_frame(taken.to_pandas() if is_cudf(taken) else to_host(taken)).column

    def __contains__(self, name: Hashable) -> bool:
        return name in self._positions

    def _array(self, position: int) -> Any:
        """`native_column`, in whichever form is quickest to get."""
        return self.native_column(position)

    def _describe(self, names: Sequence[Hashable], n_rows: int) -> None:
        require_rows(n_rows)
        self.names, self.n_rows = list(names), n_rows
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._repeats = Counter(self.names)


def read_frame(data: Any) -> Frame:
    """Any supported table, or a single column as a table of one."""
    real = unwrap(data)
    if is_instance(data, "pandas", "DataFrame", "Series", "Index") or is_cudf(real):
        return _IndexedFrame(data)
    if is_instance(data, "polars", "DataFrame", "LazyFrame", "Series"):
        return _PolarsFrame(data)
    if isinstance(data, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return _ArrowFrame(data)
    if isinstance(data, nw.DataFrame | nw.LazyFrame | nw.Series):
        return read_frame(data.to_native())
    if is_dask(data):
        raise TypeError("A Dask collection cannot be used here. Compute it, or a sample of it, first.")
    if issparse(data):
        raise TypeError("Sparse input is not supported: pass the categories as a dense array or a frame.")
    if isinstance(data, Mapping):
        raise TypeError("A dict is not a table. Pass a DataFrame or a list of dicts, or one row to transform_one.")
    return _ArrayFrame(real, is_proxy=_is_proxy(data))


def convert_output(output: Any, library: str) -> Any:
    """A frame of any library as one of "pandas" or "polars". An array is only brought to the host."""
    if is_array(output):
        return to_host(output)
    output = output.compute() if is_dask(output) else output
    output = output.read_all() if isinstance(output, pa.RecordBatchReader) else output
    output = output.to_pandas() if is_cudf(output) else output
    output = pa.Table.from_batches([output]) if isinstance(output, pa.RecordBatch) else output
    if is_instance(output, library, "DataFrame"):
        return output
    frame = nw.from_native(output.collect() if is_instance(output, "polars", "LazyFrame") else output, eager_only=True)
    return frame.to_pandas() if library == "pandas" else frame.to_polars()


def table_in(library: str, table: pa.Table) -> Any:
    """An Arrow table in the `library` if that is Polars or Arrow, else as pandas."""
    if library == "polars" and find_spec("polars"):
        return nw.from_native(table).to_polars()
    if library == "pyarrow":
        return table
    import pandas as pd

    # NumPy's floats would round large ids beside a missing one.
    exact = {column.type for column in table.columns if column.null_count and pa.types.is_integer(column.type)}
    return table.to_pandas(types_mapper=lambda type: pd.ArrowDtype(type) if type in exact else None)


class _IndexedFrame(Frame):
    """pandas, cuDF, and the `cudf.pandas` proxies of either."""

    def __init__(self, data: Any) -> None:
        self.place = place_of(data)
        self.library = "cudf" if is_cudf(data) else "pandas"
        # Any use of a proxy, even reading `ndim`, would try to upload it.
        self._is_proxy, data = _is_proxy(data), unwrap(data)
        self._library = sys.modules["cudf" if self.place == "cudf" else "pandas"]
        if data.ndim == 1:
            self.has_names = data.name is not None
            data = data if hasattr(data, "iloc") else unproxied(self._library.Series)(data)
            data = data.to_frame(name=data.name if self.has_names else 0)
        self._data = data
        self._describe(list(data.columns), len(data))

    def native_column(self, position: int) -> Any:
        return self._data.iloc[:, position]

    def _array(self, position: int) -> Any:
        # Making a Series takes a quarter of a small call. pandas has no public way to a column's array without one.
        array_at = getattr(self._data, "_get_column_array", None) if self.place == "host" else None
        return (array_at or self.native_column)(position)

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        if self.place == "cudf":
            from gpu_mte.data.cudf_columns import build_cudf

            built = build_cudf(block, names, self._data, kept)
            built = built[[*(self.names[position] for position in kept), *names]] if kept_first else built
            return _as_proxy(built) if self._is_proxy else built
        frame = unproxied(self._library.DataFrame)(to_host(block).T, columns=list(names), copy=False)
        if kept:
            own = self._data.iloc[:, list(kept)].reset_index(drop=True)
            frame = unproxied(self._library.concat)(_in_order([frame], [own], kept_first), axis=1)
        frame.index = self._data.index
        return _as_proxy(frame) if self._is_proxy else frame


class _PolarsFrame(Frame):
    library = "polars"

    def __init__(self, data: Any) -> None:
        self._is_lazy = is_instance(data, "polars", "LazyFrame")
        if is_instance(data, "polars", "Series"):
            self.has_names = bool(data.name)
            data = data.to_frame()
        self._data = data.collect() if self._is_lazy else data
        self._describe(self._data.columns if self.has_names else [0], self._data.height)

    def native_column(self, position: int) -> Any:
        return self._data.to_series(position)

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        polars = sys.modules["polars"]
        columns = [polars.Series(str(name), row) for name, row in zip(names, to_host(block), strict=True)]
        frame = polars.DataFrame(_in_order(columns, [self.native_column(position) for position in kept], kept_first))
        return frame.lazy() if self._is_lazy else frame


class _ArrowFrame(Frame):
    library = "pyarrow"

    def __init__(self, data: Any) -> None:
        self.has_names = isinstance(data, pa.Table | pa.RecordBatch)
        self._data = data if self.has_names else pa.table([data], names=["x0"])
        self._describe(self._data.schema.names if self.has_names else [0], len(data))

    def native_column(self, position: int) -> Any:
        return self._data.column(position)

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        features = [(str(name), pa.array(row)) for name, row in zip(names, to_host(block), strict=True)]
        own = [(self._data.schema.names[position], self.native_column(position)) for position in kept]
        all_names, columns = zip(*_in_order(features, own, kept_first), strict=True)
        return type(self._data).from_arrays(list(columns), names=list(all_names))


class _ArrayFrame(Frame):
    """NumPy and CuPy arrays, and lists of values, of rows or of records."""

    has_names = False

    def __init__(self, data: Any, is_proxy: bool = False) -> None:
        self.place, self._is_proxy = place_of(data), is_proxy
        names = None
        if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
            names, self.has_names = list(dict.fromkeys(name for row in data for name in row)), True
            cells = (row.get(name) for row in data for name in names)
            data = np.fromiter(cells, dtype=object).reshape(len(data), len(names))
        elif isinstance(data, list | tuple):
            data = _list_as_array(data)
        elif not is_cupy(data) and not isinstance(data, np.ma.MaskedArray):
            name = f"{type(data).__module__}.{type(data).__name__}".removeprefix("builtins.")
            data = np.asarray(data, dtype=object if hasattr(data, "isna") else None)
            if data.ndim == 0:
                raise TypeError(
                    f"Expected a frame (pandas, Polars, Arrow or cuDF), a Series, an array or a list, got {name}. "
                    "For Spark and databases, see docs/production.md."
                )
        self._fields = data.dtype.names if data.ndim == 1 else None
        if self._fields:
            self.has_names, self._data = True, data
            self._describe(self._fields, len(data))
            return
        if data.ndim > 2:
            raise ValueError(f"Expected one or two dimensions, got shape {data.shape}. Reshape the array.")
        self._data = data[:, None] if data.ndim == 1 else data
        self._describe(names or range(self._data.shape[1]), len(data))

    def native_column(self, position: int) -> Any:
        return self._data[self._fields[position]] if self._fields else self._data[:, position]

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        built = self._build_array(block, kept, kept_first)
        return _as_proxy(built) if self._is_proxy else built

    def _build_array(self, block: Array, kept: Sequence[int], kept_first: bool) -> Array:
        xp = sys.modules["cupy"] if self.place == "cupy" else np
        encoded = (xp.asarray(block) if self.place == "cupy" else to_host(block)).T
        if not kept:
            return encoded
        columns = [self.native_column(position) for position in kept]
        columns = [np.array(part.tolist(), dtype=object) if np.ma.is_masked(part) else part for part in columns]
        if not all(map(_survives_as_float, columns)):
            if self.place == "cupy":
                raise ValueError(
                    "Keeping columns would round integers past 2**53, since a CuPy array has one "
                    "dtype. Pass a cuDF frame, or use remainder='drop'."
                )
            encoded, columns = encoded.astype(object), [column.astype(object) for column in columns]
        return xp.concatenate(_in_order([encoded], [xp.stack(columns, axis=1)], kept_first), axis=1)


def _take(data: Any, rows: Array) -> Any:
    if hasattr(data, "iloc"):
        data = data.to_numpy() if isinstance(data.dtype, np.dtype) else data.array
    data = data.__arrow_array__() if is_instance(data, "pandas.arrays", "ArrowExtensionArray") else data
    if is_instance(data, "pandas", "Categorical") and len(data.categories) > len(rows):
        return np.asarray(data[rows])  # As a categorical, it would have all its categories read.
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        return data[rows]
    try:
        if getattr(data, "num_chunks", 1) == 1:
            return getattr(data, "chunks", [data])[0].take(rows)
        starts = np.cumsum([0, *map(len, data.chunks[:-1])])  # Arrow's own `take` would first join all chunks.
        pieces = zip(data.chunks, np.split(rows, rows.searchsorted(starts[1:])), starts, strict=True)
        return pa.chunked_array([chunk.take(own - start) for chunk, own, start in pieces])
    except pa.ArrowNotImplementedError:  # As for string views.
        return read_arrow(data, "").take(rows)


def _as_proxy(result: Any) -> Any:
    """What a user of `cudf.pandas` takes for pandas or NumPy, left where it is."""
    return sys.modules["cudf.pandas"].as_proxy_object(result)


def _in_order(features: list[Any], kept: list[Any], kept_first: bool) -> list[Any]:
    return kept + features if kept_first else features + kept


def _list_as_array(rows: Sequence[Any]) -> Array:
    lengths = {len(row) if isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0 else None for row in rows}
    if len(lengths) > 1:
        raise ValueError("The rows of the list differ in length. Give each one value per column.")
    # NumPy would ask a device's scalars for their data, which they refuse.
    return np.fromiter(rows, dtype=object, count=len(rows)) if lengths == {None} else np.array(rows, dtype=object)


def _survives_as_float(column: Array) -> bool:
    if column.dtype.kind in "iu" and len(column):
        return int(column.min()) >= -(2**53) and int(column.max()) <= 2**53
    return column.dtype.kind in "biuf"
