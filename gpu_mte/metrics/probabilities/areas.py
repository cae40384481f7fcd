"""The areas under the ROC and the precision-recall curve, and their averages over classes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.errors import warn
from gpu_mte.limits import require, require_option
from gpu_mte.metrics.formulas import divide
from gpu_mte.metrics.inputs import Labels, brief_list, deliver
from gpu_mte.metrics.probabilities.columns import Classes, match_classes, positive_class
from gpu_mte.metrics.probabilities.inputs import Rows, Source, count_unnormalised
from gpu_mte.metrics.probabilities.ranking import Ranking, Steps, rank, rank_each_row

AVERAGES = ("micro", "macro", "samples", "weighted", None)
_SUM_TOLERANCE = 1e-5


def roc_auc_score(
    y_true: Labels,
    y_score: ArrayLike,
    *,
    average: str | None = "macro",
    sample_weight: ArrayLike | None = None,
    max_fpr: float | None = None,
    multi_class: str = "raise",
    labels: ArrayLike | None = None,
    backend: str = "auto",
) -> float | Array:
    """The area under the ROC curve: the chance that a positive row outscores a negative one, ties counting half.

    For two classes `y_score` has shape (n_rows,) and scores the greater label. For more it holds probabilities
    of shape (n_rows, n_classes), and `multi_class` is "ovr" (each class against the rest) or "ovo" (each pair).
    `y_true` may also be an indicator matrix. `max_fpr` gives the standardised area up to that false positive rate.
    Returns a float, or shape (n_classes,) if `average` is None; NaN, with a warning, for a class without rows.

    >>> roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    require_option("average", average, AVERAGES)
    require_option("multi_class", multi_class, ("raise", "ovr", "ovo"))
    is_share = isinstance(max_fpr, Real) and 0 < float(max_fpr) <= 1
    require(max_fpr is None or is_share, "max_fpr", "None or in the range (0, 1]", max_fpr)
    area = RocArea(1.0 if max_fpr is None else float(max_fpr))
    with Source(y_true, y_score, sample_weight, backend).gathered() as rows:
        present = rows.outline.labels
        if present is None:
            return _average(area, rows, match_classes(rows.outline, None), average)
        if len(present) <= 2 and rows.scores.shape[1] <= 2:
            # With one class, any column gives NaN and a warning.
            positive = positive_class(rows.outline, present.to_numpy()[1]) if len(present) == 2 else (0, 0)
            return _single(area, rank_class(rows, *positive))
        classes = _check_multiclass(rows, average, area.max_fpr, multi_class, labels)
        return _average(area, rows, classes, average) if multi_class == "ovr" else _one_vs_one(rows, classes, average)


def average_precision_score(
    y_true: Labels,
    y_score: ArrayLike,
    *,
    average: str | None = "macro",
    pos_label: Hashable = 1,
    sample_weight: ArrayLike | None = None,
    backend: str = "auto",
) -> float | Array:
    """The mean, over the positive rows, of the precision at each one's score. It is not interpolated.

    For two classes `y_score` has shape (n_rows,) and scores `pos_label`. For more, or for an indicator matrix,
    it has shape (n_rows, n_classes). Returns a float, or shape (n_classes,) if `average` is None.

    >>> round(average_precision_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]), 3)
    0.833
    """
    require_option("average", average, AVERAGES)
    with Source(y_true, y_score, sample_weight, backend).gathered() as rows:
        present = rows.outline.labels
        if present is not None and len(present) <= 2 and rows.scores.shape[1] <= 2:
            return _single(PrecisionArea(), rank_class(rows, *positive_class(rows.outline, pos_label)))
        require(pos_label == 1, "pos_label", "left at 1 for multiclass or multilabel y_true", pos_label)
        return _average(PrecisionArea(), rows, match_classes(rows.outline, None), average)


