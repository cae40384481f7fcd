"""Expanding means over partitions in time order: each starts from the merged state of the rows before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.distributed.folds import partition_seed
from gpu_mte.distributed.parts import Part, task_backend
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Job
from gpu_mte.encoding.fitted import Fitted
from gpu_mte.encoding.merging import merge_states
from gpu_mte.encoding.model import Model
from gpu_mte.encoding.running import STRENGTH_WITHOUT_PAST, PastFit, find_checkpoints
from gpu_mte.encoding.schema import ALL_ROWS, Key
from gpu_mte.encoding.state import State
from gpu_mte.encoding.summary import Summary
from gpu_mte.encoding.timeline import Timeline, Times

Strengths = dict[Key, Array]
"""For one target, each key's "bayes" strength, (1, width) on the host."""


@dataclass(frozen=True)
class Past:
    """What the partitions so far hand on to the next."""

    settled: State | None = None
    """The rows that every later row may use."""
    pending: Part | None = None
    """The others: ties with the last row, and rows within `delay` of it."""
    weights: dict[int, float] = field(default_factory=dict)
    """For each target, the undecayed weight of the settled rows."""
    checkpoints: dict[int, list[tuple[int, Strengths]]] = field(default_factory=dict)
    """For each target, the strengths in force in the partition just read, each from which row in time order on."""


def time_span(part: Part, backend_name: str) -> tuple[float, float] | None:
    """A partition's first and last time."""
    inputs = part.read()
    if inputs.time is None or not len(part):
        return None
    times = Times.read(inputs.time, len(part), task_backend(backend_name, inputs.frame))
    return times.ticks.min().item() * times.tick_length, times.clock.last


def require_time_order(spans: Sequence[tuple[float, float] | None]) -> None:
    numbered = [(number, span) for number, span in enumerate(spans) if span is not None]
    for (earlier, (_, last)), (later, (first, _)) in pairwise(numbered):
        if first < last:
            raise ValueError(
                f"Partition {later} starts before partition {earlier} ends, but Expanding() needs partitions in "
                "time order. Sort the frame by time first, and persist or save it."
            )


def advance(past: Past, part: Part, job: Job, backend_name: str) -> Past:
    if not len(part):
        return past
    rows, batch, timeline = _continue(past, part, job, backend_name)
    order = np.arange(batch.n_rows) if timeline.order is None else to_host(timeline.order)

    def state_up_to(stop: int) -> State | None:
        if not stop:
            return past.settled
        state = training.fit(rows.take(order[:stop]).batch(job, backend_name))
        return state if past.settled is None else merge_states(past.settled, state, batch.backend)

    n_settled = batch.n_rows - 1 if timeline.before is None else int(timeline.before[-1])
    weights, checkpoints = {}, {}
    for number, target in enumerate(batch.targets):
        own, so_far = timeline.arrange(target.response.weights), past.weights.get(number, 0.0)
        weights[number] = so_far + (n_settled if own is None else float(own[:n_settled].sum()))
        if job.settings.smooth != "bayes":
            continue
        checkpoints[number] = [(0, past.checkpoints[number][-1][1] if past.checkpoints else {})]
        for stop, first_row in find_checkpoints(timeline, own, batch.n_rows, batch.backend, so_far):
            state = state_up_to(stop)
            assert state is not None
            evidence = Model(state, batch.backend).evidence
            checkpoints[number].append((first_row, {key: to_host(evidence[key][number].strength) for key in evidence}))
    return Past(state_up_to(n_settled), rows.take(order[n_settled:]), weights, checkpoints)


def encode_after(part: Part, job: Job, backend_name: str, number: int, past: Past, now: Past, final: Fitted) -> Array:
    """`now` is `past` advanced by this partition, and `final` is fitted on all rows."""
    _, batch, timeline = _continue(past, part, job, backend_name)
    batch.training = replace(batch.training, seed=partition_seed(batch, number))
    settled = None if past.settled is None else _Settled(past.settled, batch)
    fits = [
        _ContinuedFit(batch, target, timeline, settled, now.checkpoints.get(target, []))
        for target in range(len(batch.targets))
    ]
    _, sheet = training.fit_transform(batch, fits=fits)
    if len(sheet.layout.target_columns) < sheet.layout.key_width:  # Counts are taken over all partitions.
        model = final.model(batch.backend)
        sums = model.state.sums

        def write_counts(key: Key, codes: Array) -> None:
            sheet.write_counts(key, sums[key].counts, sums[ALL_ROWS].counts, codes)

        model.each_key(batch.inputs.frame, batch.backend, write_counts)
    return sheet.block[:, batch.n_rows - len(part) :]


def _continue(past: Past, part: Part, job: Job, backend_name: str) -> tuple[Part, Batch, Timeline]:
    rows = part if past.pending is None else part.after(past.pending)
    batch = rows.batch(job, backend_name)
    assert batch.times is not None
    return rows, batch, batch.times.timeline(job.training.delay, job.settings.half_life)


class _Settled:
    """The settled sums, looked up for each row of a batch and faded to its time."""

    def __init__(self, state: State, batch: Batch) -> None:
        self._xp = batch.backend.xp
        lenient = replace(state, settings=replace(state.settings, handle_unknown="prior", smooth=0.0))
        model = Model(lenient, batch.backend)
        self._tables = {key: [part.table for part in evidence] for key, evidence in model.evidence.items()}
        self._tables[ALL_ROWS] = list(model.state.sums[ALL_ROWS].summaries)
        self._codes = {ALL_ROWS: self._xp.zeros(batch.n_rows, dtype="int32")}
        model.each_key(batch.inputs.frame, batch.backend, self._codes.__setitem__)
        self._ages = None
        if state.clock and batch.times and state.settings.half_life:
            times = batch.times
            last = 0 if times.kind == "row order" else state.clock.last
            first = times.ticks[0].item()
            elapsed = (times.ticks - first) * float(times.tick_length) + float(first * times.tick_length - last)
            self._ages = elapsed / state.settings.half_life.length

    def rows(self, key: Key, target: int) -> Summary:
        summary = self._tables[key][target].map(lambda part: part[:, 0]).take(self._codes[key])
        if self._ages is None:
            return summary
        kept = self._xp.exp2(-(self._ages.clip(0, 900) if key == ALL_ROWS else self._ages.clip(0, None)))[:, None]
        return summary.map(lambda part: part * kept)


class _ContinuedFit(PastFit):
    def __init__(
        self,
        batch: Batch,
        number: int,
        timeline: Timeline,
        settled: _Settled | None,
        strengths: list[tuple[int, Strengths]],
    ) -> None:
        self._number, self._settled, self._strengths = number, settled, strengths
        super().__init__(batch, number, timeline)

    def phase_starts(self) -> list[int]:
        return [first_row for first_row, _ in self._strengths[1:]]

    def usable(self, key: Key, codes: Array | None, size: int) -> Summary:
        own = super().usable(key, codes, size)
        if self._settled is None:
            return own
        return own + self._settled.rows(key, self._number).map(lambda part: self.timeline.arrange(part))

    def key_strength(self, key: Key, ordered_codes: Array, total: Summary) -> Array | None:
        if not self._strengths:
            return super().key_strength(key, ordered_codes, total)
        first = np.full((1, self.spec.width), STRENGTH_WITHOUT_PAST)
        return self.backend.asarray(np.concatenate([by_key.get(key, first) for _, by_key in self._strengths]))
