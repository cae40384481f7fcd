"""What needs the real CuPy run dry, each in a process of its own. `make gpu-plan` installs that CuPy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DRY_CUPY = Path(os.environ.get("GPU_MTE_TEST_DRY_CUPY_FOLDER", Path(sys.prefix, "dry-cupy")))

pytestmark = pytest.mark.skipif(not DRY_CUPY.exists(), reason="`make gpu-plan` has not installed CuPy")


def run(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [DRY_CUPY, ROOT]))}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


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
    result = run(WASTEFUL_JOB, tmp_path / "plan.json")
    assert "Outside the budget: f1" in result.stderr
    assert "3 passes, over the budget of 2" in result.stdout
    assert "1 pass(es) of cupy_sum in only 1 block(s)" in result.stdout
    counts = {"launches": 5, "passes": 3, "waits": 3, "bytes_per_row": 4.0}
    assert json.loads((tmp_path / "plan.json").read_text()) == {"f1": counts}


def test_the_snapshot_of_signatures_is_that_of_the_real_cupy():
    result = run("from tests.doubles import signatures; signatures.main()", "--check", "cupy")
    assert result.returncode == 0, result.stderr


WITHOUT_A_POOL = """
from tests.doubles import dry_cupy
cupy = dry_cupy.load()
from gpu_mte.backends.cuda import CupyBackend

backend, sizes = CupyBackend(), []
cupy.cuda.set_allocator(lambda size: sizes.append(size) or cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0))
backend.map(lambda key: (cupy.zeros(1000) + key).size, range(50))
print(len(sizes))
"""


def test_keys_share_their_scratch_when_cudf_has_taken_the_pool_away():
    result = run(WITHOUT_A_POOL)
    assert result.stdout.split() == ["2"], result.stderr