@dataclass(frozen=True)
class RocArea:
    """A sum over the steps of a ranking. The totals are numbers, or arrays where many rankings go at once."""

    max_fpr: float = 1.0
    undefined = "Only one class is present in y_true. ROC AUC score is not defined in that case."

    def term(self, steps: Steps, positives: Array, negatives: Array) -> Array:
        """The horizontal strip that each step adds, from the curve to `max_fpr`."""
        height = (steps.true - steps.true_before) / (positives + (positives == 0))
        if self.max_fpr == 1:
            return height * (negatives - 0.5 * (steps.false + steps.false_before))
        room = (self.max_fpr * negatives - steps.false_before).clip(0, None)
        width = steps.false - steps.false_before
        inside = namespace(room).minimum(width, room)
        return height * divide(inside, width, 1.0) * (room - 0.5 * inside)

    def finish(self, sums: Array, positives: Array, negatives: Array) -> Array:
        area = divide(sums, negatives * (positives > 0), math.nan)
        if self.max_fpr == 1:
            return area.clip(0, 1)
        chance = self.max_fpr**2 / 2  # McClish's correction gives chance 0.5 and the best 1.
        return 0.5 * (1 + (area - chance) / (self.max_fpr - chance))


class PrecisionArea:
    undefined = "No positive class found in y_true, recall is set to one for all thresholds."

    def term(self, steps: Steps, positives: Array, negatives: Array) -> Array:
        return (steps.true - steps.true_before) * (steps.true / (steps.true + steps.false))

    def finish(self, sums: Array, positives: Array, negatives: Array) -> Array:
        return divide(sums, positives).clip(0, 1)


Area = RocArea | PrecisionArea


def area_of(area: Area, ranking: Ranking) -> float:
    totals = np.float64(ranking.positives), np.float64(ranking.negatives)
    return float(area.finish(ranking.add_up(lambda steps: area.term(steps, *totals)), *totals))


def _warn_if_undefined(area: Area, positives: Array, negatives: Array, labels: Array | None = None) -> None:
    lacking = np.asarray((positives == 0) | (negatives == 0) & isinstance(area, RocArea))
    if lacking.any():
        which = "" if labels is None else f" That is so for the class {brief_list(labels[lacking])}."
        warn(area.undefined + which, UndefinedMetricWarning)


def rank_class(rows: Rows, position: int, column: int) -> Ranking:
    """The class at this position of the truth against all other rows."""
    return rank(rows.is_class(position), rows.scores[:, column], rows.weights, rows.outline.extent, rows.backend)


def _single(area: Area, ranking: Ranking) -> float:
    _warn_if_undefined(area, ranking.positives, ranking.negatives)
    return area_of(area, ranking)


def _average(area: Area, rows: Rows, classes: Classes, average: str | None) -> Any:
    if average == "samples":
        return _average_over_rows(area, rows, classes)
    if average == "micro":
        weights = None if rows.weights is None else rows.weights.repeat(len(classes.labels))
        pooled = _indicators(rows, classes).reshape(-1), rows.scores.reshape(-1)
        return _single(area, rank(*pooled, weights, rows.outline.extent, rows.backend))

    def score(column: int) -> tuple[float, float, float]:
        ranking = rank_class(rows, int(classes.positions[column]), column)
        return area_of(area, ranking), ranking.positives, ranking.negatives

    areas, positives, negatives = np.array(rows.backend.map(score, classes.order.tolist())).T
    if average == "weighted" and not positives.any():
        return 0.0
    _warn_if_undefined(area, positives, negatives, classes.labels[classes.order])
    if average is None:
        return deliver(areas.copy(), rows.outline.on_device)
    return float(_weighted_sum(areas, positives) / positives.sum() if average == "weighted" else areas.mean())


def _weighted_sum(areas: Array, weights: Array) -> Array:
    """An undefined area spoils the sum, unless it has no weight."""
    return (namespace(areas).where(weights == 0, 0.0, areas) * weights).sum()


