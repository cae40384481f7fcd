"""A confusion matrix that is filled batch by batch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csr_array, issparse

from gpu_mte.arrays import Array, is_array, is_cupy, is_dask, namespace, to_host
from gpu_mte.backends import BACKENDS
from gpu_mte.backends.threads import lock_of
from gpu_mte.data.column import INTEGER, Column, to_numpy
from gpu_mte.limits import require_option
from gpu_mte.metrics import display, formulas
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.counts import ClassCounts, Tally, count_pairs, longest_side, tally_integers, to_dense
from gpu_mte.metrics.inputs import (
    Batch,
    Labels,
    column_names,
    count_rows,
    deliver,
    missing_scores,
    reduce_rows,
    require_weight,
    warn_of_order,
)
from gpu_mte.metrics.intervals import Bounds, Metric, Sampling, Seed, interval
from gpu_mte.metrics.labels import NO_LABELS, read_labels, require_comparable, sort_labels
from gpu_mte.metrics.report import build_report, lists_every_label
from gpu_mte.metrics.scores import NORMALIZATIONS
from gpu_mte.metrics.units import Cells

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap

_NO_ROWS = Tally(NO_LABELS, np.zeros((0, 0), dtype=np.int64))
_MOST_TABLE_ROWS = 2**19
"""A longer batch is faster to count on its own, with several threads."""


class ConfusionMatrix:
    """Counts of true against predicted labels, which can be updated, added and scored.

    Parameters
    ----------
    labels : shape (n_classes,), optional
        The classes and their order. By default they are those seen so far, sorted. It acts as `labels`
        does in the functions: a row with another label is not in the matrix, and still counts in the scores.
    backend : "auto", "numpy", "numba", "cupy" or "cudf"
        What counts each batch.

    Examples
    --------
    >>> cm = ConfusionMatrix().update(["cat", "dog"], ["cat", "cat"]).update(["ant"], ["ant"])
    >>> cm.labels.tolist(), cm.recall(average=None).tolist()
    (['ant', 'cat', 'dog'], [1.0, 1.0, 0.0])
    """

    def __init__(self, labels: ArrayLike | None = None, *, backend: str = "auto") -> None:
        require_option("backend", backend, ("auto", *BACKENDS))
        self.backend = backend
        self._listed = read_labels(labels)
        if self._listed is not None:
            sort_labels(self._listed)  # It refuses repeats.
        # An update's cost follows its own size. Small integer labels are added in place to one table, on their device.
        # Other batches become parts, which are merged only with parts of their own size.
        self._parts: list[Tally] = []
        self._table: Array | None = None
        self._table_is_on_device = False

    def update(self, y_true: Labels, y_pred: Labels, sample_weight: ArrayLike | None = None) -> "ConfusionMatrix":
        """Add rows, and return this matrix. A batch that is refused changes nothing.

        `y_pred` holds labels of shape (n_rows,), or scores of shape (n_rows, n_classes) whose highest wins.
        The columns of scores are the `labels` given to the constructor, or else 0, 1, 2 and so on.
        """
        names = column_names(y_pred)
        if names and names != (numbers := list(range(len(names)))):  # Libraries number columns, whatever the classes.
            warn_of_order("y_pred", names, numbers if self._listed is None else self.labels.tolist())
        count = count_pairs if any(map(is_dask, (y_true, y_pred, sample_weight))) else self._absorb_or_count
        count_batch = partial(count_rows, count, self.backend, partial(_best_labels, self._listed))
        tally = reduce_rows(count_batch, {"y_true": y_true, "y_pred": y_pred}, sample_weight=sample_weight)
        if tally is not None:
            self._add(tally)
        return self

    def __add__(self, other: "ConfusionMatrix") -> "ConfusionMatrix":
        """A new matrix with the rows of both. Labels given to either are kept, and must not conflict."""
        if not isinstance(other, ConfusionMatrix):
            return NotImplemented
        both_listed = self._listed is not None and other._listed is not None
        if both_listed and self.labels.tolist() != other.labels.tolist():
            raise ValueError("The matrices were given different labels. Give both the same list, or neither.")
        total = ConfusionMatrix(backend=self.backend)
        total._listed = other._listed if self._listed is None else self._listed
        for tally in (self._tally(), other._tally()):
            total._add(tally)
        return total

    def __radd__(self, other: int) -> "ConfusionMatrix":
        """Lets `sum(matrices)` start from 0."""
        return self + ConfusionMatrix() if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def labels(self) -> Array:
        """The classes in the order of the matrix, as a NumPy array of shape (n_classes,)."""
        labels = self._tally().labels if self._listed is None else self._listed
        return to_numpy(labels.type, labels.values).copy()

    def to_array(self, normalize: str | None = None) -> Array:
        """Shape (n_classes, n_classes), as `confusion_matrix` gives it; on the GPU if any batch was."""
        require_option("normalize", normalize, NORMALIZATIONS)
        tally = self._tally()
        return to_dense(tally.select(self._listed), normalize, tally.on_device)

    def to_sparse(self) -> csr_array:
        """The matrix as a SciPy CSR array, for any number of classes."""
        matrix = csr_array(self._tally().select(self._listed), copy=True)
        matrix.eliminate_zeros()
        return matrix

    def accuracy(self) -> float:
        """The share of all rows that were predicted right."""
        return float(formulas.accuracy(self._counts().margins))

    def precision(
        self, average: str | None = "macro", *, pos_label: Hashable = 1, zero_division: str | float = "warn"
    ) -> float | Array:
        """As `precision_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("precision", average, pos_label, zero_division)

    def recall(
        self, average: str | None = "macro", *, pos_label: Hashable = 1, zero_division: str | float = "warn"
    ) -> float | Array:
        """As `recall_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("recall", average, pos_label, zero_division)

    def f1(
        self, average: str | None = "macro", *, pos_label: Hashable = 1, zero_division: str | float = "warn"
    ) -> float | Array:
        """As `f1_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("f-score", average, pos_label, zero_division)

    def report(
        self,
        *,
        target_names: Sequence[str] | None = None,
        digits: int = 2,
        output_dict: bool = False,
        zero_division: str | float = "warn",
    ) -> str | dict[str, Any]:
        """As `classification_report`: text, or a dict."""
        return build_report(self._counts(), self._listed, target_names, digits, output_dict, zero_division)

    def macro_gap(self) -> Array:
        """Shape (n_classes,): each class's share of accuracy less macro F1.

        A term is positive for a class that is large and scores well, or small and scores badly.
        """
        counts = self._counts()
        if not lists_every_label(counts, self._listed):
            raise ValueError("Some rows have a class outside labels, so the gap has no split. List them all.")
        return deliver(formulas.macro_gap(counts.select(self._listed)), counts.on_device)

    def interval(
        self,
        metric: str = "f1",
        average: str | None = "macro",
        level: float = 0.95,
        random_state: Seed = 0,
        *,
        pos_label: Hashable = 1,
        beta: float = 1.0,
        n_resamples: int | None = None,
    ) -> Bounds:
        """A confidence interval `(low, high)` for the score on the population that the rows came from.

        `metric` is "precision", "recall", "f1", "fbeta" or "jaccard", which take `average` (None gives two
        arrays of shape (n_classes,)), or "accuracy", "balanced_accuracy", "matthews_corrcoef" or
        "cohen_kappa", which use all rows. Rows are taken as independent (`score_interval` takes groups),
        and a weight of w as w rows.
        `n_resamples` is by default 4,000, falling to 200 as the occupied cells pass 100,000.
        """
        scorer = Metric(metric, Averaging(average, self._listed, pos_label, 0, beta))
        sampling = Sampling(level, n_resamples, random_state)
        self._counts()
        tally = self._tally()
        cells = coo_array(tally.matrix, dtype=np.float64)
        cells.eliminate_zeros()
        return interval(scorer, sampling, Cells(tally.labels, list(cells.coords), cells.data, tally.on_device))

    def plot(
        self, ax: "Axes | None" = None, *, normalize: str | None = "true", cmap: "str | Colormap" = "Blues"
    ) -> "Axes":
        """Draw the matrix with Matplotlib, and return the Axes.

        `normalize` sets what the colours show: by default the share of each true class. Up to 20 classes the
        cells show their counts. Past 400, neighbouring classes are pooled.
        """
        require_option("normalize", normalize, NORMALIZATIONS)
        self._counts()
        matrix = self._tally().select(self._listed)
        axes: Axes = display.plot(matrix, self.labels, ax, normalize, cmap)
        return axes

    def __repr__(self) -> str:
        rows = display.amount(self._tally().total)
        return f"<ConfusionMatrix of {len(self.labels):,} classes and {rows} rows>"

    def _repr_html_(self) -> str:
        return display.html(self._tally().select(self._listed), self.labels)

    def __getstate__(self) -> dict[str, Any]:
        tally = replace(self._tally(), on_device=False)  # It must open without a GPU.
        return vars(self) | {"_parts": [tally] if len(tally.labels) else [], "_table": None}

    def _counts(self) -> ClassCounts:
        counts = ClassCounts.of(self._tally())
        if not len(counts.labels):
            raise ValueError("This ConfusionMatrix is empty. Call update with some rows first.")
        require_weight(counts)
        return counts

    def _score(self, name: str, average: str | None, pos_label: Any, zero_division: Any) -> Any:
        return Averaging(average, self._listed, pos_label, zero_division).score(name, self._counts())

    def _tally(self) -> Tally:
        with lock_of(self):
            self._flush()
            if len(self._parts) > 1:
                self._parts = [sum(self._parts[-2::-1], self._parts[-1])]
            return self._parts[0] if self._parts else _NO_ROWS

    def _absorb_or_count(self, batch: Batch) -> Tally | None:
        """None if the batch could be added to the table."""
        if batch.weights is None and batch.n_rows <= _MOST_TABLE_ROWS and batch.holds_plain_integers:
            with lock_of(self):
                known = self._parts[0].labels if self._parts else self._listed
                if (known is None or known.type == INTEGER) and self._add_to_table(batch):
                    self._table_is_on_device |= batch.on_device
                    return None
        return count_pairs(batch)

    def _add_to_table(self, batch: Batch) -> bool:
        backend = batch.backend
        true, predicted = (backend.asarray(column.values) for column in batch.columns)
        is_at_hand = self._table is not None and is_cupy(self._table) == backend.on_device
        if is_at_hand and backend.add_to_matrix(self._table, true, predicted):
            return True
        # The table serves many batches, so it may be larger than would pay for one.
        matrix = backend.count_matrix(true, predicted, None, longest_side(16 * batch.n_rows))
        if matrix is not None:
            spare = (1 << (len(matrix) - 1).bit_length()) - len(matrix)
            table = backend.xp.pad(matrix, (0, spare)) if spare else matrix
            self._flush()
            self._table = table
        return matrix is not None

    def _add(self, tally: Tally) -> None:
        if self._listed is not None:
            require_comparable(self._listed, tally.labels, "labels", "the new rows")
        if len(tally.labels):
            with lock_of(self):
                if tally.labels.type != INTEGER:
                    self._flush()
                self._push(tally)

    def _flush(self) -> None:
        if self._table is not None:
            matrix = to_host(self._table)
            self._push(tally_integers(matrix, matrix, self._table_is_on_device))
            self._table, self._table_is_on_device = None, False

    def _push(self, tally: Tally) -> None:
        """Labels of a new type are merged at once, so that those which cannot be are refused and change nothing."""
        parts = self._parts.copy()
        while parts and (parts[-1].matrix.size <= 2 * tally.matrix.size or parts[-1].labels.type != tally.labels.type):
            tally = parts.pop() + tally
        self._parts = [*parts, tally]


def _best_labels(listed: Column | None, true: Column, scores: Any) -> Column:
    """The label with the highest score in each row; the first, where several tie."""
    if issparse(scores):
        raise TypeError("Class scores must be dense. Pass y_pred.toarray(), or the predicted labels.")
    xp, n_columns = namespace(scores), scores.shape[1]
    if listed is not None and len(listed) != n_columns:
        raise ValueError(f"y_pred has {n_columns} columns of scores for {len(listed)} labels. Give one each.")
    if listed is None and len(true):
        values = true.decoded().values
        if true.type.kind != "number" or not is_array(values) or (values.min() < 0) | (values.max() >= n_columns):
            raise ValueError(
                f"y_true has labels other than 0 to {n_columns - 1}, so the columns of scores cannot be told "
                "apart. Name them with ConfusionMatrix(labels=model.classes_)."
            )
    if scores.dtype.kind == "f" and len(scores) and xp.isnan(scores.max()):
        raise missing_scores("y_pred", xp.isnan(scores).any(axis=1))
    best = Column("y_pred", INTEGER, scores.argmax(axis=1))
    return best if listed is None else replace(listed, name="y_pred", indices=best.values)
