"""Compiling and launching the kernels in the `.cu` files beside this one."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import protocol

BLOCK_THREADS = 512
BLOCKS_PER_PROCESSOR = 4
STAGED_WORDS = 4096
"""float64 words of shared memory per block: 32 KB, which every GPU grants without being asked."""

C_TYPES = {
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "float32": "float",
    "float64": "double",
}

_CONSTANTS = ("UNKNOWN", "FIRST", "MAX_FOLDS", "SIZE_BINS", "SIZE_BIN_SHIFT", "SIZE_BIN_ZERO")


def source(file: str, item: str) -> str:
    """The whole translation unit of a kernel file, with `Item` standing for the dtype named `item`."""
    constants = {name: getattr(protocol, name) for name in _CONSTANTS}
    constants |= {"BLOCK_THREADS": BLOCK_THREADS, "STAGED_WORDS": STAGED_WORDS}
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    lines.append(f"typedef {C_TYPES[item]} Item;")
    lines += [files(__package__).joinpath(name).read_text("utf-8") for name in ("common.cuh", file)]
    return "\n".join(lines)


def launch(file: str, kernel: str, n_items: int, *arguments: Array | int | None, item: Any = "int64") -> None:
    """Queue a kernel on the current stream, with enough threads for `n_items` or to fill the device.

    A kernel sees only an array's address, so arrays must come from `packed` or be newly allocated.
    """
    if not n_items:
        return
    most_blocks = cupy.cuda.Device().attributes["MultiProcessorCount"] * BLOCKS_PER_PROCESSOR
    n_blocks = min(-(-int(n_items) // BLOCK_THREADS), most_blocks)
    # CuPy passes a scalar's bytes unchecked, so each is made 8 wide. Zero is also the null pointer.
    words = tuple(value if isinstance(value, cupy.ndarray) else np.int64(value or 0) for value in arguments)
    _kernel(file, kernel, np.dtype(item).name)((n_blocks,), (BLOCK_THREADS,), words)


def packed(array: Array | None, dtype: Any = None) -> Array:
    """The array on the current device, contiguous and of `dtype`, copied only if need be; or None."""
    return None if array is None else cupy.asarray(array, dtype=dtype, order="C")


@cache
def _kernel(file: str, kernel: str, item: str) -> Any:
    return _module(file, item).get_function(kernel)


@cache
def _module(file: str, item: str) -> Any:
    return cupy.RawModule(code=source(file, item))
