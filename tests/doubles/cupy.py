"""A stand-in for the `cupy` module. A function that is not here may be added if real CuPy has it."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from tests.doubles import ledger
from tests.doubles.device_array import OutOfMemoryError, forward, ndarray, operand, to_device
from tests.doubles.host_kernels import RawModule  # noqa: F401
from tests.doubles.signatures import like, like_class

__version__ = "14.2.0"

_SHARED = """
bool_ dtype e finfo float16 float32 float64 floating iinfo inf int8 int16 int32 int64 integer intp
issubdtype nan newaxis number pi promote_types uint8 uint16 uint32 uint64
"""
_UFUNCS = """
abs absolute add arcsinh bitwise_and bitwise_or bitwise_xor ceil copysign cos divide divmod equal exp exp2 expm1
floor floor_divide fmax fmin greater greater_equal hypot invert isfinite isinf isnan left_shift less
less_equal log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum mod multiply
negative nextafter not_equal power reciprocal remainder right_shift rint sign sin sqrt square subtract tanh
true_divide trunc
"""
_FUNCTIONS = """
all allclose any append arange argmax argmin argsort argwhere array_equal ascontiguousarray atleast_1d
atleast_2d average broadcast_to clip column_stack concatenate copy copyto count_nonzero cumprod cumsum diag
diagonal diff dot empty_like expand_dims eye fill_diagonal flatnonzero flip full full_like hstack interp
intersect1d isclose isin lexsort linspace max mean median min moveaxis nan_to_num nanmax nanmean nanmin
nansum nonzero ones ones_like outer prod quantile ravel repeat reshape roll round searchsorted setdiff1d
sort squeeze stack std sum swapaxes take take_along_axis tile trace transpose union1d unique var vstack
where zeros zeros_like
"""

globals().update({name: getattr(np, name) for name in _SHARED.split()})
globals().update({name: forward(f"cupy.{name}", getattr(np, name)) for name in (_UFUNCS + " " + _FUNCTIONS).split()})


def _at(ufunc):
    def at(array, indices, values):
        if array.dtype.name not in ("int32", "int64", "uint32", "uint64", "float32", "float64"):
            raise TypeError(f"cupy.{ufunc.__name__}.at does not support {array.dtype}")
        indices = tuple(map(operand, indices)) if isinstance(indices, tuple) else operand(indices)
        ufunc.at(operand(array), indices, operand(values))

    return at


for _ufunc in (np.add, np.maximum, np.minimum):
    globals()[_ufunc.__name__].at = _at(_ufunc)


def _bincount(x, weights=None, minlength=None):
    if x.dtype.kind == "f":
        raise TypeError("x must be int array")
    # Like CuPy, an empty input gives integers even with weights.
    return np.bincount(x.astype(np.int64), weights if len(x) else None, minlength or 0)


def _empty(shape, dtype=float, order="C"):
    """Device memory is reused, so nothing may count on its being zero."""
    memory = np.empty(shape, dtype, order)
    memory.fill(np.nan if memory.dtype.kind == "f" else 113)
    return memory


bincount = forward("cupy.bincount", _bincount)
empty = forward("cupy.empty", _empty)


@like("cupy.asarray")
def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        memory = np.asarray(a._memory, dtype, order)
        return a if memory is a._memory else ndarray(memory)
    if isinstance(a, list | tuple) and a and isinstance(a[0], ndarray):
        a = [operand(part) for part in a]
    return ndarray(np.array(a, dtype, order=order or "K"))


@like("cupy.array")
def array(obj, dtype=None, order="K"):
    return to_device(asarray(obj, dtype)._memory.copy(order))


@like("cupy.asnumpy")
def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


@like_class("cupy.cuda.Device")
class _Device:
    def __init__(self, device=None):
        """There is one."""

    def use(self):
        """It is always in use."""

    @property
    def attributes(self):
        return {"MultiProcessorCount": 2}

    @property
    def id(self):
        return 0

    def synchronize(self):
        ledger.note_wait()


@like_class("cupy.cuda.Stream")
class _Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self._non_blocking = id(self), non_blocking

    def __enter__(self):
        _streams.append(self)

    def __exit__(self, *error):
        _streams.pop()

    @property
    def is_non_blocking(self):
        return self._non_blocking

    def record(self):
        event = _Event()
        event.record()
        return event

    def wait_event(self, event):
        """The device waits, and the host goes on."""

    def synchronize(self):
        ledger.note_wait()


@like_class("cupy.cuda.Event")
class _Event:
    @property
    def done(self):
        return True

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        ledger.note_wait()


@like_class("cupy.cuda.MemoryPool")
class _MemoryPool:
    def free_all_blocks(self):
        """NumPy keeps no pool."""

    def malloc(self, size):
        raise NotImplementedError("NumPy allocates the doubles' arrays.")


_pool = _MemoryPool()
get_default_memory_pool = like("cupy.get_default_memory_pool")(lambda: _pool)

_streams = [_Stream()]

cuda = SimpleNamespace(
    Device=_Device,
    Event=_Event,
    Stream=_Stream,
    get_allocator=like("cupy.cuda.get_allocator")(lambda: _pool.malloc),
    using_allocator=like("cupy.cuda.using_allocator")(lambda allocator=None: nullcontext()),
    get_current_stream=like("cupy.cuda.get_current_stream")(lambda: _streams[-1]),
    get_elapsed_time=like("cupy.cuda.get_elapsed_time")(lambda start, end: 1e3 * (end._time - start._time)),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        getDeviceCount=like("cupy.cuda.runtime.getDeviceCount")(lambda: 1),
        getDeviceProperties=like("cupy.cuda.runtime.getDeviceProperties")(lambda device: {"name": b"a double"}),
    ),
)
