"""Reading the forms that every container comes down to: an array, an Arrow array, or Python objects."""

import datetime as dt
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from enum import Enum
from functools import cache
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend, arrow_strings
from gpu_mte.backends.threads import blocks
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
    exact_text,
)
from gpu_mte.errors import ColumnTypeError, quote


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
        raise unsupported(name, str(array.dtype))
    return array_column(name, type, array, gaps if missing is None else gaps | missing)


def _in_common_unit(array: Array, name: Hashable) -> Array:
    unit, step = np.datetime_data(array.dtype)
    if unit in NANOSECONDS and step == 1:
        return array
    if unit in ("ps", "fs", "as") or (array.dtype.kind == "m" and unit in ("Y", "M")):
        raise unsupported(name, str(array.dtype))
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
        raise unsupported(name, str(source))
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
    texts = pa.array(map(exact_text, encoded.dictionary.to_pylist()), pa.large_string())
    column = read_arrow(pa.DictionaryArray.from_arrays(encoded.indices, texts), name)
    return replace(column, type=DECIMAL).decoded()


def read_objects(array: Array, name: Hashable, backend: Backend | None = None) -> Column:
    converted, type = _objects_to_arrow(array, name, backend)
    column = read_arrow(converted, name)
    return column if type is None else replace(column, type=type)


_KINDS: tuple[tuple[tuple[type, ...], str], ...] = (
    ((str,), "text"),
    ((bytes, bytearray), "bytes"),
    ((dt.timedelta, np.timedelta64), "duration"),  # Ahead of numbers: np.timedelta64 is an np.integer.
    ((int, float, Decimal, np.integer, np.float16, np.float32, np.bool_), "number"),
    ((dt.date, np.datetime64), "datetime"),
    ((dt.time,), "time"),
    ((UUID,), "uuid"),
)


def unsupported(name: Hashable, what: str) -> ColumnTypeError:
    return ColumnTypeError(
        f"Column {name!r} holds {what} values, which cannot be used: each argument must be a string, "
        "a number, a boolean, bytes, a date or a time. Convert or drop the column."
    )


def is_missing(value: Any) -> bool:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    if isinstance(value, Decimal):
        return value.is_nan()
    return isinstance(value, float | np.floating | np.datetime64 | np.timedelta64) and bool(value != value)


def _objects_to_arrow(
    array: Array, name: Hashable, backend: Backend | None = None
) -> tuple[pa.Array, ValueType | None]:
    """The objects as Arrow, and their type where the Arrow type does not tell it."""
    first = next((value for value in array if not is_missing(value)), None)
    read_strings = arrow_strings if backend is None else backend.read_strings
    if isinstance(first, str) and (text := read_strings(array)) is not None:
        return text, None
    classes = set(map(type, array))
    if type(first) is UUID and (text := _uuids(array, classes)) is not None:
        return text, ValueType("uuid")
    if len(classes) == 1 and (only := classes.pop()) in (int, float, bool):
        with suppress(OverflowError):
            return pa.array(array.astype(only)), None

    values = list(map(_unboxed, array))
    values = [None if is_missing(value) else value for value in values]
    present = [value for value in values if value is not None]
    kinds = {_kind_of(cls) for cls in set(map(type, present))}
    if not kinds:
        return pa.nulls(len(values)), None
    if strange := kinds - {kind for _, kind in _KINDS} - {"interval", "period"}:
        raise unsupported(name, " and ".join(sorted(strange)))
    if len(kinds) > 1:
        raise _mixed_kinds(name, present)
    kind = kinds.pop()
    if kind == "number":
        return _numbers([value.item() if isinstance(value, np.generic) else value for value in values])
    if kind in ("datetime", "duration", "time"):
        return _times(values, present, kind, name), None
    if kind in ("text", "bytes"):
        try:
            return pa.array(values, pa.large_string() if kind == "text" else pa.large_binary()), None
        except UnicodeEncodeError as error:
            raise ValueError(f"Column {name!r} holds invalid text ({error}). Clean it or pass bytes.") from None
    spell = _interval_text if kind == "interval" else _period_text if kind == "period" else str
    return pa.array([None if value is None else spell(value) for value in values]), ValueType(kind)


def _uuids(array: Array, classes: set[type]) -> pa.Array | None:
    """None unless the objects are all UUIDs or missing."""
    if len(classes) == 1:
        return spell_uuids(array)
    is_other = np.array([type(value) is not UUID for value in array])
    if not all(map(is_missing, array[is_other])):
        return None
    return spell_uuids(array[~is_other]).take(pa.array((~is_other).cumsum() - 1, mask=is_other))


def _unboxed(value: Any) -> Any:
    """The value of an enum's member, or of an array or tensor without dimensions."""
    if isinstance(value, Enum):
        return value.value
    if getattr(value, "ndim", None) != 0 or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray):
        return None if np.ma.is_masked(value) else value[()]
    return value.item() if hasattr(value, "item") else value


