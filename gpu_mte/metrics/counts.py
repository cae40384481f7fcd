"""What the scores need to know of each class, in memory proportional to the number of classes."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.metrics.batch import Batch
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.labels import ABSENT, code_columns, join_labels, pick, positions_of
from gpu_mte.metrics.tally import Tally, count_small_integers


@dataclass(frozen=True)
class RowCounts:
    """Multilabel input only: each row's numbers of labels, left where they were counted."""

    margins: Margins
    weights: Array | None
    n_labels: int

    def merge(self, other: "RowCounts") -> "RowCounts":
        join = namespace(self.margins.hits).concatenate
        margins = Margins(*map(join, zip(self.margins, other.margins, strict=True)))
        weights = None if self.weights is None else join([self.weights, other.weights])
        return RowCounts(margins, weights, self.n_labels)


@dataclass(frozen=True)
class ClassCounts:
    labels: Vocabulary
    margins: Margins
    """On the host."""
    total: float
    on_device: bool
    is_multilabel: bool = False
    rows: RowCounts | None = None

    @classmethod
    def of(cls, tally: Tally) -> "ClassCounts":
        margins = tally.margins()
        return cls(tally.labels, margins, margins.true.sum().item(), tally.on_device)

    def merge(self, other: "ClassCounts") -> "ClassCounts":
        labels, moves = join_labels([self.labels, other.labels])
        table = np.zeros((3, len(labels)), dtype=np.result_type(self.margins.true, other.margins.true))
        for part, move in zip((self, other), moves, strict=True):
            table[:, move] += np.stack(part.margins)
        on_device = self.on_device or other.on_device
        rows = None if self.rows is None or other.rows is None else self.rows.merge(other.rows)
        return ClassCounts(labels, Margins(*table), self.total + other.total, on_device, self.is_multilabel, rows)

    def select(self, listed: Column | None) -> Margins:
        """The margins of the listed labels, in their order; None is all of them."""
        if listed is None:
            return self.margins
        positions = _columns_of(listed, self.labels) if self.is_multilabel else positions_of(listed, self.labels)
        return Margins(*(pick(part, positions) for part in self.margins))

    def require_rows(self) -> RowCounts:
        if self.rows is None:
            raise ValueError(
                "Samplewise metrics are not available outside of multilabel classification. With one label "
                "per row, use accuracy_score or another average."
            )
        return self.rows

    def deliver(self, array: Array) -> Array:
        """The array, on the labels' device."""
        return sys.modules["cupy"].asarray(array) if self.on_device else to_host(array)


def count_classes(batch: Batch, by_row: bool = False, listed: Column | None = None) -> ClassCounts:
    """`by_row` also counts each row of multilabel input, over the `listed` columns."""
    if batch.indicators:
        return _count_indicators(batch, by_row, listed)
    if (tally := count_small_integers(batch)) is not None:
        return ClassCounts.of(tally)
    labels, (true, predicted) = code_columns(batch.columns, batch.backend)
    table = to_host(batch.backend.count_margins(true, predicted, batch.weights, len(labels)))
    return ClassCounts(labels, Margins(*table), table[1].sum().item(), batch.on_device)


def _count_indicators(batch: Batch, by_row: bool, listed: Column | None) -> ClassCounts:
    true, predicted = batch.indicators
    labels = Vocabulary(INTEGER, np.arange(true.shape[1]))
    matrices = [true * predicted if issparse(true) else true & predicted, true, predicted]
    weights = to_host(batch.weights) if issparse(true) else batch.weights
    margins = Margins(*(to_host(_column_totals(matrix, weights, batch)) for matrix in matrices))
    rows = None
    if by_row:
        if listed is not None:
            kept = namespace(true).asarray(_columns_of(listed, labels))
            matrices = [matrix[:, kept] for matrix in matrices]
        by_rows = Margins(*(matrix.sum(axis=1, dtype="int64") for matrix in matrices))
        rows = RowCounts(by_rows, weights, matrices[0].shape[1])
    return ClassCounts(labels, margins, batch.total, batch.on_device, is_multilabel=True, rows=rows)


def _column_totals(matrix: Any, weights: Array | None, batch: Batch) -> Array:
    if not issparse(matrix):
        return batch.backend.count_columns(matrix, weights)
    return matrix.sum(axis=0, dtype="int64") if weights is None else weights @ matrix


def _columns_of(listed: Column, labels: Vocabulary) -> Array:
    positions = positions_of(listed, labels)
    if (positions == ABSENT).any():
        raise ValueError(
            f"All labels must be in [0, n labels) for multilabel targets: they are the numbers of the "
            f"{len(labels)} columns."
        )
    return positions
