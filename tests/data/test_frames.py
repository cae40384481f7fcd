"""Matching columns, and giving back the container that came in."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from gpu_mte import TargetEncoder
from tests.containers import CONTAINERS, values

COLUMNS = {"u": list("aabb"), "v": [1, 2, 1, 2], "rest": [2**60 + 1, 2, 3, 4]}
Y = [1.0, 2, 3, 6]
ENCODED = [[1.5, 2], [1.5, 4], [4.5, 2], [4.5, 4]]


def plain(*columns, **params):
    return TargetEncoder(*columns, smooth=0, **params)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_same_container_comes_back(container):
    X = CONTAINERS[container](COLUMNS)
    encoder = plain([0, 1], dtype="float32", cv=2)
    for output in (encoder.fit_transform(X, Y), encoder.transform(X)):
        assert type(output) is (np.ndarray if container == "list" else type(X))
        assert values(output).dtype == "float32"
    assert_allclose(values(output), ENCODED)


@pytest.mark.parametrize("container", CONTAINERS)
def test_passthrough_is_untouched(container):
    X = CONTAINERS[container](COLUMNS)
    output = plain([0, 1], remainder="passthrough").fit(X, Y).transform(X)
    output = output.collect() if container == "polars lazy" else output
    rest = output[:, 2] if isinstance(output, np.ndarray) else output["rest"].to_numpy()
    assert rest.tolist() == COLUMNS["rest"]


def test_passthrough_does_not_round_an_integer_array():
    X = np.array([[1, 2**60 + 1], [2, 3]])
    assert plain([0], remainder="passthrough").fit(X, [1.0, 2]).transform(X).tolist() == [
        [1, 2**60 + 1],
        [2, 3],
    ]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_no_rows_at_transform(backend, make):
    X = make(COLUMNS)
    encoder = plain(["u"], crosses=[("u", "v")], stats=["mean", "std", "count"], backend=backend).fit(X, Y)
    assert encoder.transform(X[:0]).shape == (0, 6)


@pytest.mark.parametrize(
    ("X", "kind", "name"),
    [
        (pd.Series(list("aabb"), name="u"), pd.DataFrame, "u"),
        (pd.Series(list("aabb")), pd.DataFrame, "x0"),
        (pl.Series("u", list("aabb")), pl.DataFrame, "u"),
        (pa.array(list("aabb")), pa.Table, "x0"),
        (np.array([("a",), ("a",), ("b",), ("b",)], dtype=[("u", "U1")]), np.ndarray, "u"),
    ],
)
def test_one_column(X, kind, name):
    encoder = plain().fit(X, Y)
    assert isinstance(encoder.transform(X), kind)
    assert list(encoder.get_feature_names_out()) == [name]
    assert_allclose(values(encoder.transform(X)), np.array(ENCODED)[:, :1])


def test_columns_are_matched_by_name_across_libraries():
    encoder = plain().fit(pd.DataFrame(COLUMNS)[["u", "v"]], Y)
    assert_allclose(values(encoder.transform(pl.DataFrame(COLUMNS).select("rest", "v", "u"))), ENCODED)
    with pytest.raises(ValueError, match=r"lacks the columns \['v'\]"):
        encoder.transform(pd.DataFrame(COLUMNS).drop(columns="v"))


def test_arrays_are_matched_by_position():
    encoder = plain(["u", "v"]).fit(pd.DataFrame({"y": Y, **COLUMNS}), "y")
    with pytest.warns(UserWarning, match="matched by position"):
        assert_allclose(encoder.transform(CONTAINERS["numpy"](COLUMNS)), ENCODED)
    with pytest.raises(ValueError, match="X has 2 features, but"):
        encoder.transform([["a", 1]])


def test_duplicate_names_matter_only_where_used():
    X = pd.DataFrame([["a", 1, 2], ["b", 3, 4]], columns=["u", "v", "v"])
    assert_allclose(plain(["u"]).fit(X, [1.0, 2]).transform(X), [[1], [2]])
    for call in (lambda: plain().fit(X, [1.0, 2]), lambda: plain().fit(X.iloc[:, :2], [1.0, 2]).transform(X)):
        with pytest.raises(ValueError, match="duplicate columns named 'v'"):
            call()


@pytest.mark.parametrize("names", [[1, 0], [("a", 1), ("a", 2)], [0.5, None], list(pd.to_datetime(["2024", "2025"]))])
def test_names_need_not_be_text(names):
    X = pd.DataFrame(COLUMNS)[["u", "v"]].set_axis(pd.Index(names, dtype=object), axis=1)
    assert_allclose(plain().fit(X, Y).transform(X.iloc[:, ::-1]), ENCODED)
    assert_allclose(plain([names[1]]).fit(X, Y).transform(X), np.array(ENCODED)[:, 1:])


def test_any_index_is_kept_and_the_input_is_unchanged():
    X = pd.DataFrame(
        COLUMNS, index=pd.MultiIndex.from_tuples([("z", 1), ("z", 1), ("a", 9), (None, 0)], names=["p", "u"])
    )
    before = X.copy(deep=True)
    output = plain(["u", "v"], cv=2, remainder="passthrough").fit_transform(X, pd.Series(Y, index=[3, 2, 1, 0]))
    pd.testing.assert_series_equal(output["rest"], X["rest"])
    output.iloc[0, 2] = 0
    pd.testing.assert_frame_equal(X, before)


def test_named_side_columns_are_not_encoded_passed_on_or_needed():
    X = pd.DataFrame({"u": list("abab"), "y": Y, "w": [1, 1, 1, 3], "fold": list("ppqq"), "other": 0})
    encoder = plain(["u"], remainder="passthrough")
    output = encoder.fit_transform(X, "y", sample_weight="w", fold_ids="fold")
    assert output.to_dict("list") == {"u": [3, 6, 1, 2], "other": [0] * 4}
    assert encoder.transform(X[["other", "u"]]).to_dict("list") == {"u": [2, 5, 2, 5], "other": [0] * 4}


def test_a_target_left_in_x_is_pointed_out():
    X = pd.DataFrame({"u": list("abab"), "y": Y})
    with pytest.warns(UserWarning, match="pass y='y'"):
        plain().fit(X, X["y"])


def test_passthrough_keeps_masked_values_missing():
    X = np.ma.masked_array([[1, 5], [2, 6]], [[0, 1], [0, 0]])
    assert plain([0], remainder="passthrough").fit(X, [1.0, 2]).transform(X).tolist() == [[1, None], [2, 6]]


def test_names_and_order_of_the_output():
    X, y = pd.DataFrame(COLUMNS), pd.DataFrame({"k": list("pqrr"), "z": Y})
    encoder = plain(["v"], crosses=[("u", "v")], stats=["count", "std", "mean"]).fit(X, y)
    suffixes = ["count", "std_k_p", "std_k_q", "std_k_r", "std_z", "k_p", "k_q", "k_r", "z"]
    assert list(encoder.transform(X)) == [f"{key}_{suffix}" for key in ("v", "u_x_v") for suffix in suffixes]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.eye(4).tocsr(), "dense array .* got scipy.sparse"),
        (COLUMNS, "Expected a frame .* got dict"),
        ("aabb", "Expected a frame"),
        ([[1], [1, 2], [3], [4]], "differ in length"),
        (np.zeros((4, 1, 1)), "one or two dimensions"),
    ],
)
def test_what_is_no_table_is_refused(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plain().fit(X, Y)
