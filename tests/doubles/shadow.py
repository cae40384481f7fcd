"""A `cupy` module that makes every call twice: on the double for its values, and on the real CuPy run dry.

The two must agree on shapes, dtypes and contiguity. `steps` keeps what the real one asked of the device.
"""

import operator
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

from tests.doubles import cupy as double
from tests.doubles import device_array, dry_cupy
from tests.doubles.dry_cupy import device

real = dry_cupy.load()
vars(sys.modules["cupyx"])  # It loads at its first use, which must come before this module takes the name `cupy`.

_CUB = {"all", "any", "argmax", "argmin", "average", "count_nonzero", "max", "mean", "min", "prod", "sum"}
_CUB |= {"cumprod", "cumsum"}
"""Along contiguous memory CuPy hands these to CUB, which cannot run dry."""
_CUBLAS = {"__matmul__", "dot"}
"""These cannot run dry either, so their results are only allocated."""
_SCAN_LEVELS = {"cupy_bsum_shfl", "cupy_scan_naive"}
"""Of the scan behind a selection by flags. It counts as one library call, since its upper levels are small."""
_LOOK_UPS = {"__getitem__", "searchsorted", "take"}
"""These read only a few values of their first array for each that they give."""


@dataclass(frozen=True)
class Step:
    """One call that asked something of the device."""

    name: str
    sizes: list
    """The number of values in each array that it could read or write."""
    launches: list
    waits: int
    fills_and_copies: int


steps = []
_this_thread, _one_at_a_time = threading.local(), threading.RLock()


class ndarray:
    __hash__ = None
    __array__ = device_array.ndarray.__array__
    __array_ufunc__ = device_array.ndarray.__array_ufunc__
    __array_function__ = device_array.ndarray.__array_function__
    __iter__ = device_array.ndarray.__iter__

    def __init__(self, values, plan):
        self._values, self._plan = values, plan

    def __getattr__(self, name):
        if callable(getattr(device_array.ndarray, name)):
            return _method(name).__get__(self)
        return _join(name, getattr(self._values, name), getattr(self._plan, name))

    def __len__(self):
        return len(self._values)


def _method(name):
    def call(array, *args, **kwargs):
        return getattr(array, name)(*args, **kwargs)

    return _mirror(name, call, call)


def _mirror(name, on_double, on_real):
    def call(*args, **kwargs):
        with _imported_as_cupy(double):
            values = on_double(*_side(args, "_values"), **_side(kwargs, "_values"))
        if values is NotImplemented:
            return values
        operands = list(_arrays((args, kwargs)))
        device.reset()
        device.answer = _answer(name, operands, values)
        options = {key: value for key, value in kwargs.items() if (name, key) != ("get", "out")}  # It would get zeros.
        with _imported_as_cupy(real):
            if name in _CUBLAS:
                plan, device.launches = real.empty(values.shape, values.dtype), [("cublas product", None)]
            else:
                plan = on_real(*_side(args, "_plan"), **_side(options, "_plan"))
        unchanged = (array for array in operands if array._values is values and array._plan is plan)
        result = next(unchanged, None)
        result = _join(name, values, plan) if result is None else result
        if name == "bincount":  # Its checks and its histogram are CUB's too.
            device.launches = [(kernel, None) for kernel, _ in device.launches]
        if name in _CUB and device.launches and _is_contiguous(operands[0], kwargs.get("axis", args[1:2] or None)):
            is_segmented = not name.startswith("cum") and values.size > 1  # Then a block takes each result.
            device.launches = [(f"cub {name}", values.size if is_segmented else None)]
        others = [launch for launch in device.launches if launch[0] not in _SCAN_LEVELS]
        if others != device.launches:
            device.launches = [("scan", None), *others]
        if device.launches or device.waits or device.fills_and_copies:
            touched = operands[1:] if name in _LOOK_UPS else operands
            if name == "__setitem__":
                touched = [*operands[1:], args[0]._values[_side(args[1], "_values")]]
            sizes = [array.size for array in [*touched, *_arrays(result)]]
            steps.append(Step(name, sizes, device.launches, device.waits, device.fills_and_copies))
        return result

    def call_alone(*args, **kwargs):
        with _one_at_a_time:
            return call(*args, **kwargs)

    return call_alone


