"""The paths that only large input takes, on several threads."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Expanding, TargetEncoder
from gpu_mte.backends import FIRST, UNKNOWN, Backend
from gpu_mte.backends.numba import NumbaBackend, strings
from gpu_mte.backends.numpy import keys as numpy_keys

N_ROWS = 300_000

KINDS = {
    "dense": lambda ids: ids - 7,
    "dense with an outlier": lambda ids: np.where(np.arange(len(ids)) == 1, 2**40, ids),
    "multiples of 2**32": lambda ids: ids << 32,
    "all in one of numpy's buckets": lambda ids: (
        ids * np.uint64(pow(int(numpy_keys._MULTIPLIER), -1, 2**64)).view(np.int64)
    ),
    "sparse int32": lambda ids: (ids * 2001).astype("int32"),
    "short": lambda ids: pa.array(ids).cast(pa.large_string()),
    "long shared prefix": lambda ids: pc.utf8_lpad(KINDS["short"](ids), 41, "x"),
    "long, no shared prefix": lambda ids: pc.utf8_reverse(KINDS["long shared prefix"](ids)),
    "one row lacks the prefix": lambda ids: pc.if_else(
        np.arange(len(ids)) == len(ids) - 2,
        pc.utf8_lpad(KINDS["short"](ids), 41, "y"),
        KINDS["long shared prefix"](ids),
    ),
    "mixed lengths": lambda ids: pa.array(ids * 37).cast(pa.large_string()),
}


@pytest.mark.parametrize("levels", [50, 20_000, 500_000])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("make_backend", "thread_counts"), [(Backend, [2]), (NumbaBackend, [1, 3, 16])])
def test_keys(make_backend, thread_counts, kind, levels):
    keys = KINDS[kind]((levels * np.random.default_rng(0).random(N_ROWS) ** 3).astype(np.int64))
    for backend in map(make_backend, thread_counts):
        codes, distinct = backend.factorize(keys)
        assert pa.array(distinct.take(codes - FIRST)).equals(pa.array(keys).cast(pa.array(distinct).type))
        assert len(distinct) == len(pc.unique(keys))
    half = len(distinct) // 2
    assert np.array_equal(backend.index(distinct[:half]).find(keys), np.where(codes < FIRST + half, codes, UNKNOWN))


def test_strings_whose_hashes_collide_stay_apart(monkeypatch):
    real = strings.fingerprints

    def weak_at_first(values, seed, threads):
        words, all_short = real(values, seed, threads)
        return (np.full_like(words, -1) if seed == 0 else words), all_short

    monkeypatch.setattr(strings, "fingerprints", weak_at_first)
    keys = ["a long key, first", "another long key!", "a longer key, first"]
    encoder = TargetEncoder(smooth=0, prior=0, backend="numba")
    assert list(encoder.fit(keys, [1.0, 2, 3]).transform(keys).ravel()) == [1, 2, 3]
    assert list(encoder.fit(keys[:1], [1.0]).transform(keys).ravel()) == [1, 0, 0]


@pytest.mark.parametrize("params", [{}, {"stats": "std", "crosses": [(0, 1)]}, {"cv": Expanding(), "shuffle": False}])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_results_do_not_depend_on_the_threads(params, n_classes):
    rng = np.random.default_rng(0)
    keys = ([40, 200_000] * rng.random((N_ROWS, 2)) ** 3).astype(np.int64) << [0, 33]
    y = rng.normal(keys[:, 0] % 3 + (keys[:, 1] >> 33) % 2)
    y, weights = np.digitize(y, [1, 2]) if n_classes else y, rng.integers(0, 3, N_ROWS)
    expected = TargetEncoder(backend="numpy", n_jobs=1, **params).fit_transform(keys, y, sample_weight=weights)
    for n_jobs in (1, 2, 16):
        encoder = TargetEncoder(backend="numba", n_jobs=n_jobs, **params)
        assert_allclose(encoder.fit_transform(keys, y, sample_weight=weights), expected, rtol=1e-7, atol=1e-9)
