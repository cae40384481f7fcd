"""The traced formula as SQL. Its tables are joined to the rows, and its operations become expressions."""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sqlglot import exp

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.data.column import EMPTY
from gpu_mte.encoding.accumulators import Summary, divide, take_cells
from gpu_mte.encoding.as_of import AsOf, KeySteps, LabelSteps
from gpu_mte.encoding.keys.base import Key, SingleKey
from gpu_mte.encoding.state import State
from gpu_mte.runtimes import code_of_missing, refusals
from gpu_mte.runtimes.sql.dialect import OPERATIONS, Dialect, Sql
from gpu_mte.runtimes.sql.inputs import categories, number, row_times, tidied
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.trace import Term, Trace, count_uses, evaluate, in_order, spelling

# PostgreSQL stops a query whose product rounds to zero. These keep every product clear of that, and move no result by
# as much as rounding does.
_LEAST_WEIGHT, _LEAST_SHARE = 2.0**-100, 1e-40

_HALVINGS_TO_ZERO = 1075.0
"""Halvings until 1.0 underflows to zero. A category that has faded so far is unknown to `transform`."""

_SHORT, _LONG = 2, 40
"""In operations. A short expression may be repeated, and a long one gets a name even if it is used once."""


def write_terms(trace: Trace, outputs: Sequence[Term], as_of: AsOf | None, query: Query) -> list[Sql]:
    """An expression for each column of the outputs."""
    sql, labels = query.sql, trace.state.schema.labels
    columns = [column for term in outputs for column in term.columns]
    terms = in_order(columns, is_leaf=lambda term: term.operation == "take")
    sources = {name: query.read(labels[name]) for name in trace.state.schema.read_columns}
    sources |= {
        name: tidied(labels[name], own.spellings, query) for name, own in trace.tidied.items() if name in sources
    }
    written = _join_tables(trace, sources, [term for term in terms if term.operation == "take"], as_of, query)
    uses, lengths = count_uses(terms, columns), Counter[Term]()
    for term in terms:
        if term.operation == "constant":
            written[term] = term.data.item()
        elif term.operation == "number":
            written[term] = number(term.data, labels[term.data.column], query)
        elif term.operation == "missing":
            written[term] = sql.is_missing(sources[term.data.column], may_be_nan=True)
        elif term not in written:
            written[term] = sql.apply(spelling(OPERATIONS, term), *(written[arg] for arg in term.args))
            lengths[term] = 1 + sum(lengths[arg] for arg in term.args)
            if lengths[term] > (_SHORT if uses[term] > 1 else _LONG):
                written[term], lengths[term] = query.define(written[term]), 0
    return [sql.apply(OPERATIONS["where"], written[own], 1.0, 0.0) if own.is_flag else written[own] for own in columns]


def _join_tables(
    trace: Trace, sources: Mapping[Hashable, Sql], takes: Sequence[Term], as_of: AsOf | None, query: Query
) -> dict[Term, Sql]:
    """The inputs and the takes. All that is taken for one key comes from one table."""
    state, sql, written = trace.state, query.sql, dict[Term, Sql]()
    by_key: dict[Key | None, list[Term]] = defaultdict(list)
    for take in takes:
        by_key[next((term.data for term in in_order([take]) if term.operation == "code"), None)].append(take)
    for key, code in trace.codes.items():
        own = by_key[key] if as_of is None else []
        inputs = [sources[key.column]] if isinstance(key, SingleKey) else [written[trace.codes[p]] for p in key.parts]
        written[code], *found = _join_by_code(key, state, inputs, [take.data[:, 0] for take in own], query)
        written.update(zip(own, found, strict=True))
    if as_of is not None:
        query.most_repeated = 60  # A join by time reads its values at each step of a search.
        written.update(zip(trace.times, row_times(as_of, query), strict=True))
        for owner, own in by_key.items():
            codes, since = as_of.changes(as_of.overall if owner is None else as_of.keys[owner])
            lines, keys = {trace.times.cutoff_ticks: since[:, None]}, {}
            if owner is not None:
                lines[trace.codes[owner]], keys = codes[:, None], {"code": (codes, written[trace.codes[owner]])}
            cells = {index: evaluate(index, lines)[:, 0] for index in {take.args[0] for take in own}}
            label = "all rows" if owner is None else owner.label(state.schema.labels)
            table = [take.data[cells[take.args[0]], 0].astype(float) for take in own]
            found = query.join(f"{label} as of", keys, table, (since, written[trace.times.cutoff_ticks]))
            written.update(zip(own, found, strict=True))
    return written | {take: sql("flag > 0", flag=written[take]) for take in takes if take.is_flag}


def _join_by_code(key: Key, state: State, inputs: Sequence[Sql], table: Sequence[Array], query: Query) -> list[Sql]:
    """Each row's code, and then its entry in each array of `table`. `inputs` are its column, or its parts' codes."""
    codebook, sql, table = state.codebooks[key], query.sql, [column.astype(float) for column in table]
    codes, keys = np.arange(FIRST, codebook.size), dict[str, tuple[Any, Sql]]()
    otherwise: Any = UNKNOWN
    if isinstance(key, SingleKey):
        (x,) = inputs
        otherwise = _reserved_code(key, state, x, sql)
        if len(codes):
            values, of_row = categories(key, state, x, query)
            codes = codes[values.is_valid().to_numpy(zero_copy_only=False)]
            keys = {"category": (values.drop_null(), query.define(of_row))}
    else:
        for position, (in_part, of_row) in enumerate(zip(codebook.part_codes(), inputs, strict=True)):
            keys[f"part{position}"] = in_part[codes].astype("int64"), of_row
    found, *columns = [exp.cast(exp.Null(), "bigint"), *[exp.cast(exp.Null(), "double")] * len(table)]
    if len(codes):
        found, *columns = query.join(key.label(state.schema.labels), keys, [codes, *(own[codes] for own in table)])
    written = [code := query.define(sql("COALESCE(found, otherwise)", found=found, otherwise=otherwise))]
    for own, column in zip(columns, table, strict=True):
        other, missing = column[:FIRST].tolist()
        # Reading the code is what lets an "error" policy stop the query.
        if isinstance(key, SingleKey) and (other != missing or refusals(key, state)):
            other = sql(f"CASE WHEN code = {MISSING} THEN gap ELSE other END", code=code, gap=missing, other=other)
        template = "CASE WHEN found IS NULL THEN other ELSE own END"
        written.append(query.define(sql(template, found=found, own=own, other=other)))
    return written


def _reserved_code(key: SingleKey, state: State, x: Sql, sql: Dialect) -> Sql:
    """The code of a row that is not in the table, or the error that a policy asks for."""
    outcomes: dict[int, Any] = {UNKNOWN: UNKNOWN, MISSING: MISSING}
    outcomes |= {code: sql.fail(f"{message}: ", x) for code, message in refusals(key, state).items()}
    if code_of_missing(key, state) == UNKNOWN:
        return outcomes[UNKNOWN]
    type = state.codebooks[key].type
    is_missing = sql.is_missing(x, may_be_nan=type == EMPTY or type.kind == "number")
    template = "CASE WHEN absent THEN missing ELSE other END"
    return sql(template, absent=is_missing, missing=outcomes[MISSING], other=outcomes[UNKNOWN])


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
