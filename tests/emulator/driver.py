"""The CUDA functions that CuPy calls, written in Python.

CuPy's compiled modules find those functions in tables that they read when they are imported. `install` changes the
tables first. All work is done by the time its call returns, so streams and events have nothing to do.
"""

import ctypes
import itertools
import re
import time

from tests.emulator import ledger
from tests.emulator.kernels import Kernel, scheduler
from tests.emulator.memory import memory

_DEVICE_TO_HOST = 2
_DEVICE_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8

# Those of a T4, by their numbers in `cudaDeviceAttr`.
_ATTRIBUTES = {
    1: 1024,  # Threads a block
    8: 48 * 1024,  # Shared memory a block
    10: 32,  # Threads a warp
    38: 4 * 2**20,  # L2 cache
    39: 1024,  # Threads a multiprocessor
    81: 64 * 1024,  # Shared memory a multiprocessor
    97: 64 * 1024,  # Shared memory a block, after opting in
}

_kept_alive = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept_alive))  # Never freed: CuPy still calls these while Python exits.


def install(n_processors, compute_capability):
    from cupy_backends.cuda.api import driver, runtime

    for name, function in (_device(runtime, n_processors, compute_capability) | _memory(runtime) | _streams()).items():
        _replace(runtime, name, function)
    _install_kernels(driver)


def _device(runtime, n_processors, compute_capability):
    major, minor = divmod(compute_capability, 10)
    attributes = _ATTRIBUTES | {16: n_processors, 75: major, 76: minor}
    properties = {"name": b"an emulator on the CPU", "warpSize": 32, "major": major, "minor": minor}
    return {
        "deviceGetAttribute": lambda attribute, *_: attributes.get(attribute, 1),
        **_constants(getDevice=0, getDeviceCount=1, getDeviceProperties=properties, setDevice=None),
        **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], lambda *_: runtime._getLocalRuntimeVersion()),
        **_constants(_ensure_context=None),
    }


def _memory(runtime):
    pinned = {}

    def allocate_pinned(n_bytes, *_):
        buffer = ctypes.create_string_buffer(n_bytes)
        pinned[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def copy_async(target, source, n_bytes, kind, *_):
        ctypes.memmove(target, source, n_bytes)
        if kind == _DEVICE_TO_HOST:
            ledger.note_copy(-(-n_bytes // 8))

    def copy(target, source, n_bytes, kind, *_):
        copy_async(target, source, n_bytes, kind)
        ledger.note_wait(kind == _DEVICE_TO_HOST)

    def fill(address, byte, n_bytes, *_):
        ctypes.memset(address, byte, n_bytes)

    def describe(address, *_):
        on_device = address in memory
        return runtime.PointerAttributes(0, address, 0 if on_device else address, _DEVICE_MEMORY * on_device)

    free = memory.free
    return {
        "malloc": lambda n_bytes, *_: memory.allocate(n_bytes),
        "free": lambda address, *_: free(address),
        "hostAlloc": allocate_pinned,
        "freeHost": lambda address, *_: pinned.pop(address),
        "memcpy": copy,
        "memcpyAsync": copy_async,
        "memset": fill,
        "memsetAsync": fill,
        "memGetInfo": lambda *_: (2**34 - memory.used_bytes, 2**34),
        "pointerGetAttributes": describe,
        "pointerGetMemoryType": lambda address, *_: _DEVICE_MEMORY * (address in memory),
    }


def _streams():
    handles, stream_flags, event_times = itertools.count(100), {}, {}

    def create_stream(flags, *_):
        stream_flags[stream := next(handles)] = flags
        return stream

    return {
        "streamCreate": lambda *_: create_stream(0),
        "streamCreateWithFlags": create_stream,
        "streamCreateWithPriority": create_stream,
        "streamGetFlags": lambda stream, *_: stream_flags.get(stream, 0),
        "eventCreateWithFlags": lambda *_: next(handles),
        "eventRecord": lambda event, *_: event_times.update({event: time.perf_counter()}),
        "eventDestroy": lambda event, *_: event_times.pop(event, None),
        "eventElapsedTime": lambda start, end, *_: 1e3 * (event_times[end] - event_times[start]),
        **dict.fromkeys(["streamSynchronize", "deviceSynchronize", "eventSynchronize"], lambda *_: ledger.note_wait()),
        **_constants(eventQuery=0, streamQuery=0, streamIsCapturing=0, streamWaitEvent=None, streamDestroy=None),
    }


def _install_kernels(driver):
    """A handle is a position in one of two lists, where zero is left out."""
    modules, kernels = [None], [None]

    def load_module(image, *_):
        modules.append(image.rstrip(b"\0").decode())
        return len(modules) - 1

    def get_function(module, name, *_):
        kernels.append(Kernel(modules[module], name))
        return len(kernels) - 1

    def set_attribute(kernel, attribute, value, *_):
        if attribute == _MAX_DYNAMIC_SHARED_BYTES:
            kernels[kernel].most_dynamic_bytes = min(value, 64 * 1024)

    def launch(kernel, *arguments):
        kernels[kernel].launch(*arguments)

    functions = {"moduleLoadData": load_module, "moduleGetFunction": get_function, "funcSetAttribute": set_attribute}
    for name, function in (
        functions | _constants(moduleUnload=None, occupancyMaxActiveBlocksPerMultiprocessor=2)
    ).items():
        _replace(driver, name, function)
    _kept_alive.append(launch)
    ctypes.py_object.in_dll(scheduler(), "launch_in_python").value = launch
    _export(driver, "launchKernel", scheduler().launch_kernel)


def _constants(**values):
    return {name: lambda *_, value=value: value for name, value in values.items()}


# Cython exports each function in a capsule whose name is its C signature.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _replace(module, name, function):
    setattr(module, name, function)
    if name in module.__pyx_capi__:
        result_and_parameters = re.split(r"\(|, ", _capsule_name(module.__pyx_capi__[name]).decode().rstrip(")"))
        types = [_c_type(text) for text in result_and_parameters if text != "void"]
        _export(module, name, ctypes.PYFUNCTYPE(*types)(function))


def _export(module, name, c_function):
    signature = _capsule_name(module.__pyx_capi__[name])
    _kept_alive.append((signature, c_function))
    module.__pyx_capi__[name] = _new_capsule(ctypes.cast(c_function, ctypes.c_void_p), signature, None)


def _c_type(text):
    if text.startswith(("PyObject", "struct __pyx_obj")):
        return ctypes.py_object
    if text.startswith("float"):
        return ctypes.c_float
    return ctypes.c_int if re.match(r"(unsigned )?int\b", text) else ctypes.c_ssize_t
