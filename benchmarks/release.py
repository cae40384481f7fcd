"""The main jobs on this tree and on another, each in a process of its own, timed in turn.

    python -m benchmarks.release COMMIT_OR_FOLDER

It takes under three minutes on two cores, of which half is compiling on the first run.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from sklearn.base import clone

from benchmarks.workloads import FIRST_CALL_LEVELS, make_labels, make_table, make_vocabularies

ROOT = Path(__file__).resolve().parent.parent
CROSSED_LEVELS = np.geomspace(3, 10_000, 12).astype(int)


def _encoding(
    kind: str = "dense integers",
    n_rows: int = 1_000_000,
    levels: Sequence[int] = FIRST_CALL_LEVELS,
    n_classes: int = 2,
    **params: Any,
) -> Callable[[], Any]:
    from gpu_mte import Expanding, TargetEncoder  # Only now is it settled which tree this comes from.

    X, y = make_table(kind, n_rows, levels, n_classes)
    extras, method = {}, params.pop("method", "fit_transform")
    if "half_life" in params:
        extras["time"], params["cv"] = np.arange(n_rows), Expanding(half_life=params.pop("half_life"))
    if params.get("crosses") == "pairs":
        params["crosses"] = list(combinations(X, 2))
    encoder = TargetEncoder(**{"backend": "numba", **params})
    if method == "transform":
        return partial(encoder.fit(X, y).transform, X[1:].iloc[::-1].copy())
    return lambda: clone(encoder).fit_transform(X, y, **extras)


def _small_calls(method: str) -> Callable[[], Any]:
    """Ten text columns, at default settings."""
    from gpu_mte import TargetEncoder

    X, y = make_vocabularies(100)
    encoder, rows = TargetEncoder().fit(X, y), X.sample(1000, replace=True, random_state=0)
    records, hundred, amounts = rows.to_dict("records"), rows[:100], np.arange(1000.0)
    return {
        "transform_one": lambda: [list(encoder.transform_one(row).values()) for row in 5 * records][-10:],
        "transform": lambda: [encoder.transform(hundred) for _ in range(20)][-1],
        "partial_fit": lambda: [encoder.partial_fit(rows, amounts).n_features_in_ for _ in range(10)],
        "fit_transform": lambda: [TargetEncoder().fit_transform(rows, amounts) for _ in range(5)][-1],
    }[method]


def _scoring(name: str, n_rows: int, n_classes: int, n_calls: int = 1, **params: Any) -> Callable[[], Any]:
    from gpu_mte import metrics

    true, predicted = make_labels(n_rows, n_classes)
    if name == "roc_auc_score":
        predicted = predicted + np.random.default_rng(0).normal(size=n_rows)
    return lambda: [getattr(metrics, name)(true, predicted, **params) for _ in range(n_calls)][-1]


_pairs = partial(_encoding, n_rows=300_000, levels=CROSSED_LEVELS, crosses="pairs")
JOBS = {
    **{kind: partial(_encoding, kind) for kind in ("dense integers", "hashed integers", "short strings")},
    "object strings": partial(_encoding, "object strings", 300_000),
    "amounts": partial(_encoding, n_classes=0),
    "10 classes": partial(_encoding, n_classes=10),
    "mean, std and count": partial(_encoding, stats=["mean", "std", "count"]),
    "66 pair crosses": _pairs,
    "time": partial(_encoding, half_life=None, prior=0.5),
    "time with a half-life": partial(_encoding, half_life=100_000, prior=0.5),
    "transform": partial(_encoding, "hashed integers", method="transform"),
    "numpy backend": partial(_encoding, backend="numpy"),
    "numpy backend, 66 pair crosses": partial(_pairs, backend="numpy"),
    "numpy backend, time": partial(_encoding, n_rows=200_000, half_life=20_000, prior=0.5, backend="numpy"),
    "transform_one": partial(_small_calls, "transform_one"),
    "transform, 100 rows": partial(_small_calls, "transform"),
    "partial_fit, 1,000 rows": partial(_small_calls, "partial_fit"),
    "fit_transform, 1,000 rows": partial(_small_calls, "fit_transform"),
    "f1_score": partial(_scoring, "f1_score", 10_000_000, 10, average="macro", backend="numba"),
    "f1_score, 100 labels": partial(_scoring, "f1_score", 100, 10, n_calls=200, average="macro"),
    "roc_auc_score": partial(_scoring, "roc_auc_score", 2_000_000, 2, backend="numba"),
}
FIRST_CALLS = {"first call, 100,000 rows": 100_000, "first call, 1,000,000 rows": 1_000_000}


@lru_cache(maxsize=1)
def _prepared(job: str) -> Callable[[], Any]:
    return JOBS[job]()


def _run(job: str, clock: Callable[[], float]) -> tuple[float, np.ndarray]:
    """The time of one call, and a thousand rows of its output."""
    if job in FIRST_CALLS:
        command = [sys.executable, "-m", "benchmarks.first_calls", "dense integers", str(FIRST_CALLS[job]), "gpu_mte"]
        printed = subprocess.check_output(command, cwd=sys.path[0], env={**os.environ, "PYTHONPATH": str(ROOT)})
        return float(printed), np.empty(0)
    call = _prepared(job)
    start = clock()
    output = call()
    seconds, rows = clock() - start, np.atleast_1d(output)
    return seconds, rows[:: max(1, len(rows) // 1000)].copy()


def _import_from(folder: Path, cache: Path) -> None:
    os.environ["NUMBA_CACHE_DIR"] = str(cache)
    sys.path.insert(0, str(folder))
    import gpu_mte

    assert Path(gpu_mte.__file__).is_relative_to(folder), gpu_mte.__file__
    warnings.simplefilter("ignore", gpu_mte.DataWarning)


def _find_tree(name: str, out: Path) -> Path:
    """A folder as it is, or a commit's package unpacked under `out`."""
    if Path(name, "gpu_mte").is_dir():
        return Path(name).resolve()
    commit = subprocess.check_output(["git", "rev-parse", "--verify", name], cwd=ROOT, text=True).strip()
    if not (out / commit).exists():
        archive = subprocess.check_output(["git", "archive", commit, "gpu_mte"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(out / commit, filter="data")
    return out / commit


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.release", description=__doc__)
    parser.add_argument("other", help="a commit, or a folder that holds gpu_mte")
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, *FIRST_CALLS], default=[*JOBS, *FIRST_CALLS])
    parser.add_argument("--seconds", type=float, default=1.5, help="to spend on each job, in at least three turns")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; first calls keep the wall clock")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results/release"), help="for code and its cache")
    args = parser.parse_args(argv)
    out, spawn = args.out.resolve(), multiprocessing.get_context("spawn")
    run = partial(_run, clock=time.process_time if args.cpu_time else time.perf_counter)
    with (
        ProcessPoolExecutor(1, spawn, _import_from, (ROOT, out / "compiled")) as ours,
        ProcessPoolExecutor(1, spawn, _import_from, (_find_tree(args.other, out), out / "compiled")) as theirs,
    ):
        print(f"| Job | This tree, ms | {args.other}, ms | Times as fast | Output |\n|---|--:|--:|--:|---|")
        for job in args.jobs:
            # The first call compiles, so both trees make it at once.
            outputs = [call.result()[1] for call in [tree.submit(run, job) for tree in (ours, theirs)]]
            is_same = outputs[0].shape == outputs[1].shape and np.allclose(*outputs, equal_nan=True)
            turns, end = [], time.monotonic() + args.seconds
            while len(turns) < 3 or time.monotonic() < end:
                turns.append([tree.submit(run, job).result()[0] for tree in (ours, theirs)])
            new, old = (1000 * median(times) for times in zip(*turns, strict=True))
            verdict = "not compared" if job in FIRST_CALLS else "same" if is_same else "differs"
            print(f"| {job} | {new:.1f} | {old:.1f} | {old / new:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
