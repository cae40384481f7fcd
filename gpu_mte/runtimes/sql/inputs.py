"""From the columns of the user's table to a row's categories and its time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, to_host
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, ValueType
from gpu_mte.data.vocabulary import convert
from gpu_mte.encoding.as_of import TOO_EARLY, AsOf, RowTimes
from gpu_mte.encoding.keys.base import Calibration, ColumnKey, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.date_part import DatePart, utc_offsets
from gpu_mte.encoding.merging import history_of
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import LAST_TICK
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.dialect import OPERATIONS, ZONED, Dialect, Sql
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.trace import Number

_ZONE_DAYS = np.arange("1900", "2101", dtype="M8[D]").astype("M8[s]").view("int64")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_HALF_OF_THE_BITS = 2.0**26


def categories(key: SingleKey, state: State, x: Sql, query: Query) -> tuple[pa.Array, Sql]:
    """The key's categories as a table holds them, and that of a row whose column is `x`.

    They are in the vocabulary's order, with null for one that no column of this engine can hold.
    """
    vocabulary, calibration = state.codebooks[key], state.schema.calibrations.get(key, ())
    values = to_host(vocabulary.values)
    if isinstance(key, ColumnKey):
        return _column(key, vocabulary.type, values, x, query)
    if isinstance(key, Bins):
        return pa.array(np.searchsorted(calibration, values, side="right")), _bin_number(key, calibration, x, query)
    if isinstance(key, DatePart):
        return pa.array(values.astype("int64")), _date_part(key, calibration[0], x, query)
    raise ExportError(f"{key!r} cannot be written in SQL. Compute its categories as a column, and encode that.")


def _column(key: ColumnKey, type: ValueType, values: Any, x: Sql, query: Query) -> tuple[pa.Array, Sql]:
    sql = query.sql
    fail = wrong_kind(key.column, type.kind, x, sql)
    if type.name in ("text", "uuid"):
        values = values if sql.has_nul else pc.if_else(pc.match_substring(values, "\0"), None, values)
        return values, sql.text(x, fail)
    if type.name == "bytes":
        return values, sql.binary(x, fail)
    if type.name == "bool":
        return pa.array(values.astype("int64")), sql.boolean(x, fail)
    if type.name == "float64":
        double = sql.as_double(x, fail, values)
        if (np.isfinite(values) & (np.abs(values) >= 2**53)).any():
            double = query.define(double)
            double = sql("CASE WHEN rounded THEN NULL ELSE d END", rounded=sql.is_rounded(x, double), d=double)
        return pa.array(values.astype("float64")), double
    if type.kind == "number":
        numbers = _exact_numbers(key, type, values, sql)
        return numbers, sql.exact_number(x, numbers.type, fail)
    if type.name not in sql.time_types:
        raise _no_type(key.column, f"{type.kind} values", sql)
    counts, are_whole = convert(values, type, ValueType(type.name, "us"))
    if not are_whole.all() and not (type.unit == "ns" and sql.has_nanoseconds):
        raise _no_type(key.column, "times that are no whole microseconds", sql)
    unit = "us" if are_whole.all() else "ns"
    return pa.array(counts if unit == "us" else values), _exact_ticks(x, replace(type, unit=unit), fail, sql)


def _exact_ticks(x: Sql, type: ValueType, fail: Sql, sql: Dialect) -> Sql:
    """NULL for a time that the type's unit would round."""
    ticks = sql.ticks(x, type.kind, type.unit, fail)
    may_round = type.unit == "us" and type.name == "datetime"
    return sql(f"CASE WHEN {sql.is_finer} THEN NULL ELSE ticks END", x=x, ticks=ticks) if may_round else ticks


def _bin_number(key: Bins, edges: Calibration, x: Sql, query: Query) -> Sql:
    sql = query.sql
    double = query.define(sql.as_double(x, wrong_kind(key.column, "number", x, sql), edges))
    return sql("CASE WHEN NOT gap THEN n END", gap=sql.is_missing(x, True), n=sql.count_at_or_below(double, edges))


def _date_part(key: DatePart, name: str, x: Sql, query: Query) -> Sql:
    sql = query.sql
    zone: str | int | None = name or None
    if name.startswith(("+", "-")):  # In SQL the sign of such a zone would mean the opposite.
        zone = int(utc_offsets(np.zeros(1, "int64"), name)[0])
    fail = wrong_kind(key.column, ValueType("datetime", "s", name).kind, x, sql)
    clock = query.define(sql.wall_clock(x, zone, fail))
    if zone and not sql.has_zones:
        clock = query.define(sql("clock + seconds", clock=clock, seconds=_offset(clock, zone, query)))
    return sql.date_part(clock, key.part)


