"""`min_count`, `prune` and `summary`."""

import itertools
import pickle
import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import LeaveOneOut

from gpu_mte import Expanding, TargetEncoder, Within, load

rng = np.random.default_rng(0)
N = 120
X = pd.DataFrame({"user": rng.choice([f"user-{n:02}" for n in range(30)] + [None], N), "site": rng.integers(0, 3, N)})
Y, FOLDS = rng.normal(size=N), np.arange(N) % 3
KEYS = [["user"], ["site"], ["user", "site"]]


def naive(rows, usable, min_count, y=Y, are_training=True):
    """The mean at smooth=2 and the count, for each of `KEYS`. `usable(i)` flags the rows that row i may use."""
    train, result = X.fillna("none"), []
    for i, (_, row) in enumerate(rows.fillna("none").iterrows()):
        allowed = usable(i) & ~np.isnan(y)
        prior, known, line = y[allowed].mean(), [], []
        for key in KEYS:
            same = np.all([train[name].to_numpy() == row[name] for name in key], axis=0)
            own, toward = y[same & allowed], np.mean(known) if len(key) > 1 and known else prior
            if len(own) < min_count:
                line += [toward, 0]
                continue
            line += [(own.sum() + 2 * toward) / (len(own) + 2), same.sum() - are_training]
            known.append(line[-2])
        result.append(line)
    return np.array(result)


def encoder_with(**params):
    return TargetEncoder(**{"crosses": [("user", "site")], "stats": ["mean", "count"], "smooth": 2, **params})


def one_by_one(encoder, rows):
    return [list(encoder.transform_one(row).values()) for row in rows.to_dict("records")]


def test_min_count_holds_in_training_and_in_serving(backend, tmp_path):
    y = np.where(np.arange(N) % 7, Y, np.nan)
    encoder = encoder_with(min_count=3, backend=backend)
    assert_allclose(
        encoder.fit_transform(X, y, fold_ids=FOLDS), naive(X, lambda i: (FOLDS[i] != FOLDS) | np.isnan(y[i]), 3, y)
    )
    encoder.save(tmp_path / "e")
    expected = naive(X, lambda i: True, 3, y, are_training=False)
    assert_allclose(encoder.transform(X), expected)
    assert_allclose(one_by_one(load(tmp_path / "e"), X), expected)


@pytest.mark.filterwarnings("ignore:Leave-one-out")
def test_min_count_in_other_schemes_and_on_dask():
    assert_allclose(
        encoder_with(min_count=3, cv=LeaveOneOut()).fit_transform(X, Y), naive(X, lambda i: np.arange(N) != i, 3)
    )
    in_order = encoder_with(min_count=2, cv=Expanding(), shuffle=False, stats="mean").fit_transform(X, Y)
    assert_allclose(in_order[1:], naive(X[1:], lambda i: np.arange(N) <= i, 2)[:, ::2])
    lazy = encoder_with(min_count=3).fit_transform(dd.from_pandas(X.assign(y=Y, fold=FOLDS), 3), "y", fold_ids="fold")
    assert_allclose(lazy.compute(), naive(X, lambda i: FOLDS[i] != FOLDS, 3))


def test_a_rare_category_follows_the_policy_for_unknown_ones():
    keys, y, folds = list("aaaab"), [1.0, 2, 3, 4, 10], [0, 1, 0, 1, 1]
    blank, strict = (TargetEncoder(smooth=0, min_count=2, handle_unknown=policy) for policy in ("nan", "error"))
    assert_allclose(blank.fit_transform(keys, y, fold_ids=folds).ravel(), [3, 2, 3, 2, np.nan])
    assert_allclose(blank.transform(["a", "b"]).ravel(), [2.5, np.nan])
    assert_allclose(strict.fit_transform(keys, y, fold_ids=folds).ravel(), [3, 2, 3, 2, 2])
    with pytest.raises(ValueError, match="unknown categories"):
        strict.transform_one({0: "b"})
    assert strict.partial_fit(["b"], [20.0]).transform(["b"]) == 15


