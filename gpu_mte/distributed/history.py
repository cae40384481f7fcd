"""Expanding means over partitions in time order: each starts from the merged state of the rows before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.distributed.folds import partition_seed
from gpu_mte.distributed.parts import Part, task_backend
from gpu_mte.encoding import training
from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.fitted import Fitted
from gpu_mte.encoding.fitted.lookup import build_lookups, coder_for, encode
from gpu_mte.encoding.fitted.merging import merge_states
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.reading.batch import Batch, Plan
from gpu_mte.encoding.reading.times import Times
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.schemes.expanding import STRENGTH_WITHOUT_PAST, ExpandingScheme
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics.evidence import Evidence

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


def advance(past: Past, part: Part, plan: Plan, backend_name: str) -> Past:
    if not len(part):
        return past
    rows, batch, timeline = _continue(past, part, plan, backend_name)
    order = np.arange(batch.n_rows) if timeline.order.rows is None else to_host(timeline.order.rows)

    def state_up_to(stop: int) -> State | None:
        if not stop:
            return past.settled
        state = training.fit(rows.take(order[:stop]).batch(plan, backend_name))
        return state if past.settled is None else merge_states(past.settled, state, batch.backend)

    n_settled = batch.n_rows - 1 if timeline.before is None else int(timeline.before[-1])
    weights, checkpoints = {}, {}
    for number, target in enumerate(batch.targets):
        own, so_far = timeline.order.arrange(target.response.weights), past.weights.get(number, 0.0)
        weights[number] = so_far + (n_settled if own is None else float(own[:n_settled].sum()))
        if plan.settings.smooth != "bayes":
            continue
        checkpoints[number] = [(0, past.checkpoints[number][-1][1] if past.checkpoints else {})]
        for stop, first_row in timeline.checkpoints(own, batch.n_rows, batch.backend, so_far):
            state = state_up_to(stop)
            assert state is not None
            evidence = {key: lookup.evidence for key, lookup in build_lookups(state, batch.backend).items()}
            checkpoints[number].append((first_row, {key: to_host(evidence[key][number].strength) for key in evidence}))
    return Past(state_up_to(n_settled), rows.take(order[n_settled:]), weights, checkpoints)


def encode_after(part: Part, plan: Plan, backend_name: str, number: int, past: Past, now: Past, final: Fitted) -> Array:
    """`now` is `past` advanced by this partition, and `final` is fitted on all rows."""
    _, batch, timeline = _continue(past, part, plan, backend_name)
    options = replace(batch.options, seed=partition_seed(batch, number))
    batch = replace(batch, plan=replace(batch.plan, options=options))
    settled = None if past.settled is None else _Settled(past.settled, batch)
    _, block = training.fit_transform(batch, scheme=_Continued(batch, timeline, settled, now.checkpoints))
    layout = Layout.of(batch.schema, batch.settings, batch.specs)
    if counted := set(range(layout.key_width)) - set(layout.target_columns):  # Counts are over all partitions.
        totals = encode(final.state, final.lookups(batch.backend), batch.inputs.frame, batch.backend).block
        for column in counted:
            block[column :: layout.key_width] = totals[column :: layout.key_width]
    return block[:, batch.n_rows - len(part) :]


def _continue(past: Past, part: Part, plan: Plan, backend_name: str) -> tuple[Part, Batch, Timeline]:
    rows = part if past.pending is None else part.after(past.pending)
    batch = rows.batch(plan, backend_name)
    assert batch.times is not None
    return rows, batch, Timeline.of(batch.times, plan.options.delay, plan.settings.half_life)


class _Settled:
    """The settled sums, looked up for each row of a batch and faded to its time."""

    def __init__(self, state: State, batch: Batch) -> None:
        self._xp = batch.backend.xp
        lenient = replace(state, settings=replace(state.settings, handle_unknown="prior", smooth=0.0))
        lookups, coder = build_lookups(lenient, batch.backend), coder_for(lenient, batch.inputs.frame, batch.backend)
        self._tables: dict[Key | None, list[Summary]] = {
            key: [part.table for part in lookup.evidence] for key, lookup in lookups.items()
        }
        self._tables[None] = list(state.overall.on(batch.backend).summaries)
        self._codes: dict[Any, Array] = {
            None: self._xp.zeros(batch.n_rows, dtype="int32"),
            **{key: coder.code(key) for key in lookups},
        }
        self._ages = None
        if state.clock and batch.times and state.settings.half_life:
            times = batch.times
            last = 0 if times.kind == "row order" else state.clock.last
            first = times.ticks[0].item()
            elapsed = (times.ticks - first) * float(times.tick_length) + float(first * times.tick_length - last)
            self._ages = elapsed / state.settings.half_life.length

    def rows(self, key: Key | None, target: int) -> Summary:
        summary = self._tables[key][target].map(lambda part: part[:, 0]).take(self._codes[key])
        if self._ages is None:
            return summary
        kept = self._xp.exp2(-(self._ages.clip(0, 900) if key is None else self._ages.clip(0, None)))[:, None]
        return summary.faded(kept)


class _Continued(ExpandingScheme):
    def __init__(
        self,
        batch: Batch,
        timeline: Timeline,
        settled: _Settled | None,
        strengths: dict[int, list[tuple[int, Strengths]]],
    ) -> None:
        self._settled, self._strengths = settled, strengths
        self._key: Key | None = None  # A Dask task has one thread.
        super().__init__(batch, timeline)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        self._key = key
        return super().cross_fit(target, key, codes, size)

    def phase_starts(self, target: TargetRows) -> list[int]:
        return [first_row for first_row, _ in self._strengths.get(self.targets.index(target), [])[1:]]

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        own = super().usable(target, codes, size)
        if self._settled is None:
            return own
        return own + self._settled.rows(self._key, self.targets.index(target)).map(self.order.arrange)

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        if not self._strengths or self._key is None:
            return super().strength(target, codes, total)
        first, found = (
            np.full((1, target.spec.width), STRENGTH_WITHOUT_PAST),
            self._strengths[self.targets.index(target)],
        )
        strengths = np.concatenate([by_key.get(self._key, first) for _, by_key in found])
        return self.backend.asarray(strengths), self.phases[target]
