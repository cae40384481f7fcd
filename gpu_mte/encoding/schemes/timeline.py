"""When each row comes to count for others, and so which rows each may use.

A row at time t has the cut-off t, or with `refresh` the last multiple of that. Another row is seen, or its label
usable, if it is *due* by that cut-off.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Backend, Response
from gpu_mte.encoding.schemes.ordered import Order, first_of_run
from gpu_mte.encoding.time_settings import TimeRule
from gpu_mte.encoding.times import LAST_TICK, Clock, Times
from gpu_mte.sharing import cached_property

CHECKPOINT_WEIGHTS = np.array([4.0**power for power in range(2, 32)]) - 1e-6
"""The "bayes" strength is estimated afresh when the usable labels reach each of these weights."""


@dataclass(frozen=True)
class Queue:
    """Rows in the order in which they fall due. Times are floats: ticks since the timeline's origin."""

    order: Order
    times: Array
    stamps: Array
    """The latest time so far, as of which sums are weighed once a row has joined them."""

    def pre_faded(self, response: Response, rate: float) -> Response:
        """Of rows in this order, weighed as of their stamps. `rate` is in half-lives per tick."""
        if self.stamps is self.times or not rate:
            return response
        return response.scaled(namespace(self.times).exp2((self.times - self.stamps) * rate))

    def label_stamps(self, weights: Array | None) -> Array:
        """`stamps` that move on only at rows with a label, so that rows without one do not fade the prior away."""
        if weights is None:
            return self.stamps
        xp = namespace(weights)
        is_labelled = weights > 0
        return xp.concatenate([xp.zeros(1), self.stamps[is_labelled]]).take(is_labelled.cumsum(dtype="int32"))


