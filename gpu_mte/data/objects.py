"""Python objects as an Arrow array, without the silent coercions of Arrow's and NumPy's own inference."""

import datetime as dt
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import cache
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend, arrow_strings
from gpu_mte.data.bulk_text import spell_uuids
from gpu_mte.data.column import DECIMAL, ValueType
from gpu_mte.errors import ColumnTypeError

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


def exact_text(number: Any) -> str:
    """One spelling per value, so that equal numbers of any type give equal text."""
    exact = Decimal(number.item() if isinstance(number, np.generic) else number)
    text = format(exact, "f") if exact else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def to_arrow(array: Array, name: Hashable, backend: Backend | None = None) -> tuple[pa.Array, ValueType | None]:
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
    examples = " and ".join(repr(firsts[kind]) for kind in kinds)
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

    scalars = [scalar("NaT", "D") if value is None else exact(value) for value in values]
    array = np.array(scalars)
    if any(own != common.astype(own.dtype) for own, common in zip(scalars, array, strict=True) if not np.isnat(own)):
        raise _mixed(name, "nanosecond and far-off time")  # NumPy has wrapped the far ones around.
    unit = np.datetime_data(array.dtype)[0]
    if unit not in ("s", "ms", "us", "ns") and (kind, unit) != ("datetime", "D"):
        array = array.astype(f"{array.dtype.kind}8[s]")
    converted = pa.array(array, from_pandas=True)
    return converted.cast(pa.timestamp(converted.type.unit, "UTC")) if aware == {True} else converted


def _interval_text(interval: Any) -> str:
    left, right = (
        str(end + 0).removesuffix(".0") if isinstance(end, Real) else str(end)
        for end in (interval.left, interval.right)
    )
    return f"{'[' if interval.closed_left else '('}{left}, {right}{']' if interval.closed_right else ')'}"


def _period_text(period: Any) -> str:
    return f"{period} {period.freqstr}"
