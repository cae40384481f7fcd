"""Equal to scikit-learn's encoder where the method is the same, and at home among its tools."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

from gpu_mte import TargetEncoder
from tests import public_tables

TABLES = [
    "imdb",
    "amazon",
    "open_payments",
    "midwest_survey",
    "video_game_sales",
    pytest.param("diabetes130", marks=pytest.mark.slow),
    "employee_salaries",
    "flights",
]

# docs/migrating.md gives the same list to users.
DELIBERATE_DIFFERENCES = {
    "check_fit1d": "a 1-D array is one column",
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The least populated")
@pytest.mark.parametrize("name", TABLES)
def test_encodings_equal_scikit_learns(name):
    table = public_tables.load(name)
    X, y = table.sample(most=None)
    X = X[table.categorical]
    is_regression = table.task == "regression"
    cv = (KFold if is_regression else StratifiedKFold)(5, shuffle=True, random_state=0)
    for smooth in (10.0, "auto"):
        # These arguments give the same splitter on every supported version.
        theirs = preprocessing.TargetEncoder(smooth=smooth, shuffle=True, random_state=0)
        expected = theirs.set_params(target_type="continuous" if is_regression else "auto").fit_transform(X, y)
        for backend in ("numpy", "numba"):
            ours = TargetEncoder(smooth=smooth, cv=cv, backend=backend)
            assert_allclose(ours.fit_transform(X, y), expected, rtol=0, atol=1e-9)
            assert_allclose(ours.transform(X[:500]), theirs.transform(X[:500]), rtol=0, atol=1e-9)
            assert_allclose(np.concatenate(ours.encodings_), np.concatenate(theirs.encodings_), rtol=0, atol=1e-9)
            assert_allclose(ours.target_mean_, theirs.target_mean_)
            for own, other in zip(ours.categories_, theirs.categories_, strict=True):
                pd.testing.assert_index_equal(pd.Index(own, dtype=object), pd.Index(other, dtype=object))
            assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
            assert ours.target_type_ == theirs.target_type_
            assert np.array_equal(ours.classes_, theirs.classes_)


CHECKS = [check for _, check in estimator_checks_generator(TargetEncoder())]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.func.__name__)
def test_estimator_checks(check):
    if check.func.__name__ in DELIBERATE_DIFFERENCES:
        with pytest.raises(AssertionError):
            check(TargetEncoder())
    else:
        check(TargetEncoder())


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": rng.integers(0, 30, 600), "size": rng.normal(size=600)})
    return X, (rng.normal(X["id"] % 2 * 2) > 1).astype(int)


def test_grid_search_on_two_processes(data):
    columns = ColumnTransformer([("ids", TargetEncoder(backend="numba"), ["id"])], remainder="passthrough")
    grid = {"columntransformer__ids__smooth": [1e9, "bayes"]}
    search = GridSearchCV(make_pipeline(columns, LogisticRegression()), grid, n_jobs=2, error_score="raise").fit(*data)
    assert search.best_params_ == {"columntransformer__ids__smooth": "bayes"}
    assert search.best_score_ > 0.8
    assert list(search.best_estimator_[0].get_feature_names_out()) == ["ids__id", "remainder__size"]


def test_metadata_is_routed(data):
    X, y = data
    weights, groups = np.arange(600) % 3, np.arange(600) // 50
    expected = TargetEncoder(["id"]).fit_transform(X, y, sample_weight=weights, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        encoder = TargetEncoder().set_fit_request(sample_weight=True)
        columns = ColumnTransformer([("ids", encoder, ["id"])])
        assert_allclose(make_pipeline(columns).fit_transform(X, y, sample_weight=weights, groups=groups), expected)
        pipeline = make_pipeline(columns, LogisticRegression().set_fit_request(sample_weight=False))
        search = GridSearchCV(pipeline, {"logisticregression__C": [1]}, cv=GroupKFold(3), error_score="raise")
        assert search.fit(X, y, groups=groups).best_score_ > 0.8


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, np.asarray, lambda X: pl.from_pandas(X).to_arrow()])
@pytest.mark.parametrize(("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output(data, make, library, kind):
    X, y = data
    encoder = TargetEncoder([0], stats=["mean", "count"], remainder="passthrough")
    expected = encoder.fit_transform(X, y), encoder.transform(X)
    encoder = clone(encoder.set_output(transform=library))
    for output, values in zip((encoder.fit_transform(make(X), y), encoder.transform(make(X))), expected, strict=True):
        assert isinstance(output, kind)
        assert list(output.columns) == list(encoder.get_feature_names_out())
        assert_allclose(output.to_numpy(), values)


def test_pickle_and_clone(data):
    encoder = TargetEncoder(["id"]).fit(*data)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(encoder)).transform(data[0]), encoder.transform(data[0]))
    assert not hasattr(clone(encoder), "encodings_")
