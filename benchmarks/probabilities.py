"""The metrics of probabilities beside scikit-learn's, and the time that `tune_decisions` takes.

Run `python -m benchmarks.probabilities`. Results are checked and timed as in `benchmarks.metrics`. A first call
is timed in a new process, after its imports.
"""

import argparse
import functools
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import calibration
from sklearn import metrics as reference

from benchmarks.measure import measure
from benchmarks.metrics import Result, race
from gpu_mte import metrics


class Job(NamedTuple):
    function: str
    n_rows: int = 10_000_000
    n_classes: int = 2
    options: dict[str, Any] | None = None
    scores: str = "probabilities"


JOBS = {
    "`roc_auc_score`": Job("roc_auc_score"),
    "`average_precision_score`": Job("average_precision_score"),
    "`log_loss`": Job("log_loss"),
    "`roc_auc_score`, logits": Job("roc_auc_score", scores="logits"),
    "`roc_auc_score`, 1,000 distinct scores": Job("roc_auc_score", scores="rounded"),
    "`roc_auc_score`, weights": Job("roc_auc_score", scores="weighted"),
    "`brier_score_loss`": Job("brier_score_loss"),
    "`roc_curve`": Job("roc_curve"),
    "`calibration_curve`": Job("calibration_curve"),
    "`roc_auc_score`, `ovr`": Job("roc_auc_score", 1_000_000, 10, {"multi_class": "ovr"}),
    "`roc_auc_score`, `ovo`": Job("roc_auc_score", 1_000_000, 10, {"multi_class": "ovo"}),
    "`log_loss`, classes": Job("log_loss", n_classes=3),
    "`top_k_accuracy_score`": Job("top_k_accuracy_score", 1_000_000, 10),
}


def make_probabilities(n_rows: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """int64 labels in classes as 1/rank, and their calibrated float64 probabilities; for two, the second's alone."""
    rng = np.random.default_rng(0)
    if n_classes == 2:
        chance = 1 / (1 + 2 * np.exp(rng.standard_normal(n_rows)))
        return (rng.random(n_rows) < chance).astype(np.int64), chance
    proba = np.exp(rng.standard_normal((n_rows, n_classes))) / np.arange(1, n_classes + 1)
    proba /= proba.sum(axis=1, keepdims=True)
    return (proba.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1), proba


def calls(job: Job, n_rows: int, backends: tuple[str, ...] = ("auto",)) -> dict[str, Any]:
    true, scores = make_probabilities(n_rows, job.n_classes)
    options = dict(job.options or {})
    if job.scores == "logits":
        scores = np.log(scores / (1 - scores))
    elif job.scores == "rounded":
        scores = scores.round(3)
    elif job.scores == "weighted":
        options["sample_weight"] = np.random.default_rng(1).random(n_rows)
    theirs = calibration if job.function == "calibration_curve" else reference
    ours = functools.partial(getattr(metrics, job.function), true, scores, **options)
    return {
        "scikit-learn": functools.partial(getattr(theirs, job.function), true, scores, **options),
        **{backend: functools.partial(ours, backend=backend) for backend in backends},
    }


def report_first_call(name: str, n_rows: int, library: str) -> None:
    call = calls(JOBS[name], n_rows)[library]
    start = time.perf_counter()
    call()
    print(time.perf_counter() - start)


def first_call(name: str, n_rows: int, library: str) -> float:
    script = f"from benchmarks.probabilities import report_first_call; report_first_call{name, n_rows, library}"
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1]))


def time_job(name: str, scale: float) -> list[Result]:
    """scikit-learn's row, then those of `numpy` and `numba`."""
    n_rows = max(int(JOBS[name].n_rows * scale), 1000)
    return race(
        f"{name}, {n_rows:,} rows, {JOBS[name].n_classes} classes",
        calls(JOBS[name], n_rows, ("numpy", "numba")),
        rtol=1e-9,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", choices=["warm", "first", "tuning"])
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)), help="their numbers, from 0")
    options = parser.parse_args()
    names = [list(JOBS)[number] for number in options.jobs]
    print("| Job | scikit-learn | `numpy`, or a first call | `numba` |\n|---|---|---|---|")

    def show(job: str, theirs: float, *ours: float) -> None:
        cells = [f"{1e3 * seconds:,.1f} ms, {theirs / seconds:.1f}x" for seconds in ours]
        print(f"| {job} | {1e3 * theirs:,.0f} ms | {' | '.join(cells)} |", flush=True)

    for name in names if options.only in (None, "warm") else []:
        results = time_job(name, options.scale)
        show(results[0]["job"], *(result["seconds"] for result in results))
    for name in names[:3] if options.only in (None, "first") else []:
        n_rows = int(JOBS[name].n_rows * options.scale)
        times = [first_call(name, n_rows, library) for library in ("scikit-learn", "auto")]
        show(f"{name}, {n_rows:,} rows, first call", *times)
    if options.only in (None, "tuning"):
        true, proba = make_probabilities(int(1_000_000 * options.scale), 20)
        seconds = measure(lambda: metrics.tune_decisions(true, proba, backend="numpy"), warm_up=False).seconds
        print(f"| `tune_decisions`, {len(true):,} rows, 20 classes | | {1e3 * seconds:,.0f} ms | |")


if __name__ == "__main__":
    main()
