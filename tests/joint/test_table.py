"""`TableEncoder` on messy frames."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_mte import ColumnTypeError, DataWarning, Expanding, TableEncoder, TargetEncoder, load
from tests.joint.messy import make_messy


@pytest.fixture(scope="module")
def fitted():
    X, y = make_messy(900)
    encoder = TableEncoder()
    return X, y, encoder, encoder.fit_transform(X, y)


def test_the_plan_says_what_each_column_is(fitted):
    X, _, encoder, _ = fitted
    plan = encoder.plan_.set_index("column")
    assert plan["kind"].to_dict() == {
        "row": "id",
        "uuid": "id",
        "same": "constant",
        "nothing": "empty",
        "city": "category",
        "side": "category",
        "shop": "number or code",
        "rooms": "number",
        "price": "number",
        "amount": "number",
        "paid": "boolean",
        "at": "date",
        "stamp": "date",
        "wait": "number",
        "note": "text",
    }
    assert list(plan.index[plan["treatment"] == "dropped"]) == ["row", "uuid", "same", "nothing"]
    assert plan.loc["note", "treatment"] == "joint model by words, pairs, letters"
    assert plan.loc["stamp", "treatment"].startswith("read as datetimes; kept as seconds; mean and count")
    assert (plan.loc["city", "distinct"], plan.loc["city", "crossed_with"]) == (X["city"].nunique(), "rooms")
    assert_allclose(plan["missing"], X.isna().mean())


def test_numbers_are_kept_and_made_finite(fitted):
    X, _, _, features = fitted
    assert np.isfinite(features.to_numpy()).all()
    finite = X["price"][np.isfinite(X["price"])]
    assert_array_equal(features["price"], X["price"].clip(finite.min(), finite.max()).fillna(finite.median()))
    assert_array_equal(features["price_missing"], X["price"].isna())
    assert_array_equal(features["amount"], X["amount"].astype(float))
    assert_array_equal(features["side_is_right"], X["side"] == "right")
    assert_allclose(features["wait"], X["wait"].dt.total_seconds())
    assert_allclose(features["stamp"], (pd.to_datetime(X["stamp"]) - pd.Timestamp(0)).dt.total_seconds())


def test_means_and_counts_are_the_target_encoders(fitted):
    X, y, _, features = fitted
    expected = TargetEncoder(["city", "shop"], stats=["mean", "count"]).fit_transform(X, y)
    assert_allclose(features[["city_mean", "city_count", "shop_mean", "shop_count"]], expected)


def test_a_linear_model_gets_at_words_dates_and_crosses():
    X, y = make_messy(2400)
    model = make_pipeline(TableEncoder(), StandardScaler(), Ridge()).fit(X[:1800], y[:1800])
    assert r2_score(y[1800:], model.predict(X[1800:])) > 0.9 * (1 - 0.25 / y.var())


def test_columns_that_were_dropped_are_not_needed_later(fitted):
    X, _, encoder, _ = fitted
    assert_array_equal(encoder.transform(X.drop(columns=["row", "uuid", "same", "nothing"])), encoder.transform(X))


def test_new_rows_may_be_messier_than_the_training_rows(fitted):
    X, _, encoder, _ = fitted
    blank = pd.DataFrame({name: [None] for name in X})
    assert np.isfinite(encoder.transform(blank).to_numpy()).all()
    parsed = X.assign(stamp=pd.to_datetime(X["stamp"]), amount=X["amount"].astype(float))
    assert_allclose(encoder.transform(parsed), encoder.transform(X))
    with pytest.raises(ColumnTypeError, match=r"'stamp' held datetimes in training.*soon"):
        encoder.transform(X.assign(stamp="soon"))
    with pytest.raises(ColumnTypeError, match="'price'"):
        encoder.transform(X.assign(price=X["at"]))


@pytest.mark.parametrize("is_classes", [False, True])
def test_no_feature_predicts_pure_noise(is_classes):
    X, _ = make_messy(2000)
    y = np.random.default_rng(1).normal(size=2000)
    encoder = TableEncoder()
    features = encoder.fit_transform(X, y > 0 if is_classes else y)
    assert encoder.crosses_ == []
    assert features.corrwith(pd.Series(y)).max() < 3.5 / 2000**0.5


def test_a_folds_targets_do_not_reach_its_features():
    X, y = make_messy(300)
    X, folds = X.drop(columns="rooms"), np.arange(300) % 3
    before, after = (TableEncoder().fit_transform(X, own, fold_ids=folds) for own in (y, y + 0.3 * (folds == 0)))
    assert_array_equal(after[folds == 0], before[folds == 0])
    assert not np.allclose(after["joint"], before["joint"], atol=0.05)


def test_classes_get_log_odds_and_few_categories_are_one_hot():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"kind": rng.choice(["a", "b", None], 6000), "joint_x": rng.normal(size=6000)})
    y = np.where(rng.random(6000) < np.where(X["kind"] == "a", 0.8, 0.2), "x", rng.choice(["y", "z, w"], 6000))
    features = TableEncoder().fit_transform(X, y)
    assert list(features) == [
        "joint_x",
        "kind_is_a",
        "kind_is_b",
        "kind_is_missing",
        "joint_x_",
        "joint_y",
        "joint_z_ w",
    ]
    assert_allclose(features["joint_x_"].groupby(X["kind"]).mean(), [np.log(4), -np.log(4)], atol=0.15)


def test_expanding_leaves_the_joint_column_out():
    X, y = make_messy(300)
    X = X.drop(columns="note")
    encoder, time = TableEncoder(cv=Expanding(), prior=1), np.arange(300)
    features = encoder.fit_transform(X, y, time=time)
    expected = TargetEncoder(["city"], cv=Expanding(), prior=1, stats=["mean", "count"]).fit_transform(X, y, time=time)
    assert_allclose(features[["city_mean", "city_count"]], expected)
    assert "joint" not in features
    assert list(encoder.transform(X)) == list(features)
    assert not encoder.plan_["treatment"].str.contains("joint").any()


def test_in_time_the_first_means_of_amounts_are_filled_and_flagged():
    X, y = pd.DataFrame({"shop": np.resize(list("abcd"), 60), "day": np.arange(60) // 3 + 5}), np.arange(60.0) + 100
    encoder = TableEncoder(cv=Expanding(time="day"), crosses=None)
    with warnings.catch_warnings(action="error"):
        features = encoder.fit_transform(X, y)
    with pytest.warns(DataWarning, match="NaN"):
        expected = TargetEncoder(["shop"], cv=Expanding(time="day")).fit_transform(X, y)["shop"]
    assert_array_equal(features["mean_missing"], np.arange(60) < 3)
    assert_allclose(features["shop_mean"], expected.fillna(0))
    assert encoder.transform_one({"shop": "a", "day": 30})["mean_missing"] == 0


def test_in_time_free_text_is_not_dropped_in_silence():
    X, y = make_messy(100)
    with pytest.warns(DataWarning, match="'note' is free text"):
        TableEncoder(cv=Expanding()).fit(X[["city", "note"]], y, time=np.arange(100))


def test_too_many_folds_are_refused():
    with pytest.raises(ValueError, match=r"10,000 folds.*limit is 1,000"):
        TableEncoder(cv=10_000).fit_transform(np.arange(20_000) % 7, np.arange(20_000.0))


def test_under_a_named_time_new_rows_are_encoded_as_of_theirs(tmp_path):
    X, y = make_messy(301)
    order = np.argsort(X["stamp"].to_numpy())
    X, y = X.iloc[order][["city", "side", "price", "stamp"]], y[order]
    parsed = X.assign(stamp=pd.to_datetime(X["stamp"]), known=pd.to_datetime(X["stamp"]) + pd.Timedelta("20D"))
    cv = Expanding(half_life=["30D", "90D"], time="stamp", label_time="known")
    encoder = TableEncoder(cv=cv, prior=1)
    features = encoder.fit_transform(X.assign(known=parsed["known"].astype(str))[:-1], y[:-1])
    expected = TargetEncoder(["city"], cv=cv, prior=1, stats=["mean", "count"]).fit_transform(parsed, y).to_numpy()
    assert_allclose(features.filter(regex="^city_(mean|count)"), expected[:-1])
    assert not features.filter(like="known").size

    encoder.save(tmp_path / "encoder.mte")
    served = load(tmp_path / "encoder.mte").transform(X[-1:])
    assert_allclose(served.filter(regex="^city_(mean|count)"), expected[-1:])
    assert encoder.transform_one(X.iloc[-1].to_dict()) == pytest.approx(served.iloc[0].to_dict())


def test_kinds_overrule_the_plan():
    X, y = make_messy(300)
    X = X.assign(lists=[[1]] * 300, code=X["shop"].astype(str))
    kinds = {"row": "number", "rooms": "category", "city": "text", "lists": "drop", "code": "number"}
    encoder = TableEncoder(kinds=kinds).fit(X, y)
    assert encoder.plan_.set_index("column")["kind"][list(kinds)].to_dict() == kinds
    assert {"row", "rooms_mean", "code"} <= set(encoder.get_feature_names_out())


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (["city"], "kinds must be a dict"),
        ({"city": "key"}, "kinds must be a dict"),
        ({"town": "drop"}, "kinds names 'town'"),
        ({"city": "number"}, "'city' a number"),
        ({"price": "text"}, "needs text.*'price'"),
    ],
)
def test_bad_kinds(kinds, message):
    with pytest.raises(ValueError, match=message):
        TableEncoder(kinds=kinds).fit(*make_messy(60))


def test_a_table_with_nothing_to_encode_is_refused():
    X, y = make_messy(60)
    with pytest.raises(ValueError, match=r"nothing to encode.*kinds"):
        TableEncoder().fit(X[["row", "same"]], y)


def test_verbose_shows_progress(capsys):
    TableEncoder(verbose=True).fit_transform(*make_messy(60))
    shown = capsys.readouterr().err
    assert all(unit in shown for unit in ("column/s", "key/s", "sweep/s"))


def test_a_wild_number_neither_flattens_a_slope_nor_gives_a_wild_prediction():
    rng = np.random.default_rng(0)
    size = rng.normal(size=400)
    X, y = pd.DataFrame({"size": np.where(np.arange(400) == 7, 1e12, size)}), size + 0.1 * rng.normal(size=400)
    encoder = TableEncoder()
    features = encoder.fit_transform(X, y)
    assert features["size"][7] == 1e12
    assert features["joint"].abs().max() < 6
    assert r2_score(np.delete(y, 7), features["joint"].drop(7)) > 0.95
    served = encoder.transform_one({"size": -1e15})["joint"]
    assert served == pytest.approx(encoder.transform(pd.DataFrame({"size": [size.min()]}))["joint"][0])


def test_text_without_spaces_is_not_taken_for_an_id():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    notes = ["".join(rng.choice(list("一二三四五六七八九十"), 8)) + ("非常好" if good else "非常坏") for good in y]
    assert_array_equal(TableEncoder().fit_transform(pd.DataFrame({"note": notes}), y)["joint"] > 0, y)
