"""`Expanding()` in order of time: only what was known by a row's cut-off, for the prior and the strength too."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, UNKNOWN, Decay, Response
from gpu_mte.encoding.accumulators import SPREAD, Cells, Summary, Window, summarise, summarise_windows
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import STRENGTH_WITHOUT_PAST, Activity, Evidence, strength_of_absent_class
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.schemes.base import Scheme, TargetRows, Totals
from gpu_mte.encoding.schemes.timed_sums import ROUNDING_MARGIN, TimedSums
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.times import History, TimedRows
from gpu_mte.limits import MOST_HALF_LIVES
from gpu_mte.sharing import cached_property


class TimedTotals(Totals):
    def __init__(self, batch: Batch, is_summed: Array | None = None) -> None:
        """With flags, the state gets a history that holds the other rows."""
        super().__init__(batch)
        assert batch.times is not None
        self.times = batch.times
        self._sums = TimedSums(
            TimedRows(batch.times, batch.weights, batch.targets), is_summed, self.settings, self.backend
        )
        self._is_timeless = is_summed is None and not self.settings.needs_time

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return self._sums.total(self.targets.index(target), codes, size)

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
        start = self.times.clock(self.times.ticks.min().item())
        history = History(self.batch.options.rule, rows, self._sums.label_weights, start)
        if self.settings.smooth != "bayes":
            return replace(state, history=history)
        strengths = {key: tuple(self.strength_in_force(key, target) for target in self.targets) for key in state.sums}
        absent = tuple(float(self.strength_in_force(None, target)[0, 0]) for target in self.targets)
        return replace(state, history=replace(history, absent_strengths=absent), strengths=strengths)

    def strength_in_force(self, key: Key | None, target: TargetRows) -> Array:
        """Without a key, that of a class which has no rows yet."""
        return self.backend.xp.full((1, 1 if key is None else target.spec.width), STRENGTH_WITHOUT_PAST)


class ExpandingScheme(TimedTotals, Scheme):
    """Rows read in order of time, and labels join the sums in the order in which they become usable."""

    row_copies = 4.0

    def __init__(self, batch: Batch) -> None:
        assert batch.times is not None
        self.timeline = timeline = Timeline(batch.times, batch.options.rule, batch.backend)
        super().__init__(batch, timeline.usable_at(timeline.ticks[-1].item()) if batch.settings.as_of else None)
        self.order = timeline.order
        queued = [timeline.labels.order.arrange_response(target.response) for target in batch.targets]
        self._labels = dict(zip(self.targets, self.settings.by_track(queued), strict=True))
        self._faded_labels = {
            target: timeline.labels.pre_faded(labels, self._rate(target)) for target, labels in self._labels.items()
        }
        self._checkpoints = {target: self._find_checkpoints(target) for target in self.targets}
        self.baselines = {
            target: self.baseline(target, self._usable_overall(target).map(self.order.restore), by_row=True)
            for target in self.targets
        }
        self._phases = {target: self._find_phases(target) for target in self.targets}
        self._ordered_codes: dict[Key, tuple[Array, Array]] = {}
        self._strengths: dict[tuple[Key, TargetRows], Array] = {}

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
        strengths = self._strengths[key, target] = self._strengths_by_phase(target, joining, size)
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

    def strength_in_force(self, key: Key | None, target: TargetRows) -> Array:
        if key is not None:
            return self._strengths[key, target][-1:]
        if checkpoints := self._checkpoints[target]:
            return strength_of_absent_class(checkpoints[-1][2], self.backend)
        return super().strength_in_force(key, target)

    def _rate(self, target: TargetRows) -> float:
        return 0.0 if target.half_life is None else self.times.half_lives_per_tick(target.half_life)

    def _arrange(self, key: Key, codes: Array) -> tuple[Array, Array]:
        """The codes in the order of reading, and of joining. All the key's targets share them."""
        if key not in self._ordered_codes:
            reading, order = self.order.arrange(codes), self.timeline.labels.order
            self._ordered_codes[key] = reading, reading if order is self.order else order.arrange(codes)
        return self._ordered_codes[key]

    @cached_property
    def _decays(self) -> dict[TargetRows, Decay | None]:
        def decay(rate: float) -> Decay:
            stamps, cutoffs = self.timeline.labels.stamps, self.timeline.cutoff_times
            return Decay(added := stamps * rate, added if cutoffs is stamps else cutoffs * rate)

        by_rate = {rate: decay(rate) for rate in set(map(self._rate, self.targets)) if rate}
        return {target: by_rate.get(self._rate(target)) for target in self.targets}

    @cached_property
    def _seen_rows(self) -> Response:
        return Response(self.backend.xp.zeros(self.batch.n_rows), self.order.arrange(self.batch.weights))

    @cached_property
    def _seen_weight(self) -> Array:
        return self.timeline.seen_weight(self.batch.weights)

    def _usable_overall(self, target: TargetRows) -> Summary:
        """For all rows as one category, whose sums must not fade to nothing while there is no new label."""
        xp, decay, n_usable = self.backend.xp, self._decays[target], self.timeline.n_usable
        if decay is not None:
            added = self.timeline.labels.label_stamps(self._labels[target].weights) * self._rate(target)
            latest = xp.concatenate([xp.zeros(1), added])
            latest = latest[:-1] if n_usable is None else latest.take(n_usable)
            decay = Decay(added, xp.minimum(decay.read, latest + MOST_HALF_LIVES))
        window, faded = Window(None, 1, n_usable, decay), self._faded_labels[target]
        return summarise_windows(
            window, faded, self.row_accumulators(target), self.backend, unfaded=self._labels[target]
        )

    def _find_checkpoints(self, target: TargetRows) -> list[tuple[int, Response, Summary]]:
        """For each new "bayes" strength: how many labels it goes by, those labels, and their summary."""
        if self.settings.smooth != "bayes":
            return []
        queue, labels, found = self.timeline.labels, self._labels[target], []
        accumulators = [SPREAD] if SPREAD in target.accumulators(None) else []
        for stop in self.timeline.usable_checkpoints(labels.weights):
            past = labels.take(slice(stop))
            if rate := self._rate(target):
                ages = (queue.times[:stop] - queue.stamps[stop - 1]) * rate
                past = past.scaled(self.backend.xp.exp2(ages) * ROUNDING_MARGIN)
            found.append((stop, past, summarise(Cells(), past, accumulators, self.backend)))
        return found

    def _find_phases(self, target: TargetRows) -> Array | None:
        """For each input row, how many checkpoints it may use."""
        starts = self.timeline.first_rows(self.timeline.n_usable, [stop for stop, *_ in self._checkpoints[target]])
        if not starts:
            return None
        phases = self.backend.xp.zeros(self.batch.n_rows, dtype="uint8")
        for phase, (start, stop) in enumerate(pairwise([*starts, len(phases)]), 1):
            phases[start:stop] = phase
        return self.order.restore(phases)

    def _strengths_by_phase(self, target: TargetRows, codes: Array, size: int) -> Array | None:
        if self.settings.smooth != "bayes":
            return target.strength([], 1)
        first, checkpoints = (
            self.backend.xp.full((1, target.spec.width), STRENGTH_WITHOUT_PAST),
            self._checkpoints[target],
        )
        if not checkpoints:
            return first
        pasts = ((self._sum_by_code(codes[:stop], size, past), overall) for stop, past, overall in checkpoints)
        return self.backend.xp.concatenate([first, target.strength(pasts, len(checkpoints))])

    def _sum_by_code(self, codes: Array, size: int, labels: Response) -> Summary:
        if 4 * len(codes) < size:  # Most of a full table would be empty.
            codes, distinct = self.backend.factorize(codes)
            size = FIRST + len(distinct)
        return summarise(Cells(codes, size), labels, [], self.backend)
