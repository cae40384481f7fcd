"""One batch of training rows, read and checked: its targets, weights and times."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.numbers import read_weights
from gpu_mte.encoding.keys.base import Calibration, Codebook, Coder, Key
from gpu_mte.encoding.keys.column import ColumnKey, calibration_rows, fixed_vocabularies
from gpu_mte.encoding.reading.cross_search import search_crosses
from gpu_mte.encoding.reading.inputs import Inputs, warn_if_target_is_a_feature
from gpu_mte.encoding.reading.schema import Schema, build_schema, wants_search
from gpu_mte.encoding.reading.targets import Target, TargetSpec, read_targets, warn_of_doubtful_targets
from gpu_mte.encoding.reading.time_doubts import warn_of_far_time, warn_of_long_wait
from gpu_mte.encoding.reading.times import Times
from gpu_mte.encoding.settings import Settings, TrainingOptions, check_parameters
from gpu_mte.encoding.time_settings import Expanding, TimeRule
from gpu_mte.errors import NoTargetError
from gpu_mte.sharing import cached_property


@dataclass(frozen=True)
class Plan:
    """All that is the same for every batch of one encoder."""

    schema: Schema
    settings: Settings
    options: TrainingOptions
    categories: Any
    known_targets: tuple[TargetSpec, ...] = ()
    """Those of earlier batches, whose types and classes are carried on."""
    declared: Mapping[Key, Codebook] = field(default_factory=dict)
    """`categories` as an earlier batch read them, if they are sure to be the same."""

    @property
    def columns_read(self) -> list[Hashable]:
        """By the keys and by `Expanding`."""
        label_time = self.options.rule.label_time
        return list(dict.fromkeys([*self.schema.read_columns, *([] if label_time is None else [label_time])]))


@dataclass(frozen=True)
class Batch:
    plan: Plan
    inputs: Inputs
    backend: Backend
    frame_names: Mapping[Hashable, Hashable]
    """What this frame calls each column of the first."""
    weights: Array | None
    targets: tuple[Target, ...]
    times: Times | None
    coded: Mapping[Key, tuple[Codebook, Array]] = field(default_factory=dict)
    """Keys that have their codes already."""

    @classmethod
    def read(cls, plan: Plan, inputs: Inputs, backend: Backend) -> "Batch":
        inputs = _with_label_time(inputs, plan.options.rule)
        frame_names = plan.schema.match(inputs.frame, inputs.side_columns)
        weights = inputs.sample_weight
        weights = None if weights is None else read_weights(weights, inputs.frame.n_rows, backend)
        targets = read_targets(
            inputs.targets, weights, plan.settings, backend, plan.known_targets, plan.options.noise > 0
        )
        times = _read_times(plan, inputs, frame_names, targets, backend)
        return cls(plan, inputs, backend, frame_names, weights, tuple(targets), times)

    @classmethod
    def first(
        cls,
        params: dict[str, Any],
        inputs: Inputs,
        backend: Backend,
        also_read: Sequence[Hashable] = (),
        warns: bool = True,
    ) -> "Batch":
        """The batch that settles an encoder's keys and target types. Unless it `warns`, its targets are not judged."""
        settings, options = check_parameters(params)
        if not inputs.frame.n_rows:
            raise NoTargetError("X is empty (0 samples), and fitting needs at least one row. Pass training rows.")
        inputs = _with_label_time(inputs, options.rule)
        schema = build_schema(
            inputs.frame,
            params["columns"],
            params["crosses"],
            settings.remainder,
            inputs.side_columns,
            also_read,
            options.rule.time,
        )
        warn_if_target_is_a_feature(inputs, tuple(schema.read_columns))
        schema = replace(schema, calibrations=calibrate(schema, inputs, backend))
        batch = cls.read(Plan(schema, settings, options, params["categories"]), inputs, backend)
        batch._require_targets()
        if warns:
            warn_of_doubtful_targets(batch.specs, (), settings)
            batch.warn_of_doubtful_times()
        return batch._with_chosen_crosses() if wants_search(params["crosses"]) else batch

    @property
    def schema(self) -> Schema:
        return self.plan.schema

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def options(self) -> TrainingOptions:
        return self.plan.options

    @property
    def n_rows(self) -> int:
        return self.inputs.frame.n_rows

    @property
    def specs(self) -> tuple[TargetSpec, ...]:
        return tuple(target.spec for target in self.targets)

    @property
    def n_weighted_rows(self) -> int:
        return self.n_rows if self.weights is None else int((self.weights > 0).sum())

    @cached_property
    def total_weight(self) -> Array:
        return self.n_rows if self.weights is None else self.weights.sum()

    def warn_of_doubtful_times(self) -> None:
        if self.times is not None:
            warn_of_far_time(self.times)
            warn_of_long_wait(self.times, self.n_rows, self.options.rule, self.settings, _has_label(self.targets))

    def coder(self) -> Coder:
        schema, frame = self.schema, self.inputs.frame
        codebooks = {key: codebook for key, (codebook, _) in self.coded.items()}
        if self.settings.fixed_categories and not self.plan.declared:
            declared = [key for key in schema.plain_keys if key.column in self.frame_names]
            codebooks = fixed_vocabularies(self.plan.categories, declared, self.backend) | codebooks
        codes = {key: codes for key, (_, codes) in self.coded.items()}
        return Coder(
            lambda name: frame.column(self.frame_names.get(name, name), self.backend),
            schema.calibrations,
            self.settings,
            self.backend,
            schema.parts,
            codebooks,
            codes,
            self.plan.declared,
        )

    def with_codes(self) -> "Batch":
        """With the codes of all keys at once, which takes more memory than coding one key at a time."""
        coder = replace(self.coder(), kept=set(self.schema.keys))
        for stage in self.schema.stages:
            self.backend.map(coder.code, stage)
        return replace(self, coded={key: (coder.codebooks[key], coder.codes[key]) for key in self.schema.keys})

    def with_schema(self, schema: Schema) -> "Batch":
        return replace(self, plan=replace(self.plan, schema=schema))

    def _with_chosen_crosses(self) -> "Batch":
        schema = self.schema
        members = schema.columns or tuple(
            ColumnKey(name) for name in schema.names if name not in (*schema.side_columns, *schema.also_read)
        )
        coded = self.with_schema(replace(schema, columns=members)).with_codes().coded
        codes = {key: coded[key][1] for key in members}
        schema = replace(schema, crosses=search_crosses(codes, self.targets, self.options.seed, self.backend))
        if not schema.output_keys:
            raise ValueError("crosses='auto' found no cross that adds signal, and columns is empty. Name some columns.")
        return replace(self.with_schema(schema), coded={key: coded[key] for key in schema.keys if key in coded})

    def _require_targets(self) -> None:
        if not float(self.total_weight):
            raise NoTargetError("Sample weights must contain at least one non-zero number, but all weights are zero.")
        for target in self.targets:
            if target.response.weights is not None and not bool(target.response.weights.any()):
                raise NoTargetError(
                    f"Target {target.spec.name!r} is missing (NaN) or has zero weight in every row, so there "
                    "is nothing to fit. Pass some rows with a target."
                )


