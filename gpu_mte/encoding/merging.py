"""Merging two fitted states into the one that their rows would have given together."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.data.column import Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.crosses import Cross
from gpu_mte.encoding.schema import ALL_ROWS, Key
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.summary import Summary
from gpu_mte.encoding.targets import TargetSpec, match_targets, unite_targets
from gpu_mte.encoding.timeline import MOST_HALF_LIVES, Clock


def require_mergeable(a: Settings, b: Settings) -> None:
    if differences := a.differences(b):
        raise ValueError(
            f"Cannot merge sums that were fitted with different settings: {', '.join(differences)}. "
            "Use the same parameters throughout, or fit again."
        )
    if a.quantiles:
        raise ValueError(
            "Medians and quantiles cannot be merged across batches, since they need all rows at once. "
            "Drop them from stats, or use one call to fit on data in memory."
        )


def merge_states(a: State, b: State, backend: Backend) -> State:
    """Where row order is time, the rows of `b` follow those of `a`."""
    require_mergeable(a.settings, b.settings)
    for what in ("columns", "crosses", "kept"):
        if set(ours := getattr(a.schema, what)) != set(theirs := getattr(b.schema, what)):
            label = "passthrough columns" if what == "kept" else what
            raise ValueError(f"Cannot merge encoders with different {label}: {list(ours)} and {list(theirs)}.")
    positions = match_targets(a.targets, [spec.name for spec in b.targets])
    types = a.settings.target_type * len(a.targets)
    targets = [unite_targets(spec, b.targets[positions[i]], types[i]) for i, spec in enumerate(a.targets)]
    clock, *fades = unite_clocks(a.clock, b.clock, a.settings)
    fades_by_target = [
        _limit_fades(fades, a.sums[ALL_ROWS].summaries[number], b.sums[ALL_ROWS].summaries[position])
        for number, position in enumerate(positions)
    ]

    # For each key, a table from the codes of `a` to the new ones, and one for `b`.
    moves: dict[Key, Sequence[Array]] = {ALL_ROWS: [backend.xp.zeros(1, dtype="int32")] * 2}
    sizes, vocabularies, crosses = {ALL_ROWS: 1}, {}, {}
    for name, vocabulary in a.vocabularies.items():
        vocabularies[name], *moves[name,] = unite_columns(name, vocabulary, b.vocabularies[name], a.settings, backend)
        sizes[name,] = vocabularies[name].size
    for key, cross in a.crosses.items():
        parts = zip(key, cross.column_codes(), b.crosses[key].column_codes(), strict=True)
        codes = [
            backend.xp.concatenate([move[backend.asarray(old)] for move, old in zip(moves[name,], olds, strict=True)])
            for name, *olds in parts
        ]
        crosses[key], both = Cross.learn(codes, [sizes[name,] for name in key], codes[0] == UNKNOWN, backend)
        # A cross never uses the missing code, but two old codes must not share a new one.
        both[MISSING] = both[cross.size + MISSING] = MISSING
        moves[key], sizes[key] = (both[: cross.size], both[cross.size :]), crosses[key].size

    def merge_key(key: Key) -> KeySums:
        def placed(part: Array, side: int) -> Array:
            result = backend.xp.zeros((sizes[key], *part.shape[1:]))
            result[moves[key][side]] = part
            return result

        ours, theirs = a.sums[key].on(backend), b.sums[key].on(backend)
        summaries = []
        for number, (spec, position) in enumerate(zip(targets, positions, strict=True)):
            left = restate(ours.summaries[number], a.targets[number], spec, fades_by_target[number][0], backend)
            right = restate(theirs.summaries[position], b.targets[position], spec, fades_by_target[number][1], backend)
            summaries.append(left.map(lambda part: placed(part, 0)) + right.map(lambda part: placed(part, 1)))
        return KeySums(placed(ours.counts, 0) + placed(theirs.counts, 1), tuple(summaries))

    sums = dict(zip(a.sums, backend.map(merge_key, list(a.sums)), strict=True))
    return replace(a, targets=tuple(targets), vocabularies=vocabularies, crosses=crosses, sums=sums, clock=clock)


def unite_clocks(a: Clock | None, b: Clock | None, settings: Settings) -> tuple[Clock | None, float, float]:
    """The later clock, and what each side's weights are multiplied by to bring them up to it."""
    if a is None or b is None or settings.half_life is None:
        return None, 1.0, 1.0
    if a.kind != b.kind:
        raise ValueError(
            f"Time was of the kind '{a.kind}' before and is '{b.kind}' now. Pass it the same way each time."
        )
    b_last = a.last + b.last if a.kind == "row order" else b.last
    last, half_life = max(a.last, b_last), settings.half_life.length
    return Clock(a.kind, last), 2.0 ** ((a.last - last) / half_life), 2.0 ** ((b_last - last) / half_life)


def _limit_fades(fades: list[float], *overalls: Summary) -> list[float]:
    """A side stops fading short of nothing where the other has no target to take its place."""
    if min(fades) == 1:
        return fades
    weights = [float(overall.n.sum()) for overall in overalls]
    if min(weights) > 0 or not max(weights):
        return fades
    return [max(fade, min(1.0, 2.0**-MOST_HALF_LIVES / max(weights))) for fade in fades]


def restate(summary: Summary, old: TargetSpec, new: TargetSpec, fade: float, backend: Backend) -> Summary:
    """A summary in terms of another shift or more classes, with its weights faded."""
    xp, n, sums = backend.xp, summary.n, summary.sums[..., 1:]
    if old.shift != new.shift:
        summary = replace(summary, sums=xp.concatenate([n, sums + n * (old.shift - new.shift)], axis=-1))
    elif old.classes is not None and new.classes is not None and len(old.classes) != len(new.classes):
        if old.type == "binary":
            sums = n if len(old.classes) == 1 else xp.concatenate([xp.maximum(n - sums, 0.0), sums], axis=-1)
        by_class = xp.zeros((*n.shape[:-1], len(new.classes)))
        by_class[..., new.classes.find(Column(old.name, old.classes.type, old.classes.values), backend) - FIRST] = sums
        summary = Summary(xp.concatenate([n, by_class[..., -new.width :]], axis=-1))
    return summary if fade == 1 else summary.map(lambda part: part * fade)


def unite_columns(
    name: Hashable, a: Vocabulary, b: Vocabulary, settings: Settings, backend: Backend
) -> tuple[Vocabulary, Array, Array]:
    united, ours, theirs = a.union(b, name, backend)
    if not settings.fixed_categories:
        return united, ours, theirs
    if a.has_missing != b.has_missing or not np.array_equal(to_host(ours), to_host(theirs)):
        raise ValueError(f"Cannot merge encoders with different categories for column {name!r}. Use the same lists.")
    same = backend.xp.arange(a.size, dtype="int32")
    return a, same, same
