"""DuckDB."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from sqlglot import exp

from gpu_mte.runtimes.sql.dialect import Dialect, Sql


class DuckDB(Dialect):
    name, title = "duckdb", "DuckDB"
    repeats_expressions = False

    def join_as_of(self, table: Sql, wanted: Mapping[str, Sql], since: str, time: Sql) -> Sql:
        is_earlier = self("t >= own", t=time, own=exp.column(since, table.alias))
        return exp.Join(
            this=table, side="LEFT", method="ASOF", on=exp.and_(*self._equal(table.alias, wanted), is_earlier)
        )

    def fail(self, message: str, x: Sql) -> Sql:
        return self("ERROR(CONCAT(message, x))", message=message, x=x)

    def is_missing(self, x: Sql, may_be_nan: bool) -> Sql:
        nan = " OR (TYPEOF(x) IN ('DOUBLE', 'FLOAT') AND ISNAN(TRY_CAST(x AS DOUBLE)))"
        return self("x IS NULL" + nan * may_be_nan, x=x)

    def text(self, x: Sql, fail: Sql) -> Sql:
        is_other = "TYPEOF(x) NOT IN ('VARCHAR', 'UUID') AND TYPEOF(x) NOT LIKE 'ENUM%'"
        return self('text COLLATE "binary"', text=self._unless(is_other, "CAST(x AS TEXT)", x, fail))

    def exact_number(self, x: Sql, type: pa.DataType, fail: Sql) -> Sql:
        cast = f"TRY_CAST(x AS {self.column_type(type)})"
        return self._unless("TYPEOF(x) = 'VARCHAR'", f"CASE WHEN {cast} = x THEN {cast} END", x, fail)

    def as_double(self, x: Sql, fail: Sql) -> Sql:
        return self._unless("TYPEOF(x) = 'VARCHAR'", "CAST(x AS DOUBLE)", x, fail)

    def is_rounded(self, x: Sql, double: Sql) -> Sql:
        return self("ABS(d) > 1e15 AND TRY_CAST(d AS HUGEINT) <> TRY_CAST(x AS HUGEINT)", x=x, d=double)

    def ticks(self, x: Sql, kind: str, is_zoned: bool, unit: str, fail: Sql) -> Sql:
        is_other = f"TYPEOF(x) {'<>' if is_zoned else '='} 'TIMESTAMP WITH TIME ZONE'"
        return self._unless(is_other, f"EPOCH_{unit}(x)", x, fail)

    def is_finer(self, x: Sql) -> Sql:
        return self("CASE WHEN TYPEOF(x) = 'TIMESTAMP_NS' THEN EPOCH_NS(x) % 1000 <> 0 ELSE FALSE END", x=x)

    def load(self, connection: Any, name: str, table: pa.Table, index: Sequence[str]) -> None:
        connection.execute(f"DROP TABLE IF EXISTS {name}")
        connection.from_arrow(table).create(name)
