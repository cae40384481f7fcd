"""A query as a chain of steps, each of which joins a few tables to the rows and hands on what is still needed."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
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
    is_column: bool
    """Whether it is a table's column. Its own step can then use it; other values wait for the next."""
    cost: int = 1
    """Its nodes, with those of the values that it uses written out."""


class Query:
    """Callers say what to compute and join, and get columns c0, c1, ... to build on. Steps follow from what uses what.

    The user's names appear only where the first step reads and the last one writes, so none can collide with ours.
    """

    def __init__(self, source: Sql, dialect: Dialect, prefix: str) -> None:
        self.sql, self._source, self._prefix = dialect, source, prefix
        self.most_repeated = 800
        """The nodes of a value past which its step is stored. That is put off, as no filter passes a stored step."""
        self.tables: dict[str, pa.Table] = {}
        self.indexes: dict[str, tuple[str, ...]] = {}
        self._values: dict[str, _Value] = {}
        self._inputs: dict[str, Sql] = {}
        self._joins: dict[int, list[Sql]] = defaultdict(list)
        self._n_joins = 0
        self._stored_steps: set[int] = set()

    def read(self, name: str) -> Sql:
        """A column of the user's table."""
        if name not in self._inputs:
            self._inputs[name] = self._add(_Value(0, exp.column(name, _ROWS, quoted=True), True))
        return self._inputs[name]

    def define(self, expression: Sql) -> Sql:
        """A name for the expression, so that it is written once however often it is used.

        Some engines still work it out at each use, which in a chain of names multiplies. Storing a step ends the chain.
        """
        if isinstance(expression, exp.Column):
            return expression
        step, stored = self._first_step(expression), self._stored_steps
        used = [self._values[node.name] for node in expression.find_all(exp.Column) if self._is_value(node)]
        last_stored = max((own for own in stored if own < step), default=-1)
        cost = sum(1 for _ in expression.walk()) + sum(value.cost for value in used if value.step > last_stored)
        if cost > self.most_repeated and self.sql.repeats_expressions:
            stored.add(step)
        return self._add(_Value(step, expression, False, cost))

    def add_table(self, label: str, columns: Mapping[str, Any], index: Sequence[str]) -> str:
        """Its name ends in a digest of its content, so a query never meets the tables of another fit."""
        table = pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        words = "_".join(re.findall("[a-z0-9]+", label.lower()))[:20]
        name = f"{self._prefix}_{words}_{hashlib.sha256(sink.getvalue()).hexdigest()[:12]}"
        self.tables[name], self.indexes[name] = table, tuple(index)
        return name

    def join(
        self,
        label: str,
        keys: Mapping[str, tuple[Any, Sql]],
        values: Sequence[Any],
        since: tuple[Any, Sql] | None = None,
    ) -> list[Sql]:
        """Each row's entry of each array in `values`, or NULL.

        `keys` has, for each key column of the table, its content and what it must equal. Of the lines that match, a
        row gets the last whose `since` is not after its own.
        """
        wanted, found = {name: value for name, (_, value) in keys.items()}, []
        index = {name: content for name, (content, _) in keys.items()} | ({"since": since[0]} if since else {})
        for start in range(0, len(values), MAX_TABLE_COLUMNS):
            columns = {f"v{number}": values[number] for number in range(len(values))[start:][:MAX_TABLE_COLUMNS]}
            alias, self._n_joins = f"t{self._n_joins}", self._n_joins + 1
            table = exp.table_(self.add_table(label, index | columns, list(index)), alias=alias)
            join = self.sql.join(table, wanted, since and since[1])
            step = self._first_step(join)
            while len(self._joins[step]) == MAX_JOINS:
                step += 1
            self._joins[step].append(join)
            found += [self._add(_Value(step, exp.column(column, alias), True)) for column in columns]
        return found

    def select(self, outputs: Sequence[tuple[str, Sql]]) -> str:
        """The SQL text. It is built from the last step back, so that each hands on only what later ones use."""
        last = max(self._first_step(expression) for _, expression in outputs)
        last = max([last, *self._joins])
        columns = [(exp.to_identifier(name, quoted=True), expression) for name, expression in outputs]
        selects: list[Sql] = []
        for step in range(last, -1, -1):
            select, needed = self._step(step, columns)
            selects.insert(0, select)
            columns = [(exp.to_identifier(name), self._as_of(step - 1, name)) for name in needed]
        *earlier, query = selects
        n_joins = np.cumsum([len(self._joins[step]) for step in range(last + 1)]).tolist()
        merged = 0  # Engines merge steps, which lets a filter reach the source but would bring back their limits.
        for step, select in enumerate(earlier):
            is_barrier = n_joins[step + 1] - merged > MAX_JOINS or step in self._stored_steps
            merged = n_joins[step] if is_barrier else merged
            query.with_(self._step_name(step), select, materialized=is_barrier or None, copy=False)
        # Some releases of sqlglot would indent the second line of a name.
        is_plain = not any("\n" in name.name for name in query.find_all(exp.Identifier))
        return str(query.sql(self.sql.name, pretty=is_plain, copy=False))

    def _step(self, step: int, columns: Sequence[tuple[Sql, Sql]]) -> tuple[Sql, list[str]]:
        """One SELECT, and the values that it needs from the step before."""
        if len(columns) > self.sql.max_columns:
            raise ExportError(
                f"The query needs {len(columns):,} columns at once, and {self.sql.title} allows "
                f"{self.sql.max_columns:,}. Use DuckDB, or split the keys or statistics among several encoders."
            )
        needed: dict[str, None] = {}

        def locate(node: Sql) -> Sql:
            if not self._is_value(node):
                return node
            if self._values[node.name].step == step:
                return self._values[node.name].expression.copy()
            needed[node.name] = None
            return exp.column(node.name, _ROWS)

        source = self._source.copy() if step == 0 else exp.table_(self._step_name(step - 1))
        select = exp.Select(
            expressions=[exp.Alias(this=expression.transform(locate), alias=name) for name, expression in columns],
            joins=[join.transform(locate) for join in self._joins[step]],
        )
        return select.from_(exp.alias_(source, _ROWS, table=True), copy=False), list(needed)

    def _as_of(self, step: int, name: str) -> Sql:
        value = self._values[name]
        return value.expression if value.step == step and not value.is_column else exp.column(name)

    def _first_step(self, expression: Sql) -> int:
        used = [self._values[node.name] for node in expression.find_all(exp.Column) if self._is_value(node)]
        return max((value.step + (not value.is_column) for value in used), default=0)

    def _add(self, value: _Value) -> Sql:
        name = f"c{len(self._values)}"
        self._values[name] = value
        return exp.column(name)

    def _is_value(self, node: Sql) -> bool:
        return isinstance(node, exp.Column) and not node.table and node.name in self._values

    def _step_name(self, step: int) -> str:
        return f"{self._prefix}_step{step + 1}"
