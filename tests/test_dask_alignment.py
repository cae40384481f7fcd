"""On Dask, features stay with their rows even where the index repeats and the divisions are unknown."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Expanding, TargetEncoder

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"user": rng.integers(0, 20, 450), "y": rng.normal(size=450), "row": np.arange(450)})
ROWS = ROWS.assign(fold=ROWS["row"] % 3, **dict.fromkeys("abcd", 0.5))
IN_ORDER = {"cv": Expanding(), "shuffle": False, "prior": 0}

# Each gives the parameters, and the arguments of fit_transform from X.
CALLS = {
    "folds": ({}, lambda X: ((X, "y"), {"fold_ids": "fold"})),
    "time": (IN_ORDER, lambda X: ((X, "y"), {})),
    "series": ({}, lambda X: ((X[["user"]], X["y"]), {"fold_ids": X["fold"]})),
    "in memory": ({}, lambda X: ((X, ROWS["y"].to_numpy()), {"fold_ids": "fold"})),
}


@pytest.fixture(scope="module", params=[None, ["user", "y", "fold", "row"]], ids=["all columns", "narrow"])
def X(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for number in range(9):
        ROWS[50 * number :][:50].reset_index(drop=True).to_parquet(folder / f"{number}.parquet")
    return dd.read_parquet(folder, columns=request.param)


def encoded(X, call, **params):
    own_params, arguments = CALLS[call]
    positional, named = arguments(X)
    return TargetEncoder(["user"], **own_params, **params).fit_transform(*positional, **named)


@pytest.mark.filterwarnings("ignore:X has a column")
@pytest.mark.parametrize("call", CALLS)
def test_features_can_be_assigned_back(X, call):
    expected, features = encoded(ROWS, call)["user"].to_numpy(), encoded(X, call)
    both = X.assign(e=features["user"] * 2)
    assert "Shuffle" not in both.optimize().tree_repr()
    for rows in (both.compute(), both[["row", "e"]].compute(), both.partitions[3:5].compute(), both.tail(3)):
        assert_allclose(rows["e"], 2 * expected[rows["row"]])
    assert_allclose(features.compute()["user"], expected)


@pytest.mark.parametrize("call", ["folds", "time"])
def test_keep_needs_no_assigning(X, call):
    expected = encoded(ROWS[list(X.columns)], call, remainder="keep")
    pd.testing.assert_frame_equal(encoded(X, call, remainder="keep").compute().reset_index(drop=True), expected)


def test_transform_keeps_and_can_be_assigned(X):
    encoder = TargetEncoder(["user"], remainder="keep").fit(ROWS, "y")
    expected, kept = encoder.transform(ROWS)["user_mean"], encoder.transform(X.drop(columns="y"))
    assert list(kept.columns) == [*X.columns.drop("y"), "user_mean"]
    assert_allclose(kept.compute()["user_mean"], expected)
    both = X.assign(e=encoder.transform(X)["user_mean"])
    assert_allclose(both.compute()["e"], expected)
    assert_allclose(both[["row", "e"]].compute()["e"], expected)


def test_rows_that_were_filtered_first(X):
    X, rows = X[X["row"] % 4 > 0], ROWS[ROWS["row"] % 4 > 0]
    features = encoded(X, "time")
    both, expected = X.assign(e=features["user"] - features["user"] / 2), encoded(rows, "time")["user"] / 2
    assert_allclose(both.compute()["e"], expected)
    assert_allclose(both.tail(3)["e"], expected[-3:])


def test_partitions_that_are_copies_of_each_other():
    part = ROWS[:50]
    X = dd.concat([dd.from_pandas(part, 1)] * 3).clear_divisions()
    features = TargetEncoder(["user"], shuffle=False, cv=3, copies="keep").fit_transform(X, "y")
    expected = TargetEncoder(["user"], shuffle=False, cv=3, copies="keep").fit_transform(pd.concat([part] * 3), "y")
    assert_allclose(X.assign(e=features["user"]).compute()["e"], expected["user"])
