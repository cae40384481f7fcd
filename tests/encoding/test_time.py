"""Time, in cases small enough to work out by hand. `test_time_laws.py` has the generated ones."""

import datetime as dt
import pickle
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from gpu_mte import DataWarning, Expanding, TargetEncoder

pytestmark = pytest.mark.filterwarnings("error::gpu_mte.DataWarning")

START = pd.Timestamp("2025-03-01")


def days(*numbers):
    return START + pd.to_timedelta(numbers, unit="D")


def encoder(stats="mean", smooth=0, prior=0.5, backend="auto", **rule):
    return TargetEncoder(["k"], stats=stats, smooth=smooth, prior=prior, backend=backend, cv=Expanding(**rule))


def stream(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    keys = rng.integers(30, size=n_rows)
    return pd.DataFrame({"k": keys, "t": np.arange(n_rows), "y": keys % 3 + rng.normal(size=n_rows)})


@pytest.mark.parametrize("order", [{"time": [1, 2, 3, 4]}, {}])
def test_counts_see_only_the_past(backend, order):
    counter = TargetEncoder(stats=["count", "frequency"], cv=Expanding(), shuffle=False, backend=backend)
    counts = counter.fit_transform(np.array([7, 7, 7, 8]), np.array([1.0, 0, 1, 0]), **order)
    assert counts.tolist() == [[0, 0], [1, 1], [2, 1], [0, 0]]


def test_half_lives_recent_counts_and_time_since(backend):
    rows = pd.DataFrame({"k": 1, "at": days(0, 1, 3), "y": [1.0, 0, 0]})
    fitted = encoder(["mean", "recent_count", "since_last"], half_life=["1D", "48h"], time="at", backend=backend)
    features = fitted.fit_transform(rows, "y")
    assert list(features) == ["k_1D", "k_2D", "k_recent_count_1D", "k_recent_count_2D", "k_since_last"]
    assert_allclose(features.iloc[2], [1 / 3, 1 / (1 + 2**0.5), 0.375, 2**-1.5 + 0.5, 2 * 86_400])
    assert np.isnan(features.iloc[0, -1])
    assert fitted.as_of_ == days(3)[0]


def test_a_label_waits_for_its_time_and_for_the_refresh(backend):
    rows = pd.DataFrame({"k": 1, "t": [1, 12, 19, 20, 29], "known": [13, 25, 99, 99, 99], "y": [1.0, 0, 0, 0, 0]})
    live = encoder(["mean", "count"], time="t", label_time="known", backend=backend).fit_transform(rows, "y")
    assert live.to_numpy().T.tolist() == [[0.5, 0.5, 1, 1, 0.5], [0, 1, 2, 3, 4]]
    nightly = encoder(["mean", "count"], time="t", label_time="known", refresh=10, backend=backend)
    assert nightly.fit_transform(rows, "y").to_numpy().T.tolist() == [[0.5, 0.5, 0.5, 1, 1], [0, 1, 1, 3, 3]]


def test_a_key_gone_quiet_fades_to_the_prior():
    fitted = encoder(smooth=1, half_life=10, time="t").fit(pd.DataFrame({"k": [1], "t": [0]}), [1.0])
    assert [fitted.transform_one({"k": 1, "t": t})["k"] for t in (10, 10**6)] == pytest.approx([1 / 1.5, 0.5])


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_units_zones_and_containers_do_not_matter(unit):
    rows = pd.DataFrame({"k": 1, "at": days(0, 1, 2.5).tz_localize("UTC"), "y": [1.0, 0, 1]})
    fitted = encoder(["mean", "since_last"], smooth=1, half_life="1D", refresh="1D", time="at")
    expected = fitted.fit_transform(rows, "y").iloc[2].tolist()
    fitted.fit(rows[:2].assign(at=rows["at"].dt.as_unit(unit)), "y")
    later = rows[2:].assign(at=rows["at"].dt.tz_convert("Asia/Kolkata"))
    assert_allclose(fitted.transform(later).iloc[0], expected)
    assert_allclose(fitted.transform(pl.from_pandas(later)).row(0), expected)
    moment = dt.datetime(2025, 3, 3, 7, tzinfo=dt.timezone(dt.timedelta(hours=-5)))
    assert_allclose(list(fitted.transform_one({"k": 1, "at": moment}).values()), expected)


def test_times_further_apart_than_int64_holds(backend):
    fitted = encoder(half_life=4 * 10**18, backend=backend).set_params(columns=None)
    features = fitted.fit_transform(np.zeros(3, int), np.array([9.5, 0.5, 3.0]), time=np.array([-6, 6, 7]) * 10**18)
    assert_allclose(features[:, 0], [0.5, 9.5, 1.5])
    assert_allclose(fitted.encodings_[0], (9.5 * 2**-3.25 + 0.5 * 2**-0.25 + 3) / (2**-3.25 + 2**-0.25 + 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"known": days(1, 0.5, 3)}, ValueError, "'known' is before 'at' in 1 rows, first in row 1"),
        ({"at": [START, pd.NaT, START]}, ValueError, "'at' has missing values"),
        ({"known": [days(1)[0], pd.NaT, days(3)[0]]}, ValueError, "'known' is missing in rows that have a target"),
        ({"known": [1, 2, 3]}, TypeError, "'known' holds times of the kind 'number'"),
        ({"known": days(1, 2, 3).tz_localize("UTC")}, TypeError, "'known' holds times of the kind"),
        ({"at": ["2025-03-01"] * 3}, TypeError, "'at' must hold numbers or datetimes"),
        ({"at": [0, 1, 2], "known": [1, 2, 3]}, TypeError, "half_life must be a plain number, because the time 'at'"),
    ],
)
def test_bad_times_are_refused_by_name_and_change_nothing(change, error, message):
    rows = pd.DataFrame({"k": 1, "at": days(0, 1, 2), "known": days(1, 2, 3), "y": [1.0, 0, 1]})
    fitted = encoder(half_life="1D", time="at", label_time="known").fit(rows, "y")
    with pytest.raises(error, match=message):
        fitted.fit_transform(rows.assign(**change), "y")
    assert fitted.as_of_ == days(2)[0]


