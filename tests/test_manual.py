"""The manual's examples, the example programs and the built package all run."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    namespace = {}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), namespace)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_demo():
    output = run(ROOT / "examples/demo.py")
    assert "336,776 flights" in output
    assert re.search(r"gpu_mte \(\w+\): \d+ ms", output)
    assert float(re.search(r"macro .* F1 (\S+)", output)[1]) > 0.5


@pytest.mark.slow
def test_the_back_test():
    output = run(ROOT / "examples/backtest.py")
    losses = [float(loss) for loss in re.findall(r"(0\.\d+) +0\.\d+$", output, re.MULTILINE)]
    assert len(losses) == 5
    assert losses[-1] < losses[1] - 0.02 < losses[0] - 0.03
    assert "the same" in output


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")
def test_the_parquet_job():
    assert "200000" in run(ROOT / "examples/parquet_job.py")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
def test_the_spark_job():
    pytest.importorskip("pyspark")
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    assert float(run(ROOT / "examples/spark_job.py", env=environment).split()[-1]) < 1e-9


@pytest.mark.slow
def test_the_notebook():
    notebook = nbformat.read(ROOT / "examples/flights.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    assert "carrier_x_flight_2" in notebook.cells[-1].outputs[0].data["text/plain"]


def test_the_wheel_holds_the_kernels_and_runs_elsewhere(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "gpu_mte", source / "gpu_mte", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        expected = {path.relative_to(source).as_posix() for path in (source / "gpu_mte").rglob("*.*")}
        assert expected <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = "import gpu_mte; print(gpu_mte.__file__, gpu_mte.TargetEncoder(smooth=0).fit([1], [2.0]).target_mean_)"
    assert run("-c", code, cwd=tmp_path / "site").split() == [
        str(tmp_path / "site/gpu_mte/__init__.py"),
        "2.0",
    ]
