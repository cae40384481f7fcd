"""Dask against the same job in memory, on the threaded scheduler and on worker processes."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn import metrics as sklearn_metrics
from sklearn.base import clone
from sklearn.model_selection import KFold

from gpu_mte import Bins, DatePart, Expanding, TargetEncoder, Within, metrics
from gpu_mte.runtimes.fitted import Fitted

KEYS = ["city", "user"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    user = (300 * rng.random(3000) ** 2).astype(int)
    amount = rng.normal(user % 5, 2)
    amount[:400] = np.nan  # The first partition has no target at all.
    table = pd.DataFrame(
        {
            "city": pd.Series(rng.choice(["a", "b", "c", None], 3000), dtype="string"),
            "user": user,
            "amount": amount,
            "label": np.where(np.arange(3000) > 2000, user % 3, rng.integers(0, 2, 3000)),  # A class comes late.
            "weight": rng.integers(0, 4, 3000),
            "fold": rng.choice(list("pqr"), 3000),
            "group": rng.integers(0, 50, 3000),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 90, 3000)), unit="D"),
        }
    )
    return table.set_axis(np.arange(3000) * 2)


def partitioned(frame):
    """Eight partitions, of which one is empty."""
    return dd.from_pandas(frame, npartitions=8).map_partitions(lambda rows: rows[rows.index // 750 != 2])


def assert_same(encoder, X, y, **extras):
    rows = X.compute()
    in_memory = clone(encoder)
    expected = in_memory.fit_transform(rows, y, **extras)
    lazy = encoder.fit_transform(X, y, **extras)
    assert isinstance(lazy, dd.DataFrame)
    pd.testing.assert_frame_equal(lazy.compute(), expected, rtol=1e-6)
    pd.testing.assert_frame_equal(encoder.transform(X).compute(), in_memory.transform(rows), rtol=1e-6)


@pytest.mark.parametrize("y", ["amount", "label", ["amount", "label"]])
@pytest.mark.parametrize("extras", [{"fold_ids": "fold"}, {"groups": "group", "sample_weight": "weight"}, {}])
def test_k_fold_equals_in_memory(frame, y, extras):
    encoder = TargetEncoder(KEYS, crosses=[KEYS], stats=["mean", "count", "std"], shuffle=bool(extras))
    assert_same(encoder, partitioned(frame), y, **extras)


@pytest.mark.parametrize("y", ["amount", "label"])
@pytest.mark.parametrize(
    ("cv", "time", "smooth"),
    [
        (Expanding(), "time", "bayes"),
        (Expanding(delay="20D", half_life="9D"), "time", "bayes"),
        (Expanding(), None, "auto"),
        (Expanding(delay=5, half_life=400), None, 3),
    ],
)
def test_expanding_equals_in_memory(frame, y, cv, time, smooth):
    encoder = TargetEncoder(
        KEYS, crosses=[KEYS], stats=["mean", "frequency", "std"], cv=cv, shuffle=False, smooth=smooth
    )
    assert_same(encoder, partitioned(frame), y, time=time, sample_weight="weight")


@pytest.mark.parametrize("y", ["amount", "label"])
@pytest.mark.parametrize("named", [False, True])
def test_partitions_that_overlap_in_time_equal_in_memory(frame, y, named):
    X = partitioned(frame.sample(frac=1, random_state=0).set_axis(frame.index))
    cv = Expanding(delay="5D", half_life="30D", time="time" if named else None)
    encoder, extras = TargetEncoder(KEYS, stats=["mean", "count"], cv=cv, prior=0.3), {} if named else {"time": "time"}
    expected = clone(encoder).fit_transform(X.compute(), y, **extras)
    pd.testing.assert_frame_equal(encoder.fit_transform(X, y, **extras).compute(), expected, rtol=1e-6)


def test_every_kind_of_key_and_statistic_equals_in_memory(frame):
    keys = [Bins("user", 7), DatePart("time", "weekday"), Within("user", "city")]
    encoder = TargetEncoder(keys, crosses=[tuple(keys[:2])], stats=["mean", "var", "min", "max"], prior=0)
    assert_same(encoder, partitioned(frame.sort_values("user").reset_index(drop=True)), "amount", fold_ids="fold")
    encoder.set_params(cv=Expanding(), shuffle=False, smooth=3)
    assert_same(encoder, partitioned(frame), "amount")


def test_every_backend(frame, backend):
    assert_same(
        TargetEncoder(KEYS, backend=backend, remainder="passthrough"),
        partitioned(frame),
        "label",
        fold_ids="fold",
    )


def test_targets_may_be_dask_series_or_in_memory(frame):
    X = dd.from_pandas(frame, npartitions=3)
    expected = TargetEncoder().fit_transform(frame[KEYS], frame["label"], fold_ids=frame["fold"])
    for y in (X["label"], frame["label"].to_numpy()):
        encoded = TargetEncoder().fit_transform(X[KEYS], y, fold_ids=X["fold"])
        pd.testing.assert_frame_equal(encoded.compute(), expected)
        assert encoded.divisions == X.divisions


def test_seeded_folds_hide_a_rows_own_target():
    rows = pd.DataFrame({"id": np.arange(2000) // 2, "y": np.random.default_rng(0).normal(size=2000)})
    encoder = TargetEncoder(smooth=0, prior=0)
    encoded = encoder.fit_transform(dd.from_pandas(rows, npartitions=7), "y").compute()["id"].to_numpy()
    partners = rows["y"].to_numpy()[np.arange(2000) ^ 1]
    assert np.all((encoded == partners) | (encoded == 0))
    assert 0.75 < np.mean(encoded == partners) < 0.85  # A partner shares the fold one time in five.


def test_noise_differs_between_partitions():
    X = dd.from_pandas(pd.DataFrame({"id": 0, "y": np.tile([0.0, 2], 2000)}), npartitions=2)
    noise = TargetEncoder(noise=0.5, shuffle=False).fit_transform(X, "y").compute()["id"].to_numpy() - 1
    assert_allclose(noise.std(), 0.5, rtol=0.05)
    assert abs(np.corrcoef(noise[:2000], noise[2000:])[0, 1]) < 0.1


def test_partial_fit_takes_dask(frame):
    encoder = TargetEncoder(KEYS).fit(frame[:1000], "label").partial_fit(dd.from_pandas(frame[1000:], 2), "label")
    assert_allclose(encoder.transform(frame), TargetEncoder(KEYS).fit(frame, "label").transform(frame))


@pytest.mark.parametrize(
    ("params", "extras", "message"),
    [
        ({"stats": "median"}, {}, "cannot be merged"),
        ({"cv": KFold()}, {}, "name it in fold_ids"),
        ({"cv": Expanding()}, {}, "order of time"),
        ({}, {"fold_ids": "user"}, "at most 64 folds"),
        ({}, {"sample_weight": np.ones(7)}, "7 rows and X has 3,000"),
    ],
)
def test_refusals(frame, params, extras, message):
    with pytest.raises(ValueError, match=message):
        TargetEncoder(["city"], **params).fit_transform(dd.from_pandas(frame, 4), "amount", **extras)


@pytest.mark.parametrize("changing", [KEYS, ["label"], ["amount"], ["fold"], ["weight"]])
def test_rows_that_change_between_the_two_passes_are_refused(frame, changing):
    def shuffled(rows):
        return rows.assign(**rows[changing].sample(frac=1, random_state=np.random.default_rng()).set_axis(rows.index))

    X = dd.from_pandas(frame, 2).map_partitions(shuffled)
    with pytest.raises(ValueError, match="persist X"):
        TargetEncoder(KEYS).fit_transform(X, ["label", "amount"], fold_ids="fold", sample_weight="weight").compute()


@pytest.mark.parametrize("params", [{}, {"shuffle": False}, {"noise": 0.1}, {"cv": Expanding(), "shuffle": False}])
@pytest.mark.parametrize("n_targets", [500, 2000])  # With 500, all partitions are alike.
def test_a_slice_of_the_result_holds_the_same_rows(params, n_targets):
    y = np.resize(np.random.default_rng(0).normal(size=n_targets), 2000)
    panel = dd.from_pandas(pd.DataFrame({"store": np.arange(2000) % 500, "y": y}), npartitions=4)
    lazy = TargetEncoder(smooth=0, **params).fit_transform(panel, "y")
    whole = lazy.compute()
    for piece in (lazy.loc[1400:].compute(), lazy.partitions[2].compute(), lazy.tail()):
        pd.testing.assert_frame_equal(piece, whole.loc[piece.index])


def test_passthrough_can_keep_the_target(frame):
    X = dd.from_pandas(frame[["user", "amount", "time"]], 4).map_partitions(pd.DataFrame.reset_index, drop=True)
    X, encoder = X.clear_divisions(), TargetEncoder(["user"], cv=Expanding(), remainder="passthrough")
    lazy = encoder.fit_transform(X, X["amount"], time="time")
    expected = encoder.fit_transform(frame[["user", "amount", "time"]], frame["amount"], time="time")
    assert list(lazy.columns) == ["user", "amount"]
    assert_allclose(lazy.to_dask_array().compute(), expected)


def test_a_parquet_read_of_some_columns(frame, tmp_path):
    dd.from_pandas(frame, 8).to_parquet(tmp_path)
    X = dd.read_parquet(tmp_path, columns=["user", "amount"])
    lazy = TargetEncoder(shuffle=False).fit_transform(X, "amount")
    assert_allclose(lazy.compute(), TargetEncoder(["user"], shuffle=False).fit_transform(frame, "amount"))


def test_a_dask_batch_carries_on_what_earlier_ones_settled():
    first, later = pd.DataFrame({"k": [1, 2], "y": [0, 1]}), pd.DataFrame({"k": [1, 1], "y": [1, np.nan], "new": 0})
    X = dd.from_pandas(later, 2)
    encoder = TargetEncoder(smooth=0).fit(first, "y").partial_fit(X, "y").partial_fit(X[X["k"] > 5], "y")
    assert encoder.target_type_ == "binary"
    assert encoder.transform(first)["k"].tolist() == [0.5, 1]


def test_a_partition_may_have_as_many_rows_as_named_targets(frame):
    X = dd.from_pandas(frame[400:406], npartitions=3)
    assert_same(TargetEncoder(KEYS, cv=2, shuffle=False), X, ["amount", "label"])


@pytest.mark.parametrize("container", [pl.Series, pa.array, pd.Index, list])
def test_expanding_takes_any_container_in_memory(frame, container):
    y, time = container(frame["label"].tolist()), container(frame["time"].tolist())
    assert_same(TargetEncoder(KEYS, cv=Expanding(delay="1D")), dd.from_pandas(frame, 3), y, time=time)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def on_cluster(client):
    # The configuration is pickled for each worker that restarts, so the client itself must stay out of it.
    with client.as_current(), dask.config.set(scheduler="distributed"):
        yield


def die_once(rows, marker, partition_info=None):
    """Kills the worker that reads partition 5, once for each time that the marker is put in place."""
    if partition_info and partition_info["number"] == 5 and Path(marker).exists():
        Path(marker).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return rows


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")
def test_killing_a_worker_changes_no_result(frame, client, tmp_path):
    marker = tmp_path / "armed"
    X = dd.from_pandas(frame, npartitions=8).map_partitions(die_once, str(marker), meta=frame[:0])
    encoder = TargetEncoder(KEYS, crosses=[KEYS])
    with on_cluster(client):
        expected = encoder.fit_transform(X, "label").compute()
        marker.touch()
        lazy = encoder.fit_transform(X, "label")
        assert not marker.exists()
        client.wait_for_workers(2, timeout=120)
        marker.touch()  # Once while fitting, and once while encoding.
        pd.testing.assert_frame_equal(lazy.compute(), expected, check_exact=True)
        assert not marker.exists()


@pytest.mark.xdist_group("cluster")
@pytest.mark.slow
def test_on_workers(frame, client):
    X = partitioned(frame)
    with on_cluster(client):
        assert_same(TargetEncoder(KEYS), X, "amount", groups="group")
        assert_same(TargetEncoder(KEYS, cv=Expanding(delay="1D")), X, "label", time="time")
        score, rows = metrics.f1_score(X["label"], X["user"] % 3, average="macro"), X.compute()
    assert_allclose(score, sklearn_metrics.f1_score(rows["label"], rows["user"] % 3, average="macro"))


def test_the_fitted_table_is_one_key_of_the_graph(frame):
    lazy = TargetEncoder(KEYS).fit(frame, "label").transform(dd.from_pandas(frame, npartitions=8))
    graph = dict(lazy.optimize().__dask_graph__())
    assert sum(isinstance(getattr(task, "value", task), Fitted) for task in graph.values()) == 1


def test_skipped_rows_teach_later_partitions_nothing():
    rows = pd.DataFrame({"a": [None, "p", "p", "q"], "b": list("uuuv"), "y": [100.0, 0, 0, 0]})
    encoder = TargetEncoder([], crosses=[("a", "b")], smooth=0, cv=Expanding(), shuffle=False, handle_missing="prior")
    assert_allclose(encoder.fit_transform(dd.from_pandas(rows, 2), "y").compute()["a_x_b"], [np.nan, 100, 0, 100 / 3])


def test_bytes_lists_and_a_prior_for_classes_that_come_late():
    rows = pd.DataFrame({"k": [b"\xff", b"a"] * 6, "list": [[1, 2]] * 12, "y": np.arange(12) // 4})
    with dask.config.set({"dataframe.convert-string": False}):
        assert_same(TargetEncoder(["k"], prior=[0.2, 0.3, 0.5], shuffle=False), dd.from_pandas(rows, 3), "y")
