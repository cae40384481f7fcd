import itertools
import pickle
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics as reference

from gpu_mte import DataWarning, metrics
from gpu_mte.arrays import is_cupy, to_host
from gpu_mte.metrics import tune_decisions
from gpu_mte.metrics.probabilities import decisions as search
from tests.doubles import recording
from tests.metrics.parity import noisy_scores, placed

pytestmark = pytest.mark.filterwarnings("error")

SCORES = [
    ("f1", {"average": "macro"}, reference.f1_score),
    ("f1", {"average": "weighted"}, reference.f1_score),
    ("fbeta", {"average": "macro", "beta": 2}, reference.fbeta_score),
    ("jaccard", {"average": "macro"}, reference.jaccard_score),
    ("accuracy", {}, reference.accuracy_score),
    ("balanced_accuracy", {}, reference.balanced_accuracy_score),
    ("matthews_corrcoef", {}, reference.matthews_corrcoef),
    ("cohen_kappa", {}, reference.cohen_kappa_score),
]
BINARY_SCORES = [
    ("f1", {"average": "binary", "pos_label": 0}, reference.f1_score),
    ("precision", {"average": "binary"}, partial(reference.precision_score, zero_division=0)),
    ("recall", {"average": "binary"}, reference.recall_score),
]
NAMES = np.array(["ant", "bee", "cat"], dtype=object)
macro_f1 = partial(metrics.f1_score, average="macro", backend="numpy")


@pytest.mark.parametrize(("metric", "options", "function"), SCORES + BINARY_SCORES)
@pytest.mark.parametrize("weighted", [False, True])
def test_two_classes_get_the_best_of_all_thresholds(metric, options, function, weighted):
    true, proba = noisy_scores(200, 2)
    chance = proba[:, 1].round(1) ** 3  # With ties, zeros and ones.
    true[chance.argmin()], true[chance.argmax()] = 1, 0
    options = {**options, "sample_weight": np.arange(200) % 3 / 2 if weighted else None}
    best = max(function(true, chance > threshold, **options) for threshold in [-1, *np.unique(chance)])
    given = np.c_[1 - chance, chance] if "pos_label" in options else chance
    decisions = tune_decisions(true, given, metric, **options)
    assert function(true, decisions.predict(chance), **options) == pytest.approx(best) == decisions.score
    assert decisions.plain_score == pytest.approx(function(true, chance > 0.5, **options))
    inner = chance[(chance > 0) & (chance < 1)]
    np.testing.assert_array_equal(decisions.predict(np.c_[1 - inner, inner]), inner > decisions.threshold)


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e-3])
def test_a_threshold_is_found_among_tiny_probabilities(scale):
    true, chance = np.arange(40) >= 20, scale * np.arange(40)
    np.testing.assert_array_equal(tune_decisions(true, chance).predict(chance), true)


@pytest.mark.parametrize(("metric", "options", "function"), SCORES)
def test_three_classes_come_near_the_best_of_a_grid(metric, options, function):
    true, proba = noisy_scores(20_000, 3)
    proba = proba * [0.3, 1, 0.2]
    proba /= proba.sum(axis=1, keepdims=True)
    ours = partial(getattr(metrics, function.__name__), true, backend="numpy", **options)
    grid = itertools.product([1], np.geomspace(0.1, 2, 12), np.geomspace(0.5, 15, 12))
    best = max(ours((proba * weights).argmax(axis=1)) for weights in grid)
    decisions = tune_decisions(true, proba, metric, **options)
    predicted = decisions.predict(proba)
    np.testing.assert_array_equal(predicted, (proba * decisions.weights).argmax(axis=1))
    assert decisions.score == pytest.approx(function(true, predicted, **options))
    assert decisions.score > best - 0.003 > decisions.plain_score


