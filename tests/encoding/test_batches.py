"""`partial_fit`, `merge`, `table` and `transform_one`, beyond what the oracle covers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from gpu_mte import Expanding, TargetEncoder

X = pd.DataFrame({"u": list("aabbc"), "v": [1, 2, 1, 2, 2]})
Y = [1.0, 2, 3, 4, 9]


@pytest.mark.parametrize("labels", [["m", "z", "a"], [1, 0, 2], [0, 1, 1], [1e9, 1e9 + 1, 0.5]])
def test_many_batches_with_late_categories_and_classes(backend, labels):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 1 + np.arange(900)[:, None] // [9, 300])
    y = np.array(labels)[rng.integers(0, 1 + np.arange(900) // 300)]
    whole = TargetEncoder(crosses=[(0, 1)], stats=["mean", "std", "frequency"], backend=backend).fit(keys, y)
    batched = clone(whole)
    for rows in np.array_split(np.arange(900), 20):
        batched.partial_fit(keys[rows], y[rows])
    assert_allclose(batched.transform(keys), whole.transform(keys), rtol=1e-6)
    assert np.array_equal(batched.classes_, whole.classes_)
    assert np.array_equal(batched.categories_[0], whole.categories_[0])


def test_batches_may_come_out_of_time_order(backend):
    whole = TargetEncoder(cv=Expanding(half_life=2), smooth=1, backend=backend).fit(X, Y, time=[7, 9, 1, 3, 4])
    batched = clone(whole).partial_fit(X[:2], Y[:2], time=[7, 9]).partial_fit(X[2:][["v", "u"]], Y[2:], time=[1, 3, 4])
    assert_allclose(batched.transform(X), whole.transform(X))


def test_an_empty_batch_changes_nothing():
    encoder = TargetEncoder().fit(X, Y)
    assert encoder.transform(X).equals(encoder.partial_fit(X[:0], []).transform(X))


def test_merge_leaves_both_as_they_were():
    a, b = TargetEncoder(smooth=0).fit(["k"], [1.0]), TargetEncoder(smooth=0).fit(["k"], [3.0])
    merged = a.merge(b)
    a.partial_fit(["k"], [7.0])
    assert [encoder.transform(["k"]).item() for encoder in (a, b, merged)] == [4, 3, 2]


@pytest.mark.parametrize(
    ("params", "rows", "y", "message"),
    [
        ({"smooth": 1}, X, Y, "different settings: smooth"),
        ({"columns": ["u"]}, X, Y, "columns"),
        ({"crosses": [("u", "v")]}, X, Y, "crosses"),
        ({}, X.astype(str), Y, "'v' held numbers"),
        ({}, X, list("pqpqp"), "must hold numbers|continuous in one part"),
        ({}, X, np.c_[Y, Y], "The targets were"),
    ],
)
def test_what_cannot_be_merged_is_refused(params, rows, y, message):
    encoder = TargetEncoder().fit(X, Y)
    before = encoder.transform(X)
    with pytest.raises(ValueError, match=message):
        encoder.merge(TargetEncoder(**params).fit(rows, y))
    with pytest.raises(ValueError, match=message):
        encoder.set_params(**params).partial_fit(rows, y)
    assert encoder.transform(X).equals(before)


def test_quantiles_a_search_and_other_categories_are_refused():
    encoder = TargetEncoder(stats="median").fit(X, Y)
    for call in (lambda: encoder.merge(encoder), lambda: clone(encoder).partial_fit(X, Y)):
        with pytest.raises(ValueError, match="quantiles cannot be merged"):
            call()
    with pytest.raises(ValueError, match="cannot start from a batch"):
        TargetEncoder(crosses="auto").partial_fit(X, Y)
    encoder = TargetEncoder(["u"], categories=[["a", "b"]]).fit(pd.concat([X] * 9), Y * 9)
    with pytest.raises(ValueError, match="different categories"):
        encoder.set_params(categories=[["b", "a"]]).partial_fit(X, Y)


def test_integer_classes_cannot_turn_into_amounts():
    with pytest.raises(ValueError, match=r"fractions in another.* Set target_type"):
        TargetEncoder().partial_fit(X, [0, 1, 0, 1, 1]).partial_fit(X, [0.5] * 5)


@pytest.mark.parametrize("key", ["u", "v", ("u", "v")])
def test_joining_a_table_equals_transform(backend, key):
    rows = pd.DataFrame({"u": ["b", None, "a", "a", "b"], "v": pd.array([2**60 + 1, 2**60, None, 2**60, 2**60 + 1])})
    encoder = TargetEncoder(crosses=[("u", "v")], stats=["mean", "std"], smooth=2, backend=backend).fit(rows, Y)
    on = list(key)
    joined = pl.from_pandas(rows).join(pl.from_pandas(encoder.table(key)), on, nulls_equal=True, maintain_order="left")
    name = "_x_".join(on)
    assert_allclose(
        joined.select(name if len(on) > 1 else f"{name}_mean", f"{name}_std"),
        encoder.transform(rows)[[name, f"{name}_std"]],
    )
    assert list(joined["count"]) == list(rows.groupby(on, dropna=False)["u"].transform("size"))


def test_a_table_is_sorted_and_of_the_library_that_was_fitted_on():
    encoder = TargetEncoder(smooth=0).fit(pl.DataFrame({"k": ["b", None, "a", "b"]}), [1.0, 2, 3, 5])
    assert encoder.table("k").to_dict(as_series=False) == {
        "k": ["a", "b", None],
        "count": [1, 2, 1],
        "k_mean": [3, 3, 2],
    }
    with pytest.raises(ValueError, match="no column or position"):
        encoder.table("other")


def test_transform_one_gives_floats_in_the_output_dtype():
    encoder = TargetEncoder(dtype="float32", smooth=3).fit(X, Y)
    row = encoder.transform_one({"v": 2.0, "u": "a", "extra": object()})
    assert row == encoder.transform(X[1:2]).astype(float).iloc[0].to_dict()
    assert {type(value) for value in row.values()} == {float}
    with pytest.raises(ValueError, match="lacks the column 'v'"):
        encoder.transform_one({"u": "a"})
    with pytest.raises(TypeError, match="takes a dict"):
        encoder.transform_one(["a", 2])


def test_a_far_first_batch_does_not_round_later_ones_away(backend):
    far, near = TargetEncoder(smooth=0, backend=backend).fit(["z"], [1e12]), (["a", "a"], [1e-5, 3e-5])
    for encoder in (far.merge(clone(far).fit(*near)), far.partial_fit(*near)):
        assert_allclose(encoder.transform(["a", "z"]).ravel(), [2e-5, 1e12], rtol=1e-12)


def test_a_class_beyond_the_priors_is_refused_and_loses_nothing():
    encoder = TargetEncoder(prior=[0.2, 0.3, 0.5]).fit([1, 2, 3], list("abc"))
    with pytest.raises(ValueError, match="prior has 3 values, but there are 4"):
        encoder.partial_fit([1], ["d"])
    assert_allclose(encoder.transform([9]), [[0.2, 0.3, 0.5]])


def test_a_batch_may_have_as_many_rows_as_named_targets():
    rows = X.assign(p=Y, q=Y[::-1])
    batched = TargetEncoder().fit(rows[:3], ["p", "q"]).partial_fit(rows[3:], ["p", "q"])
    assert_allclose(batched.transform(X), TargetEncoder().fit(rows, ["p", "q"]).transform(X))


def test_merging_differently_named_targets_warns():
    with pytest.warns(UserWarning, match="'price' and 'size' are being taken for one"):
        TargetEncoder().fit(X, pd.Series(Y, name="price")).merge(TargetEncoder().fit(X, pd.Series(Y, name="size")))


def test_a_merged_encoder_has_its_own_output_setting():
    encoder = TargetEncoder().set_output(transform="pandas").fit(X, Y)
    encoder.merge(encoder).set_output(transform="polars")
    assert isinstance(encoder.transform(X), pd.DataFrame)


def test_the_table_of_durations_in_days():
    table = TargetEncoder().fit(np.array([2, 1], "m8[D]"), [1.0, 2]).table(0)
    assert table["x0"].tolist() == [pd.Timedelta(days=1), pd.Timedelta(days=2)]


def test_a_label_may_be_spelt_like_the_target_column():
    encoder = TargetEncoder(smooth=0).fit(pd.DataFrame({"k": [1, 2], "spam": ["ham", "spam"]}), "spam")
    assert encoder.partial_fit(pd.DataFrame({"k": [1]}), ["spam"]).transform_one({"k": 1}) == {"k": 0.5}


def test_editing_classes_changes_nothing_fitted():
    encoder = TargetEncoder().fit([1, 1, 2], [0, 1, 2])
    encoder.classes_[:] += 1
    assert encoder.partial_fit([1], [0]).classes_.tolist() == [0, 1, 2]
