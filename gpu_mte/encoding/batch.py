"""The arguments of a fit, read and checked into a `Batch`: its targets, weights and times."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_instance, to_host
from gpu_mte.backends import Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import EMPTY, FLOAT, Column, require_length
from gpu_mte.data.frames import Frame, read_column, read_frame, read_weights
from gpu_mte.encoding.accumulators import SPREAD
from gpu_mte.encoding.cross_search import search_crosses
from gpu_mte.encoding.keys.base import Codebook, Coder, ColumnKey, Key, fixed_vocabularies
from gpu_mte.encoding.leaks import Copies, find_copies
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.schema import Schema, build_schema, wants_search
from gpu_mte.encoding.settings import Settings, TrainingOptions, check_parameters
from gpu_mte.encoding.targets import Target, TargetSpec, WeightScale, read_targets, warn_of_doubtful_targets
from gpu_mte.encoding.time_settings import Expanding, TimeRule
from gpu_mte.encoding.times import ROW_ORDER, Times, warn_of_far_time, warn_of_long_wait
from gpu_mte.errors import DataWarning, NoTargetError, quote, warn
from gpu_mte.limits import IN_BATCHES, require_host_memory


class TargetNames(list[Hashable]):
    """A list that names columns if X has them, even where it is as long as a small batch."""


@dataclass(frozen=True)
class Inputs:
    source: Any
    """X as it was passed."""
    frame: Frame
    side_columns: tuple[Hashable, ...]
    targets: list[Column]
    has_target_names: bool
    sample_weight: Column | None = None
    groups: Column | None = None
    fold_ids: Column | None = None
    time: Column | None = None


def read_inputs(X: Any, y: Any, **extras: Any) -> Inputs:
    """`extras` are `sample_weight`, `groups`, `fold_ids` and `time`."""
    frame = read_frame(X)
    side_columns = list(target_names := _target_names(y, frame))
    targets, has_names = ([frame.column(name) for name in side_columns], True) if side_columns else _read_targets(y)
    columns = {}
    for argument, value in extras.items():
        if is_name(value):
            if argument in ("fold_ids", "groups") and value in target_names:
                raise ValueError(f"{argument} names the target, so folds would tell its value. Name another column.")
            side_columns.append(value)
            columns[argument] = frame.column(value)
        elif value is not None:
            columns[argument] = read_column(value, argument)
    for column in [*targets, *columns.values()]:
        require_length(column, frame.n_rows)
    return Inputs(X, frame, tuple(dict.fromkeys(side_columns)), targets, has_names, **columns)


def without_labels(inputs: Inputs, names: Sequence[Hashable]) -> Inputs:
    """With targets of these names that are missing in every row."""
    gaps = np.full(inputs.frame.n_rows, np.nan)
    return replace(inputs, targets=[read_column(gaps, name) for name in names])


def is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer)


def as_target_names(y: Any, known: Collection[Hashable]) -> Any:
    """`y` as `TargetNames` if it lists only these names."""
    is_short = isinstance(y, list | tuple) and 0 < len(y) <= len(known)
    return TargetNames(y) if is_short and all(isinstance(name, str) and name in known for name in y) else y


def warn_if_target_is_a_feature(inputs: Inputs, features: tuple[Hashable, ...]) -> None:
    for target in inputs.targets if inputs.has_target_names else ():
        if isinstance(target.name, str) and target.name in features:
            warn(
                f"X has a column {target.name!r}, named like the target. If it is the target, using it leaks: "
                f"pass y={target.name!r}, or drop it from X.",
                DataWarning,
            )


def _target_names(y: Any, frame: Frame) -> list[Hashable]:
    if is_name(y) or (isinstance(y, tuple) and len(y) != frame.n_rows and y in frame.names):
        return [y]
    is_short = isinstance(y, list | tuple) and len(y) < len(frame.names)
    if not is_short or not all(isinstance(name, str) for name in y) or len(set(y)) < len(y):
        return []
    if len(y) != frame.n_rows or isinstance(y, TargetNames):
        return list(y) if any(name in frame for name in y) else []
    if y and all(name in frame for name in y):
        raise ValueError(f"y={quote(y)} could be column names or one label per row. Pass X[y], or an array of labels.")
    return []


def _read_targets(y: Any) -> tuple[list[Column], bool]:
    """The columns, and whether their names are the user's."""
    if y is None:
        return [], False
    if is_instance(y, "pandas", "Categorical"):  # As a table it would become plain objects.
        return [read_column(y, "y")], False
    table = read_frame(y)
    if not table.names:
        raise ValueError("y has no columns. Pass one target value for each row.")
    if table.has_names:
        return [table.column(name) for name in table.names], True
    names = ["y"] if len(table.names) == 1 else [f"y{position}" for position in table.names]
    return [read_column(table.native_column(position), name) for position, name in enumerate(names)], False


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
    weight_unit: float | None = None
    """What relative weights are divided by, where batches must agree on it. None is each batch's own mean."""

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
    """As given. Those in `targets` are scaled, and are 0 for copies and missing targets."""
    targets: tuple[Target, ...]
    times: Times | None
    coded: Mapping[Key, tuple[Codebook, Array]] = field(default_factory=dict)
    """Keys that have their codes already."""
    copies: Copies | None = None
    weight_scale: WeightScale | None = None

    @classmethod
    def read(cls, plan: Plan, inputs: Inputs, backend: Backend) -> "Batch":
        inputs = _with_label_time(inputs, plan.options.rule)
        frame_names = plan.schema.match(inputs.frame, inputs.side_columns)
        given = inputs.sample_weight
        weights = None if given is None else read_weights(given, inputs.frame.n_rows, backend)
        if not inputs.targets and plan.settings.reads_target:
            raise ValueError("The encoder requires y to be passed, but the target y is None. Only counts need none.")
        columns = inputs.targets or [Column("y", FLOAT, backend.xp.zeros(inputs.frame.n_rows))]
        targets = read_targets(columns, weights, plan.settings, backend, plan.known_targets, plan.options.noise > 0)
        times = _read_times(plan, inputs, frame_names, targets, backend)
        batch = cls(plan, inputs, backend, frame_names, weights, tuple(targets), times)
        return batch._with_copies_counted_once()._with_relative_weights()

    @classmethod
    def first(
        cls,
        params: dict[str, Any],
        inputs: Inputs,
        backend: Backend,
        also_read: Sequence[Hashable] = (),
        warns: bool = True,
        needs_labels: bool = True,
    ) -> "Batch":
        """The batch that fixes an encoder's keys and target types. With `warns=False` it gives no warnings."""
        settings, options = check_parameters(params)
        if not inputs.frame.n_rows:
            raise NoTargetError("X is empty (0 samples), and fitting needs at least one row. Pass training rows.")
        inputs = _with_label_time(inputs, options.rule)
        frame, keys, time = inputs.frame, (params["columns"], params["crosses"]), options.rule.time
        schema = build_schema(frame, *keys, settings.remainder, inputs.side_columns, also_read, time)
        warn_if_target_is_a_feature(inputs, tuple(schema.read_columns))
        plan = Plan(schema.calibrated(frame, backend), settings, options, params["categories"])
        batch = cls.read(plan, inputs, backend)
        if needs_labels:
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

    @cached_property
    def counted(self) -> Array | None:
        """What each row adds to the counts, or None for 1. Weights have no say, since they may hold the label."""
        return None if self.copies is None else self.copies.is_first.astype("float64")

    @cached_property
    def n_counted(self) -> int:
        return self.n_rows if self.copies is None else int(self.copies.is_first.sum())

    @property
    def n_copies(self) -> int:
        return 0 if self.copies is None else int(self.copies.is_copy.sum())

    @cached_property
    def unlabelled(self) -> Array | None:
        """Flags for the rows that lack every target, or None if some target is in all rows."""
        flags = [target.missing for target in self.targets if target.missing is not None]
        return reduce(and_, flags) if len(flags) == len(self.targets) else None

    def shared_by_twins(self, block: Array) -> Array:
        """`Expanding` has no fold to keep twins in, so there all get the (columns, rows) features of the first."""
        return block[:, self.copies.first] if self.copies and isinstance(self.options.cv, Expanding) else block

    def warn_of_doubtful_times(self) -> None:
        if self.times is not None:
            warn_of_far_time(self.times)
            warn_of_long_wait(self.times, self.n_rows, self.options.rule, self.settings, _has_label(self.targets))

    def coder(self) -> Coder:
        schema, declared = self.schema, self.plan.declared
        codebooks = {key: codebook for key, (codebook, _) in self.coded.items()}
        codes = {key: codes for key, (_, codes) in self.coded.items()}
        if self.settings.fixed_categories and not declared:
            keys = [key for key in schema.plain_keys if key.column in self.frame_names]
            codebooks = fixed_vocabularies(self.plan.categories, keys, self.backend) | codebooks

        def read(name: Hashable) -> Column:
            return self.inputs.frame.column(self.frame_names.get(name, name), self.backend)

        return Coder(read, schema.calibrations, self.settings, self.backend, schema.parts, codebooks, codes, declared)

    def with_codes(self) -> "Batch":
        """With the codes of all keys at once, which takes more memory than coding one key at a time."""
        coder = replace(self.coder(), kept=set(self.schema.keys))
        for stage in self.schema.stages:
            self.backend.map(coder.code, stage)
        return replace(self, coded={key: (coder.codebooks[key], coder.codes[key]) for key in self.schema.keys})

    def with_schema(self, schema: Schema) -> "Batch":
        return replace(self, plan=replace(self.plan, schema=schema))

    def _with_copies_counted_once(self) -> "Batch":
        inputs, times = self.inputs, self.times
        if self.options.copies == "keep" or self.options.cv is None or not inputs.targets:
            return self
        names = [name for name in inputs.frame.names if name not in inputs.side_columns]
        unused, responses = set(names) - set(self.schema.read_columns), [target.response for target in self.targets]
        time = None if times is None or times.type == ROW_ORDER else read_column(times.ticks, "time")
        copies = find_copies(inputs.frame, names, time, responses, self.backend, unused) if len(names) > 1 else None
        if copies is None and time is None and inputs.groups is not None:
            # Groups that name the original rows show copies that X alone cannot, as where it has one column.
            copies = find_copies(inputs.frame, names, inputs.groups, responses, self.backend, unused)
        if copies is None:
            return self
        factors = 1.0 - copies.is_copy
        return replace(self, copies=copies, targets=tuple(target.scaled(factors) for target in self.targets))

    def _with_relative_weights(self) -> "Batch":
        if self.settings.smooth != "bayes":
            return self
        xp, weights, has_label = self.backend.xp, self.weights, _has_label(self.targets)
        if weights is None:
            n_rows = self.n_rows if has_label is None else int(has_label.sum())
            return replace(self, weight_scale=WeightScale.of(n_rows, n_rows, True))
        weights = weights * has_label
        facts = xp.stack([weights.sum(), (weights > 0).sum(), (weights == xp.floor(weights)).all()])
        scale = WeightScale.of(*to_host(facts).tolist())
        scale = scale._replace(unit=self.plan.weight_unit or scale.unit)
        targets = self.targets if scale.unit == 1 else tuple(target.scaled(1 / scale.unit) for target in self.targets)
        return replace(self, targets=targets, weight_scale=scale)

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
        for target in self.targets:
            if target.response.weights is not None and not bool(target.response.weights.any()):
                raise NoTargetError(
                    f"Target {target.spec.name!r} is missing (NaN) in every row, or all weights are zero, so there "
                    "is nothing to fit. Pass some rows with a target; for a first batch without any, set target_type."
                )


