"""Under `Expanding(time=...)`, the query encodes each row as of its own time, on real engines."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from gpu_mte import DatePart, Expanding, ExportError, TargetEncoder, load
from tests.export.engines import ERRORS

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
STATS = ["mean", "count", "since_last"]


def fitted(times, stats=STATS, **cv):
    """One key, whose rows have the targets 0, 1, 4, ..."""
    rows = pa.table({"k": ["a"] * len(times), "at": times})
    encoder = TargetEncoder(["k"], stats=stats, smooth=0, prior=-1, cv=Expanding(time="at", **cv))
    return encoder.fit(rows, np.arange(len(rows)) ** 2.0)


def at(times):
    return pa.table({"k": ["a"] * len(times), "at": times})


def test_labels_arrive_and_fade_by_the_rows_own_time(engine):
    rows = pa.table({"k": ["a", "a", "a"], "at": [0, 10, 20], "known": [1, 35, 21]})
    cv = Expanding(half_life=10, time="at", label_time="known", refresh=10)
    encoder = TargetEncoder(["k"], stats=[*STATS, "recent_count"], smooth=1, prior=0, cv=cv).fit(rows, [8.0, 4, 2])
    expected = [[2 / 1.25, 2, 19, 0.75], [2 / 1.625, 3, 19, 0.875], [1.5 / 1.4375, 3, 20, 0.4375]]
    assert_allclose(engine.encode(encoder, at([29, 39, 40])), expected)


def test_serving_in_sql_equals_training(engine, tmp_path):
    rng = np.random.default_rng(0)
    booked = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.sort(rng.integers(0, 30 * 24, 300)), unit="h")
    rows = pd.DataFrame({"route": rng.integers(0, 6, 300), "booked": booked})
    rows["landed"] = booked + pd.to_timedelta(rng.integers(0, 24 * 25, 300), unit="h")
    rows.loc[299, ["booked", "landed"]] = pd.Timestamp("2024-04-20 05:00")
    encoder = TargetEncoder(
        ["route"],
        crosses=[("route", DatePart("booked", "weekday"))],
        stats=["mean", "std", "frequency", "recent_count", "since_last"],
        cv=Expanding(half_life=["1D", "30D"], time="booked", label_time="landed", refresh="1D"),
    )
    y = rng.normal(size=300) + rows["route"].to_numpy()
    trained = encoder.fit_transform(rows, y)
    encoder.fit(rows[:150], y[:150]).partial_fit(rows[150:-1], y[150:-1]).save(tmp_path / "e")
    served = engine.encode(load(tmp_path / "e"), pa.table(rows[-1:][["route", "booked"]].reset_index(drop=True)))
    assert_allclose(served, trained[-1:], rtol=1e-9)


@pytest.mark.parametrize("refresh", [0.1, 1 / 3, 1e-7, 2.5])
def test_a_float_on_a_multiple_of_refresh_falls_on_the_same_side(engine, refresh):
    multiples = np.concatenate([np.arange(-20, 40), 10**9 + np.arange(20)])
    times = np.concatenate([multiples * refresh, multiples / (1 / refresh), np.nextafter(multiples * refresh, -np.inf)])
    times = times[np.abs(times) > 1e-300]
    engine.check(
        fitted([-30 * refresh], ["recent_count"], refresh=refresh, half_life=1e8 * refresh), at(times), rtol=1e-14
    )


def test_the_column_may_be_finer_than_at_the_fit(engine):
    engine.check(fitted([1, 2, 3], delay=1.5), at([3.0, 3.25, 3.5, 4.5]))
    days = fitted([dt.date(2024, 1, 1), dt.date(2024, 1, 2)])
    engine.check(days, at([dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 0, 0, 0, 1)]))
    if engine.dialect != "postgres":
        engine.check(days, at(pa.array(np.datetime64("2024-01-02", "ns") + np.arange(2))))
    engine.check(fitted([dt.date(9000, 1, 1)]), at([dt.datetime(9000, 1, 1, 1)]))


@pytest.mark.parametrize(("smooth", "dtype"), [(0, "float64"), ("auto", "float64"), ("bayes", "float32")])
def test_what_has_faded_to_nothing_stops_no_query(engine, smooth, dtype):
    rows = pa.table({"k": list("aabbccaa"), "j": list("uvuvuvuv"), "at": [0, 1, 900, 901, 1000, 1001, 1002, 1003]})
    encoder = TargetEncoder(
        ["k", "j"],
        crosses=[("k", "j")],
        stats=["mean", "var", "logit", "recent_count"],
        smooth=smooth,
        dtype=dtype,
        cv=Expanding(half_life=1, time="at"),
    ).fit(rows, [1, 1, 1, 0, 0, 0, 0, 0])
    later = [rows.set_column(2, "at", pa.array([time] * 8)) for time in (1004, 1200, 1700, 1990, 3000, 10**9)]
    engine.check(encoder, pa.concat_tables(later), rtol=1e-10)


@pytest.mark.parametrize(
    ("trained", "served", "message"),
    [
        ([1], [5, None], "Column at must hold a finite time in every row"),
        ([1.0], [5.0, np.inf], "Column at must hold a finite time in every row"),
        ([1, 7], [7, 6], "Column at is before as_of_, 7"),
        ([dt.datetime(2024, 1, 1)], [dt.datetime(2023, 1, 1)], "Column at is before as_of_, 2024-01-01"),
        ([2**60], [2.5], "Column at must hold a whole number"),
        ([dt.datetime(2024, 1, 1)], [dt.datetime(2024, 1, 2), None], "Column at must hold a time .*in every row"),
    ],
)
def test_a_row_without_a_time_or_from_the_past_stops_the_query(engine, trained, served, message):
    with pytest.raises(ERRORS, match=message):
        engine.encode(fitted(trained), at(served))


def test_policies_and_declared_categories(engine):
    rows = pa.table({"k": ["a", "b"], "at": [1, 2]})
    encoder = TargetEncoder(["k"], categories=[["a", "b", "c"]], handle_unknown="nan", cv=Expanding(time="at"))
    engine.check(encoder.fit(rows, [1.0, 2]), pa.table({"k": ["a", "b", "c", "d"], "at": [2] * 4}))
    with pytest.raises(ERRORS, match="Column k has unknown categories"):
        engine.encode(encoder.set_params(handle_unknown="error").fit(rows, [1.0, 2]), pa.table({"k": ["d"], "at": [3]}))


def test_time_that_was_passed_to_fit_stands_still(engine):
    encoder = TargetEncoder(stats=["mean", "recent_count", "since_last"], cv=Expanding(half_life=[1, 5]))
    engine.check(
        encoder.fit(pa.table({"k": list("aab")}), [1.0, 2, 4], time=[0, 1, 3]), pa.table({"k": [*"abc", None]})
    )


def test_durations_as_time(engine):
    encoder = fitted([dt.timedelta(1), dt.timedelta(2)], delay="1D")
    if engine.dialect == "sqlite":
        with pytest.raises(ExportError, match="Column 'at' holds duration values"):
            encoder.to_sql("events", "sqlite")
    else:
        engine.check(encoder, at([dt.timedelta(2), dt.timedelta(3)]))


def test_what_cannot_go_by_time_is_refused_by_name():
    with pytest.raises(ExportError, match=r"Expanding\(time='at'\).*to_sql"):
        fitted([1, 2]).to_onnx()
    encoder = TargetEncoder(["k"], stats="median", cv=Expanding(time="at"))
    encoder.fit_transform(at([1, 2]), [1.0, 2])
    with pytest.raises(ValueError, match="Medians and quantiles cannot be served"):
        encoder.to_sql("events")
