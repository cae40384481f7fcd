"""The extremes, and a new statistic. `test_against_oracle.py` checks every formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Expanding, TargetEncoder
from gpu_mte.encoding.accumulators import SPREAD
from gpu_mte.encoding.statistics import STATISTICS, TargetStatistic


def test_extremes_are_not_smoothed_and_fall_back_on_the_prior(backend):
    encoder = TargetEncoder(stats=["min", "max"], smooth=100, backend=backend)
    encoder.fit(list("aaab"), 1e15 + np.array([1, 5, 9, 3]), sample_weight=[1, 1, 0, 1])
    assert_allclose(encoder.transform(["a", "b", "new"]) - 1e15, [[1, 5], [3, 3], [3, 3]])


def test_extremes_do_not_fade(backend):
    encoder = TargetEncoder(stats="max", cv=Expanding(half_life=1), prior=0, backend=backend)
    assert_allclose(encoder.fit_transform(list("aba"), [9.0, 2, 1], time=[0, 1, 5000]).ravel(), [0, 0, 9])
    assert_allclose(encoder.transform(["a", "b"]).ravel(), [9, 2])


def test_extremes_follow_a_lone_class_that_turns_out_negative():
    encoder = TargetEncoder(stats=["min", "max"]).partial_fit(["a"], ["no"]).partial_fit(["b", "b"], ["yes", "no"])
    assert_allclose(encoder.transform(["a", "b"]), [[0, 0], [0, 1]])


def test_extremes_of_classes_are_refused():
    with pytest.raises(ValueError, match=r"'min' need numbers, but target 'y' is multiclass"):
        TargetEncoder(stats="min").fit(list("aab"), list("pqr"))


def test_a_declared_statistic_works_in_folds_batches_and_one_row(monkeypatch):
    def formula(evidence, toward):
        return np.where(evidence.rows.n > 0, evidence.rows.parts[SPREAD], toward)

    squares = TargetStatistic(
        "squares", formula, lambda base: 0 * base.prior, is_location=False, accumulators=(SPREAD,)
    )
    monkeypatch.setitem(STATISTICS, "squares", squares)
    encoder = TargetEncoder(stats="squares", cv=2, shuffle=False)
    assert_allclose(encoder.fit_transform(list("aaaa"), [0.0, 2, 1, 5]).ravel(), [8, 8, 2, 2])
    assert encoder.partial_fit(["a"], [2.0]).transform_one({0: "a"}) == {"x0_squares": pytest.approx(14)}
