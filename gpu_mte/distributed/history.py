"""`Expanding` over partitions in time order: each is encoded as if it were served after the ones before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dask import delayed

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.column import INTEGER
from gpu_mte.distributed.folds import partition_seed
from gpu_mte.distributed.parts import Part, merging_backend
from gpu_mte.encoding import training
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.batch import Batch, Plan
from gpu_mte.encoding.merging import history_of, merge_states, require_not_late, settle
from gpu_mte.encoding.output import add_noise
from gpu_mte.encoding.schemes import holding_back
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import ROW_ORDER


def chain(parts: Sequence[Any], plan: Any, backend_name: str, earlier: Any = None) -> list[Any]:
    """The delayed state before each part, and then after the last. Only the merging is serial."""
    pasts = [earlier]
    for part in parts:
        pasts.append(delayed(_advance)(pasts[-1], delayed(_waiting)(part, plan, backend_name), backend_name))
    return pasts


def encode_after(part: Part, plan: Plan, backend_name: str, number: int, past: State | None) -> Array | None:
    if not len(part):
        return None
    batch = part.batch(plan, backend_name)
    state = _join(past, _held_back(batch), batch.backend)
    times, own = history_of(state).rows.times, slice(-len(part), None)
    as_of = AsOf(state, times.type, batch.backend)
    features, moments = as_of.encode(times.ticks[own], lambda key: as_of.waiting_codes(key)[own], batch.backend)
    if plan.options.noise:
        stds = [baseline.variance.T**0.5 for baseline in moments.baselines]
        add_noise(features, stds, plan.options.noise, partition_seed(batch, number))
    return features.finish()


def _held_back(batch: Batch) -> State:
    return training.fit(batch, totals=holding_back(batch))


def _waiting(part: Part, plan: Plan, backend_name: str) -> State | None:
    return _held_back(part.batch(plan, backend_name)) if len(part) else None


def _advance(past: State | None, waiting: State | None, backend_name: str) -> State | None:
    if waiting is None:
        return past
    backend = merging_backend(backend_name, [waiting] if past is None else [past, waiting])
    return settle(_join(past, waiting, backend), backend)


def _join(past: State | None, waiting: State, backend: Backend) -> State:
    history = history_of(waiting)
    if (times := history.rows.times).type == ROW_ORDER:  # Rows are numbered on from those before.
        times = replace(times, type=INTEGER, ticks=times.ticks + (0 if past is None else history_of(past).as_of.last))
        waiting = replace(waiting, history=replace(history, rows=replace(history.rows, times=times)))
    if past is None:
        return waiting
    require_not_late([past], waiting, backend)
    return merge_states(past, waiting, backend)
