"""Encoding rows as of their own time, from a state's sums and the rows that its history holds back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import UNKNOWN, Backend, Decay, Response
from gpu_mte.data.column import ValueType
from gpu_mte.encoding.accumulators import Summary, Unmergeable, Window, summarise_windows
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.merging import history_of, later_strengths
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.schemes.timeline import Queue, Timeline
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.targets import fixed_priors
from gpu_mte.encoding.times import LAST_TICK, Times
from gpu_mte.errors import DataWarning, warn
from gpu_mte.limits import MOST_HALF_LIVES

POSITION_BITS = 32
POSITION_MASK = 2**POSITION_BITS - 1


@dataclass(frozen=True)
class Steps:
    """A table has a cell for each code, with the state's own sums, and then one for each row of a queue."""

    codes: Array
    """Of the queue's rows."""
    size: int
    tags: Array
    """Sorted: each row's code above its position."""

    @classmethod
    def of(cls, codes: Array, size: int) -> "Steps":
        xp = namespace(codes)
        return cls(codes, size, xp.sort((codes.astype("int64") << POSITION_BITS) + xp.arange(len(codes))))

    def cells(self, codes: Array, n_joined: Array) -> Array:
        """The cell that holds each code's sums once the first `n_joined` rows have joined."""
        xp = namespace(codes)
        last = xp.searchsorted(self.tags, (codes.astype("int64") << POSITION_BITS) + n_joined) - 1
        tags = self.tags[last]
        return xp.where((last >= 0) & (tags >> POSITION_BITS == codes), self.size + (tags & POSITION_MASK), codes)

    def window(self, stamps: Array, rate: float) -> Window:
        """Each row with those before it."""
        ages, joined = stamps * rate, namespace(stamps).arange(1, len(stamps) + 1, dtype="int64")
        return Window(self.codes, self.size, joined, Decay(ages, ages) if rate else None, self.codes)

    def table(self, settled: Array, by_row: Array) -> Array:
        return namespace(settled).concatenate([settled, by_row])


@dataclass(frozen=True)
class LabelSteps:
    """One track of one key."""

    table: Summary
    stamps: Array
    """The time as of which each cell is weighed."""
    rate: float
    """Half-lives per tick."""

    @classmethod
    def of(
        cls, steps: Steps, queue: Queue, track: TargetRows, settled: Summary, rate: float, first_used: int | None
    ) -> "LabelSteps":
        """Without a `first_used` code, this is all rows as one category."""
        xp, labels = track.backend.xp, queue.order.arrange_response(track.response)
        stamps = queue.label_stamps(labels.weights) if first_used is None else queue.stamps
        faded, settled = queue.pre_faded(labels, rate), settled.map(lambda part: part[:, 0])
        own = summarise_windows(steps.window(stamps, rate), faded, settled.parts, track.backend, unfaded=labels)
        table = Summary.join([settled, own + settled.take(steps.codes).faded(xp.exp2(-stamps * rate)[:, None])])
        table.clear(steps.table(xp.arange(steps.size), steps.codes) < (first_used or 0))
        return cls(table, steps.table(xp.zeros(steps.size), stamps), rate)

    def at(self, cells: Array, cutoffs: Array, most_half_lives: float | None = None) -> Summary:
        summary = self.table.take(cells)
        if not self.rate:
            return summary
        ages = ((cutoffs - self.stamps.take(cells)) * self.rate).clip(0, most_half_lives)
        return summary.faded(namespace(ages).exp2(-ages)[:, None])


