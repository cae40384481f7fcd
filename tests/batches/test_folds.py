"""Sums by fold, and batches that are retried."""

import io
import pickle
from datetime import date

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from gpu_mte import Expanding, TargetEncoder, load

KEYS = ["city", "user"]


def batches(rows, size=400):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def reloaded(encoder):
    file = io.BytesIO()
    encoder.save(file)
    return load(file.getvalue())


def test_against_a_loop_over_the_other_folds(visits, backend):
    rows, encoder = visits.dropna(subset="amount"), TargetEncoder(["user"], smooth=2, backend=backend)
    for batch in batches(rows):
        encoder.partial_fit(batch, "amount", fold_ids=batch["fold"])
    expected = []
    for user, fold in rows[["user", "fold"]][::40].to_numpy():
        others = rows[rows["fold"] != fold]
        own = others["amount"][others["user"] == user]
        expected.append((own.sum() + 2 * others["amount"].mean()) / (len(own) + 2))
    assert_allclose(encoder.transform(rows[::40], fold_ids=rows["fold"][::40])["user"], expected)


@pytest.mark.parametrize("y", ["amount", "label", ["amount", "label"]])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"crosses": [KEYS], "stats": ["mean", "count", "frequency", "std"], "smooth": "auto"},
        {"crosses": [KEYS], "min_count": 4, "handle_missing": "nan", "remainder": "keep", "dtype": "float32"},
    ],
)
def test_batches_merges_and_files_equal_fit_transform(visits, y, params):
    types = {"amount": "continuous", "label": "multiclass"}
    whole = TargetEncoder(KEYS, target_type=[types[name] for name in np.atleast_1d(y)], **params)
    extras = {"fold_ids": "fold", "sample_weight": "weight"}
    first, second = clone(whole), clone(whole)
    for number, batch in enumerate(batches(visits)):
        (first if number < 3 else second).partial_fit(batch, y, **extras)
        first = reloaded(first)
    merged = reloaded(pickle.loads(pickle.dumps(second)).merge(first))
    features = pd.concat([merged.transform(batch, fold_ids="fold") for batch in batches(visits, 700)])
    pd.testing.assert_frame_equal(features, whole.fit_transform(visits, y, **extras), rtol=1e-6)
    pd.testing.assert_frame_equal(merged.transform(visits), whole.transform(visits), rtol=1e-6)
    row = {"city": "a", "user": 3}
    assert merged.transform_one(row) == pytest.approx(whole.transform_one(row))


def test_a_rows_own_target_never_reaches_its_features(visits):
    def features(rows):
        encoder = TargetEncoder(KEYS, crosses=[KEYS], stats=["mean", "count", "std"], noise=0.1)
        for batch in batches(rows):
            encoder.partial_fit(batch, "amount", fold_ids="fold")
        return encoder.transform(rows, fold_ids="fold")

    rows = visits.dropna(subset="amount")
    is_changed = rows["fold"] == "p"
    before, after = features(rows), features(rows.assign(amount=rows["amount"] + 9 * is_changed))
    pd.testing.assert_frame_equal(before[is_changed], after[is_changed], check_exact=True)
    assert not np.allclose(before[~is_changed], after[~is_changed])


