"""The encoder under load: threads, forks, kills, long streams of batches, and numbers at the ends of their range."""

import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte import DataWarning, Expanding, TargetEncoder, load
from gpu_mte.backends import Backend
from tests.released.cases import FILES
from tests.test_process import linux_only, run_python


def test_batches_from_many_threads_are_all_kept():
    rng = np.random.default_rng(0)
    keys, y = rng.integers(0, 3000, (120, 500)), rng.integers(0, 3, (120, 500))
    y[:60] %= 2  # The third class comes while other batches are under way.
    encoder = TargetEncoder(stats=["mean", "count"], smooth=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(encoder.partial_fit, keys, y))
    whole = TargetEncoder(stats=["mean", "count"], smooth=1).fit(keys.ravel(), y.ravel())
    assert_allclose(encoder.transform(np.arange(3000)), whole.transform(np.arange(3000)))


@linux_only
@pytest.mark.parametrize(
    ("encoder", "call"),
    [
        ("TargetEncoder()", "transform_one({0: 'a', 1: 3})"),
        ("TargetEncoder()", "table(0)"),
        ("TargetEncoder()", "partial_fit([['a', 3]], [1.0])"),
        ("TargetEncoder(cv=Expanding(time=1))", "transform_one({0: 'a', 1: 3})"),
        ("TableEncoder()", "transform_one({0: 'a', 1: 3})"),
    ],
)
def test_a_child_forked_in_the_middle_of_another_threads_call(encoder, call):
    """The thread is halted inside the library at one line after another, and a child makes the same call."""
    code = f"""
import os, signal, sys, threading
from gpu_mte import *
new = lambda: {encoder}.fit([["a", 1], ["b", 2]], [1.0, 2.0])
new().{call}
encoder, halted, resume = new(), threading.Semaphore(0), threading.Semaphore(0)
seen, finished = set(), []

def halt(frame, event, _):
    if frame.f_code.co_filename not in seen and "gpu_mte" in frame.f_globals["__name__"]:
        seen.add(frame.f_code.co_filename)
        halted.release(), resume.acquire()

def work():
    sys.settrace(halt)
    try:
        encoder.{call}
    finally:
        finished.append(True), halted.release()

threading.Thread(target=work, daemon=True).start()
while halted.acquire() and not finished:
    if not os.fork():
        signal.alarm(20)
        encoder.{call}
        os._exit(0)
    assert os.wait()[1] == 0, seen
    resume.release()
print(len(seen))"""
    assert int(run_python(code)) > 5


@linux_only
def test_a_forked_child_imports_nothing_to_serve():
    """It would wait for ever on an import that another of its parent's threads had begun."""
    code = f"""
import os, sys, gpu_mte
encoder = gpu_mte.load({str(FILES / "crosses.mte")!r})
if not os.fork():
    before = set(sys.modules)
    encoder.transform_one({{"text": "new", "integer": 1, "shop": None}})
    print(sorted(set(sys.modules) - before), flush=True)
    os._exit(0)
os.wait()"""
    assert run_python(code).strip() == "[]"


@pytest.fixture
def values_coded(monkeypatch):
    """A list that grows by the length of all that the backend factorizes, which is where a batch's time goes."""
    lengths, factorize = [], Backend.factorize
    monkeypatch.setattr(
        Backend, "factorize", lambda self, values: lengths.append(len(values)) or factorize(self, values)
    )
    return lengths


@pytest.mark.parametrize("units", [["ns"] + ["s"] * 127, ["s", "ms"] * 64], ids=["finer first", "in turn"])
def test_batches_in_other_time_units_cost_no_more(values_coded, units):
    def work(units):
        values_coded.clear()
        encoder = TargetEncoder(backend="numpy", smooth=0)
        for number, unit in enumerate(units):
            encoder.partial_fit(
                (np.arange(100) + 100 * number).astype("M8[s]").astype(f"M8[{unit}]"), np.full(100, 1.0 * number)
            )
        assert_array_equal(encoder.transform(np.array([5, 12_799], "M8[s]")), [[0], [127]])
        return sum(values_coded)

    assert work(units) < 2 * work(["s"] * 128)


@pytest.mark.parametrize("far_first", [True, False])
def test_a_batch_that_no_time_unit_can_hold_with_the_others_is_refused_at_once(far_first):
    far, fine = np.arange(1000).astype("m8[s]") + np.datetime64("9000-01-01"), np.array([1], "M8[ns]")
    first, second = (far, fine) if far_first else (fine + np.arange(1000), far[:1])
    encoder = TargetEncoder().partial_fit(first, np.ones(1000))
    encoder.partial_fit(np.array([0], "M8[s]"), [1.0])
    with pytest.raises(ValueError, match="No time unit holds"):
        encoder.partial_fit(second, [1.0])
    assert len(encoder.categories_[0]) == 1001


