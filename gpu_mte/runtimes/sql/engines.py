"""DuckDB, PostgreSQL 14 and later (whose EXTRACT is exact), and SQLite 3.38 and later."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from gpu_mte.arrays import Array
from gpu_mte.runtimes.sql.dialect import ZONED, Dialect, Sql, rows_of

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


class DuckDB(Dialect):
    name, title = "duckdb", "DuckDB"
    repeats_expressions = False
    composed = "NFC_NORMALIZE(x)"
    is_finer = "CASE WHEN TYPEOF(x) = 'TIMESTAMP_NS' THEN EPOCH_NS(x) % 1000 <> 0 ELSE FALSE END"

    def join(self, table: Sql, wanted: Mapping[str, Sql], time: Sql | None = None) -> Sql:
        if time is None:
            return super().join(table, wanted)
        on = exp.and_(*self._equal(table.alias, wanted), self(f"t >= {table.alias}.since", t=time))
        return exp.Join(this=table, side="LEFT", method="ASOF", on=on)

    def stop(self, message: Sql) -> Sql:
        return self("ERROR(message)", message=message)

    def is_other_kind(self, kind: str) -> str:
        return f"SPLIT_PART(TYPEOF(x), '(', 1) NOT IN ({', '.join(map(repr, _DUCKDB_TYPES[kind]))})"

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        nan = " OR (TYPEOF(x) IN ('DOUBLE', 'FLOAT') AND ISNAN(TRY_CAST(x AS DOUBLE)))"
        return self("x IS NULL" + nan * may_be_nan, x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        return self('text COLLATE "binary"', text=self._if_of_kind("text", "CAST(x AS TEXT)", x, fail))

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        cast = f"TRY_CAST(x AS {self.column_type(type)})"
        return self._if_of_kind("number", f"CASE WHEN {cast} = x THEN {cast} END", x, fail)

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        return self("ABS(d) > 1e15 AND TRY_CAST(d AS HUGEINT) <> TRY_CAST(x AS HUGEINT)", x=x, d=double)

    def ticks(self, x: Sql, kind: str, unit: str, fail: Sql) -> Sql:
        return self._if_of_kind(kind, f"EPOCH_{unit}(x)", x, fail)

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        connection.execute(f"DROP TABLE IF EXISTS {name}")
        connection.from_arrow(table).create(name)


class Postgres(Dialect):
    name, title = "postgres", "PostgreSQL"
    max_columns = 1664
    max_name_bytes = 63
    ignores_case = False
    has_nanoseconds = False
    has_nul = False
    composed = "NORMALIZE(x)"
    zone_prefix = ":"  # Without it, a zone such as CET is taken for the abbreviation, which has no summer time.

    def as_float32(self, double: Sql) -> Sql:
        return self("CAST(CASE WHEN ABS(d) < 1e-45 THEN 0 ELSE d END AS REAL)", d=double)  # It will not round to 0.

    def stop(self, message: Sql) -> Sql:
        return self("CAST(message AS BIGINT)", message=message)  # A query cannot raise, but a failed cast quotes text.

    def is_other_kind(self, kind: str) -> str:
        if kind == "text":
            return _is_of(*(name for names in _POSTGRES_TYPES.values() for name in names))
        return f"NOT {_is_of(*_POSTGRES_TYPES[kind])}"

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        nan = f" OR ({_is_of('float4', 'float8', 'numeric')} AND CAST(x AS TEXT) = 'NaN')"
        return self("x IS NULL" + nan * may_be_nan, x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        # A cast would strip the spaces that pad a char(n).
        value = "CASE WHEN x IS NOT NULL THEN FORMAT('%s', x) END"
        text = self._if_of_kind("text", value, x, self("CAST(fail AS TEXT)", fail=fail))
        return self('text COLLATE "default"', text=text)

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        if pa.types.is_decimal(type):
            return self("CAST(x + 0 AS NUMERIC)", x=x)
        # A NaN is larger than any number. The inner CASE keeps the cast from being tried first.
        exact = "CASE WHEN CAST(x AS BIGINT) = x THEN CAST(x AS BIGINT) END"
        return self(f"CASE WHEN x >= -9223372036854775808 AND x < 9223372036854775808 THEN {exact} END", x=x)

    def binary(self, x: Sql, fail: Sql) -> Sql:
        return super().binary(x, self("CAST(CAST(fail AS TEXT) AS BYTEA)", fail=fail))

    def as_double(self, x: Sql, fail: Sql, fitted: Array = ()) -> Sql:
        """psycopg gives the `real` 0.1 as 0.1, and Arrow as 0.10000000149. The fitted values show which it was."""
        with np.errstate(over="ignore"):
            singles = np.array(fitted, "float32")[np.array(fitted, "float32") == np.array(fitted, "float64")]
        was_float32 = any(float(str(single)) != float(single) for single in singles[:: 1 + len(singles) // 1000])
        # Only through text can one expression take booleans and every type of number.
        cases = f"WHEN {_is_of('bool')} THEN CAST(CAST(x AS TEXT) = 'true' AS INT) "
        cases += f"WHEN {_is_of('float4')} THEN CAST(CAST(x AS TEXT) AS REAL) " * was_float32
        return self._if_of_kind("number", f"CASE {cases} ELSE CAST(CAST(x AS TEXT) AS FLOAT8) END", x, fail)

    def boolean(self, x: Sql, fail: Sql) -> Sql:
        ones = "CASE WHEN CAST(x AS TEXT) IN ('true', '1') THEN 1 WHEN CAST(x AS TEXT) IN ('false', '0') THEN 0 END"
        return self._if_of_kind("number", ones, x, fail)

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        is_changed = "CASE WHEN ABS(d) < 9223372036854775808 THEN CAST(d AS BIGINT) <> x ELSE TRUE END"
        return self(f"CASE WHEN {_is_of('int8')} THEN {is_changed} ELSE FALSE END", x=x, d=double)

    def ticks(self, x: Sql, kind: str, unit: str, fail: Sql) -> Sql:
        # An interval's year has 365.25 days here, and 365 once psycopg has read it.
        seconds = "EXTRACT(EPOCH FROM x)" + " - 21600 * EXTRACT(YEAR FROM x)" * (kind == "duration")
        return self._if_of_kind(kind, f"CAST(({seconds}) * {10**6 if unit == 'us' else 10**9} AS BIGINT)", x, fail)

    def column_type(self, type: pa.DataType) -> str:
        return "BYTEA" if type == pa.large_binary() else super().column_type(type)

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        self._create(connection, name, table)
        with connection.cursor() as cursor, cursor.copy(f"COPY {name} FROM STDIN") as copy:
            for row in rows_of(table):
                copy.write_row(row)
        if index:
            # A B-tree refuses long text, and has at most 32 columns.
            is_text = table[index[0]].type in (pa.large_string(), pa.large_binary())
            connection.execute(f"CREATE INDEX ON {name} {'USING hash' * is_text} ({', '.join(index[:32])})")
        connection.execute(f"ANALYZE {name}")


def _is_of(*types: str) -> str:
    """The COALESCE turns a domain into its base type."""
    return f"PG_TYPEOF(COALESCE(x, NULL)) IN ({', '.join(f'CAST({name!r} AS REGTYPE)' for name in types)})"


# Without its fraction, which SQLite would round to milliseconds and so perhaps to the next second.
_SECONDS = "UNIXEPOCH(SUBSTR(x, 1, 19) || LTRIM(SUBSTR(x, 20), '.0123456789'))"
_NANOSECONDS = "CASE WHEN SUBSTR(x, 20, 1) = '.' THEN CAST(ROUND(SUBSTR(x, 20) * 1e9) AS INTEGER) ELSE 0 END"
_IS_NO_TIME = f"TYPEOF(x) <> 'text' OR {_SECONDS} IS NULL"
_HAS_ZONE = "SUBSTR(x, 11) GLOB '*[-+Zz]*'"
_OTHER_KINDS = {
    "text": "TYPEOF(x) <> 'text'",
    "bytes": "TYPEOF(x) <> 'blob'",
    "number": "TYPEOF(x) NOT IN ('integer', 'real')",
    "datetime": f"{_IS_NO_TIME} OR {_HAS_ZONE}",
    ZONED: f"{_IS_NO_TIME} OR NOT {_HAS_ZONE}",
}
_DATE_PARTS = {
    "hour": "STRFTIME('%H', x, 'unixepoch') + 0",
    "weekday": "(STRFTIME('%w', x, 'unixepoch') + 6) % 7",
    "day": "STRFTIME('%d', x, 'unixepoch') + 0",
    "week": "(STRFTIME('%j', x, 'unixepoch', '-3 days', 'weekday 4') + 6) / 7",  # That of the week's Thursday.
    "month": "STRFTIME('%m', x, 'unixepoch') + 0",
    "year": "STRFTIME('%Y', x, 'unixepoch') + 0",
    "date": "UNIXEPOCH(x, 'unixepoch', 'start of day') / 86400",
}


class SQLite(Dialect):
    """It has no types for times, which are taken to be ISO 8601 text, and no time zones."""

    name, title = "sqlite", "SQLite"
    max_columns = 2000
    has_decimals = has_zones = False
    time_types = ("datetime", "time")
    is_finer = f"{_NANOSECONDS} % 1000 <> 0"

    def double(self, value: float) -> Sql:
        """SQLite may read a decimal fraction to the neighbouring float."""
        if math.isinf(value) or (value.is_integer() and abs(value) < 1e15):
            return self(repr(value).replace("inf", "9e999"))
        fraction, exponent = math.frexp(value)
        exponent, whole = (exponent - 53, fraction * 2**53) if exponent > -1021 else (-1074, math.ldexp(value, 1074))
        return self("whole * POWER(2, exponent)", whole=int(whole), exponent=exponent)

    def stop(self, message: Sql) -> Sql:
        # A query cannot raise, but a bad JSON path is quoted.
        return exp.Anonymous(this="JSON_EXTRACT", expressions=[exp.Literal.string("{}"), message])

    def is_other_kind(self, kind: str) -> str:
        return _OTHER_KINDS[kind]

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        return self("x IS NULL", x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        return self._if_of_kind("text", "x", x, fail)  # A CASE sheds the column's collation.

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        return self._if_of_kind("number", "x", x, fail)  # SQLite compares integers with floats exactly.

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        return self("x <> d", x=x, d=double)

    def ticks(self, x: Sql, kind: str, unit: str, fail: Sql) -> Sql:
        if kind == "time":
            x, kind = self("'1970-01-01 ' || x", x=x), "datetime"
        scale = 1000 if unit == "us" else 1
        return self._if_of_kind(kind, f"{_SECONDS} * {10**9 // scale} + {_NANOSECONDS} / {scale}", x, fail)

    def wall_clock(self, x: Sql, zone: str | int | None, fail: Sql) -> Sql:
        """In seconds since 1970. The caller adds the offset."""
        return self._if_of_kind("datetime" if zone is None else ZONED, _SECONDS, x, fail)

    def date_part(self, clock: Sql, part: str) -> Sql:
        return self(_DATE_PARTS[part], x=clock)

    def column_type(self, type: pa.DataType) -> str:
        return "REAL" if type == pa.float64() else super().column_type(type)

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        self._create(connection, name, table)
        connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * table.num_columns)})", rows_of(table))
        if index:
            connection.execute(f"CREATE INDEX {name}_index ON {name} ({', '.join(index)})")
