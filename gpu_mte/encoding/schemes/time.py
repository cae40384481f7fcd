"""`Expanding()`: a row may use only what was known by its cut-off, for the prior and the strength too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpu_mte.arrays import Array, allow_underflow
from gpu_mte.backends import FIRST, UNKNOWN, Decay, Order, Response, Window
from gpu_mte.backends.threads import cached_property
from gpu_mte.backends.types import ROUNDING_MARGIN, KeyJob, SweepJob, Sweeps, SweptTarget
from gpu_mte.encoding.accumulators import SPREAD, Cells, Summary, summarise, summarise_windows
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import STRENGTH_WITHOUT_PAST, Activity, Evidence, strength_of_absent_class
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.schemes.base import OrderedScheme, Scheme, TargetRows, Totals, random_order
from gpu_mte.encoding.schemes.timeline import TimedSums, Timeline
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.statistics import MEAN
from gpu_mte.encoding.targets import Target, fixed_priors
from gpu_mte.encoding.times import Tally, TimedRows
from gpu_mte.limits import MOST_HALF_LIVES


class TimedTotals(Totals):
    """`Totals` of rows that have times: the sums fade. With `waiting` rows, the state gets a history of those."""

    def __init__(self, batch: Batch, waiting: Array | None = None) -> None:
        super().__init__(batch)
        assert batch.times is not None
        self._has_history = waiting is not None
        self._has_clock = self._has_history or self.settings.needs_time
        targets = _with_weights_as_given(batch) if self._has_history else batch.targets
        self._sums = TimedSums(TimedRows(batch.times, batch.counted, targets), waiting, self.settings, self.backend)
        # For each track that has passed a checkpoint: the keys' strengths, and the summary of the labels behind them.
        self._strengths: dict[tuple[Key, TargetRows], Array] = {}
        self._behind_strengths: dict[TargetRows, Summary] = {}

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return self._sums.total(target.track, codes, size)

    def overall_sums(self) -> KeySums:
        return self._sums.overall_sums(list(self.overall.values()))

    def key_sums(self, codes: Array, totals: Sequence[Summary]) -> KeySums:
        return self._sums.key_sums(codes, totals) if self._has_clock else super().key_sums(codes, totals)

    def completed(self, state: State) -> State:
        history = self._sums.history(self.batch.options.rule) if self._has_history else None
        state = replace(state, clock=self._sums.clock if self._has_clock else None, history=history)
        if history is None or state.weight_scale is None:
            return state

        def in_force(key: Key, target: TargetRows) -> Array:
            return self._strengths.get((key, target), self._first_strength(target))

        def of_absent_class(labels: Summary | None) -> float:
            return float(strength_of_absent_class(labels, self.backend)[0, 0]) if labels else STRENGTH_WITHOUT_PAST

        absent = tuple(of_absent_class(self._behind_strengths.get(target)) for target in self.targets)
        return replace(
            state,
            history=replace(history, absent_strengths=absent),
            strengths={key: tuple(in_force(key, target) for target in self.targets) for key in state.sums},
            weight_scale=state.weight_scale._replace(unit=1.0),
        )

    def _first_strength(self, target: TargetRows) -> Array:
        return self.backend.xp.full((1, target.spec.width), STRENGTH_WITHOUT_PAST)


def _with_weights_as_given(batch: Batch) -> tuple[Target, ...]:
    """A batch has divided relative weights by the mean of all its rows, of which an early one must know nothing."""
    if batch.weight_scale is None or batch.weight_scale.unit == 1:
        return batch.targets

    def as_given(labels: Response) -> Response:
        return labels._replace(weights=batch.weights * (labels.weights > 0))  # type: ignore[operator]

    return tuple(replace(target, response=as_given(target.response)) for target in batch.targets)


class _Track(NamedTuple):
    """What all keys share of one target under one half-life. Labels are in the order in which they fall due."""

    labels: Response
    decay: Decay | None
    checkpoints: list[tuple[Response, Summary]]
    """The labels that each new "bayes" strength goes by, and their summary."""
    phases: Array | None
    """For each input row, how many checkpoints it may use."""


class TimeScheme(TimedTotals, Scheme):
    """Rows read in order of time, and labels join the sums in the order in which they become usable.

    `cross_fit` and `activity` are the definition, for any statistic. Means and counts come instead from the backend's
    `sweeps`, if it has them for the job.
    """

    @allow_underflow
    def __init__(self, batch: Batch) -> None:
        assert batch.times is not None
        settings, n_summed = batch.settings, batch.n_rows
        self.timeline = timeline = Timeline(batch.times, batch.options.rule, batch.backend)
        self.order, self._rates = timeline.order, batch.times.rates(settings)
        if settings.as_of:
            n_summed = batch.n_rows - 1 if timeline.n_usable is None else int(timeline.n_usable[-1])
        self._swept = []
        priors = fixed_priors(settings, batch.specs, batch.backend)
        for target, prior in zip(_with_weights_as_given(batch), priors, strict=True):
            labels, stops, units = timeline.label_order.arrange_response(target.response), list[int](), None
            if settings.smooth == "bayes":
                stops = [stop for stop in timeline.checkpoints(labels.weights, Tally()) if stop <= n_summed]
                units = Tally().units(labels)
            self._swept.append(SweptTarget(labels, target.spec.type == "continuous", prior, [*stops, n_summed], units))
        self._sweeps = self._find_sweeps(batch)
        self.row_copies = 4.0 if self._sweeps is None else 0.0
        super().__init__(batch, timeline.waiting_rows(n_summed) if settings.as_of else None)
        if self._sweeps is None:
            self.baselines = {}
            self._tracks = {target: self._prepare(target) for target in self.targets}
        else:
            self._sweep_all_rows(self._sweeps)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        track, reading, label_order = self._tracks[target], self.order.arrange(codes), self.timeline.label_order
        joining = reading if label_order is self.order else label_order.arrange(codes)
        window = Window(joining, size, self.timeline.n_usable, track.decay, None if joining is reading else reading)
        unfaded = self._swept[target.track % len(self._swept)].labels
        table = summarise_windows(window, track.labels, target.accumulators(codes), self.backend, unfaded)
        if self.settings.may_skip_rows:
            table.clear(reading < key.first_used_code(self.settings))
        strengths = self._first_strength(target) if self.settings.smooth == "bayes" else target.strength([], 1)
        if track.checkpoints:
            pasts = ((self._sum_by_code(joining, size, past), overall) for past, overall in track.checkpoints)
            strengths = self.backend.xp.concatenate([strengths, target.strength(pasts, len(track.checkpoints))])
            self._strengths[key, target] = strengths[-1:]
        table = table.map(lambda part: part[:, None])
        evidence = Evidence(table, self.order.positions, track.phases, self.baselines[target], strengths)
        return evidence, self.total(target, codes, size)

    def activity(self, key: Key, codes: Array, sums: KeySums) -> Activity:
        if not (wanted := self.settings.activity_read):
            return Activity()
        xp, timeline, reading, size = self.backend.xp, self.timeline, self.order.arrange(codes), len(sums.counts)
        count = recent = idle = None

        def weigh(rate: float) -> Array:
            return self.order.restore(xp.where(reading == UNKNOWN, 0.0, self._weigh_seen(reading, size, rate)))

        if "count" in wanted:
            count = weigh(0.0)
        if "recent" in wanted:
            recent = xp.stack(list(map(weigh, self._rates)))
        if "idle" in wanted:
            times = timeline.seen.times
            idle = times + self.backend.running_minima(Window(reading, size, timeline.n_seen), -times)
            idle = xp.where(xp.isinf(idle) | (reading == UNKNOWN), math.nan, idle * timeline.times.tick_in_seconds)
            idle = self.order.restore(idle)
        return Activity(count, self._n_seen, recent, idle)

    def _weigh_seen(self, codes: Array | None, size: int, rate: float) -> Array:
        """For each row in order of time, the rows of its code that it sees."""
        timeline = self.timeline
        rows = Response(self.backend.xp.zeros(self.batch.n_rows), self.order.arrange(self.batch.counted))
        decay = Decay(timeline.seen.times * rate, timeline.cutoff_times * rate) if rate else None
        return self.backend.running_sums(Window(codes, size, timeline.n_seen, decay), rows)[:, 0]

    @cached_property
    def _n_seen(self) -> Array | None:
        return self.order.restore(self._weigh_seen(None, 1, 0.0)) if "total" in self.settings.activity_read else None

    def _prepare(self, target: TargetRows) -> _Track:
        """Also sets the track's baseline: the sums behind each row's prior."""
        xp, timeline, queue = self.backend.xp, self.timeline, self.timeline.labels
        half_life, number = divmod(target.track, len(self._swept))
        (labels, _, _, (*stops, _), units), rate = self._swept[number], self._rates[half_life]
        faded, waits, decay, of_prior = queue.pre_faded(labels, rate), 0.0, None, None
        if units is not None:  # To divide a reader's weights by its unit, let them fade for that much longer.
            faded, waits = faded.scaled(1 / units.min()), xp.log2(timeline.by_reader(units) / units.min())
        if rate or units is not None:
            cutoffs, added = timeline.cutoff_times * rate, queue.label_decay_times(labels.weights) * rate
            decay = Decay(queue.decay_times * rate, cutoffs + waits)
            # The prior's decay is capped, so that a gap in the labels cannot underflow it.
            most = timeline.by_reader(xp.append(xp.zeros(1), added)) + MOST_HALF_LIVES
            of_prior = Decay(added, xp.minimum(cutoffs, most) + waits)
        window = Window(None, 1, timeline.n_usable, of_prior)
        usable = summarise_windows(window, faded, self.row_accumulators(target), self.backend, labels)
        self.baselines[target] = self.baseline(target, usable.map(self.order.restore), by_row=True)
        if not stops:
            return _Track(faded, decay, [], None)
        checkpoints = [self._checkpoint(target, self._swept[number], stop, rate) for stop in stops]
        self._behind_strengths[target] = checkpoints[-1][1]
        steps = xp.zeros(self.batch.n_rows + 1, dtype="uint8")
        steps[stops] = 1
        phases = timeline.by_reader(steps.cumsum(dtype="uint8"))
        return _Track(faded, decay, checkpoints, self.order.restore(phases))

    def _checkpoint(self, target: TargetRows, own: SweptTarget, stop: int, rate: float) -> tuple[Response, Summary]:
        """The first labels, as of the newest of them."""
        past = own.labels.take(slice(stop))
        if rate or own.units is not None:
            times = self.timeline.labels.times[:stop]
            newest = (times if past.weights is None else times * (past.weights > 0)).max()
            past = past.scaled(self.backend.xp.exp2((times - newest).clip(None, 0.0) * rate) * self._scale(own, stop))
        return past, summarise(Cells(), past, [SPREAD] if own.is_amount else [], self.backend)

    def _scale(self, own: SweptTarget, stops: list[int] | int) -> Array | float:
        """What the weights are multiplied by at these checkpoints, with a last axis of length 1."""
        margin = ROUNDING_MARGIN if any(self._rates) else 1.0
        return margin if own.units is None else margin / own.units[stops, None]

    def _sum_by_code(self, codes: Array, size: int, labels: Response) -> Summary:
        codes = codes[: len(labels.values)]
        if 4 * len(codes) < size:  # Most of a full table would be empty.
            codes, distinct = self.backend.factorize(codes)
            size = FIRST + len(distinct)
        return summarise(Cells(codes, size), labels, [], self.backend)

    def encode_key(self, key: Key, codes: Array, size: int, features: Features) -> KeySums:
        if self._sweeps is None:
            return super().encode_key(key, codes, size, features)
        means = [features.space_for_means(key, number) for number in range(len(self._swept))]
        activity, wanted = features.space_for_activity(key), self.settings.activity_read
        first_used = key.first_used_code(self.settings) if self.settings.may_skip_rows else 0
        outs = (activity.count, activity.recent, activity.idle)
        swept = self._sweeps.encode_key(KeyJob(codes, size, first_used, partial(self._estimate, key), means, outs))
        for number, space in enumerate(means):
            if space is not None:
                features.write_means(key, number, space)
        features.write_key(key, codes, activity._replace(total=self._n_seen))
        totals = tuple(self._for_state(Summary(sums[:, None])) for sums in swept.totals)
        counts = self._sums.counts(codes, size) if swept.counts is None else swept.counts
        counts[UNKNOWN] = 0
        recent, idle = swept.recent if "recent" in wanted else None, swept.idle if "idle" in wanted else None
        return KeySums(counts, totals, recent, idle, self._sums.waiting_codes(codes))

    def _find_sweeps(self, batch: Batch) -> Sweeps | None:
        settings = batch.settings
        wants_only_means = set(Layout.of(batch.schema, settings, batch.specs).sources) <= {MEAN}
        if not wants_only_means or settings.smooth == "auto" or settings.min_count or batch.options.noise:
            return None
        strength = STRENGTH_WITHOUT_PAST if settings.smooth == "bayes" else float(settings.smooth)
        activity = bool(settings.activity_read), batch.counted, self.timeline.times.tick_in_seconds
        job = SweepJob(self.timeline, self._swept, self._rates, strength, len(batch.schema.keys), *activity)
        return batch.backend.sweeps(job)

    def _sweep_all_rows(self, sweeps: Sweeps) -> None:
        """As one category: at the last stop for the state, and at each checkpoint for its strength."""
        by_target = [sweeps.overall(number) for number in range(len(self._swept))]
        self.overall, self._overall_at_checkpoints = {}, {}
        for target in self.targets:
            half_life, number = divmod(target.track, len(self._swept))
            own, sums = self._swept[number], by_target[number][half_life][None]
            at_stops = Summary(sums[..., :2], {SPREAD: sums[..., 2:]}) if own.is_amount else Summary(sums)
            self.overall[target] = self._for_state(_some_stops(at_stops, slice(-1, None)))
            self._overall_at_checkpoints[target] = scaled = self._scaled(own, at_stops, slice(None))
            if own.stops[:-1]:
                self._behind_strengths[target] = _some_stops(scaled, slice(-2, -1))

    def _estimate(self, key: Key, track: int, checkpoints: slice, sums: Array) -> Array:
        """The `Estimate` of the sweeps."""
        target, own = self.targets[track], self._swept[track % len(self._swept)]
        overall = _some_stops(self._overall_at_checkpoints[target], checkpoints)
        strengths = target.strength([(self._scaled(own, Summary(sums), checkpoints), overall)], sums.shape[1])
        assert strengths is not None
        self._strengths[key, target] = strengths[-1:]
        return strengths

    def _scaled(self, own: SweptTarget, sums: Summary, checkpoints: slice) -> Summary:
        return sums.faded(self._scale(own, own.stops[checkpoints]))

    def _for_state(self, sums: Summary) -> Summary:
        """Without a history, it keeps the weights in the unit of all rows."""
        scale = self.batch.weight_scale
        return sums if self._has_history or scale is None or scale.unit == 1 else sums.faded(1 / scale.unit)


def _some_stops(summary: Summary, stops: slice) -> Summary:
    return summary.map(lambda part: part[:, stops])


class ShuffledScheme(OrderedScheme):
    """`Expanding()` without time: earlier rows in a random order, with the prior and strength of all rows."""

    def __init__(self, batch: Batch) -> None:
        if batch.backend.name != "numpy":
            self.row_copies = 1.0  # A compiled loop needs no sorted copies, and the baseline is one for all rows.
        twins = None if batch.copies is None else batch.copies.first
        super().__init__(batch, Order(random_order(batch.n_rows, batch.options.seed, batch.backend, twins)))
        self.baselines = self.baselines_of_all_rows()

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        window = Window(codes, size, None)
        return summarise_windows(window, self.ordered[target], target.accumulators(codes), self.backend)

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, None]:
        return target.strength([(total, self.overall[target])], 1), None
