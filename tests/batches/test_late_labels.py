"""A daily job: events are counted as they come, and their labels follow up to a week later."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from gpu_mte import Expanding, TargetEncoder
from tests.batches.test_folds import reloaded

KEYS, START, DAY = ["shop", "user"], pd.Timestamp("2025-03-01"), pd.Timedelta("1D")
STATS = ["mean", "count", "frequency", "recent_count", "since_last"]


def month_of_orders(type="binary", n_rows=2400, n_days=30):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": rng.choice(list("abcdef"), n_rows), "user": rng.zipf(1.3, n_rows) % 200})
    rows["at"] = START + pd.to_timedelta(np.sort(rng.integers(0, n_days * 24, n_rows)), unit="h")
    rows["known_at"] = rows["at"] + pd.to_timedelta(rng.integers(0, 7 * 24, n_rows), unit="h")
    score = rng.normal(rows["user"] % 3)
    rows["y"] = {"binary": score > 1, "multiclass": np.digitize(score, [0, 3]), "continuous": score + 1e6}[type]
    rows["y"] = rows["y"].astype(float).mask(rng.random(n_rows) < 0.1)  # Some labels never come.
    rows["weight"] = rng.integers(1, 4, n_rows)
    return rows


def on(rows, column, day):
    return rows[(rows[column] - START) // DAY == day]


def assert_same(actual, expected):
    pd.testing.assert_frame_equal(actual, expected.loc[actual.index], rtol=1e-6)


@pytest.mark.parametrize(("type", "extras"), [("binary", {}), ("continuous", {"sample_weight": "weight"})])
def test_a_month_of_late_labels_retries_and_nightly_files(type, extras, backend):
    orders, cv = (
        month_of_orders(type),
        Expanding(time="at", label_time="known_at", refresh="1D", half_life=["2D", "9D"]),
    )
    encoder = TargetEncoder(KEYS, crosses=[KEYS], stats=STATS, cv=cv, target_type=type, prior=0.3)
    expected = clone(encoder).set_params(backend=backend).fit_transform(orders, "y", **extras)
    # The job at midnight takes the labels of that very moment too.
    orders["taken_at"] = (orders["known_at"] - pd.Timedelta("1s")).clip(lower=orders["at"])
    for day in range(30):
        events, labels = on(orders, "at", day).drop(columns=["y", "known_at"]), on(orders, "taken_at", day)
        if day:
            assert_same(encoder.transform(events), expected)
            row = events.iloc[-1]
            assert encoder.transform_one(row.to_dict()) == pytest.approx(expected.loc[row.name].to_dict(), nan_ok=True)
        for _ in range(1 + (day % 4 == 0)):
            assert_same(encoder.partial_fit_transform(events, batch_id=day, **extras), expected)
            encoder = reloaded(encoder.add_labels(labels, "y", batch_id=day, **extras))


@pytest.mark.parametrize("type", ["binary", "multiclass"])
def test_without_refresh_each_row_sees_those_before_it_in_its_batch(type, backend):
    orders, cv = month_of_orders(type, 600, 12), Expanding(time="at", label_time="known_at")
    orders.loc[:2, ["y", "known_at"]] = pd.DataFrame(
        {"y": [0, 1, 2 * (type == "multiclass")], "known_at": orders["at"][:3]}
    )
    encoder = TargetEncoder(KEYS, stats=STATS, cv=cv, target_type=type, backend=backend)
    expected = clone(encoder).fit_transform(orders, "y")
    is_same_day = orders["at"].dt.date == orders["known_at"].dt.date
    for day in range(12):
        if day:
            encoder.add_labels(on(orders[~is_same_day], "known_at", day), "y")
        events = on(orders.assign(y=orders["y"].where(is_same_day)), "at", day)
        assert_same(encoder.partial_fit_transform(events, "y"), expected)


def test_labels_that_are_overdue_give_the_same_sums():
    orders = month_of_orders()
    encoder = TargetEncoder(KEYS, stats=STATS, cv=Expanding(time="at", half_life="5D"), target_type="binary", smooth=4)
    new = orders[:50].assign(at=START + 31 * DAY)
    late = (
        clone(encoder).partial_fit(orders[[*KEYS, "at"]]).add_labels(orders[1000:], "y").add_labels(orders[:1000], "y")
    )
    assert_same(late.transform(new), encoder.fit(orders, "y").transform(new))
    encoder.set_params(smooth="bayes")
    late = clone(encoder).partial_fit(orders[[*KEYS, "at"]]).add_labels(orders, "y")
    assert_same(late.transform(new), encoder.fit(orders, "y").transform(new))


def test_mistakes_are_refused_and_change_nothing():
    orders = month_of_orders()
    encoder = TargetEncoder(KEYS, stats=STATS, cv=Expanding(time="at"), target_type="binary", prior=0.3)
    encoder.partial_fit_transform(orders[:500], "y", batch_id=1)
    before = encoder.transform(orders[500:])
    for call, message in [
        (lambda: encoder.add_labels(orders[400:600], "y"), "have not been added"),
        (lambda: encoder.partial_fit_transform(orders[400:600], "y"), "their own future"),
        (lambda: encoder.partial_fit_transform(orders[:500], "y", batch_id=1), "was added already"),
        (lambda: TargetEncoder(KEYS).fit(orders, "y").add_labels(orders, "y"), r"needs cv=Expanding\(time"),
        (lambda: TargetEncoder(KEYS).partial_fit_transform(orders, "y"), r"needs cv=Expanding\(time"),
        (lambda: clone(encoder).add_labels(orders, "y"), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same(encoder.transform(orders[500:]), before)
    assert encoder.partial_fit_transform(orders[:0], "y").shape == (0, before.shape[1])
