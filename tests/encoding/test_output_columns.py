"""Which columns are encoded, what the features are called, and what comes back beside them."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_selector

from gpu_mte import TargetEncoder, load
from tests.containers import CONTAINERS, values

COLUMNS = {"city": list("aabb"), "age": [1, 2, 3, 4], "shop": list("pqpq")}
X, Y = pd.DataFrame(COLUMNS, index=[7, 7, 3, 3]), [1.0, 3, 5, 9]


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_scikit_learns_selector_works_on_any_frame(container):
    encoder = TargetEncoder(make_column_selector(dtype_exclude="number")).fit(container(COLUMNS), Y)
    assert list(encoder.get_feature_names_out()) == ["city", "shop"]


@pytest.mark.parametrize("selector", [lambda X: X.columns[::2], lambda X: X.dtypes != "int64", lambda X: [0, 2]])
def test_a_callable_is_asked_once_and_saved_as_its_choice(selector, tmp_path):
    encoder = TargetEncoder(selector).partial_fit(X, Y).partial_fit(X[["age", "shop", "city"]], Y)
    encoder.save(tmp_path / "e")
    assert load(tmp_path / "e").columns == list(encoder.transform(X)) == ["city", "shop"]


def test_a_selector_does_not_pick_the_target():
    encoder = TargetEncoder(make_column_selector(dtype_exclude="number")).fit(X, "shop")
    assert list(encoder.get_feature_names_out()) == ["city"]


def test_safe_names_let_lightgbm_train():
    rows, y = pd.DataFrame({"k": np.arange(60) % 5}), np.resize(["a, b", "[0,5)", "a b", "Zürich"], 60)
    with pytest.raises(Exception, match="special JSON characters"):
        LGBMClassifier(n_estimators=1, n_jobs=1, verbose=-1).fit(TargetEncoder().fit_transform(rows, y), y)
    features = TargetEncoder(names="safe").fit_transform(rows, y)
    model = LGBMClassifier(n_estimators=1, n_jobs=1, verbose=-1).fit(features, y)
    assert model.feature_name_ == ["k_Zurich", "k_0_5", "k_a_b", "k_a_b_2"]


@given(st.lists(st.text("aA_2 ,é東", max_size=4), min_size=1, max_size=8, unique=True), st.booleans())
def test_safe_names_are_distinct(names, keep):
    rows = pd.DataFrame(np.zeros((2, len(names)), dtype=int), columns=names)
    encoder = TargetEncoder(names="safe", stats=["mean", "count"], remainder="keep" if keep else "drop")
    columns = list(encoder.fit(rows, [0.0, 1]).transform(rows))
    assert len(set(columns)) == len(columns) == len(names) * (2 + keep)
    assert all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in columns[len(names) * keep :])


def test_a_callable_names_the_features_everywhere(tmp_path):
    encoder = TargetEncoder(["city"], stats=["mean", "count"], names=lambda name: f"te:{name}").fit(X, Y)
    encoder.save(tmp_path / "e")
    for one in (encoder, load(tmp_path / "e").partial_fit(X, Y)):
        names = [one.transform(X), one.get_feature_names_out(), one.transform_one({"city": "a"}), one.table("city")]
        assert all(list(each)[-2:] == ["te:city", "te:city_count"] for each in names)


def test_a_class_that_a_saved_names_function_never_met_is_reported(tmp_path):
    TargetEncoder(["city"], names=str.upper).fit(X, list("uvww")).save(tmp_path / "e")
    with pytest.warns(UserWarning, match="names function was not saved"):
        assert list(load(tmp_path / "e").partial_fit(X, list("zzzz")).transform(X))[-2:] == ["CITY_W", "city_z"]


@pytest.mark.parametrize(
    ("names", "message"), [("short", "names must be"), (len, "must give text"), (lambda _: "a", "Two")]
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        TargetEncoder(names=names).fit(X, Y)


@pytest.mark.parametrize("container", CONTAINERS)
def test_keep_returns_all_of_x_and_then_the_features(container):
    rows = CONTAINERS[container](COLUMNS)
    params = {"columns": [0], "stats": ["mean", "count"], "cv": 2}
    encoder = TargetEncoder(remainder="keep", **params)
    for method in (lambda one: one.fit_transform(rows, Y), lambda one: one.fit(rows, Y).transform(rows)):
        kept, features = method(encoder), method(TargetEncoder(**params))
        assert type(kept) is type(features)
        assert_array_equal(values(kept)[:, :3], X.to_numpy())
        assert_allclose(values(kept)[:, 3:].astype(float), values(features))
    named = [*COLUMNS, "city_mean", "city_count"]
    assert list(encoder.get_feature_names_out()) in (named, ["x0", "x1", "x2", "x0_mean", "x0_count"])


def test_keep_on_a_device(backend):
    rows = pytest.importorskip("cudf").DataFrame(COLUMNS) if backend == "cudf" else X
    kept = TargetEncoder(["city"], smooth=0, remainder="keep", backend=backend).fit(rows, Y).transform(rows)
    kept = kept.to_pandas() if backend == "cudf" else kept
    assert kept.to_dict("list") == {**COLUMNS, "city_mean": [2, 2, 7, 7]}


def test_keep_follows_the_frame_that_is_encoded(tmp_path):
    train = X.assign(y=Y, city_mean=0, city_count=0)
    encoder = TargetEncoder(["city"], stats=["mean", "count"], remainder="keep", cv=2)
    kept = encoder.fit_transform(train, "y")
    pd.testing.assert_frame_equal(kept.iloc[:, :-2], train)
    encoder.save(tmp_path / "e")
    served = load(tmp_path / "e").transform(X[["shop", "city"]].assign(id=1))
    assert list(served) == ["shop", "city", "id", "city_mean_2", "city_count_2"]
    with pytest.raises(ValueError, match="'city_mean_2', which is the name of a feature"):
        encoder.transform(kept)
    with pytest.raises(ValueError, match="training columns in their order"):
        encoder.set_output(transform="pandas").transform(train.iloc[:, ::-1])
    assert list(encoder.transform(train)) == list(kept)
