"""The one form that every input column is brought into, from an array, an Arrow array or Python objects."""

import datetime as dt
import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum
from itertools import compress
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, Values, namespace, take, to_host
from gpu_mte.backends import HOST, Backend
from gpu_mte.errors import ColumnTypeError, quote, show

NUMBERS = ("bool", "int64", "uint64", "float64", "decimal")
NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_KINDS: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "bytes": (bytes, bytearray),
    "duration": (dt.timedelta, np.timedelta64),  # Ahead of numbers: np.timedelta64 is an np.integer.
    "number": (int, float, Decimal, np.integer, np.float16, np.float32, np.bool_),
    "datetime": (dt.date, np.datetime64),
    "time": (dt.time,),
    "uuid": (UUID,),
}


@dataclass(frozen=True)
class ValueType:
    """What a column's stored values mean.

    | name | stored as |
    |---|---|
    | bool, int64, uint64, float64 | an array of that kind, of any width |
    | datetime, duration, time | int64 counts of `unit`; a date is a datetime in days |
    | text, bytes | strings |
    | decimal | strings in one canonical form; also holds numbers that fit no other type |
    | interval, period, uuid | strings |
    | empty | zeros: the column has no value at all |
    """

    name: str
    unit: str = ""
    zone: str = ""

    @property
    def kind(self) -> str:
        """Values of one kind can be compared with each other."""
        if self.name in NUMBERS:
            return "number"
        return "datetime with a time zone" if self.zone else self.name

    def __str__(self) -> str:
        return f"numbers ({self.name})" if self.name in NUMBERS else self.kind


EMPTY = ValueType("empty")
INTEGER = ValueType("int64")
FLOAT = ValueType("float64")
DECIMAL = ValueType("decimal")
TEXT = ValueType("text")


@dataclass(frozen=True)
class Column:
    """A missing row holds a copy of some real value, so that backends never see a gap."""

    name: Hashable
    type: ValueType
    values: Values
    missing: Array | None = None
    """A flag per row, or None if no row is missing."""
    indices: Array | None = None
    """For a categorical: row i is `values[indices[i]]`, and `values` may hold unused or repeated entries."""

    def __len__(self) -> int:
        return len(self.values if self.indices is None else self.indices)

    def decoded(self) -> "Column":
        """The same column with one value per row."""
        if self.indices is None:
            return self
        return replace(self, values=take(self.values, self.indices), indices=None)

    def take(self, rows: Array) -> "Column":
        """The column of these rows, left where it lives."""
        missing = None if self.missing is None else take(self.missing, rows)
        if self.indices is None:
            return replace(self, values=take(self.values, rows), missing=missing)
        return replace(self, indices=take(self.indices, rows), missing=missing)

    def to_list(self) -> list[Any]:
        """Python objects, with None for missing."""
        values = to_python(self.type, self.decoded().values)
        gaps = [False] * len(values) if self.missing is None else self.missing.tolist()
        return [None if is_gap else value for value, is_gap in zip(values, gaps, strict=True)]


def empty_column(name: Hashable, n_rows: int, xp: Any = np) -> Column:
    return Column(name, EMPTY, xp.zeros(n_rows, dtype="int8"), xp.ones(n_rows, dtype=bool) if n_rows else None)


def array_column(name: Hashable, type: ValueType, values: Array, missing: Array | None) -> Column:
    """A column from a NumPy or CuPy array whose `missing` rows hold anything."""
    xp = namespace(values)
    if not len(values):
        return empty_column(name, 0, xp)
    if missing is None or not missing.any():
        return Column(name, type, values)
    if missing.all():
        return empty_column(name, len(values), xp)
    return Column(name, type, xp.where(missing, values[missing.argmin()], values), missing)


def categorical_column(categories: Column, indices: Array, missing: Array) -> Column:
    """A column from its categories, and positions in them that are ignored where `missing`."""
    xp = namespace(indices)
    if categories.type == EMPTY:
        return empty_column(categories.name, len(indices), xp)
    if categories.missing is not None:
        missing = missing | xp.asarray(categories.missing)[xp.where(missing, 0, indices)]
    if indices.dtype == "uint64":
        indices = indices.astype("int64")
    rows = array_column(categories.name, INTEGER, indices, missing)
    if rows.type == EMPTY:
        return rows
    return Column(categories.name, categories.type, categories.decoded().values, rows.missing, rows.values)


