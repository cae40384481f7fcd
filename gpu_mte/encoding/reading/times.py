"""The time of each row and of its label, and lengths of time in their unit."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, NANOSECONDS, Column, ValueType, to_numpy
from gpu_mte.data.numbers import as_floats
from gpu_mte.encoding.time_settings import Span
from gpu_mte.errors import ColumnTypeError

ROW_ORDER = ValueType("row order")
LAST_TICK = 2**63 - 1


@dataclass(frozen=True)
class Clock:
    """The time as of which sums are weighed: that of the latest row in them."""

    kind: str
    """"row order", or the kind of the time column."""
    last: float
    """A row count, a number, or nanoseconds."""

    @property
    def second(self) -> int:
        """What a difference of `last` is divided by, to be shown in seconds if it is a duration."""
        return 1 if self.kind in ("number", ROW_ORDER.kind) else 10**9


@dataclass(frozen=True)
class Times:
    name: Hashable
    type: ValueType
    ticks: Array
    """int64 counts of the type's unit, or float64."""
    label_ticks: Array | None = None
    """When each row's target became known, in the same unit."""

    @classmethod
    def read(cls, column: Column, backend: Backend) -> "Times":
        if column.missing is not None:
            raise ValueError(f"{column.name!r} has missing values. Every row needs a time: fill or drop those rows.")
        if column.type.kind != "number" and not column.type.unit:
            raise ColumnTypeError(
                f"{column.name!r} must hold numbers or datetimes, but holds {column.type}. Parse it first."
            )
        if column.type in (DECIMAL, FLOAT):
            ticks = as_floats(column, backend)
            if not bool(backend.xp.isfinite(ticks).all()):
                raise ValueError(f"{column.name!r} has infinite values. Give every row a finite time.")
            return cls(column.name, FLOAT, ticks)
        ticks = backend.asarray(column.decoded().values).astype("int64", copy=False)
        if column.type.name == "uint64" and int(ticks.min()) < 0:
            raise ValueError(f"{column.name!r} has times past 2**63. Subtract the earliest from all of them.")
        return cls(column.name, column.type if column.type.unit else INTEGER, ticks)

    @classmethod
    def of_row_order(cls, n_rows: int, backend: Backend) -> "Times":
        return cls("row order", ROW_ORDER, backend.xp.arange(1, n_rows + 1, dtype="int64"))

    @classmethod
    def join(cls, a: "Times", b: "Times") -> "Times":
        a, b = in_one_unit(a, b)
        concatenate = namespace(a.ticks).concatenate
        label_ticks = None if a.label_ticks is None else concatenate([a.label_ticks, b.label_ticks])
        return replace(a, ticks=concatenate([a.ticks, b.ticks]), label_ticks=label_ticks)

    @property
    def tick_length(self) -> int:
        """In nanoseconds, for datetimes and durations."""
        return NANOSECONDS.get(self.type.unit, 1)

    @property
    def tick_in_seconds(self) -> float:
        """1 for numbers."""
        return self.tick_length / 10**9 if self.type.unit else 1.0

    def map(self, function: Callable[[Array], Array]) -> "Times":
        label_ticks = None if self.label_ticks is None else function(self.label_ticks)
        return replace(self, ticks=function(self.ticks), label_ticks=label_ticks)

    def with_labels(self, column: Column, is_needed: Array | None, backend: Backend) -> "Times":
        """A row whose target does not count, `is_needed` False, may lack a label time."""
        xp, gaps = backend.xp, None if column.missing is None else backend.asarray(column.missing)
        if gaps is not None and (is_needed is None or bool((gaps & is_needed).any())):
            raise ValueError(
                f"{column.name!r} is missing in rows that have a target. Give those a label time, or make their "
                "target missing too."
            )
        if column.type == EMPTY:
            return replace(self, label_ticks=self.ticks)
        own, labels = in_one_unit(self, Times.read(replace(column, missing=None), backend))
        label_ticks = labels.ticks if gaps is None else xp.where(gaps, own.ticks, labels.ticks)
        if len(early := xp.flatnonzero(label_ticks < own.ticks)):
            row = int(early[0])
            raise ValueError(
                f"{column.name!r} is before {self.name!r} in {len(early):,} rows, first in row {row}: "
                f"{own.value(label_ticks[row].item())} against {own.value(own.ticks[row].item())}. A target cannot "
                "be known before its row. Check that both columns have one time zone and unit."
            )
        return replace(own, label_ticks=label_ticks)

    def fine_enough_for(self, refresh: Span | None) -> "Times":
        """In a unit in which every multiple of `refresh` is exact."""
        if refresh is None or self.length(refresh, "refresh") % self.tick_length == 0:
            return self
        if self.type == ROW_ORDER:
            raise ValueError(f"refresh must be a whole number of rows, since row order is time, got {refresh}.")
        if not self.type.unit:
            return self.converted(FLOAT)
        unit = next(unit for unit, length in NANOSECONDS.items() if refresh.length % length == 0)
        return self.converted(replace(self.type, unit=unit))

    def converted(self, type: ValueType) -> "Times":
        """To floats, or to a unit that is no coarser."""
        if type == self.type:
            return self
        if type == FLOAT:
            return replace(self.map(lambda ticks: ticks.astype("float64")), type=type)
        factor = self.tick_length // NANOSECONDS[type.unit]
        for ticks in (self.ticks, self.label_ticks):
            if ticks is not None and int(abs(ticks).max()) > LAST_TICK // factor:
                raise ValueError(
                    f"{self.name!r} has the time {self.value(ticks[abs(ticks).argmax()].item())}, which cannot be "
                    f"compared with times in {type.unit}. Correct it, or convert all times to one unit."
                )
        return replace(self.map(lambda ticks: ticks * factor), type=type)

    def length(self, span: Span, name: str) -> float:
        """Of a parameter called `name`, after checking that it suits these times."""
        if span.is_duration != bool(self.type.unit):
            expected = "a duration, such as timedelta(days=7)" if self.type.unit else "a plain number"
            raise ColumnTypeError(
                f"{name} must be {expected}, because the time {self.name!r} is of the kind '{self.type.kind}'."
            )
        return span.length

    def whole_ticks(self, span: Span | None, name: str) -> Any:
        """A length in the type of `ticks`, rounded up."""
        length = 0 if span is None else self.length(span, name)
        return length if self.type == FLOAT else min(math.ceil(-(-length // self.tick_length)), LAST_TICK)

    def half_lives_per_tick(self, half_life: Span) -> float:
        return self.tick_length / self.length(half_life, "half_life")

    def clock(self, tick: float) -> Clock:
        return Clock(self.type.kind, tick * self.tick_length)

    def tick(self, clock: Clock) -> Any:
        """The reverse of `clock`."""
        return clock.last if self.type == FLOAT else int(clock.last) // self.tick_length

    def value(self, tick: float) -> Any:
        """As a user would expect it: a number or a datetime."""
        return to_numpy(self.type, np.array([tick]))[0] if self.type.unit else tick


def common_type(*times: Times) -> ValueType:
    first = times[0]
    for other in times:
        if other.type.kind != first.type.kind:
            before = "before" if other.name == first.name else f"in {first.name!r}"
            raise ColumnTypeError(
                f"{other.name!r} holds times of the kind '{other.type.kind}', but they were of the kind "
                f"'{first.type.kind}' {before}. Convert it so that both are of one kind."
            )
    if first.type.unit:
        return replace(first.type, unit=min(times, key=lambda other: other.tick_length).type.unit)
    return FLOAT if any(other.type == FLOAT for other in times) else first.type


def in_one_unit(*times: Times) -> Sequence[Times]:
    type = common_type(*times)
    return [other.converted(type) for other in times]
