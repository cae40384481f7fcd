"""The benchmarks at a tiny size. They check their own outputs against the peers'."""

import json
from pathlib import Path

import pytest

from benchmarks import ablations, first_calls, past, quality
from benchmarks.__main__ import PARTS, main
from tests.test_manual import run

pytestmark = pytest.mark.slow


def test_speed(tmp_path, capsys):
    parts = [part for part in PARTS if part != "first_calls"]  # That starts many processes.
    main(["--rows", "2000", "--out", str(tmp_path), "--parts", *parts])
    results = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert {"numba", "numpy", "polars", "scikit-learn"} <= {row["library"] for row in results}
    assert "| short strings | scikit-learn |" in capsys.readouterr().out
    assert (tmp_path / "speed.png").stat().st_size > 1000


def test_first_calls(monkeypatch):
    monkeypatch.setattr(first_calls, "SHARES_OF_ROWS", [1])
    rows = list(first_calls.compare(1000, ["f1_score"], n_turns=1))
    assert [row["library"] for row in rows] == ["empty compile cache", "full compile cache", "scikit-learn"]
    assert {row["job"] for row in rows} == {"first call, f1_score, 1,000 rows"}


@pytest.mark.filterwarnings("ignore:The first rows")
def test_time_against_polars_and_duckdb(capsys):
    past.against_peers(*past.make_events(2000), list(past.PEERS))
    assert "duckdb: " in capsys.readouterr().out


def test_quality(tmp_path, capsys):
    arguments = "--tables flights --rows 600 --seeds 1 --learners linear --methods defaults".split()  # noqa: SIM905
    quality.main([*arguments, "--out", str(tmp_path)])
    losses = json.loads((tmp_path / "quality-600-rows.json").read_text())["flights"]
    ratio = sum(losses["defaults"]["linear"]) / sum(losses["scikit-learn"]["linear"])
    assert f"| geometric mean |  | {ratio:.3f} |" in capsys.readouterr().out


def test_ablations_switch_off_only_the_parts_that_a_table_uses(tmp_path, capsys):
    arguments = ["--tables", "flights", "--rows", "600", "--splits", "1", "--parts", "counts", "bins", "letters"]
    ablations.main([*arguments, "--out", str(tmp_path)])
    (losses,) = json.loads((tmp_path / "ablations-600-rows.json").read_text())["flights"]
    assert list(losses) == ["whole", "counts", "bins"]
    assert len({loss["linear"] for loss in losses.values()}) == 3
    assert f"| bins | 1 | {losses['bins']['LightGBM'] / losses['whole']['LightGBM']:.3f} |" in capsys.readouterr().out


@pytest.mark.xdist_group("cluster")
def test_large_job():
    output = run("-m", "benchmarks.large_job", "--rows", "6000", cwd=Path(__file__).parent.parent)
    assert [line.split()[:2] for line in output.splitlines()[-3:]] == [
        ["6000", job] for job in ("command", "dask", "duckdb")
    ]
