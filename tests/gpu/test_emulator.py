"""The emulator computes what CUDA defines, reports planted faults, and counts what it is asked to do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import emulator
from tests.doubles import recording
from tests.emulator.kernels import KernelError

on_the_emulator = pytest.mark.skipif(not emulator.running, reason="only the emulator can be asked this")

WORDS = np.random.default_rng(0).integers(9, size=64, dtype="int32")
WARPS = WORDS.reshape(2, 32)
LANE_BITS = 1 << np.arange(32)


def run(cupy, body, words=WORDS):
    """What one block makes of `out`, where `i` is a thread's number and `x` its word."""
    code = f"""extern "C" __global__ void test(const int* in, int* out) {{
        extern __shared__ int shared[];
        const unsigned all = -1;
        int i = threadIdx.x, x = in[i];
        {body};
    }}"""
    # Arrays from a pool have no guard pages between them.
    with cupy.cuda.using_allocator(lambda n_bytes: cupy.cuda.MemoryPointer(cupy.cuda.Memory(n_bytes), 0)):
        words, out = cupy.asarray(words), cupy.zeros(64, dtype="int32")
    cupy.RawKernel(code, "test")((1,), (64,), (words, out), shared_mem=256)
    return out.get()


def in_every_lane(by_warp):
    return by_warp.repeat(32)


CASES = {
    "out[i] = __shfl_sync(all, x, 3, 8)": WORDS[3::8].repeat(8),
    "out[i] = __shfl_xor_sync(all, x, 5)": WORDS[np.arange(64) ^ 5],
    "out[i] = __shfl_up_sync(all, x, 2)": np.hstack([WARPS[:, :2], WARPS[:, :-2]]),
    "out[i] = __shfl_down_sync(all, x, 2)": np.hstack([WARPS[:, 2:], WARPS[:, -2:]]),
    "out[i] = __ballot_sync(all, x > 4)": in_every_lane((WARPS > 4) @ LANE_BITS),
    "out[i] = __any_sync(all, i == 40) + 2 * __all_sync(all, i != 40)": in_every_lane(np.array([2, 1])),
    "out[i] = __syncthreads_count(x > 4)": np.full(64, (WORDS > 4).sum()),
    "shared[i] = x; __syncthreads(); out[i] = shared[63 - i]": WORDS[::-1],
    "atomicAdd(out + x, i)": np.bincount(WORDS, np.arange(64), 64),
    "int4 v = __ldcs((const int4*)in + i / 4); __stcs(out + i, v.x + v.w)": (WORDS[::4] + WORDS[3::4]).repeat(4),
    "if (i < 32) __stcg((int2*)out + i, __ldg((const int2*)in + 31 - i))": WORDS.reshape(32, 2)[::-1],
}


@pytest.mark.parametrize("body", CASES)
def test_warps_blocks_and_wide_loads(cupy, body):
    """On a GPU this checks the expected values."""
    assert_array_equal(run(cupy, body), CASES[body].ravel().astype("int64").astype("int32"))


def test_functions_that_cuda_builds_from_single_instructions(cupy):
    x = np.geomspace(1e-30, 50, 300)
    for dtype, rtol in (("float64", 1e-14), ("float32", 1e-5)):
        logarithms = cupy.log(cupy.asarray(x, dtype))
        assert_allclose(logarithms.get(), np.log(x), rtol=rtol)
        assert_allclose(cupy.exp(logarithms).get(), np.exp(logarithms.get()), rtol=rtol)


@on_the_emulator
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i + 1] = out[i - 1]", "outside its arrays"),
        ("shared[i + 1] = x", "outside its arrays"),
        ("out[i] = ((const int4*)(in + 1))->x + ((const int4*)(in + 1))->w * ((const int4*)(in + 1))->y", "misaligned"),
        ("if (i % 2) __syncthreads(); else out[i] = __ballot_sync(all, x)", "wait for each other forever"),
        ("out[i] = __ballot_sync(1, x)", "outside the mask"),
    ],
)
def test_planted_faults_are_reported(cupy, body, message):
    with pytest.raises(KernelError, match=message):
        run(cupy, body)


@on_the_emulator
def test_a_freed_array_cannot_be_read(cupy):
    buffer = cupy.cuda.Memory(256)
    stale = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buffer.ptr, 256, None), 0)
    words = cupy.ndarray(64, "int32", stale)
    run(cupy, "out[i] = x", words)
    del buffer
    with pytest.raises(KernelError, match="freed array"):
        run(cupy, "out[i] = x", words)


@on_the_emulator
def test_planted_races_give_wrong_values(cupy):
    without_a_barrier = run(cupy, "shared[i] = x; __syncwarp(); out[i] = shared[63 - i]")
    assert (without_a_barrier != WORDS[::-1]).any()
    lost_updates = run(cupy, "atomicExch(out, out[0] + 1)")
    assert 0 < lost_updates[0] < 64


@on_the_emulator
def test_the_ledger_sees_launches_copies_and_waits(cupy):
    array = cupy.arange(1000)
    with recording() as ledger:
        total = (array * 2).sum()
        assert (ledger.copies, ledger.synchronisations) == ([], 0)
        assert (int(total), len(array.get())) == (999_000, 1000)
    assert (ledger.copies, ledger.synchronisations) == ([1, 1000], 2)
    assert [launch.n_bytes for launch in ledger.launches] == [16_000, 8008]


def test_the_products_and_sorts_that_numpy_stands_in_for(cupy):
    a, b = np.arange(12.0).reshape(4, 3) % 5, np.arange(6.0).reshape(3, 2)
    for order in "CF":
        assert_array_equal((cupy.asarray(a, order=order) @ cupy.asarray(b, order=order)).get(), a @ b)
    assert_array_equal(cupy.sort(cupy.asarray(a)).get(), np.sort(a))
    assert_array_equal(cupy.lexsort(cupy.asarray(a)).get(), np.lexsort(a))
