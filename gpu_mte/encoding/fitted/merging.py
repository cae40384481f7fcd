"""Merging two fitted states into the one that their rows would have given together."""

import math
from collections.abc import Mapping
from dataclasses import replace

from gpu_mte.backends.protocol import Backend
from gpu_mte.encoding.accumulators.summary import Summary, Unmergeable
from gpu_mte.encoding.fitted.restating import restated
from gpu_mte.encoding.history import History
from gpu_mte.encoding.keys.base import Codebook, Key, Recodings
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.encoding.reading.targets import match_targets, unite_targets
from gpu_mte.encoding.reading.times import ROW_ORDER, Clock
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
    united: dict[Key, tuple[Codebook, Recodings]] = {}
    for key in a.schema.keys:
        parts = [united[part] for part in key.parts]
        united[key] = key.unite(a.codebooks[key], b.codebooks[key], parts, a.settings, backend)
    a, b = restated(a, range(len(targets)), targets, backend), restated(b, positions, targets, backend)
    merged = add_states(a, b, backend, united)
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
