"""Serving without time: each key's sums with their priors and strengths, and arrays of rows encoded from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_mte.arrays import Array, allow_underflow, to_host
from gpu_mte.backends import Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.accumulators import Summary, leave_folds_out, take_cells
from gpu_mte.encoding.evidence import Activity, Baseline, Evidence, choose_strength
from gpu_mte.encoding.keys.base import Coder, Key
from gpu_mte.encoding.output import Features, Formula, Layout
from gpu_mte.encoding.state import PackedSums, State, widened
from gpu_mte.encoding.statistics import Statistic
from gpu_mte.encoding.targets import fixed_priors


@dataclass(frozen=True, eq=False)
class Lookup:
    """One key of a state, with its priors and strengths worked out. Read-only."""

    key: Key
    state: State
    evidence: Sequence[Evidence]
    """For each track. Read the sums through this, where the codes that policies skip are cleared.

    The table of `PackedSums` stays narrow here, and `write` widens what it needs.
    """
    parents: Sequence["Lookup"]
    backend: Backend

    @cached_property
    @allow_underflow
    def finished(self) -> Array:
        """For a key without parts: the output's (columns, codes)."""
        state, codes = self.state, np.arange(self.state.codebooks[self.key].size, dtype="int32")
        layout = replace(Layout.of(state.schema, state.settings, state.targets), keys=[self.key])
        features = Features(layout, state.settings, len(codes), state.settings.dtype, self.backend)
        self.write(features, codes)
        return features.finish()

    @allow_underflow
    def table(self, statistics: Sequence[Statistic]) -> Array:
        """On the host, (columns, codes) in float64: the encodings of each code, before any "nan" policy."""
        size = self.state.codebooks[self.key].size
        layout = Layout([self.key], statistics, self.state.targets, self.state.settings.half_lives)
        features = Features(layout, self.state.settings, size, "float64", self.backend)
        self._write_with_parents(features, np.arange(size, dtype="int32"))
        return to_host(features.block)

    def write(self, features: Features, codes: Array, folds: Array | None = None) -> None:
        """`folds` is for the training rows of a state that has them."""
        sums, total = self.state.sums[self.key], self.state.overall.counts
        if isinstance(sums, PackedSums) and len(codes) <= len(sums.stored.counts):
            self.write_rows(features, codes)
            return
        activity = sums.activity(codes, total, self.state.settings, features.backend)
        features.write_key(self.key, codes, activity if folds is None else activity.of_other_rows())
        for track, evidence in enumerate(self.evidence):
            features.write_target(
                self.key, track, replace(evidence, table=evidence.table.map(widened)).at(codes, folds)
            )

    def write_rows(self, formula: Formula, codes: Array) -> None:
        """Takes each row's sums from the table first. That suits a few rows of a large table, and traced codes."""
        sums = self.state.sums[self.key].stored
        count, recent, idle = (
            None if table is None else widened(take_cells(table, codes, axis=-1))
            for table in (sums.counts, sums.recent, sums.idle)
        )
        formula.write_key(self.key, codes, Activity(count, self.state.overall.counts, recent, idle))
        for track, evidence in enumerate(self.evidence):
            formula.write_target(self.key, track, replace(evidence, table=evidence.table.take(codes).map(widened)))

    def _write_with_parents(self, features: Features, codes: Array) -> None:
        if self.parents:
            in_parts = dict(zip(self.key.parts, self.state.codebooks[self.key].part_codes(), strict=True))
            for parent in self.parents:
                parent._write_with_parents(features, in_parts[parent.key][codes])
        self.write(features, self.backend.asarray(codes))


@allow_underflow
def build_lookups(state: State, backend: Backend) -> dict[Key, Lookup]:
    state = state.on(backend)
    settings, overalls = state.settings, [_usable(summary, backend) for summary in state.overall.summaries]
    baselines = [
        Baseline(overall.map(lambda part: part[0]), False, prior, spec.type, settings.smooth, bool(settings.half_lives))
        for overall, prior, spec in zip(
            overalls, settings.by_track(fixed_priors(settings, state.targets, backend)), state.tracks, strict=True
        )
    ]
    lookups: dict[Key, Lookup] = {}

    def build(key: Key) -> Lookup:
        unused, evidence = slice(key.first_used_code(settings)), []
        for number, (overall, baseline) in enumerate(zip(overalls, baselines, strict=True)):
            table = _usable(state.sums[key].stored.summaries[number], backend)
            if state.strengths is None:
                shape, type = baseline.prior.shape, baseline.target_type
                strength = choose_strength(settings.smooth, [(table.map(widened), overall)], shape, type, backend)
            else:
                strength = backend.asarray(state.strengths[key][number])
            if bool(table.n[unused].any()):
                table = table.map(lambda part: part.copy())
                table.clear(unused)
            evidence.append(Evidence(table, None, None, baseline, strength))
        return Lookup(key, state, evidence, [lookups[parent] for parent in key.parents], backend)

    for keys in state.schema.stages:
        lookups.update(zip(keys, backend.map(build, keys), strict=True))
    return lookups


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


@allow_underflow
def encode(
    state: State,
    lookups: Mapping[Key, Lookup],
    frame: Frame,
    backend: Backend,
    folds: Array | None = None,
    coder: Coder | None = None,
) -> Features:
    """Pass a `coder` to read the codes afterwards."""
    schema, settings, coder = state.schema, state.settings, coder or coder_for(state, frame, backend)
    features = Features(Layout.of(schema, settings, state.targets), settings, frame.n_rows, settings.dtype, backend)

    def write(key: Key) -> None:
        if len(codes := coder.code(key)):
            lookups[key].write(features, codes, folds)

    for keys in schema.stages:
        backend.map(write, keys)
    return features


def _usable(summary: Summary, backend: Backend) -> Summary:
    """A state with folds has each fold's own rows, and a training row may use the other folds."""
    if summary.sums.shape[1] == 1:
        return summary
    return leave_folds_out(summary.map(lambda part: part.copy()), backend)[0]