def test_min_count_goes_by_weight_and_by_target():
    y = pd.DataFrame({"u": [1.0] * 10 + [5.0], "v": [np.nan] + [1.0] * 9 + [7.0]})
    encoder = TargetEncoder(smooth=0, min_count=1, prior=[0, 0], handle_unknown="nan")
    assert_allclose(
        encoder.fit(["a"] * 10 + ["b"], y, sample_weight=[0.1] * 10 + [0.5]).transform(["a", "b"]),
        [[1, 0], [np.nan] * 2],
    )


@pytest.mark.parametrize("smooth", [2, "auto", "bayes"])
def test_pruning_equals_min_count_and_leaves_the_rest_alone(backend, smooth, tmp_path):
    params = {
        "smooth": smooth,
        "stats": ["mean", "std", "frequency", "max"],
        "columns": ["user", Within("user", "site")],
    }
    whole = encoder_with(backend=backend, **params).fit(X, Y)
    before = whole.transform(X)
    whole.prune(4).save(tmp_path / "e")
    pruned = load(tmp_path / "e")
    assert_allclose(pruned.transform(X), encoder_with(min_count=4, **params).fit(X, Y).transform(X))
    is_common = X.groupby("user", dropna=False)["site"].transform("size") >= 4
    assert_allclose(pruned.transform(X)["user"][is_common], before["user"][is_common])
    assert_allclose(pruned.smooth_, whole.smooth_)
    assert len(pruned.categories_[0]) == X["user"][is_common].nunique(dropna=False)
    assert_allclose(whole.transform(X), before)


@pytest.mark.parametrize("categories", ["auto", [[*X["user"].dropna().unique(), None], [0, 1, 2]]])
@pytest.mark.filterwarnings("ignore:Column .site. no longer has 2")
def test_a_dropped_value_is_one_never_seen_and_is_in_no_file(categories, tmp_path):
    gone = X["user"].value_counts().index[0]
    whole = encoder_with(smooth="bayes", categories=categories).fit(X, Y)
    whole.save(tmp_path / "whole")
    pruned = whole.prune(drop={"user": {gone, None, "nobody"}, "site": 2})
    pruned.save(tmp_path / "pruned")
    assert gone.encode() in (tmp_path / "whole").read_bytes()
    assert gone.encode() not in (tmp_path / "pruned").read_bytes() + pickle.dumps(pruned)
    expected = whole.transform(X.fillna("new").replace({gone: "new", 2: 99}))
    assert_allclose(pruned.transform(X), expected)
    assert_allclose(one_by_one(load(tmp_path / "pruned"), X), expected)
    assert_allclose(pruned.partial_fit(X[:9], Y[:9]).smooth_, whole.smooth_)


TIMED = X.assign(at=np.arange(N), known=np.arange(N) + rng.integers(0, 80, N))
LATER = pd.concat([X.assign(at=time) for time in (N - 1, N + 10.5, N + 40, N + 300)], ignore_index=True)


def timed_encoder(half_life=60, **params):
    cv = Expanding(half_life=half_life, time="at", label_time="known")
    return encoder_with(cv=cv, stats=["mean", "max", "count", "recent_count", "since_last"], **params)


@pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
def test_a_dropped_value_leaves_the_waiting_rows_too(backend, tmp_path):
    rows = TIMED.copy()
    rows.loc[N - 3 :, "user"] = "only-waiting"
    gone = ["only-waiting", X["user"].value_counts().index[0]]
    whole = timed_encoder(backend=backend).fit(rows, Y)
    pruned = whole.prune(drop={"user": [*gone, None]})
    pruned.save(tmp_path / "e")
    written = (tmp_path / "e").read_bytes() + pickle.dumps(pruned) + pickle.dumps(pruned.to_sql("t").tables)
    assert [value for value in gone if value.encode() in written] == []
    later = pd.concat([LATER, rows[-1:].drop(columns="known").assign(at=N + 99)])
    unseen = later.fillna("new").replace(gone, "new")
    assert_allclose(pruned.transform(later), whole.transform(unseen))
    assert_allclose(one_by_one(load(tmp_path / "e"), later[-150:]), whole.transform(unseen[-150:]))
    batch = pd.DataFrame({"user": ["other"], "site": [0], "at": [N + 200], "known": [N + 200]})
    for encoder in (pruned, whole):  # Every waiting row joins the sums.
        encoder.partial_fit(batch, [1.0])
    assert_allclose(pruned.transform(later.assign(at=N + 210)), whole.transform(unseen.assign(at=N + 210)))


