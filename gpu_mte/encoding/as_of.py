"""Serving in time, from a state's sums and the rows that its history holds back.

A key's sums are kept as they stand after each waiting row has joined them, so any later time is a search and a decay
away. Codes and times may be arrays, or the terms of `runtimes/trace.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, allow_underflow, namespace
from gpu_mte.backends import UNKNOWN, Backend, Decay, Queue, Response
from gpu_mte.data.column import ValueType
from gpu_mte.encoding.accumulators import Quantiles, Summary, Window, summarise_windows, take_cells
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence, choose_strength
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.merging import history_of, later_strengths
from gpu_mte.encoding.output import Features, Formula, Layout
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.targets import fixed_priors
from gpu_mte.encoding.times import LAST_TICK
from gpu_mte.limits import MOST_HALF_LIVES, require_host_memory

TOO_EARLY = (
    "The encoder has seen their future, so their features would leak. Use fit_transform for training rows, or fit "
    "with Expanding(earlier='latest') for traffic that arrives a little late."
)

POSITION_BITS = 32
POSITION_MASK = 2**POSITION_BITS - 1


@dataclass(frozen=True)
class Steps:
    """A table has a cell for each code, with the state's own sums, and then one for each row of a queue."""

    queue: Queue
    codes: Array
    """Of the queue's rows."""
    size: int
    tags: Array
    """Sorted: each row's code above its position."""
    decay_times: Array
    """The time as of which each cell is weighed."""

    @classmethod
    def of(cls, queue: Queue, codes: Array, size: int) -> "Steps":
        xp, codes = namespace(codes), queue.order.arrange(codes)
        decay_times = xp.zeros(size + len(codes))  # Zeros that are never written take no memory.
        decay_times[size:] = queue.decay_times
        tags = xp.sort((codes.astype("int64") << POSITION_BITS) + xp.arange(len(codes)))
        return cls(queue, codes, size, tags, decay_times)

    def cells(self, codes: Array, n_joined: Array) -> Array:
        """The cell that holds each code's sums once the first `n_joined` rows have joined."""
        xp = namespace(codes)
        last = xp.searchsorted(self.tags, (codes.astype("int64") << POSITION_BITS) + n_joined) - 1
        tags = take_cells(self.tags, last)
        return xp.where((last >= 0) & (tags >> POSITION_BITS == codes), self.size + (tags & POSITION_MASK), codes)

    def sums(self, summed: Summary, rows: Response, rate: float, first_used: int, backend: Backend) -> "LabelSteps":
        """`summed` with the queue's rows joining it. Codes below `first_used` stay empty."""
        xp, ages = backend.xp, self.decay_times[self.size :] * rate
        joined = xp.arange(1, len(ages) + 1, dtype="int64")
        window = Window(self.codes, self.size, joined, Decay(ages, ages) if rate else None, self.codes)
        own = summarise_windows(window, self.queue.pre_faded(rows, rate), summed.parts, backend, unfaded=rows)
        own = replace(own, sums=own.sums[:, : summed.sums.shape[1]])
        table = Summary.join([summed, own + summed.take(self.codes).faded(xp.exp2(-ages)[:, None])])
        table.clear(xp.concatenate([xp.arange(self.size), self.codes]) < first_used)
        return LabelSteps(table, self.decay_times, rate)


@dataclass
class LabelSteps:
    """One track of one key."""

    table: Summary
    decay_times: Array
    rate: float
    """Half-lives per tick."""

    def at(self, cells: Array, cutoffs: Array, most_half_lives: float | None = None) -> Summary:
        summary = self.table.take(cells)
        if not self.rate:
            return summary
        ages = ((cutoffs - take_cells(self.decay_times, cells)) * self.rate).clip(0.0, most_half_lives)
        return summary.faded(self.share_left(cells, ages)[:, None])

    def share_left(self, cells: Array, ages: Array) -> Array:
        return namespace(ages).exp2(-ages)


@dataclass(frozen=True)
class SeenSteps:
    """What one key's rows say without their targets."""

    counts: Array
    recent: Array | None
    """(half-lives, cells)."""
    latest: Array | None
    """The time of each cell's latest row, or NaN."""


