"""scikit-learn's functions of predicted labels: matrices, scores by class, and scores of the whole matrix."""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array, namespace
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.errors import warn
from gpu_mte.limits import require_flag, require_option
from gpu_mte.metrics import formulas
from gpu_mte.metrics.averaging import PRECISION_RECALL_F, Averaging
from gpu_mte.metrics.counts import ClassCounts, class_counts, count_classes, count_pairs, margins_of, to_dense
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.inputs import Batch, Labels, deliver, require_single_label, summarise
from gpu_mte.metrics.labels import read_labels, sort_labels

NORMALIZATIONS = (None, "true", "pred", "all")


def confusion_matrix(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    normalize: str | None = None,
    backend: str = "auto",
) -> Array:
    """Shape (n_classes, n_classes), on the labels' device: true classes down, predicted ones across.

    `y_true`, `y_pred` and `sample_weight` have shape (n_rows,). `labels` chooses and orders the classes,
    and rows with any other label are left out. `normalize` makes each row ("true"), each column ("pred")
    or the whole ("all") sum to 1. Past 32,768 classes, use `ConfusionMatrix.to_sparse`.

    >>> confusion_matrix(["cat", "dog", "dog"], ["cat", "dog", "cat"])
    array([[1, 0],
           [1, 1]])
    """
    require_option("normalize", normalize, NORMALIZATIONS)
    listed = read_labels(labels)
    matrix, on_device = _listed_matrix({"y_true": y_true, "y_pred": y_pred}, listed, sample_weight, backend)
    return to_dense(matrix, normalize, on_device)


def _listed_matrix(
    targets: dict[str, Any], listed: Column | None, sample_weight: Any, backend: str
) -> tuple[Any, bool]:
    """The dense or sparse matrix of the listed labels, and whether the rows were on a device."""
    tally = summarise(count_pairs, targets, sample_weight, backend)
    if listed is not None:
        sort_labels(listed)  # It refuses repeats.
        is_true = ClassCounts.of(tally).select(listed).true.any()
        # A label may be among the true ones and still have no weight.
        if not is_true and not summarise(count_classes, targets, None, backend).select(listed).true.any():
            raise ValueError(f"At least one label specified must be in {next(iter(targets))}.")
    matrix = tally.select(listed)
    _warn_of_single_label(matrix.shape[0])
    return matrix, tally.on_device


def multilabel_confusion_matrix(
    y_true: Labels,
    y_pred: Labels,
    *,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    samplewise: bool = False,
    backend: str = "auto",
) -> Array:
    """Shape (n_classes, 2, 2), on the labels' device: `[[tn, fp], [fn, tp]]` of each class against the rest.

    Takes labels of shape (n_rows,) or 0/1 matrices of shape (n_rows, n_labels). For matrices,
    `samplewise` gives one table per row instead.

    >>> multilabel_confusion_matrix([0, 1, 2], [0, 2, 2], labels=[2]).tolist()
    [[[1, 1], [0, 1]]]
    """
    listed = read_labels(labels)
    counts = class_counts(y_true, y_pred, sample_weight, backend, listed, samplewise)
    if samplewise:
        (hits, true, predicted), weights = counts.by_row()
        total: float = len(listed or counts.labels)
    else:
        (hits, true, predicted), weights, total = counts.select(listed), 1, counts.total
    tables = namespace(hits).stack([total - true - predicted + hits, predicted - hits, true - hits, hits]) * weights
    return deliver(tables.T.reshape(-1, 2, 2), counts.on_device)


