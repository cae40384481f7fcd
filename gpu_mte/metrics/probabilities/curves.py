"""The ROC, precision-recall and calibration curves of one class."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.errors import warn
from gpu_mte.metrics.checks import brief_list, require_count, require_flag, require_option
from gpu_mte.metrics.probabilities.areas import NO_POSITIVES, rank_class
from gpu_mte.metrics.probabilities.columns import positive_class
from gpu_mte.metrics.probabilities.ranking import Curve
from gpu_mte.metrics.probabilities.rows import Outline, Rows, Source

MAX_BINS = 10**6


def roc_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = True,
    backend: str = "auto",
) -> tuple[Array, Array, Array]:
    """`(fpr, tpr, thresholds)`: the false and true positive rates of `y_score >= threshold`, from infinity down.

    `pos_label` may be left out for labels of 0 and 1, or -1 and 1. `drop_intermediate` leaves out thresholds
    in the middle of a straight stretch. The arrays live where the input does.

    >>> [part.tolist() for part in roc_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])]
    [[0.0, 0.0, 0.5, 0.5, 1.0], [0.0, 0.5, 0.5, 1.0, 1.0], [inf, 0.8, 0.4, 0.35, 0.1]]
    """
    require_flag("drop_intermediate", drop_intermediate)
    with Source(y_true, y_score, sample_weight, backend).gathered() as rows:
        curve, xp = _curve_of(rows, pos_label), rows.backend.xp
        if drop_intermediate:
            curve = _keep(curve, lambda: (xp.diff(curve.false, 2) != 0) | (xp.diff(curve.true, 2) != 0))
        thresholds = xp.concatenate([xp.full(1, np.inf), curve.thresholds.astype("float64", copy=False)])
        fpr, tpr = map(rows.outline.deliver, roc_points(curve))
        return fpr, tpr, rows.outline.deliver(thresholds)


def precision_recall_curve(
    y_true: Any,
    y_score: Any,
    *,
    pos_label: Any = None,
    sample_weight: Any = None,
    drop_intermediate: bool = False,
    backend: str = "auto",
) -> tuple[Array, Array, Array]:
    """`(precision, recall, thresholds)` of `y_score >= threshold`, for rising thresholds.

    Precision and recall end in one more point, 1 and 0, that has no threshold. `drop_intermediate` leaves out
    thresholds in the middle of a stretch of equal recall. See `roc_curve` for the other arguments.

    >>> [part.tolist() for part in precision_recall_curve([0, 1, 1], [0.4, 0.35, 0.8])[1:]]
    [[1.0, 0.5, 0.5, 0.0], [0.35, 0.4, 0.8]]
    """
    require_flag("drop_intermediate", drop_intermediate)
    with Source(y_true, y_score, sample_weight, backend).gathered() as rows:
        curve = _curve_of(rows, pos_label)
        if drop_intermediate:
            curve = _keep(curve, lambda: curve.true[2:] != curve.true[:-2])
        recall, precision = precision_points(curve)
        thresholds = curve.thresholds.astype(rows.scores.dtype, copy=False)
        precision, recall, thresholds = (rows.outline.deliver(part[::-1]) for part in (precision, recall, thresholds))
        return precision, recall, thresholds


def calibration_curve(
    y_true: Any,
    y_prob: Any,
    *,
    pos_label: Any = None,
    n_bins: int = 5,
    strategy: str = "uniform",
    backend: str = "auto",
) -> tuple[Array, Array]:
    """`(prob_true, prob_pred)`: the share of positives and the mean probability in each bin that has rows.

    `strategy` is "uniform" for bins of equal width, or "quantile" for bins of equal numbers of rows.

    >>> [part.tolist() for part in calibration_curve([0, 0, 1, 1], [0.25, 0.5, 0.75, 1.0], n_bins=2)]
    [[0.0, 1.0], [0.375, 0.875]]
    """
    require_bins(n_bins, strategy)
    source = Source(y_true, y_prob, None, backend, "y_prob")
    if strategy == "uniform":
        edges = np.linspace(0, 1, n_bins + 1)
        outline, sums = source.add_up(lambda outline: partial(_sum_bins, *_binary_class(outline, pos_label), edges))
        points = _bin_means(sums)
    else:
        with source.gathered() as rows:
            outline = rows.outline
            points = calibration_points(rows, *_binary_class(outline, pos_label), n_bins, strategy)
    return outline.deliver(points[1]), outline.deliver(points[0])


def roc_points(curve: Curve) -> tuple[Array, Array]:
    """The false and the true positive rates, from the origin on."""
    xp, rates = namespace(curve.true), []
    for totals, kind, rate in ((curve.false, "negative", "false"), (curve.true, "positive", "true")):
        if not (total := float(totals[-1])):
            warn(f"No {kind} samples in y_true, {rate} positive value should be meaningless", UndefinedMetricWarning)
        rates.append(xp.concatenate([xp.zeros(1), totals]))
        rates[-1] /= total or np.nan
    return rates[0], rates[1]


def precision_points(curve: Curve) -> tuple[Array, Array]:
    """Recall and precision, from 0 and 1 on."""
    xp = namespace(curve.true)
    if not (total := float(curve.true[-1])):
        warn(NO_POSITIVES)
    recall = curve.true / total if total else xp.ones(len(curve.true))
    return xp.concatenate([xp.zeros(1), recall]), xp.concatenate([xp.ones(1), curve.true / (curve.true + curve.false)])


def calibration_points(rows: Rows, position: int, column: int, n_bins: int, strategy: str) -> tuple[Array, Array]:
    """On the host: each occupied bin's mean probability and share of positives."""
    edges = np.linspace(0, 1, n_bins + 1)
    if strategy == "quantile":
        values = rows.scores[:, column]
        values = values if values.dtype.kind == "f" else values.astype("float64")
        # Through percents, to round as scikit-learn does: that decides the bin of a row on an edge.
        edges = to_host(rows.backend.xp.quantile(values, rows.backend.asarray(edges * 100 / 100)))
    return _bin_means(rows.add_up(partial(_sum_bins, position, column, edges)))


