"""A stand-in for `cupy.RawModule`: builds CUDA source as host C++, and checks each launch's arguments.

CuPy hands a kernel raw bytes, so a wrong dtype or a strided array gives silent garbage on a GPU.
"""

import atexit
import ctypes
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.doubles import ledger
from tests.doubles.device_array import ndarray
from tests.doubles.signatures import DECLARED, like, like_class

COMPILER = shutil.which("g++")
SANITIZERS = os.environ.get("GPU_MTE_TEST_SANITIZERS", "")

_launched = set()
if SANITIZERS:
    atexit.register(lambda: print("Kernels launched:", *_launched))

_HERE = Path(__file__).parent
_DTYPES = {
    "signed char": "int8",
    "short": "int16",
    "int": "int32",
    "long long": "int64",
    "unsigned char": "uint8",
    "unsigned short": "uint16",
    "unsigned int": "uint32",
    "unsigned long long": "uint64",
    "float": "float32",
    "double": "float64",
}
# (blocks, threads a block, threads a warp) changes from launch to launch, so that races end differently as they do on
# a GPU. Lanes meet at a barrier, which is slow here, so a launch over many values gets warps of one thread.
GRIDS = itertools.cycle([(1, 2, 1), (2, 2, 1), (1, 3, 1), (3, 1, 1), (2, 2, 2), (2, 3, 1), (2, 1, 1)])
MOST_VALUES_FOR_WARPS = 5000


@like_class("cupy.RawModule")
class RawModule:
    def __init__(self, code):
        aliases = {alias: type for type, alias in re.findall(r"typedef ([\w ]+) (\w+);", code)}
        self._parameters, entries = {}, []
        for name, parameters in re.findall(r"^KERNEL (\w+)\((.*?)\)", code, re.MULTILINE | re.DOTALL):
            types = [re.sub(r"const |\w+$", "", part.strip()).strip() for part in parameters.split(",")]
            self._parameters[name] = [
                (_DTYPES[aliases.get(type.rstrip("*"), type.rstrip("*"))], type.endswith("*")) for type in types
            ]
            arguments = ", ".join(f"({type})words[{number}]" for number, type in enumerate(types))
            entries.append(f'extern "C" void enter_{name}(long long* words) {{ {name}({arguments}); }}')
        code = re.sub(r"__shared__ (\w+) (\w+)\[(.+)\]", r"\1* \2 = (\1*)shared_memory(sizeof(\1) * (\3))", code)
        self._library = _build("\n".join([(_HERE / "host_cuda.h").read_text(), code, *entries]))

    def get_function(self, name):
        entry, parameters = getattr(self._library, f"enter_{name}"), self._parameters[name]

        @like("cupy.RawKernel.__call__")
        def launch(self, grid, block, args):
            if not (type(grid) is type(block) is type(args) is tuple and grid[0] > 0 and 0 < block[0] <= 1024):
                raise ValueError(f"Invalid launch of {name}: grid {grid}, block {block}")
            ledger.note_call(name)
            _launched.add(name)
            words = [_word(name, value, *parameter) for value, parameter in zip(args, parameters, strict=True)]
            n_blocks, n_threads, warp_size = next(GRIDS)
            if any(value.size > MOST_VALUES_FOR_WARPS for value in args):
                warp_size = 1
            self._library.run_grid(entry, (ctypes.c_int64 * len(words))(*words), n_blocks, n_threads, warp_size)

        return launch.__get__(self)


DECLARED.add("cupy.RawKernel.__call__")


def _word(kernel, value, dtype, is_pointer):
    if is_pointer and isinstance(value, ndarray):
        if value.dtype != dtype or not value.flags.c_contiguous:
            raise TypeError(f"{kernel} needs contiguous {dtype}, got {value.dtype} with strides {value.strides}")
        return value._memory.ctypes.data
    if type(value) is not np.int64 or (value != 0 if is_pointer else dtype != "int64"):
        raise TypeError(f"{kernel} needs {dtype}{'*' * is_pointer}, got {value!r}")
    return int(value)


def _build(source):
    flags = ["-std=c++17", "-O1", "-g", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing"]
    if SANITIZERS:
        flags += [f"-fsanitize={SANITIZERS}", "-fno-sanitize-recover=all"]
    cache = _HERE / "__pycache__"
    library = cache / f"kernels-{hashlib.sha256(repr((source, flags)).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(exist_ok=True)
        # The compiler is not what a sanitizer is there to watch.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, library.name)
            command = [COMPILER, *flags, "-x", "c++", "-", "-o", built]
            subprocess.run(command, input=source, text=True, check=True, env=environment)
            built.replace(library)  # Test workers may race to build the same file.
    return ctypes.CDLL(str(library))
