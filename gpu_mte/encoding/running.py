"""The schemes in which every row has sums of its own: expanding, leave-one-out, and very many folds."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import FIRST, Backend, Decay, Response
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.crossfit import CrossFit, checked_baseline
from gpu_mte.encoding.folds import Folds
from gpu_mte.encoding.quantiles import running_quantiles
from gpu_mte.encoding.schema import ALL_ROWS, Key
from gpu_mte.encoding.statistics import Baseline, Evidence
from gpu_mte.encoding.summary import Summary, leave_folds_out, spread_gain, summarise
from gpu_mte.encoding.timeline import MOST_HALF_LIVES, Timeline, first_of_run

CHECKPOINT_WEIGHTS = [4.0**power for power in range(2, 32)]
"""In time order, the "bayes" strength is estimated afresh when the past reaches each of these weights."""
STRENGTH_WITHOUT_PAST = 1.0

_STRENGTH_FOLDS = 5


class RunningFit(CrossFit):
    """Subclasses set `baseline` and `phases`, each row's row in the table of strengths."""

    baseline: Baseline
    phases: Array | None = None

    def __init__(self, batch: Batch, number: int, timeline: Timeline) -> None:
        super().__init__(batch, number)
        self.timeline = timeline
        self.ordered = self.response if timeline.order is None else self.response.take(timeline.order)
        # Noise is scaled by the spread of each row's baseline, which is otherwise not worth its cost.
        self.is_noisy = batch.training.noise > 0

    def cross_fit(self, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        total = self.total(codes, size)
        ordered_codes = self.timeline.arrange(codes)
        table = self.usable(key, ordered_codes, size)
        first_used = self.settings.first_used_code(len(key))
        if int(codes.min()) < first_used:
            table.clear(ordered_codes < first_used)
        strength = self.key_strength(key, ordered_codes, total)
        table = table.map(lambda part: part[:, None])
        return Evidence(table, self.timeline.positions, self.phases, self.baseline, strength), total

    def key_strength(self, key: Key, ordered_codes: Array, total: Summary) -> Array | None:
        raise NotImplementedError

    def usable(self, key: Key, codes: Array | None, size: int) -> Summary:
        """For each row in order, the summary of the rows that it may use."""
        decay = self.timeline.decay if codes is not None else self.overall_decay()
        summary = self.running(codes, size, self.ordered, self.timeline.before, decay)
        return self.add_running_quantiles(summary, codes, None, decay)

    def overall_decay(self) -> Decay | None:
        """For all rows as one category, whose sums must not fade to nothing while there is no new target."""
        decay, weights, xp = self.timeline.decay, self.ordered.weights, self.backend.xp
        if decay is None:
            return None
        counted = xp.arange(len(decay.added)) if weights is None else xp.flatnonzero(weights > 0)
        if not len(counted):
            return decay
        latest = counted[xp.maximum(xp.searchsorted(counted, self.before()) - 1, 0)]
        # Rows of no weight are moved to the last that had some, so that they do not age the sums either.
        moved = counted[xp.maximum(xp.searchsorted(counted, xp.arange(len(latest)), side="right") - 1, 0)]
        return Decay(decay.added[moved], xp.minimum(decay.read, decay.added[latest] + MOST_HALF_LIVES))

    def running(
        self, codes: Array | None, size: int, response: Response, before: Array | None, decay: Decay | None
    ) -> Summary:
        backend = self.backend
        sums = backend.running_sums(codes, size, response, before, decay)
        if self.spec.type != "continuous" or not (self.settings.needs_spread or (codes is None and self.is_noisy)):
            return Summary(sums)
        # A row adds to the spread what it gains on joining those before it, and gains are simply summed.
        joining = None if decay is None else Decay(decay.added, decay.added)
        earlier = (
            sums if before is None and decay is None else backend.running_sums(codes, size, response, None, joining)
        )
        weights = backend.xp.ones(len(sums)) if response.weights is None else response.weights
        own = Summary(backend.xp.stack([weights, weights * response.values], axis=1))
        gains = Response(spread_gain(Summary(earlier), own)[:, 0])
        return Summary(sums, backend.running_sums(codes, size, gains, before, decay)[:, 1:])

    def add_running_quantiles(
        self, summary: Summary, codes: Array | None, after: Array | None, decay: Decay | None
    ) -> Summary:
        if not self.levels:
            return summary
        quantiles = running_quantiles(codes, self.ordered, self.before(), after, decay, self.levels, self.backend)
        return replace(summary, quantiles=quantiles)

    def before(self) -> Array:
        before = self.timeline.before
        return self.backend.xp.arange(len(self.ordered.values), dtype="int64") if before is None else before


class ShuffledFit(RunningFit):
    """Earlier rows in a random order, with the prior and strength of all rows."""

    def __init__(self, batch: Batch, number: int, timeline: Timeline) -> None:
        super().__init__(batch, number, timeline)
        self.baseline = Baseline(self.overall.map(lambda part: part[0]), False, self.fixed_prior)

    def key_strength(self, key: Key, ordered_codes: Array, total: Summary) -> Array | None:
        return self.strength([(total, self.overall)], 1)


class PastFit(RunningFit):
    """Strictly earlier rows, for the prior and the strength too."""

    def __init__(self, batch: Batch, number: int, timeline: Timeline) -> None:
        super().__init__(batch, number, timeline)
        overall = self.usable(ALL_ROWS, None, 1)
        self.baseline = Baseline(overall.map(timeline.restore), True, self.fixed_prior)
        if starts := self.phase_starts():
            phases = self.backend.xp.zeros(len(overall.sums), dtype="uint8")
            for phase, (start, stop) in enumerate(pairwise([*starts, len(phases)]), 1):
                phases[start:stop] = phase
            self.phases = timeline.restore(phases)

    def phase_starts(self) -> list[int]:
        """The rows, in order, from which on a new strength is used."""
        if self.settings.smooth != "bayes":
            return []
        found = find_checkpoints(self.timeline, self.ordered.weights, len(self.ordered.values), self.backend)
        self._checkpoints = [(stop, self.summarise_past(None, 1, stop)) for stop, _ in found]
        return [first_row for _, first_row in found]

    def summarise_past(self, codes: Array | None, size: int, stop: int) -> Summary:
        past, decay = self.ordered.take(slice(stop)), self.timeline.decay
        if decay is not None:
            kept = self.backend.xp.exp2(decay.added[:stop] - decay.added[stop - 1])
            past = past.scaled(kept)
        if codes is not None:
            codes = codes[:stop]
            if 4 * stop < size:
                codes, distinct = self.backend.factorize(codes)
                size = FIRST + len(distinct)
        return summarise(codes, size, None, 1, past, codes is None and self.with_spread(None), self.backend)

    def key_strength(self, key: Key, ordered_codes: Array, total: Summary) -> Array | None:
        if self.settings.smooth != "bayes":
            return self.strength([], 1)
        first = self.backend.xp.full((1, self.spec.width), STRENGTH_WITHOUT_PAST)
        if not self._checkpoints:
            return first
        pasts = (
            (self.summarise_past(ordered_codes, len(total.sums), stop), overall) for stop, overall in self._checkpoints
        )
        return self.backend.xp.concatenate([first, self.strength(pasts, len(self._checkpoints))])


def find_checkpoints(
    timeline: Timeline, weights: Array | None, n_rows: int, backend: Backend, weight_so_far: float = 0.0
) -> list[tuple[int, int]]:
    """Pairs of how many rows a strength is estimated from, and the first row that may use all of them."""
    xp, before = backend.xp, timeline.before
    goals = np.array(CHECKPOINT_WEIGHTS) - weight_so_far - 1e-6
    goals = backend.asarray(goals[goals > 0])
    if weights is None:
        needed = xp.ceil(goals.clip(0, n_rows)).astype("int64")
    else:
        needed = xp.searchsorted(weights.cumsum(), goals) + 1
    first_rows = needed if before is None else xp.searchsorted(before, needed)
    rows = sorted({row for row in to_host(first_rows).tolist() if row < n_rows})
    return [(row if before is None else int(before[row]), row) for row in rows]


class ManyFoldFit(RunningFit):
    """With rows in order of fold, the other folds are those before a row's own and those after it."""

    def __init__(self, batch: Batch, number: int, folds: Folds) -> None:
        order = batch.backend.xp.argsort(folds.ids, kind="stable")
        ordered_ids = folds.ids[order]
        super().__init__(batch, number, Timeline(order, first_of_run(ordered_ids)))
        self._from_end = first_of_run(ordered_ids[::-1])
        overall = self.usable(ALL_ROWS, None, 1).map(self.timeline.restore)
        self.baseline = checked_baseline(self.spec, self.fixed_prior, overall, by_row=True)
        if self.settings.smooth == "bayes":
            # A strength for each fold would cost a fit each. One fifth of the folds share one, from the rest.
            self.phases = (folds.ids % _STRENGTH_FOLDS).astype("uint8")
            self._ordered_phases = self.timeline.arrange(self.phases)
            self._coarse_overall = self._coarse(None, 1)

    def usable(self, key: Key, codes: Array | None, size: int) -> Summary:
        backwards = slice(None, None, -1)
        earlier = self.running(codes, size, self.ordered, self.timeline.before, None)
        reversed_codes = None if codes is None else codes[backwards]
        later = self.running(reversed_codes, size, self.ordered.take(backwards), self._from_end, None)
        n_rows = len(earlier.sums)
        from_end = self.backend.xp.arange(n_rows, dtype="int64") if self._from_end is None else self._from_end
        summary = earlier + later.map(lambda part: part[backwards])
        return self.add_running_quantiles(summary, codes, n_rows - from_end[backwards], None)

    def key_strength(self, key: Key, ordered_codes: Array, total: Summary) -> Array | None:
        if self.settings.smooth != "bayes":
            return self.strength([], 1)
        return self.strength([(self._coarse(ordered_codes, len(total.sums)), self._coarse_overall)], _STRENGTH_FOLDS)

    def _coarse(self, codes: Array | None, size: int) -> Summary:
        with_spread = codes is None and self.with_spread(None)
        own = summarise(codes, size, self._ordered_phases, _STRENGTH_FOLDS, self.ordered, with_spread, self.backend)
        return leave_folds_out(own, self.backend)[0]
