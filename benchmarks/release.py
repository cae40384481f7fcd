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
from sklearn.base import clone

from benchmarks.workloads import FIRST_CALL_LEVELS, KINDS, LEVELS, make_labels, make_table, make_vocabularies

RELEASE = "e08438b"
ROOT = Path(__file__).parent.parent


def _job(
    kind: str, share_of_rows: float, levels: Sequence[int], n_rows: int, n_classes: int = 2, **params: Any
) -> Callable[[], Any]:
    from gpu_mte import Expanding, TargetEncoder  # Only now is it settled which tree this comes from.

    X, y = make_table(kind, int(share_of_rows * n_rows), levels, n_classes)
    extras, method = {}, params.pop("method", "fit_transform")
    if "half_life" in params:
        half_life = params.pop("half_life")
        extras["time"], params["cv"] = np.arange(len(X)), Expanding(half_life=half_life and half_life * len(X))
    if params.pop("is_weighted", False):
        extras["sample_weight"] = np.random.default_rng(0).random(len(X))
    if params.get("crosses") == "pairs":
        params["crosses"] = list(combinations(X, 2))
    encoder = TargetEncoder(**{"backend": "numba", **params})
    if method == "transform":
        return partial(encoder.fit(X, y).transform, X)
    return lambda: clone(encoder).fit_transform(X, y, **extras)


def _serving(method: str, share_of_rows: float, n_rows: int) -> Callable[[], Any]:
    """Many small calls on ten text columns, at default settings."""
    from gpu_mte import TargetEncoder

    X, y = make_vocabularies(max(100, int(share_of_rows * n_rows)))
    encoder, rows = TargetEncoder().fit(X, y), X.sample(1000, replace=True, random_state=0)
    records, hundred, amounts = rows.to_dict("records"), rows[:100], np.arange(1000.0)
    return {
        "transform_one": lambda: [list(encoder.transform_one(row).values()) for row in 5 * records][-10:],
        "transform": lambda: [encoder.transform(hundred) for _ in range(20)][-1],
        "partial_fit": lambda: [encoder.partial_fit(rows, amounts).n_features_in_ for _ in range(10)],
        "fit_transform": lambda: [TargetEncoder().fit_transform(rows, amounts) for _ in range(5)][-1],
    }[method]


def _scoring(
    function: str, share_of_rows: float, n_classes: int, n_rows: int, backend: str = "numba", n_calls: int = 1
) -> Callable[[], Any]:
    from gpu_mte import metrics

    true, predicted = make_labels(max(100, int(share_of_rows * n_rows)), n_classes)

    def stream() -> Any:
        matrix = metrics.ConfusionMatrix(backend=backend)
        for _ in range(n_calls):
            matrix.update(true, predicted)
        return matrix.to_sparse().toarray()

    if function == "update":
        return stream
    score = partial(getattr(metrics, function), **({"average": "macro"} if function == "f1_score" else {}))
    return lambda: [score(true, predicted, backend=backend) for _ in range(n_calls)][-1]


def _importing(n_rows: int) -> Callable[[], Any]:
    """Includes starting Python."""
    return partial(subprocess.check_call, [sys.executable, "-c", "import gpu_mte"], cwd=sys.path[0])


_main = partial(_job, smooth=10)
_other = partial(_job, "dense integers", 0.75, FIRST_CALL_LEVELS)
JOBS = {
    **{kind: partial(_main, kind, 1, LEVELS) for kind in KINDS if kind != "object strings"},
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
    "time": partial(_other, half_life=None, prior=0.5),
    "amounts": partial(_other, n_classes=0),
    "weights": partial(_other, is_weighted=True),
    "medians": partial(_job, "dense integers", 0.075, FIRST_CALL_LEVELS, n_classes=0, stats="median"),
    "numpy backend": partial(_other, backend="numpy"),
    "numpy backend, short strings": partial(_job, "short strings", 0.25, FIRST_CALL_LEVELS, backend="numpy"),
    **{f"transform, {kind}": partial(_main, kind, 1, LEVELS, method="transform") for kind in list(KINDS)[:3]},
    **{
        f"{method}, {rows}, {size} vocabularies": partial(_serving, method, share)
        for method, rows in (("transform_one", "1 row"), ("transform", "100 rows"), ("partial_fit", "1,000 rows"))
        for size, share in (("small", 0), ("large", 0.25))
    },
    "fit_transform, 1,000 rows": partial(_serving, "fit_transform", 0),
    "f1_score": partial(_scoring, "f1_score", 2.5, 10),
    "f1_score, numpy backend": partial(_scoring, "f1_score", 2.5, 10, backend="numpy"),
    "f1_score, 100,000 classes": partial(_scoring, "f1_score", 1, 100_000),
    "f1_score, 100 labels": partial(_scoring, "f1_score", 0, 10, backend="auto", n_calls=200),
    "confusion_matrix, 1,000 classes": partial(_scoring, "confusion_matrix", 2.5, 1000),
    "update, 100 labels": partial(_scoring, "update", 0, 10, backend="auto", n_calls=1000),
    "import": _importing,
}


@lru_cache(maxsize=1)
def _prepared(job: str, n_rows: int) -> Callable[[], Any]:
    return JOBS[job](n_rows)


def _run(job: str, n_rows: int) -> tuple[float, np.ndarray]:
    """The time of one call, and a thousand rows of its output."""
    call = _prepared(job, n_rows)
    start = time.perf_counter()
    output = call()
    seconds, rows = time.perf_counter() - start, np.atleast_1d(output)
    return seconds, rows[:: max(1, len(rows) // 1000)].copy()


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


def compare(n_rows: int, release: Path, names: Sequence[str] = (), n_turns: int = 15) -> Iterator[dict[str, Any]]:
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
