"""Merging two fitted states into the one that their rows would have given together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, allow_underflow, to_host
from gpu_mte.backends import FIRST, ROUNDING_MARGIN, Backend, NumpyBackend, Response
from gpu_mte.data.column import Column
from gpu_mte.encoding.accumulators import Summary, Unmergeable
from gpu_mte.encoding.evidence import choose_strength, strength_of_absent_class
from gpu_mte.encoding.keys.base import Codebook, Key, Recodings
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.schemes.timeline import CHECKPOINT_WEIGHTS, TimedSums, Timeline
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State, unite_folds
from gpu_mte.encoding.targets import Target, TargetSpec, match_targets, unite_targets
from gpu_mte.encoding.times import ROW_ORDER, Clock, History, in_one_unit
from gpu_mte.errors import NeedsAllRowsError, warn
from gpu_mte.limits import MOST_HALF_LIVES


def require_mergeable(a: Settings, b: Settings) -> None:
    if differences := a.differences(b):
        raise ValueError(
            f"Cannot merge sums that were fitted with different settings: {', '.join(differences)}. "
            "Use the same parameters throughout, or fit again."
        )
    if any(isinstance(accumulator, Unmergeable) for accumulator in a.accumulators("continuous")):
        raise NeedsAllRowsError(
            "Medians and quantiles cannot be merged across batches, since they need all rows at once. "
            "Drop them from stats, or use one call to fit on data in memory."
        )


@allow_underflow
def merge_states(a: State, b: State, backend: Backend) -> State:
    """Where row order is time, the rows of `b` follow those of `a`."""
    require_mergeable(a.settings, b.settings)
    _require_same_keys(a.schema, b.schema)
    positions = match_targets(a.targets, [spec.name for spec in b.targets])
    types = a.settings.target_type * len(a.targets)
    targets = [unite_targets(spec, b.targets[positions[i]], types[i]) for i, spec in enumerate(a.targets)]
    united: dict[Key, tuple[Codebook, Recodings]] = {}
    for key in a.schema.keys:
        parts = [united[part] for part in key.parts]
        united[key] = key.unite(a.codebooks[key], b.codebooks[key], parts, a.settings, backend)
    a, b = restated(a, range(len(targets)), targets, backend), restated(b, positions, targets, backend)
    scale = a.weight_scale and b.weight_scale and a.weight_scale.united(b.weight_scale)
    a, b = a.with_weight_scale(scale), b.with_weight_scale(scale)
    if folds := unite_folds([a, b]):
        a, b = a.in_folds(folds, backend), b.in_folds(folds, backend)
    merged = add_states(a, b, backend, united)
    merged = replace(merged, n_copies=a.n_copies + b.n_copies, batch_ids=a.batch_ids | b.batch_ids)
    n_rows = None if a.n_rows is None or b.n_rows is None else a.n_rows + b.n_rows
    if a.history is None or b.history is None:
        return replace(merged, n_rows=n_rows, strengths=a.strengths or b.strengths)
    first = a if a.history.start.last <= b.history.start.last else b
    return replace(merged, n_rows=n_rows, strengths=first.strengths, history=History.join(a.history, b.history))


def add_states(
    a: State, b: State, backend: Backend, united: Mapping[Key, tuple[Codebook, Recodings]] | None = None
) -> State:
    """`a` with the sums of both, whose targets are alike. Unless `united` is given, so are their codes."""
    clock, *ages = unite_clocks(a.clock, b.clock)
    lengths = [half_life.length for half_life in a.settings.half_lives] or [math.inf]
    fades = [[2.0 ** (-age / length) for age in ages] for length in lengths]
    tracks = zip(a.overall.summaries, b.overall.summaries, strict=True)
    label_fades = [_limit_fades(fades[track // len(a.targets)], *pair) for track, pair in enumerate(tracks)]
    second = 1 if clock is None else clock.second

    def brought_up(sums: KeySums, side: int, key: Key | None) -> KeySums:
        """As of the later clock, and in the united codes."""
        sums = sums.on(backend) if clock is None else faded(sums.on(backend), side)
        return sums if key is None or united is None else sums.recoded(united[key][1][side], united[key][0].size)

    def faded(sums: KeySums, side: int) -> KeySums:
        pairs = zip(sums.summaries, label_fades, strict=True)
        summaries = [summary if fade[side] == 1 else summary.faded(fade[side]) for summary, fade in pairs]
        recent = None if sums.recent is None else sums.recent * backend.xp.asarray([[fade[side]] for fade in fades])
        idle = None if sums.idle is None else sums.idle + ages[side] / second
        return KeySums(sums.counts, tuple(summaries), recent, idle, sums.waiting)

    def add(key: Key | None) -> KeySums:
        ours, theirs = (a.overall, b.overall) if key is None else (a.sums[key], b.sums[key])
        return brought_up(ours, 0, key) + brought_up(theirs, 1, key)

    codebooks = a.codebooks if united is None else {key: codebook for key, (codebook, _) in united.items()}
    sums = dict(zip(a.sums, backend.map(add, list(a.sums)), strict=True))
    return replace(a, codebooks=codebooks, sums=sums, overall=add(None), clock=clock)


def _require_same_keys(a: Schema, b: Schema) -> None:
    pairs = {"columns": (a.columns, b.columns), "crosses": (a.crosses, b.crosses)}
    given = {what: [[key.given for key in keys] for keys in pair] for what, pair in pairs.items()}
    for what, (ours, theirs) in {**given, "passthrough columns": [list(a.kept), list(b.kept)]}.items():
        if set(ours) != set(theirs):
            raise ValueError(f"Cannot merge encoders with different {what}: {ours} and {theirs}.")
    for key, found in a.calibrations.items():
        if found != b.calibrations[key]:
            raise ValueError(
                f"Cannot merge encoders in which {key!r} has different categories: it found {found} in one and "
                f"{b.calibrations[key]} in the other. Give bins as a list of edges, keep to one time zone, or use "
                "partial_fit."
            )


def unite_clocks(a: Clock | None, b: Clock | None) -> tuple[Clock | None, float, float]:
    """The later clock, and how far each side is behind it."""
    if a is None or b is None:
        return a or b, 0, 0
    if a.kind != b.kind:
        raise ValueError(
            f"Time was of the kind '{a.kind}' before and is '{b.kind}' now. Pass it the same way each time."
        )
    b_last = a.last + b.last if a.kind == ROW_ORDER.kind else b.last
    last = max(a.last, b_last)
    return Clock(a.kind, last), last - a.last, last - b_last


def _limit_fades(fades: list[float], *overalls: Summary) -> list[float]:
    """A side stops fading short of nothing where the other has no target to take its place."""
    if min(fades) == 1:
        return fades
    weights = [float(overall.n.sum()) for overall in overalls]
    if min(weights) > 0 or not max(weights):
        return fades
    return [max(fade, min(1.0, 2.0**-MOST_HALF_LIVES / max(weights))) for fade in fades]


def restated(state: State, positions: Sequence[int], targets: Sequence[TargetSpec], backend: Backend) -> State:
    """`positions` says which of the state's own targets each of `targets` is."""
    changes = [_Change(state.targets[position], new, backend) for position, new in zip(positions, targets, strict=True)]
    starts = range(0, len(state.tracks), len(targets))
    tracks = [
        (start + position, change) for start in starts for position, change in zip(positions, changes, strict=True)
    ]

    is_unchanged = all(change.is_none for change in changes) and list(positions) == list(range(len(targets)))

    def restate(sums: KeySums) -> KeySums:
        if is_unchanged:
            return sums
        sums = sums.map(backend.asarray)
        summaries = tuple(change.summary(sums.summaries[track]) for track, change in tracks)
        return KeySums(sums.counts, summaries, sums.recent, sums.idle, sums.waiting)

    history, strengths = state.history and state.history.map(backend.asarray), state.strengths
    absent = history.absent_strengths if history else ()
    if strengths and (absent or all(change.old.width == change.new.width for change in changes)):
        strengths = {
            key: tuple(change.strength(own[track], absent[track] if absent else 0.0) for track, change in tracks)
            for key, own in strengths.items()
        }
    else:  # Those of a pruned state do not reach to new classes.
        strengths = None
    if history is not None:
        waiting = [
            change.rows(history.rows.targets[position]) for position, change in zip(positions, changes, strict=True)
        ]
        history = replace(
            history,
            rows=replace(history.rows, targets=tuple(waiting)),
            label_weights=tuple(history.label_weights[position] for position in positions),
            newest_labels=tuple(history.newest_labels[position] for position in positions if history.newest_labels),
            absent_strengths=tuple(absent[track] for track, _ in tracks if absent),
        )
    sums = {key: restate(own) for key, own in state.sums.items()}
    return replace(
        state, targets=tuple(targets), sums=sums, overall=restate(state.overall), strengths=strengths, history=history
    )


