"""When `auto` turns to compiled loops, and what happens when their cache is of no use."""

import errno
import os

import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte import Expanding, TargetEncoder
from gpu_mte.backends import auto
from gpu_mte.backends.numba import NumbaBackend, jit, smoothing, sums, time
from tests.test_process import run_python

COUNTING = """
import sys, numpy as np
from gpu_mte import metrics
from gpu_mte.backends import auto
labels = np.arange(100_000) % 3

def count():
    assert metrics.confusion_matrix(labels, labels).trace() == len(labels)
    loops = sys.modules.get("gpu_mte.backends.numba.counting")
    print("compiled" if loops and loops._add_pairs.signatures else "numpy, numba loaded" if loops else "numpy")

count()
for auto._Account.seconds_in_numpy in (auto.SECONDS_TO_LOAD, auto.SECONDS_TO_COMPILE):
    count()
"""


@pytest.mark.slow
def test_loading_comes_before_compiling(tmp_path):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(COUNTING, env=env).splitlines() == ["numpy", "numpy, numba loaded", "compiled"]
    assert run_python(COUNTING, env=env).splitlines() == ["numpy", "compiled", "compiled"]


def test_a_job_does_not_stop_to_compile_until_it_has_run_long(monkeypatch):
    monkeypatch.setattr(auto._Account, "seconds_in_numpy", 0.0)
    job, permissions = auto.AutoBackend(1, 0.0), []
    for times in (3, 5):
        auto._Account.seconds_in_numpy = times * auto.SECONDS_TO_COMPILE
        permissions.append(job.delegate(lambda chosen: auto.may_compile.get()))
    assert permissions == [False, True]


def table():
    rng = np.random.default_rng(0)
    keys = ([40, 200_000] * rng.random((300_000, 2)) ** 3).astype(np.int64) << [0, 33]
    return keys, rng.normal(keys[:, 0] % 3 + (keys[:, 1] >> 33) % 2)


def test_a_loop_ends_on_compiled_code(monkeypatch):
    monkeypatch.setattr(auto._Account, "seconds_in_numpy", 0.0)
    monkeypatch.setattr(auto, "SECONDS_TO_COMPILE", 0.05)
    keys, y = table()
    assert any(TargetEncoder().fit(keys, y).backend_ == "numba" for _ in range(1000))


def test_a_loop_in_time_ends_on_the_sweeps(monkeypatch):
    def encode(backend):
        encoder = TargetEncoder(cv=Expanding(half_life=500), shuffle=False, prior=0, backend=backend)
        return encoder.fit_transform(keys[:30_000], y[:30_000])

    def sweeps(backend, job):
        may_compile.append(auto.may_compile.get())
        return time.sweeps(backend, job) if may_compile[-1] else None  # As with an empty cache.

    (keys, y), may_compile = table(), []
    monkeypatch.setattr(NumbaBackend, "sweeps", sweeps)
    monkeypatch.setattr(auto._Account, "seconds_in_numpy", -1e6)
    monkeypatch.setattr(auto._Account, "seconds_without_sweeps", 0.0)
    monkeypatch.setattr(auto, "SWEEPS_SAVE_PER_VALUE", 0.4 * auto.SECONDS_TO_COMPILE / 60_000)
    for _ in range(3):
        assert_allclose(encode("auto"), encode("numpy"), rtol=1e-6)
    assert may_compile == [False, False, True]


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize(
    "missing_loop",
    [
        None,
        (smoothing, "_gather"),
        *((sums, name) for name in ("_count_pairs", "_count_and_tally", "_size_profile", "_sum_other_folds")),
    ],
)
def test_a_switch_within_a_job_changes_no_bit(monkeypatch, missing_loop, is_binary):
    def not_compiled(*arguments):
        raise auto.NotCompiledError

    monkeypatch.setattr(auto._Account, "seconds_in_numpy", auto.SECONDS_TO_COMPILE)
    if missing_loop:
        monkeypatch.setattr(*missing_loop, not_compiled)
    keys, y = table()
    y = y > 1 if is_binary else y
    expected = TargetEncoder(backend="numpy", n_jobs=1).fit_transform(keys, y)
    assert_array_equal(TargetEncoder(n_jobs=3).fit_transform(keys, y), expected)


def double(values):
    for i in range(len(values)):
        values[i] *= 2


def run_fresh_kernel():
    """Whether it came from the disk."""
    loop, values = jit.kernel(double), np.arange(3)
    loop(values)
    assert values.tolist() == [0, 2, 4]
    return bool(loop.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share_kept", [0, 0.5])
def test_a_damaged_cache_is_written_again(cache, suffix, share_kept):
    run_fresh_kernel()
    (path,) = cache.rglob(f"*.{suffix}")
    os.truncate(path, int(share_kept * path.stat().st_size))
    assert [run_fresh_kernel(), run_fresh_kernel()] == [False, True]


def test_a_full_disk_costs_only_the_cache(cache, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    monkeypatch.setattr(jit, "unsaved", [])
    assert [run_fresh_kernel(), run_fresh_kernel()] == [False, False]
    assert jit.unsaved[0].errno == errno.ENOSPC
