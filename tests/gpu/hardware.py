"""Run every test of the GPU backends on a real GPU, and fail where there is none. `make test-gpu` calls this.

It installs nothing. A test that uses a package which is not there, such as Polars or Dask, is reported as skipped,
and the other tests of its file still run. Arguments go to pytest, for which this module is also a plugin.
"""

import builtins
import importlib.util
import sys

import pytest

from tests.doubles import has_gpu

OURS = ("gpu_mte", "tests", "benchmarks")


class Missing:
    """What a test gets for a package that is not installed, and for anything in it. Calling it skips the test."""

    def __init__(self, package):
        self._package = package

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return self

    def __instancecheck__(self, instance):
        return False

    def __call__(self, *args, **kwargs):
        pytest.skip(f"{self._package} is not installed", allow_module_level=True)


def pytest_load_initial_conftests():
    real_import = builtins.__import__

    def import_or_stand_in(name, globals=None, *args, **kwargs):
        try:
            return real_import(name, globals, *args, **kwargs)
        except ModuleNotFoundError as error:
            if not (globals or {}).get("__name__", "").startswith("tests.") or error.name.startswith(OURS):
                raise
            if name.startswith(OURS):
                pytest.skip(f"{error.name} is not installed", allow_module_level=True)
            return Missing(error.name)

    builtins.__import__ = import_or_stand_in


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The package itself asks for an optional dependency with these words."""
    try:
        return (yield)
    except ImportError as error:
        if "pip install" in str(error):
            pytest.skip(str(error))
        raise


def main(arguments):
    if not has_gpu():
        sys.exit(f"No GPU works with the CuPy of {sys.executable}. Install CuPy there, or set PYTHON. See docs/gpu.md.")
    if importlib.util.find_spec("xdist"):  # Most of a first run goes on compiling CuPy's kernels.
        arguments = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup", *arguments]
    sys.exit(pytest.main(["-q", "-m", "device", "-p", "tests.gpu.hardware", *arguments]))


if __name__ == "__main__":
    main(sys.argv[1:])
