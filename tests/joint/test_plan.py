"""What `TableEncoder` takes each column for, and repeating that with `plan=`."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from sklearn.base import clone

from gpu_mte import Bins, TableEncoder, load
from tests.joint.messy import make_messy


@pytest.fixture(scope="module")
def fitted():
    X, y = make_messy(900)
    encoder = TableEncoder()
    return X, y, encoder, encoder.fit_transform(X, y)


def kinds_of(X, y):
    return TableEncoder(crosses=None).fit(X, y).plan_.set_index("column")["kind"].to_dict()


def test_of_numbers_only_a_plain_row_number_is_dropped():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "row": 1 + rng.permutation(120),
            "year": 1900 + rng.permutation(120),
            "sampled": rng.choice(500, 120, replace=False),
            "hash": rng.integers(2**60, 2**62, 120),
        }
    )
    assert list(kinds_of(X, rng.random(120)).values()) == ["id", "number", "number", "number"]


@pytest.mark.parametrize("unit", [1, 0.01])
@pytest.mark.parametrize("is_classes", [False, True])
def test_the_target_tells_codes_from_measurements_in_any_unit(unit, is_classes):
    rng = np.random.default_rng(0)
    code, age, noise = rng.integers(0, 300, (3, 3000))
    y = rng.normal(size=300)[code] + age / 50 + rng.normal(size=3000)
    X = pd.DataFrame({"code": code, "age": age, "noise": noise}) * unit
    assert list(kinds_of(X, np.digitize(y, [2, 4]) if is_classes else y).values()) == [
        "number or code",
        "number",
        "number",
    ]


def test_ids_that_seldom_repeat_are_kept_where_the_target_shows_that_they_matter():
    rng = np.random.default_rng(0)
    user, ad, session = rng.integers(0, 40_000, (3, 3000))
    y = rng.normal(size=40_000)[user] + rng.normal(size=40_000)[ad] + 0.3 * rng.normal(size=3000)
    X = pd.DataFrame({"user": [f"u{one}" for one in user], "ad": ad, "session": [f"s{one}" for one in session]})
    assert kinds_of(X, y) == {"user": "category", "ad": "number or code", "session": "id"}


def test_a_dropped_id_still_gives_its_missingness():
    X = pd.DataFrame({"coupon": [f"c{row}x" if row % 2 else None for row in range(200)]})
    encoder = TableEncoder()
    assert_frame_equal(encoder.fit_transform(X, np.arange(200.0)), 1.0 * X.isna().add_suffix("_missing"))
    assert encoder.transform_one({"coupon": 5}) == {"coupon_missing": 0}


def test_the_plan_ignores_row_order_units_and_the_library(fitted):
    X, y, encoder, _ = fitted
    order = np.random.default_rng(0).permutation(len(X))
    other = pl.from_pandas(X.assign(price=X["price"] * 1024, shop=X["shop"] / 100, rooms=X["rooms"] / 4).iloc[order])
    assert encoder.crosses_
    assert_frame_equal(TableEncoder().fit(other, y[order]).plan_.to_pandas(), encoder.plan_)


def test_a_plan_gives_the_same_features_on_the_same_rows(fitted):
    X, y, encoder, features = fitted
    through_a_file = pd.read_csv(io.StringIO(encoder.plan_.to_csv()))
    assert_frame_equal(clone(TableEncoder(plan=through_a_file)).fit_transform(X, y), features)


def test_a_plan_gives_the_same_columns_on_other_rows(fitted):
    X, y, encoder, features = fitted
    other = X.assign(side="left", price=1.0, paid=None, rooms=np.nan, new=y).iloc[:60, ::-1].drop(columns="uuid")
    again = TableEncoder(plan=encoder.plan_)
    refitted = again.fit_transform(other, np.random.default_rng(0).normal(size=60))
    assert list(refitted) == list(features) != list(TableEncoder().fit_transform(other, y[:60]))
    assert np.isfinite(refitted.to_numpy()).all()
    assert not refitted["side_is_right"].any()

    again.save(file := io.BytesIO())
    assert list(clone(load(file.getvalue())).fit_transform(X[-70:], y[-70:])) == list(features)


def test_a_plan_can_be_edited_and_is_checked(fitted):
    X, y, encoder, _ = fitted
    plan = encoder.plan_.query("column != 'city'").replace({"kind": {"number or code": "category"}})
    names = TableEncoder(plan=plan, kinds={"price": "drop"}).fit(X[:200], y[:200]).get_feature_names_out()
    assert [name for name in names if name.startswith(("city", "price", "shop"))] == ["shop_mean", "shop_count"]
    with pytest.raises(ValueError, match=r"lacks the columns \['note'\]"):
        TableEncoder(plan=plan).fit(X.drop(columns="note"), y)
    for wrong in encoder, plan.drop(columns="recipe"), "auto":
        with pytest.raises(ValueError, match="plan must be the plan_"):
            TableEncoder(plan=wrong).fit(X, y)


def test_kinds_take_every_kind_that_the_plan_shows(fitted):
    X, y, encoder, features = fitted
    kinds = dict(zip(encoder.plan_["column"], encoder.plan_["kind"], strict=True))
    again = TableEncoder(kinds=kinds)
    assert_frame_equal(again.fit_transform(X, y), features)
    again.save(file := io.BytesIO())
    assert load(file.getvalue()).kinds == kinds


def test_crosses_can_be_given_or_turned_off(fitted):
    X, y, *_ = fitted
    X = X[["city", "side", "rooms", "price"]]
    assert TableEncoder(crosses=None).fit(X, y).crosses_ == []
    encoder = TableEncoder(crosses=[("city", "side"), ("price", "rooms")]).fit(X, y)
    assert encoder.crosses_ == [("city", "side"), (Bins("price", 8), "rooms")]
    assert list(encoder.plan_["crossed_with"]) == ["side", "city", "price", "rooms"]
    assert list(encoder.get_feature_names_out()[-3:-1]) == ["city_x_side_mean", "city_x_side_count"]


def test_the_summary_has_every_key(fitted):
    X, _, encoder, _ = fitted
    summary = encoder.summary(X[:10].assign(side=["up", "left"] * 5)).set_index("key")
    assert summary.loc["side", ["categories", "unseen"]].tolist() == [2, 0.5]
    assert summary.loc["stamp_hour", ["categories", "unseen"]].tolist() == [24, 0]
