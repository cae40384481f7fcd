"""The times of rows and labels, and the rows that a state holds back until their labels are usable."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Backend, Response
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, NANOSECONDS, Column, ValueType, as_floats, to_numpy
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.targets import Target, TargetSpec
from gpu_mte.encoding.time_settings import Span, TimeRule
from gpu_mte.errors import ColumnTypeError, DataWarning, warn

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


@dataclass(frozen=True)
class TimedRows:
    times: Times
    weights: Array | None
    """What each row adds to the counts. Its labels have weights of their own."""
    targets: tuple[Target, ...]

    def __len__(self) -> int:
        return len(self.times.ticks)

    @classmethod
    def join(cls, a: "TimedRows", b: "TimedRows") -> "TimedRows":
        """Their targets must be alike."""
        xp = namespace(a.times.ticks)

        def join(ours: Array | None, theirs: Array | None) -> Array:
            """Only weights can be None on one side alone."""
            if ours is None and theirs is None:
                return None
            return xp.concatenate(
                [xp.ones(len(rows)) if part is None else part for part, rows in ((ours, a), (theirs, b))]
            )

        def join_targets(ours: Target, theirs: Target) -> Target:
            values, weights = map(join, ours.response[:2], theirs.response[:2])
            return Target(
                ours.spec, Response(values, weights, ours.response.n_classes), join(ours.strata, theirs.strata)
            )

        return cls(
            Times.join(a.times, b.times), join(a.weights, b.weights), tuple(map(join_targets, a.targets, b.targets))
        )

    def map(self, function: Callable[[Array], Array]) -> "TimedRows":
        def apply(part: Array | None) -> Array:
            return None if part is None else function(part)

        def apply_to(target: Target) -> Target:
            values, weights, n_classes = target.response
            return Target(target.spec, Response(apply(values), apply(weights), n_classes), apply(target.strata))

        return TimedRows(self.times.map(function), apply(self.weights), tuple(map(apply_to, self.targets)))


@dataclass(frozen=True)
class History:
    rule: TimeRule
    rows: TimedRows
    """The waiting rows: those not in the sums, since their labels are not usable yet. The latest row is one."""
    label_weights: tuple[float, ...]
    """For each target, the unfaded weight of the labels in the sums."""
    start: Clock
    """The earliest time fitted."""
    absent_strengths: tuple[float, ...] = ()
    """With "bayes": for each track, the strength in force for a class that is yet to appear."""
    newest_labels: tuple[float, ...] = ()
    """With "bayes" and a half-life: for each target, the `Clock.last` of its newest summed label. Not in format 2."""
    label_counts: tuple[tuple[float, float], ...] = ()
    """With "bayes": for each target, the rest of its `Tally`. Earlier files lack it, and count weights as they are."""

    def __reduce__(self) -> tuple[Any, ...]:
        return History, tuple(vars(self.map(to_host)).values())

    @classmethod
    def join(cls, a: "History", b: "History") -> "History":
        rows, first = TimedRows.join(a.rows, b.rows), min(a, b, key=lambda history: history.start.last)
        weights, newest = map(add, a.label_weights, b.label_weights), map(max, a.newest_labels, b.newest_labels)
        return replace(first, rows=rows, label_weights=tuple(weights), newest_labels=tuple(newest))

    @property
    def as_of(self) -> Clock:
        """The latest time fitted."""
        return self.rows.times.clock(self.rows.times.ticks.max().item())

    def scaled(self, factor: float) -> "History":
        """With every weight of a label multiplied by this."""
        factors = namespace(self.rows.times.ticks).full(len(self.rows), factor)
        rows = replace(self.rows, targets=tuple(target.scaled(factors) for target in self.rows.targets))
        weights, strengths = (tuple(factor * one for one in own) for own in (self.label_weights, self.absent_strengths))
        return replace(self, rows=rows, label_weights=weights, absent_strengths=strengths)

    def map(self, move: Callable[[Array], Array]) -> "History":
        return replace(self, rows=self.rows.map(move))


_FEWEST_ROWS = 10
_ROWS_SAMPLED = 1000
_FAR = 3
"""A time is far if it lies this many times the span of the others away from them."""
_LONG_WAIT = 10
"""In half-lives."""


def warn_of_far_time(times: Times) -> None:
    ticks, xp = times.ticks, namespace(times.ticks)
    if len(ticks) < _FEWEST_ROWS or times.type == ROW_ORDER:
        return
    sample = ticks[:: max(1, len(ticks) // _ROWS_SAMPLED)]
    earliest, latest, *others = to_host(xp.concatenate([ticks.min()[None], ticks.max()[None], sample])).tolist()
    skipped = 1 + len(others) // 200
    usual = sorted(others)[skipped:-skipped]
    span = usual[-1] - usual[0]
    for far, gap in ((latest, latest - usual[-1]), (earliest, usual[0] - earliest)):
        if gap > _FAR * span > 0 and len(set(usual)) >= _FEWEST_ROWS // 2:
            warn(
                f"{times.name!r} has the time {times.value(far)}, far from nearly all others, which run from "
                f"{times.value(usual[0])} to {times.value(usual[-1])}. If it is mistyped, correct or drop that row: "
                "one late time fades all other rows to nothing.",
                DataWarning,
            )
            return


def warn_of_long_wait(times: Times, n_rows: int, rule: TimeRule, settings: Settings, is_labelled: Array | None) -> None:
    """`is_labelled` flags the rows whose target counts, or is None for all."""
    if not settings.half_lives or settings.smooth == 0:
        return
    wait, cause = times.whole_ticks(rule.delay, "delay"), f"delay={rule.delay}"
    if times.label_ticks is not None:
        waits = times.label_ticks - times.ticks
        waits = waits if is_labelled is None else waits[is_labelled]
        if len(waits) and (shortest := waits.min().item()) > wait:
            wait, cause = shortest, f"the wait for {rule.label_time!r}"
    half_life = min(settings.half_lives, key=lambda span: span.length)
    age = wait * times.half_lives_per_tick(half_life)
    if age >= _LONG_WAIT and n_rows * 2.0**-age < 1:
        warn(
            f"With {cause}, a label is at least {age:,.0f} times half_life={half_life} old when it is first "
            "usable. So no label counts, and every row gets the prior. Lengthen the half-life.",
            DataWarning,
        )


def warn_of_rows_without_past(settings: Settings, targets: Sequence[TargetSpec]) -> None:
    """Classes start from equal shares, but amounts have no such neutral value."""
    if settings.prior is None and settings.reads_target and any(spec.type == "continuous" for spec in targets):
        warn(
            "The first rows in time have no earlier label to go by, so their encodings are NaN. Set prior to a "
            "value that was expected beforehand, or leave those rows out of the model's training.",
            DataWarning,
        )