def test_a_small_batch_does_not_pay_for_the_declared_categories(values_coded):
    declared = np.arange(50_000) * 3
    rng = np.random.default_rng(0)
    keys, y = rng.integers(0, 3000, (21, 50, 2)), rng.random((21, 50))
    params = {"categories": [declared, declared[::-1]], "crosses": [(0, 1)], "stats": ["mean", "count", "std"]}
    encoder = TargetEncoder(backend="numpy", **params).partial_fit(keys[0], y[0])
    values_coded.clear()
    for batch in range(1, 21):
        encoder.partial_fit(keys[batch], y[batch])
    assert sum(values_coded) < len(declared)
    whole = TargetEncoder(**params).fit(keys.reshape(-1, 2), y.ravel())
    assert_allclose(encoder.transform(keys[3]), whole.transform(keys[3]))
    assert_array_equal(encoder.categories_[1], whole.categories_[1])


@pytest.mark.parametrize("handle_missing", ["category", "prior"])
def test_batches_that_hold_few_or_none_of_the_declared_categories(backend, handle_missing):
    declared = [[f"k{number}" for number in range(300, 0, -1)] + [None], [True, False]]
    params = {"categories": declared, "crosses": [(0, 1)], "stats": ["mean", "count"], "handle_missing": handle_missing}
    batches = [["k1", "k2"], ["other", "other"], [None, None], ["k2", None], ["k300", "other"], ["k7", "k1"]]
    rows = [[key, number % 3 == 0] for number, batch in enumerate(batches) for key in batch]
    encoder, y = TargetEncoder(backend=backend, **params), np.arange(12.0)
    for start in range(0, 12, 2):
        encoder.partial_fit(rows[start : start + 2], y[start : start + 2])
    assert_allclose(encoder.transform(rows), TargetEncoder(**params).fit(rows, y).transform(rows))
    with pytest.raises(ValueError, match="different categories"):
        encoder.set_params(categories=[declared[0][1:], declared[1]]).partial_fit(rows, y)


@pytest.mark.parametrize("method", ["fit", "batches"])
def test_a_row_without_weight_does_not_cost_the_others_their_digits(backend, method):
    rng = np.random.default_rng(0)
    keys, small = rng.integers(0, 4, 4000), rng.integers(0, 8, 4000).astype(float)
    y, weights = np.append(0, 1e15 + small), np.append(0, np.ones(4000))
    encoder = TargetEncoder(stats=["mean", "std"], smooth=0, backend=backend)
    for rows in [slice(None)] if method == "fit" else [slice(1, 2000), [0], [0, *range(2000, 4001)]]:
        encoder.partial_fit(np.append(0, keys)[rows], y[rows], sample_weight=weights[rows])
    expected = pd.Series(small).groupby(keys).agg(["mean", "std"])
    means, stds = encoder.transform(np.arange(4)).T
    assert_allclose(means - 1e15, expected["mean"], atol=0.0626)  # Half a step between floats of this size.
    assert_allclose(stds, expected["std"])


@pytest.mark.parametrize("half_lives", [70, 300, 1060, 10**6])
def test_under_auto_a_category_long_faded_gets_the_prior(backend, half_lives):
    """Its own spread is nil, which would otherwise let it keep its old mean however little weight is left."""
    times = np.append([0.0, 1], half_lives + np.arange(9.0))
    keys, y = ["old", "old", *"abababab", "old"], np.array([1, 1, 0, 0.2, 0.1, 0, 0, 0.3, 0, 0.1, np.nan])
    encoder = TargetEncoder(smooth="auto", cv=Expanding(half_life=1), backend=backend)
    with pytest.warns(DataWarning, match="no earlier label"):
        encoded = encoder.fit_transform(keys, y, time=times)
    prior = np.average(y[2:-1], weights=2 ** np.arange(8))
    assert_allclose([encoded[-1, 0], encoder.transform(["old"])[0, 0]], prior, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "n_keys", "n_classes"),
    [
        ({"stats": "std", "cv": 20}, 20_000, 0),
        ({"smooth": "auto", "cv": 20}, 20_000, 0),
        ({"stats": ["min", "max"], "cv": 20}, 20_000, 0),
        ({}, 20_000, 30),
        ({"cv": Expanding()}, 50, 100),
        ({"cv": Expanding(), "shuffle": False, "prior": 0}, 50, 100),
        ({"cv": 100}, 50, 100),
    ],
)
def test_the_memory_check_counts_most_of_the_need_and_no_more(monkeypatch, params, n_keys, n_classes):
    counted, rows = [], np.arange(20_000)
    monkeypatch.setattr("gpu_mte.encoding.batch.require_host_memory", lambda n_bytes, *_: counted.append(n_bytes))
    encoder = TargetEncoder(backend="numpy", n_jobs=1, target_type="multiclass" if n_classes else "auto", **params)
    tracemalloc.start()
    try:
        encoder.fit_transform(rows % n_keys, rows % n_classes if n_classes else np.sin(rows))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.5 < max(counted) / peak < 1.1


