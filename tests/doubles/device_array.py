"""A stand-in for `cupy.ndarray`: NumPy inside, and at least as strict as CuPy outside."""

import operator
import sys
from types import SimpleNamespace

import numpy as np

from tests.doubles import ledger
from tests.doubles.signatures import DECLARED, bind, like

METHODS = """
all any argmax argmin argsort astype clip copy cumprod cumsum diagonal dot fill flatten max mean min nonzero
prod ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take trace transpose var view
""".split()  # noqa: SIM905

# How often each function waits for the device, mostly to learn the size of its result.
WAITS = dict.fromkeys(("argwhere", "array_equal", "flatnonzero", "nonzero", "setdiff1d", "union1d"), 1)
WAITS |= {"bincount": 2, "intersect1d": 3, "unique": 1}

_SHAPES = {"shape", "newshape", "axis", "axes", "reps", "N", "num", "minlength"}
_SEQUENCES = {"tup", "arrays", "xi", "args"}


class OutOfMemoryError(MemoryError):
    pass


class ndarray:
    __hash__ = None

    def __init__(self, memory):
        if memory.dtype.kind not in "biufc" or memory.dtype.char in "gG" or not memory.dtype.isnative:
            raise ValueError(f"Unsupported dtype {memory.dtype}")
        if memory.base is None and any(memory.nbytes > book.largest_allocation for book in ledger.active):
            raise OutOfMemoryError(f"Out of memory allocating {memory.nbytes:,} bytes")
        self._memory = memory

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        function = getattr(sys.modules["cupy"], ufunc.__name__)
        return (function if method == "__call__" else getattr(function, method))(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        own = getattr(sys.modules["cupy"], function.__name__, None)
        return NotImplemented if own in (None, function) else own(*args, **kwargs)

    def __len__(self):
        return len(self._memory)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __getitem__(self, index):
        return to_device(self._memory[_index(index)])

    def __setitem__(self, index, value):
        with np.errstate(all="ignore"):
            self._memory[_index(index)] = operand(value)

    def __repr__(self):
        return f"device {self._memory!r}"

    def __format__(self, spec):
        return format(self.get(), spec)

    def __reduce__(self):
        return _unpickle, (self.get(),)

    @like("cupy.ndarray.get")
    def get(self, order="C", out=None, blocking=True):
        ledger.note_copy(self.size, waits=blocking)
        if out is None:
            return self._memory.copy(order)
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError(f"out is {out.dtype} {out.shape}, and the array {self.dtype} {self.shape}")
        out[...] = self._memory
        return out

    @like("cupy.ndarray.item")
    def item(self):
        return self.get().item()

    @like("cupy.ndarray.tolist")
    def tolist(self):
        return self.get().tolist()

    @property
    def T(self):
        return ndarray(self._memory.T)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._memory.ctypes.data)

    @property
    def flags(self):
        flags = self._memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)


def _unpickle(memory):
    if getattr(sys.modules.get("cupy"), "ndarray", None) is not ndarray:
        raise RuntimeError("This pickle holds a device array, and there is no GPU.")
    return ndarray(memory)


def to_device(result):
    """NumPy's result as CuPy gives it: even a single number is an array on the device."""
    if isinstance(result, tuple | list):
        return tuple(map(to_device, result))
    return ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def operand(value):
    """What NumPy needs in place of something that a CuPy kernel accepts."""
    if isinstance(value, ndarray):
        return value._memory
    if isinstance(value, int | float | complex | np.number | np.bool_):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def _index(index):
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    if isinstance(index, slice):
        return slice(*(int(end) if isinstance(end, ndarray) else end for end in index.__reduce__()[1]))
    if isinstance(index, ndarray):
        ledger.note_wait(index.dtype == bool)
        return index._memory
    return index


def _argument(name, value):
    if name in _SHAPES:
        if any(isinstance(part, ndarray) for part in (value if isinstance(value, tuple) else [value])):
            raise TypeError(f"{name} takes integers on the host, not device arrays")
        return value
    if name in _SEQUENCES and isinstance(value, list | tuple):
        return [operand(part) for part in value]
    if name == "kind" and value not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    if name == "indices" and isinstance(value, list | np.ndarray):
        return value
    return value if value is None or isinstance(value, str | type | np.dtype | tuple) else operand(value)


def forward(name, function):
    """The CuPy function called `name`, computed by the NumPy `function`."""
    DECLARED.add(name)
    short_name = name.rpartition(".")[2]

    def call(*args, **kwargs):
        named = bind(name, args, kwargs)
        ledger.note_wait(WAITS.get(short_name, 0))
        names = [key for key in named if key not in kwargs]
        names += names[-1:] * (len(args) - len(names))
        plain = [_argument(key, value) for key, value in zip(names, args, strict=False)]
        options = {key: _argument(key, value) for key, value in kwargs.items()}
        if names and names[0] in ("a", "ar", "x", "x1") and isinstance(args[0], tuple):
            raise TypeError(f"Unsupported type {type(args[0])}")
        if short_name in ("sort", "argsort"):
            options["kind"] = "stable"
        with np.errstate(all="ignore"):
            result = function(*plain, **options)
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, ndarray))
        return next((value for value in given if value._memory is result), to_device(result))

    call.__name__ = short_name
    return call


def _operator(function):
    def apply(self, *others):
        if any(other is None or isinstance(other, str) for other in others):
            return NotImplemented
        ledger.note_call(f"cupy.ndarray.{function.__name__}")
        with np.errstate(all="ignore"):
            result = function(self._memory, *map(operand, others))
        return self if result is self._memory else to_device(result)

    return apply


for _name in METHODS:
    setattr(ndarray, _name, forward(f"cupy.ndarray.{_name}", getattr(np.ndarray, _name)))
for _name in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_memory.{_name}")))
for _type in (bool, int, float):
    setattr(ndarray, f"__{_type.__name__}__", lambda self, convert=_type: convert(self.get()))
_BINARY = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
_OTHERS = "abs divmod eq ge gt invert le lt ne neg pos".split()  # noqa: SIM905
OPERATORS = _OTHERS + [prefix + name for name in _BINARY for prefix in ("", "r", "i")]
for _name in OPERATORS:
    setattr(ndarray, f"__{_name}__", _operator(getattr(np.ndarray, f"__{_name}__")))