def test_serving_needs_the_time_but_not_the_label_time():
    rows = pd.DataFrame({"k": 1, "t": [0, 1], "known": [1, 2], "y": [1.0, 0]})
    fitted = encoder(time="t", label_time="known").fit(rows, "y")
    assert fitted.transform(pd.DataFrame({"k": [1], "t": [1]})).to_numpy().tolist() == [[1.0]]
    with pytest.raises((KeyError, ValueError), match="'t'"):
        fitted.transform(rows[["k"]])
    with pytest.raises((KeyError, ValueError), match="'t'"):
        fitted.transform_one({"k": 1})


def test_doubtful_times_get_warnings():
    rows = stream(50).assign(t=days(*range(50)))
    mistyped = rows.assign(t=rows["t"].where(rows.index != 20, pd.Timestamp("2052-03-21")))
    with pytest.warns(DataWarning, match="'t' has the time 2052-03-21.*fades all other rows"):
        encoder(half_life="7D", time="t").fit(mistyped, "y")
    with pytest.warns(DataWarning, match="delay=30D.*720 times half_life=1h.*no label counts"):
        encoder(smooth=1, delay="30D", half_life="1h", time="t").fit(rows, "y")
    with pytest.warns(DataWarning, match="NaN. Set prior"):
        assert np.isnan(encoder(prior=None, time="t").fit_transform(rows, "y").iloc[0, 0])


def test_rows_from_before_as_of_are_refused_or_encoded_as_of_then():
    rows = stream(50)
    strict, lenient = encoder(time="t").fit(rows, "y"), encoder(time="t", earlier="latest").fit(rows, "y")
    with pytest.raises(
        ValueError, match=r"'t' is before as_of_, 49, in 49 of the rows.*fit_transform.*earlier='latest'"
    ):
        strict.transform(rows)
    with pytest.raises(ValueError, match="before as_of_"):
        strict.transform_one({"k": 1, "t": 48.5})
    assert_array_equal(lenient.transform(rows), strict.transform(rows.assign(t=49)))
    assert lenient.transform_one({"k": 1, "t": 3}) == strict.transform_one({"k": 1, "t": 49})
    with pytest.raises(ValueError, match=r"earlier must be one of \('error', 'latest'\)"):
        encoder(time="t", earlier="prior").fit(rows, "y")


def test_a_late_batch_is_exact_with_a_number_and_refused_under_bayes():
    rows, later = stream(400), stream(30).assign(t=500)
    early, late = rows[:100], rows[100:]
    fixed = encoder(smooth=5, half_life=50, time="t")
    expected = fixed.fit(rows, "y").transform(later)
    assert_allclose(fixed.fit(late, "y").partial_fit(early, "y").transform(later), expected)

    learned = encoder(smooth="bayes", half_life=50, time="t").fit(late, "y")
    before = learned.transform(later)
    with pytest.raises(ValueError, match=r"This batch is late.*100 of its labels"):
        learned.partial_fit(early, "y")
    assert_array_equal(learned.transform(later), before)


