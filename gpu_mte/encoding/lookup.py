"""Serving without time: each key's sums with their priors and strengths, and arrays of rows encoded from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_mte.arrays import Array, allow_underflow, is_array
from gpu_mte.backends import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.accumulators import Summary, leave_folds_out, take_cells
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence, choose_strength
from gpu_mte.encoding.keys.base import Coder, Key
from gpu_mte.encoding.output import Features, Formula, Layout
from gpu_mte.encoding.state import State, widened
from gpu_mte.encoding.statistics import Statistic
from gpu_mte.encoding.targets import fixed_priors


class Lookups:
    """A state with its priors and strengths worked out. Read-only."""

    @allow_underflow
    def __init__(self, state: State, backend: Backend) -> None:
        self.state = state = state.on(backend)
        self.layout, self._backend = Layout.of(state.schema, state.settings, state.targets), backend
        settings, overalls = state.settings, [_usable(summary, backend) for summary in state.overall.summaries]
        priors = settings.by_track(fixed_priors(settings, state.targets, backend))
        baselines = [
            Baseline(own.map(lambda part: part[0]), False, prior, spec.type, settings.smooth, bool(settings.half_lives))
            for own, prior, spec in zip(overalls, priors, state.tracks, strict=True)
        ]

        def weigh(key: Key, track: int) -> Evidence:
            table, baseline = _usable(state.sums[key].stored.summaries[track], backend), baselines[track]
            if state.strengths is None:
                summaries = [(table.map(widened), overalls[track])]
                strength = choose_strength(
                    settings.smooth, summaries, baseline.prior.shape, baseline.target_type, backend
                )
            else:
                strength = backend.asarray(state.strengths[key][track])
            if bool(table.n[unused := slice(key.first_used_code(settings))].any()):
                table = table.map(lambda part: part.copy())
                table.clear(unused)
            return Evidence(table, None, None, baseline, strength)

        found = backend.map(lambda key: [weigh(key, track) for track in range(len(baselines))], state.schema.keys)
        self.evidence = dict(zip(state.schema.keys, found, strict=True))
        """By key and track. Here the codes that policies skip are cleared. Packed sums are still narrow."""

    @allow_underflow
    def encode(self, frame: Frame, coder: Coder, folds: Array | None = None) -> Features:
        """`coder` is from `coder_for`. `folds` is for the training rows of a state that has them."""
        settings, backend = self.state.settings, coder.backend
        features = Features(self.layout, settings, frame.n_rows, settings.dtype, backend)

        def write(key: Key) -> None:
            if len(codes := coder.code(key)):
                self.write(features, key, codes, folds)

        for keys in self.state.schema.stages:
            backend.map(write, keys)
        return features

    @allow_underflow
    def table(self, key: Key, statistics: Sequence[Statistic], dtype: str) -> Features:
        """The key's features, with a row for each of its codes. The policies are yet to be applied."""
        layout = replace(self.layout, keys=[key], statistics=statistics)
        features = Features(layout, self.state.settings, self.state.codebooks[key].size, dtype, self._backend)
        for own, codes in codes_beneath(self.state, key).items():
            self.write(features, own, self._backend.asarray(codes))
        return features

    def write(self, formula: Formula, key: Key, codes: Array, folds: Array | None = None) -> None:
        """`codes` may be traced. For those, and for a few rows of a narrow table, the rows' sums are taken first."""
        sums = self.state.sums[key].stored
        tables = sums.counts if "count" in self.state.settings.activity_read else None, sums.recent, sums.idle
        count, recent, idle = (None if own is None else widened(take_cells(own, codes, axis=-1)) for own in tables)
        activity = Activity(count, self.state.overall.counts, recent, idle)
        formula.write_key(key, codes, activity if folds is None else activity.of_other_rows())
        takes_first = not is_array(codes) or (sums.counts.dtype.kind == "u" and len(codes) <= len(sums.counts))
        for track, evidence in enumerate(self.evidence[key]):
            table, cells = (evidence.table.take(codes), None) if takes_first else (evidence.table, codes)
            formula.write_target(key, track, replace(evidence, table=table.map(widened), cells=cells, folds=folds))


def codes_beneath(state: State, key: Key) -> dict[Key, Array]:
    """What each of a key's codes stands for in every key that it is made of, and in itself. Parts come first."""
    codebook, beneath = state.codebooks[key], dict[Key, Array]()
    for part, in_part in zip(key.parts, codebook.part_codes() if key.parts else (), strict=True):
        beneath |= {own: codes[in_part] for own, codes in codes_beneath(state, part).items()}
    return beneath | {key: np.arange(codebook.size, dtype="int32")}


def coder_for(state: State, frame: Frame, backend: Backend) -> Coder:
    """Finds the codes that a new frame's rows have in a state."""
    schema, names = state.schema, state.schema.match(frame)
    return Coder(
        lambda name: frame.column(names[name], backend),
        schema.calibrations,
        state.settings,
        backend,
        schema.parts,
        dict(state.codebooks),
    )


def _usable(summary: Summary, backend: Backend) -> Summary:
    """A state with folds has each fold's own rows, and a training row may use the other folds."""
    if summary.sums.shape[1] == 1:
        return summary
    return leave_folds_out(summary.map(lambda part: part.copy()), backend)[0]
