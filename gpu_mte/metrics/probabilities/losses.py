"""The scores of probabilities that are sums over rows, and so run a block or a partition at a time."""

from collections.abc import Callable, Hashable
from functools import partial
from numbers import Integral

from numpy.typing import ArrayLike
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array
from gpu_mte.errors import DataWarning, warn
from gpu_mte.limits import require, require_flag
from gpu_mte.metrics.inputs import Labels, brief_list
from gpu_mte.metrics.labels import ABSENT
from gpu_mte.metrics.probabilities.columns import Classes, match_classes, positive_class
from gpu_mte.metrics.probabilities.inputs import Outline, Rows, Source, count_unnormalised

Terms = Callable[[Rows], Array]


def log_loss(
    y_true: Labels,
    y_proba: ArrayLike | None = None,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    y_pred: ArrayLike = "deprecated",
    backend: str = "auto",
) -> float:
    """The mean of minus the natural logarithm of the true class's probability; the sum, without `normalize`.

    `y_proba` has shape (n_rows, n_classes), or (n_rows,) for the greater of two labels. Probabilities are kept
    from 0 and 1 by the precision of their type. `labels` lists the classes where `y_true` lacks some.
    `y_pred` is scikit-learn's former name for `y_proba`.

    >>> round(log_loss(["spam", "ham", "ham", "spam"], [0.9, 0.1, 0.2, 0.65]), 4)
    0.2162
    """
    require_flag("normalize", normalize)
    if not (isinstance(y_pred, str) and y_pred == "deprecated"):
        if y_proba is not None:
            raise ValueError("Cannot use both `y_pred` and `y_proba`. `y_pred` is deprecated, use `y_proba` instead.")
        warn("`y_pred` was renamed to `y_proba` in version 1.9 and will be removed from scikit-learn.", FutureWarning)
        y_proba = y_pred

    def plan(outline: Outline) -> Terms:
        return partial(_log_terms, match_classes(outline, labels, insist_on_order=False))

    outline, loss = _add_up_loss(Source(y_true, y_proba, sample_weight, backend, "y_proba"), plan)
    return loss / outline.total if normalize else loss


def brier_score_loss(
    y_true: Labels,
    y_proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    pos_label: Hashable = None,
    labels: ArrayLike | None = None,
    scale_by_half: bool | str = "auto",
    backend: str = "auto",
) -> float:
    """The mean squared distance of the probabilities from the truth, summed over the classes.

    `y_proba` has shape (n_rows, n_classes), with `labels` where `y_true` lacks some, or (n_rows,) for `pos_label`.
    `scale_by_half` brings the range from [0, 2] to [0, 1]; "auto" does so for two classes.

    >>> round(brier_score_loss([0, 1, 1, 0], [0.1, 0.9, 0.8, 0.3]), 4)
    0.0375
    """
    if not (isinstance(scale_by_half, str) and scale_by_half == "auto"):
        require_flag("scale_by_half", scale_by_half)

    def plan(outline: Outline) -> Terms:
        present = outline.labels
        if outline.n_columns > 1 or present is None or len(present) > 2:
            return partial(_brier_terms, match_classes(outline, labels, insist_on_order=False))
        values, positive = present.to_numpy(), pos_label
        if positive is None and present.type.kind == "number" and values.tolist() not in ([0], [-1]):
            positive = values[-1]
        return partial(_binary_brier_terms, positive_class(outline, positive)[0])

    outline, loss = _add_up_loss(Source(y_true, y_proba, sample_weight, backend, "y_proba"), plan)
    is_halved = outline.n_columns < 3 if scale_by_half == "auto" else scale_by_half
    return loss / outline.total / (2 if is_halved else 1)