def precision_recall_fscore_support(
    y_true: Labels,
    y_pred: Labels,
    *,
    beta: float = 1.0,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = None,
    warn_for: Collection[str] = ("precision", "recall", "f-score"),
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> tuple[float | Array, float | Array, float | Array, Array | None]:
    """Precision, recall, F-beta and support, from one count of the labels.

    Parameters
    ----------
    y_true, y_pred : labels of shape (n_rows,), or 0/1 matrices of shape (n_rows, n_labels)
        In any supported container, on the host or a GPU, or Dask collections. Rows pair by position.
    beta : float
        How many times more recall matters than precision.
    labels : shape (n_classes,), optional
        The classes to score, in order; column numbers for matrices. By default all that occur, sorted.
    pos_label : label
        The class that `average="binary"` scores.
    average : None, "binary", "micro", "macro", "weighted" or "samples"
    warn_for : collection of "precision", "recall" and "f-score"
        The scores that warn when they are 0/0.
    sample_weight : shape (n_rows,), optional
        Finite and not negative.
    zero_division : "warn", 0, 1 or numpy.nan
        The score that stands for 0/0. "warn" is 0 with a warning, and NaN is left out of averages.
    backend : "auto", "numpy", "numba", "cupy" or "cudf"

    Returns
    -------
    precision, recall, f_score, support
        Arrays of shape (n_classes,) on the labels' device, or with an average three floats and None.

    Examples
    --------
    >>> precision_recall_fscore_support([0, 0, 1, 1], [0, 0, 0, 1], average="micro")
    (0.75, 0.75, 0.75, None)
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division, beta)
    counts = class_counts(y_true, y_pred, sample_weight, backend, averaging.listed, averaging.average == "samples")
    precision, recall, f_score = (averaging.score(name, counts, name in warn_for) for name in PRECISION_RECALL_F)
    support = deliver(averaging.margins(counts).true, counts.on_device) if average is None else None
    return precision, recall, f_score, support


def precision_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> float | Array:
    """The share of a class's predictions that are right. See `precision_recall_fscore_support`.

    >>> precision_score(["a", "a", "b", "b"], ["a", "a", "a", "b"], pos_label="b")
    1.0
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("precision", y_true, y_pred, sample_weight, backend, averaging)


def recall_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> float | Array:
    """The share of a class's rows that are found. See `precision_recall_fscore_support`.

    >>> recall_score([0, 0, 1, 1], [0, 0, 0, 1], average=None)
    array([1. , 0.5])
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("recall", y_true, y_pred, sample_weight, backend, averaging)


def f1_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> float | Array:
    """The harmonic mean of precision and recall. See `precision_recall_fscore_support`.

    >>> round(f1_score([0, 0, 1, 1], [0, 1, 1, 1], average="macro"), 4)
    0.7333
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("f-score", y_true, y_pred, sample_weight, backend, averaging)


def fbeta_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    beta: float,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> float | Array:
    """F1 with recall counted `beta` squared times. See `precision_recall_fscore_support`.

    >>> round(fbeta_score([0, 0, 1, 1], [0, 1, 1, 1], beta=2), 4)
    0.9091
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division, beta)
    return _score("f-score", y_true, y_pred, sample_weight, backend, averaging)


def jaccard_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    average: str | None = "binary",
    sample_weight: ArrayLike | None = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> float | Array:
    """The rows that both columns give to a class, over those that either does. See `precision_recall_fscore_support`.

    >>> jaccard_score([0, 0, 1, 1], [0, 0, 0, 1])
    0.5
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("jaccard", y_true, y_pred, sample_weight, backend, averaging)


def _score(name: str, y_true: Any, y_pred: Any, sample_weight: Any, backend: str, averaging: Averaging) -> Any:
    counts = class_counts(y_true, y_pred, sample_weight, backend, averaging.listed, averaging.average == "samples")
    return averaging.score(name, counts)


def accuracy_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    backend: str = "auto",
) -> float:
    """The share of rows predicted exactly, or with `normalize=False` their number or weight.

    Takes labels of shape (n_rows,), or 0/1 matrices of shape (n_rows, n_labels) whose rows must match whole.

    >>> accuracy_score([0, 1, 2, 3], [0, 2, 1, 3])
    0.5
    """
    require_flag("normalize", normalize)
    counts = summarise(_count_matches, {"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)
    return float(counts.margins.hits.sum() / (counts.total if normalize else 1))


def balanced_accuracy_score(
    y_true: Labels,
    y_pred: Labels,
    *,
    sample_weight: ArrayLike | None = None,
    adjusted: bool = False,
    backend: str = "auto",
) -> float:
    """The mean recall of the true classes, for labels of shape (n_rows,). `adjusted` puts chance at 0.

    >>> balanced_accuracy_score([0, 0, 0, 1], [0, 0, 0, 0])
    0.5
    """
    margins = _margins({"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)
    n_classes = np.count_nonzero(margins.true)
    if n_classes < len(margins.true):
        warn("y_pred contains classes not in y_true")
    score = formulas.balanced_accuracy(margins)
    return float((score - 1 / n_classes) / (1 - 1 / n_classes) if adjusted else score)


def matthews_corrcoef(
    y_true: Labels, y_pred: Labels, *, sample_weight: ArrayLike | None = None, backend: str = "auto"
) -> float:
    """The correlation of true and predicted labels of shape (n_rows,); 0 if either is constant.

    >>> round(matthews_corrcoef([1, 1, 1, -1], [1, -1, 1, 1]), 4)
    -0.3333
    """
    return float(formulas.matthews(_margins({"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)))


def cohen_kappa_score(
    y1: Labels,
    y2: Labels,
    *,
    labels: ArrayLike | None = None,
    weights: str | None = None,
    sample_weight: ArrayLike | None = None,
    replace_undefined_by: float = np.nan,
    backend: str = "auto",
) -> float:
    """The agreement beyond chance of two columns of labels of shape (n_rows,).

    `labels` chooses and orders the classes. With `weights` "linear" or "quadratic", a disagreement
    counts by the distance in that order. Where chance always agrees, the result is `replace_undefined_by`.

    >>> cohen_kappa_score([0, 0, 1, 1], [0, 1, 1, 1])
    0.5
    """
    require_option("weights", weights, (None, "linear", "quadratic"))
    if not isinstance(replace_undefined_by, float | int) or abs(replace_undefined_by) > 1:
        raise ValueError(f"replace_undefined_by must be from -1 to 1, or NaN, got {replace_undefined_by!r}.")
    listed, targets = read_labels(labels), {"y1": y1, "y2": y2}
    if listed is None and weights is None:
        score = float(formulas.kappa(_margins(targets, sample_weight, backend)))
    else:
        score = _kappa_of_matrix(_listed_matrix(targets, listed, sample_weight, backend)[0], weights)
    if not math.isnan(score):
        return score
    warn(
        "`cohen_kappa_score` is undefined, since `y1`, `y2` and `labels` have only one label in common or "
        f"none. It is set to `replace_undefined_by`, which is {replace_undefined_by}.",
        UndefinedMetricWarning,
    )
    return float(replace_undefined_by)


def _kappa_of_matrix(matrix: Any, weights: str | None) -> float:
    margins = margins_of(matrix)
    if not (total := margins.true.sum()):
        return math.nan
    if weights is None:
        return float(formulas.kappa(margins))
    cells, power = coo_array(matrix), 1 if weights == "linear" else 2
    observed = np.abs(cells.row - cells.col, dtype=np.float64) ** power @ cells.data / total
    by_chance = formulas.chance_distance(margins.true, margins.predicted, power)
    return float(1 - observed / by_chance) if by_chance else math.nan


def _margins(targets: dict[str, Any], sample_weight: Any, backend: str) -> Margins:
    counts = summarise(count_classes, targets, sample_weight, backend)
    require_single_label(counts.is_multilabel)
    _warn_of_single_label(len(counts.labels))
    return counts.margins


def _count_matches(batch: Batch) -> ClassCounts:
    if batch.indicators:  # A row's label becomes its number of wrong flags, which should be 0.
        true, predicted = batch.indicators
        n_wrong = (true != predicted).sum(axis=1)
        batch = replace(batch, indicators=[], columns=[Column("wrong", INTEGER, n) for n in (0 * n_wrong, n_wrong)])
    return count_classes(batch)


def _warn_of_single_label(n_labels: int) -> None:
    if n_labels == 1:
        warn(
            "A single label was found in 'y_true' and 'y_pred'. For the confusion matrix to have the "
            "correct shape, use the 'labels' parameter to pass all known labels."
        )
