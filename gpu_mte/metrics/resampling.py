"""Intervals from the distinct cells, at a cost that does not depend on the number of rows.

Each resample gives a cell of n rows a Gamma(n) weight, which is the Bayesian bootstrap of the rows.
It also gets one more row, in turn a hit and a miss. Without that row a class with no errors would seem
certain; with it, the interval of a proportion is the mid-p binomial one, and the comparison of two
accuracies is McNemar's mid-p test. With groups, `units.py` gives each whole group one weight instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.sparse import csc_array
from sklearn.utils import check_random_state

from gpu_mte.arrays import Array
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import MemoryLimitError, warn
from gpu_mte.limits import require_host_memory
from gpu_mte.metrics import formulas
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.checks import require_option
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.labels import ABSENT, pick, positions_of
from gpu_mte.metrics.units import Units

_BY_CLASS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "f-score",
    "fbeta": "f-score",
    "jaccard": "jaccard",
}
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
    def is_per_class(self) -> bool:
        return self.name in _BY_CLASS and self.averaging.average is None

    @property
    def weighs_classes_equally(self) -> bool:
        return self.name == "balanced_accuracy" or (self.name in _BY_CLASS and self.averaging.average == "macro")

    @property
    def side(self) -> int:
        """Which column gives a row the class that it counts toward: 0 for the truth, 1 for the prediction."""
        return int(self.name == "precision")

    def emphasis(self, classes: Array, n_classes: int) -> Array | None:
        """How much each class counts, as a column if each has its own score. None if every row counts alike."""
        is_scored = np.bincount(classes[classes != ABSENT], minlength=n_classes) > 0
        if self.is_per_class:
            return is_scored[:, None]
        is_binary = self.name in _BY_CLASS and self.averaging.average == "binary"
        return is_scored if is_binary or self.weighs_classes_equally else None

    def classes(self, labels: Vocabulary, present: Array) -> Array:
        """The positions of the classes that are scored."""
        if self.name in _BY_CLASS and self.averaging.average == "binary":
            return self.averaging.positive_class(labels)
        if self.name in _BY_CLASS and self.averaging.listed is not None:
            return positions_of(self.averaging.listed, labels)
        return present

    def __call__(self, margins: Margins, classes: Array) -> Array:
        if self.name in _OVERALL:
            return _OVERALL[self.name](margins)
        return self.averaging.apply(_BY_CLASS[self.name], Margins(*(pick(part, classes) for part in margins)))


@dataclass(frozen=True)
class Sampling:
    level: float
    n_resamples: int | None
    random_state: Any

    def __post_init__(self) -> None:
        if not isinstance(self.level, Real) or not 0 < self.level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, got {self.level!r}.")
        if self.n_resamples is not None and (not isinstance(self.n_resamples, Integral) or self.n_resamples < 20):
            raise ValueError(f"n_resamples must be a whole number of at least 20, got {self.n_resamples!r}.")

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


class _Model:
    """One column of predictions: the sums that turn weights of cells into its margins."""

    def __init__(self, true: Array, predicted: Array, counts: Array, n_classes: int) -> None:
        shape, starts = (n_classes, len(counts)), np.arange(len(counts) + 1, dtype=true.dtype)
        ones, is_hit = np.ones(len(counts), dtype=bool), true == predicted
        parts = (is_hit, true), (ones, true), (ones, predicted)
        self._sums = [csc_array((flags, classes, starts), shape=shape) for flags, classes in parts]
        self.observed = self.margins(counts)

    def margins(self, weights: Array) -> Margins:
        """`weights` has shape (cells,) or (cells, resamples)."""
        return Margins(*((sums @ weights).T for sums in self._sums))


def resample(
    metric: Metric, units: Units, labels: Vocabulary, classes: list[Array], sampling: Sampling
) -> list[tuple[Array, Array]]:
    """Each prediction's score over its `classes`, and its draws. Of two, the extra row favours each in turn."""
    true, *predictions = units.codes
    n_scores = len(classes[0]) if metric.is_per_class else len(predictions)
    n_resamples = sampling.count(units.cost, len(labels), n_scores)
    emphasis = metric.emphasis(classes[0], len(labels))
    units.check(emphasis, metric.side)
    models = [_Model(true, predicted, units.counts, len(labels)) for predicted in predictions]
    if (
        metric.weighs_classes_equally
        and (pick(models[0].observed.true, classes[0]) < _FEWEST_ROWS * units.row_weight).any()
    ):
        warn(
            f"Some classes have fewer than {_FEWEST_ROWS} true rows, so the interval of an average by class "
            "may miss far more often than its level says. Group the rare classes, or use a weighted average."
        )
    rng = sampling.generator()
    chances, worth = _chances(metric, models[0].observed, classes[0]), units.worth(len(labels), metric.side)
    drawn: list[list[Array]] = [[] for _ in models]
    plain_sums = [0.0 for _ in models]
    for numbers in _blocks(n_resamples, max(units.cost, len(chances))):
        weights = units.draw(rng, len(numbers))
        extra = _ExtraRow(metric, chances, worth, len(numbers), rng)
        for side, model in enumerate(models):
            margins = model.margins(weights)
            if metric.weighs_classes_equally:
                plain_sums[side] += metric(margins, classes[side]).sum()
            extra.add_to(margins, is_hit=(numbers + side) % 2 == 0)
            drawn[side].append(metric(margins, classes[side]))

    stretch = units.stretch(rng, n_resamples, emphasis, metric.side)
    results = []
    for model, scored, plain_sum in zip(models, classes, plain_sums, strict=True):
        estimate, draws = metric(model.observed, scored), np.concatenate(drawn.pop(0))
        if stretch is not None:
            centre = draws.mean(axis=0)
            draws = centre + (draws - centre) * (pick(stretch, scored) if metric.is_per_class else stretch)
        if metric.weighs_classes_equally:
            # Small classes bias a mean of ratios, and averaging many shrinks the spread but not the bias.
            # It enters once between the truth and the sample, and again between the sample and the draws.
            draws = draws - 2 * (plain_sum / n_resamples - estimate)
        results.append((estimate, draws.clip(-1 if metric.name in _SIGNED else 0, 1, out=draws)))
    return results


