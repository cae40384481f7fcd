"""The kernels as NVIDIA's compiler sees them, and the paths that only the GPU backends have."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpu_mte.backends import FIRST, select_backend
from tests.doubles import recording

KEY_TYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"]
BUILDS = [(file, item) for file in ("keys.cu", "folds.cu", "counting.cu") for item in KEY_TYPES]
BUILDS += [
    ("sums.cu", "int32"),
    ("sums.cu", "float64"),
    ("effects.cu", "int64"),
    ("time.cu", "int64"),
    ("time.cu", "float64"),
]
BUILDS += [("smoothing.cu", "float32"), ("smoothing.cu", "float64")]
# `make test` compiles each file once, for the oldest GPU: Kaggle's P100. They do not differ by integer type.
TARGETS = [(*build, 60) for build in dict(BUILDS).items()]
TARGETS += [pytest.param(*build, 90, marks=pytest.mark.slow) for build in BUILDS]
TARGETS += [pytest.param(*build, sm, marks=pytest.mark.slow) for build in dict(BUILDS).items() for sm in (75, 120)]


def compile_for_gpu(source, sm):
    """The compiler's log, and the machine code. The emulator stops short of that, at PTX."""
    from cupy_backends.cuda.libs import nvrtc

    if sm not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()[0]} does not compile for sm_{sm}")
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{sm}", "-ftz=true", "--std=c++17"])  # As CuPy passes them.
        return nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize(("file", "item", "sm"), TARGETS)
def test_kernels_compile_without_a_warning(cupy, file, item, sm):
    from gpu_mte.backends.cuda.launch import source

    log, machine_code = compile_for_gpu(source(file, item), sm)
    assert [line for line in log.splitlines() if "Architectures prior to" not in line] == []
    kernels = re.findall(r"^KERNEL (\w+)", source(file, item), re.MULTILINE)
    assert kernels
    assert all(f".text.{kernel}\0".encode() in machine_code for kernel in kernels)


def test_every_kernel_file_is_compiled():
    package = Path(importlib.util.find_spec("gpu_mte").origin).parent
    assert {path.name for path in package.rglob("*.cu")} == {file for file, _ in BUILDS}


@pytest.mark.parametrize("room", [1, 2, 64, 998, 999, 1000])
def test_hash_table_grows_until_every_key_fits(cupy, monkeypatch, room):
    from gpu_mte.backends.cuda import keys

    monkeypatch.setattr(keys, "FIRST_ROOM", room)
    ids = np.random.default_rng(room).permutation(np.arange(5000) % 1000) << 32
    codes, distinct = select_backend("cupy", "cupy", 1).factorize(cupy.asarray(ids))
    assert len(distinct) == 1000
    assert_array_equal(distinct.get()[codes.get() - FIRST], ids)


@pytest.mark.parametrize("step", [2**16, 2**32, 2**48, 10**9 * 2**6])
def test_ids_that_share_their_first_slot_spread_evenly(cupy, step):
    from gpu_mte.backends.cuda.keys import HashIndex

    is_vacant = HashIndex(cupy.arange(2**14) * step)._slots.get() == 0
    assert np.diff(np.flatnonzero(is_vacant)).max() < 80  # Random keys give about 15 at this load.


def test_sparse_ids_take_little_memory(cupy):
    with recording(largest_allocation=1000):
        engine = select_backend("cupy", "cupy", 3)
        codes, distinct = engine.factorize(cupy.asarray([0, 30_000_000, -5]))
        assert engine.index(distinct).find(distinct).tolist() == [2, 3, 4]
    assert distinct[codes - FIRST].tolist() == [0, 30_000_000, -5]
