"""Sums by fold: K-fold encoding of rows that come in batches.

Each batch is summed by (code, fold), and such states merge like any others. A batch is then encoded from the merged
sums of the other folds. `partial_fit`, sources, the command and Dask are all loops over these two steps.
"""

import math
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, HOST, Backend, scramble
from gpu_mte.data.column import INTEGER, Column, require_length
from gpu_mte.data.frames import Frame, read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding import training
from gpu_mte.encoding.accumulators import Cells, Summary, leave_folds_out
from gpu_mte.encoding.batch import Batch, Inputs, is_name
from gpu_mte.encoding.leaks import DECIDING, FEWEST_ROWS, judge_sample
from gpu_mte.encoding.lookup import Lookups, coder_for
from gpu_mte.encoding.merging import positions_in
from gpu_mte.encoding.output import add_noise, target_std
from gpu_mte.encoding.schemes import folds as in_memory
from gpu_mte.encoding.schemes.base import TargetRows, Totals, require_other_rows
from gpu_mte.encoding.settings import TrainingOptions
from gpu_mte.encoding.state import KeySums, State, require_few_folds
from gpu_mte.encoding.targets import read_targets
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NeedsAllRowsError, quote, show

GroupSizes = tuple[Vocabulary, Array]
"""The values of `groups`, and the number of rows with each code."""


class BatchFolds(NamedTuple):
    labels: Vocabulary
    """Sorted, on the host. Another batch may have others."""
    ids: Array
    """Each row's position in `labels`."""

    @classmethod
    def given(cls, fold_ids: Column, backend: Backend) -> "BatchFolds":
        labels, codes = in_memory.learn_labels(fold_ids, backend)
        require_few_folds(len(labels))
        labels, ranks = labels.sorted()
        return cls(labels, backend.take(backend.asarray(np.append([0] * FIRST, ranks).astype("uint8")), codes))


@dataclass(frozen=True)
class FoldRule:
    """How any batch finds its rows' folds by itself."""

    count: int = 0
    """0 where `fold_ids` are given, and 1 for `cv=None`."""
    groups: tuple[Vocabulary, Array] | None = None
    """The values of `groups`, and the fold of each code."""
    n_rows: int | None = None
    """Of all batches, for contiguous folds."""

    @classmethod
    def of(
        cls,
        options: TrainingOptions,
        arguments: Mapping[str, Any],
        sizes: Callable[[], GroupSizes],
        n_rows: Callable[[], int],
    ) -> "FoldRule":
        """`sizes` and `n_rows` each cost a pass over the rows, so they are called only if needed."""
        cv = options.cv
        if arguments["fold_ids"] is not None:
            return cls()
        if cv is None and arguments["groups"] is None:
            return cls(1)
        if not isinstance(cv, int | np.integer):
            raise NeedsAllRowsError(
                "A splitter needs all rows in memory. Put each row's fold or group in a column, and name it in "
                "fold_ids or groups, or give cv a fold count."
            )
        require_few_folds(int(cv))
        if arguments["groups"] is None:
            return cls(int(cv), n_rows=None if options.shuffle else n_rows())
        groups, counts = sizes()
        return cls(int(cv), (groups, in_memory.folds_of_groups(groups, counts, options)))

    def assign(self, batch: Batch, first_row: int) -> BatchFolds:
        """Each row's fold. Random ones are a hash of the row's number, so they do not depend on where batches end."""
        backend, inputs = batch.backend, batch.inputs
        if inputs.fold_ids is not None:
            return BatchFolds.given(inputs.fold_ids, backend)
        if self.groups is not None and inputs.groups is not None:
            ids = backend.take(backend.asarray(self.groups[1]), self.groups[0].find(inputs.groups, backend))
        elif self.n_rows is not None:
            ids = in_memory.block_folds(first_row, batch.n_rows, self.n_rows, self.count, backend).ids
        else:
            rows = backend.xp.arange(first_row, first_row + batch.n_rows, dtype="int64")
            ids = (scramble(scramble(rows) + (rows >> 32) + batch.options.seed) * self.count >> 32).astype("uint8")
        return BatchFolds(Vocabulary(INTEGER, np.arange(self.count)), ids)


def group_sizes(inputs: Inputs, backend: Backend) -> GroupSizes:
    assert inputs.groups is not None
    groups, codes = in_memory.learn_labels(inputs.groups, backend)
    return groups, to_host(backend.xp.bincount(codes, minlength=groups.size))


def add_group_sizes(a: GroupSizes, b: GroupSizes) -> GroupSizes:
    groups, ours, theirs = a[0].union(b[0], "groups", HOST)
    return groups, np.bincount(np.append(ours, theirs), np.append(a[1], b[1]), groups.size)


COPIES_ACROSS_BATCHES = (
    "Some rows are copies of others, target and all, as after oversampling or a join. In different batches or "
    "partitions they cannot be matched, so each would meet its own target. Drop them, or encode in memory. If they are "
    "separate observations, or fold_ids or groups keep them together, set copies='keep'."
)


def sample_for_copies(n_rows: int, n_all: int, seed: int) -> Array:
    """Random positions among `n_rows`, in no order: their share of a sample that can show the copies in `n_all`."""
    size = math.ceil(n_rows * min(1.0, DECIDING / math.sqrt(n_all)))
    return np.random.default_rng(seed).choice(n_rows, size, replace=False)