def _indicators(rows: Rows, classes: Classes) -> Array:
    """The truth in the shape of the scores."""
    return rows.truth if rows.truth.ndim == 2 else rows.truth[:, None] == rows.backend.asarray(classes.positions)


def _average_over_rows(area: Area, rows: Rows, classes: Classes) -> float:
    xp = rows.backend.xp

    def terms(block: Rows) -> Array:
        indicators = _indicators(block, classes)
        steps, owners = rank_each_row(indicators, block.scores)
        positives = indicators.sum(axis=1).astype("float64")
        negatives = indicators.shape[1] - positives
        sums = xp.bincount(owners, area.term(steps, positives[owners], negatives[owners]))
        weights = xp.ones(len(sums)) if block.weights is None else block.weights
        weighted = _weighted_sum(area.finish(sums, positives, negatives), weights)
        return xp.stack([weighted, (positives == 0).sum(), (negatives == 0).sum()])

    weighted, without_positives, without_negatives = rows.add_up(terms)
    _warn_if_undefined(area, not without_positives, not without_negatives)
    return float(weighted / rows.outline.total)


def _check_multiclass(rows: Rows, average: str | None, max_fpr: float, multi_class: str, labels: Any) -> Classes:
    require(max_fpr == 1, "max_fpr", "None for more than two classes", max_fpr)
    expected = "'ovr' (each class against the rest) or 'ovo' (each pair) for more than two classes"
    require(multi_class != "raise", "multi_class", expected, multi_class)
    averages = ("micro", "macro", "weighted", None) if multi_class == "ovr" else ("macro", "weighted", None)
    require(average in averages, "average", f"one of {averages} for more than two classes", average)
    if multi_class == "ovo" and average is None:
        raise NotImplementedError("average=None is not implemented for multi_class='ovo'. Use 'ovr'.")
    if multi_class == "ovo" and rows.weights is not None:
        raise ValueError("sample_weight is not supported for multi_class='ovo'. Use 'ovr'.")
    classes, tolerance = match_classes(rows.outline, labels), max(_SUM_TOLERANCE, rows.outline.precision)
    if n_rows := rows.add_up(lambda block: count_unnormalised(block.scores, tolerance)):
        raise ValueError(
            "Target scores need to be probabilities for multiclass roc_auc, i.e. they should sum up to 1.0 over "
            f"classes, and {n_rows:,} rows do not. Pass predict_proba, or divide each row by its sum."
        )
    return classes


def _one_vs_one(rows: Rows, classes: Classes, average: str | None) -> float:
    """Hand and Till's mean over the pairs of classes that have rows. One pass over a column serves all its pairs."""
    xp, columns = rows.backend.xp, classes.columns_of(np.arange(classes.positions.max() + 1)).tolist()
    if len(columns) == 1:
        return _single(RocArea(), rank_class(rows, 0, 0))
    order = xp.argsort(rows.truth.astype(np.min_scalar_type(len(columns))), kind="stable")
    truth = rows.truth.take(order)
    sizes = to_host(xp.bincount(truth))
    spans = [slice(end - size, end) for end, size in zip(sizes.cumsum().tolist(), sizes.tolist(), strict=True)]

    def against_each(position: int) -> Array:
        values = rows.scores[:, columns[position]][order]
        # Searches in rising order stay in the host's cache. A device gains nothing by that.
        for span in [spans[position]] if rows.backend.on_device else spans:
            values[span].sort()
        own = values[spans[position]]
        not_above = xp.searchsorted(own, values, side="left") + xp.searchsorted(own, values, side="right")
        return 1 - to_host(xp.bincount(truth, not_above.astype("float64"))) / (2.0 * len(own) * sizes)

    areas = np.array(rows.backend.map(against_each, range(len(columns))))
    weights = sizes[:, None] + sizes if average == "weighted" else np.ones(areas.shape)
    np.fill_diagonal(weights, 0)
    return float(np.average(areas, weights=weights))
