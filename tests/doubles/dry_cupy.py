"""The real CuPy with no device behind it: it compiles and plans as for an H100, and nothing runs.

CuPy's compiled modules call CUDA through tables of C functions that they read when imported. `load` puts
Python functions in those tables first. Shapes, dtypes, strides, grids and errors are then CuPy's own.
"""

import ctypes
import importlib.util
import itertools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

MULTIPROCESSORS = 132

_DEVICE_TO_HOST = 2
_ATTRIBUTES = {1: 1024, 8: 48 * 1024, 10: 32, 16: MULTIPROCESSORS, 39: 2048, 75: 9, 76: 0, 97: 227 * 1024}
"""By their numbers in `cudaDeviceAttr`."""


@dataclass
class Device:
    """What has been asked of the device since the last `reset`."""

    launches: list = field(default_factory=list)
    """Each kernel's name, and its number of blocks or None for a library's choice."""
    waits: int = 0
    fills_and_copies: int = 0
    peak_bytes: int = 0
    answer: int = 0
    """The number that CuPy gets when it reads one back, such as the length of a selection."""

    def reset(self):
        self.launches, self.waits, self.fills_and_copies = [], 0, 0


device = Device()
_kept_alive = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept_alive))  # Never freed: CuPy still calls these as Python exits.


def load():
    """Import CuPy, which must not have been imported yet."""
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB would call the driver itself.
    # The headers that were installed beside CuPy, which is outside the folders that it searches.
    headers = Path(importlib.util.find_spec("cupy").origin).parents[1] / "nvidia/cu13"
    if (headers / "include/cuda_runtime.h").exists():
        os.environ["CUDA_HOME"] = os.environ["CUDA_PATH"] = str(headers)
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in ((runtime, _runtime()), (driver, _driver())):
        for name, function in functions.items():
            _override(module, name, function)
    cupy = importlib.import_module("cupy")
    pool = cupy.get_default_memory_pool()

    def allocate(n_bytes):
        memory = pool.malloc(n_bytes)
        device.peak_bytes = max(device.peak_bytes, pool.used_bytes())
        return memory

    def sort(dtype, *arguments, with_positions=False):
        """Thrust's radix sort is one library call, with a second buffer for all that it moves."""
        n_items = next(shape for shape in arguments if isinstance(shape, tuple | list))[-1]
        allocate(n_items * (cupy.dtype(dtype).itemsize + 8 * with_positions))
        device.launches.append(("thrust sort", None))

    cupy.cuda.set_allocator(allocate)
    cupy.cuda.thrust.sort = sort
    cupy.cuda.thrust.argsort = lambda *arguments: sort(*arguments, with_positions=True)
    return cupy


def _runtime():
    addresses = itertools.count(2**44, 2**38)

    def pinned(n_bytes, *_):
        _kept_alive.append(ctypes.create_string_buffer(n_bytes))
        return ctypes.addressof(_kept_alive[-1])

    def fill(*_):
        device.fills_and_copies += 1

    def copy(target, source, n_bytes, kind, *_):
        if kind != _DEVICE_TO_HOST:
            return fill()
        ctypes.memset(target, 0, n_bytes)
        if n_bytes in (2, 4, 8):
            ctypes.memmove(target, device.answer.to_bytes(8, "little"), n_bytes)
        return None

    def wait(*_):
        device.waits += 1

    constants = {
        "getDevice": 0,
        "getDeviceCount": 1,
        "getDeviceProperties": {"name": b"no device", "warpSize": 32},
        "driverGetVersion": 13000,
        "runtimeGetVersion": 13000,
        "pointerGetMemoryType": 0,
        "streamIsCapturing": 0,
        "eventCreateWithFlags": 1,
        "eventQuery": 0,
    }
    constants |= dict.fromkeys(["_ensure_context", "setDevice", "free", "freeHost", "eventRecord", "eventDestroy"])
    return {name: lambda *_, value=value: value for name, value in constants.items()} | {
        "deviceGetAttribute": lambda attribute, *_: _ATTRIBUTES.get(attribute, 1),
        "malloc": lambda *_: next(addresses),
        "hostAlloc": pinned,
        "memset": fill,
        "memsetAsync": fill,
        "memcpy": copy,
        "memcpyAsync": copy,
        "streamSynchronize": wait,
        "deviceSynchronize": wait,
    }


def _driver():
    names = []

    def get_function(module, name, *_):
        names.append(name)
        return len(names)

    def launch(function, x, y, z, *_):
        device.launches.append((names[function - 1], x * y * z))

    return {
        "moduleLoadData": lambda *_: 1,
        "moduleUnload": lambda *_: None,
        "funcSetAttribute": lambda *_: None,
        "moduleGetFunction": get_function,
        "launchKernel": launch,
    }


def _override(module, name, function):
    """Cython exports each function in a capsule whose name is its C signature."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    signature = name_of(module.__pyx_capi__[name])
    types = [_c_type(text) for text in re.split(r"\(|, ", signature.decode().rstrip(")")) if text != "void"]
    callback = ctypes.PYFUNCTYPE(*types)(function)
    _kept_alive.append((signature, callback))
    module.__pyx_capi__[name] = new_capsule(ctypes.cast(callback, ctypes.c_void_p), signature, None)
    setattr(module, name, function)


def _c_type(text):
    if text.startswith("PyObject"):
        return ctypes.py_object
    return ctypes.c_int if re.match(r"(unsigned )?int\b", text) else ctypes.c_ssize_t
