"""How loops are compiled, and the machine instructions that Numba does not expose."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from gpu_mte.arrays import Array
from gpu_mte.backends.types import NotCompiledError, may_compile

AHEAD = 24
"""How many rows ahead a loop asks for the table entry that it will need."""
CACHED = 2**19
"""Bytes of a table that stays in a core's own cache, where prefetching only costs."""

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and keep the result on disk.

    The loop cannot make or return arrays: without Numba's reference counts it compiles and loads faster.
    """
    return _cached(numba.njit(nogil=True, _nrt=False, **_OPTIONS)(function))


def kernel_with_lock(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` that keeps the GIL, and so may look at Python's objects."""
    return _cached(numba.njit(_nrt=False, **_OPTIONS)(function))


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper of kernels. Keep it in its callers' file: the disk cache watches only that one."""
    return cast("Callable[..., Any]", numba.njit(inline="always", error_model="numpy")(function))


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """`inline` where no argument may be None. It is compiled once however many places call it."""
    compiled = numba.njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    return cast("Callable[..., Any]", compiled)


def _cached(dispatcher: Any) -> Callable[..., Any]:
    dispatcher._cache = _Cache(dispatcher.py_func)
    return cast("Callable[..., Any]", dispatcher)


class _Cache:
    """Numba's disk cache, made optional: if it is damaged, full or cannot be written, the loop is compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._disk = None
        with suppress(RuntimeError):  # Neither the install nor the home folder is writable.
            self._disk = FunctionCache(function)
        self.cache_path = None if self._disk is None else self._disk.cache_path

    def load_overload(self, signature: Any, context: Any) -> Any:
        loaded = self._load(signature, context)
        if loaded is None and not may_compile.get():
            raise NotCompiledError
        return loaded

    def _load(self, signature: Any, context: Any) -> Any:
        if self._disk is None:
            return None
        # Numba's own `load_overload` would first set up its whole compiler, which takes longer than all our loads.
        rtsys.initialize(context)
        try:
            return self._disk._load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise nearly anything.
            with suppress(OSError):
                self._disk.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            if self._disk is not None:
                self._disk.save_overload(signature, compiled)
        except Exception as error:
            unsaved.append(error)


unsaved: list[Exception] = []
"""Why compiled loops of this process could not be written to disk."""


def frozen(array: Array | None) -> Array:
    """A contiguous, read-only view, so that one compiled version serves every input. None stays None."""
    if array is None:
        return None
    flags = array.flags
    view = array.view() if flags.c_contiguous and flags.aligned else np.array(array, order="C")
    view.setflags(write=False)
    return view


instruction: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
"""Makes a function for loops to call, from one that gives its signature and its LLVM code."""


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], numba.intp)])


@instruction
def prefetch(typing_context: Any, array: Any, position: Any) -> Any:
    """Start loading the element at a flat position. Any position is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        address = builder.bitcast(_address(context, builder, signature, arguments), pointer)
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, position), generate


@instruction
def load_word(typing_context: Any, array: Any, position: Any) -> Any:
    """Eight bytes from a flat position, aligned or not. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(array, position), generate


@instruction
def copy_bytes(typing_context: Any, array: Any, position: Any, address: Any, length: Any) -> Any:
    """From any address to a flat position. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = _address(context, builder, signature, arguments)
        cgutils.raw_memcpy(builder, target, builder.inttoptr(arguments[2], target.type), arguments[3], 1)
        return context.get_dummy_value()

    return numba.void(array, position, numba.intp, numba.intp), generate


@instruction
def fold_multiply(typing_context: Any, a: Any, b: Any) -> Any:
    """The two halves of a 128-bit product, combined by exclusive or."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, word = ir.IntType(128), ir.IntType(64)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.xor(builder.trunc(product, word), builder.trunc(builder.lshr(product, wide(64)), word))

    return numba.uint64(numba.uint64, numba.uint64), generate


@instruction
def count_bits(typing_context: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return numba.uint64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)
