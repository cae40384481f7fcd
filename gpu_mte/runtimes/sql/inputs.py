"""From the columns of the user's table to a row's categories, its numbers and its time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, to_host
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, ValueType
from gpu_mte.data.vocabulary import convert
from gpu_mte.encoding.as_of import TOO_EARLY, AsOf, RowTimes
from gpu_mte.encoding.keys.base import ColumnKey, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.date_part import DatePart, utc_offsets
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import LAST_TICK, History
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.dialect import SQLITE_SECONDS, ZONED, Dialect, Sql
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.trace import Number

_ZONE_DAYS = np.arange("1900", "2101", dtype="M8[D]").astype("M8[s]").view("int64")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_HALF_OF_THE_BITS = 2.0**26


class Input:
    """A column of the user's table. Calling it fills in a template, with the column as `x`."""

    def __init__(self, label: str, query: Query) -> None:
        self.label, self.query, self.sql, self._x = label, query, query.sql, query.read(label)

    def __call__(self, template: str, **operands: Any) -> Sql:
        return self.sql(template, x=self._x, **operands)

    def fail(self, message: str) -> Sql:
        """Stops the query at a row that needs it, and quotes the start of the row's value."""
        text = self("message || COALESCE(SUBSTR(CAST(x AS TEXT), 1, 80), 'NULL')", message=message)
        return self.sql(self.sql.stop, message=text)

    def read(self, kind: str, template: str, **operands: Any) -> Sql:
        """An engine would convert a column of another kind, and so lose zeros or zones. `transform` refuses it."""
        is_other, stop = self.sql.other_kinds[kind], self.sql.typed_stops.get(kind, "stop")
        fail = self.fail(f"Column {self.label} must hold the kind of value that it was fitted on ({kind}), but holds ")
        return self(f"CASE WHEN x IS NOT NULL AND ({is_other}) THEN {stop} ELSE {template} END", stop=fail, **operands)

    def tidy(self, spellings: Mapping[str, str]) -> None:
        """From now on the column is read as `Tidying` describes it."""
        sql, define = self.sql, self.query.define
        text = sql("(REPLACE(x, hard, ' '))", x=self.read("text", sql.as_text), hard="\xa0")
        self._x = define(sql(f"NULLIF(TRIM({sql.composed}, spaces), '')", x=text, spaces=_SPACES))
        spellings = {form: own for form, own in spellings.items() if sql.has_nul_in_text or "\0" not in own}
        if not spellings:
            return
        form = define(self("LOWER(SUBSTR(x, 1, LENGTH(x) - CASE WHEN x LIKE '%.' THEN 1 ELSE 0 END))"))
        # A whole number loses its leading zeros and a fraction of zeros.
        digits = "COALESCE(NULLIF(LTRIM(SUBSTR(x, 1, LENGTH(x) - LENGTH(rest)), '0'), ''), '0')"
        template = f"CASE WHEN rest <> x AND (rest = '' OR RTRIM(rest, '0') = '.') THEN {digits} ELSE x END"
        form = define(sql(template, x=form, rest=sql("LTRIM(x, '0123456789')", x=form)))
        forms, known = (pa.array(list(own), pa.large_string()) for own in (spellings, spellings.values()))
        (found,) = self.query.join(f"{self.label} spellings", {"form": (forms, form)}, [known])
        self._x = define(self("COALESCE(found, x)", found=found))

    def categories(self, key: SingleKey, state: State) -> tuple[pa.Array, Sql]:
        """The key's categories as a table holds them, and that of a row.

        They are in the vocabulary's order, with null for one that no column of this engine can hold.
        """
        vocabulary, calibration = state.codebooks[key], state.schema.calibrations.get(key, ())
        values = to_host(vocabulary.values)
        if not len(values):
            return pa.array([], pa.int64()), self.sql.literal(0)
        if isinstance(key, ColumnKey):
            return self._values(vocabulary.type, values)
        if isinstance(key, Bins):
            return pa.array(np.searchsorted(calibration, values, side="right")), self._bin_number(calibration)
        if isinstance(key, DatePart):
            return pa.array(values.astype("int64")), self._date_part(key.part, calibration[0])
        raise ExportError(f"{key!r} cannot be written in SQL. Compute its categories as a column, and encode that.")

    def number(self, term: Number) -> Sql:
        """A double, or NULL for a missing value."""
        if term.kind in ("number", EMPTY.kind):
            double = self(f"CASE WHEN NOT ({self.sql.is_missing}) THEN d END", d=self._double())
        else:
            double = self("CAST(t AS DOUBLE PRECISION) / 1000000", t=self._ticks(term.kind, "us"))
        if term.is_finite:
            double, fail = self.query.define(double), self.fail(f"Column {self.label} has infinite values: ")
            double = self("CASE WHEN ABS(d) = endless THEN fail ELSE d END", d=double, endless=math.inf, fail=fail)
        return self.query.define(double)

    def row_times(self, as_of: AsOf) -> RowTimes:
        define, timeline, early = self.query.define, as_of.timeline, as_of.latest
        if timeline.rule.earlier == "error":
            message = f"Column {self.label} is before as_of_, {as_of.rows.times.value(as_of.latest)}, in some rows."
            early = self.fail(f"{message} {TOO_EARLY} One holds ")
        own = self._time(as_of.rows.times.type)
        cutoff = ticks = define(self("CASE WHEN t < last THEN early ELSE t END", t=own, last=as_of.latest, early=early))
        if timeline.refresh and as_of.rows.times.type == FLOAT:
            cutoff = _last_float_multiple(ticks, float(timeline.refresh), self.query)
        elif timeline.refresh:
            cutoff = define(self("t - (t % r + r) % r", t=ticks, r=timeline.refresh))
        since_origin = "CAST(t - origin AS DOUBLE PRECISION)"
        return RowTimes(cutoff, *(define(self(since_origin, t=t, origin=timeline.origin)) for t in (cutoff, ticks)))

    def _values(self, type: ValueType, values: Any) -> tuple[pa.Array, Sql]:
        sql = self.sql
        if type.name in ("text", "uuid"):
            values = values if sql.has_nul_in_text else pc.if_else(pc.match_substring(values, "\0"), None, values)
            return values, self.read("text", sql.as_text)
        if type.name == "bytes":
            return values, self.read("bytes", "x")
        if type.name == "bool":
            return pa.array(values.astype("int64")), self.read("number", sql.as_boolean)
        if type == FLOAT:
            double = self._double(values)
            if (np.isfinite(values) & (np.abs(values) >= 2**53)).any():
                double = self(f"CASE WHEN {sql.is_rounded} THEN NULL ELSE d END", d=double)
            return pa.array(values.astype("float64")), double
        if type.kind == "number":
            return self._exact_numbers(type, values)
        if type.unit:
            counts, are_whole = convert(values, type, ValueType(type.name, "us"))
            if are_whole.all():
                return pa.array(counts), self._exact_ticks(replace(type, unit="us"))
            if type.unit == "ns" and sql.has_nanoseconds:
                return pa.array(values), self._exact_ticks(type)
        raise self._no_type("times that are no whole microseconds" if type.unit else f"{type.kind} values")

    def _exact_numbers(self, type: ValueType, values: Any) -> tuple[pa.Array, Sql]:
        whole, are_exact = convert(values, type, INTEGER)
        if are_exact.all():
            return pa.array(whole.astype("int64")), self.read("number", self.sql.as_integer)
        if not self.sql.has_decimals:
            raise self._no_type("decimals or integers past 2**63")
        decimals = [Decimal(value) for value in (values.to_pylist() if type == DECIMAL else values.tolist())]
        are_short = all(value.is_finite() and len(f"{value:f}") < 38 for value in decimals)
        if not are_short or (numbers := pa.array(decimals)).type.precision > 38:
            raise self._no_type("numbers of that many digits")
        return numbers, self.read("number", self.sql.as_decimal.format(type=self.sql.column_type(numbers.type)))

    def _double(self, fitted: Array = ()) -> Sql:
        """psycopg gives the `real` 0.1 as 0.1, and Arrow as 0.10000000149. The fitted values show which it was."""
        with np.errstate(over="ignore"):
            singles = np.array(fitted, "float32")[np.array(fitted, "float32") == np.array(fitted, "float64")]
        was_float32 = any(float(str(single)) != float(single) for single in singles[:: 1 + len(singles) // 1000])
        return self.query.define(self.read("number", self.sql.as_double, was_float32=was_float32))

    def _ticks(self, kind: str, unit: str) -> Sql:
        if kind not in self.sql.other_kinds:
            raise self._no_type(f"{kind} values")
        return self.read(kind, self.sql.ticks(kind, unit))

    def _exact_ticks(self, type: ValueType) -> Sql:
        """NULL for a time that the type's unit would round."""
        ticks, may_round = self._ticks(type.kind, type.unit), type.unit == "us" and type.name == "datetime"
        return self(f"CASE WHEN {self.sql.is_finer} THEN NULL ELSE ticks END", ticks=ticks) if may_round else ticks

    def _time(self, type: ValueType) -> Sql:
        """A time that is missing, or that the type would round, stops the query."""
        if type == FLOAT:
            ticks = self("CASE WHEN ABS(d) < endless THEN d END", d=self._double(), endless=math.inf)
            needed = "a finite time"
        elif type == INTEGER:
            whole = self.query.define(self.read("number", self.sql.as_integer))
            ticks = self("CASE WHEN n = CAST(n AS BIGINT) THEN CAST(n AS BIGINT) END", n=whole)
            needed = "a whole number"
        else:
            ticks, needed = self._exact_ticks(type), "a time" + " in whole microseconds" * (type.unit == "us")
        fail = self.fail(f"Column {self.label} must hold {needed} in every row, but holds ")
        return self.query.define(self("COALESCE(ticks, fail)", ticks=ticks, fail=fail))

    def _bin_number(self, edges: Sequence[float]) -> Sql:
        double = self._double(edges)

        def halve(low: int, high: int) -> Any:
            if low == high:
                return low
            middle = (low + high) // 2
            choices = {"below": halve(low, middle), "above": halve(middle + 1, high)}
            return self("CASE WHEN d < edge THEN below ELSE above END", d=double, edge=edges[middle], **choices)

        return self(f"CASE WHEN NOT ({self.sql.is_missing}) THEN n END", n=halve(0, len(edges)))

    def _date_part(self, part: str, zone: str) -> Sql:
        kind = ZONED if zone else "datetime"
        if not self.sql.has_zones:
            clock = self.query.define(self.read(kind, SQLITE_SECONDS))
            clock = self("t + seconds", t=clock, seconds=self._offset(clock, zone)) if zone else clock
        elif zone.startswith(("+", "-")):  # In SQL the sign of such a zone would mean the opposite.
            clock = self("(x AT TIME ZONE 'UTC') + seconds * INTERVAL '1 second'", seconds=self._offset(None, zone))
        else:
            clock = self("x AT TIME ZONE place" if zone else "CAST(x AS TIMESTAMP)", place=self.sql.zone_prefix + zone)
        return self.read(kind, "CAST(part AS BIGINT)", part=self.sql(self.sql.date_parts[part], x=clock))

    def _offset(self, seconds: Sql, zone: str) -> Any:
        """From UTC, at these seconds since 1970. Each change of the clocks is found by halving its day."""
        daily = utc_offsets(_ZONE_DAYS, zone)
        if not len(changes := np.flatnonzero(np.diff(daily))):
            return int(daily[0])
        before, after = _ZONE_DAYS[changes], _ZONE_DAYS[changes + 1]
        while (after - before > 1).any():
            middle = (before + after) // 2
            is_before = utc_offsets(middle, zone) == daily[changes]
            before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
        index = {"since": (np.append(_ZONE_DAYS[0], after), seconds)}
        (offset,) = self.query.join(zone, index, [daily[np.append(0, changes + 1)]])
        fail = self.fail(f"The query knows the clocks of {zone} from 1900 to 2100 only, but {self.label} holds ")
        template = f"CASE WHEN t < {_ZONE_DAYS[0]} OR t >= {_ZONE_DAYS[-1]} THEN fail ELSE own END"
        return self(template, t=seconds, fail=fail, own=offset)

    def _no_type(self, what: str) -> ExportError:
        return ExportError(
            f"Column {self.label!r} holds {what}, for which {self.sql.title} has no exact type. Convert it to text or "
            "to numbers, there and before the fit."
        )


def type_for(history: History, sql: Dialect) -> ValueType:
    """The finest type of time that holds the state's exactly, since the query cannot know that of the column."""
    times = history.rows.times
    ticks = [own for own in (times.ticks, times.label_ticks) if own is not None]
    farthest = max(abs(history.start.last), *(float(np.abs(own).max()) * times.tick_length for own in ticks))
    if not times.type.unit:
        return FLOAT if farthest < 2**52 else times.type
    is_fine = times.type.unit == "ns" or (sql.has_nanoseconds and farthest < LAST_TICK / 2)
    return replace(times.type, unit="ns" if is_fine else "us")


def _last_float_multiple(t: Sql, r: float, query: Query) -> Sql:
    """`t // r * r`, and at most `t`. A rounded quotient can be one too many, as in 1.0 / 0.1.

    Only the exact product tells. Cut into halves, the factors multiply without rounding (Dekker's method).
    """
    sql, (fraction, exponent) = query.sql, math.frexp(r)
    r_high = math.ldexp(round(fraction * _HALF_OF_THE_BITS) / _HALF_OF_THE_BITS, exponent)
    q = query.define(sql("FLOOR(t / r)", t=t, r=r))
    q_high = query.define(sql("FLOOR(q / half + 0.5) * half", q=q, half=_HALF_OF_THE_BITS))
    lost = "q_high * r_high - q * r + q_high * r_low + (q - q_high) * r_high + (q - q_high) * r_low"
    template = f"CASE WHEN q * r - t + ({lost}) > 0 THEN (q - 1) * r ELSE q * r END"
    multiple = query.define(sql(template, t=t, q=q, q_high=q_high, r=r, r_high=r_high, r_low=r - r_high))
    return query.define(sql("CASE WHEN multiple > t THEN t ELSE multiple END", multiple=multiple, t=t))
