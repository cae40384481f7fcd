"""`score_interval`, and groups there and in `compare_predictions`."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn import metrics as reference

from benchmarks import group_coverage
from gpu_mte import DataWarning
from gpu_mte.arrays import to_host
from gpu_mte.metrics import ConfusionMatrix, compare_predictions, score_interval
from tests.metrics.parity import noisy_labels, placed

pytestmark = pytest.mark.filterwarnings("error")

USERS = np.arange(60).repeat(50)
TRUE, OTHER = noisy_labels(3000, 3)
_rng = np.random.default_rng(1)
PREDICTED = np.where(_rng.random(3000) < _rng.uniform(0.2, 1, 60)[USERS], TRUE, _rng.integers(0, 3, 3000))


@pytest.mark.parametrize("average", ["macro", None])
def test_without_groups_it_is_the_matrixs_interval(average):
    expected = ConfusionMatrix().update(TRUE, PREDICTED).interval("f1", average, 0.9)
    np.testing.assert_allclose(score_interval(TRUE, PREDICTED, "f1", average, None, 0.9), expected)


@pytest.mark.parametrize(
    ("metric", "average", "function"),
    [
        ("f1", "macro", reference.f1_score),
        ("precision", None, reference.precision_score),
        ("recall", "weighted", reference.recall_score),
    ],
)
def test_the_width_is_that_of_leaving_out_each_group(metric, average, function):
    scores = np.array([function(TRUE[user != USERS], PREDICTED[user != USERS], average=average) for user in range(60)])
    expected = 2 * stats.t.ppf(0.975, 59) * np.sqrt(59 * scores.var(axis=0))
    low, high = score_interval(TRUE, PREDICTED, metric, average, USERS)
    np.testing.assert_allclose(high - low, expected, rtol=0.08)


def test_accuracies_are_compared_as_by_a_paired_t_test_of_the_groups():
    a, b = (np.bincount(USERS, each == TRUE) / 50 for each in (PREDICTED, OTHER))
    expected = stats.ttest_rel(a, b)
    result = compare_predictions(TRUE, PREDICTED, OTHER, "accuracy", groups=USERS, n_resamples=20_000)
    np.testing.assert_allclose([result.low, result.high], expected.confidence_interval(), atol=0.004)
    assert result.p_value == pytest.approx(expected.pvalue, rel=0.3)
    assert compare_predictions(TRUE, PREDICTED, OTHER, "accuracy").p_value < result.p_value / 10


@pytest.mark.parametrize("copies", [1, 20])
def test_copies_of_a_row_tell_no_more_than_the_row(copies):
    rows = np.arange(300).repeat(copies)
    for predicted in (OTHER, TRUE):
        expected = score_interval(TRUE[:300], predicted[:300], n_resamples=10_000)
        found = score_interval(TRUE[rows], predicted[rows], groups=rows, n_resamples=10_000)
        np.testing.assert_allclose(found, expected, atol=0.004)


@pytest.mark.parametrize("scale", [1e-6, 1000])
def test_with_groups_weights_need_not_be_counts(scale):
    found = score_interval(TRUE, PREDICTED, groups=USERS, sample_weight=np.full(3000, scale))
    np.testing.assert_allclose(found, score_interval(TRUE, PREDICTED, groups=USERS), atol=0.001)


def test_backends_and_row_order_do_not_matter(backend):
    rows = np.random.default_rng(0).permutation(3000)
    true, predicted, users = (placed(column[rows], backend) for column in (TRUE, PREDICTED, USERS * -(10**11) + 0.5))
    found = score_interval(true, predicted, "f1", None, users, backend=backend, n_resamples=100)
    expected = score_interval(TRUE, PREDICTED, "f1", None, -USERS, n_resamples=100)
    np.testing.assert_allclose([to_host(end) for end in found], expected)


def test_containers_and_partitions_do_not_matter():
    names = [f"user {user:02}" for user in USERS]
    expected = compare_predictions(TRUE, PREDICTED, OTHER, groups=USERS, n_resamples=100)
    frame = pd.DataFrame({"true": TRUE, "a": PREDICTED, "b": OTHER, "user": names}).sample(frac=1, random_state=0)
    lazy = dd.from_pandas(frame, npartitions=11, sort=False)
    with dask.config.set(scheduler="sync"):
        found = compare_predictions(lazy["true"], lazy["a"], lazy["b"], groups=lazy["user"], n_resamples=100)
    assert found == pytest.approx(expected)
    for groups in (names, pd.Categorical(names), pl.DataFrame({"user": names}), USERS.astype("M8[D]")):
        assert compare_predictions(TRUE, PREDICTED, OTHER, groups=groups, n_resamples=100) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (USERS // 10, "too few groups: 6"),
        (np.maximum(USERS, 30), "too few groups: 30, so unequal that they count as 4"),
        (np.where(TRUE == 2, -(USERS % 4), USERS), "too few groups for 1 of the classes"),
    ],
)
def test_too_few_groups_warn(groups, message):
    with pytest.warns(DataWarning, match=message):
        score_interval(TRUE, PREDICTED, groups=groups, n_resamples=20)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (USERS * 0, "only one group"),
        (USERS[1:], "'groups' has 2,999 rows"),
        (np.where(USERS, USERS, np.nan), "groups has 50 missing values"),
        (np.c_[USERS, USERS], "must be one column"),
        ("user", "must be one column"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        score_interval(TRUE, PREDICTED, groups=groups)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:groups has too few")
def test_coverage_and_false_alarms_by_simulation():
    case = "50 groups of 100 rows"
    assert 0.93 <= group_coverage.coverage(case, "macro F1", 800, 200) <= 0.97
    assert group_coverage.coverage(case, "macro F1", 100, 200, use_groups=False) < 0.7
    assert 0.03 <= group_coverage.false_alarms(case, "accuracy", 600, 200) <= 0.07
