"""The one form that every input column is brought into."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values, namespace, take, to_host
from gpu_mte.backends import Backend
from gpu_mte.errors import ColumnTypeError, show

NUMBERS = ("bool", "int64", "uint64", "float64", "decimal")
NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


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
