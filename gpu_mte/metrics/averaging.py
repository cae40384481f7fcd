"""Scores by class and their averages, with scikit-learn's options and warnings."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte.arrays import Array
from gpu_mte.data.column import Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import warn
from gpu_mte.limits import require, require_option
from gpu_mte.metrics.counts import ClassCounts
from gpu_mte.metrics.formulas import Margins, divide, fraction, mean
from gpu_mte.metrics.inputs import brief_list, deliver
from gpu_mte.metrics.labels import ABSENT, pick, position_of

AVERAGES = (None, "binary", "micro", "macro", "weighted", "samples")
PRECISION_RECALL_F = ("precision", "recall", "f-score")

_LACKING = {
    "precision": "predicted",
    "recall": "true",
    "f-score": "true nor predicted",
    "jaccard": "true or predicted",
}


@dataclass(frozen=True)
class Averaging:
    """The options that all scores by class share. Making one checks them, before any row is read."""

    average: str | None
    listed: Column | None = None
    pos_label: Hashable = 1
    zero_division: str | float = "warn"
    beta: float = 1.0

    def __post_init__(self) -> None:
        require_option("average", self.average, AVERAGES)
        require(isinstance(self.beta, Real) and self.beta >= 0, "beta", "a number of at least 0", self.beta)
        zero = self.zero_division
        is_valid = isinstance(zero, str | Real) and (zero in ("warn", 0, 1) or zero != zero)
        require(is_valid, "zero_division", "'warn', 0, 1 or numpy.nan", zero)
        if self.average != "binary" and self.pos_label not in (None, 1):
            warn(
                f"Note that pos_label (set to {self.pos_label!r}) is ignored when average != 'binary' (got "
                f"{self.average!r}). You may use labels=[pos_label] to specify a single positive class."
            )

    def score(self, name: str, counts: ClassCounts, may_warn: bool = True) -> Any:
        """A float, or without an average an array on the labels' device."""
        if self.average == "samples":
            margins, row_weights = counts.by_row()
            # As in scikit-learn, a row of no weight has no labels, and so warns.
            margins = Margins(*(part * (row_weights > 0) for part in margins))
        else:
            margins, row_weights = self.margins(counts), None
        if may_warn and self.zero_division == "warn":
            self._warn_if_undefined(name, margins)
        score = self.apply(name, margins, row_weights)
        return deliver(score, counts.on_device) if self.average is None else float(score)

    def apply(self, name: str, margins: Margins, row_weights: Array | None = None) -> Array:
        """The score of classes that are already chosen. Leading axes are kept."""
        scores = divide(
            *self._fraction(name, margins), 0.0 if self.zero_division == "warn" else float(self.zero_division)
        )
        if self.average is None:
            return scores
        return mean(scores, margins.true if self.average == "weighted" else row_weights)

    def margins(self, counts: ClassCounts) -> Margins:
        if self.average != "binary":
            return counts.select(self.listed)
        positive = self.positive_class(counts.labels, counts.is_multilabel)
        return Margins(*(pick(part, positive) for part in counts.margins))

    def positive_class(self, labels: Vocabulary, is_multilabel: bool = False) -> Array:
        """The position of `pos_label`, as an array of one."""
        if is_multilabel or len(labels) > 2:
            options = [name for name in AVERAGES if name != "binary" and (is_multilabel or name != "samples")]
            kind = "multilabel-indicator" if is_multilabel else "multiclass"
            raise ValueError(f"Target is {kind} but average='binary'. Please choose another average, one of {options}.")
        position = position_of(self.pos_label, labels)
        if position == ABSENT and len(labels) == 2:
            raise ValueError(
                f"pos_label={self.pos_label!r} is not a valid label. Use one of {brief_list(labels.to_numpy())}."
            )
        return np.array([position])

    def _fraction(self, name: str, margins: Margins) -> tuple[Array, Array]:
        if self.average == "micro":
            margins = Margins(*(part.sum(axis=-1, keepdims=True) for part in margins))
        return fraction(name, margins, self.beta)

    def _warn_if_undefined(self, name: str, margins: Margins) -> None:
        if name == "f-score" and self.beta in (0, math.inf):  # It is precision or recall, which warn alone.
            return
        denominator = self._fraction(name, margins)[1]
        if denominator.all():
            return
        scored, lacking = ("samples", "labels") if self.average == "samples" else ("labels", "samples")
        where = "due to" if len(denominator) == 1 else f"in {scored} with"
        warn(
            f"{name.capitalize()} is ill-defined and being set to 0.0 {where} no {_LACKING[name]} {lacking}. "
            "Use `zero_division` parameter to control this behavior.",
            UndefinedMetricWarning,
        )
