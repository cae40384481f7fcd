"""Keys that are probably a mistake get one warning that says how, and ordinary ones get none."""

import datetime as dt
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from benchmarks import tables
from gpu_mte import DataWarning, Expanding, JointEncoder, TableEncoder, TargetEncoder, load
from gpu_mte.data.unseen import FULL_CHECK_EVERY, sample_step
from tests import public_tables
from tests.containers import CONTAINERS, column
from tests.data_warnings import only_warning
from tests.doubles import recording
from tests.released.cases import KEY_KINDS

pytestmark = pytest.mark.filterwarnings("error::gpu_mte.DataWarning")

NOON = dt.datetime(2024, 5, 1, 12)
TOWNS = [f"town {number}" for number in range(10)]
MISTAKES = {
    "blank for missing": ([None, "a"], ["", "a"], "has '' where training had missing .*missing value is spelled"),
    "N/A for missing": ([None, "a"], ["N/A"], "has 'N/A' where training had missing"),
    "missing for blank": (["", "a"], [None, "a"], r"has missing \(None or NaN\) where training had ''"),
    "nothing but gaps": (["N/A", "a"], [None], r"has missing \(None or NaN\) where training had 'N/A'"),
    "zeros": (["007", "008"], ["7", "8"], "has '7' where training had '007'. They differ in leading or trailing zeros"),
    "case": (["Oslo", "Lima"], ["OSLO ", "Lima"], "has 'OSLO ' where training had 'Oslo'. .* in spaces and case"),
    "float32": ([0.1, 0.5], [float(np.float32(0.1)), 0.5], "where training had 0.1. .* float32 cannot hold"),
    "time of day": ([NOON, NOON.replace(day=2)], [NOON.replace(hour=0)], "differ in the time of day"),
    "sentinel": ([None, 1, 2], [-999, 1, 2], "no longer has missing .* 33.3% .* the unseen -999 in 33.3%"),
    "renamed": (["Peking", "Oslo"], ["Beijing", "Oslo"], "no longer has 'Peking'.* the unseen 'Beijing'"),
    "other words": (TOWNS, list("abcdefghij"), "such as 'a', .* 100% of the rows are unseen .* against 0% expected"),
    "other ids": (list(range(10)), list(range(100, 110)), "such as 100, .* 100% of the rows are unseen"),
}


def fitted(keys, **params):
    return TargetEncoder(smooth=0, **params).fit(pd.DataFrame({"k": keys}), np.arange(len(keys)) % 2)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_once_and_changes_no_number(backend, name):
    old, new, message = MISTAKES[name]
    encoder, rows = fitted(old * 30, backend=backend), pd.DataFrame({"k": new * 30})
    encoded = only_warning(lambda: encoder.transform(rows), f"Column 'k' .*{message}")
    assert encoded["k"][0] == 0.5
    assert_array_equal(encoder.transform(rows), encoded)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["blank for missing", "missing for blank", "case", "sentinel"])
def test_in_every_container(container, name):
    old, new, message = MISTAKES[name]
    make = CONTAINERS[container]
    encoder = TargetEncoder(smooth=0).fit(make({"k": old * 30}), np.arange(30 * len(old)) % 2)
    message = message.replace("-999", r"-999(\.0)?")
    with pytest.warns(DataWarning, match=message) as caught:
        assert column(encoder.transform(make({"k": new * 30})))[0] == 0.5
    assert len(caught) == 1


@pytest.mark.parametrize(
    "params",
    [
        {"handle_missing": "prior"},
        {"handle_missing": "nan", "handle_unknown": "nan"},
        {"columns": [], "crosses": [("k", "other")]},
        {"categories": [["", "a"], [1]]},
        {"cv": Expanding(half_life=5), "shuffle": False},
    ],
)
def test_under_every_policy(params):
    encoder = TargetEncoder(**params).fit(pd.DataFrame({"k": ["", "a"] * 30, "other": 1}), [0, 1] * 30)
    only_warning(lambda: encoder.transform(pd.DataFrame({"k": [None, "a"] * 30, "other": 1})), "training had ''")


@pytest.mark.parametrize("kind", sorted(set(KEY_KINDS) - {"bool", "empty"}))
def test_every_kind_of_key_can_be_shown(kind):
    old, new = ([KEY_KINDS[kind](number) for number in range(start, start + 6)] * 20 for start in (0, 10))
    encoder = TargetEncoder().fit(old, np.arange(120) % 2)
    only_warning(lambda: encoder.transform([*new, None]), "100% of the rows are unseen")
    with pytest.raises(ValueError, match="unknown categories in 120 rows"):
        encoder.set_params(handle_unknown="error").fit(old, np.arange(120) % 2).transform(new)


