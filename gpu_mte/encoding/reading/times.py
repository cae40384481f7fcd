"""The time of each row, and lengths of time in its unit."""

import math
from dataclasses import dataclass
from functools import cached_property

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.column import DECIMAL, NANOSECONDS, Column
from gpu_mte.data.numbers import as_floats
from gpu_mte.encoding.settings import Span
from gpu_mte.errors import ColumnTypeError


@dataclass(frozen=True)
class Clock:
    """The time as of which history is weighed."""

    kind: str
    """"row order", or the kind of the time column."""
    last: float
    """A row count, a number, or nanoseconds."""


@dataclass(frozen=True)
class Times:
    ticks: Array
    """int64 or float64."""
    kind: str
    tick_length: int = 1
    """In nanoseconds, for datetimes and durations."""

    @classmethod
    def read(cls, column: Column | None, n_rows: int, backend: Backend) -> "Times":
        """The time column, or row order without one."""
        if column is None:
            return cls(backend.xp.arange(1, n_rows + 1, dtype="int64"), "row order")
        if column.missing is not None:
            raise ValueError(f"{column.name!r} has missing values. Every row needs a time: fill or drop those rows.")
        if column.type.kind != "number" and not column.type.unit:
            raise ColumnTypeError(
                f"{column.name!r} must hold numbers or datetimes, but holds {column.type}. Parse it first."
            )
        if column.type == DECIMAL or column.type.name == "float64":
            ticks = as_floats(column, backend)
            if not bool(backend.xp.isfinite(ticks).all()):
                raise ValueError(f"{column.name!r} has infinite values. Give every row a finite time.")
            return cls(ticks, "number")
        ticks = backend.asarray(column.decoded().values).astype("int64", copy=False)
        if column.type.name == "uint64" and int(ticks.min()) < 0:
            raise ValueError(f"{column.name!r} has times past 2**63. Subtract the earliest from all of them.")
        return cls(ticks, column.type.kind, NANOSECONDS.get(column.type.unit, 1))

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.kind, self.ticks.max().item() * self.tick_length)

    def in_half_lives(self, half_life: Span) -> Array:
        """Each row's time, with the last at 0."""
        return (self.ticks - self.ticks.max()) / self.half_life_in_ticks(half_life)

    def half_life_in_ticks(self, half_life: Span) -> float:
        return self._length(half_life, "half_life") / self.tick_length

    def delay_in_ticks(self, delay: Span | None) -> float:
        length = 0 if delay is None else self._length(delay, "delay")
        return length if self.ticks.dtype.kind == "f" else math.ceil(-(-length // self.tick_length))

    def _length(self, span: Span, name: str) -> float:
        is_duration = self.kind not in ("number", "row order")
        if span.is_duration != is_duration and span.length:
            expected = "a duration, such as timedelta(days=7)" if is_duration else "a plain number"
            raise ColumnTypeError(f"{name} must be {expected}, because the time is of the kind '{self.kind}'.")
        return span.length