def require_bins(n_bins: Any, strategy: Any) -> None:
    require_option("strategy", strategy, ("uniform", "quantile"))
    require_count("n_bins", n_bins)
    if n_bins > MAX_BINS:
        raise ValueError(f"n_bins can be at most {MAX_BINS:,}, got {n_bins:,}. Ten or twenty usually serve.")


def _curve_of(rows: Rows, pos_label: Any) -> Curve:
    if pos_label is None and rows.outline.labels is not None and len(rows.outline.labels) > 2:
        raise ValueError("multiclass format is not supported without pos_label. Name the class that y_score is for.")
    return rank_class(rows, *positive_class(rows.outline, pos_label)).curve()


def _keep(curve: Curve, inner_flags: Callable[[], Array]) -> Curve:
    """The two ends, and the points between them that are flagged."""
    if len(curve.true) <= 2:
        return curve
    xp = namespace(curve.true)
    end = xp.ones(1, dtype=bool)
    kept = xp.flatnonzero(xp.concatenate([end, inner_flags(), end]))
    return Curve(*(part.take(kept) for part in curve))


def _binary_class(outline: Outline, pos_label: Any) -> tuple[int, int]:
    outline.scores.require_probabilities()
    if outline.labels is not None and len(outline.labels) > 2:
        raise ValueError(
            f"Only binary classification is supported, and y_true has {brief_list(outline.labels.to_numpy())}. "
            "Pass y_true == label for one class, or draw all with plot_calibration_curve."
        )
    return positive_class(outline, pos_label)


def _sum_bins(position: int, column: int, edges: Array, rows: Rows) -> Array:
    """Shape (3, bins): the rows, their probabilities and the positives. Bins are closed on the right."""
    xp, values = rows.backend.xp, rows.scores[:, column].astype("float64", copy=False)
    bins = xp.searchsorted(rows.backend.asarray(edges[1:-1]), values)
    terms = None, values, rows.is_class(position).astype("float64")
    return xp.stack([xp.bincount(bins, term, len(edges) - 1).astype("float64") for term in terms])


def _bin_means(sums: Array) -> tuple[Array, Array]:
    n_rows, probabilities, positives = sums[:, sums[0] > 0]
    return probabilities / n_rows, positives / n_rows