def test_a_merge_that_passes_a_new_strength_says_so():
    rows = stream(400)
    first, second = (encoder(smooth="bayes", time="t").fit(part, "y") for part in (rows[:200], rows[200:]))
    with pytest.warns(UserWarning, match="add the rows with partial_fit"):
        first.merge(second)


def test_the_state_holds_only_labels_that_are_not_usable_yet(tmp_path):
    sizes = []
    for n_rows in (2000, 40_000):
        fitted = encoder(delay=100, time="t")
        for start in range(0, n_rows, 1000):
            fitted.partial_fit(stream(1000, start).assign(t=start + np.arange(1000)), "y")
        fitted.save(tmp_path / "encoder")
        sizes.append((tmp_path / "encoder").stat().st_size)
    assert sizes[1] < sizes[0] + 500


def test_a_grid_search_tunes_the_half_life():
    rows = stream(3000)
    rows["y"] += 3 * np.sin(rows["t"] / 300 + rows["k"])
    pipeline = make_pipeline(encoder(smooth=0.1, half_life=1, time="t"), LinearRegression())
    splits = [(np.arange(2900), np.arange(2900, 3000))]
    search = GridSearchCV(pipeline, {"targetencoder__cv__half_life": [30, 30_000]}, cv=splits, error_score="raise")
    assert search.fit(rows[["k", "t"]], rows["y"]).best_params_ == {"targetencoder__cv__half_life": 30}
    assert pipeline[0].cv.half_life == 1


