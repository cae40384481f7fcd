"""A part of a datetime, such as its hour, as a category."""

import datetime as dt
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, NANOSECONDS, Column, ValueType, require_same_kind
from gpu_mte.data.frames import read_column
from gpu_mte.encoding.keys.base import Calibration, SingleKey
from gpu_mte.errors import ColumnTypeError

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
    calibrates = True

    def __post_init__(self) -> None:
        if not isinstance(self.part, str) or self.part not in _PARTS:
            raise ValueError(f"The part of column {self.column!r} must be one of {tuple(_PARTS)}, got {self.part!r}.")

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
        moments = pa.array(to_host(steps) * (step // 10**9)).cast(pa.timestamp("s", zone or None))
        parts = read_column(_PARTS[self.part][0](pc.local_timestamp(moments)), column.name)
        return Column(column.name, parts.type, backend.asarray(parts.values), column.missing, codes - FIRST)

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        if not isinstance(value, dt.datetime) or not calibration or bool(calibration[0]) != bool(value.tzinfo):
            return NotImplemented
        return _PARTS[self.part][1](value.astimezone(_zone(calibration[0])) if value.tzinfo else value)


@cache
def _zone(name: str) -> Any:
    return pa.scalar(0, pa.timestamp("s", name)).as_py().tzinfo