@dataclass(frozen=True)
class KeySteps:
    by_label: Steps
    labels: list[LabelSteps]
    """For each track."""
    strengths: list[Array | None]
    """For each track, (1 + checkpoints passed, width)."""
    by_time: Steps
    seen: SeenSteps


class RowTimes(NamedTuple):
    """As arrays, as terms, or in SQL."""

    cutoff_ticks: Any
    cutoff: Any
    """A float: ticks since the timeline's origin."""
    time: Any
    """Likewise."""


class Overall(NamedTuple):
    """What rows may know at their times, whatever their keys."""

    times: RowTimes
    n_seen: Array
    n_usable: Array
    """How many waiting rows, and how many of their labels, have joined the sums."""
    total: Array
    baselines: list[Baseline]
    phases: list[Array | None]
    """For each track, how many checkpoints of the strength have passed."""
    scales: list[Array | None]
    """For each track, what relative weights are multiplied by."""


class AsOf:
    """For times of one type, none of them before the state last added due labels. Read-only."""

    @allow_underflow
    def __init__(self, state: State, type: ValueType, backend: Backend) -> None:
        require_servable(state.settings)
        if not backend.on_device:  # Each key, and all rows together, have running sums at every waiting row.
            n_rows, n_sums = len(history_of(state).rows), sum(1 + spec.width for spec in state.tracks)
            what = f"Serving with {n_rows:,} rows whose labels are not usable yet"
            remedy = "Group the rare classes, or use a shorter delay, fewer keys or fewer half-lives."
            require_host_memory(8 * n_rows * n_sums * (1 + len(state.schema.keys)), what, remedy)
        self.state = state = state.on(backend)
        history, settings, self.backend = history_of(state), state.settings, backend
        self.rows = replace(history.rows, times=history.rows.times.converted(type))
        self.timeline = Timeline(self.rows.times, history.rule, backend, state.clock)
        self.latest = self.rows.times.ticks.max().item()
        self._layout = Layout.of(state.schema, settings, state.targets)
        self.rates = self.rows.times.rates(settings)
        self.fixed_priors = settings.by_track(fixed_priors(settings, state.targets, backend))
        labels = [self.timeline.labels.order.arrange_response(target.response) for target in self.rows.targets]
        units = [history.tally(target).units(own) for target, own in enumerate(labels)]
        self._labels = settings.by_track(labels)
        self._scales = settings.by_track([None if own is None else 1 / own for own in units])
        self._later = later_strengths(replace(state, history=replace(history, rows=self.rows)), self.timeline, backend)
        self.checkpoints = [sorted(by_stop) for by_stop in self._later]
        """For each track, how many waiting labels must be usable for each new strength."""
        self.overall = self._steps(None)
        self.keys = dict(zip(state.schema.keys, backend.map(self._steps, state.schema.keys), strict=True))

    @allow_underflow
    def encode(self, ticks: Array, codes_of: Callable[[Key], Array], backend: Backend) -> tuple[Features, Overall]:
        state, settings, overall = self.state, self.state.settings, self.overall_at(self.row_times(ticks))
        features = Features(self._layout, settings, len(ticks), settings.dtype, backend)
        for keys in state.schema.stages:
            backend.map(lambda key: self.write(features, key, codes_of(key), overall), keys)
        return features, overall

    def row_times(self, ticks: Array) -> RowTimes:
        cutoffs = self.timeline.cutoffs(ticks)
        return RowTimes(cutoffs, self.timeline.since_origin(cutoffs), self.timeline.since_origin(ticks))

    def overall_at(self, times: RowTimes) -> Overall:
        """All rows are one category, whose cell is the number of rows that have joined."""
        xp, settings = self.backend.xp, self.state.settings
        n_seen = xp.searchsorted(self.timeline.seen_due, times.cutoff_ticks, side="right")
        n_usable = xp.searchsorted(self.timeline.labels_due, times.cutoff_ticks, side="right")
        scales = [None if own is None else take_cells(own, n_usable)[:, None] for own in self._scales]
        baselines = []
        for own, scale, prior, spec in zip(
            self.overall.labels, scales, self.fixed_priors, self.state.tracks, strict=True
        ):
            labels = _scaled(own.at(n_usable, times.cutoff, MOST_HALF_LIVES), scale)
            baselines.append(
                Baseline(labels, True, prior, spec.type, settings.smooth, bool(own.rate), settings.starts_uniform)
            )
        phases = [
            xp.searchsorted(xp.asarray(stops), n_usable, side="right").astype("uint8") if stops else None
            for stops in self.checkpoints
        ]
        return Overall(times, n_seen, n_usable, take_cells(self.overall.seen.counts, n_seen), baselines, phases, scales)

    def write(self, formula: Formula, key: Key, codes: Array, overall: Overall) -> None:
        steps = self.keys[key]
        activity = self._activity(steps, codes, overall) if self.state.settings.activity_read else Activity()
        formula.write_key(key, codes, activity)
        cells = steps.by_label.cells(codes, overall.n_usable)
        for track, (labels, strengths) in enumerate(zip(steps.labels, steps.strengths, strict=True)):
            sums = _scaled(labels.at(cells, overall.times.cutoff), overall.scales[track])
            table = sums.map(lambda part: part[:, None])
            evidence = Evidence(table, None, overall.phases[track], overall.baselines[track], strengths)
            formula.write_target(key, track, evidence)

    def changes(self, steps: KeySteps) -> tuple[Array, Array]:
        """On the host, sorted pairs of a code and a cut-off: `as_of_`, and each later one at which its sums change."""
        timeline, size = self.timeline, steps.by_label.size
        due = np.concatenate([timeline.labels_due, timeline.seen_due])
        if timeline.refresh and due.dtype.kind == "i":  # Rows that fall due between two refreshes make one change.
            due = due + np.minimum(-due % timeline.refresh, LAST_TICK - due.clip(0, None))
        start = timeline.cutoffs(np.array([self.latest]))
        codes = np.concatenate([np.arange(size), steps.by_label.codes, steps.by_time.codes]).astype("int64")
        since = np.concatenate([start.repeat(size), np.maximum(due, start)])
        order = np.lexsort([since, codes])
        codes, since = codes[order], since[order]
        is_new = np.append(True, (codes[1:] != codes[:-1]) | (since[1:] != since[:-1]))
        return codes[is_new], since[is_new]

    @allow_underflow
    def most_rows_to_come(self, key: Key) -> Array:
        """For each code, the most usable weight that any row from `as_of_` on can meet, for any target."""
        steps, timeline = self.keys[key], self.timeline
        (codes, since), most = self.changes(steps), np.zeros(steps.by_label.size)
        cells = steps.by_label.cells(codes, np.searchsorted(timeline.labels_due, since, side="right"))
        # A row whose time is in a finer unit meets a label up to one tick sooner, and so less faded.
        is_coarse = since.dtype.kind == "i" and not timeline.refresh
        earliest = timeline.since_origin(np.maximum(since - 1, since.min()) if is_coarse else since)
        for labels, scales in zip(steps.labels, self._scales, strict=True):
            np.maximum.at(most, codes, labels.at(cells, earliest).n[:, 0] * (1 if scales is None else scales.max()))
        return most

    @allow_underflow
    def snapshot(self) -> State:
        """A state without a history that gives what this one does at the latest time fitted."""
        xp = self.backend.xp
        now = self.overall_at(self.row_times(xp.asarray([self.latest])))

        age = max(float(now.times.cutoff[0]), 0.0)

        def at_latest(sums: KeySums, steps: KeySteps, most_half_lives: float) -> KeySums:
            activity = self._activity(steps, xp.arange(steps.by_label.size, dtype="int32"), now)
            shares = [2.0 ** -min(age * labels.rate, most_half_lives) for labels in steps.labels]
            summaries = map(_scaled, map(Summary.faded, sums.summaries, shares), now.scales)
            return KeySums(activity.count, tuple(summaries), activity.recent, activity.idle)

        sums = {key: at_latest(self.state.sums[key], steps, np.inf) for key, steps in self.keys.items()}
        overall = at_latest(self.state.overall, self.overall, MOST_HALF_LIVES)
        return replace(self.state, sums=sums, overall=overall, history=None)

    def no_earlier_than_latest(self, ticks: Array) -> Array:
        times = self.rows.times
        if self.timeline.rule.earlier == "error" and (n_early := int((ticks < self.latest).sum())):
            raise ValueError(
                f"{times.name!r} is before as_of_, {times.value(self.latest)}, in {n_early:,} of the rows. {TOO_EARLY}"
            )
        return self.backend.xp.maximum(ticks, self.latest)

    def _activity(self, steps: KeySteps, codes: Array, overall: Overall) -> Activity:
        xp, seen, cells = self.backend.xp, steps.seen, steps.by_time.cells(codes, overall.n_seen)
        recent = idle = None
        if seen.recent is not None:
            ages = (overall.times.cutoff - take_cells(steps.by_time.decay_times, cells)).clip(0.0, None)
            recent = take_cells(seen.recent, cells, axis=1) * xp.exp2(-xp.asarray(self.rates)[:, None] * ages)
        if seen.latest is not None:
            idle = (overall.times.time - take_cells(seen.latest, cells)) * self.rows.times.tick_in_seconds
        return Activity(take_cells(seen.counts, cells), overall.total, recent, idle)

    def _steps(self, key: Key | None) -> KeySteps:
        state, backend, xp, seen = self.state, self.backend, self.backend.xp, self.timeline.seen
        sums, codes = state.sums_of(key), state.waiting_codes(key)
        by_label = by_time = Steps.of(seen, codes, len(sums.counts))
        if self.timeline.labels is not seen:
            by_label = Steps.of(self.timeline.labels, codes, len(sums.counts))
        labels, first_used = [], 0 if key is None else key.first_used_code(state.settings)
        for track, (own, summed) in enumerate(zip(self._labels, sums.summaries, strict=True)):
            steps, rate = by_label, self.rates[track // len(state.targets)]
            if key is None:
                steps = replace(steps, decay_times=xp.append(xp.zeros(1), steps.queue.label_decay_times(own.weights)))
            labels.append(steps.sums(summed.map(lambda part: part[:, 0]), own, rate, first_used, backend))
        strengths = [] if key is None else [self._strengths(key, track) for track in range(len(labels))]

        def weigh(earlier: Array, rate: float) -> Array:
            rows = Response(xp.zeros(len(codes)), seen.order.arrange(self.rows.weights))
            table = by_time.sums(
                Summary(earlier[:, None]), rows, rate, 0 if key is None else UNKNOWN + 1, backend
            ).table
            return table.sums[:, 0]

        recent, latest = None if sums.recent is None else xp.stack(list(map(weigh, sums.recent, self.rates))), None
        if sums.idle is not None:
            earlier = -sums.idle / self.rows.times.tick_in_seconds
            own = xp.where(by_time.codes == UNKNOWN, np.nan, xp.fmax(earlier.take(by_time.codes), seen.times))
            latest = xp.concatenate([earlier, own])
        return KeySteps(by_label, labels, strengths, by_time, SeenSteps(weigh(sums.counts, 0.0), recent, latest))

    def _strengths(self, key: Key, track: int) -> Array | None:
        state, spec = self.state, self.state.tracks[track]
        if not state.strengths:
            return choose_strength(state.settings.smooth, [], (1, spec.width), spec.type, self.backend)
        later = [self._later[track][stop][key] for stop in self.checkpoints[track]]
        return self.backend.xp.concatenate([self.backend.asarray(state.strengths[key][track]), *later])


def _scaled(summary: Summary, scale: Array | None) -> Summary:
    return summary if scale is None else summary.faded(scale)


def require_servable(settings: Settings) -> None:
    if any(isinstance(accumulator, Quantiles) for accumulator in settings.accumulators("continuous")):
        raise ValueError(
            "Medians and quantiles cannot be served as of a row's time, since they need all of history. Drop them "
            "from stats, use only fit_transform, or pass time= to fit in place of Expanding(time=...)."
        )
