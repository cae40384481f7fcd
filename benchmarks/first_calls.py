"""The first call in a new process, at default settings and not counting imports, beside scikit-learn's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from statistics import median
from typing import Any

from benchmarks.workloads import FIRST_CALL_LEVELS, make_labels, make_table

ENCODING_JOBS = {
    "dense integers": ("dense integers", 2),
    "dense integers, amounts": ("dense integers", 0),
    "hashed integers": ("hashed integers", 2),
    "short strings": ("short strings", 2),
}
METRIC_JOBS = {"f1_score": {"average": "macro"}, "confusion_matrix": {}}
JOBS = (*ENCODING_JOBS, *METRIC_JOBS)
SHARES_OF_ROWS = (0.025, 0.075, 0.75)
"""Of the main workload's 4 million: 100,000, 300,000 and 3 million."""


def time_here(job: str, n_rows: int, library: str) -> float:
    if job in METRIC_JOBS:
        true, predicted = make_labels(n_rows, 10)
        score = getattr(import_module(f"{library}.metrics"), job)
        start = time.perf_counter()
        score(true, predicted, **METRIC_JOBS[job])
    else:
        kind, n_classes = ENCODING_JOBS[job]
        X, y = make_table(kind, n_rows, FIRST_CALL_LEVELS, n_classes)
        encoder = import_module("gpu_mte" if library == "gpu_mte" else "sklearn.preprocessing").TargetEncoder
        start = time.perf_counter()
        encoder().fit_transform(X, y)
    return time.perf_counter() - start


def time_in_new_process(job: str, n_rows: int, library: str, **env: str) -> float:
    command = [sys.executable, "-m", "benchmarks.first_calls", job, str(n_rows), library]
    return float(subprocess.check_output(command, env={**os.environ, "GPU_MTE_BACKEND": "auto", **env}))


def compare(main_rows: int, names: Sequence[str] = (), n_turns: int = 3) -> Iterator[dict[str, Any]]:
    sizes = [int(share * main_rows) for share in SHARES_OF_ROWS]
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        contenders = {
            "empty compile cache": ("gpu_mte", empty),
            "full compile cache": ("gpu_mte", full),
            "scikit-learn": ("sklearn", empty),
        }
        for job in (job for job in JOBS if job in names or not names):
            time_in_new_process(job, max(sizes), "gpu_mte", NUMBA_CACHE_DIR=full, GPU_MTE_BACKEND="numba")
            for n_rows in sizes:
                turns = [
                    [
                        time_in_new_process(job, n_rows, library, NUMBA_CACHE_DIR=cache)
                        for library, cache in contenders.values()
                    ]
                    for _ in range(n_turns)
                ]
                for name, times in zip(contenders, zip(*turns, strict=True), strict=True):
                    yield {"job": f"first call, {job}, {n_rows:,} rows", "library": name, "seconds": median(times)}


if __name__ == "__main__":
    print(time_here(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
