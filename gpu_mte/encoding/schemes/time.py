"""`Expanding()`: a row may use only what was known by its cut-off, for the prior and the strength too."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gpu_mte.arrays import Array, allow_underflow
from gpu_mte.backends import (
    FIRST,
    ROUNDING_MARGIN,
    UNKNOWN,
    Decay,
    Order,
    Response,
    SweepJob,
    Sweeps,
    SweptTarget,
    Window,
)
from gpu_mte.backends.threads import cached_property
from gpu_mte.encoding.accumulators import SPREAD, Cells, Summary, summarise, summarise_windows
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import STRENGTH_WITHOUT_PAST, Activity, Centre, Evidence, strength_of_absent_class
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.schemes.base import OrderedScheme, Scheme, TargetRows, Totals, random_order
from gpu_mte.encoding.schemes.timeline import TimedSums, Timeline
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.statistics import MEAN
from gpu_mte.encoding.targets import fixed_priors
from gpu_mte.encoding.times import History, TimedRows
from gpu_mte.limits import MOST_HALF_LIVES


class TimedTotals(Totals):
    """`Totals` of rows that have times: the sums fade, and labels that are not due yet are kept apart."""

    def __init__(self, batch: Batch, waiting: Array | None = None, last_summed_tick: Any = None) -> None:
        """With `waiting` rows, the state gets a history that holds them. The arguments are those of `TimedSums`."""
        super().__init__(batch)
        assert batch.times is not None
        self.times = batch.times
        rows = TimedRows(batch.times, batch.counted, batch.targets)
        self._sums = TimedSums(rows, waiting, self.settings, self.backend, last_summed_tick)
        self._is_timeless = waiting is None and not self.settings.needs_time

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return self._sums.total(target.track, codes, size)

    def overall_sums(self) -> KeySums:
        if self._is_timeless:
            return super().overall_sums()
        return self._sums.key_sums(None, 1, list(self.overall.values()))

    def key_sums(self, codes: Array, totals: Sequence[Summary]) -> KeySums:
        if self._is_timeless:
            return super().key_sums(codes, totals)
        return self._sums.key_sums(codes, len(totals[0].sums), totals)

    def completed(self, state: State) -> State:
        if self._is_timeless:
            return state
        state, rows = replace(state, clock=self._sums.clock), self._sums.waiting_rows
        if rows is None:
            return state
        start = self.times.clock(self.first_tick())
        history = History(self.batch.options.rule, rows, self._sums.label_weights, start)
        if self.settings.smooth != "bayes":
            return replace(state, history=history)
        history = replace(history, newest_labels=self._sums.newest_labels)
        strengths = {key: tuple(self.strength_in_force(key, target) for target in self.targets) for key in state.sums}
        absent = tuple(float(self.strength_in_force(None, target)[0, 0]) for target in self.targets)
        return replace(state, history=replace(history, absent_strengths=absent), strengths=strengths)

    def first_tick(self) -> Any:
        return self.times.ticks.min().item()

    def strength_in_force(self, key: Key | None, target: TargetRows) -> Array:
        """The latest strength of a key, or without a key, of a class that has no rows yet."""
        return self.backend.xp.full((1, 1 if key is None else target.spec.width), STRENGTH_WITHOUT_PAST)


class TimeScheme(TimedTotals, Scheme):
    """Rows read in order of time, and labels join the sums in the order in which they become usable.

    `cross_fit` and `activity` are the definition, for any statistic. Means and counts come instead from the backend's
    `sweeps`, if it has them for the job.
    """

    @allow_underflow
    def __init__(self, batch: Batch) -> None:
        assert batch.times is not None
        self.timeline = timeline = Timeline(batch.times, batch.options.rule, batch.backend)
        self.order = timeline.order
        labels = [timeline.label_order.arrange_response(target.response) for target in batch.targets]
        self._ends = ends = timeline.ends([own.weights for own in labels], batch.settings.smooth == "bayes")
        self._sweeps = self._find_sweeps(batch, labels)
        self.row_copies = 4.0 if self._sweeps is None else 0.0
        waiting = timeline.waiting_rows(ends.n_summed) if batch.settings.as_of else None
        super().__init__(batch, waiting, ends.last_summed_tick)
        self._strengths: dict[tuple[Key, TargetRows], Array] = {}
        self._overall_in_force: dict[TargetRows, Summary] = {}  # All the labels behind each track's last strength.
        if self._sweeps is None:
            self._prepare_definition(labels)
        else:
            self._prepare_sweeps(self._sweeps)

    def encode_key(self, key: Key, codes: Array, size: int, features: Features) -> KeySums:
        if self._sweeps is None:
            return super().encode_key(key, codes, size, features)
        wanted, n_targets = self.settings.activity_read, len(self.batch.targets)
        means = [features.space_for_means(key, number) for number in range(n_targets)]
        activity = features.space_for_activity(key)
        first_used = key.first_used_code(self.settings) if self.settings.may_skip_rows else 0
        outs = (activity.count, activity.recent, activity.idle)
        swept = self._sweeps.encode_key(codes, size, first_used, self._centres, means, outs)
        for number, space in enumerate(means):
            if space is not None:
                features.write_means(key, number, space)
        features.write_key(key, codes, activity._replace(total=self._seen_weight if "total" in wanted else None))
        totals = []
        for target in self.targets:
            half_life, number = divmod(target.track, n_targets)
            self._strengths[key, target] = swept.strengths[number][half_life][None]
            totals.append(Summary(swept.totals[number][half_life][:, None]))
        counts = self._sums.counts(codes, size) if swept.counts is None else swept.counts
        counts[UNKNOWN] = 0
        recent, idle = swept.recent if "recent" in wanted else None, swept.idle if "idle" in wanted else None
        return KeySums(counts, tuple(totals), recent, idle, self._sums.waiting_codes(codes))

    def first_tick(self) -> Any:
        return self._ends.first_tick

    def strength_in_force(self, key: Key | None, target: TargetRows) -> Array:
        if key is not None:
            return self._strengths[key, target]
        if target in self._overall_in_force:
            return strength_of_absent_class(self._overall_in_force[target], self.backend)
        return super().strength_in_force(key, target)

    @cached_property
    def _seen_weight(self) -> Array:
        return self.timeline.seen_weight(self.batch.counted)

    def _find_sweeps(self, batch: Batch, labels: list[Response]) -> Sweeps | None:
        settings, times, ends = batch.settings, self.timeline.times, self._ends
        wants_only_means = set(Layout.of(batch.schema, settings, batch.specs).sources) <= {MEAN}
        if not wants_only_means or settings.smooth == "auto" or settings.min_count or batch.options.noise:
            return None
        priors = fixed_priors(settings, batch.specs, batch.backend)
        targets = [
            SweptTarget(own, spec.type == "continuous", prior, [*checkpoints, ends.n_summed])
            for own, spec, prior, checkpoints in zip(labels, batch.specs, priors, ends.checkpoints, strict=True)
        ]
        rates = [times.half_lives_per_tick(half_life) for half_life in settings.half_lives] or [0.0]
        strength = STRENGTH_WITHOUT_PAST if settings.smooth == "bayes" else float(settings.smooth)
        activity = bool(settings.activity_read), batch.counted, times.tick_in_seconds
        return batch.backend.sweeps(
            SweepJob(self.timeline, targets, rates, strength, len(batch.schema.keys), *activity)
        )

    def _prepare_sweeps(self, sweeps: Sweeps) -> None:
        """Sums all rows as one category: at the last stop for the state, and at each checkpoint for its strength."""
        self._centres, overall = [], {}
        for number, spec in enumerate(self.batch.specs):
            sums = sweeps.overall(number)
            at_stops = Summary(sums[..., :2], {SPREAD: sums[..., 2:]}) if spec.type == "continuous" else Summary(sums)
            at_checkpoints = at_stops.map(lambda part: part[:, :-1])
            if self.settings.half_lives:
                at_checkpoints = at_checkpoints.faded(ROUNDING_MARGIN)
            self._centres.append(Centre.of(at_checkpoints.map(lambda part: part[None]), spec.type, self.backend))
            for half_life, target in enumerate(self.targets[number :: len(self.batch.specs)]):
                overall[target] = _last_cell(at_stops, half_life)
                if self._ends.checkpoints[number]:
                    self._overall_in_force[target] = _last_cell(at_checkpoints, half_life)
        self.overall = {target: overall[target] for target in self.targets}

    def _prepare_definition(self, labels: list[Response]) -> None:
        self._labels = dict(zip(self.targets, self.settings.by_track(labels), strict=True))
        self._ordered_codes: dict[Key, tuple[Array, Array]] = {}
        self._faded_labels, self._checkpoints, self._phases, self.baselines = {}, {}, {}, {}
        for target, stops in zip(self.targets, self.settings.by_track(self._ends.checkpoints), strict=True):
            self._faded_labels[target] = self.timeline.labels.pre_faded(self._labels[target], self._rate(target))
            self._checkpoints[target] = [self._checkpoint(target, stop) for stop in stops]
            self._phases[target] = self._find_phases(stops)
            usable = self._usable_overall(target).map(self.order.restore)
            self.baselines[target] = self.baseline(target, usable, by_row=True)
            if stops:
                self._overall_in_force[target] = self._checkpoints[target][-1][1]

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        reading, joining = self._arrange(key, codes)
        window = Window(
            joining, size, self.timeline.n_usable, self._decays[target], None if joining is reading else reading
        )
        table = summarise_windows(
            window, self._faded_labels[target], target.accumulators(codes), self.backend, unfaded=self._labels[target]
        )
        if self.settings.may_skip_rows:
            table.clear(reading < key.first_used_code(self.settings))
        strengths = self._strengths_by_phase(target, joining, size)
        if strengths is not None:
            self._strengths[key, target] = strengths[-1:]
        table = table.map(lambda part: part[:, None])
        evidence = Evidence(table, self.order.positions, self._phases[target], self.baselines[target], strengths)
        return evidence, self.total(target, codes, size)

    def activity(self, key: Key, codes: Array, sums: KeySums) -> Activity:
        (reading, _), wanted = self._ordered_codes.pop(key), self.settings.activity_read
        if not wanted:
            return Activity()
        xp, timeline, size, times = self.backend.xp, self.timeline, len(sums.counts), self.timeline.seen.times

        def weigh(decay: Decay | None) -> Array:
            return self.backend.running_sums(reading, size, self._seen_rows, timeline.n_seen, decay)[:, 0]

        def finish(values: Array, unknown: float) -> Array:
            return self.order.restore(xp.where(reading == UNKNOWN, unknown, values))

        count = recent = idle = None
        if "count" in wanted:
            count = finish(weigh(None), 0.0)
        if "recent" in wanted:
            rates = [self.times.half_lives_per_tick(half_life) for half_life in self.settings.half_lives]
            decays: list[Decay | None] = [Decay(times * rate, timeline.cutoff_times * rate) for rate in rates]
            recent = xp.stack([finish(weigh(decay), 0.0) for decay in decays or [None]])
        if "idle" in wanted:
            idle = times + self.backend.running_minima(reading, size, -times, timeline.n_seen)
            idle = finish(xp.where(xp.isinf(idle), float("nan"), idle * self.times.tick_in_seconds), float("nan"))
        return Activity(count, self._seen_weight if "total" in wanted else None, recent, idle)

    def _rate(self, target: TargetRows) -> float:
        return 0.0 if target.half_life is None else self.times.half_lives_per_tick(target.half_life)

    def _arrange(self, key: Key, codes: Array) -> tuple[Array, Array]:
        """The codes in order of time, and in the order in which labels fall due. The key's targets share them."""
        if key not in self._ordered_codes:
            reading, order = self.order.arrange(codes), self.timeline.label_order
            self._ordered_codes[key] = reading, reading if order is self.order else order.arrange(codes)
        return self._ordered_codes[key]

    @cached_property
    def _decays(self) -> dict[TargetRows, Decay | None]:
        def decay(rate: float) -> Decay:
            decay_times, cutoffs = self.timeline.labels.decay_times, self.timeline.cutoff_times
            return Decay(added := decay_times * rate, added if cutoffs is decay_times else cutoffs * rate)

        by_rate = {rate: decay(rate) for rate in set(map(self._rate, self.targets)) if rate}
        return {target: by_rate.get(self._rate(target)) for target in self.targets}

    @cached_property
    def _seen_rows(self) -> Response:
        return Response(self.backend.xp.zeros(self.batch.n_rows), self.order.arrange(self.batch.counted))

    def _usable_overall(self, target: TargetRows) -> Summary:
        """The sums behind each row's prior. Their decay is capped, so that a gap in the labels cannot underflow it."""
        xp, decay, n_usable = self.backend.xp, self._decays[target], self.timeline.n_usable
        if decay is not None:
            added = self.timeline.labels.label_decay_times(self._labels[target].weights) * self._rate(target)
            latest = xp.concatenate([xp.zeros(1), added])
            latest = latest[:-1] if n_usable is None else latest.take(n_usable)
            decay = Decay(added, xp.minimum(decay.read, latest + MOST_HALF_LIVES))
        window, faded = Window(None, 1, n_usable, decay), self._faded_labels[target]
        return summarise_windows(
            window, faded, self.row_accumulators(target), self.backend, unfaded=self._labels[target]
        )

    def _checkpoint(self, target: TargetRows, stop: int) -> tuple[Response, Summary]:
        """The labels that a new "bayes" strength goes by, as of the newest of them, and their summary."""
        queue, past = self.timeline.labels, self._labels[target].take(slice(stop))
        if rate := self._rate(target):
            times = queue.times[:stop]
            newest = (times if past.weights is None else times * (past.weights > 0)).max()
            ages = (times - newest).clip(None, 0.0) * rate
            past = past.scaled(self.backend.xp.exp2(ages) * ROUNDING_MARGIN)
        return past, summarise(Cells(), past, [SPREAD] if SPREAD in target.accumulators(None) else [], self.backend)

    def _find_phases(self, stops: list[int]) -> Array | None:
        """For each input row, how many checkpoints it may use."""
        starts = self.timeline.first_rows(self.timeline.n_usable, stops)
        if not starts:
            return None
        phases = self.backend.xp.zeros(self.batch.n_rows, dtype="uint8")
        for phase, (start, stop) in enumerate(pairwise([*starts, len(phases)]), 1):
            phases[start:stop] = phase
        return self.order.restore(phases)

    def _strengths_by_phase(self, target: TargetRows, codes: Array, size: int) -> Array | None:
        if self.settings.smooth != "bayes":
            return target.strength([], 1)
        first = self.backend.xp.full((1, target.spec.width), STRENGTH_WITHOUT_PAST)
        checkpoints = self._checkpoints[target]
        if not checkpoints:
            return first
        pasts = ((self._sum_by_code(codes[: len(past.values)], size, past), overall) for past, overall in checkpoints)
        return self.backend.xp.concatenate([first, target.strength(pasts, len(checkpoints))])

    def _sum_by_code(self, codes: Array, size: int, labels: Response) -> Summary:
        if 4 * len(codes) < size:  # Most of a full table would be empty.
            codes, distinct = self.backend.factorize(codes)
            size = FIRST + len(distinct)
        return summarise(Cells(codes, size), labels, [], self.backend)


def _last_cell(summary: Summary, half_life: int) -> Summary:
    return summary.map(lambda part: part[half_life, -1:, None])


class ShuffledScheme(OrderedScheme):
    """`Expanding()` without time: earlier rows in a random order, with the prior and strength of all rows."""

    def __init__(self, batch: Batch) -> None:
        if batch.backend.name != "numpy":
            self.row_copies = 1.0  # A compiled loop needs no sorted copies, and the baseline is one for all rows.
        twins = None if batch.copies is None else batch.copies.first
        super().__init__(batch, Order(random_order(batch.n_rows, batch.options.seed, batch.backend, twins)))
        self.baselines = self.baselines_of_all_rows()

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return summarise_windows(
            Window(codes, size, None), self.ordered[target], target.accumulators(codes), self.backend
        )

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, None]:
        return target.strength([(total, self.overall[target])], 1), None
