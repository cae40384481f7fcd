"""`JointEncoder` against scikit-learn's ridge regression and a dense likelihood, and its promise not to leak."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut

from gpu_mte import Bins, ColumnTypeError, DatePart, Expanding, JointEncoder, TargetEncoder, Within, Words, load
from gpu_mte.storage.container import read_container, write_container

WORDS = np.array(["red", "big", "old", "wet", "fox", "hen", "cow", "élan"])


def make_table(n_rows=600, seed=0):
    """Users meet items like themselves, towns lie in lands, and many users are rare."""
    rng = np.random.default_rng(seed)
    user = (120 * rng.random(n_rows) ** 3).astype(int)
    item, town = (user // 10 + rng.integers(0, 4, n_rows)) % 12, rng.integers(0, 40, n_rows)
    picks = rng.random((n_rows, len(WORDS))) < 0.3
    X = pd.DataFrame(
        {
            "user": user,
            "item": pd.Series(item).map("item {}".format).where(item > 0),
            "town": town,
            "land": town // 10,
            "price": 100 + 20 * rng.normal(size=n_rows) + item,
            "note": [", ".join([*WORDS[row], *WORDS[row][:1]]).title() or None for row in picks],
        }
    )
    effects = rng.normal(size=120)[user] + rng.normal(size=12)[item] + rng.normal(size=4)[town // 10]
    return X, effects + picks @ rng.normal(size=len(WORDS)) + X["price"].to_numpy() / 20 + rng.normal(size=n_rows)


def one_hot(X, *keys):
    labels = [X[list(key) if isinstance(key, tuple) else [key]].map(repr).sum(axis=1) for key in keys]
    return np.hstack([pd.get_dummies(column).to_numpy(float) for column in labels])


def word_matrix(texts):
    has = np.array([[word in (text.lower() if isinstance(text, str) else "") for word in WORDS] for text in texts])
    return has / np.sqrt(has.sum(axis=1, keepdims=True).clip(1))


def ridge(matrix, y, smooth, splits, weights=None):
    out = np.empty(np.shape(y))
    for train, test in splits:
        model = Ridge(smooth, solver="svd").fit(matrix[train], y[train], None if weights is None else weights[train])
        out[test] = model.predict(matrix[test])
    return out.reshape(len(out), -1)


def assert_close(ours, expected, y):
    assert_allclose(np.asarray(ours), expected, atol=0.005 * np.std(y), rtol=0)


@pytest.mark.parametrize("smooth", [0.05, 2, 40])
def test_a_number_smooth_is_ridge_regression_even_on_nested_keys(smooth):
    X, y = make_table()
    keys, cv = ["user", "item", "town", "land"], KFold(4, shuffle=True, random_state=0)
    ours = JointEncoder(keys, crosses=[("user", "item")], smooth=smooth, cv=cv).fit_transform(X, y)
    assert list(ours) == ["joint"]
    assert_close(ours, ridge(one_hot(X, *keys, ("user", "item")), y, smooth, cv.split(X)), y)


def test_nested_and_small_keys_that_share_a_lookup_are_ridge_regression_too():
    X, y = make_table(2400)
    X, cv = X.assign(odd=X["user"] % 2, third=X["user"] % 3), KFold(2)
    keys = ["item", "land", "odd", "third"]
    ours = JointEncoder([*keys, Words("note")], crosses=[("item", "land")], smooth=30, cv=cv).fit_transform(X, y)
    matrix = np.hstack([one_hot(X, *keys, ("item", "land")), word_matrix(X["note"])])
    assert_close(ours, ridge(matrix, y, 30, cv.split(X)), y)


def test_words_slopes_and_weights_on_each_backend(backend):
    X, y = make_table(300)
    weights, cv = np.random.default_rng(0).integers(0, 4, 300), KFold(3)
    encoder = JointEncoder(["item", Words("note")], numeric=["price"], smooth=3, cv=cv, backend=backend)
    # At this scale the penalty does not reach the slope.
    matrix = np.hstack([one_hot(X, "item"), word_matrix(X["note"]), 1e4 * X[["price"]]])
    assert_close(encoder.fit_transform(X, y, sample_weight=weights), ridge(matrix, y, 3, cv.split(X), weights), y)
    assert_close(encoder.transform(X), ridge(matrix, y, 3, [(slice(None), slice(None))], weights), y)


def test_classes_several_targets_and_rows_without_a_target():
    X, amount = make_table()
    size = np.array(["l", "m", "s"])[np.digitize(amount, np.quantile(amount, [0.3, 0.6]))]
    has_amount, cv = np.arange(600) % 7 > 0, KFold(3)
    y = pd.DataFrame({"size": size, "big": size == "l", "amount": np.where(has_amount, amount + 1e9, np.nan)})
    ours = JointEncoder(["user", "item"], smooth=5, cv=cv).fit_transform(X, y)
    assert list(ours) == ["joint_size_l", "joint_size_m", "joint_size_s", "joint_big", "joint_amount"]
    matrix, shares = one_hot(X, "user", "item"), 1.0 * (size[:, None] == ["l", "m", "s", "l"])
    assert_close(ours.iloc[:, :4], ridge(matrix, shares, 5, cv.split(X)), shares)
    assert_close(ours[["joint_amount"]] - 1e9, ridge(matrix, amount, 5, cv.split(X), 1.0 * has_amount), amount)


def test_bins_date_parts_and_every_level_of_a_hierarchy_get_effects():
    X, y = make_table()
    X["at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(X["user"], "D")
    keys = [Bins("price", [90, 110]), DatePart("at", "weekday"), Within("town", "land")]
    derived = X.assign(bin=np.digitize(X["price"], [90, 110]), day=X["at"].dt.day_of_week)
    expected = ridge(one_hot(derived, "bin", "day", "town", "land"), y, 4, KFold(5).split(X))
    assert_close(JointEncoder(keys, smooth=4, shuffle=False).fit_transform(X, y), expected, y)


@pytest.mark.parametrize("kind", ["groups", "gaps between training and test rows", "many folds"])
def test_other_kinds_of_folds(kind):
    X, y = make_table(140)
    rows, groups = np.arange(140), X["town"] if kind == "groups" else None
    splits = {
        "groups": list(GroupKFold(3).split(X, y, X["town"])),
        "gaps between training and test rows": [(rows[80:], rows[:70]), (np.r_[rows[:60], rows[:9]], rows[70:])],
        "many folds": list(KFold(70).split(X)),
    }[kind]
    encoder = JointEncoder(["item", "land"], smooth=2, cv=splits if groups is None else GroupKFold(3))
    assert_close(encoder.fit_transform(X, y, groups=groups), ridge(one_hot(X, "item", "land"), y, 2, splits), y)


@pytest.mark.parametrize("smooth", [1, "bayes"])
@pytest.mark.parametrize("is_classes", [False, True])
def test_a_folds_targets_do_not_reach_its_features_even_in_rounding(backend, smooth, is_classes):
    X, y = make_table(200)
    folds = np.arange(200) % 3
    changed = np.where(folds == 1, 1000 * y[::-1], y)
    if is_classes:
        y, changed = (np.digitize(values, [4, 6]) for values in (y, changed))
    encoder = JointEncoder(["user", "item", Words("note")], numeric="price", smooth=smooth, backend=backend)
    before, after = (encoder.fit_transform(X, target, fold_ids=folds).to_numpy() for target in (y, changed))
    # A real GPU's atomic sums come in any order.
    assert_allclose(after[folds == 1], before[folds == 1], rtol=0, atol=1e-6 if backend.startswith("cu") else 0)
    assert not np.allclose(after[folds != 1], before[folds != 1], atol=0.05)


def test_bayes_finds_the_strengths_that_maximise_the_likelihood():
    rng = np.random.default_rng(0)
    user = rng.integers(0, 200, 900)
    X = pd.DataFrame(
        {"user": user, "item": (user // 2 + rng.integers(0, 9, 900)) % 100, "noise": rng.permutation(user)}
    )
    y = rng.normal(0, 1, 200)[user] + rng.normal(0, 0.5, 100)[X["item"]] + rng.normal(size=900)
    blocks = [one_hot(X, "user"), one_hot(X, "item")]
    matrix, centred = np.hstack(blocks), y - y.mean()

    def minus_twice_log_likelihood(logs):
        penalties = np.exp(logs).repeat([block.shape[1] for block in blocks])
        system, goal = matrix.T @ matrix + np.diag(penalties), matrix.T @ centred
        left = centred @ centred - goal @ np.linalg.solve(system, goal)
        return len(y) * np.log(left) + np.linalg.slogdet(system)[1] - np.log(penalties).sum()

    best = np.exp(minimize(minus_twice_log_likelihood, [0, 0]).x)
    found = JointEncoder().fit(X, y).smooth_
    assert_allclose([found["user"], found["item"]], best, rtol=0.2)
    assert found["noise"] > 10 * found["item"]


def test_bayes_ignores_the_order_of_rows_and_the_backend(backend):
    X, y = make_table()
    encoder = JointEncoder(["user", "item", Words("note")], crosses=[("land", "item")], numeric=["price"])
    expected = encoder.set_params(backend="numpy").fit(X, y).transform(X)
    assert_allclose(encoder.set_params(backend=backend).fit(X[::-1], y[::-1]).transform(X), expected, atol=1e-6)


def test_it_beats_the_best_mix_of_means_where_keys_are_correlated():
    X, rng = make_table(3000)[0][["user", "item"]], np.random.default_rng(0)
    y = rng.normal(size=120)[X["user"]] + rng.normal(size=12)[X["item"].factorize()[0]] + rng.normal(0, 0.5, 3000)
    means = np.c_[TargetEncoder().fit_transform(X, y), np.ones(3000)]
    joint = JointEncoder().fit_transform(X, y)["joint"]
    assert np.mean((joint - y) ** 2) < 0.8 * np.mean((means @ np.linalg.lstsq(means, y)[0] - y) ** 2)


def test_unseen_values_add_nothing_and_a_missing_number_is_the_mean():
    X, y = make_table()
    encoder = JointEncoder(["item", Words("note")], numeric=["price"], smooth=3).fit(X, y)
    matrix = np.hstack([one_hot(X, "item"), word_matrix(X["note"]), 1e4 * (X[["price"]] - X["price"].mean())])
    model = Ridge(3, solver="svd").fit(matrix, y)
    new = pd.DataFrame({"item": "new", "note": ["quite new", "RED new", None], "price": np.nan})
    assert_close(encoder.transform(new)["joint"], model.intercept_ + np.array([0, model.coef_[12] / 2**0.5, 0]), y)


@pytest.mark.parametrize("smooth", [0, "bayes"])
def test_degenerate_tables_stay_finite(smooth):
    X = pd.DataFrame({"a": [1, 2] * 10, "twin": [1, 2] * 10, "same": 7.0, "none": None, "huge": [1e200, -1e200] * 10})
    encoder = JointEncoder(["a", "twin", Words("none")], numeric=["same", "none", "huge"], smooth=smooth)
    assert_array_equal(encoder.fit_transform(X, np.full(20, 3.0)), np.full((20, 1), 3.0))
    assert_allclose(encoder.fit_transform(X, X["a"].to_numpy(float))["joint"], X["a"], atol=0.02)


def test_without_smoothing_the_scale_of_the_weights_does_not_matter():
    X, y = make_table()
    encoder = JointEncoder(["land"], numeric=["price"], smooth=0)
    assert_close(encoder.fit_transform(X, y, sample_weight=np.full(len(y), 1e-9)), encoder.fit_transform(X, y), y)


def test_what_floats_or_memory_cannot_hold_is_refused(monkeypatch):
    X, y = make_table()
    with pytest.raises(ValueError, match="lost in rounding"):
        JointEncoder(["land"], smooth=0).fit(X, y * 1e-170)
    monkeypatch.setattr("gpu_mte.limits._host_memory_limit", lambda: 2**26)
    with pytest.raises(MemoryError, match="500 joint columns for 10,000 rows"):
        JointEncoder(target_type="multiclass").fit_transform(np.arange(10_000) % 3, np.arange(10_000) % 500)


def test_it_warns_if_it_has_not_converged():
    X, y = make_table()
    with pytest.warns(ConvergenceWarning, match="2 sweeps.*max_iter") as caught:
        encoder = JointEncoder(["user", "item", "town", "land"], smooth=0.1, max_iter=2).fit(X, y)
    assert (caught[0].filename, encoder.n_iter_) == (__file__, 2)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("words", ["ab", "é1"]), ("pairs", ["ab é1", "é1 ab"]), ("letters", [" ab", "ab ", "b é", " é1", "é1 ", "1 a"])],
)
def test_units_of_text(unit, expected):
    assert (Words("t", unit).split("AB, É1-ab!"), Words("t", unit).split(" ?")) == (expected, [])


def test_words_keep_their_combining_marks():
    assert Words("t").split("किताब, कातिब! Re\u0301sume\u0301 résumé") == ["किताब", "कातिब", "résumé"]


def test_a_model_of_format_2_splits_words_as_it_did(tmp_path):
    path, X = tmp_path / "encoder.mte", pd.DataFrame({"t": ["क", "ब"] * 10})
    encoder = JointEncoder([Words("t")]).fit(X, [1.0, 5.0] * 10)
    encoder.save(path)
    header, arrays = read_container(path)
    del header["model"]["keeps_marks"]
    write_container(path, header, arrays)
    assert (
        load(path).transform_one({"t": "कि"}) == encoder.transform_one({"t": "क"}) != encoder.transform_one({"t": "कि"})
    )


def test_only_the_commonest_words_get_an_effect(monkeypatch):
    X = pd.DataFrame({"t": ["often"] * 4 + ["thrice"] * 3 + ["twice", "twice", "once", None, None]})

    def known():
        encoder = JointEncoder([Words("t")], smooth=1).fit(X, np.arange(12.0) ** 2)
        unseen = encoder.transform_one({"t": "never"})
        return [word for word in X["t"].dropna().unique() if encoder.transform_one({"t": word}) != unseen]

    assert known() == ["often", "thrice", "twice", "once"]
    monkeypatch.setattr("gpu_mte.encoding.keys.words.MAX_WORDS", 2)
    assert known() == ["often", "thrice"]


def test_a_small_difference_of_large_numbers_is_learned(backend):
    rng = np.random.default_rng(0)
    start, length = rng.random(400) * 3e7, rng.random(400) * 3600
    X = pd.DataFrame({"k": rng.integers(0, 5, 400), "start": start, "end": start + length, "twin": start})
    y = length + rng.normal(0, 180, 400)
    encoder = JointEncoder(["k"], numeric=["start", "end", "twin"], backend=backend)
    least_squares = LinearRegression().fit(np.c_[start / 1e4, length], y).predict(np.c_[start / 1e4, length])
    assert_allclose(encoder.fit_transform(X, y)["joint"], least_squares, atol=60)
    assert_allclose(encoder.transform(X)["joint"], least_squares, atol=30)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"cv": Expanding()}, ValueError, "Expanding.*TargetEncoder or TableEncoder"),
        ({"cv": LeaveOneOut()}, ValueError, "Leave-one-out.*fold count"),
        ({"smooth": "auto"}, ValueError, "smooth must be"),
        ({"max_iter": 0}, ValueError, "max_iter must be"),
        ({"tol": 0}, ValueError, "tol must be"),
        ({"numeric": ["cost"]}, ValueError, "numeric names 'cost'"),
        ({"numeric": [Bins("price", 3)]}, ValueError, "Put keys in columns"),
        ({"numeric": ["item"]}, ColumnTypeError, "'item' must hold numbers"),
        ({"numeric": ["endless"]}, ValueError, "'endless' has infinite values"),
        ({"columns": [Words("user")]}, ColumnTypeError, "Words needs text.*'user'"),
        ({"crosses": [("user", Words("note"))]}, ValueError, "cannot be crossed"),
    ],
)
def test_a_refused_fit_changes_nothing(params, error, message):
    X, y = make_table(60)
    X["endless"] = np.inf
    encoder = JointEncoder(["user"]).fit(X, y)
    before = encoder.transform(X)
    with pytest.raises(error, match=message):
        encoder.set_params(**params).fit_transform(X, y)
    assert_array_equal(encoder.transform(X), before)


def test_a_fold_with_nothing_to_learn_from_is_refused():
    with pytest.raises(ValueError, match="outside their fold"):
        JointEncoder(cv=2, shuffle=False).fit_transform(list("abab"), [1.0, 2.0, np.nan, np.nan])


def test_the_target_encoder_sends_words_here():
    with pytest.raises(ValueError, match="JointEncoder"):
        TargetEncoder([Words("note")]).fit(*make_table(60))
