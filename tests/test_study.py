import tracemalloc
from typing import ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, PredefinedSplit, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gpu_mte import JointEncoder, TableEncoder, TargetEncoder, compare_encodings
from gpu_mte.study import StudyData

NAMES = ["label", "one-hot", "frequency", "mean", "smoothed", "k-fold", "expanding", "defaults", "joint", "table"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 40, 1500)
    X = pd.DataFrame({"shop": pd.Series(shop).map("s{}".format).mask(shop == 0), "visit": rng.integers(0, 900, 1500)})
    X["size"] = rng.normal(size=1500)
    return X, rng.normal(size=40)[shop] + X["size"].rename(None) + rng.normal(size=1500)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_the_gap_exposes_in_sample_means(table, n_classes):
    X, y = table
    model = (HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor)(max_iter=15, max_depth=3)
    y = pd.qcut(y, n_classes) if n_classes else y
    study = compare_encodings(X, y, model=model, encodings=None if n_classes == 2 else NAMES[3:], verbose=False)
    scores = study.scores.set_index("encoding")
    assert list(scores.index) == (NAMES if n_classes == 2 else NAMES[3:])
    assert scores.loc["mean", "gap"] > 2 * scores.loc["k-fold", "gap"]
    assert scores.loc["defaults", "score"] > scores.loc["mean", "score"]
    assert scores["rounds"].between(1, 15).all()
    assert ("macro_f1" in scores) == bool(n_classes)
    lines = study.plot(Figure().subplots()).get_lines()
    assert [line.get_label() for line in lines] == list(scores.index)
    assert_allclose([line.get_ydata()[-1] for line in lines], scores["score"])


def test_scores_equal_scikit_learns_cross_validation(table):
    X, y = table[0][["shop"]], np.digitize(table[1], [-1, 1])
    scoring = {"score": "neg_log_loss", "accuracy": "accuracy", "macro_f1": "f1_macro"}
    cv = StratifiedKFold(3, shuffle=True, random_state=0)
    expected = cross_validate(make_pipeline(TargetEncoder(), LogisticRegression()), X, y, cv=cv, scoring=scoring)
    study = compare_encodings(pl.from_pandas(X), y, encodings=["defaults"], model=LogisticRegression(), verbose=False)
    for name in scoring:
        assert_allclose(study.scores[name], expected[f"test_{name}"].mean(), rtol=1e-6)
    assert_allclose(study.scores["score_std"], expected["test_score"].std(ddof=1), rtol=1e-4)


def test_the_joint_and_table_encoders_get_the_numbers_that_they_take(table):
    X, y = table
    sloped = JointEncoder(numeric=["size"])
    encodings = ["joint", "table", ("sloped", sloped)]
    scores = compare_encodings(X, y, encodings=encodings, model=Ridge(), verbose=False).scores.set_index("encoding")
    expected = cross_validate(make_pipeline(TableEncoder(), Ridge()), X, y, cv=KFold(3, shuffle=True, random_state=0))
    assert_allclose(scores.loc["table", "score"], expected["test_score"].mean(), rtol=1e-6)
    assert list(scores.loc[["joint", "sloped"], "features"]) == [2, 2]


def test_a_table_of_ids_alone_scores_as_chance():
    ids = [f"u{number}" for number in range(300)]
    study = compare_encodings(ids, np.arange(300) % 2, encodings=["table"], verbose=False)
    assert list(study.scores["score"]) == [0.5]


class Spy(TransformerMixin, BaseEstimator):
    fitted_on: ClassVar = []

    def fit(self, X, y):
        self.fitted_on.append(X.shape)
        return self

    def transform(self, X):
        return np.zeros(len(X))


def test_own_transformers_are_fitted_inside_the_folds(table, capsys):
    X, y = table
    encodings = ["label", ("spy", Spy()), ("sparse", OneHotEncoder(handle_unknown="ignore"))]
    study = compare_encodings(
        X.assign(y=y.mask(y.index >= 1200)), "y", columns=["shop"], encodings=encodings, model=Ridge()
    )
    assert Spy.fitted_on == [(800, 1)] * 3
    assert list(study.scores["features"]) == [3, 3, 42]
    assert "9/9" in capsys.readouterr().err