@pytest.mark.parametrize("confidence", [0.02, 1, 30])
def test_the_gain_holds_on_new_rows_however_confident_the_model(confidence):
    (true, proba), (new_true, new_proba) = noisy_scores(10_000, 8), noisy_scores(50_000, 8, seed=1)
    proba, new_proba = (part**confidence / (part**confidence).sum(axis=1, keepdims=True) for part in (proba, new_proba))
    tuned = macro_f1(new_true, tune_decisions(true, proba).predict(new_proba))
    assert tuned > macro_f1(new_true, new_proba.argmax(axis=1)) + 0.02


def test_a_handful_of_rows_does_not_set_a_weight():
    true, proba = noisy_scores(3000, 4)
    true[true == 3] = 0
    weights = []
    for rows in ([0, 1, 2], np.argsort(proba[:, 3])[-60:-57], np.argsort(proba[:, 3])[:3]):
        labelled = true.copy()
        labelled[rows] = 3
        with pytest.warns(DataWarning, match=r"fewer than 10 rows of the classes \[3\], so they are not tuned"):
            weights.append(tune_decisions(labelled, proba).weights)
    assert [each[3] for each in weights] == [1, 1, 1]
    assert np.ptp(np.log(weights), axis=0).max() < 0.2


def test_small_classes_gain_on_new_rows():
    new_true, new_proba = noisy_scores(50_000, 10, seed=99)
    with pytest.warns(DataWarning):
        tuned = [tune_decisions(*noisy_scores(1000, 10, seed)).predict(new_proba) for seed in range(5)]
    assert min(macro_f1(new_true, each) for each in tuned) > macro_f1(new_true, new_proba.argmax(axis=1))


def test_decisions_that_cannot_be_bettered_are_left_alone():
    true = np.arange(90) % 3
    decisions = tune_decisions(true, np.eye(3)[true])
    assert (decisions.weights.tolist(), decisions.score, decisions.plain_score) == ([1, 1, 1], 1, 1)


def test_weights_count_as_rows():
    true, proba = noisy_scores(5000, 3)
    weights = np.array([1, 1, 6])[true]
    found = tune_decisions(true, proba, "accuracy", sample_weight=weights).weights
    np.testing.assert_allclose(found / found[0], [1, 1, 6], rtol=0.3)


def test_names_pickles_and_dask():
    codes, proba = noisy_scores(600, 3)
    expected = tune_decisions(codes, proba).predict(proba)
    frame = pd.DataFrame(proba, columns=NAMES)
    decisions = pickle.loads(pickle.dumps(tune_decisions(NAMES[codes], frame)))
    lazy = dd.from_pandas(frame[NAMES[::-1]], npartitions=3)
    for given in (proba, proba.tolist(), frame[NAMES[::-1]], pl.from_pandas(frame[NAMES[[1, 2, 0]]])):
        np.testing.assert_array_equal(decisions.predict(given), NAMES[expected])
    with dask.config.set(scheduler="sync"):
        for given in (lazy, da.from_array(proba, chunks=(250, 2))):
            np.testing.assert_array_equal(decisions.predict(given).compute(), NAMES[expected])
        partitioned = tune_decisions(NAMES[codes], lazy)
    assert partitioned.labels.tolist() == ["cat", "bee", "ant"]
    np.testing.assert_allclose(partitioned.weights[::-1], decisions.weights)
    assert decisions.predict(np.empty((0, 3))).tolist() == []
    numbered = pd.DataFrame(proba)
    np.testing.assert_array_equal(tune_decisions(codes, numbered[[2, 0, 1]]).predict(numbered), expected)


@pytest.mark.parametrize("average", ["binary", "macro"])
def test_a_lone_column_is_that_of_pos_label(average):
    codes, proba = noisy_scores(600, 2)
    true, chance = np.where(codes, "fraud", "ok"), pd.Series(proba[:, 1], name="fraud")
    decisions, numbered = (
        tune_decisions(true, chance, "f1", average, pos_label="fraud"),
        tune_decisions(codes, chance, "f1", average),
    )
    assert (decisions.threshold, decisions.score) == pytest.approx((numbered.threshold, numbered.score))
    np.testing.assert_array_equal(decisions.predict(chance) == "fraud", chance > decisions.threshold)
    with pytest.raises(ValueError, match="pos_label=Fraud is not a valid label"):
        tune_decisions(true, chance, "f1", average, pos_label="Fraud")


