"""`ExpandingScheme`'s numbers and state for means and a key's own statistics, from one sweep for all half-lives."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import UNKNOWN, Response
from gpu_mte.encoding.accumulators import SPREAD, Summary
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import STRENGTH_WITHOUT_PAST, Activity, strength_of_absent_class
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Features, Layout
from gpu_mte.encoding.schemes.base import Encodes, TargetRows
from gpu_mte.encoding.schemes.expanding import TimedTotals
from gpu_mte.encoding.schemes.timed_sums import ROUNDING_MARGIN
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.state import KeySums
from gpu_mte.encoding.statistics import Mean
from gpu_mte.encoding.targets import fixed_priors
from gpu_mte.limits import MOST_HALF_LIVES
from gpu_mte.sharing import cached_property

_MOST_UNROLLED = 16
"""Half-lives. The loops are compiled with a copy of their body for each."""


def sweeps_for(batch: Batch) -> Any:
    """None unless the job is of this kind, and the backend has sweeps for it."""
    settings, times = batch.settings, batch.times
    assert times is not None
    layout = Layout.of(batch.schema, settings, batch.specs)
    if set(layout.sources) - {Mean()} or settings.smooth == "auto" or settings.min_count or batch.options.noise:
        return None
    is_one_running_sum = not settings.half_lives and not settings.activity_read  # Which has a quicker loop.
    if is_one_running_sum or len(settings.half_lives) > _MOST_UNROLLED:
        return None
    rates = [times.half_lives_per_tick(half_life) for half_life in settings.half_lives] or [0.0]
    sweeps = batch.backend.sweeps(rates, [target.response for target in batch.targets], len(batch.schema.keys))
    if sweeps is None:
        return None
    amounts = [target.response.values for target in batch.targets if target.spec.type == "continuous"]
    largest = max([1.0, *(float(max(values.max(), -values.min())) for values in amounts)])
    return sweeps if batch.total_weight * largest * largest < sweeps.LARGEST_SQUARES else None


class _Stop(NamedTuple):
    """A point at which a target's sums are read out, for a new strength or for the state."""

    n_labels: int
    times: Sequence[float]
    """As of which they are weighed, for each half-life."""
    overall: list[Summary]
    """Of all those labels, likewise."""


