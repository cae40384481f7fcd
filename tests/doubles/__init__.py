"""CuPy and cuDF for the tests: the real ones where a GPU works, else strict stand-ins on the host.

The doubles prove logic, not that the GPU path works. See docs/gpu.md.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
from contextlib import contextmanager
from functools import cache

import pytest

from tests.doubles import ledger

_LIBRARIES = ("cupy", "cupyx", "cudf", "cuml", "rmm")
_OUR_GPU_MODULES = ("gpu_mte.backends.cuda", "gpu_mte.backends.cudf_", "gpu_mte.data.cudf_")
_built_on_doubles = {}


def has_driver():
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def has_gpu():
    try:
        return (
            has_driver()
            and not os.environ.get("GPU_MTE_TEST_DRY_CUPY")
            and importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
        )
    except (ImportError, RuntimeError):
        return False


@contextmanager
def gpu_libraries(name):
    """Inside this, the backend called `name` runs, and `import cupy` and `import cudf` give what it uses."""
    if has_gpu():
        pytest.importorskip(name, reason="there is a GPU, but cuDF is not installed")
        yield
        return
    from tests.doubles import cudf, cupy, cupyx, host_kernels

    if host_kernels.COMPILER is None:
        pytest.skip("there is no GPU, and no g++ to build the kernels for the host")
    if os.environ.get("GPU_MTE_TEST_DRY_CUPY"):
        if name == "cudf":
            pytest.skip("the real CuPy is run dry, and cuDF cannot be")
        yield
        return
    if sys.modules.get("cupy") is cupy:
        yield
        return
    real = _remove_gpu_modules()
    sys.modules.update(_built_on_doubles, cupy=cupy, cudf=cudf, cupyx=cupyx, cuml=None, rmm=None)
    try:
        yield
    finally:
        _built_on_doubles.update(_remove_gpu_modules())
        sys.modules.update(real)


@contextmanager
def recording(largest_allocation=float("inf")):
    """A `Ledger` of the copies, waits and calls made inside this, where a larger array runs out of memory.

    Real hardware keeps no ledger. The code inside still runs there, and the test is skipped if it reads the ledger:
    one that also checks values asks `is_kept` first.
    """
    if not has_gpu():
        with ledger.recording(largest_allocation=largest_allocation) as book:
            yield book
        return
    cuda = sys.modules["cupy"].cuda
    allocate = cuda.get_allocator()

    def allocate_within_limit(n_bytes):
        if n_bytes > largest_allocation:
            raise cuda.memory.OutOfMemoryError(n_bytes, 0)
        return allocate(n_bytes)

    with cuda.using_allocator(allocate_within_limit):
        yield _NoLedger()


class _NoLedger:
    is_kept = False

    def __getattr__(self, name):
        pytest.skip("only the doubles count copies and waits")


def _remove_gpu_modules():
    names = [
        name for name in list(sys.modules) if name.startswith(_OUR_GPU_MODULES) or name.partition(".")[0] in _LIBRARIES
    ]
    return {name: sys.modules.pop(name) for name in names}
