"""The ROC, precision-recall and calibration curves, and their plots."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.errors import warn
from gpu_mte.limits import require, require_flag, require_option
from gpu_mte.metrics.display import import_matplotlib, shorten
from gpu_mte.metrics.inputs import Labels, brief_list, deliver
from gpu_mte.metrics.labels import ABSENT
from gpu_mte.metrics.probabilities.areas import Area, PrecisionArea, RocArea, area_of, rank_class
from gpu_mte.metrics.probabilities.columns import match_classes, positive_class
from gpu_mte.metrics.probabilities.inputs import Outline, Rows, Source
from gpu_mte.metrics.probabilities.ranking import Curve, from_zero

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BINS = 10**6
_STRIPS = 500
_MOST_NAMED = 12
_Line = tuple[Array, Array, str]
"""The points of a curve, and a note for the legend."""


def roc_curve(
    y_true: Labels,
    y_score: ArrayLike,
    *,
    pos_label: Hashable = None,
    sample_weight: ArrayLike | None = None,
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
        curve, xp = rank_class(rows, *positive_class(rows.outline, pos_label)).curve(), rows.backend.xp
        if drop_intermediate and len(curve.true) > 2:
            curve = _keep(curve, (xp.diff(curve.false, 2) != 0) | (xp.diff(curve.true, 2) != 0))
        thresholds = xp.concatenate([xp.full(1, np.inf), curve.thresholds.astype("float64", copy=False)])
        fpr, tpr, thresholds = (deliver(part, rows.outline.on_device) for part in (*_roc_points(curve), thresholds))
        return fpr, tpr, thresholds


def precision_recall_curve(
    y_true: Labels,
    y_score: ArrayLike,
    *,
    pos_label: Hashable = None,
    sample_weight: ArrayLike | None = None,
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
        curve = rank_class(rows, *positive_class(rows.outline, pos_label)).curve()
        if drop_intermediate and len(curve.true) > 2:
            curve = _keep(curve, curve.true[2:] != curve.true[:-2])
        parts = *_precision_points(curve), curve.thresholds.astype(rows.scores.dtype, copy=False)
        recall, precision, thresholds = (deliver(part[::-1], rows.outline.on_device) for part in parts)
        return precision, recall, thresholds


def calibration_curve(
    y_true: Labels,
    y_prob: ArrayLike,
    *,
    pos_label: Hashable = None,
    n_bins: int = 5,
    strategy: str = "uniform",
    backend: str = "auto",
) -> tuple[Array, Array]:
    """`(prob_true, prob_pred)`: the share of positives and the mean probability in each bin that has rows.

    `strategy` is "uniform" for bins of equal width, or "quantile" for bins of equal numbers of rows.

    >>> [part.tolist() for part in calibration_curve([0, 0, 1, 1], [0.25, 0.5, 0.75, 1.0], n_bins=2)]
    [[0.0, 1.0], [0.375, 0.875]]
    """
    _require_bins(n_bins, strategy)
    source = Source(y_true, y_prob, None, backend, "y_prob")
    if strategy == "uniform":
        edges = np.linspace(0, 1, n_bins + 1)
        outline, sums = source.add_up(lambda outline: partial(_sum_bins, *_binary_class(outline, pos_label), edges))
        points = _bin_means(sums)
    else:
        with source.gathered() as rows:
            outline = rows.outline
            points = _calibration_points(rows, *_binary_class(outline, pos_label), n_bins, strategy)
    return deliver(points[1], outline.on_device), deliver(points[0], outline.on_device)


def _roc_points(curve: Curve) -> tuple[Array, Array]:
    """The false and the true positive rates, from the origin on."""
    rates = []
    for totals, kind, rate in ((curve.false, "negative", "false"), (curve.true, "positive", "true")):
        if not (total := float(totals[-1])):
            warn(f"No {kind} samples in y_true, {rate} positive value should be meaningless", UndefinedMetricWarning)
        rates.append(from_zero(totals))
        rates[-1] /= total or np.nan
    return rates[0], rates[1]


def _precision_points(curve: Curve) -> tuple[Array, Array]:
    """Recall and precision, from 0 and 1 on."""
    xp = namespace(curve.true)
    if not (total := float(curve.true[-1])):
        warn(PrecisionArea.undefined)
    recall = curve.true / total if total else xp.ones(len(curve.true))
    return from_zero(recall), xp.concatenate([xp.ones(1), curve.true / (curve.true + curve.false)])


def _calibration_points(rows: Rows, position: int, column: int, n_bins: int, strategy: str) -> tuple[Array, Array]:
    """On the host: each occupied bin's mean probability and share of positives."""
    edges = np.linspace(0, 1, n_bins + 1)
    if strategy == "quantile":
        values = rows.scores[:, column]
        values = values if values.dtype.kind == "f" else values.astype("float64")
        # Through percents, to round as scikit-learn does: that decides the bin of a row on an edge.
        edges = to_host(rows.backend.xp.quantile(values, rows.backend.asarray(edges * 100 / 100)))
    return _bin_means(rows.add_up(partial(_sum_bins, position, column, edges)))


def _require_bins(n_bins: Any, strategy: Any) -> None:
    require_option("strategy", strategy, ("uniform", "quantile"))
    require(isinstance(n_bins, Integral) and 1 <= int(n_bins) <= MAX_BINS, "n_bins", f"from 1 to {MAX_BINS:,}", n_bins)


def _keep(curve: Curve, inner_flags: Array) -> Curve:
    """The two ends, and the points between them that are flagged."""
    xp = namespace(inner_flags)
    kept = xp.flatnonzero(xp.pad(inner_flags, 1, constant_values=True))
    return Curve(*(part.take(kept) for part in curve))


