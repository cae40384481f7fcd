"""CuPy and cuDF for the tests: the real ones where a GPU works, else strict stand-ins on the host.

The doubles prove logic, not that the GPU path works. See docs/gpu.md.
"""

import ctypes
import importlib
import importlib.util
import sys
from contextlib import contextmanager
from functools import cache

import pytest

from tests.doubles import ledger

_LIBRARIES = ("cupy", "cupyx", "cudf", "cuml", "rmm")
_OUR_GPU_MODULES = ("gpu_mte.backends.cupy_", "gpu_mte.backends.cudf_", "gpu_mte.data.cudf_")
_built_on_doubles = {}


@cache
def has_gpu():
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")  # Quicker than the import.
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (OSError, ImportError, RuntimeError):
        return False


@contextmanager
def gpu_libraries(name):
    """Inside this, the backend called `name` runs, and `import cupy` and `import cudf` give what it uses."""
    if has_gpu():
        if name == "cudf" and importlib.util.find_spec("cudf") is None:
            pytest.skip("there is a GPU, but cuDF is not installed")
        yield
        return
    from tests.doubles import cudf, cupy, host_kernels

    if host_kernels.COMPILER is None:
        pytest.skip("there is no GPU, and no g++ to build the kernels for the host")
    if sys.modules.get("cupy") is cupy:
        yield
        return
    real = _remove_gpu_modules()
    sys.modules.update(_built_on_doubles, cupy=cupy, cudf=cudf, cupyx=None, cuml=None, rmm=None)
    try:
        yield
    finally:
        _built_on_doubles.update(_remove_gpu_modules())
        sys.modules.update(real)


@contextmanager
def recording(**limits):
    """A `Ledger` of the copies, waits and calls made inside this. Skips the test on real hardware."""
    if has_gpu():
        pytest.skip("only the doubles keep a ledger")
    with ledger.recording(**limits) as book:
        yield book


def _remove_gpu_modules():
    names = [
        name for name in list(sys.modules) if name.startswith(_OUR_GPU_MODULES) or name.partition(".")[0] in _LIBRARIES
    ]
    return {name: sys.modules.pop(name) for name in names}
