"""K-fold over partitions: every partition sums per fold, and is then encoded from the merged other folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from dask import compute, delayed

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import MAX_FOLDS, NumpyBackend
from gpu_mte.data.partitions import reduce_as_tree
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.distributed.parts import Part, task_backend
from gpu_mte.encoding import training
from gpu_mte.encoding.accumulators import Cells, Summary, leave_folds_out
from gpu_mte.encoding.batch import Batch, Plan
from gpu_mte.encoding.lookup import encode
from gpu_mte.encoding.output import add_noise, target_std
from gpu_mte.encoding.schemes import folds as in_memory
from gpu_mte.encoding.schemes.base import TargetRows, Totals, require_other_rows
from gpu_mte.encoding.schemes.folds import Folds
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.runtimes.fitted import Fitted

Labels = tuple[Vocabulary, Array]
"""The values of `groups` or `fold_ids`, and a number for each code."""


@dataclass(frozen=True)
class FoldRule:
    """How any partition finds its rows' folds on its own."""

    count: int
    labels: Labels | None = None
    starts: Sequence[int] | None = None
    """For contiguous blocks: each partition's first row, then the number of rows."""

    def folds(self, batch: Batch, number: int) -> Folds:
        return in_memory.keep_twins_together(self._assign(batch, number), batch)

    def _assign(self, batch: Batch, number: int) -> Folds:
        backend, inputs = batch.backend, batch.inputs
        if self.labels is not None:
            column = inputs.groups if inputs.fold_ids is None else inputs.fold_ids
            assert column is not None
            vocabulary, table = self.labels
            return Folds(backend.take(backend.asarray(table), vocabulary.find(column, backend)), self.count)
        if self.count == 1:
            return Folds.of(backend.xp.zeros(batch.n_rows), 1)
        if self.starts is not None:
            return in_memory.block_folds(self.starts[number], batch.n_rows, self.starts[-1], self.count, backend)
        seed = partition_seed(batch, number)
        return in_memory.deal_folds(batch.n_rows, self.count, in_memory.stratifying_target(batch), seed, backend)


def partition_seed(batch: Batch, number: int) -> int:
    return (batch.options.seed + number * 0x3779B1) % 2**31


def choose_rule(parts: list[Any], plan: Plan, backend_name: str, groups: Any, fold_ids: Any) -> FoldRule:
    cv = plan.options.cv
    if cv is None and fold_ids is None and groups is None:
        return FoldRule(1)
    if fold_ids is None and not isinstance(cv, int | np.integer):
        raise ValueError(
            "On Dask, cv must be a fold count or Expanding(): a splitter needs all rows in one place. "
            "Put each row's fold or group in a column, and name it in fold_ids or groups."
        )
    if fold_ids is not None or groups is not None:
        counted = [delayed(_count_labels)(part, backend_name) for part in parts]
        vocabulary, sizes = reduce_as_tree(counted, _merge_labels, fan_in=4).compute()
        if fold_ids is None:
            rule = FoldRule(int(cv), (vocabulary, in_memory.folds_of_groups(vocabulary, sizes, plan.options)))
        else:
            rule = FoldRule(len(vocabulary), (vocabulary, in_memory.folds_of_ids(vocabulary)))
    else:
        starts = None if plan.options.shuffle else [0, *accumulate(compute(*map(delayed(len), parts)))]
        rule = FoldRule(int(cv), starts=starts)
    if rule.count > MAX_FOLDS:
        raise ValueError(
            f"On Dask there can be at most {MAX_FOLDS} folds, got {rule.count:,}. Pass the labels as groups."
        )
    return rule


def sum_by_fold(part: Part, plan: Plan, backend_name: str, number: int, rule: FoldRule) -> State | None:
    if not len(part):
        return None
    batch = part.batch(plan, backend_name)
    return training.fit(batch, totals=_TotalsByFold(batch, rule.folds(batch, number)))


def drop_folds(state: State) -> State:
    """The state of all rows. Checks that every fold has other rows to be encoded from."""
    backend = NumpyBackend()
    state = state.on(backend)

    def split(summary: Summary) -> tuple[Summary, Summary]:
        return leave_folds_out(summary.map(np.copy), backend)

    def over_all_folds(sums: KeySums) -> KeySums:
        return KeySums(sums.counts, tuple(split(own)[1] for own in sums.summaries))

    for spec, summary in zip(state.targets, state.overall.summaries, strict=True):
        if summary.sums.shape[1] > 1:  # With cv=None there is one fold, which uses itself.
            require_other_rows(spec, state.settings, split(summary)[0])
    sums = {key: over_all_folds(sums) for key, sums in state.sums.items()}
    return replace(state, sums=sums, overall=over_all_folds(state.overall))


def encode_by_fold(part: Part, plan: Plan, backend_name: str, number: int, rule: FoldRule, folded: Fitted) -> Array:
    batch = part.batch(plan, backend_name)
    folds, lookups = rule.folds(batch, number), folded.lookups(batch.backend)
    features = encode(folded.state, lookups, batch.inputs.frame, batch.backend, folds.ids)
    if plan.options.noise:
        stds = [target_std(evidence.at(None, folds.ids)) for evidence in lookups[plan.schema.output_keys[0]].evidence]
        add_noise(features, stds, plan.options.noise, partition_seed(batch, number))
    return features.finish()


class _TotalsByFold(Totals):
    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self._ids, self.n_folds = folds.ids, folds.count

    def total(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return target.summarise(Cells(codes, size, self._ids, self.n_folds))


def _count_labels(part: Part, backend_name: str) -> Labels:
    inputs = part.read()
    column, backend = (
        inputs.groups if inputs.fold_ids is None else inputs.fold_ids,
        task_backend(backend_name, inputs.frame),
    )
    assert column is not None
    vocabulary, codes = in_memory.learn_labels(column, backend)
    return vocabulary, to_host(backend.xp.bincount(codes, minlength=vocabulary.size))


def _merge_labels(*parts: Labels) -> Labels:
    vocabulary, sizes = parts[0]
    for other, other_sizes in parts[1:]:
        vocabulary, ours, theirs = vocabulary.union(other, "groups or fold_ids", NumpyBackend())
        sizes = np.bincount(np.append(ours, theirs), np.append(sizes, other_sizes), vocabulary.size)
    return vocabulary, sizes