def top_k_accuracy_score(
    y_true: Labels,
    y_score: ArrayLike,
    *,
    k: int = 2,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    backend: str = "auto",
) -> float:
    """The share of rows whose true class is among the `k` of highest score; their number, without `normalize`.

    `y_score` has shape (n_rows, n_classes), and a tie goes to the later class. For two classes it may have shape
    (n_rows,): the greater label then wins above 0.5, or above 0 if some scores lie outside [0, 1].

    >>> top_k_accuracy_score([0, 1, 2, 2], [[0.5, 0.2, 0.2], [0.3, 0.4, 0.2], [0.2, 0.4, 0.3], [0.7, 0.2, 0.1]])
    0.75
    """
    require(isinstance(k, Integral) and k >= 1, "k", "a whole number of at least 1", k)
    require_flag("normalize", normalize)

    def plan(outline: Outline) -> Terms:
        if outline.labels is None:
            raise ValueError("y type must be 'binary' or 'multiclass', got 'multilabel-indicator'. Take its argmax.")
        classes = match_classes(outline, labels)
        if k >= len(classes.labels):
            warn(
                f"'k' ({k}) greater than or equal to 'n_classes' ({len(classes.labels)}) will result in a perfect "
                "score and is therefore meaningless.",
                UndefinedMetricWarning,
            )
        are_probabilities = min(outline.extent) >= 0 and max(outline.extent) <= 1
        if outline.n_columns == 1:
            return partial(_binary_top_k_terms, int(classes.positions[1]), 0.5 if are_probabilities else 0.0, int(k))
        if labels is None and not are_probabilities and len(extra := classes.labels[classes.positions == ABSENT]):
            warn(
                f"The columns {brief_list(extra)} of y_score are ranked as classes, though no row has them. "
                "Drop them if they are not scores, or else list every class in labels=.",
                DataWarning,
            )
        return partial(_top_k_terms, classes, int(k))

    outline, hits = Source(y_true, y_score, sample_weight, backend).add_up(plan)
    return min(1.0, float(hits) / outline.total) if normalize else float(hits)


def _add_up_loss(source: Source, plan: Callable[[Outline], Terms]) -> tuple[Outline, float]:
    outline, (loss, n_unnormalised) = source.add_up(lambda outline: partial(_with_row_sums, plan(outline)))
    if n_unnormalised:
        warn(
            f"The y_prob values do not sum to one. That is so in {n_unnormalised:,.0f} rows: pass probabilities, "
            "or divide each row by its sum.",
            DataWarning,
        )
    return outline, float(loss)


def _with_row_sums(terms: Terms, rows: Rows) -> Array:
    xp = rows.backend.xp
    sums = xp.zeros(2)
    sums[0] = terms(rows)
    if rows.scores.shape[1] > 1:
        sums[1] = count_unnormalised(rows.scores, 1e-8 + rows.outline.precision**0.5)
    return sums


def _total(per_row: Array, rows: Rows) -> Array:
    return (per_row if rows.weights is None else per_row * rows.weights).sum()


def _true_scores(classes: Classes, rows: Rows) -> Array:
    xp, columns = rows.backend.xp, classes.columns_of(rows.truth)
    if not rows.scores.flags.c_contiguous:
        return rows.scores[xp.arange(len(columns)), columns]
    cells = xp.arange(0, rows.scores.size, rows.scores.shape[1])  # A flat index is twice as quick.
    cells += columns
    return rows.scores.take(cells)


def _log_terms(classes: Classes, rows: Rows) -> Array:
    xp, eps = rows.backend.xp, rows.outline.precision
    if rows.scores.shape[1] == 1:
        chances = rows.scores[:, 0].astype("float64")
        chances -= ~rows.is_class(int(classes.positions[1]))
        xp.abs(chances, out=chances)
    elif rows.truth.ndim == 1:
        chances = _true_scores(classes, rows).astype("float64", copy=False)
    else:
        chances = rows.scores.astype("float64")
    logs = xp.log(chances.clip(eps, 1 - eps, out=chances), out=chances)
    return -_total(logs if rows.truth.ndim == 1 else (logs * rows.truth).sum(axis=1), rows)


def _brier_terms(classes: Classes, rows: Rows) -> Array:
    errors = rows.scores.astype("float64")
    if rows.truth.ndim == 1:
        errors[rows.backend.xp.arange(len(errors)), classes.columns_of(rows.truth)] -= 1
    else:
        errors -= rows.truth
    errors *= errors
    return errors.sum() if rows.weights is None else (rows.weights @ errors).sum()


def _binary_brier_terms(position: int, rows: Rows) -> Array:
    errors = rows.scores[:, 0].astype("float64")
    errors -= rows.is_class(position)
    errors *= errors
    return 2 * _total(errors, rows)


def _top_k_terms(classes: Classes, k: int, rows: Rows) -> Array:
    """Counts the classes ahead of the true one, which needs no sort."""
    xp, own = rows.backend.xp, _true_scores(classes, rows)[:, None]
    is_ahead = rows.scores > own
    is_tied = rows.scores == own
    if xp.count_nonzero(is_tied) > len(own):
        ranks = rows.backend.asarray(classes.order.argsort())
        is_ahead |= is_tied & (ranks > ranks.take(classes.columns_of(rows.truth))[:, None])
    return _total(is_ahead.astype("float32") @ xp.ones(is_ahead.shape[1], "float32") < k, rows)


def _binary_top_k_terms(position: int, threshold: float, k: int, rows: Rows) -> Array:
    return _total(((rows.scores[:, 0] > threshold) == rows.is_class(position)) | (k > 1), rows)
