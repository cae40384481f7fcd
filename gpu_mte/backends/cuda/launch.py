"""Compiling and launching the kernels in the `.cu` files beside this one."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import types
from gpu_mte.backends.numpy import smoothing
from gpu_mte.backends.types import Response

WARP_THREADS = 32
BLOCK_THREADS = 512
BLOCKS_PER_PROCESSOR = 4
STAGED_WORDS = 4096
"""8-byte words of shared memory per block: 32 KB, which every GPU grants without being asked."""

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

_FROM_TYPES = ("UNKNOWN", "FIRST", "MAX_FOLDS", "SIZE_BINS", "SIZE_BIN_SHIFT", "SIZE_BIN_ZERO")
_CONSTANTS = {name: getattr(types, name) for name in _FROM_TYPES} | {
    "BLOCK_THREADS": BLOCK_THREADS,
    "STAGED_WORDS": STAGED_WORDS,
    "LOG_GRID_START": float(smoothing.LOG_GRID[0]),
    "LOG_GRID_STEP": float(smoothing.LOG_GRID[1] - smoothing.LOG_GRID[0]),
    "N_CANDIDATES": len(smoothing.LOG_GRID),
    "NEWTON_STEPS": smoothing.NEWTON_STEPS,
    "STRONGEST_SHARE": smoothing.STRONGEST_SHARE,
}


def source(file: str, item: str) -> str:
    """The whole translation unit of a kernel file, with `Item` standing for the dtype named `item`."""
    lines = [f"#define {name} ({value})" for name, value in _CONSTANTS.items()]
    return "\n".join([*lines, f"typedef {C_TYPES[item]} Item;", _expanded("common.cuh"), _expanded(file)])


def _expanded(file: str) -> str:
    """Headers are pasted in, since CuPy's cache of compiled kernels would not notice a change to one."""
    text = files(__package__).joinpath(file).read_text("utf-8")
    return re.sub(r'^#include "(.+)"$', lambda include: _expanded(include[1]), text, flags=re.MULTILINE)


def launch(
    file: str, kernel: str, n_items: int, *arguments: Array | int | None, item: Any = "int64", by_block: bool = False
) -> None:
    """Queue a kernel on the current stream, with a thread for each of `n_items` or enough to fill the device.

    `by_block` gives each item a block. A kernel sees only an array's address, so arrays must come from `packed` or
    be newly allocated.
    """
    if not n_items:
        return
    n_items, n_processors = int(n_items), _count_processors(cupy.cuda.Device().id)
    # With few items, smaller blocks still reach every multiprocessor.
    n_warps = max(1, n_items // (n_processors * WARP_THREADS))
    n_threads = BLOCK_THREADS if by_block else min(n_warps * WARP_THREADS, BLOCK_THREADS)
    n_blocks = min(n_items if by_block else -(-n_items // n_threads), n_processors * BLOCKS_PER_PROCESSOR)
    # CuPy passes a scalar's bytes unchecked, so each is made 8 wide. Zero is also the null pointer.
    words = tuple(value if isinstance(value, cupy.ndarray) else np.int64(value or 0) for value in arguments)
    _kernel(file, kernel, np.dtype(item).name)((n_blocks,), (n_threads,), words)


def packed(array: Array | None, dtype: Any = None) -> Array:
    """The array on the current device, contiguous and of `dtype`, copied only if need be; or None.

    Booleans come back as bytes.
    """
    if array is None:
        return None
    array = cupy.asarray(array, dtype=dtype, order="C")
    return array.view("uint8") if array.dtype == bool else array


def packed_response(response: Response) -> tuple[Array, Array, Array, int]:
    """The fields of the kernels' `Response`."""
    values, weights, n_classes = response
    numbers, labels = (packed(values, "float64"), None) if values.dtype.kind == "f" else (None, packed(values, "int32"))
    return numbers, labels, packed(weights, "float64"), n_classes


@cache
def _count_processors(device: int) -> int:
    """Kept, because CuPy asks the driver for every attribute each time."""
    return int(cupy.cuda.Device().attributes["MultiProcessorCount"])


@cache
def _kernel(file: str, kernel: str, item: str) -> Any:
    """The file's other kernels become unused functions, so that a job compiles only what it launches."""
    code = re.sub(rf"^KERNEL (?!{kernel}\()", "__device__ inline void ", source(file, item), flags=re.MULTILINE)
    return cupy.RawModule(code=code).get_function(kernel)
