"""What differs between the engines: their limits, and how each brings a column into the form of our tables.

A method's `x` is a column of the user's table, of whatever type they gave it. `fail` stops the query.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import pyarrow as pa
import sqlglot
from sqlglot import exp

from gpu_mte.arrays import Array
from gpu_mte.data.column import ValueType

Sql: TypeAlias = Any
"""A sqlglot expression."""

ZONED = ValueType("datetime", "s", "UTC").kind

OPERATIONS = {
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "negative": "-a",
    "exp2": "POWER(2, CASE WHEN a < -200 THEN -200 ELSE a END)",
    "log": "LN(a)",
    "sqrt": "SQRT(a)",
    # GREATEST and LEAST would skip a NULL, which stands for NaN.
    "maximum": "CASE WHEN a < b THEN b ELSE a END",
    "minimum": "CASE WHEN a > b THEN b ELSE a END",
    "greater": "a > b",
    "greater_equal": "a >= b",
    "less": "a < b",
    "equal": "a = b",
    "isnan": "a IS NULL",
    "bitwise_and": "a AND b",
    "bitwise_or": "a OR b",
    "where": "CASE WHEN a THEN b ELSE c END",
}


class Dialect(ABC):
    name: ClassVar[str]
    """As `to_sql` and sqlglot call it."""
    title: ClassVar[str]
    max_columns: ClassVar[float] = math.inf
    max_name_bytes: ClassVar[int | None] = None
    ignores_case: ClassVar[bool] = True
    has_decimals: ClassVar[bool] = True
    time_types: ClassVar[tuple[str, ...]] = ("datetime", "time", "duration")
    has_nanoseconds: ClassVar[bool] = True
    has_nul: ClassVar[bool] = True
    """Whether text can hold a zero byte."""
    is_finer: ClassVar[str] = "FALSE"
    """A template that tests whether the datetime `x` has a part of a microsecond."""
    composed: ClassVar[str] = "x"
    """A template for the text `x` with its accents composed (NFC), if the engine can do that."""
    has_zones: ClassVar[bool] = True
    zone_prefix: ClassVar[str] = ""
    repeats_expressions: ClassVar[bool] = True
    """Whether a step's expression is worked out again wherever a later step uses it."""

    def __call__(self, template: str, **operands: Any) -> Sql:
        """The template, with each operand in place of the column of its name. Operands never pass through a parser."""

        def fill(node: Sql) -> Sql:
            if not isinstance(node, exp.Column) or node.name not in operands:
                return node
            operand = self.literal(operands[node.name]).copy()
            is_exposed = isinstance(node.parent, exp.Binary | exp.Unary | exp.AtTimeZone)
            return exp.Paren(this=operand) if is_exposed and isinstance(operand, exp.Binary | exp.Neg) else operand

        return _parse(template, self.name).transform(fill)

    def literal(self, value: Any) -> Sql:
        """NaN is NULL, with a type, or PostgreSQL would take a choice between two of them for text."""
        if isinstance(value, float):
            return exp.cast(exp.Null(), "double") if math.isnan(value) else self.double(float(value))
        return exp.convert(value)

    def double(self, value: float) -> Sql:
        """Through text, since a bare 0.1 would be a decimal."""
        return exp.Cast(this=exp.Literal.string(repr(value)), to=exp.DataType.build("double"))

    def apply(self, template: str, *operands: Any) -> Sql:
        """For one of `OPERATIONS`."""
        return self(template, **dict(zip("abc", operands, strict=False)))

    def count_at_or_below(self, x: Sql, steps: Sequence[float]) -> Sql:
        """How many of the sorted `steps` are at or below `x`, by halving."""

        def choose(low: int, high: int) -> Sql:
            if low == high:
                return self.literal(low)
            middle = (low + high) // 2
            is_below = exp.If(this=self("x < step", x=x, step=steps[middle]), true=choose(low, middle))
            return exp.Case(ifs=[is_below], default=choose(middle + 1, high))

        return choose(0, len(steps))

    def join(self, table: Sql, wanted: Mapping[str, Sql], time: Sql | None = None) -> Sql:
        """With a time, a subquery finds the last `since` by one search of the table's index."""
        if time is not None:
            earlier = exp.and_(*self._equal("s", wanted), self("s.since <= t", t=time))
            last = exp.select("MAX(s.since)").from_(exp.table_(table.name, alias="s")).where(earlier)
            wanted = {**wanted, "since": last.subquery()}
        return exp.Join(this=table, side="LEFT", on=exp.and_(*self._equal(table.alias, wanted)))

    def as_float32(self, double: Sql) -> Sql:
        return self("CAST(d AS REAL)", d=double)

    @abstractmethod
    def stop(self, message: Sql) -> Sql:
        """A number that, when a row needs it, stops the query with this text."""

    def fail(self, message: str, x: Sql) -> Sql:
        """`stop`, quoting the start of the row's `x`."""
        template = "message || COALESCE(SUBSTR(CAST(x AS TEXT), 1, 80), 'NULL')"
        return self.stop(self(template, message=message, x=x))

    @abstractmethod
    def is_other_kind(self, kind: str) -> str:
        """A template that tests whether the driver would give `x` as other values than those of a `ValueType.kind`."""

    @abstractmethod
    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql: ...

    @abstractmethod
    def text(self, x: Sql, fail: Sql) -> Sql:
        """As the driver gives it. It compares byte for byte, whatever the column's collation."""

    def binary(self, x: Sql, fail: Sql) -> Sql:
        return self._if_of_kind("bytes", "x", x, fail)

    @abstractmethod
    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        """As an integer or decimal type, or NULL if that would round it. A plain `=` could compare ids as floats."""

    def as_double(self, x: Sql, fail: Sql, fitted: Array = ()) -> Sql:
        """`fitted` has the values that it will be compared with."""
        return self._if_of_kind("number", "CAST(x AS DOUBLE)", x, fail)

    def boolean(self, x: Sql, fail: Sql) -> Sql:
        """0 or 1."""
        return self.exact_number(x, pa.int64(), fail)

    @abstractmethod
    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        """Whether `x` is an integer that a float cannot hold."""

    @abstractmethod
    def ticks(self, x: Sql, kind: str, unit: str, fail: Sql) -> Sql:
        """A datetime, time or duration as a count of "us" or "ns"."""

    def wall_clock(self, x: Sql, zone: str | int | None, fail: Sql) -> Sql:
        """What `date_part` takes, for a zone's name, a fixed offset in seconds, or no zone."""
        if isinstance(zone, int):
            x_there = self("(x AT TIME ZONE 'UTC') + seconds * INTERVAL '1 second'", x=x, seconds=zone)
        else:
            x_there = self("x AT TIME ZONE place", x=x, place=self.zone_prefix + zone) if zone else x
        ticks = self.ticks(x, "datetime" if zone is None else ZONED, "us", fail)
        return self("CASE WHEN ticks IS NOT NULL THEN CAST(there AS TIMESTAMP) END", ticks=ticks, there=x_there)

    def date_part(self, clock: Sql, part: str) -> Sql:
        """A "date" is in days since 1970."""
        special = {"weekday": "EXTRACT(ISODOW FROM x) - 1", "date": "CAST(x AS DATE) - CAST('1970-01-01' AS DATE)"}
        return self(f"CAST({special.get(part, f'EXTRACT({part} FROM x)')} AS BIGINT)", x=clock)

    def column_type(self, type: pa.DataType) -> str:
        if pa.types.is_decimal(type):
            return f"DECIMAL({type.precision}, {type.scale})"
        return {pa.int64(): "BIGINT", pa.float64(): "DOUBLE PRECISION", pa.large_string(): "TEXT"}.get(type, "BLOB")

    @abstractmethod
    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        """Create or replace one of our tables. Its name and those of its columns are ours, and need no quotes."""

    def _equal(self, alias: str, wanted: Mapping[str, Sql]) -> list[Sql]:
        return [self("a = b", a=exp.column(name, alias), b=value) for name, value in wanted.items()]

    def _create(self, connection: Any, name: str, table: pa.Table) -> None:
        columns = ", ".join(f"{field.name} {self.column_type(field.type)}" for field in table.schema)
        connection.execute(f"DROP TABLE IF EXISTS {name}")
        connection.execute(f"CREATE TABLE {name} ({columns})")

    def _if_of_kind(self, kind: str, value: str, x: Sql, fail: Sql) -> Sql:
        """An engine would convert a column of another kind, and so lose zeros or zones. `transform` refuses it."""
        template = f"CASE WHEN x IS NOT NULL AND ({self.is_other_kind(kind)}) THEN fail ELSE {value} END"
        return self(template, x=x, fail=fail)


def rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(max_chunksize=2**16):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


@cache
def _parse(template: str, dialect: str) -> Sql:
    return sqlglot.parse_one(template, dialect=dialect)
