import numpy as np
import pytest

from gpu_mte.backends import select_backend
from gpu_mte.backends.numpy import counting

N = 150_001
KEYS = {
    "whole range": lambda rng, ends: rng.integers(ends.min, ends.max, N, endpoint=True),
    "both ends": lambda rng, ends: rng.choice([ends.min, ends.min + 1, ends.max - 1, ends.max], N),
    "all equal": lambda rng, ends: np.full(N, -7),
    "rare outliers": lambda rng, ends: np.append(rng.integers(-3, 0, N), [ends.max, ends.min]),
    "clumps": lambda rng, ends: (rng.integers(0, 1200, N) << 20) + rng.integers(0, 50, N),
    "every magnitude": lambda rng, ends: rng.integers(0, ends.max, N) >> rng.integers(0, ends.bits, N),
    "falling": lambda rng, ends: -1000 * np.arange(N),
}


@pytest.mark.parametrize(("backend", "by_buckets"), [("numpy", False), ("numpy", True), ("numba", True)])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("draw", KEYS.values(), ids=KEYS)
def test_every_way_sorts(monkeypatch, draw, dtype, backend, by_buckets):
    monkeypatch.setattr(counting, "_partitioning_is_slow", lambda: by_buckets)
    monkeypatch.setattr(counting, "_PER_THREAD", 20_000)
    keys = draw(np.random.default_rng(0), np.iinfo(dtype)).astype(dtype)
    expected = np.sort(keys, kind="stable")
    np.testing.assert_array_equal(select_backend(backend, "host", 10**6, n_jobs=3).sort_integers(keys), expected)
