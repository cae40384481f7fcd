"""Encoding rows as of their own time, from a state's sums and the rows that its history holds back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import UNKNOWN, Backend, Response
from gpu_mte.data.column import ValueType
from gpu_mte.encoding.accumulators.summary import Summary, Unmergeable
from gpu_mte.encoding.fitted.settling import history_of, later_strengths
from gpu_mte.encoding.fitted.steps import LabelSteps, SeenSteps, Steps
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.reading.targets import fixed_priors
from gpu_mte.encoding.reading.times import Times
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.statistics.evidence import Activity, Baseline, Evidence
from gpu_mte.errors import DataWarning, warn
from gpu_mte.limits import MOST_HALF_LIVES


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
