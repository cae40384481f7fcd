"""This tree against the first release, each in a process of its own, timed in turn."""

import io
import multiprocessing
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.workloads import FIRST_CALL_LEVELS, LEVELS, make_table

RELEASE = "e08438b"
ROOT = Path(__file__).parent.parent


def _job(
    kind: str, share_of_rows: float, levels: Sequence[int], n_rows: int, n_classes: int = 2, **params: Any
) -> Callable[[], Any]:
    from gpu_mte import Expanding, TargetEncoder  # Only now is it settled which tree this comes from.

    X, y = make_table(kind, int(share_of_rows * n_rows), levels, n_classes)
    times = None
    if "half_life" in params:
        times, params["cv"] = np.arange(len(X)), Expanding(half_life=params.pop("half_life") * len(X))
    if params.get("crosses") == "pairs":
        params["crosses"] = list(combinations(X, 2))
    return lambda: TargetEncoder(backend="numba", **params).fit_transform(X, y, time=times)


_main = partial(_job, smooth=10)
_other = partial(_job, "dense integers", 0.75, FIRST_CALL_LEVELS)
JOBS = {
    **{kind: partial(_main, kind, 1, LEVELS) for kind in ("dense integers", "hashed integers", "short strings")},
    "categoricals": partial(_main, "categoricals", 1, LEVELS),
    "36-character strings": partial(_main, "36-character strings", 1, LEVELS),
    "object strings": partial(_job, "object strings", 0.75, FIRST_CALL_LEVELS),
    "defaults": _other,
    'smooth="auto"': partial(_other, smooth="auto"),
    'smooth="auto", amounts': partial(_other, smooth="auto", n_classes=0),
    "mean, std and count": partial(_other, stats=["mean", "std", "count"]),
    "mean, std and count, amounts": partial(_other, stats=["mean", "std", "count"], n_classes=0),
    "66 pair crosses": partial(
        _job, "dense integers", 0.075, (3, 5, 8, 12, 20, 30, 50, 100, 200, 500, 1000, 5000), crosses="pairs"
    ),
    "10 classes": partial(_other, n_classes=10),
    "time with a half-life": partial(_other, half_life=0.1, prior=0.5),
}


@lru_cache(maxsize=1)
def _prepared(job: str, n_rows: int) -> Callable[[], Any]:
    return JOBS[job](n_rows)


def _run(job: str, n_rows: int) -> tuple[float, np.ndarray]:
    """The time of one call, and a thousand rows of its output."""
    call = _prepared(job, n_rows)
    start = time.perf_counter()
    output = call()
    return time.perf_counter() - start, output.iloc[:: max(1, len(output) // 1000)].to_numpy(copy=True)


def _import_from(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    import gpu_mte

    assert Path(gpu_mte.__file__).is_relative_to(folder), gpu_mte.__file__


def unpack_release(folder: Path) -> Path:
    """Its package, from git. An earlier copy is kept, with the loops that it has compiled."""
    if not (folder / "gpu_mte").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "gpu_mte"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder.resolve()


def compare(n_rows: int, release: Path, names: Sequence[str] = (), n_turns: int = 7) -> Iterator[dict[str, Any]]:
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, _import_from, (ROOT.resolve(),)) as ours,
        ProcessPoolExecutor(1, spawn, _import_from, (release,)) as theirs,
    ):
        for job in (job for job in JOBS if job in names or not names):
            # The first call compiles.
            outputs = [call.result()[1] for call in [tree.submit(_run, job, n_rows) for tree in (ours, theirs)]]
            np.testing.assert_allclose(*outputs, rtol=1e-5, atol=1e-9, err_msg=job)
            turns = [[tree.submit(_run, job, n_rows).result()[0] for tree in (ours, theirs)] for _ in range(n_turns)]
            for name, times in zip(("this tree", RELEASE), zip(*turns, strict=True), strict=True):
                yield {"job": f"against the release, {job}", "library": name, "seconds": median(times)}