def test_dask_equals_memory_where_whole_half_lives_tie():
    """Such weights lie exactly between two size bins of the "bayes" strength."""
    rows = stream(3000).assign(k=lambda rows: rows["k"] * 7 + rows["t"] % 7, t=lambda rows: rows["t"] // 100)
    blank = encoder(["mean", "count"], smooth="bayes", half_life=1)
    in_memory = blank.fit_transform(rows, "y", time="t")
    assert_allclose(blank.fit_transform(dd.from_pandas(rows, npartitions=7), "y", time="t").compute(), in_memory, 1e-9)


@pytest.mark.parametrize(
    "rule", [{}, {"delay": 7}, {"label_time": "known", "refresh": 40}], ids=["live", "delay", "nightly"]
)
@pytest.mark.parametrize("half_lives", [[0.03, 900], [2, 60]])
def test_compiled_sweeps_equal_numpy_over_many_epochs(rule, half_lives):
    rng = np.random.default_rng(0)
    times = np.cumsum(np.where(rng.random(3000) < 0.002, 1500, rng.integers(0, 3, 3000)))
    rows = pd.DataFrame({"a": (400 * rng.random(3000) ** 3).astype(int), "b": rng.integers(4, size=3000), "t": times})
    rows["known"], rows["w"] = times + rng.choice([0, 30, 2000], 3000), rng.random(3000)
    y = pd.DataFrame({"far": 1e9 + rng.normal(rows["b"]), "class": rng.integers(3, size=3000)})
    y.loc[rng.random(3000) < 0.1, "far"] = np.nan
    order, later = rng.permutation(3000), rows[:200].assign(t=times[-1] + np.arange(200) * 20)
    results = []
    for backend in ("numpy", "numba"):
        stats = ["since_last", "mean", "recent_count", "frequency"]
        cv = Expanding(half_life=half_lives, time="t", **rule)
        fitted = TargetEncoder(["a", "b"], crosses=[("a", "b")], stats=stats, smooth=2, cv=cv, backend=backend)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            trained = fitted.fit_transform(rows.iloc[order], y.iloc[order], sample_weight="w")
        results.append(pd.concat([trained, fitted.transform(later)]))
    assert_allclose(*results, rtol=1e-12, atol=1e-6)


def test_no_own_or_later_target_reaches_a_row_even_in_rounding(backend):
    rows = stream(1500)
    blank = encoder(["mean", "recent_count"], smooth="bayes", half_life=[1, 100], time="t", backend=backend)
    other_future = rows.assign(y=rows["y"].where(rows["t"] < 1200, 0.25))
    rounding = 1e-13 if backend in ("cupy", "cudf") else 0  # Atomics add up the strength's sums in any order.
    assert_allclose(*(blank.fit_transform(own, "y")[:1201] for own in (rows, other_future)), rtol=rounding)


@pytest.mark.parametrize("half_life", [None, 2])
@pytest.mark.parametrize(("y", "first"), [("abbab", [1 / 2]), ("abcab", [1 / 3] * 3)])
def test_before_any_label_is_usable_all_classes_are_equally_likely(backend, y, first, half_life):
    rows = pd.DataFrame({"k": [1, 1, 2, 1, 2], "t": [0, 1, 2, 3, 4], "y": list(y)})
    fitted = encoder(prior=None, time="t", delay=2, half_life=half_life, backend=backend)
    features = fitted.fit_transform(rows, "y").to_numpy()
    assert_allclose(features[:2], [first, first])
    assert set(features[2]) == ({0} if len(first) == 1 else {0, 1})  # The label of the first row is in.

    waiting = encoder(prior=None, time="t", delay=9, half_life=half_life, backend=backend).fit(rows, "y")
    assert_allclose(waiting.transform(rows[-1:]), [first])
    assert_allclose(list(waiting.transform_one({"k": 1, "t": 5}).values()), first)


@pytest.mark.filterwarnings("ignore:One fit on all these rows")
@pytest.mark.parametrize("time", [None, "t"])
@pytest.mark.parametrize("stats", [["mean", "recent_count"], ["mean", "std", "recent_count"]])
@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_weights_may_fade_to_nothing_whatever_numpy_is_told_of_underflow(name, stats, time):
    rows, arguments = stream(300).assign(t=lambda rows: 37 * rows["t"]), {} if time else {"time": "t"}

    def use():
        first, second = (
            encoder(stats, "bayes", backend=name, half_life=[3, 9], delay=5, time=time).set_params(dtype="float32")
            for _ in range(2)
        )
        results = [first.fit_transform(rows[:100], "y", **arguments)]
        first.partial_fit(rows[100:200], "y", **arguments)
        both = first.merge(second.fit(rows[200:], "y", **arguments))
        later = rows[-30:].assign(t=rows["t"].max() + 500 * np.arange(30))
        results += [both.transform(later), list(both.transform_one(later.iloc[7].to_dict()).values()), *both.encodings_]
        return [*results, pickle.loads(pickle.dumps(both)).transform(later), both.to_sql("rows")]

    with np.errstate(all="raise"):
        actual = use()
    for ours, expected in zip(actual, use(), strict=True):
        assert_array_equal(ours, expected)


def test_each_of_many_half_lives_gets_the_column_that_it_would_get_alone():
    rows = stream(30)
    features = encoder(half_life=list(range(1, 301)), time="t").fit_transform(rows, "y")
    for half_life in (1, 170, 300):
        assert_allclose(features[[f"k_{half_life}"]], encoder(half_life=half_life, time="t").fit_transform(rows, "y"))


WEIGHTED = {"means": {}, "spreads": {"stats": ["mean", "std", "median"], "min_count": 3}}


@pytest.mark.parametrize("params", WEIGHTED.values(), ids=WEIGHTED)
@pytest.mark.parametrize("n_whole", [0, 100, 300])
def test_no_later_weight_reaches_a_row(backend, n_whole, params):
    rows = stream(400).assign(w=np.random.default_rng(0).lognormal(size=400))
    rows.loc[: n_whole - 1, "w"] = np.ceil(rows["w"])
    blank = encoder(smooth="bayes", half_life=200, time="t", backend=backend).set_params(**params)
    other_future = rows.assign(w=rows["w"].where(rows["t"] < 299, 1000.5))
    alone = blank.fit_transform(rows[:300], "y", sample_weight="w")
    assert_allclose(blank.fit_transform(other_future, "y", sample_weight="w")[:300], alone, rtol=1e-6)


def test_a_row_weighs_its_labels_by_their_own_mean(backend):
    """A whole weight counts as rows, until there is a fraction. The last row divides by 2.5."""
    rows = pd.DataFrame({"k": 1, "t": [0, 1, 2, 3], "y": [1.0, 0, 1, 0], "w": [5, 1, 1.5, 99]})
    features = encoder(smooth="bayes", prior=0, time="t", backend=backend).fit_transform(rows, "y", sample_weight="w")
    assert_allclose(features["k"], [0, 5 / 6, 5 / 7, (6.5 / 2.5) / 4])


def test_fractional_weights_give_the_same_features_batch_by_batch(backend):
    rows = stream(400).assign(w=np.random.default_rng(0).lognormal(size=400) * np.linspace(0.01, 3, 400))
    blank = encoder(["mean", "std"], "bayes", delay=70, time="t", backend=backend).set_params(min_count=2)
    whole = clone(blank)
    expected, later = whole.fit_transform(rows, "y", sample_weight="w"), rows[:50].assign(t=400 + 2 * np.arange(50))
    for start in range(0, 400, 80):
        features = blank.partial_fit_transform(rows[start : start + 80], "y", sample_weight="w")
        assert_allclose(features, expected[start : start + 80], rtol=1e-6)
    assert_allclose(blank.transform(later), whole.transform(later), rtol=1e-6)
    assert_allclose(blank.encodings_, whole.encodings_, rtol=1e-6)
