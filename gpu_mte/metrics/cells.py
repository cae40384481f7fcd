"""The distinct rows of several columns of labels, which are all that resampling needs."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.metrics.batch import Batch
from gpu_mte.metrics.labels import HOST, code_columns, join_labels

MAX_COMPARED_CLASSES = 2**21 - 1
"""Three codes share one int64."""


@dataclass(frozen=True)
class Cells:
    """On the host, in sorted order. With groups, a cell comes once for each group that has it."""

    labels: Vocabulary
    codes: list[Array]
    """The truth, then each prediction."""
    counts: Array
    groups: Vocabulary | None
    group_codes: Array | None
    n_rows: int = 0
    on_device: bool = False

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def merge(self, other: "Cells") -> "Cells":
        labels, (own, others) = join_labels([self.labels, other.labels])
        codes = [np.concatenate([own[a], others[b]]) for a, b in zip(self.codes, other.codes, strict=True)]
        counts, groups = np.concatenate([self.counts, other.counts]), None
        if self.groups is not None and other.groups is not None:
            names, (own, others) = join_labels([self.groups, other.groups])
            groups = names, np.concatenate([own[self.group_codes], others[other.group_codes]])
        cells = _distinct(labels, codes, counts, groups, HOST)
        return replace(cells, n_rows=self.n_rows + other.n_rows, on_device=self.on_device or other.on_device)


def count_cells(batch: Batch) -> Cells:
    batch.require_single_label()
    groups = None if batch.groups is None else _sorted_codes(batch.groups, batch.backend)
    cells = _distinct(*code_columns(batch.columns, batch.backend), batch.weights, groups, batch.backend)
    return replace(cells, n_rows=batch.n_rows, on_device=batch.on_device)


def _sorted_codes(column: Column, backend: Backend) -> tuple[Vocabulary, Array]:
    """Sorted, so that a seed gives one result on every backend and in every order of the rows."""
    vocabulary, codes = Vocabulary.learn(column, backend)
    vocabulary, ranks = vocabulary.sorted()
    return vocabulary, backend.take(backend.asarray(np.concatenate([np.zeros(FIRST, np.int32), ranks])), codes)


def _distinct(
    labels: Vocabulary,
    codes: list[Array],
    weights: Array | None,
    groups: tuple[Vocabulary, Array] | None,
    backend: Backend,
) -> Cells:
    size = len(labels)
    if len(codes) > 2 and size > MAX_COMPARED_CLASSES:
        raise ValueError(f"A comparison takes at most {MAX_COMPARED_CLASSES:,} classes. Group the rare ones.")
    names = group_codes = None
    if groups is None:
        keys, counts = map(to_host, backend.count_cells(codes, weights, size))
    else:
        names = groups[0]
        row_keys = reduce(lambda key, digit: key * size + digit, codes[1:], codes[0].astype("int64"))
        distinct, cell_codes = _sorted_codes(Column("cells", INTEGER, row_keys), backend)
        base = max(len(distinct), len(names))
        pairs, counts = map(to_host, backend.count_cells([cell_codes, groups[1]], weights, base))
        keys, group_codes = distinct.values[pairs // base], pairs % base
    kept = counts > 0
    digits = [(keys[kept] // size**place % size).astype(np.int32) for place in reversed(range(len(codes)))]
    group_codes = None if group_codes is None else group_codes[kept].astype(np.int32)
    return Cells(labels, digits, counts[kept].astype(np.float64), names, group_codes)