def test_columns_that_seem_to_be_of_other_classes_warn():
    codes, proba = noisy_scores(600, 2)
    true = np.where(codes, "fraud", "ok")
    with pytest.warns(DataWarning, match="probability of 'ok'.*pass pos_label='fraud'"):
        tune_decisions(true, proba[:, 1])
    for without_skill in (np.full(600, 0.1), np.random.default_rng(1).random(600)):
        tune_decisions(true, without_skill)
    decisions = tune_decisions(true, proba[:, 1], pos_label="fraud")
    with pytest.warns(DataWarning, match="named 'ok', but is read as the score of the class 'fraud'"):
        decisions.predict(pd.Series(proba[:, 0], name="ok"))
    with pytest.warns(DataWarning, match=r"read in the order \['ok', 'fraud'\]"):
        decisions.predict(pd.DataFrame(proba[:, ::-1], columns=["Fraud", "OK"]))
    with pytest.warns(UserWarning, match="pos_label is ignored"):
        tune_decisions(codes, proba, pos_label=0)


def test_a_class_without_rows_keeps_its_column():
    codes, proba = noisy_scores(900, 3)
    with pytest.warns(DataWarning, match=r"\['bee'\]"):
        decisions = tune_decisions(NAMES[codes[codes != 1]], proba[codes != 1], labels=NAMES)
    assert decisions.predict(np.eye(3)).tolist() == NAMES.tolist()


@pytest.mark.parametrize("backend", ["cupy", "cudf"], indirect=True)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_on_a_device(backend, n_classes):
    true, proba = noisy_scores(5000, n_classes)
    with recording() as ledger:
        decisions = tune_decisions(placed(true, backend), placed(proba, backend))
        predicted = decisions.predict(placed(proba, backend))
    assert max(ledger.copies) < len(true)
    assert is_cupy(predicted)
    assert b"cupy" not in pickle.dumps(decisions)
    np.testing.assert_array_equal(to_host(predicted), tune_decisions(true, proba).predict(proba))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda true, proba: tune_decisions(true, proba, average=None), "needs one score"),
        (lambda true, proba: tune_decisions(true, proba, "auc"), "metric must be one of"),
        (lambda true, proba: tune_decisions(true, proba, average="binary"), "Target is multiclass"),
        (lambda true, proba: tune_decisions(true, np.log(proba)), "less than 0"),
        (lambda true, proba: tune_decisions(np.eye(3)[true], proba), "one class a row"),
        (lambda true, proba: tune_decisions(0 * true, proba, labels=[0, 1, 2]), "only one class"),
        (lambda true, proba: tune_decisions(true, proba).predict(proba[:, :2]), "2 columns.*3 classes"),
        (lambda true, proba: tune_decisions(true, proba).predict([[np.nan, 0, 1]]), "missing scores"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*noisy_scores(300, 3))


def test_many_classes_score_no_more_cells_than_the_rows_warrant(monkeypatch):
    rng, sizes, score = np.random.default_rng(0), [], search.Metric.__call__
    true = np.arange(12_000) % 1000 % np.repeat([1000, 20], [400, 11_600])  # Twenty classes are large enough to tune.
    proba = rng.dirichlet(np.ones(1000), len(true))

    def counted(metric, margins, classes):
        sizes.append(margins.hits.size)
        return score(metric, margins, classes)

    monkeypatch.setattr(search.Metric, "__call__", counted)
    with pytest.warns(DataWarning, match="not tuned"):
        tune_decisions(true, proba, labels=np.arange(1000))
    assert len(sizes) > 20
    assert max(sizes) < 2 * len(true)
