"""A fitted encoder as one SELECT and the tables that it joins."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from sqlglot import exp

from gpu_mte.arrays import allow_underflow
from gpu_mte.encoding.output import clear_of
from gpu_mte.errors import ExportError
from gpu_mte.limits import as_tuple, require, require_option
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.sql.dialect import DIALECTS, Dialect
from gpu_mte.runtimes.sql.inputs import type_for
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.sql.terms import without_underflow, write_terms


@dataclass(frozen=True)
class SqlExport:
    query: str = field(repr=False)
    """A SELECT of the kept columns, then the features in the order of `transform`."""
    tables: dict[str, pa.Table] = field(repr=False)
    """To load under these names. Each name ends in a digest of the content."""
    columns: list[str]
    """The names of the query's columns."""
    dialect: str
    indexes: dict[str, tuple[str, ...]] = field(repr=False)
    """For each table, the columns that the query finds its rows by."""

    def load(self, connection: Any) -> None:
        """Create the tables and their indexes through a connection of `duckdb`, `sqlite3` or `psycopg`.

        Tables of the same names are replaced. Committing is left to the caller.
        """
        for name, table in self.tables.items():
            connection.execute(f"DROP TABLE IF EXISTS {name}")
            DIALECTS[self.dialect].load(connection, name, table, self.indexes[name])


@allow_underflow
def to_sql(export: Export, table: str | Sequence[str], dialect: str, keep: Any, prefix: str) -> SqlExport:
    require_option("dialect", dialect, tuple(DIALECTS))
    is_plain = isinstance(prefix, str) and bool(re.fullmatch("[a-z_][a-z0-9_]{0,19}", prefix))
    require(is_plain, "prefix", "up to 20 lower-case letters, digits or _, and no digit first", prefix)
    parts: Any = as_tuple(table)
    is_name = 1 <= len(parts) <= 3 and all(isinstance(part, str) for part in parts)
    require(is_name, "table", "a name, or a tuple such as ('analytics', 'events')", table)
    sql, state, schema = DIALECTS[dialect], export.fitted.served, export.fitted.schema
    if keep is None:
        of_x = [name for name in schema.names if name not in schema.side_columns or name in schema.read_columns]
        keep = [schema.labels[name] for name in (of_x if schema.keeps_all else schema.kept)]
    kept = [keep] if isinstance(keep, str) else list(keep)
    are_names = all(isinstance(name, str) for name in kept) and len(set(kept)) == len(kept)
    require(are_names, "keep", "a list of the table's columns by name, each once", keep)
    read = [*(schema.labels[name] for name in schema.read_columns), *kept]
    if invalid := [name for name in (*parts, *read, *export.names) if not name or "\0" in name]:
        raise ExportError(f"{invalid[0]!r} cannot be a name in SQL. Rename it, or set names='safe', and fit again.")
    _require_distinct(read, sql)

    query = Query(sql, prefix)
    as_of = None if state.history is None else without_underflow(export.fitted.as_of(type_for(state.history, sql)))
    features = write_terms(*export.traced(as_of), as_of, query)
    features = [sql(sql.as_float32, x=value) if state.settings.dtype == "float32" else value for value in features]
    names = clear_of(export.names, kept, () if export.model else {key.label(schema.labels) for key in schema.keys})
    columns = [_within_limit(name, sql) for name in [*kept, *names]]
    outputs = zip(columns, [*map(query.read, kept), *features], strict=True)
    path = dict(zip(("table", "db", "catalog"), reversed(parts), strict=False))
    text = query.select(list(outputs), exp.table_(**path, quoted=True, alias="source"))
    return SqlExport(text, query.tables, columns, dialect, query.indexes)


def _require_distinct(names: Iterable[str], sql: Dialect) -> None:
    """Refuses columns of the source that the engine would take for one another."""
    seen: dict[bytes, str] = {}
    for name in names:
        cut = name.encode()[: sql.max_name_bytes].decode(errors="ignore").encode()
        if (other := seen.setdefault(cut.lower() if sql.ignores_case else cut, name)) != name:
            cause = "ignores case" if sql.ignores_case else f"reads {sql.max_name_bytes} bytes of a name"
            raise ExportError(
                f"{sql.title} {cause}, so it cannot tell the columns {other!r} and {name!r} apart. Rename one, "
                "and fit again."
            )


def _within_limit(name: str, sql: Dialect) -> str:
    """The engine would cut a long name, and so make those of one key's features alike. A digest keeps them apart."""
    if sql.max_name_bytes is None or len(encoded := name.encode()) <= sql.max_name_bytes:
        return name
    return f"{encoded[: sql.max_name_bytes - 9].decode(errors='ignore')}_{hashlib.sha256(encoded).hexdigest()[:8]}"
