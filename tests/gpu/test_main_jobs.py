"""The jobs that users bring to a GPU, against the numpy backend, with the allocator that importing cuDF leaves."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import gpu_jobs
from gpu_mte import TargetEncoder
from gpu_mte.arrays import to_host


class CountingAllocator:
    """Like RMM's, it asks the driver for every array, and gives CuPy memory that CuPy does not own."""

    def __init__(self, cuda):
        self._cuda, self.held_bytes = cuda, 0

    def __call__(self, n_bytes):
        owner = _Buffer(self, self._cuda.Memory(n_bytes))
        return self._cuda.MemoryPointer(self._cuda.UnownedMemory(owner.memory.ptr, n_bytes, owner, device_id=0), 0)


class _Buffer:
    def __init__(self, allocator, memory):
        self.allocator, self.memory = allocator, memory
        allocator.held_bytes += memory.size

    def __del__(self):
        self.allocator.held_bytes -= self.memory.size


@pytest.fixture
def allocator(cupy):
    with cupy.cuda.using_allocator(allocator := CountingAllocator(cupy.cuda)):
        yield allocator


@pytest.mark.parametrize("job", [name for name in gpu_jobs.JOBS if name != "crosses"])
def test_each_job_of_the_benchmark(cupy, allocator, job):
    inputs, run = gpu_jobs.JOBS[job].make(20_001, 500), gpu_jobs.JOBS[job].run
    actual = run(*(gpu_jobs.Job.place(part, cupy) for part in inputs), backend="cupy")
    assert_allclose(np.asarray(to_host(actual)), np.asarray(run(*inputs, backend="numpy")), rtol=1e-6, atol=1e-12)


def test_several_keys_outlive_their_fit_and_leave_no_memory_behind(cupy, allocator):
    """A pool made for one call frees the fitted tables in CuPy 14.0, and never frees its blocks in later versions."""
    X, y = gpu_jobs.columns_and_flags(20_001, 0)
    X = X[:, [3, 9, 20]]
    encoder, reference = (TargetEncoder(crosses=[(0, 1), (1, 2)], backend=name) for name in ("cupy", "numpy"))
    assert_allclose(encoder.fit_transform(cupy.asarray(X), cupy.asarray(y)).get(), reference.fit_transform(X, y), 1e-6)
    for rows in (X[:5000], X[5000:] + 1):
        gc.collect()
        assert_allclose(encoder.transform(cupy.asarray(rows)).get(), reference.transform(rows), rtol=1e-6)
    assert allocator.held_bytes > 0
    del encoder
    gc.collect()
    assert allocator.held_bytes < 1000