def _with_label_time(inputs: Inputs, rule: TimeRule) -> Inputs:
    """With the label time that `Expanding` names among the side columns."""
    if rule.time is not None and inputs.time is not None:
        raise ValueError(f"Expanding has time={rule.time!r} already. Do not pass time to fit as well.")
    if rule.label_time in (None, rule.time, *inputs.side_columns):
        return inputs
    return replace(inputs, side_columns=(*inputs.side_columns, rule.label_time))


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
        raise ValueError("label_time needs the rows' own time too. Name it in Expanding(time=...).")
    if column is None and (options.shuffle or not isinstance(options.cv, Expanding)):
        if rule.delay or rule.refresh or plan.settings.needs_time:
            raise ValueError(
                "delay, refresh, half_life, recent_count and since_last need an order of time. Set "
                "cv=Expanding(time=...), or cv=Expanding() with time= or with shuffle=False."
            )
        return None
    times = Times.of_row_order(frame.n_rows, backend) if column is None else Times.read(column, backend)
    if rule.label_time is not None:
        has_label = _has_label(targets)
        is_unneeded = rule.label_time not in frame and has_label is not None and not bool(has_label.any())
        label_times = Column(rule.label_time, EMPTY, times.ticks) if is_unneeded else frame.column(rule.label_time)
        times = times.with_labels(label_times, has_label, backend)
    return times.fine_enough_for(rule.refresh)