@cache
def _kind_of(cls: type) -> str:
    if cls.__name__ in ("Interval", "Period") and cls.__module__.startswith("pandas"):
        return cls.__name__.lower()
    return next((kind for classes, kind in _KINDS if issubclass(cls, classes)), cls.__name__)


def _mixed(name: Hashable, what: str) -> ColumnTypeError:
    return ColumnTypeError(f"Column {name!r} mixes {what} values. Convert it to one kind, for example to text.")


def _mixed_kinds(name: Hashable, values: list[Any]) -> ColumnTypeError:
    firsts = dict(zip(map(_kind_of, map(type, values[::-1])), values[::-1], strict=True))
    kinds = sorted(firsts)
    remedy = "Convert it to one kind, for example to text."
    if kinds == ["number", "text"]:
        remedy = (
            "A file that is read in chunks can give this. Read it again with dtype=str for this column: "
            "a cast to text afterwards cannot bring leading zeros back."
        )
    examples = " and ".join(quote(firsts[kind], 40) for kind in kinds)
    return ColumnTypeError(f"Column {name!r} mixes {' and '.join(kinds)} values, such as {examples}. {remedy}")


def _numbers(values: list[Any]) -> tuple[pa.Array, ValueType | None]:
    present = [value for value in values if value is not None]
    classes = set(map(type, present))
    if classes == {bool}:
        return pa.array(values), None
    if float in classes:
        with suppress(OverflowError):
            if all(float(value) == value for value in present):
                return pa.array([None if value is None else float(value) for value in values]), None
    elif Decimal not in classes:
        for integer in (pa.int64(), pa.uint64()):
            with suppress(OverflowError, pa.ArrowInvalid):
                return pa.array([None if value is None else int(value) for value in values], integer), None
    return pa.array([None if value is None else exact_text(value) for value in values]), DECIMAL


def _times(values: list[Any], present: list[Any], kind: str, name: Hashable) -> pa.Array:
    aware = {getattr(value, "tzinfo", None) is not None for value in present}
    if len(aware) > 1:
        raise _mixed(name, "zoned and naive time")
    if kind == "time":
        if aware == {True}:
            raise unsupported(name, "zoned time-of-day")
        return pa.array(values)
    scalar: Any = np.datetime64 if kind == "datetime" else np.timedelta64

    def exact(value: Any) -> Any:
        if hasattr(value, "to_numpy"):  # pandas keeps nanoseconds, in UTC.
            return value.to_numpy()
        if getattr(value, "tzinfo", None) is not None:
            value = value.astimezone(dt.UTC).replace(tzinfo=None)
        return scalar(value)

    # Gaps are masked, since NumPy 2.0 turns a NaT among durations of another unit into zero.
    scalars = [exact(present[0] if value is None else value) for value in values]
    array = np.array(scalars)
    if any(own != common.astype(own.dtype) for own, common in zip(scalars, array, strict=True)):
        raise _mixed(name, "nanosecond and far-off time")  # NumPy has wrapped the far ones around.
    unit = np.datetime_data(array.dtype)[0]
    if unit not in ("s", "ms", "us", "ns") and (kind, unit) != ("datetime", "D"):
        array = array.astype(f"{array.dtype.kind}8[s]")
    converted = pa.array(array, mask=np.array([value is None for value in values]))
    return converted.cast(pa.timestamp(converted.type.unit, "UTC")) if aware == {True} else converted


def _interval_text(interval: Any) -> str:
    left, right = (
        str(end + 0).removesuffix(".0") if isinstance(end, Real) else str(end)
        for end in (interval.left, interval.right)
    )
    return f"{'[' if interval.closed_left else '('}{left}, {right}{']' if interval.closed_right else ')'}"


def _period_text(period: Any) -> str:
    return f"{period} {period.freqstr}"


_BLOCK = 2**13
"""A block size that fits the CPU cache."""
_UUID_GROUPS = ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32))


def spell_uuids(uuids: Array) -> pa.Array:
    """`str` of each UUID."""
    text = np.full((len(uuids), 36), ord("-"), dtype=np.uint8)
    for rows in blocks(len(uuids), _BLOCK):
        digits = b"".join([uuid.int.to_bytes(16) for uuid in uuids[rows].tolist()]).hex().encode()
        by_row = np.frombuffer(digits, np.uint8).reshape(-1, 32)
        for n_dashes, (start, stop) in enumerate(_UUID_GROUPS):
            text[rows, start + n_dashes : stop + n_dashes] = by_row[:, start:stop]
    offsets = 36 * np.arange(len(uuids) + 1, dtype=np.int64)
    return pa.Array.from_buffers(pa.large_string(), len(uuids), [None, pa.py_buffer(offsets), pa.py_buffer(text)])
