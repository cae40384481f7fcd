"""One batch of training rows, read and checked: its targets, weights, times and the codes of its keys."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.numbers import read_weights
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.crosses import Cross
from gpu_mte.encoding.inputs import Inputs, warn_if_target_is_a_feature
from gpu_mte.encoding.keys import find_column, fixed_vocabularies, learn_column
from gpu_mte.encoding.schema import Key, Schema, build_schema, wants_search
from gpu_mte.encoding.search import search_crosses
from gpu_mte.encoding.settings import Expanding, Settings, Training, check_parameters
from gpu_mte.encoding.targets import TargetSpec, read_targets
from gpu_mte.encoding.timeline import MOST_HALF_LIVES, Times
from gpu_mte.errors import NoTargetError


@dataclass(frozen=True)
class Job:
    """All that a batch needs besides its rows."""

    schema: Schema
    settings: Settings
    training: Training
    categories: Any
    known_targets: tuple[TargetSpec, ...] = ()
    """Those of earlier batches, whose types and classes are carried on."""


class Batch:
    def __init__(self, job: Job, inputs: Inputs, backend: Backend) -> None:
        self.schema, self.settings, self.training = job.schema, job.settings, job.training
        self.inputs, self.backend, self.n_rows = inputs, backend, inputs.frame.n_rows
        self._frame_names = job.schema.match(inputs.frame, inputs.side_columns)
        self.weights = None
        if inputs.sample_weight is not None:
            self.weights = read_weights(inputs.sample_weight, self.n_rows, backend)
        self.total_weight = self.n_rows if self.weights is None else self.weights.sum()
        self.targets = read_targets(inputs.targets, self.weights, job.settings, backend, job.known_targets)
        self.specs = tuple(target.spec for target in self.targets)
        self.times = self._read_times()
        if self.times and job.settings.half_life:
            ages = self.times.in_half_lives(job.settings.half_life)
            self.targets = [replace(target, kept=_share_kept(ages, target.response.weights)) for target in self.targets]

        self.vocabularies: dict[Hashable, Vocabulary] = {}
        if job.settings.fixed_categories:
            self.vocabularies = fixed_vocabularies(job.categories, job.schema.read_columns, backend)
        self.crosses: dict[Key, Cross] = {}
        self._codes: dict[Hashable, Array] = {}

    @classmethod
    def first(cls, params: dict[str, Any], inputs: Inputs, backend: Backend) -> "Batch":
        """The batch that settles an encoder's columns, crosses and target types."""
        settings, training = check_parameters(params)
        if not inputs.frame.n_rows:
            raise NoTargetError("X is empty (0 samples), and fitting needs at least one row. Pass training rows.")
        schema = build_schema(
            inputs.frame, params["columns"], params["crosses"], settings.remainder, inputs.side_columns
        )
        warn_if_target_is_a_feature(inputs, schema.columns)
        batch = cls(Job(schema, settings, training, params["categories"]), inputs, backend)
        batch._require_targets()
        if wants_search(params["crosses"]):
            batch._choose_crosses()
        return batch

    def code(self, key: Key) -> tuple[Array, int]:
        """A key's codes, and how many there can be. Columns must come before their crosses."""
        if len(key) == 1:
            name = key[0]
            codes = self._codes.pop(name) if name in self._codes else self._code_column(name)
            if name in self.schema.parents:
                self._codes[name] = codes
            return codes, self.vocabularies[name].size
        parts, vocabularies = [self._codes[name] for name in key], [self.vocabularies[name] for name in key]
        gaps = None
        skips_missing = self.settings.handle_missing != "category"
        for part, vocabulary in zip(parts, vocabularies, strict=True):
            if self.settings.fixed_categories or (skips_missing and vocabulary.has_missing):
                unused = part < self.settings.first_used_code(1)
                gaps = unused if gaps is None else gaps | unused
        self.crosses[key], codes = Cross.learn(parts, [part.size for part in vocabularies], gaps, self.backend)
        return codes, self.crosses[key].size

    def _code_column(self, name: Hashable) -> Array:
        column = self.inputs.frame.column(self._frame_names.get(name, name))
        if self.settings.fixed_categories and name in self.vocabularies:
            return find_column(self.vocabularies[name], column, self.settings, self.backend)
        self.vocabularies[name], codes = learn_column(column, self.settings, self.backend)
        return codes

    def _choose_crosses(self) -> None:
        schema = self.schema
        names = schema.columns or [name for name in schema.names if name not in schema.side_columns]
        codes = dict(zip(names, self.backend.map(self._code_column, names), strict=True))
        self.schema = replace(schema, crosses=search_crosses(codes, self.targets, self.training.seed, self.backend))
        if not self.schema.output_keys:
            raise ValueError("crosses='auto' found no cross that adds signal, and columns is empty. Name some columns.")
        self._codes = {name: codes[name] for name in self.schema.read_columns}

    def _require_targets(self) -> None:
        if not float(self.total_weight):
            raise NoTargetError("Sample weights must contain at least one non-zero number, but all weights are zero.")
        for target in self.targets:
            if target.response.weights is not None and not bool(target.response.weights.any()):
                raise NoTargetError(
                    f"Target {target.spec.name!r} is missing (NaN) or has zero weight in every row, so there "
                    "is nothing to fit. Pass some rows with a target."
                )

    def _read_times(self) -> Times | None:
        training, column = self.training, self.inputs.time
        if not isinstance(training.cv, Expanding):
            if column is not None:
                raise ValueError("time needs cv=Expanding(), since folds would let rows see the future. Set that cv.")
            return None
        if column is None and training.shuffle:
            if training.delay or self.settings.half_life:
                raise ValueError("delay and half_life need an order of time. Pass time=, or set shuffle=False.")
            return None
        return Times.read(column, self.n_rows, self.backend)


def _share_kept(ages: Array, weights: Array | None) -> Array:
    """Rows without a target can carry time far on. Fading then stops before the others round to nothing."""
    xp = namespace(ages)
    newest = 0.0 if weights is None else float(xp.where(weights > 0, ages, ages.min()).max())
    return xp.exp2((ages + max(0.0, -newest - MOST_HALF_LIVES)).clip(None, 0))