@pytest.mark.parametrize("half_life", [None, 60])
def test_pruning_keeps_what_waiting_labels_will_bring_to_min_count(half_life):
    whole = timed_encoder(half_life, min_count=2).fit(TIMED, Y)
    pruned = whole.prune()
    assert_allclose(pruned.transform(LATER), whole.transform(LATER))
    assert len(pruned.categories_[2]) < len(whole.categories_[2]) / 2


def test_summary_counts_the_waiting_rows():
    columns = ["categories", "seen_once", "missing"]
    timed = timed_encoder(None).fit(TIMED.assign(known=1000), Y, sample_weight=FOLDS + 1)
    assert_allclose(timed.summary()[columns], encoder_with().fit(X, Y, sample_weight=FOLDS + 1).summary()[columns])


def test_pruning_everything_leaves_the_prior(tmp_path):
    encoder_with(stats="mean").fit(X, Y).prune(1000).save(tmp_path / "e")
    assert_allclose(load(tmp_path / "e").transform(X), Y.mean())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"min_count": -1}, "min_count must be"),
        ({"drop": ["user-01"]}, "must be a dict"),
        ({"drop": {"shop": [1]}}, "'shop'"),
        ({"drop": {"site": ["2"]}}, "never match"),
    ],
)
def test_bad_arguments_to_prune(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encoder_with().fit(X, Y).prune(**arguments)


def test_summary():
    rows = pd.DataFrame({"a": ["p", "p", "q", None, None], "b": [1, 2, 1, 1, 1]})
    encoder = TargetEncoder(crosses=[("a", "b")], smooth=3, handle_unknown="error").fit(rows, np.arange(5.0))
    summary = encoder.summary(pd.DataFrame({"a": ["q", "new", None, "p"], "b": [2, 1, 1, 1]}))
    assert summary.drop(columns="bytes").to_dict("list") == {
        "key": ["a", "b", "a_x_b"],
        "categories": [3, 2, 4],
        "seen_once": [0.2, 0.2, 0.6],
        "missing": [0.4, 0, 0.4],
        "strength": [3, 3, 3],
        "unseen": [0.25, 0, 0.5],
    }
    assert "unseen" not in encoder.summary()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_one_row_of_a_wide_cross_has_every_statistic_of_time(is_loaded, tmp_path):
    rows = pd.DataFrame({"a": np.arange(140_000) // 400, "b": np.arange(140_000) % 400})
    stats, cv = ["mean", "recent_count", "since_last"], Expanding(half_life=[10, 20])
    encoder = TargetEncoder([], crosses=[("a", "b")], stats=stats, smooth=0, cv=cv, backend="numpy")
    encoder.fit(rows, rows["b"].to_numpy() / 2, time=np.arange(140_000)).save(tmp_path / "e")
    served = (load(tmp_path / "e") if is_loaded else encoder).transform_one({"a": 349, "b": 379})
    assert list(served.values()) == pytest.approx([189.5, 189.5, 0.25, 0.5, 20])


def test_many_crosses_are_small_on_disk_and_in_memory(tmp_path):
    rows = pd.DataFrame(rng.integers(0, 200, (20_000, 6)), columns=list("abcdef"))
    crosses = [cross for size in (2, 3, 4) for cross in itertools.combinations(rows, size)]
    encoder = TargetEncoder(crosses=crosses, backend="numpy").fit(rows, rng.random(20_000) < 0.3)
    encoder.save(tmp_path / "e")
    summary, size = encoder.summary(), (tmp_path / "e").stat().st_size
    assert 0.98 * size < summary["bytes"].sum() < size < 8 * summary["categories"].sum()
    tracemalloc.start()
    try:
        served = load(tmp_path / "e")
        first, few = one_by_one(served, rows[:1]), served.transform(rows[:50])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.5 * size
    assert_allclose(np.vstack([first, few[1:]]), encoder.transform(rows[:50]))
