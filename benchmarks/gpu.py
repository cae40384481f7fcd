"""Check the GPU backends against numpy, then time them beside their peers, with the data on the device.

Run it as `python -m benchmarks --gpu`. It needs only CuPy; peers that are not installed are left out. Each row is
printed and saved as soon as it is measured, and the cupy backend comes first, so a run that is cut short still counts.
"""

import argparse
import importlib
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpu_jobs import JOBS, N_CLASSES, Job, keys_and_flags
from gpu_mte import TargetEncoder
from gpu_mte.arrays import is_array, to_host
from gpu_mte.backends import select_backend
from gpu_mte.errors import BackendUnavailableError

N_FOLDS, SMOOTH = 5, 10
CHECKED_SHARE = 0.01
"""Of a job's rows, on which each contender is compared with numpy."""
FEWEST_CHECKED = 1000
MOST_MS_PER_CONTENDER = 10_000


def encode_like_peers(keys, target, *, backend, fold_ids=None):
    """The peers have no "bayes" strength, so this job fixes it."""
    encoder = TargetEncoder(smooth=SMOOTH, cv=N_FOLDS, target_type="binary", backend=backend)
    return encoder.fit_transform(keys, target, fold_ids=fold_ids)


TIMED = {"fixed_smooth": Job(keys_and_flags, encode_like_peers), **JOBS}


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
    def __init__(self, cupy, options):
        self.cupy, self.options, self.results = cupy, options, []
        self.device = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        self._made = {}

    def inputs(self, job):
        """On the host. They are kept, since making them takes far longer than any timing."""
        make, share = TIMED[job].make, TIMED[job].share_of_rows
        if (make, share) not in self._made:
            self._made[make, share] = make(max(int(self.options.rows * share), FEWEST_CHECKED), self.options.levels)
        return self._made[make, share]

    def add(self, job, name, function, on_device=True, tolerance=1e-6, **reference_options):
        """Check one contender and time it. One that fails or disagrees is recorded as such, and the run goes on."""
        if job not in self.options.jobs:
            return
        inputs = self.inputs(job)
        row = {"job": job, "name": name, "rows": len(inputs[0])}
        sample = [part[: max(int(len(part) * CHECKED_SHARE), FEWEST_CHECKED)] for part in inputs]
        extras = {option: make(len(sample[0])) for option, make in reference_options.items()}
        expected = _numbers(TIMED[job].run(*sample, backend="numpy", **extras))

        def placed(parts):
            return [self._place(part, name) for part in parts] if on_device else parts

        try:
            np.testing.assert_allclose(_numbers(function(*placed(sample))), expected, rtol=0, atol=tolerance)
            row["ms"] = time_ms(self.cupy, partial(function, *placed(inputs)), self.options.repeats)
        except Exception as error:
            row["error"] = " ".join(repr(error).split())[:200]
        self._record(row)

    def add_backend(self, backend, jobs):
        for job in jobs:
            self.add(job, f"gpu_mte {backend}", partial(TIMED[job].run, backend=backend), on_device=backend != "numba")

    def add_encoder(self, name, function, tolerance=1e-9):
        self.add("fixed_smooth", name, function, tolerance=tolerance, fold_ids=lambda n: np.arange(n) % N_FOLDS)

    def add_floors(self):
        """The time to read the input and write the output once, at the speed of a device copy."""
        source = self.cupy.zeros(self.options.rows)
        copy = partial(self.cupy.copyto, self.cupy.empty_like(source), source)
        bytes_per_ms = 2 * source.nbytes / time_ms(self.cupy, copy, self.options.repeats)
        for job, n_written in (("default", source.nbytes), ("f1", 0)):
            if job in self.options.jobs:
                n_bytes = n_written + sum(part.nbytes for part in self.inputs(job))
                name = f"floor at {bytes_per_ms / 1e6:,.0f} GB/s"
                self._record({"job": job, "name": name, "rows": len(source), "ms": n_bytes / bytes_per_ms})

    def _place(self, column, name):
        if name == "gpu_mte cudf" and not is_array(column):
            return sys.modules["cudf"].Series.from_arrow(column)
        return Job.place(column, self.cupy)

    def _record(self, row):
        self.results.append(row)
        ours = next((own.get("ms") for own in self.results if own["job"] == row["job"]), None)
        outcome = row.get("error") or f"{row['ms']:>10.2f}" + (f"{row['ms'] / ours:>16.2f}" if ours else "")
        print(f"{row['job']:<14}{row['name']:<24}{row['rows']:>12,} {outcome}", flush=True)
        report = {"device": self.device, "levels": self.options.levels, "results": self.results}
        self.options.json.parent.mkdir(parents=True, exist_ok=True)
        self.options.json.write_text(json.dumps(report, indent=2))


def _numbers(result):
    """A score, an array or a frame of any library, flat and on the host."""
    return np.ravel(np.asarray(result.to_pandas() if hasattr(result, "to_pandas") else to_host(result)))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks --gpu", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--levels", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--jobs", nargs="+", choices=TIMED, default=[*JOBS, "fixed_smooth"])
    parser.add_argument("--json", type=Path, default=Path("benchmark-results/gpu.json"), help="where rows are saved")
    options = parser.parse_args(argv)
    try:
        cupy = select_backend("cupy", "cupy", options.rows).xp
    except BackendUnavailableError as error:
        sys.exit(str(error))
    benchmark = Benchmark(cupy, options)
    print(f"{benchmark.device}, CuPy {cupy.__version__}: {options.levels:,} levels")
    print(f"{'job':<38}{'rows':>12} {'ms':>10}{'/ gpu_mte cupy':>16}", flush=True)

    benchmark.add_backend("cupy", options.jobs)
    benchmark.add_floors()
    benchmark.add_encoder("plain CuPy", plain_encode)
    benchmark.add("f1", "plain CuPy", plain_f1)
    benchmark.add_backend("numba", ["default", "f1"])
    cupy.get_default_memory_pool().free_all_blocks()  # The other libraries have allocators of their own.
    if is_installed("torchmetrics"):
        benchmark.add("f1", "TorchMetrics", torchmetrics_f1, tolerance=1e-5)
    # These come last, since importing cuDF replaces CuPy's memory pool by RMM, which has none by default.
    if is_installed("cudf"):
        if is_installed("rmm"):
            resources = importlib.import_module("rmm.mr")
            resources.set_current_device_resource(resources.CudaAsyncMemoryResource())
        benchmark.add_backend("cudf", options.jobs)
    if is_installed("cuml"):
        benchmark.add_encoder("cuML", cuml_encode, tolerance=1e-2)  # Its prior sees the held-out fold.
        benchmark.add("f1", "cuML", cuml_f1)

    failed = [row for row in benchmark.results if "error" in row and row["name"].startswith("gpu_mte")]
    if failed:
        sys.exit("Failed or differs from numpy: " + ", ".join(f"{row['name']} on {row['job']}" for row in failed))
