"""Check the GPU backends against numpy, then time them beside their peers, with the data on the device.

Run it as `python -m benchmarks --gpu`. It needs only CuPy; peers that are not installed are left out.
"""

import argparse
import importlib
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from gpu_mte import TargetEncoder, metrics
from gpu_mte.arrays import to_host
from gpu_mte.backends import select_backend
from gpu_mte.errors import BackendUnavailableError

N_FOLDS, SMOOTH, N_CLASSES = 5, 10, 20
CHECKED_ROWS = 1_000_000
MOST_MS_PER_CONTENDER = 15_000


def make_data(n_rows, n_levels):
    """Skewed int32 keys, a binary target that depends on them, and labels of which most are predicted."""
    rng = np.random.default_rng(0)
    keys = (n_levels * rng.random(n_rows) ** 3).astype("int32")
    target = (rng.random(n_rows, dtype="float32") < rng.random(n_levels, dtype="float32")[keys]).astype("int32")
    true, guess = rng.integers(N_CLASSES, size=(2, n_rows), dtype="int32")
    predicted = np.where(rng.random(n_rows, dtype="float32") < 0.7, true, guess)
    return {"encode": (keys, target), "macro F1": (true, predicted)}


def encode(keys, target, *, backend, fold_ids=None):
    encoder = TargetEncoder(smooth=SMOOTH, cv=N_FOLDS, target_type="binary", backend=backend)
    return encoder.fit_transform(keys, target, fold_ids=fold_ids)


def macro_f1(true, predicted, *, backend):
    return metrics.f1_score(true, predicted, average="macro", backend=backend)


def plain_encode(keys, target):
    """One pass a fold. It is spared any work on keys or folds: ids index its table, and folds alternate."""
    cupy = sys.modules["cupy"]
    folds, size = cupy.arange(len(keys), dtype="int32") % N_FOLDS, int(keys.max()) + 1
    encoded = cupy.empty(len(keys))
    for fold in range(N_FOLDS):
        held_out = folds == fold
        known, known_target = keys[~held_out], target[~held_out]
        sums, counts = cupy.bincount(known, known_target, size), cupy.bincount(known, None, size)
        encoded[held_out] = ((sums + SMOOTH * known_target.mean()) / (counts + SMOOTH))[keys[held_out]]
    return encoded


def plain_f1(true, predicted):
    counts = sys.modules["cupy"].bincount(true * N_CLASSES + predicted, None, N_CLASSES**2)
    return f1_of_matrix(counts.reshape(N_CLASSES, N_CLASSES))


def f1_of_matrix(matrix):
    return float((2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1))).mean())


def cuml_encode(keys, target):
    """In combination mode, because cuML's independent mode does no cross-fitting."""
    encoder = importlib.import_module("cuml.preprocessing").TargetEncoder(
        n_folds=N_FOLDS, smooth=SMOOTH, split_method="interleaved", multi_feature_mode="combination"
    )
    return encoder.fit_transform(keys[:, None], target)


def cuml_f1(true, predicted):
    return f1_of_matrix(importlib.import_module("cuml.metrics").confusion_matrix(true, predicted))


def torchmetrics_f1(true, predicted):
    score = importlib.import_module("torchmetrics.functional.classification").multiclass_f1_score
    true, predicted = map(sys.modules["torch"].from_dlpack, (true, predicted))
    return float(score(predicted, true, N_CLASSES, average="macro", validate_args=False))


def is_installed(library):
    try:
        importlib.import_module(library)
    except ImportError:
        return False
    return True


def time_ms(cupy, job, repeats):
    """The best of `repeats` runs between device events, after one run that compiles."""
    times = []
    while len(times) < 2 or (len(times) <= repeats and sum(times) < MOST_MS_PER_CONTENDER):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        cupy.cuda.Device().synchronize()
        start.record()
        job()
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end))
    return min(times[1:])