def _blocks(n_resamples: int, width: int) -> Iterator[Array]:
    step = max(1, _DRAWS_AT_ONCE // width)
    return (np.arange(start, min(start + step, n_resamples)) for start in range(0, n_resamples, step))


def _chances(metric: Metric, observed: Margins, classes: Array) -> Array:
    """How likely the extra row is to fall in each class: by the class's share of the score's variance."""
    sizes = (observed.predicted if metric.name == "precision" else observed.true).astype(float)
    if metric.weighs_classes_equally:
        sizes = formulas.divide(np.ones(len(sizes)), sizes)
    chances = np.zeros(len(sizes))
    scored = classes[classes >= 0]
    chances[scored] = sizes[scored] if sizes[scored].any() else 1
    return chances / chances.sum() if chances.any() else np.full(len(sizes), 1 / len(sizes))


class _ExtraRow:
    """One more row for each resample; or, where each class has its own interval, one more in each class."""

    def __init__(
        self, metric: Metric, chances: Array, worth: Array, n_resamples: int, rng: np.random.Generator
    ) -> None:
        self._is_precision, self._is_per_class = metric.name == "precision", metric.is_per_class
        weights = rng.standard_exponential(n_resamples)
        n_classes = len(chances)
        self._class = rng.choice(n_classes, n_resamples, p=chances)
        self._other = (self._class + rng.integers(1, max(n_classes, 2), n_resamples)) % n_classes
        self._weights = weights[:, None] * worth if self._is_per_class else weights * worth[self._class]

    def add_to(self, margins: Margins, is_hit: Array) -> None:
        hits, own, opposite = margins
        if self._is_precision:
            own, opposite = opposite, own
        gained = self._weights * (is_hit[:, None] if self._is_per_class else is_hit)
        if self._is_per_class:
            own += self._weights
            hits += gained
            opposite += gained
            return
        resamples = np.arange(len(is_hit))
        own[resamples, self._class] += self._weights
        hits[resamples, self._class] += gained
        opposite[resamples, np.where(is_hit, self._class, self._other)] += self._weights