@pytest.mark.parametrize("half_life", [None, [500, 5000]])
def test_the_memory_check_counts_the_labels_that_wait(monkeypatch, half_life):
    counted, rows = [], np.arange(3000)
    monkeypatch.setattr("gpu_mte.encoding.as_of.require_host_memory", lambda n_bytes, *_: counted.append(n_bytes))
    X, cv = pd.DataFrame({"a": rows % 5, "b": rows % 7, "at": rows}), Expanding(2500, half_life, time="at")
    encoder = TargetEncoder(cv=cv, smooth=1, target_type="multiclass", backend="numpy").fit(X, rows % 100)
    tracemalloc.start()
    try:
        encoder.transform(X[-1:])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.3 < counted[-1] / peak < 1.1


@linux_only
def test_jobs_whose_output_fits_but_whose_work_does_not_are_refused_under_a_cap():
    code = """
import resource, numpy as np
from gpu_mte import *
ids = np.arange(1_500_000)
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
for params, X, y in [
    ({"stats": "std", "cv": 64}, ids, np.sin(ids)),
    ({"smooth": "auto", "cv": 64}, ids, np.sin(ids)),
    ({"cv": Expanding(), "target_type": "multiclass"}, ids % 5, ids % 100),
    ({"cv": Expanding(), "target_type": "multiclass", "shuffle": False, "prior": 0}, ids % 5, ids % 100),
]:
    try:
        TargetEncoder(backend="numpy", n_jobs=1, **params).fit_transform(X, y)
    except MemoryLimitError as error:
        print(error)"""
    messages = run_python(code).splitlines()
    assert ["would take" in message for message in messages] == [True] * 4
    assert ["fewer folds" in message for message in messages] == [True, True, False, False]


KEYS = np.arange(200) % 8
Y = np.random.default_rng(0).normal(size=200) + KEYS / 3


@pytest.mark.parametrize("cv", [5, Expanding()])
@pytest.mark.parametrize("smooth", [0, "auto", "bayes"])
@pytest.mark.parametrize(("weight", "scale"), [(1e147, 1), (1e8, 1e139), (1, 1e-140), (1e-145, 1), (1e-50, 1e-110)])
def test_within_the_limits_the_scale_of_a_target_does_not_matter(backend, cv, smooth, weight, scale):
    encoder = TargetEncoder(stats=["mean", "std"], smooth=smooth, cv=cv, prior=0, backend=backend)
    scaled, plain = (encoder.fit_transform(KEYS, Y * by, sample_weight=np.full(200, weight)) for by in (scale, 1))
    assert np.isfinite(scaled).all()
    assert_allclose(scaled / scale, plain, rtol=1e-5)


@pytest.mark.parametrize(
    ("weight", "y", "message"),
    [
        (1e150, Y, "Scale the weights to a mean of 1"),
        (1e200, KEYS % 2, "Scale the weights to a mean of 1"),
        (1e30, Y * 1e130, "Scale the weights to a mean of 1"),
        (1e-200, Y, "Scale the weights to a mean of 1"),
        (1, Y * 1e-170, "multiply the target"),
    ],
)
def test_past_the_limits_squares_are_refused_and_plain_means_still_work(backend, weight, y, message):
    weights = np.full(200, weight)
    with pytest.raises(ValueError, match=message):
        TargetEncoder(stats="std", smooth=0, backend=backend).fit(KEYS, y, sample_weight=weights)
    with pytest.raises(ValueError, match=message):
        TargetEncoder(backend=backend).fit(KEYS, y, sample_weight=weights)
    encoder = TargetEncoder(smooth=0, backend=backend).fit(KEYS, y, sample_weight=weights)
    assert_allclose(encoder.transform(np.arange(8))[:, 0], pd.Series(y).groupby(KEYS).mean())


def test_weights_whose_sum_overflows_are_refused(backend):
    with pytest.raises(ValueError, match="Scale the weights"):
        TargetEncoder(smooth=0, backend=backend).fit(KEYS, Y, sample_weight=np.full(200, 1e307))


@linux_only
def test_a_save_clears_away_what_killed_ones_left_but_not_a_running_ones_draft(tmp_path):
    path, encoder = tmp_path / "encoder.mte", TargetEncoder(smooth=0).fit(["a"], [1.0])
    encoder.save(path)
    (tmp_path / "notes.tmp").write_text("Not ours.")
    code = f"""
import os, sys, gpu_mte
os.fsync = lambda file: (print(flush=True), sys.stdin.read())
gpu_mte.TargetEncoder(smooth=0).fit(["a"], [2.0]).save({str(path)!r})"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        encoder.save(path)
        assert len(os.listdir(tmp_path)) == 3
        writer.send_signal(signal.SIGKILL)
    assert load(path).target_mean_ == 1
    encoder.save(tmp_path / "other.mte")
    assert sorted(os.listdir(tmp_path)) == ["encoder.mte", "notes.tmp", "other.mte"]


def test_saves_from_many_threads_leave_one_whole_file(tmp_path):
    encoder = TargetEncoder(smooth=0).fit(["a"], [1.0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(encoder.save, [tmp_path / "encoder.mte"] * 60))
    assert os.listdir(tmp_path) == ["encoder.mte"]
    assert load(tmp_path / "encoder.mte").target_mean_ == 1
