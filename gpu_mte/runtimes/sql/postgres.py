"""PostgreSQL 14 and later, whose EXTRACT is exact."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from gpu_mte.runtimes.sql.dialect import Dialect, Sql, rows_of


class Postgres(Dialect):
    name, title = "postgres", "PostgreSQL"
    max_columns = 1664
    max_name_bytes = 63
    ignores_case = False
    has_nanoseconds = False
    has_nul = False

    def as_float32(self, double: Sql) -> Sql:
        return self("CAST(CASE WHEN ABS(d) < 1e-45 THEN 0 ELSE d END AS REAL)", d=double)  # It will not round to 0.

    def fail(self, message: str, x: Sql) -> Sql:
        # A query cannot raise, but a failed cast quotes its text.
        return self("CAST(CONCAT(message, x) AS BIGINT)", message=message, x=x)

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        nan = f" OR ({_is_of('float4', 'float8', 'numeric')} AND CAST(x AS TEXT) = 'NaN')"
        return self("x IS NULL" + nan * may_be_nan, x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        is_other = _is_of("int2", "int4", "int8", "float4", "float8", "numeric", "bool", "bytea", "date", "timestamp")
        text = self._unless(is_other, "CAST(x AS TEXT)", x, self("CAST(fail AS TEXT)", fail=fail))
        return self('text COLLATE "default"', text=text)

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        if pa.types.is_decimal(type):
            return self("CAST(x + 0 AS NUMERIC)", x=x)
        # A NaN is larger than any number. The inner CASE keeps the cast from being tried first.
        exact = "CASE WHEN CAST(x AS BIGINT) = x THEN CAST(x AS BIGINT) END"
        return self(f"CASE WHEN x >= -9223372036854775808 AND x < 9223372036854775808 THEN {exact} END", x=x)

    def as_double(self, x: Sql, fail: Sql) -> Sql:
        return self("CAST(x + 0 AS DOUBLE PRECISION)", x=x)  # The sum refuses text.

    def boolean(self, x: Sql, fail: Sql) -> Sql:
        ones = "CASE WHEN CAST(x AS TEXT) IN ('true', '1') THEN 1 WHEN CAST(x AS TEXT) IN ('false', '0') THEN 0 END"
        return self._unless(_is_of("text", "varchar"), ones, x, fail)

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        is_changed = "CASE WHEN ABS(d) < 9223372036854775808 THEN CAST(d AS BIGINT) <> x ELSE TRUE END"
        return self(f"CASE WHEN {_is_of('int8')} THEN {is_changed} ELSE FALSE END", x=x, d=double)

    def ticks(self, x: Sql, kind: str, is_zoned: bool, unit: str, fail: Sql) -> Sql:
        count = f"CAST(EXTRACT(EPOCH FROM x) * {10**6 if unit == 'us' else 10**9} AS BIGINT)"
        return self._unless("NOT " * is_zoned + _is_of("timestamptz"), count, x, fail)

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
    return f"PG_TYPEOF(x) IN ({', '.join(f'CAST({name!r} AS REGTYPE)' for name in types)})"