def _offset(seconds: Sql, zone: str | int, query: Query) -> Any:
    if isinstance(zone, int):
        return zone
    starts, offsets = _clock_changes(zone)
    if len(offsets) == 1:
        return int(offsets[0])
    (offset,) = query.join(zone, {}, [offsets], (starts, seconds))
    fail = query.sql.fail(f"The query knows the clocks of {zone} from 1900 to 2100 only, not at second ", seconds)
    template = f"CASE WHEN t < {_ZONE_DAYS[0]} OR t >= {_ZONE_DAYS[-1]} THEN fail ELSE own END"
    return query.sql(template, t=seconds, fail=fail, own=offset)


@cache
def _clock_changes(zone: str) -> tuple[Array, Array]:
    """The second from which each of the zone's offsets holds, found by halving its day, and that offset."""
    daily = utc_offsets(_ZONE_DAYS, zone)
    changes = np.flatnonzero(np.diff(daily))
    before, after = _ZONE_DAYS[changes], _ZONE_DAYS[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = utc_offsets(middle, zone) == daily[changes]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return np.append(_ZONE_DAYS[0], after), daily[np.append(0, changes + 1)]


def tidied(label: str, spellings: Mapping[str, str], query: Query) -> Sql:
    """A text column as `Tidying` describes it."""
    sql, x = query.sql, query.read(label)
    text = sql("(REPLACE(x, hard, ' '))", x=sql.text(x, wrong_kind(label, "text", x, sql)), hard="\xa0")
    text = query.define(sql(f"NULLIF(TRIM({sql.composed}, spaces), '')", x=text, spaces=_SPACES))
    spellings = {form: own for form, own in spellings.items() if sql.has_nul or "\0" not in own}
    if not spellings:
        return text
    form = query.define(sql("LOWER(SUBSTR(x, 1, LENGTH(x) - CASE WHEN x LIKE '%.' THEN 1 ELSE 0 END))", x=text))
    # A whole number loses its leading zeros and a fraction of zeros.
    rest = sql("LTRIM(x, '0123456789')", x=form)
    digits = "COALESCE(NULLIF(LTRIM(SUBSTR(x, 1, LENGTH(x) - LENGTH(rest)), '0'), ''), '0')"
    template = f"CASE WHEN rest <> x AND (rest = '' OR RTRIM(rest, '0') = '.') THEN {digits} ELSE x END"
    forms, known = (pa.array(list(own), pa.large_string()) for own in (spellings, spellings.values()))
    (found,) = query.join(
        f"{label} spellings", {"form": (forms, query.define(sql(template, x=form, rest=rest)))}, [known]
    )
    return query.define(sql("COALESCE(found, x)", found=found, x=text))


def number(term: Number, label: str, query: Query) -> Sql:
    """A double, or NULL for a missing value."""
    sql, x, kind = query.sql, query.read(label), "number" if term.kind == EMPTY.kind else term.kind
    fail = wrong_kind(label, kind, x, sql)
    if kind == "number":
        double = sql("CASE WHEN NOT gap THEN d END", gap=sql.is_missing(x, True), d=sql.as_double(x, fail))
    elif kind == ZONED or kind in sql.time_types:
        double = sql("CAST(ticks AS DOUBLE PRECISION) / 1000000", ticks=sql.ticks(x, kind, "us", fail))
    else:
        raise _no_type(term.column, f"{kind} values", sql)
    if term.is_finite:
        double, fail = query.define(double), sql.fail(f"Column {label} has infinite values: ", x)
        double = sql("CASE WHEN ABS(d) = endless THEN fail ELSE d END", d=double, endless=math.inf, fail=fail)
    return query.define(double)


def wrong_kind(column: object, kind: str, x: Sql, sql: Dialect) -> Sql:
    return sql.fail(f"Column {column} must hold the kind of value that it was fitted on ({kind}), but holds ", x)


def _exact_numbers(key: ColumnKey, type: ValueType, values: Any, sql: Dialect) -> pa.Array:
    whole, are_exact = convert(values, type, INTEGER)
    if are_exact.all():
        return pa.array(whole.astype("int64"))
    if not sql.has_decimals:
        raise _no_type(key.column, "decimals or integers past 2**63", sql)
    decimals = [Decimal(value) for value in (values.to_pylist() if type == DECIMAL else values.tolist())]
    numbers = pa.array(decimals) if all(value.is_finite() and len(f"{value:f}") < 38 for value in decimals) else None
    if numbers is None or numbers.type.precision > 38:
        raise _no_type(key.column, "numbers of that many digits", sql)
    return numbers


def _no_type(column: object, what: str, sql: Dialect) -> ExportError:
    return ExportError(
        f"Column {column!r} holds {what}, for which {sql.title} has no exact type. Convert it to text or to "
        "numbers, there and before the fit."
    )


def type_for(state: State, sql: Dialect) -> ValueType:
    """The finest type of time that holds the state's exactly, since the query cannot know that of the column."""
    history = history_of(state)
    times = history.rows.times
    ticks = [own for own in (times.ticks, times.label_ticks) if own is not None]
    farthest = max(abs(history.start.last), *(float(np.abs(own).max()) * times.tick_length for own in ticks))
    if not times.type.unit:
        return FLOAT if farthest < 2**52 else times.type
    if times.type.name not in sql.time_types:
        raise _no_type(times.name, f"{times.type.kind} values", sql)
    is_fine = times.type.unit == "ns" or (sql.has_nanoseconds and farthest < LAST_TICK / 2)
    return replace(times.type, unit="ns" if is_fine else "us")


def row_times(as_of: AsOf, query: Query) -> RowTimes:
    sql, timeline = query.sql, as_of.timeline
    own, latest = _ticks(as_of, query), as_of.latest
    early, name = latest, as_of.state.schema.labels[timeline.rule.time]
    if timeline.rule.earlier == "error":
        message = f"Column {name} is before as_of_, {as_of.rows.times.value(as_of.latest)}, in some rows. {TOO_EARLY}"
        early = sql.fail(f"{message} One holds ", query.read(name))
    ticks = query.define(sql("CASE WHEN t < latest THEN early ELSE t END", t=own, latest=latest, early=early))
    cutoff = ticks
    if timeline.refresh and as_of.rows.times.type == FLOAT:
        cutoff = _last_float_multiple(ticks, float(timeline.refresh), query)
    elif timeline.refresh:
        cutoff = query.define(sql("t - (t % r + r) % r", t=ticks, r=timeline.refresh))

    def since_origin(tick: Sql) -> Sql:
        return query.define(sql("CAST(t - origin AS DOUBLE PRECISION)", t=tick, origin=timeline.origin))

    return RowTimes(cutoff, since_origin(cutoff), since_origin(ticks))


def _ticks(as_of: AsOf, query: Query) -> Sql:
    """A time that is missing, or that the type would round, stops the query."""
    sql, type = query.sql, as_of.rows.times.type
    name = as_of.state.schema.labels[history_of(as_of.state).rule.time]
    x = query.read(name)
    fail = wrong_kind(name, type.kind, x, sql)
    if type == FLOAT:
        double = query.define(sql.as_double(x, fail))
        ticks, needed = sql("CASE WHEN ABS(d) < endless THEN d END", d=double, endless=math.inf), "a finite time"
    elif type == INTEGER:
        whole = query.define(sql.exact_number(x, pa.int64(), fail))
        ticks, needed = sql("CASE WHEN n = CAST(n AS BIGINT) THEN CAST(n AS BIGINT) END", n=whole), "a whole number"
    else:
        ticks, needed = _exact_ticks(x, type, fail, sql), "a time" + " in whole microseconds" * (type.unit == "us")
    fail = sql.fail(f"Column {name} must hold {needed} in every row, but holds ", x)
    return query.define(sql("COALESCE(ticks, fail)", ticks=ticks, fail=fail))


def _last_float_multiple(t: Sql, refresh: float, query: Query) -> Sql:
    """`t // refresh * refresh`. A rounded quotient can be one too many, as in 1.0 / 0.1.

    Only the exact product tells. Cut into halves, the factors multiply without rounding (Dekker's method).
    """
    sql, (fraction, exponent) = query.sql, math.frexp(refresh)
    high = math.ldexp(round(fraction * _HALF_OF_THE_BITS) / _HALF_OF_THE_BITS, exponent)
    r, r_high, r_low = refresh, high, refresh - high
    q = query.define(sql("FLOOR(t / r)", t=t, r=r))
    q_high = query.define(sql("FLOOR(q / half + 0.5) * half", q=q, half=_HALF_OF_THE_BITS))
    lost = "q_high * r_high - q * r + q_high * r_low + (q - q_high) * r_high + (q - q_high) * r_low"
    template = f"CASE WHEN q * r - t + ({lost}) > 0 THEN (q - 1) * r ELSE q * r END"
    multiple = query.define(sql(template, t=t, q=q, q_high=q_high, r=r, r_high=r_high, r_low=r_low))
    return query.define(sql.apply(OPERATIONS["minimum"], multiple, t))
