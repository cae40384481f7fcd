"""Run every test of the GPU backends on a real GPU, and fail where there is none. `make test-gpu` calls this.

It installs nothing. Tests that need a package which is not there, such as Polars or Dask, are reported as skipped.
Arguments go to pytest.
"""

import importlib.util
import sys

import pytest

from tests.doubles import has_gpu


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and "ModuleNotFoundError" in (cause := str(report.longrepr).splitlines()[-1]):
        is_ours = any(f"'{package}" in cause for package in ("gpu_mte", "tests", "benchmarks"))
        if not is_ours:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, cause)
    return report


def main(arguments):
    if not has_gpu():
        sys.exit(f"No GPU works with the CuPy of {sys.executable}. Install CuPy there, or set PYTHON. See docs/gpu.md.")
    if importlib.util.find_spec("xdist"):  # Most of a first run goes on compiling CuPy's kernels.
        arguments = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup", *arguments]
    sys.exit(pytest.main(["-q", "-m", "device", "-p", "tests.gpu.hardware", *arguments]))


if __name__ == "__main__":
    main(sys.argv[1:])
