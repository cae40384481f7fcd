"""Every score as a function of the diagonal and the totals. Classes are on the last axis.

Leading axes hold resamples, so an interval runs the very formula that gave the score.
"""

import math
from typing import NamedTuple

from gpu_mte.arrays import Array, namespace


class Margins(NamedTuple):
    hits: Array
    true: Array
    predicted: Array


def fraction(name: str, margins: Margins, beta: float = 1.0) -> tuple[Array, Array]:
    """The numerator and denominator of "precision", "recall", "f-score" or "jaccard" for each class."""
    hits, true, predicted = margins
    if name == "precision" or (name == "f-score" and beta == 0):
        return hits, predicted
    if name == "recall" or (name == "f-score" and math.isinf(beta)):
        return hits, true
    if name == "jaccard":
        return hits, true + predicted - hits
    square = float(beta) ** 2
    return (1 + square) * hits, square * true + predicted


def divide(numerator: Array, denominator: Array, undefined: float = 0.0) -> Array:
    is_zero = denominator == 0
    return namespace(is_zero).where(is_zero, undefined, numerator / (denominator + is_zero))


def mean(scores: Array, weights: Array | None = None) -> Array:
    """The mean of the scores that are not NaN. It is unweighted where they have no weight at all."""
    xp = namespace(scores)
    is_known = ~xp.isnan(scores)
    scores = xp.where(is_known, scores, 0.0)
    plain = divide(scores.sum(axis=-1), is_known.sum(axis=-1), math.nan)
    if weights is None:
        return plain
    total = (weights * is_known).sum(axis=-1)
    return xp.where(total == 0, plain, divide((scores * weights).sum(axis=-1), total))


def accuracy(margins: Margins) -> Array:
    return margins.hits.sum(axis=-1) / margins.true.sum(axis=-1)


def balanced_accuracy(margins: Margins) -> Array:
    return mean(divide(margins.hits, margins.true, math.nan))


def matthews(margins: Margins) -> Array:
    hits, true, predicted = _shares(margins)
    covariance = hits.sum(axis=-1) - (true * predicted).sum(axis=-1)
    return divide(covariance, (_chance_of_miss(true, true) * _chance_of_miss(predicted, predicted)) ** 0.5)


def kappa(margins: Margins) -> Array:
    """NaN where chance alone would always agree."""
    hits, true, predicted = _shares(margins)
    return 1 - divide((true - hits).sum(axis=-1), _chance_of_miss(true, predicted), math.nan)


def chance_distance(true: Array, predicted: Array, power: int) -> float:
    """The mean of `|i - j| ** power`, for power 1 or 2, if rows and columns were independent. O(K)."""
    true, predicted = true / true.sum(), predicted / predicted.sum()
    if power == 1:  # The distance is the number of cuts that have i on one side and j on the other.
        below = [share.cumsum()[:-1] for share in (true, predicted)]
        above = [share[::-1].cumsum()[::-1][1:] for share in (true, predicted)]
        return float(below[0] @ above[1] + below[1] @ above[0])
    places = namespace(true).arange(len(true))
    centres = true @ places, predicted @ places
    spread = true @ (places - centres[0]) ** 2 + predicted @ (places - centres[1]) ** 2
    return float(spread + (centres[0] - centres[1]) ** 2)


def macro_gap(margins: Margins) -> Array:
    """Each class's term of `accuracy - macro F1`."""
    f1 = divide(*fraction("f-score", margins))
    share = (margins.true + margins.predicted) / (2 * margins.true.sum())
    return (f1 - f1.mean()) * (share - 1 / len(f1))


def _shares(margins: Margins) -> Margins:
    """Counts as shares, whose products cannot overflow. A sole class gets exactly 1 despite rounding."""
    true_total, predicted_total = (part.sum(axis=-1, keepdims=True) for part in margins[1:])
    return Margins(margins.hits / true_total, margins.true / true_total, margins.predicted / predicted_total)


def _chance_of_miss(first: Array, second: Array) -> Array:
    return (first * (1 - second)).sum(axis=-1)
