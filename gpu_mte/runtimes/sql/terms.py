"""The traced formula as SQL. Its tables are joined to the rows, and its operations become expressions."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.encoding.accumulators import Summary, divide, take_cells
from gpu_mte.encoding.as_of import AsOf, KeySteps, LabelSteps
from gpu_mte.encoding.keys.base import Key, SingleKey
from gpu_mte.encoding.state import State
from gpu_mte.runtimes.sql.dialect import Sql
from gpu_mte.runtimes.sql.inputs import Input
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.trace import Term, Trace, code_of_missing, count_uses, evaluate, in_order, refusals, spelling

_OPERATIONS = {
    "add": "a + b",
    "subtract": "a - b",
    "multiply": "a * b",
    "divide": "a / b",
    "exp2": "POWER(2, CASE WHEN a < -200 THEN -200 ELSE a END)",
    "log": "LN(a)",
    "sqrt": "SQRT(a)",
    "greater": "a > b",
    "equal": "a = b",
    "isnan": "a IS NULL",
    "bitwise_and": "a AND b",
    "bitwise_or": "a OR b",
    "where": "CASE WHEN a THEN b ELSE c END",
    "negative": "-a",
    "greater_equal": "a >= b",
}

# PostgreSQL stops a query whose product rounds to zero. These keep every product clear of that, and move no result by
# as much as rounding does.
_LEAST_WEIGHT, _LEAST_SHARE = 2.0**-100, 1e-40

_HALVINGS_TO_ZERO = 1075.0
"""Halvings until 1.0 underflows to zero. A category that has faded so far is unknown to `transform`."""

_SHORT, _LONG = 2, 40
"""In operations. A short expression may be repeated, and a long one gets a name even if it is used once."""


def write_terms(trace: Trace, outputs: Sequence[Term], as_of: AsOf | None, query: Query) -> list[Sql]:
    """An expression for each column of the outputs."""
    sql, schema = query.sql, trace.state.schema
    columns = [column.as_number() for term in outputs for column in term.columns]
    terms = in_order(columns, is_leaf=lambda term: term.operation == "take")
    inputs = {name: Input(schema.labels[name], query) for name in schema.read_columns}
    for name in filter(trace.tidied.__contains__, inputs):
        inputs[name].tidy(trace.tidied[name].spellings)
    written = _join_tables(trace, inputs, [term for term in terms if term.operation == "take"], as_of, query)
    uses, lengths = count_uses(terms, columns), Counter[Term]()
    for term in terms:
        if term.operation == "constant":
            written[term] = term.data.item()
        elif term.operation == "number":
            written[term] = inputs[term.data.column].number(term.data)
        elif term.operation == "missing":
            written[term] = inputs[term.data.column](sql.is_missing)
        elif term not in written:
            operands = {name: written[arg] for name, arg in zip("abc", term.args, strict=False)}
            written[term] = sql(spelling(_OPERATIONS, term), **operands)
            lengths[term] = 1 + sum(lengths[arg] for arg in term.args)
            if lengths[term] > (_SHORT if uses[term] > 1 else _LONG):
                written[term], lengths[term] = query.define(written[term]), 0
    return [written[column] for column in columns]


def _join_tables(
    trace: Trace, inputs: Mapping[Hashable, Input], takes: Sequence[Term], as_of: AsOf | None, query: Query
) -> dict[Term, Sql]:
    """The codes, the times and the takes. All that is taken for one key comes from one table."""
    written: dict[Term, Sql] = {}
    by_key: dict[Key | None, list[Term]] = defaultdict(list)
    for take in takes:
        by_key[next((term.data for term in in_order([take]) if term.operation == "code"), None)].append(take)
    for key, code in trace.codes.items():
        own = by_key[key] if as_of is None else []
        source = inputs[key.column] if isinstance(key, SingleKey) else [written[trace.codes[p]] for p in key.parts]
        found = _join_by_code(key, trace.state, source, [take.data[:, 0].astype(float) for take in own], query)
        written.update(zip([code, *own], found, strict=True))
    if as_of is not None:
        query.most_repeated = 60  # A join by time reads its values at each step of a search.
        written.update(zip(trace.times, inputs[as_of.timeline.rule.time].row_times(as_of), strict=True))
        for owner, own in by_key.items():
            codes, since = as_of.changes(as_of.overall if owner is None else as_of.keys[owner])
            lines = ({} if owner is None else {trace.codes[owner]: codes}) | {trace.times.cutoff_ticks: since}
            cells = {cell: evaluate(cell, lines)[:, 0] for cell in {take.args[0] for take in own}}
            index = {"code" if term.operation == "code" else "since": (lines[term], written[term]) for term in lines}
            label = "all rows" if owner is None else owner.label(trace.state.schema.labels)
            table = [take.data[cells[take.args[0]], 0].astype(float) for take in own]
            written.update(zip(own, query.join(f"{label} as of", index, table), strict=True))
    return written | {take: query.sql("flag > 0", flag=written[take]) for take in takes if take.is_flag}


def _join_by_code(key: Key, state: State, source: Any, table: Sequence[Array], query: Query) -> list[Sql]:
    """Each row's code, and then its entry in each array of `table`. `source` is its `Input`, or its parts' codes."""
    codebook, sql = state.codebooks[key], query.sql
    codes, otherwise, stops = np.arange(FIRST, codebook.size), UNKNOWN, {}
    if isinstance(key, SingleKey):
        values, of_row = source.categories(key, state)
        codes = codes[values.is_valid().to_numpy(zero_copy_only=False)]
        index = {"category": (values.drop_null(), query.define(of_row))}
        stops = {code: source.fail(f"{message}: ") for code, message in refusals(key, state).items()}
        gap, other = (stops.get(code, code) for code in (code_of_missing(key, state), UNKNOWN))
        otherwise = source(f"CASE WHEN {sql.is_missing} THEN gap ELSE other END", gap=gap, other=other)
    else:
        parts = enumerate(zip(codebook.part_codes(), source, strict=True))
        index = {f"part{number}": (own[codes].astype("int64"), of_row) for number, (own, of_row) in parts}
    found, *columns = query.join(key.label(state.schema.labels), index, [codes, *(own[codes] for own in table)])
    written = [code := query.define(sql("COALESCE(found, otherwise)", found=found, otherwise=otherwise))]
    for own, column in zip(columns, table, strict=True):
        other, gap = column[:FIRST].tolist()
        if stops or (other != gap and not key.parts):  # Reading the code is what lets a policy stop the query.
            other = sql(f"CASE WHEN code = {MISSING} THEN gap ELSE other END", code=code, gap=gap, other=other)
        template = "CASE WHEN found IS NULL THEN other ELSE own END"
        written.append(query.define(sql(template, found=found, own=own, other=other)))
    return written


def without_underflow(as_of: AsOf) -> AsOf:
    """The same sums, for engines that refuse to underflow. Their "exp2" stops short of that as well."""

    def change(steps: KeySteps) -> KeySteps:
        labels = [_Unvanishing(own) if own.rate else own for own in steps.labels]
        recent = None if steps.seen.recent is None else steps.seen.recent * (steps.seen.recent >= _LEAST_WEIGHT)
        return replace(steps, labels=labels, seen=replace(steps.seen, recent=recent))

    changed = copy.copy(as_of)
    changed.overall, changed.keys = change(as_of.overall), {key: change(own) for key, own in as_of.keys.items()}
    return changed


class _Unvanishing(LabelSteps):
    """Tiny weights are raised with their sums, and sums that are tiny for their weight become zero."""

    def __init__(self, steps: LabelSteps) -> None:
        n = steps.table.n
        raised = steps.table.faded(divide(n.clip(_LEAST_WEIGHT, None), n))

        def flushed(part: Array) -> Array:
            shares = np.abs(divide(part, raised.n))
            return np.where(shares < _LEAST_SHARE * shares.max(axis=0).clip(None, 1), 0.0, part)

        parts = {kind: flushed(own) if kind.fades else own for kind, own in raised.parts.items()}
        super().__init__(Summary(flushed(raised.sums), parts), steps.decay_times, steps.rate)
        self._lifetimes = _HALVINGS_TO_ZERO + np.log2(np.where(n > 0, n, 1).clip(None, 1))

    def share_left(self, cells: Array, ages: Array) -> Array:
        return np.where(ages < take_cells(self._lifetimes, cells), super().share_left(cells, ages), 0.0)