def test_a_column_that_was_all_gaps_in_training():
    only_warning(lambda: fitted([None] * 60).transform(pd.DataFrame({"k": [""] * 9})), "where training had missing")


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("name", ["cupy", "cudf"])
def test_in_cudf_frames(cudf, name, dtype):
    old, new = (cudf.from_pandas(pd.DataFrame({"k": [key, "a"] * 30}, dtype=dtype)) for key in ("N/A", None))
    encoder = TargetEncoder(backend=name).fit(old, np.arange(60) % 2)
    only_warning(lambda: encoder.transform(new), "has missing .* where training had 'N/A'")


def test_when_rows_are_encoded_as_of_their_time():
    rows = pd.DataFrame({"k": TOWNS * 30, "at": np.arange(300)})
    encoder = TargetEncoder(["k"], cv=Expanding(delay=200, time="at"), prior=0).fit(rows, np.arange(300) % 2)
    encoder.transform(later := rows.assign(at=400))
    copy = pickle.loads(pickle.dumps(encoder))
    only_warning(lambda: encoder.transform(later.assign(k=rows["k"].str.upper())), "differ in case")
    only_warning(lambda: copy.transform_one({"k": "TOWN 1", "at": 400}), "differ in case")


def test_the_error_for_an_unknown_value_says_what_it_resembles():
    with pytest.raises(ValueError, match=r"first 'OSLO' in row 1.*'Oslo', from which it differs in case"):
        fitted(["Oslo", "Lima"], handle_unknown="error").transform(pd.DataFrame({"k": ["Lima", "OSLO"]}))


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_a_large_call_on_threads_warns_for_each_column_at_the_users_line(name):
    ids = np.arange(200_000) % 50
    encoder = TargetEncoder(backend=name, n_jobs=2).fit(pd.DataFrame({"a": ids, "b": ids, "c": ids}), ids % 2)
    with pytest.warns(DataWarning) as caught:
        encoder.transform(pd.DataFrame({"a": ids + 100, "b": ids, "c": ids + 100}))
    assert [(str(warning.message)[:10], warning.filename) for warning in caught] == [
        ("Column 'a'", __file__),
        ("Column 'c'", __file__),
    ]


def test_a_small_category_is_missed_among_many_expected_new_ids():
    rng = np.random.default_rng(0)

    def ids(gap):
        return np.where(rng.random(4000) < 0.02, gap, np.char.mod("id%d", rng.integers(0, 6000, 4000)).astype(object))

    encoder = fitted(ids(None))
    only_warning(lambda: encoder.transform(pd.DataFrame({"k": ids("")})), "has '' where training had missing")


def test_padding_is_found_among_more_ids_than_are_compared():
    ids = np.random.default_rng(0).integers(0, 60_000, 150_000)
    encoder = fitted(np.char.mod("%08d", ids))
    only_warning(lambda: encoder.transform(pd.DataFrame({"k": ids[:5000].astype(str)})), "leading or trailing zeros")


def test_a_mistake_is_found_at_once_after_many_calls_with_some_drift():
    encoder = fitted(TOWNS * 100)
    for day in range(21):
        encoder.transform(pd.DataFrame({"k": TOWNS * 20 + [f"new {day} {number}" for number in range(8)]}))
    only_warning(lambda: encoder.transform(pd.DataFrame({"k": TOWNS * 20}).map(str.upper)), "differ in case")


def test_stored_encoders_warn_too_and_batches_do_not_repeat_it(tmp_path):
    encoder, rows = fitted([None, "a"] * 30), pd.DataFrame({"k": [""] * 30})
    encoder.save(tmp_path / "encoder")
    for copy in (load(tmp_path / "encoder"), pickle.loads(pickle.dumps(encoder)), encoder):
        only_warning(lambda copy=copy: copy.transform(rows), "has '' where")
    encoder.partial_fit(pd.DataFrame({"k": ["a"]}), [1]).transform(rows)


@pytest.mark.parametrize(("old", "new"), [(None, ""), ("", None), ("N/A", float("nan")), ("Oslo", "OSLO ")])
def test_one_row_at_a_time(old, new):
    encoder = fitted([old, "a"] * 100)
    encoder.transform_one({"k": "an ordinary new value"})
    assert only_warning(lambda: encoder.transform_one({"k": new}), "Column 'k' has .* where training had") == {"k": 0.5}
    encoder.transform_one({"k": new})


