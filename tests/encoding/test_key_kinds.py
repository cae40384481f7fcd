"""Bins, date parts and hierarchies, against the same categories made by hand."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from gpu_mte import Bins, ColumnTypeError, DatePart, Expanding, TargetEncoder, Within, load
from tests.containers import CONTAINERS, column, values

PARTS = {
    "hour": lambda at: at.dt.hour,
    "weekday": lambda at: at.dt.day_of_week,
    "day": lambda at: at.dt.day,
    "week": lambda at: at.dt.isocalendar().week,
    "month": lambda at: at.dt.month,
    "year": lambda at: at.dt.year,
    "date": lambda at: at.dt.date,
}


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"price": rng.lognormal(size=300), "town": rng.integers(0, 9, 300)})
    frame["land"] = rng.choice(["no", "se", None], 300)
    frame["at"] = pd.to_datetime(rng.integers(-(10**8), 10**8, 300), unit="s")
    frame.loc[::17, ["price", "at"]] = None
    return frame.assign(y=rng.normal(frame["town"]))


def served(encoder, frame):
    return [list(encoder.transform_one(row).values()) for row in frame.to_dict("records")]


@pytest.mark.parametrize("cv", [5, 70, Expanding()])
@pytest.mark.parametrize("bins", [4, [0.5, 1, 3]])
def test_bins_equal_a_cut_column(backend, sales, bins, cv):
    edges = sales["price"].quantile([0.25, 0.5, 0.75]) if bins == 4 else bins
    cut = sales.assign(price_bin=pd.cut(sales["price"], [-np.inf, *edges, np.inf], right=False))
    ours, plain = (
        TargetEncoder([key], crosses=[(key, "land")], cv=cv, stats=["mean", "count"], backend=backend)
        for key in (Bins("price", bins), "price_bin")
    )
    pd.testing.assert_frame_equal(ours.fit_transform(sales, "y"), plain.fit_transform(cut, "y"))
    assert_allclose(served(ours, sales), plain.transform(cut))
    assert_allclose(ours.categories_[0], [-np.inf, *edges, np.nan])


@pytest.mark.parametrize("container", CONTAINERS)
def test_bins_are_closed_on_the_left_and_open_at_the_ends(container):
    make = CONTAINERS[container]
    encoder = TargetEncoder(Bins(0, [1, 2]), smooth=0).fit(make({"x": [0, 1, 2, None]}), [1.0, 2, 3, 4])
    new = [-np.inf, 0.999, 1.0, 1.999, 2.0, np.inf, None]
    assert_array_equal(column(encoder.transform(make({"x": new}))), [1, 1, 2, 2, 3, 3, 4])


def test_a_value_that_fills_most_bins_gets_one_to_itself():
    amounts = [0] * 90 + list(range(1, 11))
    encoder = TargetEncoder([Bins(0, 4)], smooth=0).fit(amounts, np.sign(amounts) * 1.0)
    assert_array_equal(column(encoder.transform([0, 1, 10])), [0, 1, 1])


def test_later_batches_keep_the_edges_of_the_first(sales):
    encoder = TargetEncoder([Bins("price", 3)]).partial_fit(sales[:100], "y").partial_fit(sales[100:], "y")
    edges = sales["price"][:100].quantile([1 / 3, 2 / 3]).tolist()
    expected = TargetEncoder([Bins("price", edges)]).fit(sales, "y")
    assert_allclose(encoder.transform(sales), expected.transform(sales))
    with pytest.raises(ValueError, match=r"'price'.* list of edges"):
        encoder.merge(clone(encoder).fit(sales[100:], "y"))


@pytest.mark.parametrize("zone", [None, "Asia/Kathmandu", "America/New_York"])
@pytest.mark.parametrize("part", PARTS)
def test_date_parts_equal_those_of_pandas(backend, sales, part, zone):
    sales["at"] = sales["at"].dt.tz_localize("UTC").dt.tz_convert(zone)
    by_hand = sales.assign(**{f"at_{part}": PARTS[part](sales["at"])})
    ours, plain = (TargetEncoder([key], smooth=1, backend=backend) for key in (DatePart("at", part), f"at_{part}"))
    pd.testing.assert_frame_equal(ours.fit_transform(sales, "y"), plain.fit_transform(by_hand, "y"))
    elsewhere = sales.assign(at=sales["at"].dt.tz_convert("Europe/Oslo")) if zone else sales
    assert_allclose(ours.transform(elsewhere), plain.transform(by_hand))
    assert_allclose(served(ours, elsewhere[:40]), plain.transform(by_hand[:40]))


def test_date_parts_of_dates():
    days = [dt.date(2024, 1, 1), dt.date(2024, 1, 8), dt.date(2024, 1, 2)]
    encoder = TargetEncoder([DatePart(0, "weekday")], smooth=0).fit(days, [1.0, 3, 7])
    assert_array_equal(encoder.categories_[0], [0, 1])
    assert encoder.transform_one({0: dt.date(1969, 12, 29)}) == {"x0_weekday": 2}


def test_a_child_shrinks_toward_its_parent(backend):
    X = pd.DataFrame({"town": ["a", "a", "b"], "land": ["no", "se", "se"]})
    encoder = TargetEncoder([Within("town", "land")], smooth=1, backend=backend).fit(X, [0.0, 3, 6])
    new = pd.DataFrame({"town": ["a", "a", "b", "new", "a"], "land": ["no", "se", "no", "se", "new"]})
    expected = [(0 + 1.5) / 2, (3 + 4) / 2, 1.5, 4, 3]  # The prior is 3, and the lands get 1.5 and 4.
    assert_allclose(encoder.transform(new)["town_in_land"], expected)
    assert_allclose(np.ravel(served(encoder, new)), expected)
    assert list(encoder.table(Within("town", "land"))) == ["town", "land", "count", "town_in_land"]


def test_keys_nest_and_survive_saving_and_batches(backend, sales, tmp_path):
    hour, town = DatePart("at", "hour"), Within("town", "land")
    columns, crosses = [Within(Bins("price", [1]), "town", "land"), hour], [(town, hour)]
    whole = TargetEncoder(columns, crosses=crosses, stats=["mean", "var", "min", "max"], backend=backend)
    clone(whole).fit(sales[:100], "y").save(tmp_path / "first")
    first = load(tmp_path / "first")
    assert (first.columns, first.crosses_) == (columns, crosses)
    merged = first.merge(clone(whole).fit(sales[100:200], "y"))
    batched = pickle.loads(pickle.dumps(first.partial_fit(sales[100:200], "y")))
    expected = whole.fit(sales[:200], "y").transform(sales)
    assert list(expected)[::4] == ["price_bin_in_town_in_land", "at_hour", "town_in_land_x_at_hour"]
    for encoder in (merged, batched):
        assert_allclose(values(encoder.transform(sales)), expected, rtol=1e-6)
        assert_allclose(served(encoder, sales[190:]), expected[190:], rtol=1e-6)


def test_the_search_crosses_derived_keys():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(2000), "k": rng.integers(0, 2, 2000)})
    encoder = TargetEncoder([Bins("x", 2), "k"], crosses="auto").fit(X, (X["x"] > 0.5) ^ (X["k"] == 1))
    assert encoder.crosses_ == [(Bins("x", 2), "k")]


@pytest.mark.parametrize("bins", [1, 0, True, 2.5, "4", [], [2, 1], [1, 1], [1, np.nan], [np.inf], ["a"], [[1, 2]]])
def test_bad_bins_name_the_column(bins):
    with pytest.raises(ValueError, match="bins of column 'price'"):
        Bins("price", bins)


def test_other_mistakes_name_the_column(sales):
    with pytest.raises(ValueError, match="part of column 'at'"):
        DatePart("at", "minute")
    with pytest.raises(ValueError, match="'town' lies in"):
        Within("town")
    with pytest.raises(ValueError, match="'town' twice"):
        TargetEncoder([Within("town", "town")]).fit(sales, "y")
    for key in (Bins("land", 3), Bins("land", [1]), Bins("at", 3), DatePart("price", "hour")):
        with pytest.raises(ColumnTypeError, match=repr(key.column)):
            TargetEncoder([key]).fit(sales, "y")
    encoder = TargetEncoder([DatePart("at", "hour")]).fit(sales, "y")
    with pytest.raises(ColumnTypeError, match=r"'at'.* time zone"):
        encoder.transform_one({"at": dt.datetime(2024, 1, 1, tzinfo=dt.UTC)})
