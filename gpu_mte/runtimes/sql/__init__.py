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
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.sql.dialect import Dialect
from gpu_mte.runtimes.sql.engines import DuckDB, Postgres, SQLite
from gpu_mte.runtimes.sql.inputs import type_for
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.sql.terms import without_underflow, write_terms

DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (DuckDB(), SQLite(), Postgres())}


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
            DIALECTS[self.dialect].load(connection, name, table, self.indexes[name])


@allow_underflow
def to_sql(export: Export, table: str | Sequence[str], dialect: str, keep: Any, prefix: str) -> SqlExport:
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise ValueError(f"dialect must be one of {tuple(DIALECTS)}, got {dialect!r}.")
    if not isinstance(prefix, str) or not re.fullmatch("[a-z_][a-z0-9_]{0,19}", prefix):
        raise ValueError(
            f"prefix must be up to 20 lower-case letters, digits or _, and no digit first, got {prefix!r}."
        )
    fitted = export.fitted
    sql, state, labels = DIALECTS[dialect], fitted.served, fitted.schema.labels
    kept = _kept_columns(fitted, keep)
    require_distinct([*(labels[name] for name in state.schema.read_columns), *kept], sql)
    names = clear_of(export.names, kept, () if export.model else {key.label(labels) for key in state.schema.keys})
    columns = [within_limit(name, sql) for name in [*kept, *names]]

    query = Query(_source(table, sql), sql, prefix)
    as_of = None if state.history is None else without_underflow(fitted.as_of(type_for(state, sql)))
    features = write_terms(*export.traced(as_of), as_of, query)
    features = [sql.as_float32(value) if state.settings.dtype == "float32" else value for value in features]
    text = query.select(list(zip(columns, [*map(query.read, kept), *features], strict=True)))
    return SqlExport(text, query.tables, columns, dialect, query.indexes)


def _kept_columns(fitted: Fitted, keep: Any) -> list[str]:
    schema = fitted.schema
    if keep is None:
        of_x = [name for name in schema.names if name not in schema.side_columns or name in schema.read_columns]
        return [schema.labels[name] for name in (of_x if schema.keeps_all else schema.kept)]
    names = [keep] if isinstance(keep, str) else list(keep)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"keep must list columns of the table by name, each once, got {keep!r}.")
    return names


def _source(table: str | Sequence[str], sql: Dialect) -> exp.Table:
    parts: list[Any] = list(table) if isinstance(table, tuple | list) else [table]
    if not 1 <= len(parts) <= 3 or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"table must be a name, or a tuple such as ('analytics', 'events'), got {table!r}.")
    for part in parts:
        require_valid(part, sql)
    identifiers = [exp.to_identifier(part, quoted=True) for part in reversed(parts)]
    return exp.Table(**dict(zip(("this", "db", "catalog"), identifiers, strict=False)))


def require_distinct(names: Iterable[str], sql: Dialect) -> None:
    """Refuses columns of the source that the engine would take for one another."""
    seen: dict[bytes, str] = {}
    for name in names:
        require_valid(name, sql)
        cut = name.encode()[: sql.max_name_bytes].decode(errors="ignore").encode()
        if (other := seen.setdefault(cut.lower() if sql.ignores_case else cut, name)) != name:
            cause = "ignores case" if sql.ignores_case else f"reads {sql.max_name_bytes} bytes of a name"
            raise ExportError(
                f"{sql.title} {cause}, so it cannot tell the columns {other!r} and {name!r} apart. Rename one, "
                "and fit again."
            )


def require_valid(name: str, sql: Dialect) -> None:
    if not name or "\0" in name:
        raise ExportError(f"{name!r} cannot be a name in {sql.title}. Rename it, or set names='safe', and fit again.")


def within_limit(name: str, sql: Dialect) -> str:
    """The engine would cut a long name, and so make those of one key's features alike. A digest keeps them apart."""
    require_valid(name, sql)
    if sql.max_name_bytes is None or len(encoded := name.encode()) <= sql.max_name_bytes:
        return name
    return f"{encoded[: sql.max_name_bytes - 9].decode(errors='ignore')}_{hashlib.sha256(encoded).hexdigest()[:8]}"
