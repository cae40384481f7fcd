"""For each kind of single key: its categories as a table holds them, and the SQL that gives a row's category."""

import datetime as dt
import re
from decimal import Decimal
from functools import singledispatch
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, to_host
from gpu_mte.data.column import DECIMAL, INTEGER, ValueType
from gpu_mte.data.vocabulary import Vocabulary, convert
from gpu_mte.encoding.keys.base import Calibration, ColumnKey, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.dialect import Dialect, Sql
from gpu_mte.runtimes.sql.query import Query


class Categories(NamedTuple):
    values: pa.Array
    """In the vocabulary's order. Null for one that no column of this engine can hold."""
    of_row: Sql


@singledispatch
def categories(key: SingleKey, vocabulary: Vocabulary, calibration: Calibration, x: Sql, query: Query) -> Categories:
    """`x` is the key's column, and the vocabulary is not empty."""
    raise ExportError(f"{key!r} cannot be written in SQL. Compute its categories as a column, and encode that.")


@categories.register
def _column(key: ColumnKey, vocabulary: Vocabulary, calibration: Calibration, x: Sql, query: Query) -> Categories:
    type, values, sql = vocabulary.type, to_host(vocabulary.values), query.sql
    fail = wrong_kind(key.column, type.kind, x, sql)
    if type.name in ("text", "uuid"):
        values = values if sql.has_nul else pc.if_else(pc.match_substring(values, "\0"), None, values)
        return Categories(values, sql.text(x, fail))
    if type.name == "bytes":
        return Categories(values, sql.binary(x, fail))
    if type.name == "bool":
        return Categories(pa.array(values.astype("int64")), sql.boolean(x, fail))
    if type.name == "float64":
        double = sql.as_double(x, fail)
        if (np.isfinite(values) & (np.abs(values) >= 2**53)).any():
            double = query.define(double)
            double = sql("CASE WHEN rounded THEN NULL ELSE d END", rounded=sql.is_rounded(x, double), d=double)
        return Categories(pa.array(values.astype("float64")), double)
    if type.kind == "number":
        numbers = _exact_numbers(key, type, values, sql)
        return Categories(numbers, sql.exact_number(x, numbers.type, fail))
    if type.name not in sql.time_types:
        raise _no_type(key, f"{type.kind} values", sql)
    counts, are_whole = convert(values, type, ValueType(type.name, "us"))
    if not are_whole.all() and not (type.unit == "ns" and sql.has_nanoseconds):
        raise _no_type(key, "times that are no whole microseconds", sql)
    unit = "us" if are_whole.all() else "ns"
    ticks = sql.ticks(x, type.name, bool(type.zone), unit, fail)
    if unit == "us" and type.name == "datetime" and (is_finer := sql.is_finer(x)) is not None:
        ticks = sql("CASE WHEN finer THEN NULL ELSE ticks END", finer=is_finer, ticks=ticks)
    return Categories(pa.array(counts if unit == "us" else values), ticks)


@categories.register
def _bins(key: Bins, vocabulary: Vocabulary, calibration: Calibration, x: Sql, query: Query) -> Categories:
    """A bin goes by its number."""
    sql = query.sql
    double = query.define(sql.as_double(x, wrong_kind(key.column, "number", x, sql)))
    number = sql.step_function(double, [sql.exact_double(edge) for edge in calibration], range(len(calibration) + 1))
    numbers = np.searchsorted(calibration, to_host(vocabulary.values), side="right")
    return Categories(
        pa.array(numbers), sql("CASE WHEN nan THEN NULL ELSE n END", nan=sql.is_missing(x, True), n=number)
    )


@categories.register
def _date_part(key: DatePart, vocabulary: Vocabulary, calibration: Calibration, x: Sql, query: Query) -> Categories:
    sql, name = query.sql, calibration[0] if calibration else ""
    zone: str | int | None = name or None
    if re.fullmatch(r"[+-][\d:]+", name):  # In SQL the sign of such a zone would mean the opposite.
        zone = int(dt.datetime.strptime(name, "%z").utcoffset().total_seconds())  # type: ignore[union-attr]
    fail = wrong_kind(key.column, ValueType("datetime", "s", name).kind, x, sql)
    clock = query.define(sql.wall_clock(x, zone, fail))
    return Categories(pa.array(to_host(vocabulary.values).astype("int64")), sql.date_part(clock, zone, key.part))


def wrong_kind(column: object, kind: str, x: Sql, sql: Dialect) -> Sql:
    return sql.fail(f"Column {column} must hold the kind of value that it was fitted on ({kind}), but holds ", x)


def _exact_numbers(key: ColumnKey, type: ValueType, values: Array, sql: Dialect) -> pa.Array:
    whole, are_exact = convert(values, type, INTEGER)
    if are_exact.all():
        return pa.array(whole.astype("int64"))
    if not sql.has_decimals:
        raise _no_type(key, "decimals or integers past 2**63", sql)
    decimals = [Decimal(value) for value in (values.to_pylist() if type == DECIMAL else values.tolist())]
    numbers = pa.array(decimals) if all(value.is_finite() and len(f"{value:f}") < 38 for value in decimals) else None
    if numbers is None or numbers.type.precision > 38:
        raise _no_type(key, "numbers of that many digits", sql)
    return numbers


def _no_type(key: ColumnKey, what: str, sql: Dialect) -> ExportError:
    return ExportError(
        f"Column {key.column!r} holds {what}, for which {sql.title} has no exact type. Convert it to text or to "
        "integers, there and before the fit."
    )