@dataclass(frozen=True)
class SeenSteps:
    """What one key's rows say without their targets."""

    counts: Array
    recent: Array | None
    """(half-lives, cells), as of `stamps`."""
    latest: Array | None
    """The time of each cell's latest row, or NaN."""
    stamps: Array

    @classmethod
    def of(
        cls,
        steps: Steps,
        queue: Queue,
        rows: Response,
        settled: KeySums,
        rates: list[float],
        tick: float,
        backend: Backend,
    ) -> "SeenSteps":
        """`tick` is the length of one in the unit of `KeySums.idle`. The rows of `UNKNOWN` must have no weight."""
        xp = backend.xp

        def weigh(earlier: Array, rate: float) -> Array:
            window = steps.window(queue.stamps, rate)
            own = summarise_windows(window, queue.pre_faded(rows, rate), [], backend).sums[:, 0]
            return steps.table(earlier, own + earlier.take(steps.codes) * xp.exp2(-queue.stamps * rate))

        recent = latest = None
        if settled.recent is not None:
            recent = xp.stack([weigh(earlier, rate) for earlier, rate in zip(settled.recent, rates, strict=True)])
        if settled.idle is not None:
            earlier = -settled.idle / tick
            own = xp.where(earlier.take(steps.codes) > queue.times, earlier.take(steps.codes), queue.times)
            latest = steps.table(earlier, xp.where(steps.codes == UNKNOWN, float("nan"), own))
        return cls(weigh(settled.counts, 0.0), recent, latest, steps.table(xp.zeros(steps.size), queue.stamps))


@dataclass(frozen=True)
class KeySteps:
    by_label: Steps
    labels: list[LabelSteps]
    """For each track."""
    strengths: list[Array | None]
    """For each track, (1 + checkpoints passed, width)."""
    by_time: Steps
    seen: SeenSteps


@dataclass(frozen=True)
class Moments:
    """What the times of some rows imply, whatever their keys. Times are in ticks since the timeline's origin."""

    times: Array
    cutoffs: Array
    n_seen: Array
    n_usable: Array
    total: Array
    baselines: list[Baseline]
    phases: list[Array | None]


