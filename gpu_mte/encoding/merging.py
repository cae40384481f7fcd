"""Merging two fitted states into the one that their rows would have given together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, allow_underflow, to_host
from gpu_mte.backends import FIRST, HOST, ROUNDING_MARGIN, Backend, Response
from gpu_mte.data.column import Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.accumulators import Quantiles, Summary
from gpu_mte.encoding.evidence import choose_strength, strength_of_absent_class
from gpu_mte.encoding.keys.base import Codebook, Key, Recodings
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.schemes.timeline import TimedSums, Timeline
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State, unite_folds
from gpu_mte.encoding.targets import Target, TargetSpec, WeightScale, match_targets, unite_targets
from gpu_mte.encoding.times import ROW_ORDER, Clock, History, Tally, in_one_unit
from gpu_mte.errors import NeedsAllRowsError, warn
from gpu_mte.limits import MOST_HALF_LIVES


def require_mergeable(a: Settings, b: Settings) -> None:
    if differences := a.differences(b):
        raise ValueError(
            f"Cannot merge sums that were fitted with different settings: {', '.join(differences)}. "
            "Use the same parameters throughout, or fit again."
        )
    if any(isinstance(accumulator, Quantiles) for accumulator in a.accumulators("continuous")):
        raise NeedsAllRowsError(
            "Medians and quantiles cannot be merged across batches, since they need all rows at once. "
            "Drop them from stats, or use one call to fit on data in memory."
        )


@allow_underflow
def merge_states(a: State, b: State, backend: Backend) -> State:
    """Where row order is time, the rows of `b` follow those of `a`."""
    require_mergeable(a.settings, b.settings)
    _require_same_keys(a.schema, b.schema)
    if match_targets(a.targets, [spec.name for spec in b.targets]) != list(range(len(a.targets))):
        raise ValueError("Cannot merge encoders whose targets are in different orders. Give them in one order.")
    targets = tuple(map(unite_targets, a.targets, b.targets, a.settings.target_type * len(a.targets)))
    united: dict[Key, tuple[Codebook, Recodings]] = {}
    for key in a.schema.keys:
        parts = [united[part] for part in key.parts]
        united[key] = key.unite(a.codebooks[key], b.codebooks[key], parts, a.settings, backend)
    scale = a.weight_scale and b.weight_scale and a.weight_scale.united(b.weight_scale)
    if scale and a.weight_scale and a.history:  # A history never changes the unit that its sums are kept in.
        scale = scale._replace(unit=a.weight_scale.unit)
    folds = unite_folds([a, b])
    a, b = (_in_folds(_in_unit(_restated(own, targets, backend), scale), folds, backend) for own in (a, b))
    is_b_first = a.history and b.history and b.history.start.last < a.history.start.last
    return replace(
        add_states(a, b, backend, united),
        n_rows=None if a.n_rows is None or b.n_rows is None else a.n_rows + b.n_rows,
        strengths=b.strengths if is_b_first else a.strengths or b.strengths,
        history=a.history and b.history and History.join(a.history, b.history),
        weight_scale=scale,
        n_copies=a.n_copies + b.n_copies,
        folds=folds,
        batch_ids=a.batch_ids | b.batch_ids,
    )


def add_states(
    a: State, b: State, backend: Backend, united: Mapping[Key, tuple[Codebook, Recodings]] | None = None
) -> State:
    """`a` with the sums of both, whose targets are alike. Unless `united` is given, so are their codes."""
    clock, *ages = unite_clocks(a.clock, b.clock)
    lengths = [half_life.length for half_life in a.settings.half_lives] or [math.inf]
    fades = [[2.0 ** (-age / length) for age in ages] for length in lengths]
    tracks = zip(a.overall.summaries, b.overall.summaries, strict=True)
    label_fades = [_limit_fades(fades[track // len(a.targets)], *pair) for track, pair in enumerate(tracks)]

    def brought_up(key: Key | None, side: int) -> KeySums:
        """As of the later clock, and in the united codes."""
        sums = (a, b)[side].sums_of(key).on(backend)
        if clock is not None and ages[side]:
            summaries = map(Summary.faded, sums.summaries, [fade[side] for fade in label_fades])
            recent = None if sums.recent is None else sums.recent * backend.xp.asarray([[fade[side]] for fade in fades])
            idle = None if sums.idle is None else sums.idle + ages[side] / clock.second
            sums = KeySums(sums.counts, tuple(summaries), recent, idle, sums.waiting)
        return sums if key is None or united is None else sums.recoded(united[key][1][side], united[key][0].size)

    overall, *sums = backend.map(lambda key: brought_up(key, 0) + brought_up(key, 1), [None, *a.sums])
    codebooks = a.codebooks if united is None else {key: codebook for key, (codebook, _) in united.items()}
    return replace(a, codebooks=codebooks, sums=dict(zip(a.sums, sums, strict=True)), overall=overall, clock=clock)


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
    """If only one state has labels, cap its decay so that the prior cannot underflow."""
    if min(fades) == 1:
        return fades
    weights = [float(overall.n.sum()) for overall in overalls]
    if min(weights) > 0 or not max(weights):
        return fades
    return [max(fade, min(1.0, 2.0**-MOST_HALF_LIVES / max(weights))) for fade in fades]


def positions_in(known: Vocabulary, some: Vocabulary) -> Array:
    """On the host: where each of some classes or folds is among the known ones. Negative if it is not."""
    return known.find(Column("", some.type, some.values), HOST) - FIRST


def _in_folds(state: State, folds: Vocabulary | None, backend: Backend) -> State:
    """With a cell for each of these folds, of which its own are some."""
    if folds is None or state.folds is None or len(folds) == len(state.folds):
        return state
    positions = backend.asarray(positions_in(folds, state.folds))

    def widen(summary: Summary) -> Summary:
        placed = summary.map(lambda part: backend.asarray(part).swapaxes(0, 1)).placed(positions, len(folds))
        return placed.map(lambda part: part.swapaxes(0, 1).copy())

    return state.map_summaries(widen)


def _in_unit(state: State, scale: WeightScale | None) -> State:
    """With all label weights in the unit of `scale`."""
    factor = (state.weight_scale.unit if state.weight_scale else 1.0) / (scale.unit if scale else 1.0)
    if factor == 1:
        return state
    strengths = state.strengths and {key: tuple(row * factor for row in own) for key, own in state.strengths.items()}
    history = state.history and state.history.scaled(factor)
    return replace(state.map_summaries(lambda own: own.faded(factor)), strengths=strengths, history=history)


def _restated(state: State, targets: tuple[TargetSpec, ...], backend: Backend) -> State:
    """For the same targets with more classes, or with other shifts."""
    changes = state.settings.by_track(list(map(partial(_Change, backend), state.targets, targets)))
    state = replace(state, targets=targets, history=state.history and state.history.map(backend.asarray))
    if all(change.positions is None and change.old.shift == change.new.shift for change in changes):
        return state

    def restate(sums: KeySums) -> KeySums:
        sums = sums.unpacked().on(backend)
        return replace(sums, summaries=tuple(map(_Change.summary, changes, sums.summaries)))

    history, strengths = state.history, state.strengths
    if history is not None:
        rows = replace(history.rows, targets=tuple(map(_Change.rows, changes, history.rows.targets)))
        history, absent = replace(history, rows=rows), history.absent_strengths
        strengths = strengths and {
            key: tuple(map(_Change.strength, changes, own, absent)) for key, own in strengths.items()
        }
    elif any(change.old.width != change.new.width for change in changes):
        strengths = None  # Those of a pruned state do not reach to new classes.
    return replace(state.map_sums(restate), strengths=strengths, history=history)


class _Change:
    def __init__(self, backend: Backend, old: TargetSpec, new: TargetSpec) -> None:
        self.old, self.new, self._backend = old, new, backend
        self.positions: Array | None = None
        """Where each old class is among the new ones, if there are more now."""
        if old.classes is not None and new.classes is not None and len(old.classes) != len(new.classes):
            self.positions = positions_in(new.classes, old.classes)

    def summary(self, summary: Summary) -> Summary:
        old, new, positions, xp = self.old, self.new, self.positions, self._backend.xp
        if positions is None:
            return summary if old.shift == new.shift else summary.shifted(old.shift - new.shift)
        if new.type == "binary":  # A lone class has met a second, and may no longer be the positive one.
            return summary.shifted(new.positives[positions[0]] - old.positives[0]) if len(positions) else summary
        n, sums = summary.n, summary.sums[..., 1:]
        if old.type == "binary":  # Its one column is of the second class. It may have had one class, or none.
            by_old_class = [xp.maximum(n - sums, 0.0), sums] if len(positions) == 2 else [n]
            sums = xp.concatenate(by_old_class, axis=-1)[..., : len(positions)]
        by_class = xp.zeros((*n.shape[:-1], new.width))
        by_class[..., xp.asarray(positions)] = sums
        return Summary(xp.concatenate([n, by_class], axis=-1))

    def strength(self, strength: Array, of_absent_class: float) -> Array:
        """The two classes of a binary target have one strength."""
        if self.positions is None or self.new.type == "binary":
            return strength
        by_class = np.full((1, self.new.width), of_absent_class)
        by_class[:, self.positions] = to_host(strength)
        return by_class

    def rows(self, target: Target) -> Target:
        (values, weights, _), new, backend = target.response, self.new, self._backend
        if new.classes is None:
            return Target(new, Response(values + (self.old.shift - new.shift), weights))
        if self.positions is None:
            return replace(target, spec=new)
        strata = backend.asarray(np.append(self.positions, len(new.classes)).astype("int32"))[target.strata]
        if new.type == "binary":
            return Target(new, Response(backend.asarray(np.append(new.positives, 0)).take(strata), weights), strata)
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
        stops = timeline.checkpoints(order.arrange(target.response.weights), history.tally(number))
        for stop in stops if last_up_to is None else [stop for stop in stops if stop <= last_up_to][-1:]:
            then = _with_summed(state, order.restore(backend.xp.arange(len(history.rows)) < stop), backend)
            for track in range(number, len(found), len(state.targets)):
                found[track][stop] = _estimate(then, track, backend)
    return found


def require_not_late(pieces: Sequence[State], batch: State, backend: Backend) -> None:
    """Sums do not depend on the order of batches, but the "bayes" strength does."""
    history, fitted = history_of(batch).map(backend.asarray), [history_of(piece) for piece in pieces]
    *_, own = in_one_unit(*(earlier.rows.times for earlier in fitted), history.rows.times)
    if batch.settings.smooth != "bayes":
        return
    as_of = own.tick(max((earlier.as_of for earlier in fitted), key=lambda clock: clock.last))
    is_late = Timeline(own, history.rule, backend).usable_at(as_of)
    for target in history.rows.targets:
        weights = target.response.weights
        if n_late := int((is_late if weights is None else is_late & (weights > 0)).sum()):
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
    overlap = second.start.last < first.as_of.last
    is_lost = [
        (Tally() if overlap else first.tally(target)).passes_checkpoint(merged.history.tally(target))
        for target in range(len(merged.targets))
    ]
    if not any(is_lost) or not (overlap or any(second.label_weights)):
        return merged
    warn(
        "One fit on all these rows would take its smooth='bayes' strength from a time that neither encoder has "
        "kept, so it is estimated from all usable labels instead. To match fit_transform exactly, add the rows "
        "with partial_fit, or give smooth a number."
    )
    tracks = np.flatnonzero(merged.settings.by_track(is_lost)).tolist()
    return _with_strengths(merged, {track: _estimate(merged, track, backend) for track in tracks})


def _with_summed(state: State, is_summed: Array, backend: Backend) -> State:
    history = history_of(state)
    summed = TimedSums(history.rows, backend.xp.flatnonzero(~is_summed), state.settings, backend)

    def sum_key(key: Key) -> KeySums:
        codes = state.waiting_codes(key)
        return summed.key_sums(codes, summed.totals(codes, state.codebooks[key].size))

    sums = dict(zip(state.sums, backend.map(sum_key, list(state.sums)), strict=True))
    overall, left = summed.overall_sums(summed.totals(None, 1)), summed.history(history.rule)
    added = add_states(state, replace(state, sums=sums, overall=overall, clock=summed.clock), backend)
    sums = {key: replace(own, waiting=sums[key].waiting) for key, own in added.sums.items()}
    return replace(added, sums=sums, history=history.with_labels_of(left, left.rows))


def _estimate(state: State, track: int, backend: Backend) -> Strengths:
    spec, margin = state.tracks[track], ROUNDING_MARGIN if state.settings.half_lives else 1.0
    history, (half_life, target) = history_of(state), divmod(track, len(state.targets))
    margin /= history.tally(target).unit
    if (newest := history.newest_labels) and state.clock is not None:
        # Weigh the labels as of the newest, so that it does not matter whether rows came before their labels.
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
