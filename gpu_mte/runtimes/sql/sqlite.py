"""SQLite 3.38 and later. It has no types for times, which are taken to be ISO 8601 text, and no time zones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from gpu_mte.arrays import Array
from gpu_mte.runtimes.sql.dialect import Dialect, Sql, rows_of

# Without its fraction, which SQLite would round to milliseconds and so perhaps to the next second.
_SECONDS = "UNIXEPOCH(SUBSTR(x, 1, 19) || LTRIM(SUBSTR(x, 20), '.0123456789'))"
_NANOSECONDS = "CASE WHEN SUBSTR(x, 20, 1) = '.' THEN CAST(ROUND(SUBSTR(x, 20) * 1e9) AS INTEGER) ELSE 0 END"
_IS_NO_TIME = f"TYPEOF(x) <> 'text' OR {_SECONDS} IS NULL"
_IS_NO_NUMBER = "TYPEOF(x) NOT IN ('integer', 'real')"
_DATE_PARTS = {
    "hour": "STRFTIME('%H', x, 'unixepoch') + 0",
    "weekday": "(STRFTIME('%w', x, 'unixepoch') + 6) % 7",
    "day": "STRFTIME('%d', x, 'unixepoch') + 0",
    "week": "(STRFTIME('%j', x, 'unixepoch', '-3 days', 'weekday 4') + 6) / 7",  # That of the week's Thursday.
    "month": "STRFTIME('%m', x, 'unixepoch') + 0",
    "year": "STRFTIME('%Y', x, 'unixepoch') + 0",
    "date": "UNIXEPOCH(x, 'unixepoch', 'start of day') / 86400",
}
_ZONE_DAYS = np.arange("1900", "2101", dtype="M8[D]").astype("M8[s]").view("int64")


class SQLite(Dialect):
    name, title = "sqlite", "SQLite"
    max_columns = 2000
    has_decimals = False
    time_types = ("datetime", "time")

    def double(self, value: float) -> Sql:
        return self(repr(value).replace("inf", "9e999"))

    def exact_double(self, value: float) -> Sql:
        """SQLite may read a decimal fraction to the neighbouring float."""
        if math.isinf(value) or (value.is_integer() and abs(value) < 1e15):
            return self.double(value)
        fraction, exponent = math.frexp(value)
        exponent, whole = (exponent - 53, fraction * 2**53) if exponent > -1021 else (-1074, math.ldexp(value, 1074))
        return self("whole * POWER(2, exponent)", whole=int(whole), exponent=exponent)

    def extreme(self, operation: str, a: Sql, b: Sql) -> Sql:
        return exp.Anonymous(this=operation[:3], expressions=[self.literal(term).copy() for term in (a, b)])

    def fail(self, message: str, x: Sql) -> Sql:
        # A query cannot raise, but a bad JSON path is quoted.
        path = self("message || QUOTE(x)", message=message, x=x)
        return exp.Anonymous(this="JSON_EXTRACT", expressions=[exp.Literal.string("{}"), path])

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        return self("x IS NULL", x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        return self._unless("TYPEOF(x) <> 'text'", "x", x, fail)  # A CASE sheds the column's collation.

    def binary(self, x: Sql, fail: Sql) -> Sql:
        return self._unless("TYPEOF(x) <> 'blob'", "x", x, fail)

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        return self._unless(_IS_NO_NUMBER, "x", x, fail)  # SQLite compares integers with floats exactly.

    def as_double(self, x: Sql, fail: Sql) -> Sql:
        return self._unless(_IS_NO_NUMBER, "CAST(x AS REAL)", x, fail)

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        return self("x <> d", x=x, d=double)

    def ticks(self, x: Sql, kind: str, is_zoned: bool, unit: str, fail: Sql) -> Sql:
        x = self("'1970-01-01 ' || x", x=x) if kind == "time" else x
        scale = 1000 if unit == "us" else 1
        return self._unless(_IS_NO_TIME, f"{_SECONDS} * {10**9 // scale} + {_NANOSECONDS} / {scale}", x, fail)

    def is_finer(self, x: Sql) -> Sql:
        return self(f"{_NANOSECONDS} % 1000 <> 0", x=x)

    def wall_clock(self, x: Sql, zone: str | int | None, fail: Sql) -> Sql:
        """In seconds since 1970, once the offset is added."""
        return self._unless(_IS_NO_TIME, _SECONDS, x, fail)

    def date_part(self, clock: Sql, zone: str | int | None, part: str) -> Sql:
        offset = self._offset(clock, zone) if isinstance(zone, str) else zone
        return self(_DATE_PARTS[part], x=self("x + seconds", x=clock, seconds=offset) if offset else clock)

    def column_type(self, type: pa.DataType) -> str:
        return "REAL" if type == pa.float64() else super().column_type(type)

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        self._create(connection, name, table)
        connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * table.num_columns)})", rows_of(table))
        if index:
            connection.execute(f"CREATE INDEX {name}_index ON {name} ({', '.join(index)})")

    def _offset(self, seconds: Sql, zone: str) -> Sql:
        """The zone's offset, from the instants at which it changes."""
        daily = _offsets(_ZONE_DAYS, zone)
        changes = np.flatnonzero(np.diff(daily))
        if not len(changes):
            return self.literal(int(daily[0]))
        before, after = _ZONE_DAYS[changes], _ZONE_DAYS[changes + 1]
        while (after - before > 1).any():
            middle = (before + after) // 2
            is_before = _offsets(middle, zone) == daily[changes]
            before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
        fail = self.fail(f"The query knows the clocks of {zone} from 1900 to 2100 only, not at second ", seconds)
        steps = [int(_ZONE_DAYS[0]), *after.tolist(), int(_ZONE_DAYS[-1])]
        return self.step_function(seconds, steps, [fail, int(daily[0]), *daily[changes + 1].tolist(), fail])


def _offsets(seconds: Array, zone: str) -> Array:
    return pc.local_timestamp(pa.array(seconds, pa.timestamp("s", zone))).cast("int64").to_numpy() - seconds