def calibrate(schema: Schema, inputs: Inputs, backend: Backend) -> dict[Key, Calibration]:
    return {
        key: key.calibrate(inputs.frame.column(key.column).take(calibration_rows(inputs.frame.n_rows)), backend)
        for key in schema.single_keys
        if key.calibrates
    }


def _with_label_time(inputs: Inputs, rule: TimeRule) -> Inputs:
    """With the columns that `Expanding` names given their part."""
    side_columns = inputs.side_columns
    if rule.time is not None and inputs.time is not None:
        if inputs.time.name != rule.time:
            raise ValueError(f"Expanding has time={rule.time!r} already. Do not pass time to fit as well.")
        inputs, side_columns = replace(inputs, time=None), tuple(name for name in side_columns if name != rule.time)
    if rule.label_time is not None and rule.label_time != rule.time:
        side_columns = tuple(dict.fromkeys([*side_columns, rule.label_time]))
    return replace(inputs, side_columns=side_columns)


def _has_label(targets: Sequence[Target]) -> Array | None:
    """Flags for the rows in which some target counts, or None for all."""
    weights = [target.response.weights for target in targets]
    return None if any(own is None for own in weights) else sum(weights[1:], weights[0]) > 0  # type: ignore[arg-type]


def _read_times(
    plan: Plan, inputs: Inputs, frame_names: Mapping[Hashable, Hashable], targets: Sequence[Target], backend: Backend
) -> Times | None:
    options, rule, frame = plan.options, plan.options.rule, inputs.frame
    column = inputs.time if rule.time is None else frame.column(frame_names[rule.time])
    if column is not None and not isinstance(options.cv, Expanding):
        raise ValueError("time needs cv=Expanding(), since folds would let rows see the future. Set that cv.")
    if column is None and rule.label_time is not None:
        raise ValueError(
            f"label_time={rule.label_time!r} needs the rows' own time too. Name it in Expanding(time=...)."
        )
    if column is None and (options.shuffle or not isinstance(options.cv, Expanding)):
        if rule.delay or rule.refresh or plan.settings.needs_time:
            raise ValueError(
                "delay, refresh, half_life, recent_count and since_last need an order of time. Set "
                "cv=Expanding(time=...), or cv=Expanding() with time= or with shuffle=False."
            )
        return None
    times = Times.of_row_order(frame.n_rows, backend) if column is None else Times.read(column, backend)
    if rule.label_time is not None:
        times = times.with_labels(frame.column(rule.label_time), _has_label(targets), backend)
    return times.fine_enough_for(rule.refresh)