def test_folds_that_cannot_be_honoured_are_refused_and_change_nothing(visits):
    rows = visits[500:]
    by_fold, plain = TargetEncoder(KEYS).partial_fit(rows, "label", fold_ids="fold"), TargetEncoder(KEYS)
    plain.partial_fit(rows, "label")
    before = by_fold.transform(rows, fold_ids="fold")
    one_fold = TargetEncoder(KEYS).partial_fit(visits[:500], "label", fold_ids="fold")
    for call, message in [
        (lambda: by_fold.partial_fit(rows, "label"), "fold_ids for some"),
        (lambda: plain.partial_fit(rows, "label", fold_ids="fold"), "fold_ids for some"),
        (lambda: plain.merge(by_fold), "fold_ids for some"),
        (lambda: by_fold.partial_fit(rows, "label", fold_ids=rows["user"].astype(str)), "at most 64 folds"),
        (lambda: by_fold.partial_fit(rows, "label", fold_ids="group"), "fold"),
        (lambda: plain.transform(rows, fold_ids="fold"), "no sums by fold"),
        (lambda: by_fold.prune().transform(rows, fold_ids="fold"), "no sums by fold"),
        (lambda: by_fold.transform(rows[:1], fold_ids=["z"]), "not among the fitted folds"),
        (lambda: by_fold.transform(rows, fold_ids=["p"]), "rows"),
        (lambda: one_fold.transform(visits[:5], fold_ids="fold"), "single value"),
        (lambda: TargetEncoder(KEYS, cv=Expanding()).partial_fit(rows, "label", fold_ids="fold"), "no folds"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    pd.testing.assert_frame_equal(by_fold.transform(rows, fold_ids="fold"), before)


@pytest.mark.parametrize("name", [int, np.int64, "day {}".format, lambda number: date(2025, 1, 1 + number)])
def test_a_retried_batch_counts_once(visits, name):
    encoder = TargetEncoder(KEYS, stats=["mean", "count"])
    parts = batches(visits)
    for number in [0, 0, 1, 2, 1, 3, 4, 5, 0, 6, 7, 7]:
        encoder = reloaded(encoder.partial_fit(parts[number], "label", batch_id=name(number)))
    once = TargetEncoder(KEYS, stats=["mean", "count"]).fit(visits, "label")
    pd.testing.assert_frame_equal(encoder.transform(visits[:50]), once.transform(visits[:50]))


def test_batch_ids_through_merge_a_failed_call_and_a_new_fit(visits):
    def count(encoder):
        return encoder.table("user")["count"].sum()

    a, b = (TargetEncoder(KEYS).partial_fit(visits[:100], "label", batch_id=name) for name in "ab")
    merged = a.merge(b)
    assert count(merged.partial_fit(visits[:100], "label", batch_id="b")) == 200
    with pytest.raises(ValueError, match="Both encoders hold the batch 'a'"):
        merged.merge(a)
    with pytest.raises(ValueError, match="no column"):
        merged.partial_fit(visits[:100], "absent", batch_id="c")
    assert count(merged.partial_fit(visits[:100], "label", batch_id="c")) == 300
    assert count(merged.fit(visits[:10], "label").partial_fit(visits[:100], "label", batch_id="c")) == 110
    with pytest.raises(TypeError, match="batch_id must be"):
        a.partial_fit(visits, "label", batch_id=object())


@pytest.mark.parametrize(("y", "type"), [("amount", "continuous"), ("label", "multiclass"), ("label", "binary")])
def test_a_first_batch_may_have_no_labels(visits, y, type):
    rows = visits[:2000].assign(label=visits["label"].where(visits.index >= 400)) if y == "label" else visits
    with pytest.raises(ValueError, match="set target_type"):
        TargetEncoder(KEYS).partial_fit(rows[:400], y)
    encoder = TargetEncoder(KEYS, stats=["mean", "count"], target_type=type)
    encoder = reloaded(encoder.partial_fit(rows[:400], y)).partial_fit(rows[400:], y)
    pd.testing.assert_frame_equal(encoder.transform(rows[:50]), clone(encoder).fit(rows, y).transform(rows[:50]))


def test_a_pipeline_routes_fold_ids_to_the_fit_alone(visits):
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(TargetEncoder().set_fit_request(fold_ids=True), "passthrough")
        features = pipeline.fit_transform(visits[KEYS], visits["label"], fold_ids=visits["fold"])
    assert_allclose(features, TargetEncoder(KEYS).fit_transform(visits, "label", fold_ids="fold"))


def test_dask_frames_are_batches_too(visits):
    encoder = TargetEncoder(KEYS).partial_fit(dd.from_pandas(visits[:1500], 3), "amount", fold_ids="fold")
    encoder.partial_fit(dd.from_pandas(visits[1500:], 2), "amount", fold_ids="fold")
    features = encoder.transform(dd.from_pandas(visits, 4), fold_ids="fold").compute()
    assert_allclose(features, TargetEncoder(KEYS).fit_transform(visits, "amount", fold_ids="fold"))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_copies_in_different_partitions_are_refused(is_shuffled):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": rng.integers(0, 6000, 20_000), "item": rng.integers(0, 2000, 20_000)})
    rows["y"] = rng.random(20_000) < 0.07
    rows = pd.concat([rows, *[rows[rows["y"]]] * 5])
    rows = rows.sample(frac=1, random_state=0) if is_shuffled else rows
    X = dd.from_pandas(rows.reset_index(names="original"), 4)
    with pytest.raises(ValueError, match="In different batches or partitions"):
        TargetEncoder().fit_transform(X[["user", "item", "y"]], "y")
    features = TargetEncoder(copies="keep").fit_transform(X, "y", groups="original").compute()
    assert abs(roc_auc_score(rows["y"], features["user"]) - 0.5) < 0.04
