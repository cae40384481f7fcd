"""What a state keeps besides its sums, in order to encode later rows as of their own time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import add
from typing import Any

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Response
from gpu_mte.encoding.reading.targets import Target
from gpu_mte.encoding.reading.times import Clock, Times
from gpu_mte.encoding.time_settings import TimeRule


@dataclass(frozen=True)
class TimedRows:
    times: Times
    weights: Array | None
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

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (self.rule, self.rows.map(to_host), self.label_weights, self.start, self.absent_strengths)

    @classmethod
    def join(cls, a: "History", b: "History") -> "History":
        rows, first = TimedRows.join(a.rows, b.rows), min(a, b, key=lambda history: history.start.last)
        return replace(first, rows=rows, label_weights=tuple(map(add, a.label_weights, b.label_weights)))

    @property
    def as_of(self) -> Clock:
        """The latest time fitted."""
        return self.rows.times.clock(self.rows.times.ticks.max().item())

    def map(self, move: Callable[[Array], Array]) -> "History":
        return replace(self, rows=self.rows.map(move))