class SweptScheme(TimedTotals, Encodes):
    def __init__(self, batch: Batch, sweeps: Any) -> None:
        assert batch.times is not None
        self.timeline = timeline = Timeline(batch.times, batch.options.rule, batch.backend)
        super().__init__(batch, timeline.usable_at(timeline.ticks[-1].item()) if batch.settings.as_of else None)
        self._sweeps, self.order, queue = sweeps, timeline.order, timeline.labels
        self._seen = sweeps.moments(timeline.seen.times)
        self._labelled = self._seen if queue is timeline.seen else sweeps.moments(queue.times)
        self._cutoffs = sweeps.moments(timeline.cutoff_times) if timeline.refresh else self._seen
        self._n_summed = len(self._sums.rows)
        self._last_summed = float(queue.stamps[self._n_summed - 1]) if self._n_summed else 0.0
        self._labels = [queue.order.arrange_response(_as_floats(target.response)) for target in batch.targets]
        self._stops = [self._find_stops(number) for number in range(len(batch.targets))]
        self.overall = dict(zip(self.targets, _by_track([stops[-1].overall for stops in self._stops]), strict=True))
        self._strengths: dict[tuple[Key, TargetRows], Array] = {}

    def encode_key(self, key: Key, codes: Array, size: int, features: Features) -> KeySums:
        reading, queue = self.order.arrange(codes), self.timeline.labels
        joining = reading if queue.order is self.order else queue.order.arrange(codes)
        steps: list[Callable[[], Any]] = [
            *(partial(self._write_means, key, number, reading, joining, size, features) for number in self._numbers),
            partial(self._write_activity, key, codes, reading, joining, size, features),
        ]
        *by_target, (counts, recent, idle) = self.backend.map(lambda step: step(), steps)
        return KeySums(counts, _by_track(by_target), recent, idle, self._sums.waiting_codes(codes))

    def strength_in_force(self, key: Key | None, target: TargetRows) -> Array:
        if key is not None:
            return self._strengths[key, target]
        h, number = divmod(self.targets.index(target), len(self._stops))
        if checkpoints := self._stops[number][:-1]:
            return strength_of_absent_class(checkpoints[-1].overall[h], self.backend)
        return super().strength_in_force(key, target)

    @property
    def _numbers(self) -> range:
        return range(len(self.batch.targets))

    def _tracks(self, number: int) -> list[TargetRows]:
        return self.targets[number :: len(self.batch.targets)]

    def _find_stops(self, number: int) -> list[_Stop]:
        """One for each "bayes" checkpoint that some row may use, and then the state's."""
        timeline, labels, rates = self.timeline, self._labels[number], self._sweeps.rates
        spec = self.batch.specs[number]
        sweep = self._sweeps.of_labels(None, 1, self._labelled, labels, with_spread=spec.type == "continuous")

        def stop(n_labels: int, times: Sequence[float], margin: float) -> _Stop:
            sums = sweep.sums_at(n_labels, times, margin)[:, :, None]
            if spec.type != "continuous":
                return _Stop(n_labels, times, [Summary(own) for own in sums])
            return _Stop(n_labels, times, [Summary(own[..., :2], {SPREAD: own[..., 2:]}) for own in sums])

        checkpoints = timeline.usable_checkpoints(labels.weights) if self.settings.smooth == "bayes" else []
        stops = [stop(n, [timeline.labels.stamps[n - 1]] * len(rates), self._margin) for n in checkpoints]
        newest = self._last_summed
        if labels.weights is not None:  # As in `TimedSums`, rows without a target do not fade the others away.
            summed = slice(self._n_summed)
            newest = timeline.labels.times[summed].max(where=labels.weights[summed] > 0, initial=0.0)
        times = [min(self._last_summed, newest + MOST_HALF_LIVES / rate) if rate else newest for rate in rates]
        return [*stops, stop(self._n_summed, times, 1.0)]

    @property
    def _margin(self) -> float:
        return ROUNDING_MARGIN if self.settings.half_lives else 1.0

    def _write_means(
        self, key: Key, number: int, reading: Array, joining: Array, size: int, features: Features
    ) -> list[Summary]:
        """Returns the key's total under each half-life."""
        timeline, tracks, n_rows = self.timeline, self._tracks(number), self.batch.n_rows
        sweep = self._sweeps.of_labels(joining, size, self._labelled, self._labels[number])
        readers, (*checkpoints, last) = (reading, self._cutoffs, timeline.n_usable), self._stops[number]
        first_used, smooth = key.first_used_code(self.settings), self.settings.smooth
        strengths = np.full((len(tracks), tracks[0].spec.width), STRENGTH_WITHOUT_PAST if smooth == "bayes" else smooth)
        space = features.space_for_means(key, number)
        if space is not None:
            toward = self._priors[number] if space.toward is None else self._in_order(space.toward)
            out, is_known = map(self._ordered_space, (space.values, space.is_known))
        starts = timeline.first_rows(timeline.n_usable, [checkpoint.n_labels for checkpoint in checkpoints])
        for checkpoint, rows in zip([None, *checkpoints], pairwise([0, *starts, n_rows]), strict=True):
            if checkpoint is not None:
                strengths = self._estimate_strengths(tracks[0], sweep, checkpoint)
            if space is not None:
                sweep.write_means(readers, slice(*rows), first_used, strengths, toward, out, is_known)
        self._strengths.update(((key, track), own[None]) for track, own in zip(tracks, strengths, strict=True))
        if space is not None:
            self._restore((out, is_known), (space.values, space.is_known))
            features.write_means(key, number, space)
        return [Summary(sums[:, None]) for sums in sweep.sums_at(last.n_labels, last.times)]

    def _estimate_strengths(self, target: TargetRows, sweep: Any, stop: _Stop) -> Array:
        sums = sweep.sums_at(stop.n_labels, stop.times, self._margin, only_used=True)
        pasts = zip((Summary(own[:, None]) for own in sums), stop.overall, strict=True)
        return target.strength(pasts, len(sums))

    def _write_activity(
        self, key: Key, codes: Array, reading: Array, joining: Array, size: int, features: Features
    ) -> tuple[Array, Array, Array]:
        """Returns what the state keeps of it."""
        timeline, wanted, n_rows = self.timeline, self.settings.activity_read, self.batch.n_rows
        if not wanted:
            features.write_key(key, codes, Activity())
            return self._sums.counts(codes, size), None, None
        space, tick = features.space_for_activity(key), self.times.tick_in_seconds
        outs = [self._ordered_space(part) for part in (space.count, space.recent, space.idle)]
        sweep = summed = self._sweeps.of_rows(reading, size, self._seen, self.order.arrange(self.batch.weights))
        readers = reading, self._cutoffs, timeline.n_seen
        (turn,) = timeline.first_rows(timeline.n_seen, [self._n_summed])
        if timeline.labels is not timeline.seen:
            weights = timeline.labels.order.arrange(self.batch.weights)
            summed = self._sweeps.of_rows(joining, size, self._labelled, weights)
        sweep.write_activity(readers, slice(0, turn), self._seen.times, tick, outs)
        counts, recent, idle = summed.activity_at(self._n_summed, self._last_summed)
        sweep.write_activity(readers, slice(turn, n_rows), self._seen.times, tick, outs)
        self._restore(outs, (space.count, space.recent, space.idle))
        features.write_key(key, codes, space._replace(total=self._seen_weight if "total" in wanted else None))
        counts[UNKNOWN] = 0
        return counts, recent if "recent" in wanted else None, idle * tick if "idle" in wanted else None

    @cached_property
    def _priors(self) -> list[Array | None]:
        """For each target that has a fixed one, a column of it."""
        priors = fixed_priors(self.settings, self.batch.specs, self.backend)
        return [None if prior is None else np.tile(prior, len(self._sweeps.rates)).reshape(-1, 1) for prior in priors]

    @cached_property
    def _seen_weight(self) -> Array:
        return self.timeline.seen_weight(self.batch.weights)

    def _in_order(self, columns: Array) -> Array:
        return columns if self.order.rows is None else columns.take(self.order.rows, axis=1)

    def _ordered_space(self, columns: Array | None) -> Array | None:
        return columns if columns is None or self.order.rows is None else np.empty_like(columns)

    def _restore(self, ordered: Sequence[Array], spaces: Sequence[Array]) -> None:
        for columns, space in zip(ordered, spaces, strict=True):
            for values, out in zip(columns, space, strict=True) if columns is not space else ():
                out[...] = self.backend.take(values, self.order.positions)


def _by_track(by_target: Sequence[Sequence[Summary]]) -> tuple[Summary, ...]:
    return tuple(summary for of_half_life in zip(*by_target, strict=True) for summary in of_half_life)


def _as_floats(labels: Response) -> Response:
    return labels if labels.n_classes else labels._replace(values=labels.values.astype("float64", copy=False))
