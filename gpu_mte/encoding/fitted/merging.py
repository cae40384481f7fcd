"""Merging two fitted states into the one that their rows would have given together."""

from collections.abc import Mapping
from dataclasses import replace

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import FIRST, Backend
from gpu_mte.data.column import Column
from gpu_mte.encoding.accumulators.summary import Summary, Unmergeable
from gpu_mte.encoding.keys.base import Codebook, Key, Recodings
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.encoding.reading.targets import TargetSpec, match_targets, unite_targets
from gpu_mte.encoding.reading.times import Clock
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.limits import MOST_HALF_LIVES


def require_mergeable(a: Settings, b: Settings) -> None:
    if differences := a.differences(b):
        raise ValueError(
            f"Cannot merge sums that were fitted with different settings: {', '.join(differences)}. "
            "Use the same parameters throughout, or fit again."
        )
    if any(isinstance(accumulator, Unmergeable) for accumulator in a.accumulators("continuous")):
        raise ValueError(
            "Medians and quantiles cannot be merged across batches, since they need all rows at once. "
            "Drop them from stats, or use one call to fit on data in memory."
        )


def merge_states(a: State, b: State, backend: Backend) -> State:
    """Where row order is time, the rows of `b` follow those of `a`."""
    require_mergeable(a.settings, b.settings)
    _require_same_keys(a.schema, b.schema)
    positions = match_targets(a.targets, [spec.name for spec in b.targets])
    types = a.settings.target_type * len(a.targets)
    targets = [unite_targets(spec, b.targets[positions[i]], types[i]) for i, spec in enumerate(a.targets)]
    clock, *fades = unite_clocks(a.clock, b.clock, a.settings)
    fades_by_target = [
        _limit_fades(fades, a.overall.summaries[number], b.overall.summaries[position])
        for number, position in enumerate(positions)
    ]

    united: dict[Key, tuple[Codebook, Recodings]] = {}
    for key in a.schema.keys:
        parts = [united[part] for part in key.parts]
        united[key] = key.unite(a.codebooks[key], b.codebooks[key], parts, a.settings, backend)

    def merge_sums(ours: KeySums, theirs: KeySums, size: int, recodings: Recodings) -> KeySums:
        ours, theirs, summaries = ours.on(backend), theirs.on(backend), []
        for number, (spec, position) in enumerate(zip(targets, positions, strict=True)):
            left = restate(ours.summaries[number], a.targets[number], spec, fades_by_target[number][0], backend)
            right = restate(theirs.summaries[position], b.targets[position], spec, fades_by_target[number][1], backend)
            summaries.append(left.placed(recodings[0], size) + right.placed(recodings[1], size))
        counts = backend.xp.zeros(size)
        counts[recodings[0]] = ours.counts
        counts[recodings[1]] += theirs.counts
        return KeySums(counts, tuple(summaries))

    def merge_key(key: Key) -> KeySums:
        codebook, recodings = united[key]
        return merge_sums(a.sums[key], b.sums[key], codebook.size, recodings)

    only_code = backend.xp.zeros(1, dtype="int32")
    return replace(
        a,
        targets=tuple(targets),
        codebooks={key: codebook for key, (codebook, _) in united.items()},
        sums=dict(zip(united, backend.map(merge_key, list(united)), strict=True)),
        overall=merge_sums(a.overall, b.overall, 1, (only_code, only_code)),
        clock=clock,
        n_rows=None if a.n_rows is None or b.n_rows is None else a.n_rows + b.n_rows,
        strengths=_kept_strengths(a, targets) or _kept_strengths(b, targets),
    )


def _kept_strengths(state: State, targets: list[TargetSpec]) -> Mapping[Key, tuple[Array, ...]] | None:
    """Those of a pruned state, unless new classes call for others."""
    before, now = ([(spec.name, spec.width) for spec in specs] for specs in (state.targets, targets))
    return state.strengths if before == now else None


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
    if old.shift != new.shift:
        summary = summary.shifted(old.shift - new.shift)
    elif old.classes is not None and new.classes is not None and len(old.classes) != len(new.classes):
        positions = new.classes.find(Column(old.name, old.classes.type, old.classes.values), backend) - FIRST
        if new.type == "multiclass":
            summary = _by_class(summary, old, positions, len(new.classes), backend)
        elif len(old.classes):  # A lone class has met a second, and may no longer be the positive one.
            summary = summary.shifted(new.positives[int(positions[0])] - old.positives[0])
    return summary if fade == 1 else summary.faded(fade)


def _by_class(summary: Summary, old: TargetSpec, positions: Array, n_classes: int, backend: Backend) -> Summary:
    xp, n, sums = backend.xp, summary.n, summary.sums[..., 1:]
    if old.type == "binary":
        sums = n if len(positions) == 1 else xp.concatenate([xp.maximum(n - sums, 0.0), sums], axis=-1)
    by_class = xp.zeros((*n.shape[:-1], n_classes))
    by_class[..., positions] = sums
    return Summary(xp.concatenate([n, by_class], axis=-1))
