"""When each row comes to count for others, and the sums of the rows that count so far.

A row at time t has the cut-off t, or with `refresh` the last multiple of that. Another row is seen, or its label
usable, if it is *due* by that cut-off. A *stop* is a number of labels, from the first that falls due.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import UNKNOWN, Backend, Order, Response
from gpu_mte.backends import Queue as Queue
from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.accumulators import Cells, Summary, summarise
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums
from gpu_mte.encoding.time_settings import Span, TimeRule
from gpu_mte.encoding.times import LAST_TICK, Clock, TimedRows, Times
from gpu_mte.limits import MOST_HALF_LIVES

CHECKPOINT_WEIGHTS = np.array([4.0**power for power in range(2, 32)]) - 1e-6
"""The "bayes" strength is estimated afresh when the usable labels reach each of these weights."""


class Ends(NamedTuple):
    """The few numbers of a timeline that the host needs."""

    first_tick: Any
    n_summed: int
    """How many labels go into the fitted sums. With a column of times, the others wait."""
    last_summed_tick: Any
    """The latest time among those, or None if that would take a search."""
    checkpoints: list[list[int]]
    """For each target, the stops of its "bayes" strengths that some row may use."""


class Timeline:
    def __init__(self, times: Times, rule: TimeRule, backend: Backend, clock: Clock | None = None) -> None:
        """`clock` is the time of the fitted sums, if these rows follow some."""
        self.times, self.rule, self.backend, self._clock = times, rule, backend, clock
        self.refresh, self.delay = times.whole_ticks(rule.refresh, "refresh"), times.whole_ticks(rule.delay, "delay")
        # Whether labels fall due in order of time, exactly `delay` ticks later.
        self._has_whole_delay = times.label_ticks is None and (not self.delay or times.ticks.dtype.kind != "f")
        self.is_plain = self._has_whole_delay and not self.refresh

    @cached_property
    def order(self) -> Order:
        """The rows in order of time."""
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
    def label_order(self) -> Order:
        return self.order if self.times.label_ticks is None else _sorting(self._due_by_row)

    @cached_property
    def labels(self) -> Queue:
        order = self.label_order
        return self.seen if order is self.order else self._queue(order, order.arrange(self.times.ticks))

    @cached_property
    def labels_due(self) -> Array:
        if self.times.label_ticks is None:
            return self._due_by_row if self.order.rows is None else _after(self.ticks, self.delay)
        return self.label_order.arrange(self._due_by_row)

    @cached_property
    def n_seen(self) -> Array | None:
        """For each row in `order`, how many of `seen` it sees. None means all that precede it."""
        if not self.refresh:
            return self.backend.count_earlier(self.ticks, 0)
        return self.backend.xp.searchsorted(self.ticks, self.cutoffs(self.ticks))

    @cached_property
    def n_usable(self) -> Array | None:
        """For each row in `order`, how many of `labels` it may use. None means all that precede it."""
        if not self.delay and self.times.label_ticks is None:
            return self.n_seen
        if self.is_plain:
            return self.backend.count_earlier(self.ticks, int(self.delay))
        return self.backend.xp.searchsorted(self.labels_due, self.cutoffs(self.ticks), side="right")

    def usable_at(self, tick: Any) -> Array:
        """Flags, in input order, for the rows whose labels a row at this time may use."""
        return self._due_by_row <= self.cutoffs(self.backend.xp.asarray([tick]))

    def seen_weight(self, weights: Array | None) -> Array:
        """The total weight of the rows that each row sees. `weights` and the result are in input order."""
        rows = Response(self.backend.xp.zeros(len(self.ticks)), self.order.arrange(weights))
        return self.order.restore(self.backend.running_sums(None, 1, rows, self.n_seen, None)[:, 0])

    def first_rows(self, reach: Array | None, stops: list[int]) -> list[int]:
        """For each stop, the first row in `order` whose `reach`, which is `n_seen` or `n_usable`, gets that far."""
        xp = self.backend.xp
        return stops if reach is None or not stops else to_host(xp.searchsorted(reach, xp.asarray(stops))).tolist()

    def ends(self, weights: Sequence[Array | None], has_checkpoints: bool) -> Ends:
        """`weights` are those of each target's `labels`. On a device, one wait brings all the numbers."""
        xp, ticks, n_rows = self.backend.xp, self.ticks, len(self.ticks)
        most = xp.asarray([n_rows - 1]) if self.n_usable is None else self.n_usable[-1:]
        last = ticks[-1:] if self.rule.time is None else ticks.take(xp.maximum(most - 1, 0))
        by_target = [self._checkpoints(own, 0.0) if has_checkpoints else most[:0] for own in weights]
        parts = [part.astype(ticks.dtype, copy=False) for part in (ticks[:1], last, most, *by_target)]
        first_tick, last_tick, n_most, *stops = to_host(xp.concatenate(parts)).tolist()  # Floats hold counts exactly.
        left = map(int, stops)
        checkpoints = [sorted({stop for stop in islice(left, len(own)) if 0 < stop <= n_most}) for own in by_target]
        n_summed = n_rows if self.rule.time is None else int(n_most)
        return Ends(first_tick, n_summed, last_tick if self.label_order is self.order else None, checkpoints)

    def waiting_rows(self, n_summed: int) -> Array:
        """In input order, those that come after the first `n_summed` of `labels`."""
        rows, xp = self.label_order.rows, self.backend.xp
        return xp.arange(n_summed, len(self.ticks)) if rows is None else xp.sort(rows[n_summed:])

    def checkpoints(self, weights: Array | None, weight_so_far: float) -> list[int]:
        """The stops at which the strength is estimated afresh, if `labels` have these weights."""
        return sorted(set(to_host(self._checkpoints(weights, weight_so_far)).tolist()) - {0})

    def _checkpoints(self, weights: Array | None, weight_so_far: float) -> Array:
        """`checkpoints` as an array, with 0 for those that are never reached."""
        xp, move, n_rows = self.backend.xp, self.backend.asarray, len(self.times.ticks)
        goals = CHECKPOINT_WEIGHTS[weight_so_far < CHECKPOINT_WEIGHTS] - weight_so_far
        if weights is None:
            needed = move(np.ceil(goals[goals <= n_rows]).astype("int32"))
        else:
            needed = xp.searchsorted(weights.cumsum(), move(goals)) + 1
        if self.rule.time is not None:
            # A served row may have any time, so a checkpoint ends after all the labels that fall due with its last.
            due = self.ticks if self._has_whole_delay else self.labels_due
            stops = xp.searchsorted(due, due.take(xp.minimum(needed, n_rows) - 1), side="right")
        elif self.n_usable is None:
            stops = xp.minimum(needed, n_rows)
        else:
            stops = self.n_usable.take(xp.minimum(xp.searchsorted(self.n_usable, needed), n_rows - 1))
        return stops * (stops >= needed)

    @cached_property
    def _due_by_row(self) -> Array:
        due, label_ticks = _after(self.times.ticks, self.delay), self.times.label_ticks
        return due if label_ticks is None else self.backend.xp.maximum(due, label_ticks)

    def _queue(self, order: Order, ticks: Array) -> Queue:
        xp, times = self.backend.xp, self.since_origin(ticks)
        decay_times = times
        if order is not self.order:
            decay_times = xp.maximum(times, -self.backend.running_minima(None, 1, -times, None))
        return Queue(order, times, decay_times if self._clock is None else xp.maximum(decay_times, 0.0))


