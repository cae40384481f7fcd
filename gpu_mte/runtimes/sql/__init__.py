"""A fitted encoder as one SELECT and the tables that it joins."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from sqlglot import exp

from gpu_mte.encoding.naming import clear_of
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.sql.as_of import encode_keys_as_of
from gpu_mte.runtimes.sql.dialect import Dialect
from gpu_mte.runtimes.sql.duckdb import DuckDB
from gpu_mte.runtimes.sql.features import encode_keys, finish
from gpu_mte.runtimes.sql.names import require_distinct, require_valid, within_limit
from gpu_mte.runtimes.sql.postgres import Postgres
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.sql.sqlite import SQLite
from gpu_mte.runtimes.sql.times import type_for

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


def to_sql(fitted: Fitted, table: str | Sequence[str], dialect: str, keep: Any, prefix: str) -> SqlExport:
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise ValueError(f"dialect must be one of {tuple(DIALECTS)}, got {dialect!r}.")
    if not isinstance(prefix, str) or not re.fullmatch("[a-z_][a-z0-9_]{0,19}", prefix):
        raise ValueError(
            f"prefix must be up to 20 lower-case letters, digits or _, and no digit first, got {prefix!r}."
        )
    sql, state, labels = DIALECTS[dialect], fitted.served, fitted.schema.labels
    kept = _kept_columns(fitted, keep)
    require_distinct([*(labels[name] for name in state.schema.read_columns), *kept], sql)
    names = clear_of(fitted.names, kept, {key.label(labels) for key in state.schema.output_keys})
    columns = [within_limit(name, sql) for name in [*kept, *names]]

    query = Query(_source(table, sql), sql, prefix)
    if state.history is None:
        encoded = encode_keys(state, fitted.lookups(), query)
    else:
        encoded = encode_keys_as_of(fitted.as_of(type_for(state, sql)), query)
    features = finish(state, encoded, sql)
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
