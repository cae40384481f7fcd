"""Rows stay on the device, and the number of calls and waits does not grow with the job."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

from gpu_mte import Bins, DatePart, Expanding, JointEncoder, TargetEncoder, Within, Words, metrics
from tests.doubles import recording

LEVELS = 40


@pytest.fixture(autouse=True)
def _fixed_sample(monkeypatch):
    """The checks on input copy bounded samples, which in jobs this small would be most of the rows."""
    monkeypatch.setattr("gpu_mte.data.unseen.sample_step", lambda n_rows: max(n_rows // 50, 1))
    monkeypatch.setattr("gpu_mte.encoding.leaks._random_rows", lambda n_rows, size: (np.arange(30), np.arange(30)))


def make_frame(cudf, n_rows):
    rng = np.random.default_rng(0)
    ids = np.arange(n_rows) % LEVELS
    columns = {
        "dense": ids.astype("int32"),
        "sparse": np.where(ids, ids * 1e12, np.nan),
        "text": pd.Series(ids).astype(str).where(ids > 0),
        "category": pd.Categorical(ids),
        "amount": np.where(rng.random(n_rows) < 0.1, np.nan, rng.random(n_rows)),
        "label": rng.integers(3, size=n_rows),
        "weight": rng.random(n_rows),
        "group": rng.integers(7, size=n_rows),
        "time": rng.integers(10**6, size=n_rows),
        "day": pd.to_datetime(ids, unit="D"),
    }
    return cudf.from_pandas(pd.DataFrame(columns))


def assert_copies_do_not_grow(cudf, job):
    copied = []
    for n_rows in (1000, 3000):
        frame = make_frame(cudf, n_rows)
        with recording() as ledger:
            job(frame)
        copied.append(sum(ledger.copies))
    assert 0 < copied[1] < copied[0] + 100


@pytest.mark.slow
@pytest.mark.parametrize("target", ["amount", "label"])
@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({}, {}),
        ({"smooth": "auto", "shuffle": False, "noise": 0.1}, {"sample_weight": "weight"}),
        ({"stats": ["mean", "count", "std"], "crosses": [("dense", "text")]}, {"groups": "group"}),
        ({"handle_unknown": "error", "handle_missing": "nan"}, {"fold_ids": "group"}),
        ({"cv": 100, "smooth": 3}, {}),
        ({"cv": Expanding()}, {}),
        ({"cv": Expanding()}, {"time": "time"}),
        ({"stats": "median", "target_type": "continuous"}, {}),
        ({"cv": Expanding(delay=5, half_life=10**5), "smooth": 3}, {"time": "time"}),
    ],
)
def test_the_encoder_copies_no_rows_to_the_host(cudf, target, settings, arguments):
    def job(frame):
        encoder = TargetEncoder(["dense", "sparse", "text", "category"], **settings)
        encoder.fit_transform(frame, target, **arguments)
        encoder.transform(frame)

    assert_copies_do_not_grow(cudf, job)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["amount", "label"])
@pytest.mark.parametrize("smooth", ["bayes", 3])
def test_the_joint_encoder_copies_no_rows_to_the_host(cudf, target, smooth):
    def job(frame):
        keys = ["dense", "category", Words("text"), Bins("time", 4)]
        encoder = JointEncoder(keys, crosses=[("dense", "text")], numeric=["time"], smooth=smooth, cv=2, max_iter=3)
        with pytest.warns(ConvergenceWarning):
            assert isinstance(encoder.fit_transform(frame, target, sample_weight="weight"), cudf.DataFrame)
        assert isinstance(encoder.transform(frame), cudf.DataFrame)

    assert_copies_do_not_grow(cudf, job)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The first rows in time")
@pytest.mark.parametrize("cv", [5, Expanding(half_life=10**5, time="time", earlier="latest")])
def test_keys_of_every_kind_copy_no_rows_to_the_host(cudf, cv):
    def job(frame):
        keys = [Bins("weight", 4), DatePart("day", "weekday"), Within("text", "group")]
        encoder = TargetEncoder(keys, stats=["mean", "var", "max"], cv=cv, min_count=2)
        encoder.fit_transform(frame, "amount")
        encoder.transform(frame)

    assert_copies_do_not_grow(cudf, job)


def test_scores_of_probabilities_copy_no_rows_to_the_host(cudf):
    def job(frame):
        true, scores = frame["label"].values == 0, frame["weight"]
        for name in ("roc_auc_score", "average_precision_score", "log_loss", "brier_score_loss", "roc_curve"):
            getattr(metrics, name)(true, scores)
            getattr(metrics, name)(true, scores, sample_weight=frame["group"])

    assert_copies_do_not_grow(cudf, job)


def test_only_the_first_clean_transform_waits(cupy):
    X = cupy.arange(6000).reshape(-1, 3) % 7
    encoder = TargetEncoder(crosses=[(0, 1), (1, 2)]).fit(X, X[:, 0] % 2)
    for most in (5 + 3, 0):  # For each key's table, and for each column's sample of unseen keys.
        with recording() as ledger:
            encoder.transform(X[1:])
        assert ledger.synchronisations <= most


@pytest.mark.parametrize("labels", ["label", "category", "time"])
def test_the_metrics_copy_no_rows_to_the_host(cudf, labels):
    def job(frame):
        true = frame[labels] if labels != "time" else frame[labels].values % 5 * 10**12
        metrics.f1_score(true, true, average="macro")
        metrics.confusion_matrix(true, true, sample_weight=frame["weight"])
        metrics.classification_report(true, true)

    assert_copies_do_not_grow(cudf, job)


def test_the_check_for_copies_can_fail(cudf):
    with pytest.raises(AssertionError):
        assert_copies_do_not_grow(cudf, lambda frame: TargetEncoder(["text"], backend="numpy").fit(frame, "label"))


def test_the_cupy_backend_reads_cudf_text_on_the_device(cudf):
    assert_copies_do_not_grow(
        cudf, lambda frame: TargetEncoder(["text"], backend="cupy").fit(frame, "label").transform(frame)
    )


@pytest.mark.slow
def encode(backend, n_levels, n_classes, n_folds):
    import cupy

    keys, labels = (cupy.arange(20_000, dtype="int32") % count for count in (n_levels, n_classes))
    with recording() as ledger:
        TargetEncoder(cv=n_folds, backend=backend).fit_transform(keys, labels)
    return ledger


def test_no_loop_over_categories_classes_or_folds(gpu_backend):
    encode(gpu_backend, 7, 3, 2)  # This one loads the kernels.
    small, large = encode(gpu_backend, 7, 3, 2), encode(gpu_backend, 9001, 20, 50)
    assert large.calls == small.calls
    assert large.synchronisations == small.synchronisations <= 16


def test_one_group_by_for_all_folds_and_no_sort(cudf):
    calls = encode("cudf", 500, 3, 5).calls
    assert calls.count("cudf.DataFrame.groupby") == 1
    assert not [name for name in calls if "sort" in name or "merge" in name]
