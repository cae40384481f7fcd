"""Building kernels with gcc, and launching them."""

import ctypes
import hashlib
import math
import os
import subprocess
from functools import cache, cached_property
from pathlib import Path

from tests.emulator import ledger, ptx
from tests.emulator.memory import memory

_HERE = Path(__file__).parent
_GCC = ["gcc", "-w", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
_FAULTS = [
    None,
    "touched memory outside its arrays, or a freed array",
    "used a misaligned address",
    "has lanes that wait for each other forever",
    "has a lane that is outside the mask of its own warp operation",
    "trapped, or failed an assertion",
]
"""In the order of the enum in scheduler.h."""


class KernelError(RuntimeError):
    """What a GPU would report as an error, or answer with garbage or a hang."""


class Kernel:
    def __init__(self, module, name):
        self._module, self.name = module, name
        self.most_dynamic_bytes = 48 * 1024

    @cached_property
    def _library(self):
        path = _build(self._module + self.name, lambda: ptx.translate(self._module, self.name), "-O1")
        return ctypes.CDLL(path)

    def launch(self, grid, block, dynamic_bytes, parameters):
        if 0 in (*grid, *block) or math.prod(block) > 1024 or max(grid[1:]) > 65_535:
            raise KernelError(f"{self.name} cannot run on a grid of {grid} blocks of {block} threads.")
        if dynamic_bytes > self.most_dynamic_bytes:
            raise KernelError(f"{self.name} asks for {dynamic_bytes} bytes of shared memory without opting in.")
        shapes, needs_fibers = (ctypes.c_uint * 6)(*grid, *block), self._constant("needs_fibers")
        fault = scheduler().run_grid(
            self._library.kernel, needs_fibers, shapes, dynamic_bytes, ctypes.c_void_p(parameters)
        )
        if fault:
            raise KernelError(f"{self.name} {_FAULTS[fault]}.")
        n_blocks, n_bytes = math.prod(grid), ctypes.c_uint64.in_dll(scheduler(), "traffic").value
        # A parameter starts with an address if it is a pointer, or CuPy's struct for an array.
        words = (ctypes.POINTER(ctypes.c_int64) * self._constant("n_parameters")).from_address(parameters)
        array_bytes = tuple(memory.size_around(parameter[0]) for parameter in words)
        is_cubs = n_blocks == 1 and self._reduced_a_contiguous_array(words, math.prod(block), n_bytes)
        ledger.note_launch(self.name, None if is_cubs else n_blocks, n_bytes, array_bytes)

    def _constant(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def _reduced_a_contiguous_array(self, words, n_threads, n_bytes):
        """To a single value. On a GPU, CuPy gives that to CUB, which spreads it over all multiprocessors."""
        is_one_dimensional = self._constant("first_parameter_bytes") == 32
        if not (self.name.startswith("cupy_") and is_one_dimensional and len(words) > 1):
            return False
        (_, size, _, stride), (_, n_results) = words[0][:4], words[1][:2]
        return n_results == 1 and size > n_threads and size * stride <= n_bytes


@cache
def scheduler():
    """It keeps the GIL, since it can run only one grid at a time."""
    return ctypes.PyDLL(_build("", (_HERE / "scheduler.c").read_text, "-O2"), ctypes.RTLD_GLOBAL)


@cache
def _translator_source():
    return "".join((_HERE / name).read_text() for name in ("instructions.py", "ptx.py", "scheduler.c", "scheduler.h"))


def _build(key, make_source, optimization):
    """The path of a shared library, which is kept beside CuPy's own compiled kernels."""
    digest = hashlib.sha1(repr((_translator_source(), _GCC, optimization, key)).encode()).hexdigest()
    library = Path(os.environ["CUPY_CACHE_DIR"], f"{digest}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # Test workers may race to build the same file.
        command = [*_GCC, optimization, "-pipe", f"-I{_HERE}", "-xc", "-", "-o", unfinished, "-lm"]
        subprocess.run(command, input=make_source(), text=True, check=True)
        unfinished.replace(library)
    return str(library)
