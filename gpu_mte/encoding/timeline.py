"""Putting rows in order of time, and working out which earlier rows each may use."""

import math
from dataclasses import dataclass
from functools import cached_property

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.dealing import scramble
from gpu_mte.backends.protocol import Backend, Decay
from gpu_mte.data.column import DECIMAL, NANOSECONDS, Column
from gpu_mte.data.numbers import as_floats
from gpu_mte.encoding.settings import Span
from gpu_mte.errors import ColumnTypeError

MOST_HALF_LIVES = 100
"""How far all of history may fade. A mean does not change by fading further, but could round to 0/0."""


@dataclass(frozen=True)
class Timeline:
    """An order of rows. All other fields are in that order."""

    order: Array | None = None
    """None: the rows are in order already."""
    before: Array | None = None
    """How many rows from the start each row may use; None means all that precede it."""
    decay: Decay | None = None

    @cached_property
    def positions(self) -> Array | None:
        """Where each input row stands in the order."""
        if self.order is None:
            return None
        xp = namespace(self.order)
        positions = xp.empty(len(self.order), dtype="int32")
        positions[self.order] = xp.arange(len(self.order), dtype="int32")
        return positions

    def arrange(self, rows: Array | None) -> Array:
        return rows if self.order is None or rows is None else rows.take(self.order, axis=0)

    def restore(self, rows: Array) -> Array:
        return rows if self.positions is None else rows.take(self.positions, axis=0)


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
        return (self.ticks - self.ticks.max()) / (self._length(half_life, "half_life") / self.tick_length)

    def delay_in_ticks(self, delay: Span | None) -> float:
        length = 0 if delay is None else self._length(delay, "delay")
        return length if self.ticks.dtype.kind == "f" else math.ceil(-(-length // self.tick_length))

    def timeline(self, delay: Span | None, half_life: Span | None) -> Timeline:
        xp = namespace(self.ticks)
        is_sorted = bool((self.ticks[1:] >= self.ticks[:-1]).all())
        order = None if is_sorted else xp.argsort(self.ticks, kind="stable")
        ticks = self.ticks if order is None else self.ticks[order]
        before = first_of_run(ticks)
        if wait := self.delay_in_ticks(delay):
            span = ticks[-1].item() - ticks[0].item()
            waited = xp.searchsorted(ticks, ticks - min(wait, span + 1), side="right")
            before = xp.minimum(waited, xp.arange(len(ticks)) if before is None else before)
        if half_life is None:
            return Timeline(order, before)
        # Counting from the first row keeps later rows from touching earlier ones, even in rounding.
        ages = (ticks - ticks[0]) / (self._length(half_life, "half_life") / self.tick_length)
        return Timeline(order, before, Decay(ages, ages))

    def _length(self, span: Span, name: str) -> float:
        is_duration = self.kind not in ("number", "row order")
        if span.is_duration != is_duration and span.length:
            expected = "a duration, such as timedelta(days=7)" if is_duration else "a plain number"
            raise ColumnTypeError(f"{name} must be {expected}, because the time is of the kind '{self.kind}'.")
        return span.length


def first_of_run(ordered: Array) -> Array | None:
    """For each sorted value the position of the first that equals it, or None if all differ."""
    xp = namespace(ordered)
    is_new = xp.ones(len(ordered), dtype=bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    if bool(is_new.all()):
        return None
    return xp.flatnonzero(is_new).take(is_new.cumsum(dtype="int32") - 1)


def random_order(n_rows: int, seed: int, backend: Backend) -> Array:
    """A seeded permutation that is the same on every backend."""
    rows = backend.xp.arange(n_rows, dtype="int64")
    tagged = (scramble(scramble(rows) + seed) << 31) + rows
    tagged.sort()
    return tagged & (2**31 - 1)
