"""Fitting: from a frame and its targets to a state and, for `fit_transform`, the training rows' encodings."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import MAX_FOLDS, UNKNOWN, Backend, Response
from gpu_mte.data.numbers import read_weights
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.crosses import Cross
from gpu_mte.encoding.crossfit import CrossFit, FoldFit, SplitFit, TargetFit
from gpu_mte.encoding.folds import is_leave_one_out, make_folds
from gpu_mte.encoding.inputs import Inputs
from gpu_mte.encoding.keys import find_column, fixed_vocabularies, learn_column, rows_to_blank
from gpu_mte.encoding.noise import add_noise, target_std
from gpu_mte.encoding.output import Layout, Sheet, output_names
from gpu_mte.encoding.running import ManyFoldFit, PastFit, ShuffledFit
from gpu_mte.encoding.schema import ALL_ROWS, Key, Schema
from gpu_mte.encoding.search import search_crosses
from gpu_mte.encoding.settings import Expanding, Settings, Training
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.summary import Summary
from gpu_mte.encoding.targets import TargetSpec, fixed_priors, read_targets
from gpu_mte.encoding.timeline import Timeline, Times, random_order
from gpu_mte.limits import require_host_memory


class Trainer:
    """One pass over one batch of rows."""

    def __init__(
        self,
        inputs: Inputs,
        schema: Schema,
        settings: Settings,
        training: Training,
        categories: Any,
        backend: Backend,
        known_targets: Sequence[TargetSpec] = (),
        verbose: bool = False,
    ) -> None:
        self.inputs, self.schema, self.settings, self.training = inputs, schema, settings, training
        self.backend, self.n_rows, self._verbose = backend, inputs.frame.n_rows, verbose
        self._frame_names = schema.match(inputs.frame, inputs.side_columns)
        self.weights = None
        if inputs.sample_weight is not None:
            self.weights = read_weights(inputs.sample_weight, self.n_rows, backend)
        self.targets = read_targets(inputs.targets, self.weights, settings, backend, known_targets)
        self.specs = tuple(target.spec for target in self.targets)
        self.times = self._read_times()
        self._total_weight = self.n_rows if self.weights is None else self.weights.sum()
        self._fixed: dict[Hashable, Vocabulary] = {}
        if settings.fixed_categories:
            self._fixed = fixed_vocabularies(categories, schema.read_columns, backend)
        self._vocabularies: dict[Hashable, Vocabulary] = {}
        self._codes: dict[Hashable, Array] = {}
        self._crosses: dict[Key, Cross] = {}
        self._blanks: dict[Hashable, Array] = {}

    def require_targets(self) -> None:
        if self.weights is not None and not float(self._total_weight):
            raise ValueError(
                "Sample weights must contain at least one non-zero number, but all weights are zero."
            )
        for target in self.targets:
            if target.response.weights is not None and not bool(target.response.weights.any()):
                raise ValueError(
                    f"Target {target.spec.name!r} is missing (NaN) or has zero weight in every row, so there is "
                    "nothing to fit. Pass some rows with a target."
                )

    def choose_crosses(self) -> None:
        names = self.schema.columns or [
            name for name in self.schema.names if name not in self.schema.side_columns
        ]
        self._frame_names = {name: name for name in self.schema.names}
        codes = dict(zip(names, self.backend.map(self._code_column, names), strict=True))
        crosses = search_crosses(codes, self.targets, self.training.seed, self.backend)
        if not crosses and not self.schema.columns:
            raise ValueError(
                "crosses='auto' found no cross that adds signal, and columns is empty. Name some columns."
            )
        self.schema = replace(self.schema, crosses=crosses)
        self._codes = {name: codes[name] for name in self.schema.read_columns}

    def fit(self) -> State:
        fits = [self._start(TargetFit, number) for number in range(len(self.targets))]
        return self.run(fits, lambda key, number, codes, size: fits[number].total(codes, size))

    def fit_transform(self) -> tuple[State, Array]:
        fits, settings, keys = self._cross_fits(), self.settings, self.schema.output_keys
        output_names(self.schema, settings, self.specs)
        sheet = Sheet(
            Layout(keys, settings.stats, self.specs),
            self.schema.parents,
            settings,
            self.n_rows,
            settings.dtype,
            self.backend,
        )
        stds: list[Array] = [None] * len(fits)

        def encode(key: Key, number: int, codes: Array, size: int) -> Summary:
            evidence, total = fits[number].cross_fit(codes, size, settings.first_used_code(len(key)))
            sheet.write(key, number, evidence)
            if self.training.noise and key == keys[0]:
                stds[number] = target_std(evidence)
            return total

        state = self.run(fits, encode, sheet)
        if self.training.noise:
            add_noise(sheet, keys, stds, self.training.noise, self.training.seed, self.backend)
        sheet.blank(self._blanks)
        return state, sheet.block

    def run(
        self,
        fits: Sequence[TargetFit],
        summarise_key: Callable[[Key, int, Array, int], Summary],
        sheet: Sheet | None = None,
    ) -> State:
        columns = [(name,) for name in self.schema.read_columns]
        counts = self.backend.xp.ones(1) * self._total_weight
        sums = {ALL_ROWS: KeySums(counts, tuple(fit.overall for fit in fits))}
        n_keys = len(columns) + len(self.schema.crosses)
        progress = tqdm(total=n_keys, unit="key", desc="Encoding") if self._verbose else None

        def fit_key(key: Key) -> KeySums:
            codes, size = self._code_key(key)
            self._require_room(key, size, fits)
            summaries = tuple(summarise_key(key, number, codes, size) for number in range(len(fits)))
            counts = self._count(codes, size, fits[0], summaries[0])
            if sheet is not None:
                sheet.write_counts(key, counts, self._total_weight, codes)
                if len(key) == 1 and (flags := rows_to_blank(codes, self.settings)) is not None:
                    self._blanks[key[0]] = flags
            if progress is not None:
                progress.update()
            return KeySums(counts, summaries)

        for keys in (columns, self.schema.crosses):
            sums.update(zip(keys, self.backend.map(fit_key, keys), strict=True))
        if progress is not None:
            progress.close()
        vocabularies = {name: self._vocabularies[name] for name in self.schema.read_columns}
        crosses = {key: self._crosses[key] for key in self.schema.crosses}
        clock = self.times.clock if self.times and self.settings.half_life else None
        return State(self.settings, self.schema, self.specs, vocabularies, crosses, sums, clock)

    def _code_key(self, key: Key) -> tuple[Array, int]:
        if len(key) == 1:
            name = key[0]
            codes = self._codes.pop(name) if name in self._codes else self._code_column(name)
            if name in self.schema.parents:
                self._codes[name] = codes
            return codes, self._vocabularies[name].size
        parts, vocabularies = [self._codes[name] for name in key], [self._vocabularies[name] for name in key]
        gaps = None
        skips_missing = self.settings.handle_missing != "category"
        for part, vocabulary in zip(parts, vocabularies, strict=True):
            if self.settings.fixed_categories or (skips_missing and vocabulary.has_missing):
                unused = part < self.settings.first_used_code(1)
                gaps = unused if gaps is None else gaps | unused
        self._crosses[key], codes = Cross.learn(
            parts, [part.size for part in vocabularies], gaps, self.backend
        )
        return codes, self._crosses[key].size

    def _code_column(self, name: Hashable) -> Array:
        column = self.inputs.frame.column(self._frame_names[name])
        if name in self._fixed:
            self._vocabularies[name] = self._fixed[name]
            return find_column(self._fixed[name], column, self.settings, self.backend)
        self._vocabularies[name], codes = learn_column(column, self.settings, self.backend)
        return codes

    def _count(self, codes: Array, size: int, fit: TargetFit, summary: Summary) -> Array:
        if (
            fit.total_response.weights is not self.weights
        ):  # Missing targets or decay have changed the weights.
            response = Response(self.backend.xp.zeros(self.n_rows), self.weights)
            summary = Summary(self.backend.group_sums(codes, size, None, 1, response))
        counts = (
            summary.sums[:, :, 0].sum(axis=1) if summary.sums.shape[1] > 1 else summary.sums[:, 0, 0].copy()
        )
        counts[UNKNOWN] = 0
        return counts

    def _require_room(self, key: Key, size: int, fits: Sequence[TargetFit]) -> None:
        if not self.backend.on_device:
            widest = max(fits, key=lambda fit: fit.spec.width)
            n_folds = widest.folds.count if isinstance(widest, FoldFit) else 1
            require_host_memory(
                8 * size * n_folds * (1 + widest.spec.width),
                f"The sums of {' x '.join(map(repr, key))} ({size:,} categories by {widest.spec.width:,} classes)",
                "Group the rare categories or classes, or use fewer folds.",
            )

    def _read_times(self) -> Times | None:
        training, column = self.training, self.inputs.time
        if not isinstance(training.cv, Expanding):
            if column is not None:
                raise ValueError(
                    "time is used only with cv=Expanding(); folds would let rows see the future. Set it."
                )
            return None
        if column is None and training.shuffle:
            if training.delay or self.settings.half_life:
                raise ValueError(
                    "delay and half_life need an order of time. Pass time=, or set shuffle=False."
                )
            return None
        return Times.read(column, self.n_rows, self.backend)

    def _start(self, scheme: type[Any], number: int) -> Any:
        prior = fixed_priors(self.settings, self.specs)[number]
        fit = scheme(
            self.targets[number],
            None if prior is None else self.backend.asarray(prior),
            self.settings,
            self.backend,
        )
        fit.is_noisy = self.training.noise > 0
        if self.times and self.settings.half_life:
            kept, weights = (
                self.backend.xp.exp2(self.times.in_half_lives(self.settings.half_life)),
                fit.response.weights,
            )
            fit.total_response = fit.response._replace(weights=kept if weights is None else kept * weights)
        return fit

    def _cross_fits(self) -> list[CrossFit]:
        inputs, training = self.inputs, self.training
        scheme: type[Any]
        arrangement: Any
        if isinstance(training.cv, Expanding):
            if inputs.groups is not None or inputs.fold_ids is not None:
                raise ValueError(
                    "Expanding() has no folds, so it cannot honour groups or fold_ids. Use a fold count."
                )
            if self.times:
                scheme, arrangement = PastFit, self.times.timeline(training.delay, self.settings.half_life)
            else:
                scheme, arrangement = (
                    ShuffledFit,
                    Timeline(random_order(self.n_rows, training.seed, self.backend)),
                )
        else:
            by_class = next((target for target in self.targets if target.strata is not None), self.targets[0])
            arrangement = make_folds(inputs, by_class, training, self.backend)
            scheme = (
                SplitFit
                if arrangement.train_rows
                else FoldFit
                if arrangement.count <= MAX_FOLDS
                else ManyFoldFit
            )
            if is_leave_one_out(training.cv) and inputs.fold_ids is None and not training.noise:
                warnings.warn(
                    "Leave-one-out encodings leak: within a category they differ only by the row's own target, "
                    "which a tree can read back. Set noise, or use K folds.",
                    stacklevel=4,
                )
        return [self._start(scheme, number).use(arrangement) for number in range(len(self.targets))]
