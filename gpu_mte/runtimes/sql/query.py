"""A query as a chain of steps, each of which joins a few tables to the rows and hands on what is still needed."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from sqlglot import exp

from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.dialect import Dialect, Sql

MAX_JOINS = 30
"""In a step. SQLite allows 63, and the time to plan grows faster than their number."""

MAX_TABLE_COLUMNS = 900
"""A row of a PostgreSQL table must fit in 8 kB."""

_ROWS = "r"


class _Value(NamedTuple):
    step: int
    expression: Sql
    cost: int = 1
    """Its nodes, with those of the values that it uses written out."""


class Query:
    """Callers say what to compute and join, and get columns c0, c1, ... that later steps can build on.

    The user's names appear only where the first step reads and the last one writes, so none can collide with ours.
    """

    def __init__(self, sql: Dialect, prefix: str) -> None:
        self.sql, self._prefix = sql, prefix
        self.most_repeated = 1000
        """The nodes of a value past which its step is stored. That is put off, as no filter passes a stored step."""
        self.tables: dict[str, pa.Table] = {}
        self.indexes: dict[str, tuple[str, ...]] = {}
        self._values: dict[str, _Value] = {}
        self._joins: dict[int, list[Sql]] = defaultdict(list)
        self._stored_steps: set[int] = set()

    def read(self, name: str) -> Sql:
        """A column of the user's table."""
        return self._add(_Value(0, exp.column(name, "source", quoted=True)))

    def define(self, expression: Sql) -> Sql:
        """A name for the expression, so that it is written once however often it is used.

        Some engines still work it out at each use, which in a chain of names multiplies. Storing a step ends the chain.
        """
        step, used = self._first_step(expression), [self._values[name] for name in _used_by(expression)]
        last_stored = max((own for own in self._stored_steps if own < step), default=-1)
        cost = sum(1 for _ in expression.walk()) + sum(value.cost for value in used if value.step > last_stored)
        if cost > self.most_repeated and self.sql.repeats_expressions:
            self._stored_steps.add(step)
        return self._add(_Value(step, expression, cost))

    def join(self, label: str, index: Mapping[str, tuple[Any, Sql]], values: Sequence[Any]) -> list[Sql]:
        """Each row's entry of each array in `values`, or NULL.

        `index` has, for each column that a line is found by, its content and what it must equal. One called "since"
        need not be equal: a row gets the last line whose time is not after its own.
        """
        matches = {name: of_row for name, (_, of_row) in index.items()}
        time, found = matches.pop("since", None), []
        for start in range(0, len(values), MAX_TABLE_COLUMNS):
            columns = {f"v{number}": own for number, own in enumerate(values[start : start + MAX_TABLE_COLUMNS])}
            name, alias = self._add_table(label, index, columns), f"t{len(self._values)}"
            join = self.sql.join(exp.table_(name, alias=alias), matches, time)
            step = self._first_step(join)
            while len(self._joins[step]) == MAX_JOINS:
                step += 1
            self._joins[step].append(join)
            found += [self._add(_Value(step, exp.column(column, alias))) for column in columns]
        return found

    def select(self, outputs: Sequence[tuple[str, Sql]], source: Sql) -> str:
        """The SQL text. It is built from the last step back, so that each hands on only what later ones use."""
        selects: list[Sql] = []
        columns = [exp.alias_(expression, name, quoted=True) for name, expression in outputs]
        for step in range(max(map(self._first_step, columns)), -1, -1):
            if len(columns) > self.sql.max_columns:
                raise ExportError(
                    f"The query needs {len(columns):,} columns at once, and {self.sql.title} allows "
                    f"{self.sql.max_columns:,}. Use DuckDB, or split the keys or statistics among several encoders."
                )
            rows = exp.table_(f"{self._prefix}_step{step}", alias=_ROWS) if step else source
            selects.insert(0, exp.Select(expressions=columns, joins=self._joins[step]).from_(rows, copy=False))
            columns = [self._handed_on(name, step - 1) for name in dict.fromkeys(_used_by(selects[0]))]
        *earlier, query = selects
        n_merged = 0  # Engines merge steps, which lets a filter reach the source but would bring back their limits.
        for step, select in enumerate(earlier):
            n_merged += len(self._joins[step])
            is_stored = n_merged + len(self._joins[step + 1]) > MAX_JOINS or step in self._stored_steps
            n_merged = 0 if is_stored else n_merged
            query.with_(f"{self._prefix}_step{step + 1}", select, materialized=is_stored or None, copy=False)
        # Some releases of sqlglot would indent the second line of a name.
        is_plain = not any("\n" in name.name for name in query.find_all(exp.Identifier))
        return str(query.sql(self.sql.name, pretty=is_plain, copy=False))

    def _add_table(self, label: str, index: Mapping[str, tuple[Any, Sql]], columns: Mapping[str, Any]) -> str:
        """Its name ends in a digest of its content, so a query never meets the tables of another fit."""
        columns = {name: content for name, (content, _) in index.items()} | dict(columns)
        table = pa.record_batch({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
        words = "_".join(re.findall("[a-z0-9]+", label.lower()))[:20]
        digest = hashlib.sha256(str(table.schema).encode() + table.serialize()).hexdigest()
        name = f"{self._prefix}_{words}_{digest[:12]}"
        self.tables[name], self.indexes[name] = pa.table(table), tuple(index)
        return name

    def _handed_on(self, name: str, step: int) -> Sql:
        value = self._values[name]
        return exp.alias_(value.expression, name) if value.step == step else exp.column(name, _ROWS)

    def _first_step(self, expression: Sql) -> int:
        return max((self._values[name].step + 1 for name in _used_by(expression)), default=0)

    def _add(self, value: _Value) -> Sql:
        name = f"c{len(self._values)}"
        self._values[name] = value
        return exp.column(name, _ROWS)


def _used_by(expression: Sql) -> list[str]:
    return [node.name for node in expression.find_all(exp.Column) if node.table == _ROWS]