class Timeline:
    def __init__(self, times: Times, rule: TimeRule, backend: Backend, clock: Clock | None = None) -> None:
        """`clock` is that of sums which these rows come after."""
        self.times, self.rule, self.backend, self._clock = times, rule, backend, clock
        self.refresh, self._delay = times.whole_ticks(rule.refresh, "refresh"), times.whole_ticks(rule.delay, "delay")

    @cached_property
    def order(self) -> Order:
        """By time."""
        return _sorting(self.times.ticks)

    @cached_property
    def ticks(self) -> Array:
        """In `order`."""
        return self.order.arrange(self.times.ticks)

    @cached_property
    def origin(self) -> Any:
        """Counting from the start keeps later times from changing how earlier ones are rounded."""
        return self.ticks[0].item() if self._clock is None else self.times.tick(self._clock)

    def since_origin(self, ticks: Array) -> Array:
        since = (ticks - self.origin).astype("float64", copy=False)
        if ticks.dtype.kind == "f" or (self.origin >= 0 and self._clock is None):
            return since
        has_wrapped = (ticks > self.origin) != (since > 0)  # As for nanoseconds that lie over 292 years apart.
        return self.backend.xp.where(has_wrapped, since + self.backend.xp.where(since > 0, -(2.0**64), 2.0**64), since)

    def cutoffs(self, ticks: Array) -> Array:
        return self.backend.xp.minimum(ticks // self.refresh * self.refresh, ticks) if self.refresh else ticks

    @cached_property
    def cutoff_times(self) -> Array:
        """Of the rows in `order`, since the origin."""
        return self.since_origin(self.cutoffs(self.ticks)) if self.refresh else self.seen.times

    @cached_property
    def seen(self) -> Queue:
        return self._queue(self.order, self.ticks)

    @cached_property
    def seen_due(self) -> Array:
        return _after(self.ticks, 0)

    @cached_property
    def labels(self) -> Queue:
        if self.times.label_ticks is None:
            return self.seen
        order = _sorting(self._due_by_row)
        return self._queue(order, order.arrange(self.times.ticks))

    @cached_property
    def labels_due(self) -> Array:
        if self.times.label_ticks is None:
            return self._due_by_row if self.order.rows is None else _after(self.ticks, self._delay)
        return self.labels.order.arrange(self._due_by_row)

    @cached_property
    def n_seen(self) -> Array | None:
        """For each row in `order`, how many of `seen` it sees. None means all that precede it."""
        if not self.refresh:
            return first_of_run(self.ticks)
        return self.backend.xp.searchsorted(self.ticks, self.cutoffs(self.ticks))

    @cached_property
    def n_usable(self) -> Array | None:
        """Likewise, how many of `labels` it may use."""
        if not self._delay and self.times.label_ticks is None:
            return self.n_seen
        return self.backend.xp.searchsorted(self.labels_due, self.cutoffs(self.ticks), side="right")

    def usable_at(self, tick: Any) -> Array:
        """Flags, in input order, for the rows whose labels a row at this time may use."""
        return self._due_by_row <= self.cutoffs(self.backend.xp.asarray([tick]))

    def seen_weight(self, weights: Array | None) -> Array:
        """In input order, as `weights` are: that of all the rows which each row sees."""
        rows = Response(self.backend.xp.zeros(len(self.ticks)), self.order.arrange(weights))
        return self.order.restore(self.backend.running_sums(None, 1, rows, self.n_seen, None)[:, 0])

    def first_rows(self, reach: Array | None, stops: list[int]) -> list[int]:
        """For each stop, the first row in `order` whose `reach`, which is `n_seen` or `n_usable`, gets that far."""
        xp = self.backend.xp
        return stops if reach is None or not stops else to_host(xp.searchsorted(reach, xp.asarray(stops))).tolist()

    def usable_checkpoints(self, weights: Array | None) -> list[int]:
        """The `checkpoints` that some row may use."""
        most = len(self.ticks) - 1 if self.n_usable is None else int(self.n_usable[-1])
        return [stop for stop in self.checkpoints(weights) if stop <= most]

    def checkpoints(self, weights: Array | None, weight_so_far: float = 0.0) -> list[int]:
        """How many of `labels`, which have these weights, each new strength is estimated from."""
        xp, n_rows = self.backend.xp, len(self.times.ticks)
        goals = CHECKPOINT_WEIGHTS[weight_so_far < CHECKPOINT_WEIGHTS] - weight_so_far
        if weights is None:
            needed = np.ceil(goals.clip(0, n_rows + 1)).astype("int64")
        else:
            needed = to_host(xp.searchsorted(weights.cumsum(), self.backend.asarray(goals))) + 1
        needed = needed[needed <= n_rows]
        if self.rule.time is not None:
            # Served rows may come at any time, so only the labels can say where a checkpoint ends: after its ties.
            stops = xp.searchsorted(self.labels_due, self.labels_due[self.backend.asarray(needed - 1)], side="right")
        elif self.n_usable is None:
            stops = needed[needed < n_rows]
        else:
            first_rows = xp.searchsorted(self.n_usable, self.backend.asarray(needed))
            stops = self.n_usable[first_rows[first_rows < n_rows]]
        return sorted(set(to_host(stops).tolist()))

    @cached_property
    def _due_by_row(self) -> Array:
        due, label_ticks = _after(self.times.ticks, self._delay), self.times.label_ticks
        return due if label_ticks is None else self.backend.xp.maximum(due, label_ticks)

    def _queue(self, order: Order, ticks: Array) -> Queue:
        xp, times = self.backend.xp, self.since_origin(ticks)
        stamps = times
        if order is not self.order:
            stamps = xp.maximum(times, -self.backend.running_minima(None, 1, -times, None))
        return Queue(order, times, stamps if self._clock is None else xp.maximum(stamps, 0.0))


def _sorting(ticks: Array) -> Order:
    is_sorted = bool((ticks[1:] >= ticks[:-1]).all())
    return Order(None if is_sorted else namespace(ticks).argsort(ticks, kind="stable"))


def _after(ticks: Array, delay: Any) -> Array:
    """The first cut-off c with `ticks < c` and `ticks <= c - delay`."""
    xp = namespace(ticks)
    if ticks.dtype.kind != "f":
        due = xp.minimum(ticks, LAST_TICK - max(delay, 1))
        due += max(delay, 1)
        return due
    due = xp.nextafter(ticks, np.inf)
    if not delay:
        return due
    # The sum may round to either side of the first float that passes the test above.
    guess = ticks + delay - (ticks - xp.nextafter(ticks, -np.inf)) / 2
    for direction in (np.inf, -np.inf):
        neighbour = xp.nextafter(guess, direction)
        guess = xp.where(guess - delay < ticks if direction > 0 else neighbour - delay >= ticks, neighbour, guess)
    return xp.maximum(due, guess)