def require_same_kind(name: Hashable, before: ValueType, now: ValueType) -> None:
    if before.kind != now.kind and EMPTY not in (before, now):
        raise ColumnTypeError(
            f"Column {name!r} held {before} before and holds {now} now, and these never match. "
            "Convert it so that both are of one kind."
        )


def to_arrow(type: ValueType, values: Values) -> pa.Array:
    """Stored values as the Arrow array that a user would expect."""
    values = to_host(values)
    if type == DECIMAL:
        return pa.array(to_numpy(type, values))
    if not isinstance(values, np.ndarray):
        return values
    if type.name == "time":
        return pa.array(values).cast(pa.time64("ns"))
    if type.zone:
        return pa.array(values).cast(pa.timestamp(type.unit, type.zone))
    values = to_numpy(type, values)
    return pa.array(values.astype("m8[s]") if values.dtype == "m8[D]" else values)


def to_numpy(type: ValueType, values: Values) -> Array:
    """Stored values as the NumPy array that a user would expect."""
    values = to_host(values)
    if type == DECIMAL:
        return np.array([Decimal(text) for text in values.to_pylist()], dtype=object)
    if not isinstance(values, np.ndarray):
        return values.to_numpy(zero_copy_only=False)
    if type.name == "time" or type.zone:
        return np.array(to_arrow(type, values).to_pylist(), dtype=object)
    if type.unit:
        return values.view(f"{'M' if type.name == 'datetime' else 'm'}8[{type.unit}]")
    return values.astype(object if type == EMPTY else type.name, copy=False)


def to_python(type: ValueType, values: Values) -> list[Any]:
    """Stored values as Python objects, for messages. A date is its midnight, and nanoseconds are pandas objects."""
    if type.unit == "ns":
        return list(to_arrow(type, values).to_pylist())
    array = to_numpy(type, values)
    return list((array.astype(f"{array.dtype.kind}8[us]") if array.dtype.kind in "Mm" else array).tolist())


def exact_text(number: Any) -> str:
    """One spelling per value, so that equal numbers of any type give equal text."""
    exact = Decimal(number.item() if isinstance(number, np.generic) else number)
    text = format(exact, "f") if exact else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def as_number(text: str | bytes) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def as_floats(column: Column, backend: Backend) -> Array:
    """One float64 per row, where the backend computes."""
    if column.type.kind != "number" and column.type != EMPTY:
        texts = to_host(column.values).unique().to_pylist() if column.type == TEXT else []
        such_as = next((f", such as {show(text)}" for text in texts if as_number(text) is None), "")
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


def read_array(array: Array, name: Hashable, missing: Array | None = None, backend: Backend = HOST) -> Column:
    """Read a 1-D NumPy or CuPy array, of which the rows flagged in `missing` are ignored."""
    kind = array.dtype.kind
    if kind in "OUST":
        array = array.astype(object, copy=False)
        return _read_objects(array if missing is None else np.where(missing, np.array(None), array), name, backend)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if kind in "biu":
        type = ValueType("bool") if kind == "b" else ValueType("uint64") if array.dtype == "uint64" else INTEGER
        return array_column(name, type, array, missing)
    if kind == "f" and array.dtype.itemsize <= 8:
        type, gaps = FLOAT, namespace(array).isnan(array)
    elif kind in "Mm":
        unit = np.datetime_data(array.dtype)[0]
        if unit in ("ps", "fs", "as") or (kind == "m" and unit in ("Y", "M")):
            raise _unsupported(name, array.dtype)
        type = ValueType("datetime" if kind == "M" else "duration", unit if unit in NANOSECONDS else "s")
        array, gaps = array.astype(f"{kind}8[{type.unit}]", copy=False).view(np.int64), np.isnat(array)
    elif kind == "c":
        raise ValueError(f"Complex data not supported in column {name!r}. Convert it to real numbers or text.")
    else:
        raise _unsupported(name, array.dtype)
    return array_column(name, type, array, gaps if missing is None else gaps | missing)