class _Change:
    def __init__(self, old: TargetSpec, new: TargetSpec, backend: Backend) -> None:
        self.old, self.new, self._backend = old, new, backend
        self._positions: Array | None = None
        """Where each old class is among the new ones, if there are more now."""
        if old.classes is not None and new.classes is not None and len(old.classes) != len(new.classes):
            self._positions = new.classes.find(Column(old.name, old.classes.type, old.classes.values), NumpyBackend())
            self._positions -= FIRST

    @property
    def is_none(self) -> bool:
        return self._positions is None and self.old.shift == self.new.shift

    def summary(self, summary: Summary) -> Summary:
        old, new, positions, xp = self.old, self.new, self._positions, self._backend.xp
        if positions is None:
            return summary if old.shift == new.shift else summary.shifted(old.shift - new.shift)
        if new.type == "binary":  # A lone class has met a second, and may no longer be the positive one.
            return summary.shifted(new.positives[positions[0]] - old.positives[0]) if len(positions) else summary
        n, sums = summary.n, summary.sums[..., 1:]
        if old.type == "binary":
            sums = (
                n[..., : len(positions)]
                if len(positions) < 2
                else xp.concatenate([xp.maximum(n - sums, 0.0), sums], axis=-1)
            )
        by_class = xp.zeros((*n.shape[:-1], new.width))
        by_class[..., xp.asarray(positions)] = sums
        return Summary(xp.concatenate([n, by_class], axis=-1))

    def strength(self, strength: Array, of_absent_class: float) -> Array:
        """The two classes of a binary target have one strength."""
        if self._positions is None or self.new.type == "binary":
            return strength
        by_class = np.full((1, self.new.width), of_absent_class)
        by_class[:, self._positions] = to_host(strength)
        return by_class

    def rows(self, target: Target) -> Target:
        (values, weights, _), new, backend = target.response, self.new, self._backend
        if new.classes is None:
            return Target(new, Response(values + (self.old.shift - new.shift), weights))
        if self._positions is None:
            return replace(target, spec=new)
        strata = backend.take(
            backend.asarray(np.append(self._positions, len(new.classes)).astype("int32")), target.strata
        )
        if new.type == "binary":
            return Target(
                new, Response(backend.take(backend.asarray(np.append(new.positives, 0)), strata), weights), strata
            )
        return Target(new, Response(backend.xp.minimum(strata, new.width - 1), weights, new.width), strata)


