"""What differs between the engines: their limits, and how each brings a column into the form of our tables.

Most of that is templates of SQL, in which `x` is a column of the user's table, of whatever type they gave it.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeAlias

import pyarrow as pa
import sqlglot
from sqlglot import exp

from gpu_mte.data.column import ValueType

Sql: TypeAlias = Any
"""A sqlglot expression."""

ZONED = ValueType("datetime", "s", "UTC").kind

_parse = cache(sqlglot.parse_one)


class Dialect(ABC):
    name: ClassVar[str]
    """As `to_sql` and sqlglot call it."""
    title: ClassVar[str]
    max_columns = math.inf
    max_name_bytes: int | None = None
    ignores_case = has_decimals = has_nanoseconds = has_zones = has_nul_in_text = True
    repeats_expressions = True
    """Whether a step's expression is worked out again wherever a later step uses it."""
    zone_prefix = ""
    blob, real = "BLOB", "DOUBLE PRECISION"

    stop: ClassVar[str]
    """A number that, when a row needs it, stops the query with the text `message`."""
    other_kinds: ClassVar[dict[str, str]]
    """For each `ValueType.kind` that the engine has: whether its driver would give `x` as other values."""
    typed_stops: ClassVar[dict[str, str]] = {}
    """`stop` as a value of such a kind, where the engine will not take a number for one."""
    is_missing = "x IS NULL"
    is_rounded = "x <> d"
    """Whether `x` is an integer that its double, `d`, does not hold."""
    is_finer = "FALSE"
    """Whether the datetime `x` has a part of a microsecond."""
    as_text = "x"
    """As the driver gives it. It compares byte for byte, whatever the column's collation."""
    composed = "x"
    """With its accents composed (NFC), if the engine can do that."""
    as_integer = as_decimal = as_boolean = "x"
    """NULL where that would round it, since a plain `=` could compare ids as floats. A decimal has a `{type}`."""
    as_double = "CAST(x AS DOUBLE)"
    as_float32 = "CAST(x AS REAL)"
    date_parts: ClassVar[dict[str, str]] = {
        **{part: f"EXTRACT({part} FROM x)" for part in ("hour", "day", "week", "month", "year")},
        "weekday": "EXTRACT(ISODOW FROM x) - 1",
        "date": "CAST(x AS DATE) - CAST('1970-01-01' AS DATE)",
    }

    def __call__(self, template: str, **operands: Any) -> Sql:
        """The template, with each operand in place of the column of its name. Operands never pass through a parser."""

        def fill(node: Sql) -> Sql:
            if not isinstance(node, exp.Column) or node.name not in operands:
                return node
            operand = self.literal(operands[node.name]).copy()
            is_exposed = isinstance(node.parent, exp.Binary | exp.Unary | exp.AtTimeZone)
            return exp.Paren(this=operand) if is_exposed and isinstance(operand, exp.Binary | exp.Neg) else operand

        return _parse(template, dialect=self.name).transform(fill)

    def literal(self, value: Any) -> Sql:
        """NaN is NULL, with a type, or PostgreSQL would take a choice between two of them for text."""
        if isinstance(value, float):
            return exp.cast(exp.Null(), "double") if math.isnan(value) else self.double(float(value))
        return exp.convert(value)

    def double(self, value: float) -> Sql:
        """Through text, since a bare 0.1 would be a decimal."""
        return self("CAST(digits AS DOUBLE PRECISION)", digits=repr(value))

    def join(self, table: Sql, matches: Mapping[str, Sql], time: Sql | None) -> Sql:
        """With a time, a subquery finds the last `since` by one search of the table's index."""
        if time is not None:
            earlier = exp.and_(*self._equal("s", matches), self("s.since <= t", t=time))
            last = exp.select("MAX(s.since)").from_(exp.table_(table.name, alias="s")).where(earlier)
            matches = {**matches, "since": last.subquery()}
        return exp.Join(this=table, side="LEFT", on=exp.and_(*self._equal(table.alias, matches)))

    @abstractmethod
    def ticks(self, kind: str, unit: str) -> str:
        """A template for a datetime, time or duration as a count of "us" or "ns"."""

    @abstractmethod
    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        """Create one of our tables. Its name and those of its columns are ours, and need no quotes."""

    def column_type(self, type: pa.DataType) -> str:
        if pa.types.is_decimal(type):
            return f"DECIMAL({type.precision}, {type.scale})"
        return {pa.int64(): "BIGINT", pa.float64(): self.real, pa.large_string(): "TEXT"}.get(type, self.blob)

    def _equal(self, alias: str, matches: Mapping[str, Sql]) -> list[Sql]:
        return [self("a = b", a=exp.column(name, alias), b=value) for name, value in matches.items()]

    def _create(self, connection: Any, name: str, table: pa.Table) -> None:
        columns = ", ".join(f"{field.name} {self.column_type(field.type)}" for field in table.schema)
        connection.execute(f"CREATE TABLE {name} ({columns})")


def _rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(max_chunksize=2**16):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


