"""Run every test of the GPU backends on a real GPU, and fail where there is none. `make test-gpu` calls this.

It installs nothing. Tests that need a package which is not there, such as cuDF or Dask, are reported as skipped.
With `--dry`, the real CuPy plans each call beside the doubles, which needs no GPU. Other arguments go to pytest.
"""

import importlib.util
import os
import sys

import pytest

from tests.doubles import has_gpu

GPU_FIXTURES = {"cupy", "cudf", "gpu_backend"}


class OnlyTheGpuTests:
    """A pytest plugin."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed and "ModuleNotFoundError" in (cause := str(report.longrepr).splitlines()[-1]):
            is_ours = any(f"'{package}" in cause for package in ("gpu_mte", "tests", "benchmarks"))
            if not is_ours:
                report.outcome, report.longrepr = "skipped", (str(collector.path), 0, cause)
        return report

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(uses_the_gpu, items)


def uses_the_gpu(item):
    fixtures = set(getattr(item, "fixturenames", ()))
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return bool(backend in ("cupy", "cudf") or fixtures & GPU_FIXTURES) and "nvrtc" not in fixtures


def pytest_configure(config):
    config.pluginmanager.register(OnlyTheGpuTests())


def main(arguments):
    if "--dry" in arguments:
        arguments.remove("--dry")
        os.environ["GPU_MTE_TEST_DRY_CUPY"] = "1"
        sys.modules["cupy"] = importlib.import_module("tests.doubles.shadow")  # Before Dask imports the real one.
        # It has no GPU test, and skops imports all of scikit-learn, which asks more of CuPy than the double has.
        arguments.append("--ignore=tests/export/test_registries.py")
    elif not has_gpu():
        sys.exit(f"No GPU works with the CuPy of {sys.executable}. Install CuPy there, or set PYTHON. See docs/gpu.md.")
    elif importlib.util.find_spec("xdist"):  # Most of a first run goes on compiling CuPy's kernels.
        arguments = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup", *arguments]
    sys.exit(pytest.main(["-q", "-p", "tests.gpu.hardware", *arguments]))


if __name__ == "__main__":
    main(sys.argv[1:])