@pytest.mark.parametrize("n_rows", [None, 6])
@pytest.mark.parametrize(
    ("spell", "mistake", "message"),
    [
        (int, lambda number: number + 10**6, "many values that training did not.*% of the rows"),
        (lambda number: NOON + dt.timedelta(number), lambda number: NOON - dt.timedelta(1 + number), "many values"),
        ("{:06d}".format, str, "leading or trailing zeros"),
    ],
    ids=["ids", "dates", "zeros"],
)
def test_rows_that_come_a_few_at_a_time_are_judged_together(spell, mistake, message, n_rows):
    rng = np.random.default_rng(0)
    encoder = fitted(list(map(spell, rng.integers(0, 2000, 4000).tolist())))

    def serve(spell):
        for numbers in rng.integers(0, 2000, (330 // (n_rows or 1), n_rows or 1)).tolist():
            keys = list(map(spell, numbers))
            encoder.transform(pd.DataFrame({"k": keys})) if n_rows else encoder.transform_one({"k": keys[0]})

    serve(spell)
    only_warning(lambda: serve(mistake), message)


def test_one_new_customer_may_send_many_single_rows():
    encoder = fitted(TOWNS * 100)
    assert [encoder.transform_one({"k": "new"}) for _ in range(500)] == [{"k": 0.5}] * 500


@pytest.mark.parametrize(("old", "new"), [(None, ""), (None, "N/A"), ("", None), ("007", "7"), ("Oslo", "OSLO ")])
def test_four_rows_are_enough_for_another_spelling(old, new):
    encoder = TargetEncoder(smooth=0).fit([old, old, "a", "a"], [1, 1, 0, 0])
    assert only_warning(lambda: encoder.transform([new]), "where training had").tolist() == [[0.5]]


@pytest.mark.parametrize("n_trial_rows", [0, 5])
def test_a_trial_does_not_use_up_the_full_check_of_the_first_call(backend, n_trial_rows):
    encoder = fitted([*TOWNS, None] * 1000, backend=backend)
    encoder.transform(pd.DataFrame({"k": TOWNS[:n_trial_rows]}))
    keys = TOWNS * 1000
    keys[1:400:17] = [""] * 24
    only_warning(lambda: encoder.transform(pd.DataFrame({"k": keys})), "has '' where")


def test_on_dask():
    import dask.dataframe as dd

    rows = dd.from_pandas(pd.DataFrame({"k": ["OSLO"] * 90}), npartitions=3)
    with pytest.warns(DataWarning, match="differ in case"):
        fitted(["Oslo", "Lima"] * 30).transform(rows).compute(scheduler="sync")


@pytest.mark.parametrize("weight", [None, 1e-4, 1, 250])
@pytest.mark.parametrize("n_ids", [300, 3000, 10**9])
def test_new_ids_that_were_to_be_expected(n_ids, weight, tmp_path):
    rng = np.random.default_rng(0)
    encoder = TargetEncoder(smooth=1)
    for _ in range(2):
        weights = weight and weight * rng.lognormal(size=1000)
        encoder.partial_fit(rng.integers(0, n_ids, 1000), rng.random(1000), sample_weight=weights)
    encoder.save(tmp_path / "encoder")
    for served in (encoder, load(tmp_path / "encoder")):
        for n_rows in [1, 3, 10, 100, 20_000] * 4:
            assert len(served.transform(rng.integers(0, n_ids, n_rows))) == n_rows


@pytest.mark.parametrize(
    "new",
    [
        ["a new customer"] * 200,
        TOWNS * 20 + list("abcdefghij"),
        TOWNS * 50 + ["TOWN 1"],
        TOWNS[:2] * 50 + ["a new town"] * 12,
        list("abcde"),
    ],
    ids=["one new customer", "drift", "a typing slip", "a slice of the table", "a few rows"],
)
def test_ordinary_surprises(new):
    assert len(fitted(TOWNS * 1000).transform(pd.DataFrame({"k": new}))) == len(new)


def test_values_left_out_of_the_declared_categories_are_expected():
    assert len(fitted(TOWNS * 30, categories=[TOWNS[:2]]).transform(pd.DataFrame({"k": TOWNS * 30}))) == 300


def test_pruned_values_are_expected_and_a_mistake_still_shows():
    keys = TOWNS * 50 + ["TOWN 1"] * 3 + [f"village {number}" for number in range(200)] * 2
    for encoder in (fitted(keys, min_count=5), fitted(keys).prune(5)):
        encoder.transform(pd.DataFrame({"k": keys}))
        encoder.transform_one({"k": "TOWN 1"})
        only_warning(lambda encoder=encoder: encoder.transform(pd.DataFrame({"k": keys}).map(str.upper)), "in case")


@pytest.mark.parametrize("kind", [JointEncoder, TableEncoder])
def test_the_other_encoders_warn_too(kind):
    X = pd.DataFrame({"k": TOWNS * 30})
    encoder = only_warning(lambda: kind().fit(X, ["yes", "no", "N/A"] * 100), "the blank 'N/A'")
    copy = pickle.loads(pickle.dumps(encoder))
    only_warning(lambda: encoder.transform(X.map("'{}'".format)), "differ in quotes")
    only_warning(lambda: [copy.transform_one({"k": f"shop {number}"}) for number in range(200)], "many values")


@pytest.mark.parametrize("name", tables.available())
def test_public_tables_split_at_random(name):
    table = tables.load(name)
    X, y = table.sample(30_000)
    X = X[table.categorical]
    for n_train in (len(X) // 50, len(X) * 3 // 4):
        encoder = TargetEncoder(smooth=5, backend="numpy").fit(X[:n_train], y[:n_train])
        for n_rows in (len(X), 200, 10):
            assert len(encoder.transform(X[n_train:][:n_rows])) == min(n_rows, len(X) - n_train)
        for row in X[n_train:][:200].to_dict("records"):
            encoder.transform_one(row)


def test_two_readers_of_one_public_table():
    table = public_tables.load("open_payments")
    X, y = table.sample(20_000)
    encoder = TargetEncoder().fit(X[:15_000], y[:15_000])
    served = pl.read_csv(io.StringIO(X[15_000:].to_csv(index=False)), infer_schema=False).fill_null("")
    with pytest.warns(DataWarning, match="has '' where training had missing") as caught:
        encoder.transform(served)
    assert [str(warning.message).split("'")[1] for warning in caught] == list(X.columns[X.isna().mean() > 0.01])


@pytest.mark.parametrize("method", ["fit", "fit_transform", "partial_fit"])
def test_a_measurement_taken_for_a_key(backend, method):
    X = pd.DataFrame({"price": np.random.default_rng(0).random(200), "shop": np.arange(200) % 4})
    learn = getattr(TargetEncoder(backend=backend), method)
    only_warning(lambda: learn(X, np.arange(200) % 2), r"Column 'price' .* Bins\('price', ")


@pytest.mark.parametrize("keys", [np.arange(200.0), np.arange(200) % 9 / 2, np.arange(200), np.arange(10) / 7])
def test_ids_sizes_and_tiny_tables_are_not_measurements(keys):
    assert len(fitted(keys).categories_[0]) == len(set(keys))


def test_the_sample_is_bounded_whatever_the_size_of_the_call():
    calls = [n_rows for power in range(12, 31) for n_rows in (2**power + 1, 2 << power)]
    sizes = [len(range(0, n_rows, sample_step(n_rows))) for n_rows in calls]
    assert 1024 <= min(sizes) < max(sizes) <= 4096


def test_a_gpu_is_waited_for_only_in_full_checks(cupy):
    ids = cupy.arange(3000) % 10
    encoder = TargetEncoder(smooth=0).fit(ids, ids % 2)
    encoder.transform(ids)
    with recording() as ledger:
        for _ in range(FULL_CHECK_EVERY - 1):
            encoder.transform(ids + 100)
    assert ledger.synchronisations == 0
    only_warning(lambda: encoder.transform(ids + 100), r"such as 100, 10\d, 10\d")


def test_a_warning_made_an_error_leaves_the_encoder_unfitted():
    encoder = TargetEncoder()
    with warnings.catch_warnings(action="error"), pytest.raises(DataWarning):
        encoder.fit(np.arange(100) / 7, np.arange(100) % 2)
    assert not hasattr(encoder, "categories_")


def test_one_id_that_a_float_has_rounded_warns_as_a_frame_does():
    rows = pd.DataFrame({"u": 2**60 + 1 + 1024 * np.arange(2000).repeat(2)})
    for serve in (lambda e, row: e.transform(pd.DataFrame([row])), TargetEncoder.transform_one):
        with pytest.warns(DataWarning, match="Column 'u' has .* where training had 1152921504606846977"):
            serve(TargetEncoder().fit(rows, np.arange(4000.0)), {"u": float(2**60 + 1)})