def read_arrow(array: Any, name: Hashable) -> Column:
    types, source = pa.types, array.type
    if array.null_count == len(array):
        return empty_column(name, len(array))
    if types.is_string(source) or types.is_string_view(source):
        array = array.cast(pa.large_string())
    elif types.is_binary(source) or types.is_binary_view(source) or types.is_fixed_size_binary(source):
        array = array.cast(pa.large_binary())
    if isinstance(array, pa.ChunkedArray):
        return read_arrow(_join_chunks(array), name)
    missing = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None

    if array.type in (pa.large_string(), pa.large_binary()):
        if missing is not None:
            array = array.fill_null(array[int(missing.argmin())])
        return Column(name, TEXT if array.type == pa.large_string() else ValueType("bytes"), array, missing)
    if types.is_dictionary(source):
        gaps = array.indices.is_null().to_numpy(zero_copy_only=False)
        return categorical_column(read_arrow(array.dictionary, name), array.indices.fill_null(0).to_numpy(), gaps)
    if types.is_run_end_encoded(source):
        return read_arrow(pc.run_end_decode(array), name)
    if types.is_decimal(source):
        encoded = array.cast(pa.large_string()).dictionary_encode()
        texts = pa.array(map(exact_text, encoded.dictionary.to_pylist()), pa.large_string())
        return replace(read_arrow(pa.DictionaryArray.from_arrays(encoded.indices, texts), name), type=DECIMAL).decoded()
    if isinstance(source, pa.BaseExtensionType):
        values = array.to_pandas() if source.extension_name.startswith("pandas.") else array.to_pylist()
        return _read_objects(np.fromiter(values, object, len(array)), name)
    if types.is_time(source):
        counts = array.cast(pa.time64("ns")).cast(pa.int64()).fill_null(0).to_numpy()
        return array_column(name, ValueType("time", "ns"), counts, missing)
    if types.is_nested(source) or types.is_interval(source):
        raise _unsupported(name, source)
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


def _read_objects(array: Array, name: Hashable, backend: Backend = HOST) -> Column:
    first = next((value for value in array if not is_missing(value)), None)
    if isinstance(first, str) and (text := backend.read_strings(array)) is not None:
        return read_arrow(text, name)
    classes = set(map(type, array))
    if classes in ({int}, {float}, {bool}):
        with suppress(OverflowError):
            return read_array(array.astype(type(array[0])), name)
    if classes == {UUID}:
        return _read_uuids(array.tolist(), name)
    values = list(map(_unboxed, array))
    missing = np.fromiter(map(is_missing, values), bool, len(values))
    if missing.all():
        return empty_column(name, len(values))
    present = _read_present(list(compress(values, ~missing)), name)
    return categorical_column(present, (~missing).cumsum() - 1, missing).decoded()


def is_missing(value: Any) -> bool:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    if isinstance(value, Decimal):
        return value.is_nan()
    return isinstance(value, float | np.floating | np.datetime64 | np.timedelta64) and bool(value != value)


def _unboxed(value: Any) -> Any:
    """The value of an enum's member, or of an array or tensor without dimensions."""
    if isinstance(value, Enum):
        return value.value
    if getattr(value, "ndim", None) != 0 or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray):
        return None if np.ma.is_masked(value) else value[()]
    return value.item() if hasattr(value, "item") else value