def _sorting(ticks: Array) -> Order:
    if bool((ticks[1:] >= ticks[:-1]).all()):
        return Order()
    rows = namespace(ticks).argsort(ticks, kind="stable")
    return Order(rows if isinstance(rows, np.ndarray) else rows.astype("int32"))  # NumPy would widen them at each use.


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


class TimedSums:
    """Sums of rows that have times, weighed as of the latest of them."""

    def __init__(
        self, rows: TimedRows, waiting: Array | None, settings: Settings, backend: Backend, last_tick: Any = None
    ) -> None:
        """The `waiting` rows, in ascending order, are left out. `last_tick` is the latest of the others, if known."""
        self._all_rows, self._waiting, self._settings, self._backend = rows, waiting, settings, backend
        self._times, self._last_tick = rows.times, last_tick
        self._n_rows = len(rows) - (0 if waiting is None else len(waiting))
        self.waiting_rows = None if waiting is None else rows.map(lambda part: part.take(waiting))
        self._faded: dict[int, Response] = {}

    @cached_property
    def rows(self) -> TimedRows:
        return self._all_rows.map(self._of_summed)

    @cached_property
    def tracks(self) -> list[TargetRows]:
        return TargetRows.of(self.rows.targets, self._settings, self._backend)

    @cached_property
    def clock(self) -> Clock | None:
        return self._times.clock(self._last) if self._n_rows else None

    @property
    def label_weights(self) -> tuple[float, ...]:
        weights = [target.response.weights for target in self._all_rows.targets]
        return tuple(float(self._n_rows if own is None else self._of_summed(own).sum()) for own in weights)

    @property
    def newest_labels(self) -> tuple[float, ...]:
        """For `History`. It is empty without a half-life, where nothing depends on it."""

        def newest(weights: Array | None) -> float:
            ticks = None if weights is None else self.rows.times.ticks[weights > 0]
            if not self._n_rows or (ticks is not None and not len(ticks)):
                return -math.inf
            return self._times.clock(self._last if ticks is None else ticks.max().item()).last

        targets = self._all_rows.targets if self._settings.half_lives else ()
        return tuple(newest(self._of_summed(target.response.weights)) for target in targets)

    def total(self, number: int, codes: Array | None, size: int) -> Summary:
        """Of one track. `codes` are those of all rows."""
        track, cells = self.tracks[number], Cells(self._of_summed(codes), size)
        if not self._n_rows:
            return Summary.empty(size, track.spec.width, track.accumulators(codes), track.spec.type, self._backend)
        if track.half_life is not None and number not in self._faded:
            self._faded[number] = track.response.scaled(self._label_shares(track.half_life, track.response.weights))
        faded = self._faded.get(number, track.response)
        return summarise(cells, faded, track.accumulators(codes), self._backend, unfaded=track.response)

    def key_sums(self, codes: Array | None, size: int, totals: Sequence[Summary] = ()) -> KeySums:
        if codes is None and totals and self._all_rows.weights is None:  # That needs no look at the rows.
            return KeySums(self._backend.xp.full(1, float(self._n_rows)), tuple(totals))
        xp, wanted, own = self._backend.xp, self._settings.activity_read, self._of_summed(codes)
        recent = idle = None
        if "recent" in wanted and codes is not None:
            recent = xp.stack([self._weigh(own, size, response) for response in self._recent_rows])
        if "idle" in wanted and codes is not None:
            idle = self._backend.group_minima(own, size, None, 1, -self._since_last)[:, 0]
            idle[UNKNOWN] = float("inf")
            idle = xp.where(xp.isinf(idle), float("nan"), idle * self._times.tick_in_seconds)
        totals = totals or [self.total(number, codes, size) for number in range(len(self.tracks))]
        return KeySums(self._weigh(own, size, self._plain_rows), tuple(totals), recent, idle, self.waiting_codes(codes))

    def counts(self, codes: Array, size: int) -> Array:
        return self._weigh(self._of_summed(codes), size, self._plain_rows)

    def waiting_codes(self, codes: Array | None) -> Array | None:
        return None if codes is None or self._waiting is None else codes.take(self._waiting)

    def _weigh(self, summed_codes: Array | None, size: int, response: Response) -> Array:
        if not self._n_rows:
            return self._backend.xp.zeros(size)
        if summed_codes is None and response.weights is None:
            return self._backend.xp.full(1, float(self._n_rows))
        weights = self._backend.group_sums(summed_codes, size, None, 1, response)[:, 0, 0].copy()
        weights[: 0 if summed_codes is None else UNKNOWN + 1] = 0
        return weights

    def _of_summed(self, values: Array | None) -> Array:
        return values if values is None or self._waiting is None else values[self._summed]

    @cached_property
    def _summed(self) -> Array | slice:
        assert self._waiting is not None
        if not len(self._waiting) or int(self._waiting[0]) == self._n_rows:
            return slice(self._n_rows)
        is_summed = self._backend.xp.ones(len(self._all_rows), dtype=bool)
        is_summed[self._waiting] = False
        return self._backend.xp.flatnonzero(is_summed)

    @cached_property
    def _last(self) -> Any:
        if not self._n_rows:
            return 0
        return self.rows.times.ticks.max().item() if self._last_tick is None else self._last_tick

    @cached_property
    def _since_last(self) -> Array:
        """Each summed row's time less the latest, in ticks."""
        ticks = self.rows.times.ticks
        if ticks.dtype.kind == "f":
            return ticks - self._last
        return -(self._last - ticks).view("uint64").astype("float64")  # The difference may not fit in int64.

    @cached_property
    def _plain_rows(self) -> Response:
        return Response(self._backend.xp.zeros(self._n_rows), self.rows.weights)

    @cached_property
    def _recent_rows(self) -> list[Response]:
        faded = [self._plain_rows.scaled(self._shares[half_life]) for half_life in self._settings.half_lives]
        return faded or [self._plain_rows]

    @cached_property
    def _shares(self) -> dict[Span, Array]:
        """What is left of each row's weight, under each half-life."""
        rates = {half_life: self._times.half_lives_per_tick(half_life) for half_life in self._settings.half_lives}
        return {half_life: self._backend.xp.exp2(self._since_last * rate) for half_life, rate in rates.items()}

    def _label_shares(self, half_life: Span, weights: Array | None) -> Array:
        """`_shares`, but capped so that labels do not underflow if unlabelled rows come long after the last one."""
        xp, since, rate = self._backend.xp, self._since_last, self._times.half_lives_per_tick(half_life)
        newest = 0.0 if weights is None else float(xp.where(weights > 0, since, since.min()).max()) * rate
        if -newest <= MOST_HALF_LIVES:
            return self._shares[half_life]
        return xp.exp2((since * rate - newest - MOST_HALF_LIVES).clip(None, 0))
