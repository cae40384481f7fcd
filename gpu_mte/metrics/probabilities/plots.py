"""ROC, precision-recall and calibration plots. Curves are thinned where they were computed, before they travel."""

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.metrics.display import import_matplotlib, shorten
from gpu_mte.metrics.labels import ABSENT
from gpu_mte.metrics.probabilities.areas import PrecisionArea, RocArea, rank_class
from gpu_mte.metrics.probabilities.columns import match_classes, positive_class
from gpu_mte.metrics.probabilities.curves import calibration_points, precision_points, require_bins, roc_points
from gpu_mte.metrics.probabilities.rows import Rows, Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRIPS = 500
_MOST_NAMED = 12


class _Line(NamedTuple):
    x: Array
    y: Array
    note: str = ""


def plot_roc_curve(
    y_true: Any,
    y_score: Any,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Any = None,
    labels: Any = None,
    sample_weight: Any = None,
    backend: str = "auto",
) -> "Axes":
    """Draw the ROC curve with Matplotlib, with its area in the legend, and return the Axes.

    One column of scores gives the curve of `pos_label`, by default the greater label. A column for each class
    gives each one's curve against the rest, or only that of `pos_label`. To compare models, pass the same `ax`
    and a `name` for each.
    """

    def trace(rows: Rows, position: int, column: int) -> _Line:
        ranking = rank_class(rows, position, column)
        return _Line(*thin(*roc_points(ranking.curve())), f"AUC {RocArea().of(ranking):.3f}")

    lines = _trace_classes(trace, Source(y_true, y_score, sample_weight, backend), pos_label, labels)
    return _draw(lines, ax, name, ("False positive rate", "True positive rate"), "lower right", has_diagonal=True)


def plot_precision_recall_curve(
    y_true: Any,
    y_score: Any,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Any = None,
    labels: Any = None,
    sample_weight: Any = None,
    backend: str = "auto",
) -> "Axes":
    """Draw precision against recall, with the average precision in the legend. See `plot_roc_curve`."""

    def trace(rows: Rows, position: int, column: int) -> _Line:
        ranking = rank_class(rows, position, column)
        return _Line(*thin(*precision_points(ranking.curve())), f"AP {PrecisionArea().of(ranking):.3f}")

    lines = _trace_classes(trace, Source(y_true, y_score, sample_weight, backend), pos_label, labels)
    return _draw(lines, ax, name, ("Recall", "Precision"), "best", has_diagonal=False, drawstyle="steps-pre")


def plot_calibration_curve(
    y_true: Any,
    y_prob: Any,
    ax: "Axes | None" = None,
    *,
    name: str | None = None,
    pos_label: Any = None,
    labels: Any = None,
    n_bins: int = 10,
    strategy: str = "quantile",
    backend: str = "auto",
) -> "Axes":
    """Draw how often a class is true against its mean probability, by the bins of `calibration_curve`.

    See `plot_roc_curve` for the other arguments.
    """
    require_bins(n_bins, strategy)

    def trace(rows: Rows, position: int, column: int) -> _Line:
        rows.outline.scores.require_probabilities()
        return _Line(*thin(*calibration_points(rows, position, column, n_bins, strategy)))

    lines = _trace_classes(trace, Source(y_true, y_prob, None, backend, "y_prob"), pos_label, labels)
    titles = "Mean predicted probability", "Share of true rows"
    return _draw(lines, ax, name, titles, "upper left", has_diagonal=True, marker="o", markersize=4)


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
        chosen = [
            (label, position, column)
            for label, column, position in zip(*(part.tolist() for part in classes), strict=True)
            if position != ABSENT and pos_label in (None, label)
        ]
        if not chosen:
            raise ValueError(f"pos_label={pos_label!r} is not a label in y_true. Leave it out to draw every class.")
        return [(label, trace(rows, position, column)) for label, position, column in chosen]


def _draw(
    lines: list[tuple[Any, _Line]],
    ax: "Axes | None",
    name: str | None,
    titles: tuple[str, str],
    corner: Any,
    has_diagonal: bool,
    **style: Any,
) -> "Axes":
    if ax is None:
        ax = import_matplotlib().pyplot.subplots(figsize=(5, 5), layout="constrained")[1]
    if has_diagonal and not ax.lines:
        ax.plot([0, 1], [0, 1], color="0.7", linestyle="--", linewidth=1, zorder=1)
    if len(lines) > _MOST_NAMED:  # A legend would hide the curves, so they share a colour and one entry.
        colour = None
        for number, (_, line) in enumerate(lines):
            entry = None if number else ": ".join(filter(None, [name, f"{len(lines):,} classes"]))
            (drawn,) = ax.plot(line.x, line.y, label=entry, color=colour, alpha=0.4, linewidth=0.8, **style)
            colour = drawn.get_color()
    else:
        for label, line in lines:
            subject = ": ".join(shorten(str(part)) for part in (name, label) if part is not None)
            entry = f"{subject} ({line.note})" if subject and line.note else subject or line.note
            # Matplotlib hides an entry that starts with an underscore.
            ax.plot(line.x, line.y, label=f" {entry}" if entry.startswith("_") else entry or None, **style)
    ax.set(xlabel=titles[0], ylabel=titles[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.grid(False)
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(loc=corner, fontsize=9).get_texts():
            text.set_parse_math(False)
    return ax
