"""How loops are compiled, and the machine instructions that Numba does not expose."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpu_mte.arrays import Array

AHEAD = 24
"""How many rows ahead a loop asks for the table entry that it will need."""


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and keep the result on disk."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # If neither the install nor the home folder is writable, each process compiles for itself.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast("Callable[..., Any]", compiled)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper of kernels. Keep it in its callers' file: the disk cache watches only that one."""
    return cast("Callable[..., Any]", numba.njit(inline="always", error_model="numpy")(function))


def frozen(array: Array | None) -> Array:
    """A contiguous, read-only view, so that one compiled version serves every input. None stays None."""
    if array is None:
        return None
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], numba.intp)])


def _prefetch(typing_context: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        address = builder.bitcast(_address(context, builder, signature, arguments), pointer)
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, position), generate


def _load_word(typing_context: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(array, position), generate


def _fold_multiply(typing_context: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, word = ir.IntType(128), ir.IntType(64)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.xor(builder.trunc(product, word), builder.trunc(builder.lshr(product, wide(64)), word))

    return numba.uint64(numba.uint64, numba.uint64), generate


fold_multiply: Callable[[Any, Any], Any] = intrinsic(_fold_multiply)
"""The two halves of a 128-bit product, combined by exclusive or."""

prefetch: Callable[[Array, Any], None] = intrinsic(_prefetch)
"""Start loading the element at a flat position. Any position is safe."""

load_word: Callable[[Array, Any], Any] = intrinsic(_load_word)
"""Eight bytes from a flat position, aligned or not. The caller checks the bounds."""
