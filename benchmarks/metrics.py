"""The metrics beside scikit-learn, PyCM and TorchMetrics, and the memory that a million classes take.

Run `python -m benchmarks.metrics`. Peers that are not installed are left out. Every result is checked
against scikit-learn's, and each time is the best of up to ten runs after a first that is not counted.
"""

import argparse
import functools
import importlib.util
import json
import operator
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import metrics as reference

from gpu_mte import metrics

N_ROWS = 10_000_000
BATCH_ROWS = 100_000
N_BATCHES = 20
MOST_RUNS = 10
MANY_CLASSES = 1_000_000
BACKENDS = ("numba", "numpy")

Batches = list[tuple[np.ndarray, np.ndarray]]
Result = dict[str, Any]


def make_labels(n_rows: int, n_classes: int, accuracy: float = 0.7) -> tuple[np.ndarray, np.ndarray]:
    """int64 labels in equal classes. A prediction is right by chance `accuracy`, else a random class."""
    rng = np.random.default_rng(0)
    true, predicted = rng.integers(0, n_classes, (2, n_rows))
    np.copyto(predicted, true, where=rng.random(n_rows, dtype=np.float32) < accuracy)
    return true, predicted


def stream_ours(backend: str, batches: Batches, n_classes: int) -> Any:
    matrix = metrics.ConfusionMatrix(range(n_classes), backend=backend)
    for batch in batches:
        matrix.update(*batch)
    return matrix.to_array()


def stream_sklearn(batches: Batches, n_classes: int) -> Any:
    return sum(reference.confusion_matrix(*batch, labels=np.arange(n_classes)) for batch in batches)


def stream_pycm(batches: Batches, n_classes: int) -> Any:
    from pycm import ConfusionMatrix

    # Adding arrays is quicker than PyCM's `combine`, and `metrics_off` skips all its scores.
    matrices = (ConfusionMatrix(*batch, classes=list(range(n_classes)), metrics_off=True) for batch in batches)
    return functools.reduce(operator.add, (matrix.to_array() for matrix in matrices))


def stream_torchmetrics(batches: Batches, n_classes: int) -> Any:
    import torch
    from torchmetrics.classification import MulticlassConfusionMatrix

    matrix = MulticlassConfusionMatrix(n_classes, validate_args=False)
    for true, predicted in batches:
        matrix.update(torch.from_numpy(predicted), torch.from_numpy(true))
    return matrix.compute().numpy()


def installed_streams() -> dict[str, Callable[[Batches, int], Any]]:
    optional = {"PyCM": stream_pycm, "TorchMetrics": stream_torchmetrics}
    return {name: stream for name, stream in optional.items() if importlib.util.find_spec(name.lower())}


def macro_f1_of(stream: Callable[[Batches, int], Any], batch: Any, n_classes: int) -> float:
    """The peers' quickest way to macro F1 is through their matrix."""
    matrix = stream([batch], n_classes)
    return float(np.mean(2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1))))


def race(job: str, contenders: dict[str, Callable[[], Any]], n_calls: int = 1, rtol: float = 1e-12) -> list[Result]:
    """scikit-learn comes first."""
    results: list[Result] = []
    expected = None
    for library, contender in contenders.items():
        outcome = contender()
        expected = outcome if expected is None else expected
        np.testing.assert_allclose(outcome, expected, rtol=rtol, err_msg=f"{library} disagrees on {job}")
        times: list[float] = []
        while len(times) < MOST_RUNS and sum(times) < 3:
            start = time.perf_counter()
            contender()
            times.append(time.perf_counter() - start)
        results.append({"job": job, "library": library, "seconds": min(times) / n_calls})
    return [{**result, "speedup": results[0]["seconds"] / result["seconds"]} for result in results]


