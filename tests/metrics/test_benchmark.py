import sys

import pytest

from benchmarks import metrics as benchmark


@pytest.mark.filterwarnings("ignore:Specified classes are not a subset")
def test_a_tiny_benchmark_runs():
    results = benchmark.run(1e-4, parts=("f1", "updates"))
    assert len({row["job"] for row in results if row["library"] == "gpu_mte numba"}) == 3
    assert all(row["speedup"] > 0 for row in results)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory_is_measured_in_a_new_process(monkeypatch):
    monkeypatch.setattr(benchmark, "MEMORY_JOBS", dict(list(benchmark.MEMORY_JOBS.items())[-1:]))
    (row,) = benchmark.run(1e-4, parts=("memory",))
    assert row["peak_mb"] > 10


def test_a_peer_that_disagrees_stops_the_benchmark():
    with pytest.raises(AssertionError, match="other disagrees"):
        benchmark.race("a job", {"scikit-learn": lambda: 0.5, "other": lambda: 0.6})