Strengths = dict[Key | None, Array]
"""Of one track: each key's "bayes" strength, and under None that of a class which has no rows yet."""


def history_of(state: State) -> History:
    assert state.history is not None
    return state.history


@allow_underflow
def add_due_labels(state: State, backend: Backend) -> State:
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


@allow_underflow
def merge_fitted(a: State, b: State, backend: Backend) -> State:
    """`merge_states`, for states that may each have labels in their sums and strengths of their own."""
    merged = add_due_labels(merge_states(a, b, backend), backend)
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
    summed = TimedSums(history.rows, backend.xp.flatnonzero(~is_summed), state.settings, backend)
    assert summed.waiting_rows is not None

    def sum_key(key: Key) -> KeySums:
        return summed.key_sums(state.sums[key].waiting, state.codebooks[key].size)

    sums = dict(zip(state.sums, backend.map(sum_key, list(state.sums)), strict=True))
    added = add_states(state, replace(state, sums=sums, overall=summed.key_sums(None, 1), clock=summed.clock), backend)
    label_weights = tuple(np.add(history.label_weights, summed.label_weights).tolist())
    newest = tuple(map(max, history.newest_labels, summed.newest_labels))
    return replace(
        added,
        sums={key: replace(own, waiting=sums[key].waiting) for key, own in added.sums.items()},
        history=replace(history, rows=summed.waiting_rows, label_weights=label_weights, newest_labels=newest),
    )


def _estimate(state: State, track: int, backend: Backend) -> Strengths:
    spec, margin = state.tracks[track], ROUNDING_MARGIN if state.settings.half_lives else 1.0
    if (newest := history_of(state).newest_labels) and state.clock is not None:
        # Weigh the labels as of the newest, so that it does not matter whether rows came before their labels.
        half_life, target = divmod(track, len(state.targets))
        age = (state.clock.last - newest[target]) / state.settings.half_lives[half_life].length
        margin *= 2.0 ** min(age, MOST_HALF_LIVES)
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
