"""The budgets of `make gpu-plan`. It starts an emulator of its own, so each test takes a process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import emulator
from tests.gpu.plan import BUDGETS

pytestmark = pytest.mark.skipif(bool(emulator.obstacle("colab")), reason=str(emulator.obstacle("colab")))


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("jobs", [list(BUDGETS)[::2], list(BUDGETS)[1::2]], ids=" ".join)
def test_jobs_keep_to_their_budgets(jobs):
    """In two halves, for two workers."""
    result = run("-m", "tests.gpu.plan", "--jobs", *jobs)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"\n{job} " in result.stdout for job in jobs)


WASTEFUL_JOB = """
import sys
from benchmarks import gpu_jobs
from tests.gpu import plan

def run(true, predicted, *, backend):
    table = true[:10] * 2  # A launch, but no pass.
    true[: len(true).bit_length() - 10] * 2  # Nor is work that grows with the logarithm of the rows.
    pairs = (true + predicted).reshape(-1, 2)
    return int(pairs.sum(axis=0)[0]), int(table[0]), int(pairs.max())

plan.JOBS["f1"] = gpu_jobs.Job(gpu_jobs.label_pairs, run)
plan.main(["--jobs", "f1", "--rows", "100000", "--json", sys.argv[1]])
"""


def test_the_plan_counts_a_known_job_and_fails_it(tmp_path):
    result = run("-c", WASTEFUL_JOB, tmp_path / "plan.json")
    assert "Outside the budget: f1" in result.stderr
    assert "3 passes, over the budget of 2" in result.stdout
    assert result.stdout.count("pass(es) of") == result.stdout.count("1 pass(es) of cupy_sum in only 1 block(s)") == 1
    counts = {"launches": 5, "passes": 3, "waits": 3, "bytes_per_row": 4.0}
    assert json.loads((tmp_path / "plan.json").read_text()) == {"f1": counts}
