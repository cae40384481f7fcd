import json

import pytest

from benchmarks import gpu
from tests.doubles import has_gpu

TINY = ["--rows", "3000", "--levels", "200", "--repeats", "1"]


def test_a_tiny_run_checks_and_times_every_contender(cupy, tmp_path, capsys, monkeypatch):
    if not has_gpu():
        monkeypatch.setattr(gpu, "is_installed", lambda library: library == "cudf")
    gpu.main([*TINY, "--json", str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    for job in ("encode", "macro F1"):
        timed = {row["name"].partition(" at ")[0] for row in results if row["job"] == job and row["ms"] > 0}
        assert timed >= {"gpu_mte cupy", "gpu_mte numba", "plain CuPy", "floor"}
        assert has_gpu() or "gpu_mte cudf" in timed
    assert "plain CuPy" in capsys.readouterr().out


def test_a_wrong_backend_ends_the_run(cupy, monkeypatch):
    from gpu_mte.backends.cupy_backend import CupyBackend

    monkeypatch.setattr(CupyBackend, "smoothed_means", lambda *arguments: arguments[-1].fill(0.5))
    with pytest.raises(AssertionError, match="Not equal"):
        gpu.main(TINY)


def test_a_wrong_peer_is_reported_and_not_timed(cupy):
    benchmark = gpu.Benchmark(cupy, 100, 10, 1)
    benchmark.add_peer("guess", "macro F1", lambda true, predicted: 0.0)
    assert "ms" not in benchmark.results[0]
    assert "Not equal" in benchmark.table()
