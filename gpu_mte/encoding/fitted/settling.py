"""Moving a history's waiting rows into the sums once their labels are usable, and merging states that have one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend
from gpu_mte.encoding.fitted.merging import add_states, merge_states
from gpu_mte.encoding.history import History
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.reading.times import in_one_unit
from gpu_mte.encoding.schemes.timed_sums import ROUNDING_MARGIN, TimedSums
from gpu_mte.encoding.schemes.timeline import CHECKPOINT_WEIGHTS, Timeline
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.statistics.strength import choose_strength, strength_of_absent_class
from gpu_mte.errors import warn

Strengths = dict[Key | None, Array]
"""Of one track: each key's "bayes" strength, and under None that of a class which has no rows yet."""


def history_of(state: State) -> History:
    assert state.history is not None
    return state.history


def settle(state: State, backend: Backend) -> State:
    """With every row in the sums whose label is usable as of the latest time, and the strengths then in force."""
    if state.history is None:
        return state
    state = state.on(backend)
    history = history_of(state)
    timeline = Timeline(history.rows.times, history.rule, backend, state.clock)
    is_usable = timeline.usable_at(history.rows.times.ticks.max().item())
    if not (n_usable := int(is_usable.sum())):
        return state
    found = later_strengths(state, timeline, backend, last_up_to=n_usable)
    in_force = {track: by_stop[max(by_stop)] for track, by_stop in enumerate(found) if by_stop}
    return _with_strengths(_with_summed(state, is_usable, backend), in_force)


def later_strengths(
    state: State, timeline: Timeline, backend: Backend, last_up_to: int | None = None
) -> list[dict[int, Strengths]]:
    """For each track, the strengths that the waiting labels will bring in, by how many of these each goes by."""
    history, found = history_of(state), [dict[int, Strengths]() for _ in state.tracks]
    for number, target in enumerate(history.rows.targets if state.settings.smooth == "bayes" else ()):
        order = timeline.labels.order
        stops = timeline.checkpoints(order.arrange(target.response.weights), history.label_weights[number])
        for stop in stops if last_up_to is None else [stop for stop in stops if stop <= last_up_to][-1:]:
            then = _with_summed(state, order.restore(backend.xp.arange(len(history.rows)) < stop), backend)
            for track in range(number, len(found), len(state.targets)):
                found[track][stop] = _estimate(then, track, backend)
    return found


def require_not_late(pieces: Sequence[State], batch: State, backend: Backend) -> None:
    """Sums do not depend on the order of batches, but the "bayes" strength does."""
    history, fitted = history_of(batch), [history_of(piece) for piece in pieces]
    *_, own = in_one_unit(*(earlier.rows.times for earlier in fitted), history.rows.times)
    if batch.settings.smooth != "bayes":
        return
    as_of = own.tick(max((earlier.as_of for earlier in fitted), key=lambda clock: clock.last))
    is_late = Timeline(own.map(backend.asarray), history.rule, backend).usable_at(as_of)
    for target in history.rows.targets:
        weights = target.response.weights
        if n_late := int((is_late if weights is None else is_late & (backend.asarray(weights) > 0)).sum()):
            raise ValueError(
                f"This batch is late: by {own.name!r}, {n_late:,} of its labels were usable at {own.value(as_of)}, "
                "the latest time fitted. With smooth='bayes' they would have changed the strength. Pass batches in "
                "order of time, set a delay that covers their lateness, or give smooth a number."
            )


def merge_settled(a: State, b: State, backend: Backend) -> State:
    """`merge_states`, for states that may each have labels in their sums and strengths of their own."""
    merged = settle(merge_states(a, b, backend), backend)
    if merged.history is None or merged.settings.smooth != "bayes":
        return merged
    first, second = sorted(map(history_of, (a, b)), key=lambda history: history.start.last)
    passed, passed_by_first = (
        np.searchsorted(CHECKPOINT_WEIGHTS, own.label_weights) for own in (merged.history, first)
    )
    overlap = second.start.last < first.as_of.last
    is_lost = passed > 0 if overlap else (passed > passed_by_first) & any(second.label_weights)
    if not is_lost.any():
        return merged
    warn(
        "One fit on all these rows would take its smooth='bayes' strength from a time that neither encoder has "
        "kept, so it is estimated from all usable labels instead. To match fit_transform exactly, add the rows "
        "with partial_fit, or give smooth a number."
    )
    tracks = np.flatnonzero(merged.settings.by_track(is_lost.tolist())).tolist()
    return _with_strengths(merged, {track: _estimate(merged, track, backend) for track in tracks})


def _with_summed(state: State, is_summed: Array, backend: Backend) -> State:
    history = history_of(state)
    summed = TimedSums(history.rows, is_summed, state.settings, backend)
    assert summed.waiting_rows is not None

    def sum_key(key: Key) -> KeySums:
        return summed.key_sums(state.sums[key].waiting, state.codebooks[key].size)

    sums = dict(zip(state.sums, backend.map(sum_key, list(state.sums)), strict=True))
    added = add_states(state, replace(state, sums=sums, overall=summed.key_sums(None, 1), clock=summed.clock), backend)
    label_weights = tuple(np.add(history.label_weights, summed.label_weights).tolist())
    return replace(
        added,
        sums={key: replace(own, waiting=sums[key].waiting) for key, own in added.sums.items()},
        history=replace(history, rows=summed.waiting_rows, label_weights=label_weights),
    )


def _estimate(state: State, track: int, backend: Backend) -> Strengths:
    spec, margin = state.tracks[track], ROUNDING_MARGIN if state.settings.half_lives else 1.0
    overall = state.overall.summaries[track].faded(margin)

    def estimate(sums: KeySums) -> Array:
        table = sums.summaries[track].faded(margin)
        return choose_strength("bayes", [(table, overall)], (1, spec.width), spec.type, backend)

    return {
        None: float(strength_of_absent_class(overall, backend)[0, 0]),
        **{key: estimate(own) for key, own in state.sums.items()},
    }


def _with_strengths(state: State, by_track: dict[int, Strengths]) -> State:
    if not by_track:
        return state
    assert state.strengths is not None

    def updated(key: Key | None, old: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_track[track][key] if track in by_track else own for track, own in enumerate(old))

    history = history_of(state)
    history = replace(history, absent_strengths=updated(None, history.absent_strengths))
    return replace(state, history=history, strengths={key: updated(key, old) for key, old in state.strengths.items()})