def _read_present(values: list[Any], name: Hashable) -> Column:
    """Objects of which none is missing."""
    examples = {_kind_of(cls, name): value for cls, value in {type(value): value for value in values[::-1]}.items()}
    kind, *others = kinds = sorted(examples)
    if others:
        remedy = "Convert it to one kind, for example to text."
        if kinds == ["number", "text"]:
            remedy = "Read the file again with dtype=str for this column: a later cast cannot bring leading zeros back."
        such_as = " and ".join(quote(examples[kind], 40) for kind in kinds)
        raise ColumnTypeError(f"Column {name!r} mixes {' and '.join(kinds)} values, such as {such_as}. {remedy}")
    if kind == "number":
        return _read_numbers([value.item() if isinstance(value, np.generic) else value for value in values], name)
    if kind in ("datetime", "duration", "time"):
        return _read_times(values, kind, name)
    if kind == "uuid":
        return _read_uuids(values, name)
    if kind in ("interval", "period"):
        values = [_interval_text(value) if kind == "interval" else f"{value} {value.freqstr}" for value in values]
    try:
        return Column(name, ValueType(kind), pa.array(values, "large_binary" if kind == "bytes" else "large_string"))
    except UnicodeEncodeError as error:
        raise ValueError(f"Column {name!r} holds invalid text ({error}). Clean it or pass bytes.") from None


def _kind_of(cls: type, name: Hashable) -> str:
    if cls.__name__ in ("Interval", "Period") and cls.__module__.startswith("pandas"):
        return cls.__name__.lower()
    for kind, classes in _KINDS.items():
        if issubclass(cls, classes):
            return kind
    raise _unsupported(name, cls.__name__)


def _read_numbers(values: list[Any], name: Hashable) -> Column:
    """In the first type that holds them all exactly."""
    classes = set(map(type, values))
    integers = [] if Decimal in classes else ["int64", "uint64"]
    for dtype in ["bool"] if classes == {bool} else ["float64"] if float in classes else integers:
        with suppress(OverflowError):
            if (array := np.array(values, dtype)).tolist() == values:
                return read_array(array, name)
    return Column(name, DECIMAL, pa.array(map(exact_text, values), pa.large_string()))


def _read_times(values: list[Any], kind: str, name: Hashable) -> Column:
    is_zoned, *other = {getattr(value, "tzinfo", None) is not None for value in values}
    if other:
        raise ColumnTypeError(f"Column {name!r} mixes zoned and naive times. Give all a zone, or none.")
    if kind == "time":
        if is_zoned:
            raise _unsupported(name, "zoned time-of-day")
        return read_arrow(pa.array(values), name)
    scalar: Any = np.datetime64 if kind == "datetime" else np.timedelta64

    def exact(value: Any) -> Any:
        if hasattr(value, "to_numpy"):  # pandas keeps nanoseconds, in UTC.
            return value.to_numpy()
        return scalar(value.astimezone(dt.UTC).replace(tzinfo=None) if is_zoned else value)

    array = np.array(scalars := list(map(exact, values)))
    if any(own != common.astype(own.dtype) for own, common in zip(scalars, array, strict=True)):  # NumPy wraps around.
        raise ColumnTypeError(f"Column {name!r} mixes nanoseconds and far-off times. Round them to microseconds.")
    column = read_array(array, name)
    return replace(column, type=replace(column.type, zone="UTC")) if is_zoned else column


def _read_uuids(uuids: list[UUID], name: Hashable) -> Column:
    """`str` of each, in bulk."""
    digits = np.frombuffer(b"".join([uuid.int.to_bytes(16) for uuid in uuids]).hex().encode(), np.uint8)
    text = np.insert(digits.reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)
    buffers = [None, pa.py_buffer(36 * np.arange(len(uuids) + 1, dtype="int64")), pa.py_buffer(text.ravel())]
    return Column(name, ValueType("uuid"), pa.Array.from_buffers(pa.large_string(), len(uuids), buffers))


def _interval_text(interval: Any) -> str:
    ends = interval.left, interval.right
    left, right = (str(end + 0).removesuffix(".0") if isinstance(end, Real) else str(end) for end in ends)
    return f"{'[' if interval.closed_left else '('}{left}, {right}{']' if interval.closed_right else ')'}"


def _unsupported(name: Hashable, what: object) -> ColumnTypeError:
    return ColumnTypeError(
        f"Column {name!r} holds {what} values, which cannot be used: each argument must be a string, "
        "a number, a boolean, bytes, a date or a time. Convert or drop the column."
    )