def _is_contiguous(array, axis):
    """Whether a reduction along `axis` reads adjacent values."""
    axis = axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis
    if array.flags.c_contiguous and axis in (None, -1, array.ndim - 1):
        return True
    return array.flags.f_contiguous and axis in (None, 0)


def _answer(name, operands, values):
    """The number that the real CuPy reads back in the middle of this call."""
    if name == "bincount":
        return int(operands[0]._values._memory.max(initial=0))
    masks = [array for array in operands[1:] if array.dtype == bool]
    if name in ("__getitem__", "__setitem__") and masks:
        return int(masks[0]._values._memory.sum())
    first = values[0] if isinstance(values, tuple) else values
    return len(first) if isinstance(first, device_array.ndarray) and first.ndim else 0


def _side(value, side):
    if isinstance(value, ndarray):
        return getattr(value, side)
    if isinstance(value, dict):
        return {key: _side(part, side) for key, part in value.items()}
    if isinstance(value, slice):
        return slice(*(int(end) if isinstance(end, ndarray) else end for end in (value.start, value.stop, value.step)))
    return type(value)(_side(part, side) for part in value) if type(value) in (tuple, list) else value


def _arrays(value):
    if isinstance(value, ndarray):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays(part)


def _join(name, values, plan):
    if isinstance(values, tuple) and values and isinstance(values[0], device_array.ndarray):
        return tuple(_join(name, *pair) for pair in zip(values, plan, strict=True))
    if not isinstance(values, device_array.ndarray):
        return values
    if (values.shape, values.dtype) != (plan.shape, plan.dtype):
        raise AssertionError(f"{name}: the double gives {values.dtype} {values.shape}, CuPy {plan.dtype} {plan.shape}")
    if plan.flags.c_contiguous and not values.flags.c_contiguous:  # NumPy keeps the layout of operands; CuPy does not.
        values = values.copy()
    return ndarray(values, plan)


@contextmanager
def _imported_as_cupy(module):
    """Both import `cupy` as they go, and each must find itself."""
    _this_thread.cupy = module
    try:
        yield
    finally:
        del _this_thread.cupy


class _Module(ModuleType):
    def __getattribute__(self, name):
        return getattr(_this_thread.cupy, name) if hasattr(_this_thread, "cupy") else super().__getattribute__(name)


class RawModule:
    def __init__(self, code):
        self._modules = double.RawModule(code=code), real.RawModule(code=code)

    def get_function(self, name):
        with _imported_as_cupy(real):
            on_double, on_real = (module.get_function(name) for module in self._modules)

        def launch(grid, block, args):
            if not all(array._plan.flags.c_contiguous for array in _arrays(args)):
                raise AssertionError(f"{name} is given an array that is strided in CuPy")
            _mirror(name, on_double, on_real)(grid, block, args)

        return launch


class _Device(double.cuda.Device):
    attributes = property(lambda self: real.cuda.Device().attributes)


class _Stream(double.cuda.Stream):
    def synchronize(self):
        steps.append(Step("synchronize", [], [], 1, 0))


cuda = SimpleNamespace(**vars(double.cuda) | {"Device": _Device, "get_current_stream": _Stream})


def __getattr__(name):
    member = getattr(double, name)
    if isinstance(member, type) or not callable(member):
        return member
    function = _mirror(name, member, getattr(real, name))
    if hasattr(member, "at"):
        function.at = _mirror(f"{name}.at", member.at, getattr(real, name).at)
    return function


sys.modules[__name__].__class__ = _Module
for _name in ("getitem", "setitem", *device_array.OPERATORS):
    setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))
for _convert in (bool, int, float):
    setattr(ndarray, f"__{_convert.__name__}__", _mirror(_convert.__name__, _convert, operator.methodcaller("get")))
