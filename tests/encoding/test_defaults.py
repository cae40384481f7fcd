"""What ordinary calls give: counts, weights, missing targets and `cv=None`."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold
from sklearn.utils.class_weight import compute_sample_weight

from gpu_mte import Bins, Expanding, JointEncoder, TableEncoder, TargetEncoder, load
from tests.data_warnings import only_warning

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.integers(60, size=900), "b": RNG.integers(7, size=900)})
Y = (RNG.random(900) < RNG.random(60)[X["a"]]).astype(float)
WEIGHTS = RNG.lognormal(size=900)
TIMED = X.assign(at=np.arange(900))
KINDS = [TargetEncoder, JointEncoder, TableEncoder]


def on_dask(frame):
    import dask.dataframe as dd

    return dd.from_pandas(frame, npartitions=3)


def test_counts_are_of_other_rows_and_need_no_target(backend):
    encoder = TargetEncoder(stats=["count", "frequency"], backend=backend)
    assert_allclose(encoder.fit_transform(list("abcc")), [[0, 0], [0, 0], [1, 1 / 3], [1, 1 / 3]])
    assert_allclose(encoder.transform(list("cz")), [[2, 0.5], [0, 0]])


@pytest.mark.parametrize("params", [{}, {"cv": Expanding()}, {"cv": Expanding(half_life=3), "shuffle": False}])
def test_counts_ignore_weights(backend, params):
    y, stats = [1, 1, *[0] * 8], ["mean", "count", "frequency", *["recent_count"] * ("shuffle" in params)]
    encoder = TargetEncoder(stats=stats, prior=0.5, backend=backend, **params)
    assert not encoder.fit_transform(list("abcdefghij"), y, sample_weight=compute_sample_weight("balanced", y))[
        :, 1:
    ].any()
    plain = encoder.fit_transform(X["a"].to_numpy(), Y), encoder.transform(np.arange(60))
    weighted = encoder.fit_transform(X["a"].to_numpy(), Y, sample_weight=WEIGHTS * Y), encoder.transform(np.arange(60))
    assert_allclose(np.vstack(weighted)[:, 1:], np.vstack(plain)[:, 1:])


@pytest.mark.parametrize("cv", [5, None])
def test_counts_on_dask(cv):
    features = TargetEncoder(["a"], stats=["mean", "count"], cv=cv).fit_transform(
        on_dask(X.assign(y=Y, w=WEIGHTS)), "y", sample_weight="w"
    )
    assert_array_equal(features.compute(scheduler="sync")["a_count"], X.groupby("a")["a"].transform("size") - 1)


@pytest.mark.parametrize("smooth", [0, 3])
def test_no_cv_gives_the_mean_of_all_rows(backend, smooth):
    groups = pd.Series(Y).groupby(X["a"])
    expected = (groups.transform("sum") + smooth * Y.mean()) / (groups.transform("size") + smooth)
    encoder = TargetEncoder(["a"], cv=None, smooth=smooth, backend=backend)
    assert_allclose(encoder.fit_transform(X, Y)["a"], expected)
    encoder.save(file := io.BytesIO())
    assert load(file.getvalue()).cv is None


def test_no_cv_equals_fit_and_transform(backend):
    encoder = TargetEncoder(crosses=[("a", "b")], stats=["mean", "std", "median"], cv=None, backend=backend)
    assert_allclose(encoder.fit_transform(X, Y), encoder.fit(X, Y).transform(X))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weight", [1 / 900, 0.1, 2.5])
def test_equal_fractional_weights_are_as_none(kind, weight):
    assert_allclose(
        kind().fit_transform(X, Y, sample_weight=np.full(900, weight)), kind().fit_transform(X, Y), atol=1e-6
    )


def test_whole_weights_count_as_rows():
    weights = 1 + X["b"].to_numpy()
    repeated = TargetEncoder(["a"], copies="keep").fit(X.loc[X.index.repeat(weights)], Y.repeat(weights))
    assert_allclose(TargetEncoder(["a"]).fit(X, Y, sample_weight=weights).transform(X), repeated.transform(X))


def test_fractional_weights_are_relative_in_batches_merges_and_files(backend):
    weights = np.concatenate([np.full(300, 2.0), WEIGHTS[300:600], 50 * WEIGHTS[600:]])
    params = {"crosses": [("a", "b")], "stats": ["mean", "std"], "backend": backend}
    expected = TargetEncoder(**params).fit(X, Y, sample_weight=weights / weights.mean()).transform(X)
    for scale in (1, 1e-4):
        first, second = (
            TargetEncoder(**params).fit(X[rows], Y[rows], sample_weight=scale * weights[rows])
            for rows in (slice(300), slice(300, 600))
        )
        first.merge(second).save(file := io.BytesIO())
        encoder = load(file.getvalue()).partial_fit(X[600:], Y[600:], sample_weight=scale * weights[600:])
        assert_allclose(encoder.transform(X), expected, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 40])
def test_fractional_weights_are_relative_in_time_and_on_dask(scale):
    rows = TIMED.assign(y=Y, w=WEIGHTS * np.linspace(1, 5, 900))
    scaled, encoder = (
        rows.assign(w=scale * rows["w"]),
        TargetEncoder(["a"], cv=Expanding(time="at", delay=50), prior=0.5),
    )
    expected = encoder.fit_transform(rows, "y", sample_weight="w")
    assert_allclose(encoder.fit_transform(scaled, "y", sample_weight="w"), expected, rtol=1e-6)
    assert_allclose(
        encoder.fit_transform(on_dask(scaled), "y", sample_weight="w").compute(scheduler="sync"), expected, rtol=1e-6
    )
    in_batches = [
        encoder.fit(own[:400], "y", sample_weight="w")
        .partial_fit(own[400:], "y", sample_weight="w")
        .transform(X.assign(at=920))
        for own in (rows, scaled)
    ]
    assert_allclose(*in_batches, rtol=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {"smooth": 5},
        {},
        {"noise": 0.1},
        {"cv": KFold(3)},
        {"cv": 100, "smooth": 5},
        {"cv": [(train[9:], test) for train, test in KFold(3).split(X)]},
    ],
)
def test_rows_without_a_target_get_what_transform_gives(backend, params):
    encoder = TargetEncoder(crosses=[("a", "b")], stats=["mean", "std"], backend=backend, **params)
    features = encoder.fit_transform(X, np.where(X.index < 700, Y, np.nan))
    assert_allclose(features[700:], encoder.fit(X[:700], Y[:700]).transform(X[700:]), rtol=1e-6)


def test_they_do_so_on_dask_and_in_the_joint_model():
    rows = X.assign(y=np.where(X.index % 4, Y, np.nan))
    encoder = TargetEncoder()
    assert_allclose(encoder.fit_transform(on_dask(rows), "y").compute(scheduler="sync")[::4], encoder.transform(X[::4]))
    encoder = JointEncoder(smooth=3, tol=1e-8)
    assert_allclose(encoder.fit_transform(rows, "y")[::4], encoder.transform(X[::4]), atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("blank", ["", "  "])
def test_a_blank_target_is_missing(kind, blank):
    labels = np.array(["yes"] * 56 + ["no"] * 14 + [blank] * 30, dtype=object)[np.arange(900) % 100]
    encoder = kind()
    features = encoder.fit_transform(X, labels)
    assert (encoder.classes_.tolist(), encoder.target_mean_) == (["no", "yes"], pytest.approx(0.8))
    assert_allclose(features, kind().fit_transform(X, np.where(labels == blank, None, labels)))


def test_a_blank_stays_a_class_beside_one_other_and_missing_in_a_later_batch(backend):
    encoder = only_warning(lambda: TargetEncoder(backend=backend).fit(list("abcd"), ["x", "", "", ""]), "the blank ''")
    assert encoder.partial_fit(list("a"), [""]).target_mean_ == pytest.approx(0.2)
    encoder = TargetEncoder(backend=backend).fit(list("ab"), ["no", "yes"]).partial_fit(list("ab"), ["", "yes"])
    assert encoder.partial_fit(["a"], [" "]).target_mean_ == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1.0, 2.0, 3.0] * 300, "only the whole numbers 1 to 3"),
        (["Yes", "yes", "No "] * 300, "both 'Yes' and 'yes'"),
        ([f"{8 + number % 9 / 10:.2f}%" for number in range(900)], "numbers as text"),
        ([f"${1000 * (number % 30):,}" for number in range(900)], "numbers as text"),
    ],
)
def test_a_target_that_was_probably_misread(y, message):
    only_warning(lambda: TargetEncoder().fit(X, y), message)


def test_two_binnings_of_one_column_get_names_that_tell_them_apart():
    encoder = TargetEncoder([Bins("a", 8), Bins("a", 32), Bins("a", [1, 2.5]), Bins("b", 3)]).fit(X, Y)
    names = ["a_bin8", "a_bin32", "a_bin_1_2.5", "b_bin"]
    assert (
        list(encoder.transform(X))
        == list(encoder.transform_one({"a": 1, "b": 1}))
        == list(encoder.get_feature_names_out())
        == names
    )


@pytest.mark.parametrize(
    ("params", "names"),
    [
        ({"crosses": itertools.combinations("ab", 2)}, ["a", "b", "a_x_b"]),
        ({"crosses": [["a"], ["a", "b"]]}, ["a", "b", "a_x_b"]),
        ({"columns": [], "crosses": [["a"], ["a", "b"]]}, ["a", "a_x_b"]),
        ({"crosses": [("a", "b"), ("b", "a")]}, ["a", "b", "a_x_b"]),
    ],
)
def test_crosses_as_users_write_them(params, names):
    encoder = TargetEncoder(**params)
    assert list(encoder.fit_transform(X, Y)) == list(encoder.fit(X, Y).partial_fit(X, Y).transform(X)) == names


@pytest.mark.parametrize("kind", KINDS)
def test_transform_takes_records(kind):
    encoder = kind().fit(X, Y)
    records = [{"b": 1, "a": 2, "note": [1]}, {"a": 3}]
    assert_allclose(encoder.transform(records), encoder.transform(pd.DataFrame({"a": [2, 3], "b": [1, None]})))
    assert encoder.transform([]).shape == (0, len(encoder.get_feature_names_out()))


def test_a_frame_of_another_library_is_named_in_full():
    spark_frame = type("DataFrame", (), {"__module__": "pyspark.sql.dataframe"})()
    with pytest.raises(TypeError, match=r"got pyspark\.sql\.dataframe\.DataFrame.*docs/production\.md"):
        TargetEncoder().fit(spark_frame, Y)


LONG = "line\n" * 10_000


@pytest.mark.parametrize(
    "call",
    [
        lambda: load(LONG),
        lambda: load(LONG.encode()),
        lambda: TargetEncoder().fit(X, LONG),
        lambda: TargetEncoder().fit(pd.DataFrame({LONG: Y}), "y"),
        lambda: TargetEncoder(LONG).fit(X, Y),
        lambda: TargetEncoder(smooth=list(Y)).fit(X, Y),
        lambda: TargetEncoder(crosses=X).fit(X, Y),
        lambda: TargetEncoder([Bins("a", list(Y))]).fit(X, Y),
        lambda: TargetEncoder().fit([LONG, 1], [0, 1]),
        lambda: TargetEncoder().fit(["a", "b"], [0, 1], sample_weight=[LONG, LONG]),
        lambda: TargetEncoder(handle_unknown="error").fit(["a", "b"], [0, 1]).transform([LONG]),
        lambda: TargetEncoder(handle_unknown="error").fit(["a", "b"], [0, 1]).transform_one({0: LONG}),
        lambda: TargetEncoder().fit(X, Y).transform_one(LONG),
        lambda: TargetEncoder().fit(X, Y).transform_one(dict.fromkeys(range(10_000))),
        lambda: TargetEncoder().fit(X, Y).transform_one({"a": LONG, "b": 1}),
        lambda: TargetEncoder().fit(X, Y).prune(drop=list(Y)),
        lambda: TargetEncoder().fit(X, Y).table(LONG),
        lambda: TableEncoder(kinds={"a": LONG}).fit(X, Y),
        lambda: JointEncoder(numeric=["a"]).fit(X.assign(a=LONG), Y),
    ],
)
def test_no_message_quotes_more_than_a_line_of_input(call):
    with pytest.raises((TypeError, ValueError, KeyError)) as caught:
        call()
    assert len(str(caught.value)) < 400
    assert "\n" not in str(caught.value)
