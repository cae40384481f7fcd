"""Intervals from the distinct cells, at a cost that does not depend on the number of rows.

Each resample gives a cell of n rows a Gamma(n) weight, which is the Bayesian bootstrap of the rows.
It also gets one more row, in turn a hit and a miss. Without that row a class with no errors would seem
certain; with it, the interval of a proportion is the mid-p binomial one, and the comparison of two
accuracies is McNemar's mid-p test. With groups, `units.py` gives each whole group one weight instead.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array
from sklearn.utils import check_random_state

from gpu_mte.arrays import Array, namespace
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import MemoryLimitError, warn
from gpu_mte.limits import require, require_host_memory, require_option
from gpu_mte.metrics import formulas
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.inputs import Labels, deliver, summarise
from gpu_mte.metrics.labels import ABSENT, pick, positions_of, read_labels
from gpu_mte.metrics.units import Cells, Groups, Units, count_cells

Bounds: TypeAlias = tuple[float, float] | tuple[Array, Array]
Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None

_BY_CLASS = {"precision": "precision", "recall": "recall", "f1": "f-score", "fbeta": "f-score", "jaccard": "jaccard"}
_OVERALL = {
    "accuracy": formulas.accuracy,
    "balanced_accuracy": formulas.balanced_accuracy,
    "matthews_corrcoef": formulas.matthews,
    "cohen_kappa": formulas.kappa,
}
_SIGNED = ("matthews_corrcoef", "cohen_kappa")
METRICS = (*_BY_CLASS, *_OVERALL)

MAX_DRAWS = 10**10
"""Resamples times cells, which is minutes of work."""
MAX_KEPT_SCORES = 2**28
"""Resamples times scores, all of which are kept until their quantiles are taken: 2.1 GB."""

_FEWEST_RESAMPLES, _MOST_RESAMPLES = 200, 4000
_AFFORDABLE_DRAWS = 2 * 10**7
_DRAWS_AT_ONCE = 2**20
_FEWEST_ROWS = 3


def score_interval(
    y_true: Labels,
    y_pred: Labels,
    metric: str = "f1",
    average: str | None = "macro",
    groups: ArrayLike | None = None,
    level: float = 0.95,
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    beta: float = 1.0,
    sample_weight: ArrayLike | None = None,
    n_resamples: int | None = None,
    random_state: Seed = 0,
    backend: str = "auto",
) -> Bounds:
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
    return interval(scorer, sampling, cells)


def interval(metric: Metric, sampling: Sampling, cells: Cells) -> Bounds:
    ((estimate, draws),) = resample(
        metric, cells, [metric.classes(cells.labels, np.arange(len(cells.labels)))], sampling
    )
    low, high = sampling.bounds(draws, estimate)
    return (deliver(low, cells.on_device), deliver(high, cells.on_device)) if low.ndim else (float(low), float(high))


class Comparison(NamedTuple):
    """`difference` is `score_a - score_b`, with the interval `low` to `high`. `p_value` is two-sided."""

    difference: float
    low: float
    high: float
    p_value: float
    score_a: float
    score_b: float


def compare_predictions(
    y_true: Labels,
    pred_a: Labels,
    pred_b: Labels,
    metric: str = "f1",
    average: str = "macro",
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = 1,
    beta: float = 1.0,
    sample_weight: ArrayLike | None = None,
    level: float = 0.95,
    n_resamples: int | None = None,
    random_state: Seed = 0,
    backend: str = "auto",
    groups: ArrayLike | None = None,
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
    if scorer.average is None:
        raise ValueError("A comparison needs one score. Choose an average, or one class with labels=[label].")
    sampling = Sampling(level, n_resamples, random_state)
    targets = {"y_true": y_true, "pred_a": pred_a, "pred_b": pred_b}
    cells = summarise(count_cells, targets, sample_weight, backend, groups)

    true, *predictions = cells.codes
    classes = [scorer.classes(cells.labels, np.union1d(true, predicted)) for predicted in predictions]
    (score_a, draws_a), (score_b, draws_b) = resample(scorer, cells, classes, sampling)
    difference, draws = score_a - score_b, draws_a - draws_b
    low, high = sampling.bounds(draws, difference)
    rarer_side = min(np.count_nonzero(draws <= 0), np.count_nonzero(draws >= 0))
    p_value = np.nan if np.isnan(low) else min(1.0, 2 * (rarer_side + 1) / (len(draws) + 1))
    return Comparison(*map(float, (difference, low, high, p_value, score_a, score_b)))


@dataclass(frozen=True)
class Metric:
    name: str
    averaging: Averaging

    def __post_init__(self) -> None:
        require_option("metric", self.name, METRICS)
        require_option("average", self.averaging.average, (None, "binary", "micro", "macro", "weighted"))
        if self.name != "fbeta" and self.averaging.beta != 1:
            raise ValueError(f"beta is for the metric 'fbeta', not {self.name!r}.")

    @property
    def average(self) -> str | None:
        """How the classes are weighed, also by the scores that take no `average`."""
        if self.name in _BY_CLASS:
            return self.averaging.average
        return "macro" if self.name == "balanced_accuracy" else "micro"

    @property
    def side(self) -> int:
        """Which column gives a row the class that it counts toward: 0 for the truth, 1 for the prediction."""
        return int(self.name == "precision")

    def class_weights(self, classes: Array, n_classes: int) -> Array | None:
        """How much each class counts, as a column if each has its own score. None if every row counts alike."""
        is_scored = np.bincount(classes[classes != ABSENT], minlength=n_classes) > 0
        return {None: is_scored[:, None], "binary": is_scored, "macro": is_scored}.get(self.average)

    def classes(self, labels: Vocabulary, present: Array) -> Array:
        """The positions of the classes that are scored."""
        if self.average == "binary":
            return self.averaging.positive_class(labels)
        if self.name in _BY_CLASS and self.averaging.listed is not None:
            return positions_of(self.averaging.listed, labels)
        return present

    def __call__(self, margins: Margins, classes: Array) -> Array:
        if self.name in _OVERALL:
            return _OVERALL[self.name](margins)
        classes = namespace(margins.hits).asarray(classes)
        return self.averaging.apply(_BY_CLASS[self.name], Margins(*(pick(part, classes) for part in margins)))


@dataclass(frozen=True)
class Sampling:
    level: float
    n_resamples: int | None
    random_state: Any

    def __post_init__(self) -> None:
        level, count = self.level, self.n_resamples
        require(isinstance(level, Real) and 0 < level < 1, "level", "between 0 and 1, such as 0.95", level)
        is_enough = count is None or (isinstance(count, Integral) and count >= 20)
        require(is_enough, "n_resamples", "a whole number of at least 20", count)

    def count(self, cost: int, n_classes: int, n_scores: int) -> int:
        """The number of resamples, each of which draws `cost` weights and gives `n_scores` scores."""
        affordable = int(np.clip(_AFFORDABLE_DRAWS // cost, _FEWEST_RESAMPLES, _MOST_RESAMPLES))
        count = int(self.n_resamples or affordable - affordable % 2)
        what = f"n_resamples={count:,}" + (f" of {n_scores:,} scores each" if n_scores > 2 else "")
        remedy = "Take fewer resamples" + (", or score fewer classes with labels=." if n_scores > 2 else ".")
        most = max(MAX_DRAWS // max(cost, n_classes), _FEWEST_RESAMPLES)
        if count > most:
            raise ValueError(f"{what} is too many: the limit for these rows is {most:,}. {remedy}")
        if count * n_scores > MAX_KEPT_SCORES:
            raise MemoryLimitError(f"{what} would keep more than the limit of {MAX_KEPT_SCORES:,} scores. {remedy}")
        require_host_memory(24 * count * n_scores, what, remedy)  # The draws, and two copies on the way.
        return count

    def generator(self) -> np.random.Generator:
        if isinstance(self.random_state, np.random.Generator):
            return self.random_state
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))

    def bounds(self, draws: Array, estimate: Array) -> tuple[Array, Array]:
        """The central interval of the draws on axis 0, widened if need be to hold the estimate."""
        tail = (1 - self.level) / 2
        # These quantiles leave the right share outside on average, however few the draws.
        low, high = np.quantile(draws, [tail, 1 - tail], axis=0, method="weibull")
        return np.minimum(low, estimate), np.maximum(high, estimate)


def resample(metric: Metric, cells: Cells, classes: list[Array], sampling: Sampling) -> list[tuple[Array, Array]]:
    """Each prediction's score over its `classes`, and its draws. Of two, the extra row favours each in turn."""
    n_classes, class_weights = len(cells.labels), metric.class_weights(classes[0], len(cells.labels))
    units = Units(cells) if cells.groups is None else Groups(cells, len(cells.groups), class_weights, metric.side)
    true, *predictions = units.codes
    n_resamples = sampling.count(units.cost, n_classes, len(classes[0] if metric.average is None else predictions))
    models = [_margin_sums(true, predicted, n_classes) for predicted in predictions]
    observed = [Margins(*(sums @ units.counts for sums in model)) for model in models]
    if metric.average == "macro" and (pick(observed[0].true, classes[0]) < _FEWEST_ROWS * units.row_weight).any():
        warn(
            f"Some classes have fewer than {_FEWEST_ROWS} true rows, so the interval of an average by class "
            "may miss far more often than its level says. Group the rare classes, or use a weighted average."
        )
    rng, chances = sampling.generator(), _extra_row_chances(metric, observed[0], classes[0])
    drawn: list[list[Array]] = [[] for _ in models]
    plain_sums = [0.0 for _ in models]
    step = max(1, _DRAWS_AT_ONCE // max(units.cost, n_classes))
    for numbers in np.split(np.arange(n_resamples), range(step, n_resamples, step)):
        weights = units.draw(rng, len(numbers))
        extra = _ExtraRow(metric, chances, units.design_effect, len(numbers), rng)
        for side, model in enumerate(models):
            margins = Margins(*((sums @ weights).T for sums in model))
            if metric.average == "macro":
                plain_sums[side] += metric(margins, classes[side]).sum()
            extra.add_to(margins, is_hit=(numbers + side) % 2 == 0)
            drawn[side].append(metric(margins, classes[side]))

    widening = units.widening(rng, n_resamples) if isinstance(units, Groups) else None
    results = []
    for margins, scored, plain_sum in zip(observed, classes, plain_sums, strict=True):
        estimate, draws = metric(margins, scored), np.concatenate(drawn.pop(0))
        if widening is not None:
            centre = draws.mean(axis=0)
            draws = centre + (draws - centre) * (pick(widening, scored) if metric.average is None else widening)
        if metric.average == "macro":
            # Small classes bias a mean of ratios, and averaging many shrinks the spread but not the bias.
            # It enters once between the truth and the sample, and again between the sample and the draws.
            draws = draws - 2 * (plain_sum / n_resamples - estimate)
        results.append((estimate, draws.clip(-1 if metric.name in _SIGNED else 0, 1, out=draws)))
    return results


def _margin_sums(true: Array, predicted: Array, n_classes: int) -> list[csc_array]:
    """Shape (classes, cells) each: the sums that turn weights of cells into margins."""
    starts, ones = np.arange(len(true) + 1, dtype=true.dtype), np.ones(len(true), dtype=bool)
    parts = (true == predicted, true), (ones, true), (ones, predicted)
    return [csc_array((flags, classes, starts), shape=(n_classes, len(true))) for flags, classes in parts]


def _extra_row_chances(metric: Metric, observed: Margins, classes: Array) -> Array:
    """How likely the extra row is to fall in each class: by the class's share of the score's variance."""
    sizes = observed.predicted if metric.side else observed.true
    if metric.average == "macro":
        sizes = formulas.divide(1, sizes)
    chances = np.zeros(len(sizes))
    scored = classes[classes >= 0]
    chances[scored] = sizes[scored] if sizes[scored].any() else 1
    return formulas.divide(chances, chances.sum(), 1 / len(sizes))


class _ExtraRow:
    """One more row for each resample; or, where each class has its own interval, one more in each class."""

    def __init__(self, metric: Metric, chances: Array, effects: Array, count: int, rng: np.random.Generator) -> None:
        weights, n_classes = rng.standard_exponential((count, 1)), len(chances)
        own = rng.choice(n_classes, (count, 1), p=chances)
        self._other = (own + rng.integers(1, max(n_classes, 2), (count, 1))) % n_classes
        self._metric, self._own = metric, np.arange(n_classes) if metric.average is None else own
        self._weights = weights * effects[self._own]

    def add_to(self, margins: Margins, is_hit: Array) -> None:
        hits, own, opposite = (margins.hits, margins.predicted, margins.true) if self._metric.side else margins
        resamples, gained = np.arange(len(is_hit))[:, None], self._weights * is_hit[:, None]
        own[resamples, self._own] += self._weights
        hits[resamples, self._own] += gained
        opposite[resamples, self._own] += gained
        if self._metric.average is not None:
            opposite[resamples, self._other] += self._weights - gained