class AsOf:
    """For times of one type, none of them before the state was last settled. Read-only."""

    def __init__(self, state: State, type: ValueType, backend: Backend) -> None:
        require_servable(state.settings)
        self.state = state = state.on(backend)
        history, settings, self.backend = history_of(state), state.settings, backend
        self.rows = replace(history.rows, times=history.rows.times.converted(type))
        self.timeline = Timeline(self.rows.times, history.rule, backend, state.clock)
        self.latest = self.rows.times.ticks.max().item()
        self.rates = [self.rows.times.half_lives_per_tick(half_life) for half_life in settings.half_lives] or [0.0]
        self.fixed_priors = settings.by_track(fixed_priors(settings, state.targets, backend))
        self._tracks = TargetRows.of(self.rows.targets, settings, backend)
        self._later = later_strengths(replace(state, history=replace(history, rows=self.rows)), self.timeline, backend)
        self.checkpoints = [sorted(by_stop) for by_stop in self._later]
        """For each track, how many waiting labels must be usable for each new strength."""
        self.overall = self._steps(None)
        self.keys = dict(zip(state.schema.keys, backend.map(self._steps, state.schema.keys), strict=True))

    def encode(self, ticks: Array, codes_of: Callable[[Key], Array], backend: Backend) -> tuple[Features, Moments]:
        state, settings, moments = self.state, self.state.settings, self.moments(ticks)
        features = Features(
            Layout.of(state.schema, settings, state.targets), settings, len(ticks), settings.dtype, backend
        )

        def write(key: Key) -> None:
            codes, steps = codes_of(key), self.keys[key]
            features.write_key(key, codes, self._activity(steps, codes, moments))
            cells = steps.by_label.cells(codes, moments.n_usable)
            for track, labels in enumerate(steps.labels):
                table = labels.at(cells, moments.cutoffs).map(lambda part: part[:, None])
                evidence = Evidence(
                    table, None, moments.phases[track], moments.baselines[track], steps.strengths[track]
                )
                features.write_target(key, track, evidence)

        for keys in state.schema.stages:
            backend.map(write, keys)
        return features, moments

    def moments(self, ticks: Array) -> Moments:
        xp, timeline, settings = self.backend.xp, self.timeline, self.state.settings
        cutoff_ticks, only_code = timeline.cutoffs(ticks), xp.zeros(len(ticks), dtype="int32")
        n_seen, n_usable = (
            xp.searchsorted(due, cutoff_ticks, side="right") for due in (timeline.seen_due, timeline.labels_due)
        )
        cutoffs, cells = timeline.since_origin(cutoff_ticks), self.overall.by_label.cells(only_code, n_usable)
        baselines = [
            Baseline(
                labels.at(cells, cutoffs, MOST_HALF_LIVES), True, prior, spec.type, settings.smooth, bool(labels.rate)
            )
            for labels, prior, spec in zip(self.overall.labels, self.fixed_priors, self.state.tracks, strict=True)
        ]
        phases = [
            xp.searchsorted(xp.asarray(stops), n_usable, side="right").astype("uint8") if stops else None
            for stops in self.checkpoints
        ]
        total = self.overall.seen.counts.take(n_seen)
        return Moments(timeline.since_origin(ticks), cutoffs, n_seen, n_usable, total, baselines, phases)

    def snapshot(self) -> State:
        """A state without a history that gives what this one does at the latest time fitted."""
        xp, moments = self.backend.xp, self.moments(self.backend.xp.asarray([self.latest]))

        def at_latest(sums: KeySums, steps: KeySteps, most_half_lives: float | None) -> KeySums:
            codes = xp.arange(steps.by_label.size, dtype="int32")
            activity = self._activity(steps, codes, moments, with_count=True)
            ages = [
                min(max(float(moments.cutoffs[0]), 0.0) * labels.rate, most_half_lives or 2000)
                for labels in steps.labels
            ]
            summaries: list[Summary] = [own.faded(2.0**-age) for own, age in zip(sums.summaries, ages, strict=True)]
            return KeySums(activity.count, tuple(summaries), activity.recent, activity.idle)

        sums = {key: at_latest(self.state.sums[key], steps, None) for key, steps in self.keys.items()}
        overall = at_latest(self.state.overall, self.overall, MOST_HALF_LIVES)
        return replace(self.state, sums=sums, overall=overall, history=None)

    def waiting_codes(self, key: Key) -> Array:
        return self.state.sums[key].waiting

    def no_earlier_than_latest(self, times: Times) -> Array:
        if n_old := int((times.ticks < self.latest).sum()):
            warn_of_old_rows(times, n_old, self.latest)
        return self.backend.xp.maximum(times.ticks, self.latest)

    def _activity(self, steps: KeySteps, codes: Array, moments: Moments, with_count: bool = False) -> Activity:
        if not (with_count or self.state.settings.activity_read):
            return Activity()
        xp, seen, cells = self.backend.xp, steps.seen, steps.by_time.cells(codes, moments.n_seen)
        recent = idle = None
        if seen.recent is not None:
            ages = (moments.cutoffs - seen.stamps.take(cells)).clip(0, None)
            recent = seen.recent.take(cells, axis=1) * xp.exp2(-xp.asarray(self.rates)[:, None] * ages)
        if seen.latest is not None:
            idle = (moments.times - seen.latest.take(cells)) * self.rows.times.tick_in_seconds
        return Activity(seen.counts.take(cells), moments.total, recent, idle)

    def _steps(self, key: Key | None) -> KeySteps:
        """None is all rows as one category."""
        xp, timeline, settings = self.backend.xp, self.timeline, self.state.settings
        sums = self.state.overall if key is None else self.state.sums[key]
        codes = xp.zeros(len(self.rows), dtype="int32") if sums.waiting is None else sums.waiting
        by_time = Steps.of(timeline.seen.order.arrange(codes), len(sums.counts))
        by_label = (
            by_time
            if timeline.labels is timeline.seen
            else Steps.of(timeline.labels.order.arrange(codes), by_time.size)
        )
        first_used = None if key is None else key.first_used_code(settings)
        labels, strengths = [], []
        for number, (track, settled) in enumerate(zip(self._tracks, sums.summaries, strict=True)):
            rate = self.rates[number // len(self.state.targets)]
            labels.append(LabelSteps.of(by_label, timeline.labels, track, settled, rate, first_used))
            if key is not None and self.state.strengths:
                later = [self._later[number][stop][key] for stop in self.checkpoints[number]]
                strengths.append(xp.concatenate([self.backend.asarray(self.state.strengths[key][number]), *later]))
            else:
                strengths.append(None if key is None else track.strength([], 1))
        rows = Response(xp.zeros(len(codes)), timeline.seen.order.arrange(self.rows.weights))
        rows = rows if key is None else rows.scaled((by_time.codes != UNKNOWN).astype("float64"))
        seen = SeenSteps.of(
            by_time, timeline.seen, rows, sums, self.rates, self.rows.times.tick_in_seconds, self.backend
        )
        return KeySteps(by_label, labels, strengths, by_time, seen)


def require_servable(settings: Settings) -> None:
    if any(isinstance(accumulator, Unmergeable) for accumulator in settings.accumulators("continuous")):
        raise ValueError(
            "Medians and quantiles cannot be served as of a row's time, since they need all of history. Drop them "
            "from stats, use only fit_transform, or pass time= to fit in place of Expanding(time=...)."
        )


def warn_of_old_rows(times: Times, n_old: int, latest: float) -> None:
    warn(
        f"{times.name!r} is before as_of_, {times.value(latest)}, in {n_old:,} rows. They are encoded as of that "
        "time, from their own future. Use fit_transform for training rows, or fit on earlier rows only.",
        DataWarning,
    )


class Outlook(NamedTuple):
    """A line for each code as of `as_of_`, and one for each later cut-off at which its sums change. Sorted."""

    codes: Array
    since: Array
    """The first cut-off that the line holds for, in ticks."""
    label_cells: Array
    seen_cells: Array

    @classmethod
    def of(cls, as_of: AsOf, steps: KeySteps) -> "Outlook":
        """On the host."""
        timeline, size = as_of.timeline, steps.by_label.size
        due = np.concatenate([timeline.labels_due, timeline.seen_due])
        if timeline.refresh and due.dtype.kind == "i":  # Rows that fall due between two refreshes make one line.
            due = due + np.minimum(-due % timeline.refresh, LAST_TICK - due.clip(0, None))
        start = timeline.cutoffs(np.array([as_of.latest]))
        codes = np.concatenate([np.arange(size), steps.by_label.codes, steps.by_time.codes]).astype("int64")
        since = np.concatenate([start.repeat(size), np.maximum(due, start)])
        order = np.lexsort([since, codes])
        codes, since = codes[order], since[order]
        is_new = np.append(True, (codes[1:] != codes[:-1]) | (since[1:] != since[:-1]))
        codes, since = codes[is_new], since[is_new]
        return cls(
            codes,
            since,
            steps.by_label.cells(codes, np.searchsorted(timeline.labels_due, since, side="right")),
            steps.by_time.cells(codes, np.searchsorted(timeline.seen_due, since, side="right")),
        )


def most_rows_to_come(as_of: AsOf, steps: KeySteps) -> Array:
    """For each code, the most usable weight that any row from `as_of_` on can meet, for any target."""
    outlook, most = Outlook.of(as_of, steps), np.zeros(steps.by_label.size)
    # A row whose time is in a finer unit meets a label up to one tick sooner, and so less faded.
    is_coarse = outlook.since.dtype.kind == "i" and not as_of.timeline.refresh
    earliest = np.maximum(outlook.since - 1, outlook.since.min()) if is_coarse else outlook.since
    for labels in steps.labels:
        np.maximum.at(
            most, outlook.codes, labels.at(outlook.label_cells, as_of.timeline.since_origin(earliest)).n[:, 0]
        )
    return most