def _binary_class(outline: Outline, pos_label: Any) -> tuple[int, int]:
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


def plot_roc_curve(
    y_true: Labels,
    y_score: ArrayLike,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Hashable = None,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    backend: str = "auto",
) -> "Axes":
    """Draw the ROC curve with Matplotlib, with its area in the legend, and return the Axes.

    One column of scores gives the curve of `pos_label`, by default the greater label. A column for each class
    gives each one's curve against the rest, or only that of `pos_label`. To compare models, pass the same `ax`
    and a `name` for each.
    """
    trace = partial(_trace_ranking, _roc_points, "AUC", RocArea())
    lines = _trace_classes(trace, Source(y_true, y_score, sample_weight, backend), pos_label, labels)
    return _draw(lines, ax, name, ("False positive rate", "True positive rate"))


def plot_precision_recall_curve(
    y_true: Labels,
    y_score: ArrayLike,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Hashable = None,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    backend: str = "auto",
) -> "Axes":
    """Draw precision against recall, with the average precision in the legend. See `plot_roc_curve`."""
    trace = partial(_trace_ranking, _precision_points, "AP", PrecisionArea())
    lines = _trace_classes(trace, Source(y_true, y_score, sample_weight, backend), pos_label, labels)
    return _draw(lines, ax, name, ("Recall", "Precision"), drawstyle="steps-pre")


def plot_calibration_curve(
    y_true: Labels,
    y_prob: ArrayLike,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Hashable = None,
    labels: ArrayLike | None = None,
    n_bins: int = 10,
    strategy: str = "quantile",
    backend: str = "auto",
) -> "Axes":
    """Draw how often a class is true against its mean probability, by the bins of `calibration_curve`.

    See `plot_roc_curve` for the other arguments.
    """
    _require_bins(n_bins, strategy)

    def trace(rows: Rows, position: int, column: int) -> _Line:
        return *thin(*_calibration_points(rows, position, column, n_bins, strategy)), ""

    lines = _trace_classes(trace, Source(y_true, y_prob, None, backend, "y_prob"), pos_label, labels)
    return _draw(lines, ax, name, ("Mean predicted probability", "Share of true rows"), marker="o", markersize=4)


def thin(x: Array, y: Array) -> tuple[Array, Array]:
    """On the host: the first, last, lowest and highest point in each strip of about a pixel. `x` rises from 0 to 1."""
    if len(x) <= 4 * _STRIPS:
        return to_host(x), to_host(y)
    xp = namespace(x)
    cuts = sorted({0, len(x), *to_host(xp.searchsorted(x, xp.linspace(0, 1, _STRIPS + 1))).tolist()})
    extremes = [xp.stack([y[start:stop].argmin(), y[start:stop].argmax()]) for start, stop in pairwise(cuts)]
    starts, stops = np.array(cuts[:-1]), np.array(cuts[1:])
    kept = xp.asarray(np.unique([starts, stops - 1, *(to_host(xp.stack(extremes)).T + starts)]))
    return to_host(x[kept]), to_host(y[kept])


def _trace_ranking(
    points: Callable[[Curve], tuple[Array, Array]], name: str, area: Area, rows: Rows, position: int, column: int
) -> _Line:
    ranking = rank_class(rows, position, column)
    return *thin(*points(ranking.curve())), f"{name} {area_of(area, ranking):.3f}"


def _trace_classes(
    trace: Callable[[Rows, int, int], _Line], source: Source, pos_label: Any, labels: Any
) -> list[tuple[Any, _Line]]:
    """Each class that is drawn, with its line. One that has no row has no curve."""
    import_matplotlib()
    with source.gathered() as rows:
        present = rows.outline.labels
        if rows.scores.shape[1] == 1 and present is not None and (len(present) <= 2 or pos_label is not None):
            positive = present.to_numpy().tolist()[-1] if pos_label is None else pos_label
            return [(None, trace(rows, *positive_class(rows.outline, positive)))]
        classes = match_classes(rows.outline, labels)
        names, positions = classes.labels.tolist(), classes.positions.tolist()
        chosen = [at for at in classes.order.tolist() if positions[at] != ABSENT and pos_label in (None, names[at])]
        if not chosen:
            raise ValueError(f"pos_label={pos_label!r} is not a label in y_true. Leave it out to draw every class.")
        return [(names[column], trace(rows, positions[column], column)) for column in chosen]


def _draw(
    lines: list[tuple[Any, _Line]], ax: "Axes | None", name: str | None, titles: tuple[str, str], **style: Any
) -> "Axes":
    if ax is None:
        ax = import_matplotlib().pyplot.subplots(figsize=(5, 5), layout="constrained")[1]
    if "drawstyle" not in style and not ax.lines:  # Chance is the diagonal, except for the steps of precision.
        ax.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1, zorder=1)
    if len(lines) > _MOST_NAMED:  # A legend would hide the curves, so they become one line with gaps.
        x, y = (np.concatenate([np.append(line[axis], np.nan) for _, line in lines]) for axis in (0, 1))
        lines, style = [(f"{len(lines):,} classes", (x, y, ""))], style | {"alpha": 0.4, "linewidth": 0.8}
    for label, (x, y, note) in lines:
        subject = ": ".join(shorten(str(part)) for part in (name, label) if part is not None)
        entry = f"{subject} ({note})" if subject and note else subject or note
        # Matplotlib hides an entry that starts with an underscore.
        ax.plot(x, y, label=f" {entry}" if entry.startswith("_") else entry or None, **style)
    ax.set(xlabel=titles[0], ylabel=titles[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.grid(False)
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(loc="best", fontsize=9).get_texts():
            text.set_parse_math(False)
    return ax
