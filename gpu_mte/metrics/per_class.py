"""Precision, recall, F-scores and the Jaccard index."""

from collections.abc import Collection
from functools import partial
from typing import Any

from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.counts import ClassCounts, count_classes
from gpu_mte.metrics.labels import read_labels
from gpu_mte.metrics.partitions import summarise


def precision_recall_fscore_support(
    y_true: Any,
    y_pred: Any,
    *,
    beta: float = 1.0,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = None,
    warn_for: Collection[str] = ("precision", "recall", "f-score"),
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> tuple[Any, Any, Any, Any]:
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
    counts = _count(y_true, y_pred, sample_weight, backend, averaging)
    precision, recall, f_score = averaging.scores(("precision", "recall", "f-score"), counts, warn_for)
    support = counts.deliver(averaging.margins(counts).true) if average is None else None
    return precision, recall, f_score, support


def precision_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> Any:
    """The share of a class's predictions that are right.

    A float, or shape (n_classes,) if `average` is None. See `precision_recall_fscore_support` for the rest.

    >>> precision_score(["a", "a", "b", "b"], ["a", "a", "a", "b"], pos_label="b")
    1.0
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("precision", y_true, y_pred, sample_weight, backend, averaging)


def recall_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> Any:
    """The share of a class's rows that are found.

    A float, or shape (n_classes,) if `average` is None. See `precision_recall_fscore_support` for the rest.

    >>> recall_score([0, 0, 1, 1], [0, 0, 0, 1], average=None)
    array([1. , 0.5])
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("recall", y_true, y_pred, sample_weight, backend, averaging)


def f1_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> Any:
    """The harmonic mean of precision and recall.

    A float, or shape (n_classes,) if `average` is None. See `precision_recall_fscore_support` for the rest.

    >>> round(f1_score([0, 0, 1, 1], [0, 1, 1, 1], average="macro"), 4)
    0.7333
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("f-score", y_true, y_pred, sample_weight, backend, averaging)


def fbeta_score(
    y_true: Any,
    y_pred: Any,
    *,
    beta: float,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> Any:
    """The harmonic mean of precision and recall, with recall counted `beta` squared times.

    A float, or shape (n_classes,) if `average` is None. See `precision_recall_fscore_support` for the rest.

    >>> round(fbeta_score([0, 0, 1, 1], [0, 1, 1, 1], beta=2), 4)
    0.9091
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division, beta)
    return _score("f-score", y_true, y_pred, sample_weight, backend, averaging)


def jaccard_score(
    y_true: Any,
    y_pred: Any,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    average: str | None = "binary",
    sample_weight: Any = None,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> Any:
    """The rows that both columns give to a class, over the rows that either does.

    A float, or shape (n_classes,) if `average` is None. See `precision_recall_fscore_support` for the rest.

    >>> jaccard_score([0, 0, 1, 1], [0, 0, 0, 1])
    0.5
    """
    averaging = Averaging(average, read_labels(labels), pos_label, zero_division)
    return _score("jaccard", y_true, y_pred, sample_weight, backend, averaging)


def _score(name: str, y_true: Any, y_pred: Any, sample_weight: Any, backend: str, averaging: Averaging) -> Any:
    return averaging.scores([name], _count(y_true, y_pred, sample_weight, backend, averaging), [name])[0]


def _count(y_true: Any, y_pred: Any, sample_weight: Any, backend: str, averaging: Averaging) -> ClassCounts:
    count = partial(count_classes, by_row=averaging.average == "samples", listed=averaging.listed)
    return summarise(count, {"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)
