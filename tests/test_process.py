"""The library among threads and processes, in odd installs, and at its limits."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpu_mte
from gpu_mte import TargetEncoder, precompile
from gpu_mte.__main__ import main
from gpu_mte.backends.numba import NumbaBackend
from tests.doubles import has_gpu

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and address-space limits")


def run_python(code, **options):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def large_job(seed=0):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, 50_000, (150_000, 2)) << 20
    return TargetEncoder(n_jobs=2).fit_transform(keys, rng.random(len(keys)))


def test_a_small_job_loads_nothing_heavy():
    code = """
import sys, gpu_mte
gpu_mte.TargetEncoder().fit_transform(list(range(1000)), [0, 1] * 500)
gpu_mte.metrics.f1_score([0, 1], [0, 1])
print([name for name in ("numba", "cupy", "cudf", "dask", "matplotlib") if name in sys.modules])"""
    assert run_python(code).strip() == "[]"


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_transform_from_many_threads(name):
    keys = np.char.mod("key number %d", np.random.default_rng(0).integers(0, 9000, (70_000, 3))).astype(object)
    y, batches = np.arange(len(keys)) % 3, [keys[:size] for size in (1, 50, 70_000, 3000) * 3]
    shared, alone = (TargetEncoder(crosses=[(0, 1)], cv=None, backend=name, n_jobs=2).fit(keys, y) for _ in range(2))
    with ThreadPoolExecutor(8) as pool:
        for batch, result in zip(batches, pool.map(shared.transform, batches), strict=True):
            assert_array_equal(result, alone.transform(batch))


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_child_of_a_process_that_has_used_threads(method):
    expected = large_job()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_array_equal(pool.apply_async(large_job).get(timeout=200), expected)


@linux_only
@pytest.mark.slow
def test_an_install_where_nothing_can_be_written(tmp_path):
    package = shutil.copytree(
        Path(gpu_mte.__file__).parent, tmp_path / "gpu_mte", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # Unlike permissions, a file in the way stops root too.
    env = {"HOME": os.devnull, "PATH": os.environ["PATH"]}
    code = "import gpu_mte as g; print(g.__file__, g.TargetEncoder(backend='numba').fit([1, 1], [1., 2]).encodings_)"
    assert run_python(code, cwd=tmp_path, env=env).split() == [str(package / "__init__.py"), "[array([1.5])]"]


@linux_only
def test_jobs_past_the_limits_are_refused_under_a_memory_cap():
    code = """
import resource, numpy as np, gpu_mte
ids = np.arange(200_000)
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
encoder = gpu_mte.TargetEncoder(target_type="multiclass", backend="numpy")
for call, X, y in [
    (encoder.fit_transform, ids % 5, ids % 5000),
    (encoder.fit, ids, ids % 5000),
    (encoder.fit, ids % 5, ids),
    (encoder.fit, np.zeros((3000, 50)), ids[:3000]),
    (encoder.fit, np.broadcast_to(0, 2**31), np.broadcast_to(0, 2**31)),
]:
    try:
        call(X, y)
    except (MemoryError, ValueError) as error:
        print(error)"""
    output, sums, classes, columns, rows = run_python(code).splitlines()
    assert "200,000 rows by 5,000 columns would take 8.0 GB" in output
    assert "batches" in output
    assert "Group the rare categories" in sums
    assert "200,000 classes, over the limit" in classes
    assert "150,000 columns, over the limit" in columns
    assert "at most 2,147,483,645 rows" in rows


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("name", ["cupy", "cudf"])
def test_a_backend_that_cannot_run_is_an_error(name):
    """In a process of its own, since this one may have the emulator."""
    code = f"""
import gpu_mte, pytest
with pytest.raises(RuntimeError, match="{name} backend cannot run here.*pip install"):
    gpu_mte.TargetEncoder(backend="{name}").fit(["a"], [1.0])"""
    run_python(code)


def test_the_environment_sets_the_default_backend(monkeypatch):
    monkeypatch.setenv("GPU_MTE_BACKEND", "numba")
    assert [TargetEncoder(backend=name).fit([1], [1.0]).backend_ for name in ("auto", "numpy")] == [
        "numba",
        "numpy",
    ]
    monkeypatch.setenv("GPU_MTE_BACKEND", "tpu")
    with pytest.raises(ValueError, match="GPU_MTE_BACKEND must be"):
        TargetEncoder().fit([1], [1.0])


@pytest.mark.filterwarnings("error::gpu_mte.DataWarning")
def test_the_self_check_passes(backend, capsys, monkeypatch):
    if backend in ("numpy", "numba"):  # An earlier test may have left the GPU backends loaded, on the emulator.
        for module in ("cuda", "cudf_backend"):
            monkeypatch.setitem(sys.modules, f"gpu_mte.backends.{module}", None)
    assert main([]) == 0
    assert f"{backend}: ok" in capsys.readouterr().out


def test_the_self_check_catches_a_wrong_backend(monkeypatch, capsys):
    real = NumbaBackend.group_sums
    monkeypatch.setattr(NumbaBackend, "group_sums", lambda *given, **named: real(*given, **named) + 1)
    assert main([]) == 1
    assert "numba: FAILED, differs from numpy in: K-fold" in capsys.readouterr().out


@pytest.mark.filterwarnings("error::gpu_mte.DataWarning")
def test_compiling_fills_the_cache_and_does_not_warn_of_its_own_data(monkeypatch, capsys):
    without_prior = next(job for job in precompile._jobs() if "cv" in job.keywords and "prior" not in job.keywords)
    monkeypatch.setattr(precompile, "_jobs", lambda: [without_prior])  # All of them take minutes.
    assert main(["--compile"]) == 0
    folder = capsys.readouterr().out.removeprefix("The compiled loops are in ").strip()
    assert list(Path(folder).glob("*.nbc"))


def test_verbose_shows_progress(capsys):
    TargetEncoder(verbose=True).fit([[1, 2]], [1.0])
    assert "2/2" in capsys.readouterr().err
