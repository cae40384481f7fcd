"""Scores of the whole matrix, which take no average."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.errors import warn
from gpu_mte.metrics import formulas
from gpu_mte.metrics.batch import Batch
from gpu_mte.metrics.checks import require_option, warn_of_single_label
from gpu_mte.metrics.counts import ClassCounts, count_classes
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.labels import read_labels
from gpu_mte.metrics.matrices import count_matrix
from gpu_mte.metrics.partitions import summarise
from gpu_mte.metrics.tally import margins_of


def accuracy_score(
    y_true: Any, y_pred: Any, *, normalize: bool = True, sample_weight: Any = None, backend: str = "auto"
) -> float:
    """The share of rows predicted exactly, or with `normalize=False` their number or weight.

    Takes labels of shape (n_rows,), or 0/1 matrices of shape (n_rows, n_labels) whose rows must match whole.

    >>> accuracy_score([0, 1, 2, 3], [0, 2, 1, 3])
    0.5
    """
    if not isinstance(normalize, bool | np.bool_):
        raise ValueError(f"normalize must be True or False, got {normalize!r}.")
    matches = summarise(_count_matches, {"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)
    return matches.hits / matches.total if normalize else matches.hits


def balanced_accuracy_score(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, adjusted: bool = False, backend: str = "auto"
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


def matthews_corrcoef(y_true: Any, y_pred: Any, *, sample_weight: Any = None, backend: str = "auto") -> float:
    """The correlation of true and predicted labels of shape (n_rows,); 0 if either is constant.

    >>> round(matthews_corrcoef([1, 1, 1, -1], [1, -1, 1, 1]), 4)
    -0.3333
    """
    return float(formulas.matthews(_margins({"y_true": y_true, "y_pred": y_pred}, sample_weight, backend)))


def cohen_kappa_score(
    y1: Any,
    y2: Any,
    *,
    labels: Any = None,
    weights: str | None = None,
    sample_weight: Any = None,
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
        score = _kappa_of_matrix(count_matrix(targets, listed, sample_weight, backend)[0], weights)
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
    counts = summarise(_count_single_labels, targets, sample_weight, backend)
    warn_of_single_label(len(counts.labels))
    return counts.margins


def _count_single_labels(batch: Batch) -> ClassCounts:
    batch.require_single_label()
    return count_classes(batch)


@dataclass(frozen=True)
class _Matches:
    hits: float
    total: float

    def merge(self, other: "_Matches") -> "_Matches":
        return _Matches(self.hits + other.hits, self.total + other.total)


def _count_matches(batch: Batch) -> _Matches:
    counts = count_classes(batch, by_row=True)
    if counts.rows is None:
        return _Matches(float(counts.margins.hits.sum()), counts.total)
    (hits, true, predicted), weights = counts.rows.margins, counts.rows.weights
    is_exact = (hits == true) & (hits == predicted)
    return _Matches(float((is_exact if weights is None else is_exact * weights).sum()), counts.total)