_INTEGERS = [sign + name for sign in ("", "U") for name in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")]
_DUCKDB_TYPES = {
    "text": ["VARCHAR", "UUID", "ENUM", "JSON"],
    "bytes": ["BLOB"],
    "number": ["BOOLEAN", *_INTEGERS, "FLOAT", "DOUBLE", "DECIMAL"],
    "datetime": ["DATE", "TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"],
    ZONED: ["TIMESTAMP WITH TIME ZONE"],
    "time": ["TIME"],
    "duration": ["INTERVAL"],
}


class DuckDB(Dialect):
    name, title = "duckdb", "DuckDB"
    repeats_expressions = False

    stop = "ERROR(message)"
    other_kinds: ClassVar[dict[str, str]] = {
        kind: f"SPLIT_PART(TYPEOF(x), '(', 1) NOT IN ({', '.join(map(repr, types))})"
        for kind, types in _DUCKDB_TYPES.items()
    }
    is_missing = "x IS NULL OR (TYPEOF(x) IN ('DOUBLE', 'FLOAT') AND ISNAN(TRY_CAST(x AS DOUBLE)))"
    is_rounded = "ABS(d) > 1e15 AND TRY_CAST(d AS HUGEINT) <> TRY_CAST(x AS HUGEINT)"
    is_finer = "CASE WHEN TYPEOF(x) = 'TIMESTAMP_NS' THEN EPOCH_NS(x) % 1000 <> 0 ELSE FALSE END"
    as_text = 'CAST(x AS TEXT) COLLATE "binary"'
    composed = "NFC_NORMALIZE(x)"
    as_decimal = "CASE WHEN TRY_CAST(x AS {type}) = x THEN TRY_CAST(x AS {type}) END"
    as_integer = as_boolean = as_decimal.format(type="BIGINT")

    def join(self, table: Sql, matches: Mapping[str, Sql], time: Sql | None) -> Sql:
        if time is None:
            return super().join(table, matches, time)
        on = exp.and_(*self._equal(table.alias, matches), self(f"t >= {table.alias}.since", t=time))
        return exp.Join(this=table, side="LEFT", method="ASOF", on=on)

    def ticks(self, kind: str, unit: str) -> str:
        return f"EPOCH_{unit}(x)"

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        connection.from_arrow(table).create(name)


_POSTGRES_TYPES = {
    "bytes": ["bytea"],
    "number": ["bool", "int2", "int4", "int8", "oid", "float4", "float8", "numeric"],
    "datetime": ["date", "timestamp"],
    ZONED: ["timestamptz"],
    "time": ["time"],
    "duration": ["interval"],
    "parsed": ["json", "jsonb", "timetz", "inet", "cidr"],
}
"""Drivers give any other type as text, such as an enum or one from an extension."""


def _is_of(*types: str) -> str:
    """The COALESCE turns a domain into its base type."""
    return f"PG_TYPEOF(COALESCE(x, NULL)) IN ({', '.join(f'CAST({name!r} AS REGTYPE)' for name in types)})"


class Postgres(Dialect):
    """From version 14 on, whose EXTRACT is exact."""

    name, title = "postgres", "PostgreSQL"
    max_columns, max_name_bytes = 1664, 63
    ignores_case = has_nanoseconds = has_nul_in_text = False
    zone_prefix = ":"  # Without it, a zone such as CET is taken for the abbreviation, which has no summer time.
    blob = "BYTEA"

    stop = "CAST(message AS BIGINT)"  # A query cannot raise, but a failed cast quotes its text.
    other_kinds: ClassVar[dict[str, str]] = {
        "text": _is_of(*(name for types in _POSTGRES_TYPES.values() for name in types)),
        **{kind: f"NOT {_is_of(*types)}" for kind, types in _POSTGRES_TYPES.items()},
    }
    typed_stops: ClassVar[dict[str, str]] = {"text": "CAST(stop AS TEXT)", "bytes": "CAST(CAST(stop AS TEXT) AS BYTEA)"}
    is_missing = f"x IS NULL OR ({_is_of('float4', 'float8', 'numeric')} AND CAST(x AS TEXT) = 'NaN')"
    is_rounded = f"""CASE WHEN NOT {_is_of("int8")} THEN FALSE
        WHEN ABS(d) < {2**63} THEN CAST(d AS BIGINT) <> x ELSE TRUE END"""
    # A cast would strip the spaces that pad a char(n).
    as_text = """CASE WHEN x IS NOT NULL THEN FORMAT('%s', x) COLLATE "default" END"""
    composed = "NORMALIZE(x)"
    # A NaN is larger than any number. The inner CASE keeps the cast from being tried first.
    as_integer = f"""CASE WHEN x >= -{2**63} AND x < {2**63}
        THEN CASE WHEN CAST(x AS BIGINT) = x THEN CAST(x AS BIGINT) END END"""
    as_decimal = "CAST(x + 0 AS NUMERIC)"
    as_boolean = "CASE WHEN CAST(x AS TEXT) IN ('true', '1') THEN 1 WHEN CAST(x AS TEXT) IN ('false', '0') THEN 0 END"
    # Only through text can one expression take booleans and every type of number.
    as_double = f"""CASE WHEN {_is_of("bool")} THEN CAST(CAST(x AS TEXT) = 'true' AS INT)
        WHEN was_float32 AND {_is_of("float4")} THEN CAST(CAST(x AS TEXT) AS REAL)
        ELSE CAST(CAST(x AS TEXT) AS FLOAT8) END"""
    as_float32 = "CAST(CASE WHEN ABS(x) < 1e-45 THEN 0 ELSE x END AS REAL)"  # It will not round to 0.

    def ticks(self, kind: str, unit: str) -> str:
        # An interval's year has 365.25 days here, and 365 once psycopg has read it.
        seconds = "EXTRACT(EPOCH FROM x)" + " - 21600 * EXTRACT(YEAR FROM x)" * (kind == "duration")
        return f"CAST(({seconds}) * {10**6 if unit == 'us' else 10**9} AS BIGINT)"

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        self._create(connection, name, table)
        with connection.cursor() as cursor, cursor.copy(f"COPY {name} FROM STDIN") as copy:
            for row in _rows_of(table):
                copy.write_row(row)
        # A B-tree refuses long text, and has at most 32 columns.
        is_text = table[index[0]].type in (pa.large_string(), pa.large_binary())
        connection.execute(f"CREATE INDEX ON {name} {'USING hash' * is_text} ({', '.join(index[:32])})")
        connection.execute(f"ANALYZE {name}")


# Without its fraction, which SQLite would round to milliseconds and so perhaps to the next second.
SQLITE_SECONDS = "UNIXEPOCH(SUBSTR(x, 1, 19) || LTRIM(SUBSTR(x, 20), '.0123456789'))"
_NANOSECONDS = "CASE WHEN SUBSTR(x, 20, 1) = '.' THEN CAST(ROUND(SUBSTR(x, 20) * 1e9) AS INTEGER) ELSE 0 END"
_IS_NO_TIME = f"TYPEOF(x) <> 'text' OR {SQLITE_SECONDS} IS NULL"
_HAS_ZONE = "SUBSTR(x, 11) GLOB '*[-+Zz]*'"


def _for_times_of_day(template: str) -> str:
    return re.sub(r"\bx\b", "('1970-01-01 ' || x)", template)


class SQLite(Dialect):
    """From version 3.38 on. It has no types for times, which are taken to be ISO 8601 text, and no time zones."""

    name, title = "sqlite", "SQLite"
    max_columns = 2000
    has_decimals = has_zones = False
    real = "REAL"

    stop = "JSON_ARRAY_LENGTH('{}', message)"  # A query cannot raise, but a bad JSON path is quoted.
    other_kinds: ClassVar[dict[str, str]] = {
        "text": "TYPEOF(x) <> 'text'",
        "bytes": "TYPEOF(x) <> 'blob'",
        "number": "TYPEOF(x) NOT IN ('integer', 'real')",
        "datetime": f"{_IS_NO_TIME} OR {_HAS_ZONE}",
        ZONED: f"{_IS_NO_TIME} OR NOT {_HAS_ZONE}",
        "time": _for_times_of_day(f"{_IS_NO_TIME} OR {_HAS_ZONE}"),
    }
    is_finer = f"{_NANOSECONDS} % 1000 <> 0"
    # These take the clock's seconds since 1970.
    date_parts: ClassVar[dict[str, str]] = {
        "hour": "STRFTIME('%H', x, 'unixepoch')",
        "weekday": "(STRFTIME('%w', x, 'unixepoch') + 6) % 7",
        "day": "STRFTIME('%d', x, 'unixepoch')",
        "week": "(STRFTIME('%j', x, 'unixepoch', '-3 days', 'weekday 4') + 6) / 7",  # That of the week's Thursday.
        "month": "STRFTIME('%m', x, 'unixepoch')",
        "year": "STRFTIME('%Y', x, 'unixepoch')",
        "date": "UNIXEPOCH(x, 'unixepoch', 'start of day') / 86400",
    }

    def double(self, value: float) -> Sql:
        """SQLite may read a decimal fraction to the neighbouring float."""
        if math.isinf(value) or (value.is_integer() and abs(value) < 1e15):
            return self(repr(value).replace("inf", "9e999"))
        exponent = max(math.frexp(value)[1] - 53, -1074)
        return self("whole * POWER(2, exponent)", whole=int(math.ldexp(value, -exponent)), exponent=exponent)

    def ticks(self, kind: str, unit: str) -> str:
        scale = 1000 if unit == "us" else 1
        template = f"{SQLITE_SECONDS} * {10**9 // scale} + {_NANOSECONDS} / {scale}"
        return _for_times_of_day(template) if kind == "time" else template

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        self._create(connection, name, table)
        connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * table.num_columns)})", _rows_of(table))
        connection.execute(f"CREATE INDEX {name}_index ON {name} ({', '.join(index)})")


DIALECTS = {dialect.name: dialect for dialect in (DuckDB(), SQLite(), Postgres())}
