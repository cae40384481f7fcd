"""A part of a datetime, such as its hour, as a category."""

import datetime as dt
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, NANOSECONDS, Column, ValueType, require_same_kind
from gpu_mte.data.frames import read_column
from gpu_mte.encoding.keys.base import Calibration, SingleKey
from gpu_mte.errors import ColumnTypeError
from gpu_mte.limits import require_option

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_PYTHONS_RANGE = np.array(["0001-01-03", "9999-12-29"], "M8[s]").astype("int64").tolist()

# For each part: how to take it from an Arrow array, and from one datetime.
_PARTS: dict[str, tuple[Callable[[Any], Any], Callable[[dt.datetime], Any]]] = {
    "hour": (pc.hour, lambda moment: moment.hour),
    "weekday": (pc.day_of_week, lambda moment: moment.weekday()),
    "day": (pc.day, lambda moment: moment.day),
    "week": (pc.iso_week, lambda moment: moment.isocalendar()[1]),
    "month": (pc.month, lambda moment: moment.month),
    "year": (pc.year, lambda moment: moment.year),
    "date": (lambda moments: moments.cast(pa.date32()), lambda moment: moment.date()),
}


@dataclass(frozen=True)
class DatePart(SingleKey):
    """A key that takes one part of a column of datetimes. Its output is named like `at_hour`.

    Parameters
    ----------
    column : name or position
    part : "hour", "weekday", "day", "week", "month", "year" or "date"
        In the time zone that the column has when fitted. Monday is weekday 0, and weeks are those of ISO 8601.
    """

    part: str

    kind = "date_part"

    def __post_init__(self) -> None:
        require_option(f"The part of column {self.column!r}", self.part, tuple(_PARTS))

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return f"{labels[self.column]}_{self.part}"

    def calibrate(self, sample: Column, backend: Backend) -> Calibration:
        """The time zone, so that one instant has one category in whichever zone it is served."""
        return () if sample.type == EMPTY else (sample.type.zone,)

    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Column:
        if column.type == EMPTY:
            return column
        if column.type.name != "datetime":
            raise ColumnTypeError(
                f"DatePart needs dates or datetimes, but column {column.name!r} holds {column.type}. Parse it first."
            )
        zone = calibration[0] if calibration else column.type.zone
        require_same_kind(column.name, ValueType("datetime", column.type.unit, zone), column.type)
        # The calendar is asked once for each distinct hour, or minute in a zone, whose clocks may move by less.
        tick = NANOSECONDS[column.type.unit]
        step = max(tick, (60 if zone else 3600) * 10**9)
        codes, steps = backend.factorize(backend.asarray(column.decoded().values) // (step // tick))
        seconds = to_host(steps) * (step // 10**9)
        on_the_wall = pa.array(seconds + utc_offsets(seconds, zone) if zone else seconds).cast(pa.timestamp("s"))
        parts = read_column(_PARTS[self.part][0](on_the_wall), column.name)
        return Column(column.name, parts.type, backend.asarray(parts.values), column.missing, codes - FIRST)

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        if not isinstance(value, dt.datetime) or not calibration or bool(calibration[0]) != bool(value.tzinfo):
            return NotImplemented
        return _PARTS[self.part][1](value.astimezone(time_zone(calibration[0])) if value.tzinfo else value)


@cache
def time_zone(name: str) -> dt.tzinfo:
    """From a name such as "Europe/Oslo" or "+05:30"."""
    return (name[0] in "+-" and dt.datetime.strptime(name, "%z").tzinfo) or ZoneInfo(name)


def utc_offsets(seconds: Array, zone: str) -> Array:
    """In seconds, at each of these Unix times. Arrow and pytz would know no summer time after 2037."""
    clocks = time_zone(zone)

    def at(moments: Array) -> Array:
        instants = (_EPOCH + dt.timedelta(0, second) for second in moments.clip(*_PYTHONS_RANGE).tolist())
        offsets = (instant.astimezone(clocks).utcoffset() or dt.timedelta() for instant in instants)
        return np.array([offset.total_seconds() for offset in offsets], "int64")

    days, positions = np.unique(seconds // 86_400, return_inverse=True)
    midnights = np.union1d(days, days + 1)
    at_midnight, starts = at(midnights * 86_400), np.searchsorted(midnights, days)[positions]
    offsets, next_day = at_midnight[starts], at_midnight[starts + 1]
    offsets[offsets != next_day] = at(seconds[offsets != next_day])
    return offsets