def time_macro_f1(n_rows: int, n_classes: int = 20) -> list[Result]:
    batch = make_labels(n_rows, n_classes)
    contenders = {"scikit-learn": functools.partial(reference.f1_score, *batch, average="macro")}
    for name, stream in installed_streams().items():
        contenders[name] = functools.partial(macro_f1_of, stream, batch, n_classes)
    for backend in BACKENDS:
        contenders[f"gpu_mte {backend}"] = functools.partial(metrics.f1_score, *batch, average="macro", backend=backend)
    return race(f"macro F1, {n_rows:,} rows, {n_classes} classes", contenders)


def time_updates(n_rows: int, n_classes: int) -> list[Result]:
    columns = make_labels(n_rows * N_BATCHES, n_classes)
    batches = list(zip(*(np.split(column, N_BATCHES) for column in columns), strict=True))
    streams = {"scikit-learn": stream_sklearn, **installed_streams()}
    streams |= {f"gpu_mte {backend}": functools.partial(stream_ours, backend) for backend in BACKENDS}
    contenders = {name: functools.partial(stream, batches, n_classes) for name, stream in streams.items()}
    return race(f"one update, {n_rows:,} rows, {n_classes:,} classes", contenders, N_BATCHES)


def stream_many_classes(true: np.ndarray, predicted: np.ndarray) -> float:
    matrix = metrics.ConfusionMatrix()
    for batch in zip(np.array_split(true, 100), np.array_split(predicted, 100), strict=True):
        matrix.update(*batch)
    matrix.to_sparse()
    return matrix.f1(zero_division=0)


MEMORY_JOBS: dict[str, Callable[..., float]] = {
    "f1_score": functools.partial(metrics.f1_score, average="macro", zero_division=0),
    "ConfusionMatrix, one batch": lambda *rows: metrics.ConfusionMatrix().update(*rows).f1(zero_division=0),
    "ConfusionMatrix, 100 batches and to_sparse": stream_many_classes,
}


def report_memory(name: str, n_rows: int, n_classes: int) -> None:
    """Run in a new process. Random predictions give the most distinct cells, which is the worst case."""
    rows = make_labels(n_rows, n_classes, accuracy=0.01)
    start = time.perf_counter()
    score = MEMORY_JOBS[name](*rows)
    seconds = time.perf_counter() - start
    # Unlike `ru_maxrss`, this does not start from the parent's peak.
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps({"score": score, "seconds": seconds, "peak_mb": int(peak_kib) * 1024 / 1e6}))


def measure_memory(n_rows: int, n_classes: int) -> list[Result]:
    expected = reference.f1_score(*make_labels(n_rows, n_classes, accuracy=0.01), average="macro")
    results = []
    for name in MEMORY_JOBS:
        script = f"from benchmarks.metrics import report_memory; report_memory({name!r}, {n_rows}, {n_classes})"
        output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
        measured = json.loads(output)
        np.testing.assert_allclose(measured.pop("score"), expected, rtol=1e-12)
        results.append({"job": f"macro F1, {n_rows:,} rows, {n_classes:,} classes", "library": name, **measured})
    return results


def run(scale: float = 1.0, parts: tuple[str, ...] = ("f1", "updates", "memory")) -> list[Result]:
    """Rows with `job`, `library` and `seconds`, and either `speedup` over scikit-learn or `peak_mb`."""

    def scaled(size: int) -> int:
        return max(int(size * scale), 100)

    results = time_macro_f1(scaled(N_ROWS)) if "f1" in parts else []
    if "updates" in parts:
        for n_classes in (20, scaled(1000)):
            results += time_updates(scaled(BATCH_ROWS), n_classes)
    if "memory" in parts and sys.platform == "linux":
        results += measure_memory(scaled(N_ROWS), scaled(MANY_CLASSES))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", choices=["f1", "updates", "memory"])
    options = parser.parse_args()
    print("| Job | Library | Time | Result |\n|---|---|---|---|")
    for row in run(options.scale, (options.only,)) if options.only else run(options.scale):
        figure = f"{row['speedup']:.1f}x" if "speedup" in row else f"{row['peak_mb']:,.0f} MB"
        print(f"| {row['job']} | {row['library']} | {1e3 * row['seconds']:,.3f} ms | {figure} |")


if __name__ == "__main__":
    main()
