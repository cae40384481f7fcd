"""The times of rows and labels, and the rows that a state holds back until their labels are usable."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import add
from typing import Any, NamedTuple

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
CHECKPOINTS = np.array([4.0**power for power in range(2, 32)]) - 1e-6
"""The "bayes" strength is estimated afresh when the usable labels count for each of these numbers of rows."""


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

    @property
    def tick_length(self) -> int:
        """In nanoseconds, for datetimes and durations."""
        return NANOSECONDS.get(self.type.unit, 1)

    @property
    def tick_in_seconds(self) -> float:
        """1 for numbers."""
        return self.tick_length / 10**9 if self.type.unit else 1.0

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
        factor = 1.0 if type == FLOAT else self.tick_length // NANOSECONDS[type.unit]

        def convert(ticks: Array | None) -> Array:
            if ticks is not None and type != FLOAT and int(abs(ticks).max()) > LAST_TICK // factor:
                raise ValueError(
                    f"{self.name!r} has the time {self.value(ticks[abs(ticks).argmax()].item())}, which cannot be "
                    f"compared with times in {type.unit}. Correct it, or convert all times to one unit."
                )
            return None if ticks is None else ticks * factor

        return Times(self.name, type, convert(self.ticks), convert(self.label_ticks))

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

    def rates(self, settings: Settings) -> list[float]:
        """Half-lives per tick, or a single 0 for no fading."""
        return [self.tick_length / self.length(half_life, "half_life") for half_life in settings.half_lives] or [0.0]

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

    @property
    def arrays(self) -> list[Array | None]:
        by_target = [(own.response.values, own.response.weights, own.strata) for own in self.targets]
        return [self.times.ticks, self.times.label_ticks, self.weights, *chain(*by_target)]

    def with_arrays(self, arrays: Iterable[Array | None]) -> "TimedRows":
        take = iter(arrays).__next__
        times, weights = replace(self.times, ticks=take(), label_ticks=take()), take()
        targets = [Target(own.spec, Response(take(), take(), own.response.n_classes), take()) for own in self.targets]
        return TimedRows(times, weights, tuple(targets))

    def map(self, function: Callable[[Array], Array]) -> "TimedRows":
        return self.with_arrays(None if part is None else function(part) for part in self.arrays)

    def followed_by(self, other: "TimedRows") -> "TimedRows":
        """Their targets must be alike."""
        xp, (our_times, their_times) = namespace(self.times.ticks), in_one_unit(self.times, other.times)
        a, b = replace(self, times=our_times), replace(other, times=their_times)

        def join(ours: Array | None, theirs: Array | None) -> Array:
            """Only weights can be None on one side alone."""
            if ours is None and theirs is None:
                return None
            return xp.append(xp.ones(len(a)) if ours is None else ours, xp.ones(len(b)) if theirs is None else theirs)

        return a.with_arrays(map(join, a.arrays, b.arrays))


class Tally(NamedTuple):
    """One target's labels so far, unfaded. Under "bayes" they count as rows while all their weights are whole.

    From the first fraction on, a row divides the weights of the labels that it may use by their mean, its *unit*. The
    sums keep the weights as given, so no later weight reaches the row.
    """

    weight: float = 0.0
    n_labels: float = 0.0
    n_fractions: float = 0.0
    """Minus infinity where weights always count as they are."""

    @classmethod
    def of(cls, weights: Array | None, n_rows: int) -> "Tally":
        if weights is None:
            return cls(n_rows, n_rows)
        return cls(float(weights.sum()), int((weights > 0).sum()), int(_is_fraction(weights).sum()))

    @property
    def unit(self) -> float:
        return self.weight / self.n_labels if self.n_fractions > 0 else 1.0

    def first_relative_stop(self, weights: Array | None) -> float:
        """How many further labels of these weights it takes until there is a fraction."""
        if self.n_fractions or weights is None:
            return 0 if self.n_fractions > 0 else math.inf
        is_fraction = _is_fraction(weights)
        return int(is_fraction.argmax()) + 1 if is_fraction.any() else math.inf

    def units(self, labels: Response) -> Array | None:
        """The `unit` after 0, 1, 2... of these further labels, or None if it stays 1."""
        if (turn := self.first_relative_stop(labels.weights)) == math.inf:
            return None
        xp = namespace(labels.values)
        weights = xp.append(xp.zeros(1), xp.ones(len(labels.values)) if labels.weights is None else labels.weights)
        units = (self.weight + weights.cumsum()) / xp.maximum(self.n_labels + (weights > 0).cumsum(), 1)
        units[: int(turn)] = 1
        return units

    def passes_checkpoint(self, later: "Tally") -> bool:
        """Whether one may lie between these labels and a tally of more."""
        by_weight, by_count = np.diff(np.searchsorted(CHECKPOINTS, [self[:2], later[:2]]), axis=0)[0]
        return bool((by_weight and self.n_fractions <= 0) or (by_count and later.n_fractions > 0))


def _is_fraction(weights: Array) -> Array:
    return weights != namespace(weights).floor(weights)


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
        first, second = sorted((a, b), key=lambda history: history.start.last)
        return first.with_labels_of(second, a.rows.followed_by(b.rows))

    def with_labels_of(self, other: "History", rows: TimedRows) -> "History":
        """For sums that hold the labels of both, and for these waiting rows."""
        counts = zip(self.label_counts, other.label_counts, strict=False)
        return replace(
            self,
            rows=rows,
            label_weights=tuple(map(add, self.label_weights, other.label_weights)),
            newest_labels=tuple(map(max, self.newest_labels, other.newest_labels)),
            label_counts=tuple((ours[0] + theirs[0], ours[1] + theirs[1]) for ours, theirs in counts),
        )

    def tally(self, target: int) -> Tally:
        """Of the labels in the sums."""
        return Tally(self.label_weights[target], *(self.label_counts[target] if self.label_counts else (0, -math.inf)))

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
    age = wait * max(times.rates(settings))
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
