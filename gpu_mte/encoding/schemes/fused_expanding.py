"""`ExpandingScheme`'s numbers and state for the usual job, from a backend's `Past` and a few passes over the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import UNKNOWN
from gpu_mte.backends.past import OverallPast, Past
from gpu_mte.encoding.accumulators import SPREAD, Summary
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import (
    STRENGTH_WITHOUT_PAST,
    Activity,
    Baseline,
    Centre,
    Evidence,
    strength_of_absent_class,
)
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.schemes.base import Scheme, TargetRows
from gpu_mte.encoding.schemes.ordered import Order
from gpu_mte.encoding.schemes.timed_sums import ROUNDING_MARGIN
from gpu_mte.encoding.schemes.timeline import CHECKPOINT_WEIGHTS
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.statistics import Mean
from gpu_mte.encoding.times import History, TimedRows


def fused_past(batch: Batch) -> Past | None:
    """None unless the job is of the usual kind, and the backend has a short cut for it."""
    settings, rule, times = batch.settings, batch.options.rule, batch.times
    assert times is not None
    wants_more_than_means = set(Layout.of(batch.schema, settings, batch.specs).sources) - {Mean()}
    if wants_more_than_means or settings.activity_read:
        return None
    if settings.smooth == "auto" or settings.min_count or batch.options.noise:
        return None
    if rule.refresh or rule.label_time is not None or (rule.delay and times.ticks.dtype.kind == "f"):
        return None
    if any(target.response.weights is not None for target in batch.targets):
        return None
    past: Past | None = batch.backend.past(times.ticks, int(times.whole_ticks(rule.delay, "delay")))
    return past


@dataclass(frozen=True)
class _PriorsByRow(Baseline):
    """All that a mean reads of a baseline."""

    priors: Array = None

    @property
    def prior(self) -> Array:
        return self.priors


class FusedExpandingScheme(Scheme):
    def __init__(self, batch: Batch, past: Past) -> None:
        super().__init__(batch)
        assert batch.times is not None
        self._past, self._times = past, batch.times
        self._read_timeline()
        in_order = [Order(past.rows).arrange_response(target.response) for target in batch.targets]
        self._labels = dict(zip(self.targets, self.settings.by_track(in_order), strict=True))
        self.overall, self.baselines = {}, {}
        self._phases: dict[TargetRows, Array] = {}
        self._at_checkpoints: dict[TargetRows, Summary] = {}
        self._centres: dict[TargetRows, Centre] = {}
        for target in self.targets:
            self._keep_overall(target, past.overall(self._labels[target], self._rate(target), self._stops))
        self._strengths: dict[tuple[Key, TargetRows], Array] = {}
        self._counts: dict[int, Array] = {}

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        xp, rate, centre = self.backend.xp, self._rate(target), self._centres[target]
        margin = ROUNDING_MARGIN if rate else 1.0
        found = self._past.by_key(codes, size, self._labels[target], rate, self._stops, centre.mean, margin)
        self._counts[id(codes)], table = found.counts, Summary(found.sums)
        if self.settings.may_skip_rows:
            table.clear(codes < key.first_used_code(self.settings))
        if self.settings.smooth == "bayes":
            first = xp.full((1, target.spec.width), STRENGTH_WITHOUT_PAST)
            strengths = xp.concatenate([first, self.backend.likeliest_strength(found.profile, centre.squares)])
            self._strengths[key, target] = strengths[-1:]
        else:
            strengths = target.strength([], 1)
        return Evidence(table, None, self._phases[target], self.baselines[target], strengths), Summary(found.totals)

    def activity(self, key: Key, codes: Array, sums: KeySums) -> Activity:
        return Activity()

    def overall_sums(self) -> KeySums:
        return KeySums(self.backend.xp.full(1, float(self._stops[-1])), tuple(self.overall.values()))

    def key_sums(self, codes: Array, totals: Sequence[Summary]) -> KeySums:
        counts = self._counts.pop(id(codes))
        counts[UNKNOWN] = 0
        return KeySums(counts, tuple(totals), waiting=None if self._waiting is None else codes.take(self._waiting))

    def completed(self, state: State) -> State:
        batch, times, n_summed = self.batch, self._times, self._stops[-1]
        if n_summed and (self.settings.needs_time or self._waiting is not None):
            state = replace(state, clock=times.clock(self._last_summed_tick))
        if self._waiting is None:
            return state
        rows = TimedRows(times, None, batch.targets).map(lambda part: part.take(self._waiting))
        history = History(
            batch.options.rule, rows, (float(n_summed),) * len(batch.targets), times.clock(self._first_tick)
        )
        if self.settings.smooth != "bayes":
            return replace(state, history=history)
        strengths = {key: tuple(self._strengths[key, target] for target in self.targets) for key in state.sums}
        absent = tuple(map(self._strength_of_absent_class, self.targets))
        return replace(state, history=replace(history, absent_strengths=absent), strengths=strengths)

    def _read_timeline(self) -> None:
        """The stops of `Timeline.checkpoints` and then the state's, and the two ticks that the state keeps."""
        xp, past, n_rows = self.backend.xp, self._past, self.batch.n_rows
        needed = np.ceil(CHECKPOINT_WEIGHTS[(n_rows >= CHECKPOINT_WEIGHTS) & (self.settings.smooth == "bayes")])
        on_device = xp.asarray(needed, dtype="int32")
        if self.settings.as_of:
            stops = xp.searchsorted(past.ticks, past.ticks.take(on_device - 1), side="right")
        else:
            stops = past.n_usable.take(xp.minimum(xp.searchsorted(past.n_usable, on_device), n_rows - 1))
        most = past.n_usable[-1:]
        last_summed = past.ticks.take(xp.maximum(most - 1, 0)) if self.settings.as_of else past.ticks[-1:]
        # One wait brings them all. Floats hold such counts exactly.
        numbers = [part.astype(past.ticks.dtype, copy=False) for part in (past.ticks[:1], last_summed, most, stops)]
        self._first_tick, self._last_summed_tick, n_most, *found = to_host(xp.concatenate(numbers)).tolist()
        reached = {int(stop) for stop, least in zip(found, needed, strict=True) if least <= stop <= n_most}
        self._stops = [*sorted(reached), int(n_most) if self.settings.as_of else n_rows]
        self._waiting = None
        if self.settings.as_of:
            self._waiting = xp.arange(int(n_most), n_rows) if past.rows is None else xp.sort(past.rows[int(n_most) :])

    def _keep_overall(self, target: TargetRows, found: OverallPast) -> None:
        has_spread = target.spec.type == "continuous"
        at_stops = Summary(found.sums, {SPREAD: found.squares} if has_spread else {})
        self.overall[target] = at_stops.map(lambda part: part[-1:, None])
        margin = ROUNDING_MARGIN if self._rate(target) else 1.0
        self._at_checkpoints[target] = at_checkpoints = at_stops.map(lambda part: part[None, :-1]).faded(margin)
        self._centres[target] = Centre.of(at_checkpoints, target.spec.type, self.backend)
        self._phases[target] = found.phases if len(self._stops) > 1 else None
        baseline = self.baseline(target, at_stops, by_row=False)
        if baseline.fixed_prior is None:
            baseline = _PriorsByRow(**vars(replace(baseline, by_row=True)), priors=found.priors)
        self.baselines[target] = baseline

    def _strength_of_absent_class(self, target: TargetRows) -> float:
        if len(self._stops) == 1:
            return STRENGTH_WITHOUT_PAST
        latest = self._at_checkpoints[target].map(lambda part: part[:, -1:])
        return float(strength_of_absent_class(latest, self.backend)[0, 0])

    def _rate(self, target: TargetRows) -> float:
        return 0.0 if target.half_life is None else self._times.half_lives_per_tick(target.half_life)
