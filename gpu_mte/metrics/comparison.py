"""Whether one model scores better than another on the same rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.counting import label_counter
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.batch import Batch
from gpu_mte.metrics.labels import HOST, code_columns, join_labels, read_labels
from gpu_mte.metrics.partitions import summarise
from gpu_mte.metrics.resampling import Metric, Model, Sampling, resample

MAX_COMPARED_CLASSES = 2**21 - 1
"""Three codes share one int64."""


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
) -> Comparison:
    """The score of `pred_a` less that of `pred_b`, with an interval and a p-value, from the paired rows.

    All three hold labels of shape (n_rows,). Each score is what the function of that name gives, with 0
    for 0/0. See `ConfusionMatrix.interval` for `metric` and the options of the interval.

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
    triples = summarise(_count_triples, targets, sample_weight, backend)

    true, *predictions = triples.codes
    models = [Model(true, predicted, triples.counts, len(triples.labels)) for predicted in predictions]
    classes = [scorer.classes(triples.labels, np.union1d(true, predicted)) for predicted in predictions]
    (score_a, draws_a), (score_b, draws_b) = resample(scorer, models, classes, triples.counts, sampling)
    difference, draws = score_a - score_b, draws_a - draws_b
    low, high = sampling.bounds(draws, difference)
    rarer_side = min(np.count_nonzero(draws <= 0), np.count_nonzero(draws >= 0))
    p_value = np.nan if np.isnan(low) else min(1.0, 2 * (rarer_side + 1) / (len(draws) + 1))
    return Comparison(*map(float, (difference, low, high, p_value, score_a, score_b)))


@dataclass(frozen=True)
class _Triples:
    """The distinct (true, a, b) rows, on the host."""

    labels: Vocabulary
    codes: list[Array]
    counts: Array

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def merge(self, other: "_Triples") -> "_Triples":
        labels, (own, others) = join_labels([self.labels, other.labels])
        codes = [np.concatenate([own[a], others[b]]) for a, b in zip(self.codes, other.codes, strict=True)]
        return _distinct(labels, codes, np.concatenate([self.counts, other.counts]), HOST)


def _count_triples(batch: Batch) -> _Triples:
    batch.require_single_label()
    return _distinct(*code_columns(batch.columns, batch.backend), batch.weights, batch.backend)


def _distinct(labels: Vocabulary, codes: list[Array], weights: Array | None, backend: Backend) -> _Triples:
    size = len(labels)
    if size > MAX_COMPARED_CLASSES:
        raise ValueError(f"A comparison takes at most {MAX_COMPARED_CLASSES:,} classes. Group the rare ones.")
    keys, counts = map(to_host, label_counter(backend).cells(codes, weights, size))
    digits = [(keys // size**place % size).astype(np.int32) for place in (2, 1, 0)]
    return _Triples(labels, digits, counts.astype(np.float64))