@pytest.mark.slow
def test_one_hot_stays_within_memory():
    class Mean(BaseEstimator):
        def fit(self, X, y):
            return self

        def predict(self, X):
            return np.zeros(len(X))

    ids = np.arange(120_000) % 100_000
    tracemalloc.start()
    study = compare_encodings(ids, np.sin(ids), encodings="one-hot", model=Mean(), cv=2, verbose=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 < study.scores["features"][0] < 1000
    assert peak < 1e9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"encodings": ["hashing"]}, "use a transformer or one of"),
        ({"columns": ["visit"]}, "'shop' holds text, so it cannot pass through"),
        ({"y": np.zeros(1500)}, "fewer than two values"),
        ({"y": np.arange(1500) % 2, "model": Ridge()}, "needs predict_proba"),
    ],
)
def test_refusals(table, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_encodings(**{"X": table[0], "y": table[1], **arguments})


def test_pairs_refer_to_the_users_rows_and_a_target_in_x_is_pointed_out():
    X = pd.DataFrame({"k": [b"\xff", b"a"] * 50, "price": np.where(np.arange(100) < 10, np.nan, np.arange(100))})
    Spy.fitted_on.clear()
    options = {"encodings": ["label", Spy()], "model": Ridge(), "cv": [(range(60), range(60, 100))], "verbose": False}
    with pytest.warns(UserWarning, match="named like the target"):
        compare_encodings(X.fillna(0), X["price"], **options)
    assert Spy.fitted_on.pop() == (50, 1)


QUICK = {"encodings": ["k-fold"], "model": Ridge(), "verbose": False}


def test_masks_and_splitters_speak_of_all_the_users_rows(table):
    X, y = table[0][["shop"]], table[1].mask(np.arange(1500) % 7 == 0).to_numpy()
    is_even, kept = np.arange(1500) % 2 == 0, ~np.isnan(y)
    expected = compare_encodings(X[kept], y[kept], cv=PredefinedSplit(is_even[kept]), **QUICK).scores["score"]
    for cv in ([(is_even, ~is_even), (~is_even, is_even)], PredefinedSplit(is_even)):
        assert_allclose(compare_encodings(X, y, cv=cv, **QUICK).scores["score"], expected)


def test_a_categorical_of_floats_is_encoded():
    X = pd.DataFrame({"id": pd.Categorical([1.0, 2, 3, None] * 9), "flag": [0, 1] * 18})
    study = compare_encodings(X, np.arange(36.0), **{**QUICK, "encodings": ["one-hot"]})
    assert study.scores["features"].tolist() == [4 + 2]


def test_a_column_without_values_in_a_training_fold_is_left_out():
    X = pd.DataFrame({"id": np.arange(90) % 5, "rare": [1.5] + [np.nan] * 89})
    study = compare_encodings(X, X["id"].to_numpy() * 1.0, encodings=["label"], verbose=False)
    assert_allclose(study.scores["features"], 5 / 3)


def test_a_users_encoder_is_told_the_target_type():
    labels, own = np.arange(300) % 25, TargetEncoder()
    options = {**QUICK, "encodings": [own], "model": LogisticRegression()}
    assert compare_encodings(labels, labels.astype(str), **options).scores["features"].tolist() == [25]
    assert own.target_type == "auto"


@pytest.mark.parametrize("cv", [StratifiedKFold(3), KFold(3)])
def test_unlabelled_rows_at_the_end_do_not_unbalance_the_splits(cv):
    y = pd.Series([0, 1] * 300 + [None] * 300, dtype="Int64")
    data = StudyData(np.arange(900) % 9, y, None, "auto")
    assert {data.y[test].mean() for _, test in data.splits(cv, 0)} == {0.5}
    with pytest.raises(ValueError, match="No split of cv has targets"):
        data.splits([(range(600), range(600, 900))], 0)
