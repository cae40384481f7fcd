"""Copying the text out of an array of Python objects, through Python's own C interface."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, kernel_with_lock, prefetch
from gpu_mte.backends.threads import blocks

_NO_TEXT = -1


def read_strings(objects: Array) -> tuple[pa.Array, Array]:
    """The strings, and flags for the objects that hold no valid text, which are null among them."""
    offsets, is_other = np.zeros(len(objects) + 1, dtype=np.int64), np.empty(len(objects), dtype=bool)
    data, n_used = np.empty(0, dtype=np.uint8), 0
    for rows in blocks(len(objects), 2**15):  # Other threads get Python's lock between blocks.
        block, lengths, before, row = objects[rows], offsets[1:][rows], n_used, 0
        while row < len(block):
            row, n_used = _copy(block.ctypes.data, block.strides[0], row, lengths, data, n_used)
            if row < len(block):
                # Pages that are never written cost nothing, so there is room for the rest to be longer.
                expected = n_used * len(objects) // (rows.start + row + 1) if rows.start else 0
                data = _enlarged(data[:n_used], max(2 * len(data), expected * 5 // 4, 2**20) + int(lengths[row]))
        np.equal(lengths, _NO_TEXT, out=is_other[rows])
        lengths += is_other[rows]
        lengths[0] += before
        lengths.cumsum(out=lengths)
    buffers = np.packbits(~is_other, bitorder="little"), offsets, data[:n_used]
    return pa.Array.from_buffers(pa.large_string(), len(objects), list(map(pa.py_buffer, buffers))), is_other


def _enlarged(data: Array, size: int) -> Array:
    larger = np.empty(size, dtype=np.uint8)
    larger[: len(data)] = data
    return larger


def _read_address(typing_context: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], cgutils.intp_t.as_pointer()), align=1)

    return numba.intp(numba.intp), generate


def _find_text(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        is_text, text, length = python.string_as_string_and_size(builder.inttoptr(arguments[0], python.pyobj))
        with cgutils.if_unlikely(builder, builder.not_(is_text)):
            python.err_clear()
        return context.make_tuple(builder, signature.return_type, [builder.ptrtoint(text, cgutils.intp_t), length])

    return numba.types.UniTuple(numba.intp, 2)(numba.intp), generate


def _copy_bytes(typing_context: Any, target: Any, source: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return numba.void(numba.intp, numba.intp, numba.intp), generate


_address_at: Callable[[int], int] = intrinsic(_read_address)
_text_of: Callable[[int], tuple[int, int]] = intrinsic(_find_text)
"""The address and length of an object's UTF-8. The address is 0 if it has none."""
_memcpy: Callable[[int, int, int], None] = intrinsic(_copy_bytes)


@kernel_with_lock
def _copy(first: int, stride: int, start: int, lengths: Array, data: Array, n_used: int) -> tuple[int, int]:
    """Stops at the row that `data` has no room for. Returns that row, and how many bytes are then in use."""
    base, last_other = int(np.intp(data.ctypes.data)), 0
    for row in range(start, len(lengths)):
        if row + AHEAD < len(lengths):
            ahead = _address_at(first + (row + AHEAD) * stride) - base
            prefetch(data, ahead)
            prefetch(data, ahead + 63)
        address = _address_at(first + row * stride)
        lengths[row] = _NO_TEXT
        if address == 0 or address == last_other:  # Gaps are mostly one object, and each refusal is slow.
            continue
        text, length = _text_of(address)
        if not text:
            last_other = address
            continue
        lengths[row] = length
        if n_used + length > len(data):
            return row, n_used
        _memcpy(base + n_used, text, length)
        n_used += length
    return len(lengths), n_used
