"""`Expanding()` in order of time: strictly earlier rows, for the prior and the strength too."""

from functools import cached_property
from itertools import pairwise

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import FIRST, Decay
from gpu_mte.encoding.accumulators.spread import SPREAD
from gpu_mte.encoding.accumulators.summary import Cells, Summary, Window, summarise, summarise_windows
from gpu_mte.encoding.reading.batch import Batch
from gpu_mte.encoding.schemes.base import TargetRows, Totals
from gpu_mte.encoding.schemes.ordered import OrderedScheme
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.limits import MOST_HALF_LIVES

STRENGTH_WITHOUT_PAST = 1.0


class FadedTotals(Totals):
    """With a half-life, rows are weighed as of the last time seen."""

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        if self.settings.half_life is None:
            return super().total(target, codes, size)
        cells, accumulators = Cells(codes, size), target.accumulators(codes)
        fading = [accumulator for accumulator in accumulators if accumulator.fades]
        summary = summarise(cells, target.response.scaled(self._shares_kept[target]), fading, self.backend)
        for accumulator in accumulators:
            if not accumulator.fades:
                part = accumulator.of_cells(cells, target.response, summary, self.backend)
                summary = summary.with_part(accumulator, part)
        return summary

    @property
    def sums_hold_counts(self) -> bool:
        return self.settings.half_life is None and super().sums_hold_counts

    @cached_property
    def _shares_kept(self) -> dict[TargetRows, Array]:
        assert self.batch.times is not None
        assert self.settings.half_life is not None
        ages = self.batch.times.in_half_lives(self.settings.half_life)
        return {target: _share_kept(ages, target.response.weights) for target in self.targets}


class ExpandingScheme(FadedTotals, OrderedScheme):
    def __init__(self, batch: Batch, timeline: Timeline) -> None:
        super().__init__(batch, timeline.order)
        self.timeline = timeline
        self.baselines = {
            target: self.baseline(target, self.usable(target, None, 1).map(self.order.restore), by_row=True)
            for target in self.targets
        }
        self._checkpoints: dict[TargetRows, list[tuple[int, Summary]]] = {}
        self.phases = {target: self._phases(self.phase_starts(target)) for target in self.targets}

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        decay = self.timeline.decay if codes is not None else self._overall_decay(target)
        window = Window(codes, size, self.timeline.before, decay)
        return summarise_windows(window, self.ordered[target], self.row_accumulators(target, codes), self.backend)

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        if self.settings.smooth != "bayes":
            return target.strength([], 1), None
        first, checkpoints = (
            self.backend.xp.full((1, target.spec.width), STRENGTH_WITHOUT_PAST),
            self._checkpoints[target],
        )
        if not checkpoints:
            return first, None
        pasts = ((self._summarise_past(target, codes, len(total.sums), stop), overall) for stop, overall in checkpoints)
        return self.backend.xp.concatenate([first, target.strength(pasts, len(checkpoints))]), self.phases[target]

    def phase_starts(self, target: TargetRows) -> list[int]:
        """The rows, in order, from which on a new strength is used."""
        if self.settings.smooth != "bayes":
            return []
        found = self.timeline.checkpoints(self.ordered[target].weights, self.batch.n_rows, self.backend)
        self._checkpoints[target] = [(stop, self._summarise_past(target, None, 1, stop)) for stop, _ in found]
        return [first_row for _, first_row in found]

    def _phases(self, starts: list[int]) -> Array | None:
        if not starts:
            return None
        phases = self.backend.xp.zeros(self.batch.n_rows, dtype="uint8")
        for phase, (start, stop) in enumerate(pairwise([*starts, len(phases)]), 1):
            phases[start:stop] = phase
        return self.order.restore(phases)

    def _summarise_past(self, target: TargetRows, codes: Array | None, size: int, stop: int) -> Summary:
        past, decay = self.ordered[target].take(slice(stop)), self.timeline.decay
        if decay is not None:
            past = past.scaled(self.backend.xp.exp2(decay.added[:stop] - decay.added[stop - 1]))
        if codes is not None:
            codes = codes[:stop]
            if 4 * stop < size:
                codes, distinct = self.backend.factorize(codes)
                size = FIRST + len(distinct)
        accumulators = [SPREAD] if codes is None and SPREAD in target.accumulators(None) else []
        return summarise(Cells(codes, size), past, accumulators, self.backend)

    def _overall_decay(self, target: TargetRows) -> Decay | None:
        """For all rows as one category, whose sums must not fade to nothing while there is no new target."""
        decay, weights, xp = self.timeline.decay, self.ordered[target].weights, self.backend.xp
        if decay is None:
            return None
        counted = xp.arange(len(decay.added)) if weights is None else xp.flatnonzero(weights > 0)
        if not len(counted):
            return decay
        before = xp.arange(len(decay.added)) if self.timeline.before is None else self.timeline.before
        latest = counted[xp.maximum(xp.searchsorted(counted, before) - 1, 0)]
        # Rows of no weight are moved to the last that had some, so that they do not age the sums either.
        moved = counted[xp.maximum(xp.searchsorted(counted, xp.arange(len(latest)), side="right") - 1, 0)]
        return Decay(decay.added[moved], xp.minimum(decay.read, decay.added[latest] + MOST_HALF_LIVES))


def _share_kept(ages: Array, weights: Array | None) -> Array:
    """Rows without a target can carry time far on. Fading then stops before the others round to nothing."""
    xp = namespace(ages)
    newest = 0.0 if weights is None else float(xp.where(weights > 0, ages, ages.min()).max())
    return xp.exp2((ages + max(0.0, -newest - MOST_HALF_LIVES)).clip(None, 0))
