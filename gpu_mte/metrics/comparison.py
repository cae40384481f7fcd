"""How uncertain a score is, and whether one model scores better than another on the same rows."""

from typing import Any, NamedTuple

import numpy as np

from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.batch import deliver
from gpu_mte.metrics.cells import count_cells
from gpu_mte.metrics.labels import read_labels
from gpu_mte.metrics.partitions import summarise
from gpu_mte.metrics.resampling import Metric, Sampling, resample
from gpu_mte.metrics.units import units_of


def score_interval(
    y_true: Any,
    y_pred: Any,
    metric: str = "f1",
    average: str | None = "macro",
    groups: Any = None,
    level: float = 0.95,
    *,
    labels: Any = None,
    pos_label: Any = 1,
    beta: float = 1.0,
    sample_weight: Any = None,
    n_resamples: int | None = None,
    random_state: Any = 0,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """A confidence interval `(low, high)` for the score on the population that the rows came from.

    `groups` gives each row its user, day or whatever else makes rows alike. Whole groups are then resampled,
    and taken as independent. Without it this is `ConfusionMatrix.interval`, which see for the other options.

    >>> users = np.arange(30).repeat(20)
    >>> truth, predicted = np.ones(600, dtype=int), (users % 3 > 0).astype(int)
    >>> [np.round(score_interval(truth, predicted, "accuracy", groups=given), 1).tolist() for given in (None, users)]
    [[0.6, 0.7], [0.5, 0.8]]
    """
    scorer = Metric(metric, Averaging(average, read_labels(labels), pos_label, 0, beta))
    sampling = Sampling(level, n_resamples, random_state)
    cells = summarise(count_cells, {"y_true": y_true, "y_pred": y_pred}, sample_weight, backend, groups)
    classes = scorer.classes(cells.labels, np.arange(len(cells.labels)))
    ((estimate, draws),) = resample(scorer, units_of(cells), cells.labels, [classes], sampling)
    low, high = sampling.bounds(draws, estimate)
    if scorer.is_per_class:
        return deliver(low, cells.on_device), deliver(high, cells.on_device)
    return float(low), float(high)


class Comparison(NamedTuple):
    """`difference` is `score_a - score_b`, with the interval `low` to `high`. `p_value` is two-sided."""

    difference: float
    low: float
    high: float
    p_value: float
    score_a: float
    score_b: float


def compare_predictions(
    y_true: Any,
    pred_a: Any,
    pred_b: Any,
    metric: str = "f1",
    average: str = "macro",
    *,
    labels: Any = None,
    pos_label: Any = 1,
    beta: float = 1.0,
    sample_weight: Any = None,
    level: float = 0.95,
    n_resamples: int | None = None,
    random_state: Any = 0,
    backend: str = "auto",
    groups: Any = None,
) -> Comparison:
    """The score of `pred_a` less that of `pred_b`, with an interval and a p-value, from the paired rows.

    All three hold labels of shape (n_rows,). Each score is what the function of that name gives, with 0
    for 0/0. See `ConfusionMatrix.interval` for `metric` and the options of the interval, and
    `score_interval` for `groups`.

    >>> truth = [0, 1, 2] * 40
    >>> result = compare_predictions(truth, truth, [0, 1, 1] * 10 + truth[30:], metric="accuracy")
    >>> round(result.difference, 3), result.low > 0, result.p_value < 0.01
    (0.083, True, True)
    """
    scorer = Metric(metric, Averaging(average, read_labels(labels), pos_label, 0, beta))
    if scorer.is_per_class:
        raise ValueError("A comparison needs one score. Choose an average, or one class with labels=[label].")
    sampling = Sampling(level, n_resamples, random_state)
    targets = {"y_true": y_true, "pred_a": pred_a, "pred_b": pred_b}
    cells = summarise(count_cells, targets, sample_weight, backend, groups)

    units = units_of(cells)
    true, *predictions = units.codes
    classes = [scorer.classes(cells.labels, np.union1d(true, predicted)) for predicted in predictions]
    (score_a, draws_a), (score_b, draws_b) = resample(scorer, units, cells.labels, classes, sampling)
    difference, draws = score_a - score_b, draws_a - draws_b
    low, high = sampling.bounds(draws, difference)
    rarer_side = min(np.count_nonzero(draws <= 0), np.count_nonzero(draws >= 0))
    p_value = np.nan if np.isnan(low) else min(1.0, 2 * (rarer_side + 1) / (len(draws) + 1))
    return Comparison(*map(float, (difference, low, high, p_value, score_a, score_b)))
