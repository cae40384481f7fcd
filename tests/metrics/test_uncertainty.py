import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import metrics as reference

from benchmarks import coverage
from gpu_mte.metrics import ConfusionMatrix, compare_predictions
from tests.metrics.parity import noisy_labels, placed

SCORES = [
    ("accuracy", {}, reference.accuracy_score),
    ("balanced_accuracy", {}, reference.balanced_accuracy_score),
    ("matthews_corrcoef", {}, reference.matthews_corrcoef),
    ("cohen_kappa", {}, reference.cohen_kappa_score),
    ("precision", {"average": "macro"}, reference.precision_score),
    ("recall", {"average": "weighted"}, reference.recall_score),
    ("f1", {"average": "macro"}, reference.f1_score),
    ("f1", {"average": None}, reference.f1_score),
    ("fbeta", {"average": "macro", "beta": 3}, reference.fbeta_score),
    ("jaccard", {"average": "micro"}, reference.jaccard_score),
]


@pytest.mark.parametrize(("metric", "options", "function"), SCORES)
def test_large_samples_give_the_delta_methods_interval(metric, options, function):
    counts = np.array([9000, 800, 300, 500, 2500, 100, 200, 150, 600.0])
    true, predicted = np.divmod(np.arange(9), 3)
    score = function(true, predicted, sample_weight=counts, **options)
    slopes = np.array([function(true, predicted, sample_weight=counts + step, **options) for step in np.eye(9)])
    margin = 1.96 * np.sqrt(counts @ (slopes - score) ** 2)
    low, high = ConfusionMatrix().update(true, predicted, counts).interval(metric, **options)
    np.testing.assert_allclose([score - low, high - score], [margin, margin], rtol=0.12)


@pytest.mark.parametrize(("hits", "rows"), [(20, 20), (19, 20), (3, 10)])
def test_proportions_get_the_mid_p_interval(hits, rows):
    def below(p):
        return stats.binom.cdf(hits - 1, rows, p) + stats.binom.pmf(hits, rows, p) / 2

    low = optimize.brentq(lambda p: below(p) - 0.95, 0, 1)
    high = optimize.brentq(lambda p: below(p) - 0.05, 0, 1) if hits < rows else 1
    options = {"level": 0.9, "n_resamples": 40_000}
    same, mixed = [1] * rows + [0] * 50, [1] * hits + [0] * (rows - hits + 50)
    found = [
        ConfusionMatrix().update(same, mixed, same).interval("accuracy", **options),
        ConfusionMatrix().update(same, mixed).interval("recall", "binary", **options),
        [ends[1] for ends in ConfusionMatrix().update(mixed, same).interval("precision", None, **options)],
    ]
    np.testing.assert_allclose(found, [(low, high)] * 3, atol=0.005)


def test_weights_count_as_rows_and_batches_do_not_matter():
    true, predicted = noisy_labels(200, 4)
    repeated = ConfusionMatrix()
    for _ in range(3):
        repeated.update(true[::-1], predicted[::-1])
    weighted = ConfusionMatrix().update(true, predicted, np.full(200, 3.0))
    assert weighted.interval() == repeated.interval() != repeated.interval(random_state=1)
    low, high = ConfusionMatrix().update(true, predicted, np.full(200, 10**12)).interval()
    assert 0 < high - low < 1e-6


def test_intervals_follow_the_listed_labels():
    true, predicted = noisy_labels(2000, 4)
    low, high = ConfusionMatrix([3, 0]).update(true, predicted).interval("recall", None)
    recall = reference.recall_score(true, predicted, labels=[3, 0], average=None)
    np.testing.assert_allclose((low + high) / 2, recall, atol=0.005)


def test_tiny_classes_warn():
    matrix = ConfusionMatrix().update(*noisy_labels(600, 300))
    with pytest.warns(UserWarning, match="fewer than 3 true rows"):
        low, high = matrix.interval(n_resamples=50)
    assert low <= matrix.f1() <= high


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"metric": "auc"}, 1, "metric must be one of"),
        ({"average": "samples"}, 1, "average must be one of"),
        ({"level": 95}, 1, "level must be"),
        ({"n_resamples": 3}, 1, "n_resamples must be"),
        ({"beta": 2}, 1, "'fbeta'"),
        ({}, 0.25, "effective number of rows"),
    ],
)
def test_bad_options_are_named(options, weight, message):
    rows, weights = [0, 1, 1, 0], [weight] * 4
    with pytest.raises(ValueError, match=message):
        ConfusionMatrix().update(rows, rows, weights).interval(**options)
    with pytest.raises(ValueError, match=message):
        compare_predictions(rows, rows, rows, sample_weight=weights, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some classes have fewer")
@pytest.mark.parametrize("case", ["90:9:1, 2,000 rows", "99% right, 3 classes, 300 rows"])
def test_coverage_by_simulation(case):
    assert 0.93 <= coverage.coverage(case, "macro F1", 1000, 400) <= 0.97


def test_false_alarms_by_simulation():
    assert 0.03 <= coverage.false_alarms("equal scores from opposite errors, 500 rows", "macro F1", 800, 400) <= 0.07


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("metric", "options", "function"), [row for row in SCORES if None not in row[1].values()])
def test_the_difference_is_that_of_the_functions(backend, metric, options, function):
    true, a = noisy_labels(400, 4)
    b = np.where(np.arange(400) % 3, a, 7)  # Only this model names class 7.
    result = compare_predictions(*(placed(column, backend) for column in (true, a, b)), metric, **options)
    expected = function(true, a, **options), function(true, b, **options)
    assert (result.score_a, result.score_b) == pytest.approx(expected)
    assert result.difference == pytest.approx(expected[0] - expected[1])
    assert 0 < result.low < result.difference < result.high
    assert result.p_value < 0.001


@pytest.mark.parametrize(("only_a", "only_b"), [(3, 0), (4, 12), (30, 22), (0, 0)])
def test_accuracies_are_compared_by_mcnemars_mid_p(only_a, only_b):
    weights = [only_a, only_b, 500, 80]
    result = compare_predictions(
        ["y"] * 4, list("ynyn"), list("nyyn"), "accuracy", sample_weight=weights, n_resamples=40_000
    )
    discordant = stats.binom(only_a + only_b, 0.5)
    fewer = min(only_a, only_b)
    assert result.p_value == pytest.approx(2 * discordant.cdf(fewer) - discordant.pmf(fewer), abs=0.008)
    assert (result.low <= 0 <= result.high) == (result.p_value > 0.05)


def test_a_comparison_needs_an_average():
    with pytest.raises(ValueError, match="needs one score"):
        compare_predictions([0, 1], [0, 1], [1, 1], average=None)
