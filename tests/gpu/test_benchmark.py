import json

import pytest

from benchmarks import gpu, gpu_jobs

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cupy, tmp_path, monkeypatch):
    """Runs a tiny benchmark, and gives the rows that are saved so far."""
    monkeypatch.setattr(gpu_jobs, "N_CROSSES", 2)
    monkeypatch.setattr(gpu_jobs, "CROSSED_LEVELS", gpu_jobs.CROSSED_LEVELS[:10])
    file = tmp_path / "results.json"

    def run(*arguments):
        gpu.main(["--rows", "3000", "--levels", "200", "--repeats", "1", "--json", str(file), *arguments])

    run.saved = lambda: json.loads(file.read_text())["results"]
    return run


def test_a_tiny_run_checks_and_times_every_contender(run, capsys):
    run()
    timed = {(row["job"], row["name"].partition(" at ")[0]) for row in run.saved() if row.get("ms", 0) > 0}
    assert timed >= {(job, "gpu_mte cupy") for job in gpu.TIMED}
    assert timed >= {
        ("fixed_smooth", "plain CuPy"),
        ("f1", "plain CuPy"),
        ("default", "gpu_mte numba"),
        ("f1", "floor"),
    }
    assert not gpu.is_installed("cudf") or timed >= {(job, "gpu_mte cudf") for job in gpu.TIMED}
    assert "plain CuPy" in capsys.readouterr().out


def test_a_run_that_is_cut_short_has_printed_and_saved_its_rows(run, capsys, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(gpu, "plain_f1", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("--jobs", "f1")
    assert [row["name"][:5] for row in run.saved()] == ["gpu_m", "floor"]
    assert "gpu_mte cupy" in capsys.readouterr().out.splitlines()[2]


def test_a_wrong_backend_is_not_timed_and_fails_the_run(run, monkeypatch):
    from gpu_mte.backends.cuda import CupyBackend

    monkeypatch.setattr(CupyBackend, "smooth", lambda *arguments: arguments[-1].fill(0.5))
    with pytest.raises(SystemExit, match="gpu_mte cupy on default"):
        run("--jobs", "default", "f1")
    wrong, right = run.saved()[:2]
    assert "Not equal" in wrong["error"]
    assert ("ms" in wrong, "ms" in right) == (False, True)


def test_a_wrong_peer_is_reported_and_not_timed(run, monkeypatch):
    monkeypatch.setattr(gpu, "plain_f1", lambda true, predicted: 0.0)
    run("--jobs", "f1")
    (row,) = (row for row in run.saved() if row["name"] == "plain CuPy")
    assert "Not equal" in row["error"]
    assert "ms" not in row
