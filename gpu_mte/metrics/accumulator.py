"""A confusion matrix that is filled batch by batch."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import coo_array, csr_array

from gpu_mte.arrays import Array, is_dask
from gpu_mte.backends import BACKENDS
from gpu_mte.data.column import to_numpy
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics import display, formulas
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.batch import Batch, ScoreColumns, column_names
from gpu_mte.metrics.checks import brief_list, require_option, require_weight
from gpu_mte.metrics.counts import ClassCounts
from gpu_mte.metrics.history import History
from gpu_mte.metrics.labels import read_labels, require_comparable, require_distinct
from gpu_mte.metrics.matrices import NORMALIZATIONS
from gpu_mte.metrics.partitions import summarise_any
from gpu_mte.metrics.report import build_report, lists_every_label
from gpu_mte.metrics.resampling import Metric, Sampling, resample
from gpu_mte.metrics.tally import Tally, count_pairs, to_dense
from gpu_mte.metrics.units import Units

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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

    def __init__(self, labels: Any = None, *, backend: str = "auto") -> None:
        require_option("backend", backend, ("auto", *BACKENDS))
        self.backend = backend
        self._listed = read_labels(labels)
        require_distinct(self._listed)
        self._history = History()

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> "ConfusionMatrix":
        """Add rows, and return this matrix. A batch that is refused changes nothing.

        `y_pred` holds labels of shape (n_rows,), or scores of shape (n_rows, n_classes) whose highest wins.
        The columns of scores are the `labels` given to the constructor, or else 0, 1, 2 and so on.
        """
        self._warn_of_column_order(column_names(y_pred))
        targets = {"y_true": y_true, "y_pred": y_pred}
        count = count_pairs if any(map(is_dask, (y_true, y_pred, sample_weight))) else self._absorb_or_count
        tally = summarise_any(count, targets, sample_weight, self.backend, ScoreColumns(self._listed))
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
        for tally in (self._history.tally(), other._history.tally()):
            total._add(tally)
        return total

    def __radd__(self, other: Any) -> "ConfusionMatrix":
        """Lets `sum(matrices)` start from 0."""
        return self.__copy__() if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def labels(self) -> Array:
        """The classes in the order of the matrix, as a NumPy array of shape (n_classes,)."""
        labels = self._history.counts().labels if self._listed is None else self._listed
        return to_numpy(labels.type, labels.values).copy()

    def to_array(self, normalize: str | None = None) -> Array:
        """Shape (n_classes, n_classes), as `confusion_matrix` gives it; on the GPU if any batch was."""
        require_option("normalize", normalize, NORMALIZATIONS)
        tally = self._history.tally()
        return to_dense(tally.select(self._listed), normalize, tally.on_device)

    def to_sparse(self) -> Any:
        """The matrix as a SciPy CSR array, for any number of classes."""
        matrix = csr_array(self._history.tally().select(self._listed), copy=True)
        matrix.eliminate_zeros()
        return matrix

    def accuracy(self) -> float:
        """The share of all rows that were predicted right."""
        return float(formulas.accuracy(self._counts().margins))

    def precision(self, average: str | None = "macro", *, pos_label: Any = 1, zero_division: Any = "warn") -> Any:
        """As `precision_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("precision", average, pos_label, zero_division)

    def recall(self, average: str | None = "macro", *, pos_label: Any = 1, zero_division: Any = "warn") -> Any:
        """As `recall_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("recall", average, pos_label, zero_division)

    def f1(self, average: str | None = "macro", *, pos_label: Any = 1, zero_division: Any = "warn") -> Any:
        """As `f1_score`: a float, or shape (n_classes,) if `average` is None."""
        return self._score("f-score", average, pos_label, zero_division)

    def report(
        self,
        *,
        target_names: Any = None,
        digits: int = 2,
        output_dict: bool = False,
        zero_division: Any = "warn",
    ) -> Any:
        """As `classification_report`: text, or a dict."""
        return build_report(self._counts(), self._listed, target_names, digits, output_dict, zero_division)

    def macro_gap(self) -> Array:
        """Shape (n_classes,): each class's share of accuracy less macro F1.

        A term is positive for a class that is large and scores well, or small and scores badly.
        """
        counts = self._counts()
        if not lists_every_label(counts, self._listed):
            raise ValueError("Some rows have a class outside labels, so the gap has no split. List them all.")
        return counts.deliver(formulas.macro_gap(counts.select(self._listed)))

    def interval(
        self,
        metric: str = "f1",
        average: str | None = "macro",
        level: float = 0.95,
        random_state: Any = 0,
        *,
        pos_label: Any = 1,
        beta: float = 1.0,
        n_resamples: int | None = None,
    ) -> tuple[Any, Any]:
        """A confidence interval `(low, high)` for the score on the population that the rows came from.

        `metric` is "precision", "recall", "f1", "fbeta" or "jaccard", which take `average` (None gives two
        arrays of shape (n_classes,)), or "accuracy", "balanced_accuracy", "matthews_corrcoef" or
        "cohen_kappa", which use all rows. Rows are taken as independent (`score_interval` takes groups),
        and a weight of w as w rows.
        `n_resamples` is by default 4,000, falling to 200 as the occupied cells pass 100,000.
        """
        scorer = Metric(metric, Averaging(average, self._listed, pos_label, 0, beta))
        sampling = Sampling(level, n_resamples, random_state)
        tally = self._history.tally()
        counts = self._counts()
        cells = coo_array(tally.matrix)
        kept = slice(None) if cells.data.all() else cells.data > 0
        units = Units([cells.row[kept], cells.col[kept]], cells.data[kept].astype(np.float64))
        classes = scorer.classes(tally.labels, np.arange(len(tally.labels)))
        ((estimate, draws),) = resample(scorer, units, tally.labels, [classes], sampling)
        low, high = sampling.bounds(draws, estimate)
        return (counts.deliver(low), counts.deliver(high)) if scorer.is_per_class else (float(low), float(high))

    def plot(self, ax: "Axes | None" = None, *, normalize: str | None = "true", cmap: Any = "Blues") -> "Axes":
        """Draw the matrix with Matplotlib, and return the Axes.

        `normalize` sets what the colours show: by default the share of each true class. Up to 20 classes the
        cells show their counts. Past 400, neighbouring classes are pooled.
        """
        require_option("normalize", normalize, NORMALIZATIONS)
        self._counts()
        matrix = self._history.tally().select(self._listed)
        axes: Axes = display.plot(matrix, self.labels, ax, normalize, cmap)
        return axes

    def __repr__(self) -> str:
        rows = display.amount(self._history.counts().total)
        return f"<ConfusionMatrix of {len(self.labels):,} classes and {rows} rows>"

    def _repr_html_(self) -> str:
        return display.html(self._history.tally().select(self._listed), self.labels)

    def __copy__(self) -> "ConfusionMatrix":
        return self + ConfusionMatrix()

    def _warn_of_column_order(self, names: list[Any] | None) -> None:
        if not names or names == list(range(len(names))):  # Libraries number columns so, whatever the classes.
            return
        labels = list(range(len(names))) if self._listed is None else self.labels.tolist()
        given, expected = list(map(str, names)), list(map(str, labels))
        if given != expected and sorted(given) == sorted(expected):
            warn(
                f"y_pred has the columns {brief_list(names)}, but scores are read in the order {brief_list(labels)}. "
                "Put the columns in that order.",
                DataWarning,
            )

    def _absorb_or_count(self, batch: Batch) -> Tally | None:
        takes_integers = self._listed is None or self._listed.type.kind == "number"
        return None if takes_integers and self._history.absorb(batch) else count_pairs(batch)

    def _add(self, tally: Tally) -> None:
        if self._listed is not None:
            require_comparable(self._listed, tally.labels, "labels", "the new rows")
        self._history.add(tally)

    def _counts(self) -> ClassCounts:
        counts = self._history.counts()
        if not len(counts.labels):
            raise ValueError("This ConfusionMatrix is empty. Call update with some rows first.")
        require_weight(counts.total)
        return counts

    def _score(self, name: str, average: str | None, pos_label: Any, zero_division: Any) -> Any:
        return Averaging(average, self._listed, pos_label, zero_division).scores([name], self._counts(), [name])[0]
