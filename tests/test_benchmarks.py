"""The benchmarks at a tiny size. They check their own outputs against the peers'."""

import json
from pathlib import Path

import pytest

from benchmarks import ablations, quality
from benchmarks.__main__ import main
from tests import public_tables
from tests.test_manual import run


def test_speed(tmp_path, capsys):
    main(["--rows", "2000", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert {"numba", "numpy", "polars", "scikit-learn"} <= {row["library"] for row in results}
    assert "| short strings | scikit-learn |" in capsys.readouterr().out
    assert (tmp_path / "speed.png").stat().st_size > 1000


def test_quality(tmp_path, capsys):
    arguments = "--tables flights --rows 600 --seeds 1 --learners linear --methods defaults".split()  # noqa: SIM905
    quality.main([*arguments, "--out", str(tmp_path)])
    losses = json.loads((tmp_path / "quality-600-rows.json").read_text())["flights"]
    ratio = sum(losses["defaults"]["linear"]) / sum(losses["scikit-learn"]["linear"])
    assert f"| geometric mean |  | {ratio:.3f} |" in capsys.readouterr().out


def test_hiding_the_fold_gives_a_large_category_one_value():
    table = public_tables.load("midwest_survey")
    X, y = table.sample(600)
    keys = X[table.categorical]
    shown, hidden = (ablations.ten_pairs(hide)(keys, y, keys, 0)[0] for hide in (False, True))
    name = shown.filter(like=table.categorical[2]).columns[0]
    assert (shown[name].nunique() > 5, hidden[name].nunique()) == (True, 2)


@pytest.mark.xdist_group("cluster")
def test_large_job():
    output = run(
        "-m",
        "benchmarks.large_job",
        "--rows",
        "6000",
        "--rows-per-file",
        "2000",
        cwd=Path(__file__).parent.parent,
    )
    assert output.splitlines()[-1].split()[0] == "6000"
