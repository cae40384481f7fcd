"""A row's time and its cut-off, in SQL: see `Timeline`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_mte.data.column import FLOAT, INTEGER, ValueType
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.merging import history_of
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import LAST_TICK
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.categories import wrong_kind
from gpu_mte.runtimes.sql.dialect import Dialect, Sql
from gpu_mte.runtimes.sql.query import Query

_HALF_OF_THE_BITS = 2.0**26


class RowTime(NamedTuple):
    cutoff_ticks: Sql
    time: Sql
    """A double: ticks since the timeline's origin."""
    cutoff: Sql
    """Likewise."""


def type_for(state: State, sql: Dialect) -> ValueType:
    """The finest type of time that holds the state's exactly, since the query cannot know that of the column."""
    history = history_of(state)
    times = history.rows.times
    ticks = [own for own in (times.ticks, times.label_ticks) if own is not None]
    farthest = max(abs(history.start.last), *(float(np.abs(own).max()) * times.tick_length for own in ticks))
    if not times.type.unit:
        return FLOAT if farthest < 2**52 else times.type
    if times.type.name not in sql.time_types:
        raise ExportError(
            f"Column {times.name!r} holds {times.type.kind} values, for which {sql.title} has no exact type. Convert "
            "it to numbers, there and before the fit."
        )
    is_fine = times.type.unit == "ns" or (sql.has_nanoseconds and farthest < LAST_TICK / 2)
    return replace(times.type, unit="ns" if is_fine else "us")


def row_time(as_of: AsOf, query: Query) -> RowTime:
    """As in `transform`, a row from before the latest time fitted is encoded as of that time."""
    sql, timeline = query.sql, as_of.timeline
    own, latest = _ticks(as_of, query), tick_literal(as_of.latest, sql)
    ticks = query.define(sql("CASE WHEN t < latest THEN latest ELSE t END", t=own, latest=latest), once=True)
    cutoff = ticks
    if timeline.refresh and as_of.rows.times.type == FLOAT:
        cutoff = _last_float_multiple(ticks, float(timeline.refresh), query)
    elif timeline.refresh:
        cutoff = query.define(sql("t - (t % r + r) % r", t=ticks, r=timeline.refresh))

    def since_origin(tick: Sql) -> Sql:
        return query.define(
            sql("CAST(t - origin AS DOUBLE PRECISION)", t=tick, origin=tick_literal(timeline.origin, sql))
        )

    return RowTime(cutoff, since_origin(ticks), since_origin(cutoff))


def tick_literal(tick: Any, sql: Dialect) -> Sql:
    return sql.exact_double(tick) if isinstance(tick, float) else sql.literal(int(tick))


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
        number = query.define(sql.exact_number(x, pa.int64(), fail))
        ticks, needed = sql("CASE WHEN n = CAST(n AS BIGINT) THEN CAST(n AS BIGINT) END", n=number), "a whole number"
    else:
        ticks, needed = sql.ticks(x, type.name, bool(type.zone), type.unit, fail), "a time"
        if type.unit == "us" and type.name == "datetime" and (is_finer := sql.is_finer(x)) is not None:
            ticks = sql("CASE WHEN finer THEN NULL ELSE ticks END", finer=is_finer, ticks=ticks)
            needed = "a time in whole microseconds"
    fail = sql.fail(f"Column {name} must hold {needed} in every row, but holds ", x)
    return query.define(sql("COALESCE(ticks, fail)", ticks=ticks, fail=fail), once=True)


def _last_float_multiple(t: Sql, refresh: float, query: Query) -> Sql:
    """`t // refresh * refresh`. A rounded quotient can be one too many, as in 1.0 / 0.1.

    Only the exact product tells. Cut into halves, the factors multiply without rounding (Dekker's method).
    """
    sql, (fraction, exponent) = query.sql, math.frexp(refresh)
    high = math.ldexp(round(fraction * _HALF_OF_THE_BITS) / _HALF_OF_THE_BITS, exponent)
    r, r_high, r_low = map(sql.exact_double, (refresh, high, refresh - high))
    q = query.define(sql("FLOOR(t / r)", t=t, r=r))
    q_high = query.define(sql("FLOOR(q / half + 0.5) * half", q=q, half=_HALF_OF_THE_BITS))
    lost = "q_high * r_high - q * r + q_high * r_low + (q - q_high) * r_high + (q - q_high) * r_low"
    template = f"CASE WHEN q * r - t + ({lost}) > 0 THEN (q - 1) * r ELSE q * r END"
    multiple = query.define(sql(template, t=t, q=q, q_high=q_high, r=r, r_high=r_high, r_low=r_low), once=True)
    return query.define(sql.apply("minimum", multiple, t))