class Benchmark:
    def __init__(self, cupy, n_rows, n_levels, repeats):
        self.cupy, self.repeats, self.results = cupy, repeats, []
        self.on_host = make_data(n_rows, n_levels)
        self.on_device = {job: [cupy.asarray(part) for part in parts] for job, parts in self.on_host.items()}

    def add_backend(self, backend):
        """A backend that disagrees with numpy ends the run."""
        data = self.on_host if backend == "numba" else self.on_device
        for job, function in (("encode", encode), ("macro F1", macro_f1)):
            expected = function(*self._sample(self.on_host[job]), backend="numpy")
            self._check(partial(function, backend=backend), data[job], expected, 1e-9)
            self._time(job, f"gpu_mte {backend}", partial(function, *data[job], backend=backend))

    def add_peer(self, name, job, function, tolerance=1e-9):
        """A peer that fails or disagrees is reported, and the run goes on."""
        sample = self._sample(self.on_host[job])
        if job == "encode":
            expected = encode(*sample, backend="numpy", fold_ids=np.arange(len(sample[0])) % N_FOLDS)
        else:
            expected = macro_f1(*sample, backend="numpy")
        try:
            self._check(function, self.on_device[job], expected, tolerance)
            self._time(job, name, partial(function, *self.on_device[job]))
        except Exception as error:
            self.results.append({"job": job, "name": name, "error": " ".join(repr(error).split())[:200]})

    def add_floors(self):
        """The time to read the input and write the output once, at the speed of a device copy."""
        source = self.cupy.zeros(len(self.on_host["encode"][0]))
        copy = partial(self.cupy.copyto, self.cupy.empty_like(source), source)
        bytes_per_ms = 2 * source.nbytes / time_ms(self.cupy, copy, self.repeats)
        for job, n_written in (("encode", source.nbytes), ("macro F1", 0)):
            n_bytes = n_written + sum(part.nbytes for part in self.on_host[job])
            name = f"floor at {bytes_per_ms / 1e6:,.0f} GB/s"
            self.results.append({"job": job, "name": name, "ms": n_bytes / bytes_per_ms})

    def table(self):
        ours = {row["job"]: row["ms"] for row in self.results if row["name"] == "gpu_mte cupy"}
        lines = [f"{'job':<10}{'':<24}{'ms':>10}{'/ gpu_mte cupy':>16}"]
        for row in sorted(self.results, key=lambda row: row["job"]):
            outcome = row.get("error") or f"{row['ms']:>10.2f}{row['ms'] / ours[row['job']]:>16.2f}"
            lines.append(f"{row['job']:<10}{row['name']:<24}{outcome}")
        return "\n".join(lines)

    def _sample(self, parts):
        return [part[:CHECKED_ROWS] for part in parts]

    def _check(self, function, parts, expected, tolerance):
        result = to_host(function(*self._sample(parts)))
        np.testing.assert_allclose(np.ravel(result), np.ravel(expected), rtol=0, atol=tolerance)

    def _time(self, job, name, run):
        self.results.append({"job": job, "name": name, "ms": time_ms(self.cupy, run, self.repeats)})


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks --gpu", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--levels", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(argv)
    try:
        cupy = select_backend("cupy", "cupy", options.rows).xp
    except BackendUnavailableError as error:
        sys.exit(str(error))
    device = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{device}, CuPy {cupy.__version__}: {options.rows:,} rows, {options.levels:,} levels", flush=True)

    benchmark = Benchmark(cupy, options.rows, options.levels, options.repeats)
    benchmark.add_backend("cupy")
    benchmark.add_floors()
    benchmark.add_peer("plain CuPy", "encode", plain_encode)
    benchmark.add_peer("plain CuPy", "macro F1", plain_f1)
    benchmark.add_backend("numba")
    cupy.get_default_memory_pool().free_all_blocks()  # The other libraries have allocators of their own.
    if is_installed("torchmetrics"):
        benchmark.add_peer("TorchMetrics", "macro F1", torchmetrics_f1, tolerance=1e-5)
    # These come last, since importing cuDF replaces CuPy's memory pool by RMM, which has none by default.
    if is_installed("cudf"):
        if is_installed("rmm"):
            resources = importlib.import_module("rmm.mr")
            resources.set_current_device_resource(resources.CudaAsyncMemoryResource())
        benchmark.add_backend("cudf")
    if is_installed("cuml"):
        benchmark.add_peer("cuML", "encode", cuml_encode, tolerance=1e-2)  # Its prior sees the held-out fold.
        benchmark.add_peer("cuML", "macro F1", cuml_f1)

    print(benchmark.table())
    if options.json:
        report = {
            "device": device,
            "rows": options.rows,
            "levels": options.levels,
            "results": benchmark.results,
        }
        options.json.write_text(json.dumps(report, indent=2))