def require_memory(batch: Batch, key: Key | None, size: int, n_folds: int, row_copies: float, encodes: bool) -> None:
    """`row_copies` is how many summaries the scheme holds for each row. Without a key, only the rows are counted."""
    if batch.backend.on_device:
        return  # A device does not overcommit, so the allocation itself fails.
    settings, for_rows, for_table = batch.settings, 0.0, 0.0
    for spec in batch.specs:
        accumulators = settings.accumulators(spec.type)
        summary_bytes = 8 * (1 + spec.width + sum(accumulator.width(spec.type) for accumulator in accumulators))
        copies = 1.0
        if n_folds > 1 and accumulators:  # Only plain sums leave each fold out in place.
            copies = 1.3 if accumulators == (SPREAD,) else 2.5
        elif n_folds > 1 and spec.classes is not None and batch.weights is None and batch.copies is None:
            copies = 0.7  # Counts of classes are narrower than float64.
        for_rows = max(for_rows, batch.n_rows * row_copies * summary_bytes)
        for_table = max(for_table, size * n_folds * copies * summary_bytes)
    if encodes:
        layout = Layout.of(batch.schema, settings, batch.specs)
        for_rows += batch.n_rows * len(layout.keys) * layout.key_width * (4 if settings.dtype == "float32" else 8)
    if key is not None and for_table > for_rows:
        what = f"Fitting the {size:,} categories of {key.given!r}"
        remedy = "Group the rare categories or classes, or use fewer folds or statistics."
    else:
        what = f"Encoding {batch.n_rows:,} rows" + (", each with sums of its own," if row_copies else "")
        remedy = f"Use cv=5, or group the rare classes. {IN_BATCHES}" if row_copies else IN_BATCHES
    require_host_memory(int(for_rows + for_table), what, remedy)
