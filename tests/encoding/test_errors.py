"""Bad input names its cause, and leaves a fitted encoder as it was."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from gpu_mte import Expanding, TargetEncoder
from tests.containers import column, values

X = pd.DataFrame({"u": list("aabbcc"), "v": [1, 2, 1, 2, 1, None]})
Y = [1.0, 2, 3, 4, 5, 6]
DAYS = pd.date_range("2024", periods=6)


def assert_refused(params, message, X=X, y=Y, **extras):
    encoder = TargetEncoder(cv=2).fit(["p", "q"], [1.0, 5])
    before, defaults = encoder.transform(["p", "q"]), encoder.get_params()
    with pytest.raises((ValueError, TypeError), match=message):
        encoder.set_params(**params).fit_transform(X, y, **extras)
    assert np.array_equal(encoder.set_params(**defaults).transform(["p", "q"]), before)


BAD_PARAMETERS = {
    "columns": [["w"], [2], ["u", "u"], [], [True, False]],
    "crosses": ["all", ("u", "v"), [()], [("u", "w")]],
    "stats": ["mode", [], ["mean", "mean"], "q1.5", 3],
    "smooth": [-1, "high", np.nan, np.inf, None, True],
    "prior": ["mean", np.nan, [1, 2]],
    "copies": ["drop", None],
    "cv": [1, 2.5, "kfold", Expanding, [0, 1, 0, 1, 0, 1]],
    "shuffle": ["yes"],
    "random_state": [-1, "seed"],
    "noise": [-0.1, "some"],
    "target_type": ["regression", ["auto", "auto"], "binary"],
    "categories": ["all", [["a"]], [["a", "a"], [1]]],
    "handle_unknown": ["ignore"],
    "handle_missing": ["drop"],
    "remainder": ["all"],
    "dtype": ["int32", "nonsense"],
    "backend": ["gpu"],
    "n_jobs": [0, 1.5, "all"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, bad in BAD_PARAMETERS.items() for value in bad])
def test_bad_parameters(name, value):
    assert_refused({name: value}, name)


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({}, {"y": None}, "requires y"),
        ({}, {"y": Y[:5]}, "'y' has 5 rows and X has 6"),
        ({}, {"y": "price"}, "no column 'price'"),
        ({}, {"X": X[:0], "y": []}, "empty"),
        ({}, {"y": [*Y[:5], np.inf]}, "infinite"),
        ({}, {"y": [np.nan] * 6}, "missing .* in every row"),
        ({}, {"y": DAYS}, "holds datetime"),
        ({}, {"X": np.arange(30), "y": np.arange(30)}, "30 distinct integers.* Set target_type"),
        ({}, {"X": X[:1], "y": [1.0]}, "2 folds from 1 rows"),
        ({}, {"sample_weight": [1, 1, 1, 1, 1, -1]}, "negative"),
        ({}, {"sample_weight": [1, 1, 1, 1, 1, np.nan]}, "missing"),
        ({}, {"sample_weight": [1, 1, 1, 1, 1, np.inf]}, "infinite"),
        ({}, {"sample_weight": [0] * 6}, "all weights are zero"),
        ({}, {"sample_weight": [1]}, "has 1 rows"),
        ({}, {"groups": [7] * 6}, "2 folds from 1 groups"),
        ({}, {"groups": "v"}, "'v' has missing values"),
        ({}, {"fold_ids": [0] * 6}, "single value"),
        ({}, {"time": range(6)}, "time needs cv=Expanding"),
        ({"shuffle": False}, {"y": [1, 2, 3, None, None, None]}, "outside their fold"),
        ({"target_type": "continuous"}, {"y": list("abcdef")}, "must hold numbers"),
        ({"columns": ["u"]}, {"y": "u"}, "cannot both"),
        ({"handle_missing": "error"}, {}, "'v' has missing values in 1 rows"),
        ({"stats": "logit"}, {}, "logit needs"),
        ({"stats": "median"}, {"y": list("pqrpqr")}, "multiclass"),
        ({"stats": ["mean", "count"]}, {"X": X.rename(columns={"v": "u_count"})}, "named 'u_count'"),
        ({"cv": [(range(4), range(3, 6)), (range(3, 6), range(3))]}, {}, "both its training and test"),
        ({"cv": [([0], [9])]}, {}, "row positions"),
        ({"cv": [([], range(6))], "prior": 0}, {}, "no training rows"),
        ({"cv": Expanding()}, {"groups": "u"}, "cannot honour groups"),
        ({"cv": Expanding(delay=1)}, {}, "need an order of time"),
        ({"cv": Expanding(delay=-1)}, {"time": DAYS}, "delay must be"),
        ({"cv": Expanding(delay=1)}, {"time": DAYS}, "delay must be a duration"),
        ({"cv": Expanding(half_life=0)}, {"time": range(6)}, "half_life must be above zero"),
        (
            {"cv": Expanding(half_life=dt.timedelta(1))},
            {"time": range(6)},
            "half_life must be a plain number",
        ),
        ({"cv": Expanding()}, {"time": "v"}, "Every row needs a time"),
        ({"cv": Expanding()}, {"time": "u"}, "numbers or datetimes"),
    ],
)
def test_bad_data(backend, params, arguments, message):
    assert_refused({"backend": backend, **params}, message, **arguments)


def test_unfitted():
    encoder = TargetEncoder()
    for call in (lambda: encoder.transform(X), lambda: encoder.table("u"), lambda: encoder.transform_one({})):
        with pytest.raises(NotFittedError):
            call()
    assert not hasattr(encoder, "encodings_")


@pytest.mark.parametrize(
    ("unknown", "missing", "seen_missing", "expected"),
    [
        ("prior", "category", True, [1, 4, 9]),
        ("prior", "category", False, [1, 4, 4]),
        ("nan", "category", True, [1, np.nan, 9]),
        ("nan", "category", False, [1, np.nan, np.nan]),
        ("nan", "prior", True, [1, np.nan, 4]),
        ("prior", "nan", False, [1, 4, np.nan]),
        ("nan", "nan", True, [1, np.nan, np.nan]),
    ],
)
def test_policies(backend, unknown, missing, seen_missing, expected):
    train = pd.DataFrame({"k": ["a", "b", None if seen_missing else "c"], "same": 0})
    rows = pd.DataFrame({"k": ["a", "new", None], "same": 0})
    policies = {"handle_unknown": unknown, "handle_missing": missing}
    encoder = TargetEncoder(
        ["k"], crosses=[("k", "same")], stats=["mean", "count"], smooth=0, backend=backend, **policies
    )
    encoded = encoder.fit(train, [1.0, 2, 9]).transform(rows)
    assert_allclose(encoded["k"], expected)
    assert list(encoded["k_x_same"].isna()) == list(np.isnan(expected))
    assert list(encoded["k_count"]) == [1, 0, seen_missing]
    assert_allclose([list(encoder.transform_one(row).values()) for row in rows.to_dict("records")], values(encoded))


def test_the_error_policies(backend):
    encoder = TargetEncoder(handle_unknown="error", backend=backend).fit(X[:5], Y[:5])
    for row, message in [
        ({"u": "z", "v": 1}, "'u' has unknown .* first 'z'"),
        ({"u": "a", "v": None}, "first missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.transform(pd.DataFrame([row]))
        with pytest.raises(ValueError, match=message):
            encoder.transform_one(row)


@pytest.mark.parametrize("cv", [2, Expanding()])
@pytest.mark.parametrize(("policy", "expected"), [("prior", 0), ("nan", np.nan)])
def test_values_outside_the_given_categories_teach_nothing(backend, cv, policy, expected):
    params = {"categories": [["c", "a"]], "handle_unknown": policy, "prior": 0, "smooth": 0, "shuffle": False}
    encoder = TargetEncoder(cv=cv, backend=backend, **params)
    assert_allclose(column(encoder.fit_transform(list("abdabd"), Y))[3:], [1, expected, expected])
    assert (list(encoder.categories_[0]), list(encoder.encodings_[0])) == (["c", "a"], [0, 2.5])
