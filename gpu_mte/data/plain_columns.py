"""Reading the forms that every container comes down to: an array, an Arrow array, or Python objects."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend
from gpu_mte.data import objects
from gpu_mte.data.column import (
    DECIMAL,
    FLOAT,
    INTEGER,
    NANOSECONDS,
    TEXT,
    Column,
    ValueType,
    array_column,
    categorical_column,
    empty_column,
)


def read_array(array: Array, name: Hashable, missing: Array | None = None, backend: Backend | None = None) -> Column:
    """Read a 1-D NumPy or CuPy array, of which the rows flagged in `missing` are ignored."""
    kind = array.dtype.kind
    if kind in "OUST":
        array = array.astype(object, copy=False)
        return read_objects(array if missing is None else np.where(missing, np.array(None), array), name, backend)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if kind in "biu":
        type = ValueType("bool") if kind == "b" else ValueType("uint64") if array.dtype == "uint64" else INTEGER
        return array_column(name, type, array, missing)
    if kind == "f" and array.dtype.itemsize <= 8:
        type, gaps = FLOAT, namespace(array).isnan(array)
    elif kind in "Mm":
        array = _in_common_unit(array, name)
        type = ValueType("datetime" if kind == "M" else "duration", np.datetime_data(array.dtype)[0])
        array, gaps = array.view(np.int64), np.isnat(array)
    elif kind == "c":
        raise ValueError(f"Complex data not supported in column {name!r}. Convert it to real numbers or text.")
    else:
        raise objects.unsupported(name, str(array.dtype))
    return array_column(name, type, array, gaps if missing is None else gaps | missing)


def _in_common_unit(array: Array, name: Hashable) -> Array:
    unit, step = np.datetime_data(array.dtype)
    if unit in NANOSECONDS and step == 1:
        return array
    if unit in ("ps", "fs", "as") or (array.dtype.kind == "m" and unit in ("Y", "M")):
        raise objects.unsupported(name, str(array.dtype))
    return array.astype(f"{array.dtype.kind}8[{unit if unit in NANOSECONDS else 's'}]")


def read_arrow(array: Any, name: Hashable) -> Column:
    types, source = pa.types, array.type
    if array.null_count == len(array):
        return empty_column(name, len(array))
    if types.is_string(source) or types.is_string_view(source):
        array = array.cast(pa.large_string())
    elif types.is_binary(source) or types.is_binary_view(source) or types.is_fixed_size_binary(source):
        array = array.cast(pa.large_binary())
    if isinstance(array, pa.ChunkedArray):
        array = _join_chunks(array)
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None

    if array.type in (pa.large_string(), pa.large_binary()):
        if missing is not None:
            array = array.fill_null(array[int(missing.argmin())])
        return Column(name, TEXT if array.type == pa.large_string() else ValueType("bytes"), array, missing)
    if types.is_dictionary(array.type):
        gaps = array.indices.is_null().to_numpy(zero_copy_only=False)
        return categorical_column(read_arrow(array.dictionary, name), array.indices.fill_null(0).to_numpy(), gaps)
    if types.is_dictionary(source):
        return read_arrow(array, name)
    if types.is_run_end_encoded(source):
        return read_arrow(pc.run_end_decode(array), name)
    if types.is_decimal(source):
        return _read_decimals(array, name)
    if isinstance(source, pa.BaseExtensionType):
        if source.extension_name.startswith("pandas."):
            return read_objects(np.asarray(array.to_pandas(), dtype=object), name)
        return read_objects(np.fromiter(array.to_pylist(), dtype=object, count=len(array)), name)
    if types.is_time(source):
        counts = array.cast(pa.time64("ns")).cast(pa.int64()).fill_null(0).to_numpy()
        return array_column(name, ValueType("time", "ns"), counts, missing)
    if types.is_nested(source) or types.is_interval(source):
        raise objects.unsupported(name, str(source))
    if missing is not None and (types.is_integer(source) or types.is_boolean(source)):
        array = array.fill_null(array[int(missing.argmin())])  # Else NumPy would get floats or objects.
    column = read_array(array.to_numpy(zero_copy_only=False), name, missing)
    return replace(column, type=replace(column.type, zone=source.tz)) if getattr(source, "tz", None) else column


def _join_chunks(chunked: pa.ChunkedArray) -> pa.Array:
    if chunked.num_chunks == 1:
        return chunked.chunk(0)
    if pa.types.is_dictionary(chunked.type):
        if any(chunk.dictionary.null_count for chunk in chunked.chunks):  # Arrow cannot unify these.
            return pa.concat_arrays([chunk.dictionary_decode() for chunk in chunked.chunks])
        # The joined dictionary may outgrow the chunks' index type.
        chunked = chunked.cast(pa.dictionary(pa.int32(), chunked.type.value_type))
    return chunked.combine_chunks()


def _read_decimals(array: pa.Array, name: Hashable) -> Column:
    if array.type.bit_width < 128:
        array = array.cast(pa.decimal128(array.type.precision, array.type.scale))
    encoded = array.dictionary_encode()
    texts = pa.array(map(objects.exact_text, encoded.dictionary.to_pylist()), pa.large_string())
    column = read_arrow(pa.DictionaryArray.from_arrays(encoded.indices, texts), name)
    return replace(column, type=DECIMAL).decoded()


def read_objects(array: Array, name: Hashable, backend: Backend | None = None) -> Column:
    converted, type = objects.to_arrow(array, name, backend)
    column = read_arrow(converted, name)
    return column if type is None else replace(column, type=type)