def shows_copies(sample: Batch, n_all: int, ignored: Collection[Hashable] = ()) -> bool:
    """Whether a sample that was pooled from batches of `n_all` rows has copies, `ignored` columns aside."""
    inputs, responses = sample.inputs, [target.response for target in sample.targets]
    names = [name for name in inputs.frame.names if name not in (*inputs.side_columns, *ignored)]
    if len(names) < 2 or n_all < FEWEST_ROWS or not inputs.targets:
        return False
    unused = set(names) - set(sample.schema.read_columns)
    return bool(judge_sample(inputs.frame, names, None, responses, sample.n_rows, n_all, unused))


def sum_by_fold(batch: Batch, folds: BatchFolds | None = None) -> State:
    """A state whose sums have a cell for each code and fold. By default the folds are the batch's `fold_ids`."""
    labels, ids = folds or FoldRule().assign(batch, 0)
    if isinstance(batch.options.cv, Expanding):
        training.refuse_folds_with_expanding(None, ids)
    # Folds that ignore the copies part at least half of them. Folds by original row part only the few honest twins.
    if (copies := batch.copies) and 3 * int((copies.is_copy & (ids != ids[copies.first])).sum()) > batch.n_copies:
        raise ValueError(
            "Some rows are copies of others, as after oversampling, and fold_ids puts them in different "
            "folds, where each would meet its own target. Give copies one fold, or drop them. If they are separate "
            "observations, set copies='keep'."
        )
    return replace(training.fit(batch, totals=_TotalsByFold(batch, ids, len(labels))), folds=labels)


def without_folds(state: State) -> State:
    """The state of all rows together."""
    return replace(state.on(HOST).map_summaries(lambda own: _others_and_total(own)[1]), folds=None)


class OtherFolds:
    """Encodes the rows that a state with folds was summed from. Threads that race build equal lookups."""

    def __init__(self, state: State, in_sample: bool = False) -> None:
        """`in_sample` is for `cv=None`, whose only fold is encoded from itself."""
        if state.folds is None:
            raise ValueError(
                "This encoder has no sums by fold. Pass fold_ids to partial_fit with every batch, or encode the "
                "training rows with fit_transform."
            )
        if not in_sample:
            in_memory.folds_of_ids(state.folds)  # Refuses a single fold.
            for spec, own in zip(state.targets, state.overall.summaries, strict=True):
                require_other_rows(spec, state.settings, _others_and_total(own)[0])
        self.state, self._labels = state.map_sums(KeySums.unpacked), state.folds
        self._lookups: dict[tuple[bool, bool], Lookups] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lookups": {}}

    def __sizeof__(self) -> int:
        return self.state.__sizeof__()

    def encode(
        self, frame: Frame, folds: BatchFolds, unlabelled: Array | None, backend: Backend, noise: tuple[float, int, int]
    ) -> Array:
        """(output columns, rows). `noise` is its amount, its seed and the number of the first row.

        Rows without a target may use all folds, and get no noise.
        """
        positions = positions_in(self._labels, folds.labels)
        if (positions < 0).any():
            raise ValueError(
                f"The fold {show(folds.labels.to_numpy()[positions < 0].tolist()[0])} is not among the fitted folds, "
                f"{quote(self._labels.to_numpy().tolist())}. Give each row the fold that it was fitted in; for new "
                "rows, leave fold_ids out."
            )
        ids = backend.take(backend.asarray(positions.astype("uint8")), folds.ids)
        lookups = self._lookups_for(backend, True)
        features = lookups.encode(frame, coder_for(self.state, frame, backend), ids)
        if noise[0]:
            first_key = lookups.evidence[self.state.schema.output_keys[0]]
            add_noise(features, [target_std(replace(own, folds=ids)) for own in first_key], *noise)
        block = features.finish()
        if unlabelled is not None:
            served = self._lookups_for(backend, False).encode(frame, coder_for(self.state, frame, backend), 0 * ids)
            backend.xp.copyto(block, served.finish(), where=unlabelled)
        return block

    def encode_given(self, frame: Frame, fold_ids: Any, options: TrainingOptions, backend: Backend) -> Array:
        """For `transform`, which has no y: rows are known to lack a target only if the frame has its column."""
        state = self.state
        column = frame.column(fold_ids) if is_name(fold_ids) else read_column(fold_ids, "fold_ids")
        folds, unlabelled = BatchFolds.given(require_length(column, frame.n_rows), backend), None
        has_targets = all(spec.name in state.schema.side_columns and spec.name in frame for spec in state.targets)
        if frame.n_rows and has_targets:
            columns = [frame.column(spec.name) for spec in state.targets]
            flags = [own.missing for own in read_targets(columns, None, state.settings, backend, state.targets)]
            unlabelled = None if any(own is None for own in flags) else reduce(and_, flags)
        # Rows have no numbers here, so each batch's noise is seeded by its folds.
        seed = (options.seed + zlib.crc32(to_host(folds.ids[:4096]))) % 2**31 if options.noise else 0
        return self.encode(frame, folds, unlabelled, backend, (options.noise, seed, 0))

    def _lookups_for(self, backend: Backend, by_fold: bool) -> Lookups:
        if (key := (backend.on_device, by_fold)) not in self._lookups:
            self._lookups[key] = Lookups(self.state if by_fold else without_folds(self.state), backend)
        return self._lookups[key]


class _TotalsByFold(Totals):
    def __init__(self, batch: Batch, ids: Array, n_folds: int) -> None:
        super().__init__(batch)
        self._ids, self.n_folds = ids, n_folds

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return target.summarise(Cells(codes, size, self._ids, self.n_folds))


def _others_and_total(by_fold: Summary) -> tuple[Summary, Summary]:
    return leave_folds_out(by_fold.map(lambda part: np.array(to_host(part))), HOST)
