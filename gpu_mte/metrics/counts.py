"""Counts of labels: the whole matrix as a `Tally`, or only its diagonal and totals as `ClassCounts`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from gpu_mte.arrays import Array, is_cupy, namespace, to_host
from gpu_mte.backends import HOST
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import MemoryLimitError
from gpu_mte.limits import explain_memory_errors, require_host_memory
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.inputs import Batch, deliver, require_single_label, summarise
from gpu_mte.metrics.labels import ABSENT, code_columns, join_labels, pick, positions_of

MAX_DENSE_CLASSES = 2**15
"""The side of the largest dense matrix that is handed out: 8.6 GB."""

_ALWAYS_DENSE = 128
_SORTED_ROWS = 2**20
"""Rows sorted at a time on the host, which bounds the scratch memory."""

_USE_SPARSE = "Use ConfusionMatrix.to_sparse(), or choose fewer classes with labels=. Scores need no matrix."


@dataclass(frozen=True)
class Tally:
    """A confusion matrix over sorted labels, dense or sparse, whichever is smaller. Immutable, and on the host."""

    labels: Vocabulary
    matrix: Any
    """A NumPy or CSR array: int64, or float64 if some weights were floats."""
    on_device: bool = False

    @property
    def total(self) -> float:
        return float(self.matrix.sum())

    def __add__(self, other: "Tally") -> "Tally":
        labels, moves = join_labels([self.labels, other.labels])
        matrix = _spread(self.matrix, moves[0], len(labels)) + _spread(other.matrix, moves[1], len(labels))
        return Tally(labels, _compact(matrix), self.on_device or other.on_device)

    def select(self, listed: Column | None) -> Any:
        """The matrix of the listed labels in their order, dense or sparse. It may be this very one."""
        if listed is None:
            return self.matrix
        positions = positions_of(listed, self.labels)
        found = np.flatnonzero(positions != ABSENT)
        return _compact(_spread(_submatrix(self.matrix, positions[found]), found, len(listed)))


def margins_of(matrix: Any) -> Margins:
    return Margins(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0))


def count_pairs(batch: Batch) -> Tally:
    require_single_label(batch.indicators)
    tally = count_small_integers(batch)
    if tally is None:
        labels, codes = code_columns(batch.columns, batch.backend)
        tally = Tally(labels, _count_codes(codes, len(labels), batch), batch.on_device)
    if batch.weights is not None and batch.has_whole_weights and tally.total < 2**63:
        return replace(tally, matrix=tally.matrix.astype(np.int64))
    return tally


def count_small_integers(batch: Batch) -> Tally | None:
    """The fast path: small integers, booleans and the codes of categoricals index the matrix directly."""
    numbers = [column.values if column.indices is None else column.indices for column in batch.columns]
    if any(own.indices is None and own.type.name not in ("int64", "uint64", "bool") for own in batch.columns):
        return None
    true, predicted = (batch.backend.asarray(labels) for labels in numbers)
    backend, most = batch.backend, longest_side(batch.n_rows)
    matrix = occupied = to_host(backend.count_matrix(true, predicted, batch.weights, most))
    if matrix is None:
        return None
    if batch.weights is not None and batch.weights.min() == 0:  # A row without weight still names a class.
        occupied = to_host(backend.count_matrix(true, predicted, None, most))
    if batch.holds_plain_integers:
        return tally_integers(matrix, occupied, batch.on_device)
    rows, columns = (occupied.any(axis=axis).nonzero()[0] for axis in (1, 0))
    labels, codes = code_columns(list(map(_entries, batch.columns, (rows, columns))), HOST)
    cells, matrix = matrix[np.ix_(rows, columns)], np.zeros((len(labels),) * 2, dtype=matrix.dtype)
    np.add.at(matrix, np.ix_(*codes), cells)  # A dictionary may hold one value twice.
    return Tally(labels, _compact(matrix), batch.on_device)


def tally_integers(matrix: Array, occupied: Array, on_device: bool) -> Tally:
    """From a matrix indexed by the labels themselves. Labels without an `occupied` cell are dropped."""
    values = np.flatnonzero(occupied.any(axis=0) | occupied.any(axis=1))
    return Tally(Vocabulary(INTEGER, values), _compact(_submatrix(matrix, values)), on_device)


def to_dense(matrix: Any, normalize: str | None = None, on_device: bool = False) -> Array:
    """A new array. `normalize` makes each row ("true"), each column ("pred") or "all" sum to 1."""
    side = matrix.shape[0]
    what = f"A dense confusion matrix of {side:,} classes"
    if side > MAX_DENSE_CLASSES:
        raise MemoryLimitError(f"{what} is over the limit of {MAX_DENSE_CLASSES:,}. {_USE_SPARSE}")
    require_host_memory(8 * side**2, what, _USE_SPARSE)
    with explain_memory_errors(on_device, _USE_SPARSE):
        copy = matrix.astype(matrix.dtype if normalize is None else np.float64)
        dense = copy.toarray() if issparse(copy) else copy
        if normalize is not None:
            totals = dense.sum(axis={"true": 1, "pred": 0, "all": None}[normalize], keepdims=True)
            dense /= totals + (totals == 0)
        return deliver(dense, on_device)


def longest_side(n_rows: int) -> int:
    """The most classes for which a dense count pays: a power of two whose square is about `n_rows`."""
    return min(max(_ALWAYS_DENSE, 1 << math.isqrt(n_rows).bit_length()), 2048)


def _entries(column: Column, numbers: Array) -> Column:
    """The labels that `column` writes as `numbers`, on the host."""
    if column.indices is None:
        return replace(column, values=numbers.astype(column.type.name))
    return replace(column, values=to_host(column.values), indices=numbers)


def _count_codes(codes: list[Array], size: int, batch: Batch) -> Any:
    backend, most = batch.backend, longest_side(batch.n_rows)
    if size <= most:
        matrix = to_host(backend.count_matrix(codes[0], codes[1], batch.weights, most))
        return _compact(matrix[:size, :size].copy())
    total = csr_array((size, size), dtype=np.int64)
    for rows in blocks(batch.n_rows, batch.n_rows if backend.on_device else _SORTED_ROWS):
        weights = None if batch.weights is None else batch.weights[rows]
        keys, counts = map(to_host, backend.count_cells([column[rows] for column in codes], weights, size))
        # SciPy keeps the width of the indices that it is given.
        total += csr_array((counts, np.array(divmod(keys, size), dtype=np.int32)), shape=total.shape)
    return _compact(total)


def _submatrix(matrix: Any, kept: Array) -> Any:
    """These rows and columns. The usual case, the first so many, needs no copy."""
    if np.array_equal(kept, np.arange(len(kept))):
        return matrix[: len(kept), : len(kept)]
    return matrix[kept][:, kept]


def _spread(matrix: Any, places: Array, size: int) -> Any:
    """A larger matrix with row and column i of `matrix` at `places[i]`. The places ascend."""
    if len(places) == size:
        return matrix
    if not issparse(matrix) and size <= max(_ALWAYS_DENSE, 2 * len(places)):
        dense = np.zeros((size, size), dtype=matrix.dtype)
        dense[np.ix_(places, places)] = matrix
        return dense
    matrix = csr_array(matrix)
    starts = matrix.indptr[np.bincount(places + 1, minlength=size + 1).cumsum()]
    return csr_array((matrix.data, places[matrix.indices], starts), shape=(size, size))


def _compact(matrix: Any) -> Any:
    side = matrix.shape[0]
    if issparse(matrix):
        return matrix.toarray() if side <= _ALWAYS_DENSE or 12 * matrix.nnz > 8 * side**2 else matrix
    # The two thresholds differ, so that a stream of batches does not convert back and forth.
    return matrix if side <= _ALWAYS_DENSE or 16 * np.count_nonzero(matrix) > side**2 else csr_array(matrix)


@dataclass(frozen=True)
class ClassCounts:
    labels: Vocabulary
    margins: Margins
    """On the host."""
    total: float
    on_device: bool
    is_multilabel: bool = False
    rows: Array | None = None
    """Shape (4, rows), left where it was counted: the margins of each row of multilabel input, and its weight."""

    @classmethod
    def of(cls, tally: Tally) -> "ClassCounts":
        margins = margins_of(tally.matrix)
        return cls(tally.labels, margins, margins.true.sum().item(), tally.on_device)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        labels, moves = join_labels([self.labels, other.labels])
        table = np.zeros((3, len(labels)), dtype=np.result_type(self.margins.true, other.margins.true))
        for part, move in zip((self, other), moves, strict=True):
            table[:, move] += np.stack(part.margins)
        on_device = self.on_device or other.on_device
        rows = None if self.rows is None else namespace(self.rows).hstack([self.rows, other.rows])
        return ClassCounts(labels, Margins(*table), self.total + other.total, on_device, self.is_multilabel, rows)

    def select(self, listed: Column | None) -> Margins:
        """The margins of the listed labels, in their order; None is all of them."""
        if listed is None:
            return self.margins
        positions = _columns_of(listed, self.labels) if self.is_multilabel else positions_of(listed, self.labels)
        return Margins(*(pick(part, positions) for part in self.margins))

    def by_row(self) -> tuple[Margins, Array]:
        """The margins and the weights of the rows."""
        if self.rows is None:
            raise ValueError(
                "Samplewise metrics are not available outside of multilabel classification. With one label "
                "per row, use accuracy_score or another average."
            )
        return Margins(*self.rows[:3]), self.rows[3]


def class_counts(
    y_true: Any, y_pred: Any, weights: Any, backend: str, listed: Column | None, by_row: bool
) -> ClassCounts:
    """`count_classes` of a call's arguments, in memory or on Dask."""
    count = partial(count_classes, by_row=by_row, listed=listed)
    return summarise(count, {"y_true": y_true, "y_pred": y_pred}, weights, backend)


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
    xp, labels = namespace(true), Vocabulary(INTEGER, np.arange(true.shape[1]))
    matrices = [true * predicted if issparse(true) else true & predicted, true, predicted]
    weights = to_host(batch.weights) if issparse(true) else batch.weights
    margins = Margins(*(to_host(_column_totals(matrix, weights)) for matrix in matrices))
    rows = None
    if by_row:
        if listed is not None:
            matrices = [matrix[:, xp.asarray(_columns_of(listed, labels))] for matrix in matrices]
        each = xp.ones(batch.n_rows, dtype="int64") if weights is None else weights
        rows = xp.stack([*(matrix.sum(axis=1, dtype="int64") for matrix in matrices), each])
    total = batch.n_rows if weights is None else float(weights.sum())
    return ClassCounts(labels, margins, total, batch.on_device, is_multilabel=True, rows=rows)


def _column_totals(flags: Any, weights: Array | None) -> Array:
    if weights is None and is_cupy(flags):  # CuPy's sum over rows would use few of a GPU's cores.
        return _column_totals(flags, namespace(flags).ones(len(flags))).astype("int64")
    if weights is None:
        return flags.sum(axis=0, dtype="int64")
    step = len(weights) if issparse(flags) else max(1, 2**22 // flags.shape[1])  # The product turns flags into floats.
    return sum(weights[rows] @ flags[rows] for rows in blocks(len(weights), step))


def _columns_of(listed: Column, labels: Vocabulary) -> Array:
    positions = positions_of(listed, labels)
    if (positions == ABSENT).any():
        raise ValueError(
            f"All labels must be in [0, n labels) for multilabel targets: they are the numbers of the "
            f"{len(labels)} columns."
        )
    return positions
