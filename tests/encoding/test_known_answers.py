"""Small inputs whose answers can be worked out by hand, on every backend."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import LeaveOneOut, ShuffleSplit, TimeSeriesSplit

from gpu_mte import Expanding, TargetEncoder
from tests import public_tables
from tests.containers import column, values

AABB = list("aabb")
BIG = 2**53


@pytest.fixture
def plain(backend):
    return lambda **params: TargetEncoder(**{"smooth": 0, "target_type": "continuous", "backend": backend, **params})


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        pytest.param(list(range(6)), [1, 0, 1, 0, 0, 1], [1 / 3] * 3 + [2 / 3] * 3, id="own row"),
        pytest.param(list("pqrs"), [0, 0, 0, 8], [4, 4, 0, 0], id="prior"),
        pytest.param(list("aaaaaa"), [1, 2, 3, 4, 5, 6], [5, 5, 5, 2, 2, 2], id="contiguous"),
        pytest.param(list("aaaaa"), [1, 2, 3, 4, 6], [5, 5, 5, 2, 2], id="longer fold first"),
    ],
)
def test_halves(plain, X, y, expected):
    assert_allclose(column(plain(cv=2, shuffle=False).fit_transform(X, y)), expected)


@pytest.mark.parametrize(
    ("X", "y", "expected"),
    [
        pytest.param(np.array(AABB), pd.Series([1, 1, 0, 0], index=[3, 2, 1, 0]), [1, 1, 0, 0], id="by position"),
        pytest.param(["a", None, np.nan, pd.NA], [0, 3, 6, 9], [0, 6, 6, 6], id="kinds of missing"),
        pytest.param(list("aaab"), [2, np.nan, 4, 9], [3, 3, 3, 9], id="missing target"),
        pytest.param(
            pd.Series([BIG, BIG, BIG + 1, BIG + 1, None], dtype="Int64"),
            [0, 0, 1, 1, 0.5],
            [0, 0, 1, 1, 0.5],
            id="2**53",
        ),
        pytest.param(list("aaaa"), np.array([2**24, 1, 1, -(2**24)], dtype="float32"), [0.5] * 4, id="float32"),
        pytest.param(["a"], [3], [3], id="one row"),
        pytest.param([None] * 3, [1, 2, 6], [3, 3, 3], id="all keys missing"),
    ],
)
def test_fit_then_transform(plain, X, y, expected):
    assert_allclose(column(plain().fit(X, y).transform(X)), expected)


def test_a_group_is_encoded_from_other_groups(plain):
    assert_allclose(column(plain(cv=2).fit_transform(list("aaaa"), [1, 1, 0, 0], groups=[0, 0, 1, 1])), [0, 0, 1, 1])


@pytest.mark.parametrize("last", [9, -1e9])
def test_expanding_ignores_the_future(plain, last):
    encoder = plain(cv=Expanding(), shuffle=False, smooth=1, prior=0)
    assert_allclose(column(encoder.fit_transform(list("aaa"), [2, 4, last])), [0, 1, 2])


def test_leave_one_out_warns(plain):
    with pytest.warns(UserWarning, match="Leave-one-out encodings leak"):
        encoded = plain(cv=LeaveOneOut()).fit_transform(list("aaaa"), [1, 0, 1, 0])
    assert_allclose(column(encoded), [1 / 3, 2 / 3, 1 / 3, 2 / 3])


@pytest.mark.parametrize(("cv", "message"), [(ShuffleSplit(1), "exactly once"), (TimeSeriesSplit(2), "Expanding")])
def test_splits_that_miss_rows_are_refused(plain, cv, message):
    with pytest.raises(ValueError, match=message):
        plain(cv=cv).fit_transform(AABB, [1, 0, 1, 0])


def test_repeated_index_labels_are_kept(plain):
    X = pd.DataFrame({"k": list("abab")}, index=[7, 7, 3, 3])
    expected = pd.DataFrame({"k": [1.0, 0, 1, 0]}, index=X.index)
    pd.testing.assert_frame_equal(plain().fit(X, [1, 0, 1, 0]).transform(X), expected)


def test_ids_turned_float_match_and_ids_turned_text_are_refused(plain):
    encoder = plain().fit(pd.DataFrame({"id": [1, 1, 2, 2]}), [0, 0, 1, 1])
    assert_allclose(column(encoder.transform(pd.DataFrame({"id": [2.0, np.nan, 1.0]}))), [1, 0.5, 0])
    with pytest.raises(TypeError, match=r"'id' held numbers \(int64\) before and holds text") as caught:
        encoder.transform(pd.DataFrame({"id": ["1", "2"]}))
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_sparse_ids_take_little_memory(name):
    ids = np.array([0, 30_000_000, -5])
    encoder = TargetEncoder(smooth=0, backend=name)
    encoder.fit(ids, [1.0, 2, 3]).transform(ids)  # Compiles.
    tracemalloc.start()
    encoded = encoder.fit(ids, [1.0, 2, 3]).transform(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(column(encoded), [1, 2, 3])
    assert peak < 100_000


def test_whole_floats_are_amounts_and_text_is_classes(plain):
    encoder = plain(target_type="auto")
    assert_allclose(column(encoder.fit(AABB, [10.0, 20.0, 30.0, 50.0]).transform(AABB)), [15, 15, 40, 40])
    encoder.fit(AABB, ["blue", "red", "green", "green"])
    assert_allclose(encoder.transform(["a", "b"]), [[0.5, 0, 0.5], [0, 1, 0]])
    assert list(encoder.get_feature_names_out()) == ["x0_blue", "x0_green", "x0_red"]


def test_categories_seen_once_are_smoothed(plain):
    encoder = plain(smooth=2).fit(list("aaabbc"), [1, 0, 1, 0, 0, 1])
    assert_allclose(column(encoder.transform(list("abc"))), [0.6, 0.25, 2 / 3])


def test_a_cross_sees_what_its_columns_cannot(plain):
    X = pd.DataFrame({"u": AABB, "v": list("pqpq")})
    encoded = plain(crosses=[("u", "v")]).fit(X, [1, 0, 0, 1]).transform(X)
    assert encoded.to_dict("list") == {"u": [0.5] * 4, "v": [0.5] * 4, "u_x_v": [1, 0, 0, 1]}


def test_targets_keep_their_order(plain):
    X = pd.DataFrame({"c": AABB, "z": [1, 1, 0, 0], "k": [10, 20, 30, 50]})
    for encoder in (plain().fit(X[["c"]], X[["z", "k"]]), plain().fit(X, ["z", "k"])):
        encoded = encoder.transform(X[["c"]])
        assert encoded.to_dict("list") == {"c_z": [1, 1, 0, 0], "c_k": [15, 15, 40, 40]}


def test_weights_count(plain):
    assert_allclose(column(plain().fit(AABB, [0, 4, 1, 1], sample_weight=[3, 1, 1, 1]).transform(AABB)), [1] * 4)


def test_a_refit_forgets(plain):
    X = pd.DataFrame({"u": AABB, "v": list("pqpq")})
    encoder = plain().fit(X, [1, 2, 3, 4]).fit(X[["v"]].to_numpy(), [1, 2, 3, 4])
    assert_allclose(values(encoder.transform([["p"], ["q"]])), [[2], [3]])
    assert (encoder.n_features_in_, len(encoder.categories_), hasattr(encoder, "feature_names_in_")) == (
        1,
        1,
        False,
    )


@pytest.mark.parametrize(("label", "expected"), [(0, 0), (1, 1), (False, 0), (True, 1), ("yes", 1), (2.5, 2.5)])
@pytest.mark.parametrize("smooth", [0, "auto", "bayes"])
def test_one_class_or_a_constant_target(backend, label, expected, smooth):
    encoded = TargetEncoder(cv=2, smooth=smooth, backend=backend).fit_transform(list("aabbcd"), [label] * 6)
    assert_allclose(column(encoded), expected)


def test_a_class_rarer_than_the_folds(backend):
    encoded = TargetEncoder(smooth=0, backend=backend).fit_transform(["a"] * 10, [1] + [0] * 9)
    assert_allclose(sorted(column(encoded)), [0, 0] + [1 / 8] * 8)
    assert encoded[0, 0] == 0


def test_distinct_keys_get_the_prior(backend):
    y = np.arange(50.0)
    assert_allclose(
        column(TargetEncoder(backend=backend).fit(np.arange(50), y).transform([0, 49])), y.mean(), rtol=0.01
    )


@pytest.mark.parametrize("smooth", [3, "auto", "bayes"])
@pytest.mark.parametrize("cv", [5, Expanding()])
def test_targets_near_a_billion_keep_their_spread(backend, smooth, cv):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 20, 4000)
    y = np.round(rng.normal(keys / 20, 1) * 16) / 2**14  # Exact even after adding 1e9.
    encoder = TargetEncoder(stats=["mean", "std"], smooth=smooth, cv=cv, backend=backend)
    near, far = encoder.fit_transform(keys, y), encoder.fit_transform(keys, y + 1e9)
    assert_allclose(far[:, 0] - 1e9, near[:, 0], atol=2e-7)
    assert_allclose(far[:, 1], near[:, 1], rtol=1e-6)


@pytest.mark.parametrize("cv", [2, Expanding()])
def test_std_survives_categories_far_apart(plain, cv):
    keys, y = list("ab") * 50, np.tile([0.0, 1e9, 1, 1e9 + 1], 25)
    encoder = plain(stats="std", cv=cv, shuffle=False)
    assert_allclose(encoder.fit_transform(keys, y)[-2:], 0.51, atol=0.005)
    assert_allclose(encoder.transform(["a", "b"]), np.std([0, 1] * 25, ddof=1), rtol=1e-8)


@pytest.mark.parametrize(("smooth", "expected"), [(0, [209.2302, 201.8573]), (0.5, [207.9800, 199.6139])])
def test_imdb_genres(backend, smooth, expected):
    movies = public_tables.load("imdb").frame
    encoder = TargetEncoder(["Genre"], smooth=smooth, cv=None, backend=backend).fit(movies, "Revenue (Millions)")
    assert_allclose(encoder.transform(movies)["Genre"][[0, 4]], expected, atol=5e-5)
    assert_allclose(encoder.target_mean_, 82.9564, atol=5e-5)
    assert len(encoder.categories_[0]) == 207


@pytest.mark.parametrize("spell", [str, str.encode])
def test_one_row_of_a_vocabulary_too_large_for_a_dictionary(monkeypatch, spell):
    monkeypatch.setattr("gpu_mte.runtimes.python.MOST_IN_DICTIONARIES", 0)
    keys = [spell(text) for text in ("", "a", "Åse", "東京", "a longer key")]
    encoder = TargetEncoder(smooth=0).fit(keys, [0.0, 1.0, 2.0, 3.0, 9.0])
    assert [encoder.transform_one({0: key})["x0"] for key in [*keys, spell("b")]] == [0, 1, 2, 3, 9, 3]
