"""When each row comes to count for others, and the sums of the rows that count so far.

A row at time t has the cut-off t, or with `refresh` the last multiple of that. Another row is seen, or its label
usable, if it is *due* by that cut-off. A *stop* is a number of labels, from the first that falls due.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import UNKNOWN, Backend, Order, Queue, Response, Window
from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.accumulators import Cells, Summary, summarise
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums
from gpu_mte.encoding.time_settings import TimeRule
from gpu_mte.encoding.times import CHECKPOINTS, LAST_TICK, Clock, History, Tally, TimedRows, Times
from gpu_mte.limits import MOST_HALF_LIVES


class Timeline:
    def __init__(self, times: Times, rule: TimeRule, backend: Backend, clock: Clock | None = None) -> None:
        """`clock` is the time of the fitted sums, if these rows follow some."""
        self.times, self.rule, self.backend, self._clock = times, rule, backend, clock
        self.refresh, self.delay = times.whole_ticks(rule.refresh, "refresh"), times.whole_ticks(rule.delay, "delay")
        self.is_plain = times.label_ticks is None and not self.refresh
        """Whether labels fall due in order of time, and each row's cut-off is its time."""
        self._labels_wait = bool(self.delay) or times.label_ticks is not None

    @cached_property
    def order(self) -> Order:
        """The rows in order of time."""
        return _sorting(self.times.ticks)

    @cached_property
    def label_order(self) -> Order:
        return self.order if self.times.label_ticks is None else _sorting(self._due_by_row)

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
    def labels(self) -> Queue:
        order = self.label_order
        return self.seen if order is self.order else self._queue(order, order.arrange(self.times.ticks))

    @cached_property
    def seen_due(self) -> Array:
        return _after(self.ticks, 0)

    @cached_property
    def labels_due(self) -> Array:
        return self.label_order.arrange(self._due_by_row)

    @cached_property
    def n_seen(self) -> Array | None:
        """For each row in `order`, how many of `seen` it sees. None means all that precede it."""
        if not self.refresh:
            return self.backend.count_earlier(self.ticks)
        return self.backend.xp.searchsorted(self.ticks, self.cutoffs(self.ticks))

    @cached_property
    def n_usable(self) -> Array | None:
        """Likewise, how many of `labels` it may use."""
        if not self._labels_wait:
            return self.n_seen
        return self.backend.xp.searchsorted(self.labels_due, self.cutoffs(self.ticks), side="right")

    def by_reader(self, by_stop: Array) -> Array:
        """For each row in `order`, the entry for the number of labels that it may use."""
        return by_stop[:-1] if self.n_usable is None else by_stop.take(self.n_usable)

    def usable_at(self, tick: Any) -> Array:
        """Flags, in input order, for the rows whose labels a row at this time may use."""
        return self._due_by_row <= self.cutoffs(self.backend.xp.asarray([tick]))

    def waiting_rows(self, stop: int) -> Array:
        """In input order, those that come after this many `labels`."""
        rows, xp = self.label_order.rows, self.backend.xp
        return xp.arange(stop, len(self.ticks)) if rows is None else xp.sort(rows[stop:])

    def checkpoints(self, weights: Array | None, earlier: Tally) -> list[int]:
        """The stops at which the "bayes" strength is estimated afresh, if `labels` have these weights."""
        turn = earlier.first_relative_stop(weights)
        stops = [stop for stop in self._stops_reaching(weights, earlier.weight) if stop < turn]
        if turn < math.inf:
            by_count = self._stops_reaching(None if weights is None else weights > 0, earlier.n_labels)
            stops += [stop for stop in by_count if stop >= turn]
        return stops

    def _stops_reaching(self, weights: Array | None, so_far: float) -> list[int]:
        """Where the running total of the weights reaches each of the `CHECKPOINTS`."""
        xp, move, n_rows = self.backend.xp, self.backend.asarray, len(self.ticks)
        goals = CHECKPOINTS[so_far < CHECKPOINTS] - so_far
        if weights is None:
            needed = move(np.ceil(goals[goals <= n_rows]).astype("int32"))
        else:
            needed = xp.searchsorted(weights.cumsum(dtype="float64"), move(goals)) + 1
        if self.rule.time is None and self.n_usable is not None:  # All that the first row to get so far may use.
            stops = self.n_usable.take(xp.minimum(xp.searchsorted(self.n_usable, needed), n_rows - 1))
        else:  # A served row may have any time, so this ends after the labels that fall due with the last one needed.
            due = self.labels_due if self._labels_wait else self.ticks
            stops = xp.searchsorted(due, due.take(xp.minimum(needed, n_rows) - 1), side="right")
        return sorted(set(to_host(stops * (stops >= needed)).tolist()) - {0})

    @cached_property
    def _due_by_row(self) -> Array:
        due, label_ticks = _after(self.times.ticks, self.delay), self.times.label_ticks
        return due if label_ticks is None else self.backend.xp.maximum(due, label_ticks)

    def _queue(self, order: Order, ticks: Array) -> Queue:
        xp, times = self.backend.xp, self.since_origin(ticks)
        decay_times = times
        if order is not self.order:
            decay_times = xp.maximum(times, -self.backend.running_minima(Window(None, 1, None), -times))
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
    """Sums of rows that have times, weighed as of the latest of them. The `waiting` rows are left out."""

    def __init__(self, rows: TimedRows, waiting: Array | None, settings: Settings, backend: Backend) -> None:
        self._all_rows, self._waiting, self._settings, self._backend = rows, waiting, settings, backend
        self._times, self._n_rows = rows.times, len(rows) - (0 if waiting is None else len(waiting))
        self._rates = rows.times.rates(settings)
        self._faded: dict[int, Response] = {}

    @cached_property
    def clock(self) -> Clock | None:
        return self._times.clock(self._last) if self._n_rows else None

    def history(self, rule: TimeRule) -> History:
        """The waiting rows, and what must be known of the labels in the sums."""
        rows, is_bayes = self._all_rows.map(lambda part: part[self._waiting]), self._settings.smooth == "bayes"
        weights = [self._summed(target.response.weights) for target in self._all_rows.targets]
        tallies = [Tally.of(own, self._n_rows) for own in weights]
        return History(
            rule,
            rows,
            label_weights=tuple(tally.weight for tally in tallies),
            start=self._times.clock(self._times.ticks.min().item()),
            newest_labels=tuple(map(self._newest_label, weights)) if is_bayes and any(self._rates) else (),
            label_counts=tuple(tally[1:] for tally in tallies) if is_bayes else (),
        )

    def total(self, number: int, codes: Array | None, size: int) -> Summary:
        """Of one track. `codes` are those of all rows."""
        track, cells = self._tracks[number], Cells(self._summed(codes), size)
        if not self._n_rows:
            return Summary.empty(size, track.spec.width, track.accumulators(codes), track.spec.type, self._backend)
        if number not in self._faded:
            self._faded[number] = self._fade(track.response, self._rates[number // len(self._all_rows.targets)])
        return summarise(cells, self._faded[number], track.accumulators(codes), self._backend, unfaded=track.response)

    def totals(self, codes: Array | None, size: int) -> list[Summary]:
        return [self.total(number, codes, size) for number in range(len(self._tracks))]

    def overall_sums(self, totals: Sequence[Summary]) -> KeySums:
        count = self._n_rows if self._all_rows.weights is None else self._summed(self._all_rows.weights).sum()
        return KeySums(self._backend.xp.full(1, float(count)), tuple(totals))

    def key_sums(self, codes: Array, totals: Sequence[Summary]) -> KeySums:
        xp, wanted, size = self._backend.xp, self._settings.activity_read, len(totals[0].sums)
        own, recent, idle = self._summed(codes), None, None
        if "recent" in wanted:
            recent = xp.stack([self._weigh(own, size, rows) for rows in self._recent_rows])
        if "idle" in wanted:
            idle = self._backend.group_minima(own, size, None, 1, self._ages)[:, 0]
            idle[UNKNOWN] = math.inf
            idle = xp.where(xp.isinf(idle), math.nan, idle * self._times.tick_in_seconds)
        return KeySums(self._weigh(own, size, self._rows), tuple(totals), recent, idle, self.waiting_codes(codes))

    def counts(self, codes: Array, size: int) -> Array:
        return self._weigh(self._summed(codes), size, self._rows)

    def waiting_codes(self, codes: Array) -> Array | None:
        return None if self._waiting is None else codes.take(self._waiting)

    def _weigh(self, summed_codes: Array, size: int, rows: Response) -> Array:
        weights = self._backend.xp.zeros(size)
        if self._n_rows:
            weights[UNKNOWN + 1 :] = self._backend.group_sums(summed_codes, size, None, 1, rows)[UNKNOWN + 1 :, 0, 0]
        return weights

    def _newest_label(self, weights: Array | None) -> float:
        ticks = self._ticks if weights is None else self._ticks[weights > 0]
        return self._times.clock(ticks.max().item()).last if len(ticks) else -math.inf

    def _fade(self, rows: Response, rate: float) -> Response:
        """The decay is capped, so that labels do not underflow if rows without one come long after the last."""
        if not rate:
            return rows
        xp, ages = self._backend.xp, self._ages * rate
        if rows.weights is not None:
            youngest = float(xp.where(rows.weights > 0, ages, ages.max()).min())
            ages = (ages - max(youngest - MOST_HALF_LIVES, 0)).clip(0, None)
        return rows.scaled(xp.exp2(-ages))

    def _summed(self, values: Array | None) -> Array:
        return values if values is None or self._waiting is None else values[self._selection]

    @cached_property
    def _selection(self) -> Array | slice:
        assert self._waiting is not None
        if not len(self._waiting) or int(self._waiting[0]) == self._n_rows:
            return slice(self._n_rows)
        is_summed = self._backend.xp.ones(len(self._all_rows), dtype=bool)
        is_summed[self._waiting] = False
        return self._backend.xp.flatnonzero(is_summed)

    @cached_property
    def _tracks(self) -> list[TargetRows]:
        return TargetRows.of(self._all_rows.map(self._summed).targets, self._settings, self._backend)

    @cached_property
    def _ticks(self) -> Array:
        return self._summed(self._times.ticks)

    @cached_property
    def _last(self) -> Any:
        return self._ticks.max().item() if self._n_rows else 0

    @cached_property
    def _ages(self) -> Array:
        """From each summed row to the latest, in ticks. As integers, they may not fit in int64."""
        ages = self._last - self._ticks
        return ages if ages.dtype.kind == "f" else ages.view("uint64").astype("float64")

    @cached_property
    def _rows(self) -> Response:
        return Response(self._backend.xp.zeros(self._n_rows), self._summed(self._all_rows.weights))

    @cached_property
    def _recent_rows(self) -> list[Response]:
        return [self._rows.scaled(self._backend.xp.exp2(self._ages * -rate)) for rate in self._rates]
