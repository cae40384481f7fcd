"""What the tests of the GPU backends run on.

CuPy is always the real one: on a GPU, or on `tests.emulator` if pytest was given `--emulator`. cuDF is real where it is
installed beside a GPU, and otherwise the double in this folder. See docs/gpu.md.
"""

import ctypes
import importlib
import importlib.util
import sys
from contextlib import contextmanager
from functools import cache

import pytest

from tests import emulator
from tests.emulator import ledger

why_no_device = "there is no GPU here; `--emulator=colab` runs this on the emulator"


@cache
def has_gpu():
    """Whether the tests run on a real GPU."""
    if emulator.running:
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount() > 0
    except (OSError, ImportError, RuntimeError):
        return False


@cache
def has_real_cudf():
    return has_gpu() and importlib.util.find_spec("cudf") is not None


@contextmanager
def gpu_libraries(name):
    """Inside this, the backend called `name` runs, and `import cupy` and `import cudf` give what it uses."""
    if not (emulator.running or has_gpu()):
        pytest.skip(why_no_device)
    if has_real_cudf():
        importlib.import_module(name)
        yield
        return
    from tests.doubles import cudf

    with pytest.MonkeyPatch.context() as patch:
        for library, module in {"cudf": cudf, "cuml": None, "rmm": None}.items():
            patch.setitem(sys.modules, library, module)
        with cudf.read_only_views():
            yield


@contextmanager
def recording(largest_allocation=None):
    """A `Ledger` of the launches, copies and waits made inside this, where a larger array runs out of memory.

    A real GPU keeps no ledger. The code inside still runs there, and the test is skipped if it reads the ledger:
    one that also checks values asks `is_kept` first.
    """
    with ledger.recording() as book, _limit_allocations(largest_allocation):
        yield _NoLedger() if has_gpu() else book


@contextmanager
def _limit_allocations(most_bytes):
    if most_bytes is None:
        yield
        return
    cuda = sys.modules["cupy"].cuda
    allocate = cuda.get_allocator()

    def allocate_within_limit(n_bytes):
        if n_bytes > most_bytes:
            raise cuda.memory.OutOfMemoryError(n_bytes, 0)
        return allocate(n_bytes)

    with cuda.using_allocator(allocate_within_limit):
        yield


class _NoLedger:
    is_kept = False

    def __getattr__(self, name):
        pytest.skip("only the emulator counts launches, copies and waits")
