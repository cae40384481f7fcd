import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from benchmarks import decisions, probabilities
from benchmarks import metrics as benchmark
from tests import public_tables

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Specified classes are not a subset")
def test_a_tiny_benchmark_runs():
    results = benchmark.run(1e-4, parts=("f1", "updates"))
    assert len({row["job"] for row in results if row["library"] == "gpu_mte numba"}) == 3
    theirs = {row["job"]: row["seconds"] for row in results if row["library"] == "scikit-learn"}
    assert [row["speedup"] for row in results] == [theirs[row["job"]] / row["seconds"] for row in results]


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory_is_measured_in_a_new_process(monkeypatch):
    monkeypatch.setattr(benchmark, "MEMORY_JOBS", dict(list(benchmark.MEMORY_JOBS.items())[-1:]))
    ballast = np.ones(600 * 10**6, dtype=np.uint8)  # A peak read here, or inherited from here, would hold this.
    (row,) = benchmark.run(1e-4, parts=("memory",))
    assert row["peak_mb"] < ballast.nbytes / 1e6


def test_a_peer_that_disagrees_stops_the_benchmark():
    with pytest.raises(AssertionError, match="other disagrees"):
        benchmark.race("a job", {"scikit-learn": lambda: 0.5, "other": lambda: 0.6})


def test_every_job_of_probabilities_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(benchmark, "MOST_RUNS", 1)
    for name in probabilities.JOBS:
        assert [row["library"] for row in probabilities.time_job(name, 1e-4)] == ["scikit-learn", "numpy", "numba"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tuning_raises_held_out_macro_f1_on_real_rows():
    public_tables.load("diabetes130")
    with threadpool_limits(1):
        plain, tuned, *_ = decisions.held_out_scores(next(decisions.probabilities("diabetes130", 12_000, n_folds=2)))
    assert tuned > plain + 0.03
