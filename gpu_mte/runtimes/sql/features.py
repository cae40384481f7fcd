"""The lookups of a fitted state as joins: one for each key, with its fallbacks written out in the query."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN
from gpu_mte.data.column import EMPTY
from gpu_mte.encoding.keys.base import Key, SingleKey
from gpu_mte.encoding.lookup import Lookup
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.state import State
from gpu_mte.runtimes.policies import blank_codes, code_of_missing, refusals
from gpu_mte.runtimes.sql.categories import categories
from gpu_mte.runtimes.sql.dialect import Dialect, Sql
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.symbolic import Symbolic


class Encoded(NamedTuple):
    """One key, for each row."""

    code: Sql
    values: list[Sql]
    """The columns of its `Lookup.layout`."""
    is_blank: Sql | None
    """Of a single key: whether a "nan" policy applies."""


class Match(NamedTuple):
    """A row's line in a key's table. Where it has none, the columns are NULL."""

    found: Sql
    code: Sql
    columns: list[Sql]


def encode_keys(state: State, lookups: Mapping[Key, Lookup], query: Query) -> dict[Key, Encoded]:
    encoded: dict[Key, Encoded] = {}
    are_known: dict[Key, list[Sql]] = {}  # 1.0 or 0.0 for each track, where some key needs that.
    averaged = {parent for key in state.schema.keys if len(key.parents) > 1 for parent in key.parents}
    for key in state.schema.keys:
        lookup, sql = lookups[key], query.sql
        table = [*lookup.values, *(lookup.is_known.astype("float64") if key in averaged else ())]
        match = match_key(key, state, {part: encoded[part].code for part in key.parts}, table, query)
        if isinstance(key, SingleKey):
            others = [_reserved(match.code, column, bool(refusals(key, state)), sql) for column in table]
        else:
            others = _fall_back(lookup, [(encoded[parent].values, are_known[parent]) for parent in key.parents], sql)
            others += [0.0] * (len(table) - len(others))
        columns = [
            query.define(
                sql("CASE WHEN found IS NULL THEN other ELSE own END", found=match.found, own=own, other=other)
            )
            for own, other in zip(match.columns, others, strict=True)
        ]
        encoded[key] = Encoded(match.code, columns[: len(lookup.values)], blank_by_code(match.code, state, sql))
        are_known[key] = columns[len(lookup.values) :]
    return encoded


def match_key(key: Key, state: State, part_codes: Mapping[Key, Sql], table: Sequence[Array], query: Query) -> Match:
    """Joins the arrays of `table`, which have an entry for each code."""
    codebook, sql = state.codebooks[key], query.sql
    codes, keys = np.arange(FIRST, codebook.size), dict[str, tuple[Any, Sql]]()
    otherwise: Any = UNKNOWN
    if isinstance(key, SingleKey):
        x = query.read(state.schema.labels[key.column])
        otherwise = _reserved_code(key, state, x, sql)
        if len(codes):
            values, of_row = categories(key, codebook, state.schema.calibrations.get(key, ()), x, query)
            codes = codes[values.is_valid().to_numpy(zero_copy_only=False)]
            keys = {"category": (values.drop_null(), query.define(of_row))}
    else:
        for number, (part, in_part) in enumerate(zip(key.parts, codebook.part_codes(), strict=True)):
            keys[f"part{number}"] = in_part[codes].astype("int64"), part_codes[part]
    found, *columns = [exp.cast(exp.Null(), "bigint"), *[exp.cast(exp.Null(), "double")] * len(table)]
    if len(codes):
        found, *columns = query.join_equal(
            key.label(state.schema.labels), keys, [codes, *(row[codes] for row in table)]
        )
    return Match(found, query.define(sql("COALESCE(found, otherwise)", found=found, otherwise=otherwise)), columns)


def blank_by_code(code: Sql, state: State, sql: Dialect) -> Sql | None:
    codes = ", ".join(map(str, blank_codes(state)))
    return sql(f"code IN ({codes})", code=code) if codes else None


def finish(state: State, encoded: Mapping[Key, Encoded], sql: Dialect) -> list[Sql]:
    """The output columns, NULL where a "nan" policy says so."""
    layout, features = Layout.of(state.schema, state.settings, state.targets), []
    for key in layout.keys:
        blanks = [encoded[leaf].is_blank for leaf in key.leaves if encoded[leaf].is_blank is not None]
        for column, value in enumerate(encoded[key].values[: layout.key_width]):
            if blanks and column in layout.target_columns:
                value = sql("CASE WHEN blank THEN NULL ELSE v END", blank=exp.or_(*blanks), v=value)
            features.append(sql.as_float32(value) if state.settings.dtype == "float32" else value)
    return features


def average_of_known(values: Sequence[Sql], are_known: Sequence[Sql], sql: Dialect) -> Sql:
    """What a combination shrinks toward, and gets if it is unknown: see `Lookup.fall_back`."""
    if len(values) == 1:
        return values[0]

    def total(terms: Sequence[Sql]) -> Sql:
        return terms[0] if len(terms) == 1 else exp.Add(this=total(terms[:-1]), expression=terms[-1])

    known = total([sql("v * k", v=value, k=flag) for value, flag in zip(values, are_known, strict=True)])
    template = f"CASE WHEN n > 0 THEN known / n ELSE every / {len(values)} END"
    every = total([sql.literal(value).copy() for value in values])
    return sql(template, n=total([flag.copy() for flag in are_known]), known=known, every=every)


def _fall_back(lookup: Lookup, parents: Sequence[tuple[list[Sql], list[Sql]]], sql: Dialect) -> list[Any]:
    """`parents` has each one's values, and its flags for being known."""
    row: list[Any] = lookup.values[:, UNKNOWN].tolist()
    for column, target in lookup.averaged_columns:
        are_known = [flag for _, flags in parents for flag in flags[target : target + 1]]
        row[column] = average_of_known([values[column] for values, _ in parents], are_known, sql)
    for column, stat, source in lookup.derived_columns:
        row[column] = stat.formula(Symbolic.row([row[source]], sql)).terms.item()
    return row


def _reserved_code(key: SingleKey, state: State, x: Sql, sql: Dialect) -> Sql:
    """The code of a row that is not in the table, or the error that a policy asks for."""
    outcomes: dict[int, Any] = {UNKNOWN: UNKNOWN, MISSING: MISSING}
    outcomes |= {code: sql.fail(f"{message}: ", x) for code, message in refusals(key, state).items()}
    if code_of_missing(key, state) == UNKNOWN:
        return outcomes[UNKNOWN]
    type = state.codebooks[key].type
    may_be_nan = type == EMPTY or type.kind == "number"
    return sql(
        "CASE WHEN absent THEN missing ELSE other END",
        absent=sql.is_missing(x, may_be_nan),
        missing=outcomes[MISSING],
        other=outcomes[UNKNOWN],
    )


def _reserved(code: Sql, column: Array, may_fail: bool, sql: Dialect) -> Any:
    """A column's value for an unknown or a missing key. Reading the code is what lets a policy stop the query."""
    unknown, missing = column[:FIRST].tolist()
    if unknown == missing and not may_fail:
        return unknown
    return sql(f"CASE WHEN code = {MISSING} THEN missing ELSE other END", code=code, missing=missing, other=unknown)
