"""Containers of any library: their columns going in, and the same kind of container coming out."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, is_array, is_cudf, is_cupy, is_dask, is_instance, namespace, take, to_host, unproxied
from gpu_mte.backends import HOST, Backend, Place, select_backend
from gpu_mte.data.column import Column, as_floats, categorical_column, read_array, read_arrow, require_length
from gpu_mte.errors import quote
from gpu_mte.limits import require_rows

_HOST_LIBRARIES = ("numpy", "pandas", "polars", "pyarrow")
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
    return _is_tensor(data) and (not hasattr(type(data), "__dlpack__") or data.__dlpack_device__()[0] in _DLPACK_CUDA)


def _is_tensor(data: Any) -> bool:
    # These come first: some have the attributes below, and reading one from a proxy would upload it.
    if type(data).__module__.startswith(_HOST_LIBRARIES) or _is_proxy(data) or is_cupy(data) or is_cudf(data):
        return False
    return hasattr(type(data), "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def _is_proxy(data: Any) -> bool:
    return "cudf.pandas" in sys.modules and hasattr(type(data), "_fsproxy_fast_type")


def place_of(*inputs: Any) -> Place:
    """Where the inputs live; a device wins over the host."""
    real = [unwrap(data) for data in inputs]
    return "cudf" if any(map(is_cudf, real)) else "cupy" if any(map(is_cupy, real)) else "host"


def read_column(data: Any, name: Hashable, backend: Backend = HOST) -> Column:
    """Read a Series, Index, 1-D array or list of any library. `name` is for error messages.

    A `backend` may read Python's strings faster.
    """
    if isinstance(data, Column):
        return replace(data, name=name)
    data = unwrap(data)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return read_arrow(data, name)
    if is_instance(data, "pandas", "Series", "Index") or is_instance(data, "pandas.api.extensions", "ExtensionArray"):
        return _read_pandas(data, name, backend)
    if is_instance(data, "polars", "Series"):
        is_foreign = str(data.dtype) in ("Object", "Int128", "UInt128")  # Arrow has no such types.
        return read_column(data.to_list() if is_foreign else data.to_arrow(), name)
    if is_cudf(data) and data.ndim == 1:
        from gpu_mte.data.cudf_columns import read_cudf

        return read_cudf(data, name)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        # NumPy would turn [1, "a"] into text, and [2**53 + 1, 0.5] into floats.
        return read_array(np.fromiter(data, object, len(data)), name, backend=backend)
    array = data if is_cupy(data) else np.asanyarray(data)
    if array.ndim != 1:
        got = f"shape {array.shape}" if array.ndim else type(data).__name__
        raise ValueError(f"{name!r} must be one column (a Series, a 1-D array or a list), got {got}.")
    if isinstance(array, np.ma.MaskedArray):
        return read_array(array.data, name, np.ma.getmaskarray(array))
    return read_array(array if is_cupy(array) else np.asarray(array), name, backend=backend)


def _read_pandas(data: Any, name: Hashable, backend: Backend) -> Column:
    dtype, array = data.dtype, getattr(data, "array", data)
    if dtype.name == "category":
        return categorical_column(read_column(array.categories, name), array.codes, array.codes < 0)
    if hasattr(dtype, "tz") or (hasattr(array, "__arrow_array__") and getattr(dtype, "storage", None) != "python"):
        return read_arrow(pa.array(array), name)
    return read_array(np.asarray(array, None if isinstance(dtype, np.dtype) else object), name, backend=backend)


def read_weights(data: Any, n_rows: int, backend: Backend, other: str = "X") -> Array:
    """Finite, non-negative float64 weights, one for each row of `other`."""
    column = read_column(data, "sample_weight")
    weights = as_floats(require_length(column, n_rows, other), backend)
    low, high = to_host(backend.xp.stack([weights.min(), weights.max()])) if n_rows else (0, 0)
    if column.missing is not None or low < 0 or high == np.inf:
        what = "missing (NaN)" if column.missing is not None else "negative" if low < 0 else "infinite"
        raise ValueError(f"sample_weight has {what} values. Use finite weights from 0 up; 0 leaves a row out.")
    return weights


class Frame:
    """A table whose columns are read on demand. Columns without names are called 0, 1, 2 and so on."""

    place: Place = "host"
    library = "pandas"
    is_proxy = False
    _given: Mapping[Hashable, Column] = {}

    def __init__(self, native: Any, names: Iterable[Hashable], has_names: bool) -> None:
        """`native` is the table in its own library."""
        self.native, self.names, self.has_names, self.n_rows = native, list(names), has_names, len(native)
        require_rows(self.n_rows)
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._repeats = Counter(self.names)

    def native_column(self, position: int) -> Any:
        raise NotImplementedError

    def build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool = False) -> Any:
        """A container like this: the rows of `block` as columns `names`, and the input columns `kept`."""
        built = self._build(to_host(block) if self.place == "host" else block, names, kept, kept_first)
        return sys.modules["cudf.pandas"].as_proxy_object(built) if self.is_proxy else built

    def _build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool) -> Any:
        raise NotImplementedError

    def position(self, name: Hashable) -> int:
        if name not in self._positions:
            raise ValueError(f"X has no column {quote(name)}. Its columns are {quote(self.names, 120)}.")
        if self._repeats[name] > 1:
            raise ValueError(f"X has duplicate columns named {name!r}. Rename or drop all but one.")
        return self._positions[name]

    def column(self, name: Hashable, backend: Backend = HOST) -> Column:
        if name in self._given:
            return self._given[name]
        return read_column(self.native_column(self.position(name)), name, backend)

    def with_columns(self, columns: Mapping[Hashable, Column]) -> "Frame":
        """The same table, in which some columns read as these."""
        other = copy.copy(self)
        other._given = columns
        return other

    def sample(self, rows: Array) -> Callable[[Hashable], Any]:
        """A function that copies these rising int64 rows of a column to the host, for `read_column`."""
        if self.place == "host":
            return lambda name: _take(self.native_column(self.position(name)), rows)
        taken = take(self.native, rows) if is_cudf(self.native) else self.native[sys.modules["cupy"].asarray(rows)]
        return read_frame(taken.to_pandas() if is_cudf(taken) else to_host(taken)).column

    def __contains__(self, name: Hashable) -> bool:
        return name in self._positions


def read_frame(data: Any) -> Frame:
    """Any supported table, or a single column as a table of one."""
    real = unwrap(data)  # Any use of a proxy, even reading `ndim`, would try to upload it.
    if is_instance(real, "pandas", "DataFrame", "Series", "Index") or is_cudf(real):
        frame: Frame = _IndexedFrame(real)
    elif is_instance(real, "polars", "DataFrame", "LazyFrame", "Series"):
        frame = _PolarsFrame(real)
    elif isinstance(real, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        frame = _ArrowFrame(real)
    elif is_dask(real):
        raise TypeError("A Dask collection cannot be used here. Compute it, or a sample of it, first.")
    else:
        frame = _ArrayFrame(real)
    frame.is_proxy = _is_proxy(data)
    frame.library = "cudf" if is_cudf(data) else frame.library
    return frame


def convert_output(output: Any, library: str) -> Any:
    """A frame of any library as one of "pandas" or "polars". An array is only brought to the host."""
    if is_array(output):
        return to_host(output)
    output = output.compute() if is_dask(output) else output
    output = output.to_pandas() if is_cudf(output) else output
    output = pa.table(output) if isinstance(output, pa.RecordBatch | pa.RecordBatchReader) else output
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
    """pandas and cuDF."""

    def __init__(self, data: Any) -> None:
        self.place = "cudf" if is_cudf(data) else "host"
        self._module = sys.modules["cudf" if is_cudf(data) else "pandas"]
        has_names = data.ndim == 2 or data.name is not None
        if data.ndim == 1:
            data = unproxied(self._module.Series)(data).to_frame(name=data.name if has_names else 0)
        super().__init__(data, data.columns.tolist(), has_names)

    def native_column(self, position: int) -> Any:
        # Making a Series takes a quarter of a small call. pandas has no public way to a column's array without one.
        if self.place == "host" and hasattr(self.native, "_get_column_array"):
            return self.native._get_column_array(position)
        return self.native.iloc[:, position]

    def _build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool) -> Any:
        if self.place == "cudf":
            from gpu_mte.data.cudf_columns import build_cudf

            built = build_cudf(block, names, self.native, kept)
            return built[[*(self.names[position] for position in kept), *names]] if kept_first else built
        built = unproxied(self._module.DataFrame)(block.T, columns=_pandas_index(*names).view(), copy=False)
        if kept:
            own = self.native.iloc[:, list(kept)].reset_index(drop=True)
            built = unproxied(self._module.concat)(_in_order([built], [own], kept_first), axis=1)
        built.index = self.native.index
        return built


@lru_cache(maxsize=16)
def _pandas_index(*names: Hashable) -> Any:
    """pandas takes several times as long to make an index of the names as to make the frame."""
    return unproxied(sys.modules["pandas"].Index)(list(names))


class _PolarsFrame(Frame):
    library = "polars"

    def __init__(self, data: Any) -> None:
        self._is_lazy, is_series = is_instance(data, "polars", "LazyFrame"), is_instance(data, "polars", "Series")
        has_names = not is_series or bool(data.name)
        data = data.to_frame() if is_series else data.collect() if self._is_lazy else data
        super().__init__(data, data.columns if has_names else [0], has_names)

    def native_column(self, position: int) -> Any:
        return self.native.to_series(position)

    def _build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool) -> Any:
        polars = sys.modules["polars"]
        features = [polars.Series(str(name), row) for name, row in zip(names, block, strict=True)]
        built = polars.DataFrame(_in_order(features, map(self.native_column, kept), kept_first))
        return built.lazy() if self._is_lazy else built


class _ArrowFrame(Frame):
    library = "pyarrow"

    def __init__(self, data: Any) -> None:
        has_names = isinstance(data, pa.Table | pa.RecordBatch)
        table = data if has_names else pa.table({"x0": data})
        super().__init__(table, table.schema.names if has_names else [0], has_names)

    def native_column(self, position: int) -> Any:
        return self.native.column(position)

    def _build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool) -> Any:
        own = self.native.select(list(kept))
        columns = _in_order(map(pa.array, block), own.columns, kept_first)
        return type(own).from_arrays(columns, _in_order(map(str, names), own.schema.names, kept_first))


class _ArrayFrame(Frame):
    """NumPy and CuPy arrays, and lists of values, of rows or of records."""

    def __init__(self, data: Any) -> None:
        self.place = "cupy" if is_cupy(data) else "host"
        names: Sequence[Hashable] | None = None
        if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
            names = list(dict.fromkeys(name for row in data for name in row))
            data = np.fromiter((row.get(name) for row in data for name in names), object).reshape(len(data), len(names))
        array = _as_array(data)
        self._fields = array.dtype.names if array.ndim == 1 else None
        array = array[:, None] if array.ndim == 1 and not self._fields else array
        names = self._fields or names
        super().__init__(array, range(array.shape[1]) if names is None else names, names is not None)

    def native_column(self, position: int) -> Any:
        return self.native[self._fields[position]] if self._fields else self.native[:, position]

    def _build(self, block: Array, names: Sequence[Hashable], kept: Sequence[int], kept_first: bool) -> Array:
        xp = namespace(self.native)
        encoded, columns = xp.asarray(block).T, list(map(self.native_column, kept))
        if not kept:
            return encoded
        columns = [np.array(part.tolist(), dtype=object) if np.ma.is_masked(part) else part for part in columns]
        if not all(map(_survives_as_float, columns)):
            if self.place == "cupy":
                raise ValueError("Kept integers past 2**53 would be rounded. Pass a cuDF frame, or remainder='drop'.")
            encoded, columns = encoded.astype(object), [column.astype(object) for column in columns]
        return xp.concatenate(_in_order([encoded], [xp.stack(columns, axis=1)], kept_first), axis=1)


def _as_array(data: Any) -> Array:
    """Of one or two dimensions."""
    if isinstance(data, list | tuple):
        lengths = {len(row) if isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0 else None for row in data}
        if len(lengths) > 1:
            raise ValueError("The rows of the list differ in length. Give each one value per column.")
        # NumPy would ask a device's scalars for their data, which they refuse.
        data = np.fromiter(data, object, len(data)) if lengths == {None} else np.array(data, object)
    is_ready = is_cupy(data) or isinstance(data, np.ma.MaskedArray)
    array = data if is_ready else np.asarray(data, object if hasattr(data, "isna") else None)
    if array.ndim == 0:
        name = f"{type(data).__module__}.{type(data).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"Expected a frame (pandas, Polars, Arrow or cuDF), a Series, a dense array or a list, got {name}. "
            "For Spark and databases, see docs/production.md."
        )
    if array.ndim > 2:
        raise ValueError(f"Expected one or two dimensions, got shape {array.shape}. Reshape the array.")
    return array


def _take(data: Any, rows: Array) -> Any:
    data = data.__arrow_array__() if is_instance(data, "pandas.arrays", "ArrowExtensionArray") else data
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        taken = getattr(data, "iloc", data)[rows]
        # As a categorical, it would have all its categories read.
        return np.asarray(taken) if len(getattr(taken, "categories", ())) > len(rows) else taken
    try:
        if len(chunks := getattr(data, "chunks", [data])) == 1:
            return chunks[0].take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows)]))
        starts = np.cumsum([0, *map(len, chunks[:-1])])  # Arrow's own `take` would first join all chunks.
        pieces = zip(chunks, np.split(rows, rows.searchsorted(starts[1:])), starts, strict=True)
        return pa.chunked_array([chunk.take(own - start) for chunk, own, start in pieces])
    except pa.ArrowNotImplementedError:  # As for string views.
        return read_arrow(data, "").take(rows)


def _in_order(features: Iterable[Any], kept: Iterable[Any], kept_first: bool) -> list[Any]:
    return [*kept, *features] if kept_first else [*features, *kept]


def _survives_as_float(column: Array) -> bool:
    if column.dtype.kind in "iu" and len(column):
        return int(column.min()) >= -(2**53) and int(column.max()) <= 2**53
    return column.dtype.kind in "biuf"
