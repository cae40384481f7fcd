"""The short cuts for int32 tables of counts, against plain arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte.backends import Response, select_backend


@pytest.fixture(params=["numpy", "numba"])
def engine(request):
    return select_backend(request.param, "host", 10**6, n_jobs=3)


@pytest.mark.parametrize(("size", "n_folds", "width"), [(140_000, 5, 1), (5000, 2, 1), (300, 5, 3), (300, 3, 10)])
def test_other_folds_and_their_profile(engine, size, n_folds, width):
    rng = np.random.default_rng(0)
    n = rng.poisson(20 * rng.random((size, 1, 1)) ** 4, (size, n_folds, 1))
    n[7] += 2**28
    sums = np.concatenate([n, rng.binomial(n, 0.3, (size, n_folds, width))], axis=2).astype(np.int32)
    totals, centre = sums.sum(axis=1), rng.random((n_folds, width))
    others = totals[:, None] - sums
    found_totals, profile = engine.sum_others_and_profile(sums, centre)
    assert_array_equal(sums, others)
    assert_array_equal(found_totals, totals)
    n = others[..., :1].astype(float)
    terms = np.concatenate([n > 0, n, (others[..., 1:] - n * centre) ** 2 / n.clip(1)], axis=2)
    assert_allclose(profile.sum(axis=1), terms.sum(axis=0), rtol=1e-9)
    for fold, by_bin in enumerate(profile):
        for count in by_bin[(by_bin[:, 0] > 0) & (by_bin[:, 1] < 64 * by_bin[:, 0])]:  # Small sizes have a bin each.
            assert_allclose(count, terms[n[:, fold, 0] == count[1] / count[0], fold].sum(axis=0), rtol=1e-9)


@pytest.mark.parametrize(("left_size", "right_size"), [(5, 7), (600, 600), (5000, 4001), (40_000, 40_000)])
@pytest.mark.parametrize("n_rows", [200_000, 600_000])
def test_pairs_get_one_code_each(engine, n_rows, left_size, right_size):
    rng = np.random.default_rng(0)
    left, right = (rng.integers(1, size, n_rows, dtype=np.int32) for size in (left_size, right_size))
    codes, pairs = engine.factorize_pairs(left, right, left_size, right_size)
    assert_array_equal(pairs[codes - 2], left * right_size + right)
    assert len(pairs) == len(np.unique(left * right_size + right))


@pytest.mark.parametrize("size", [4, 200_000])
@pytest.mark.parametrize("n_rows", [40, 200_000, 600_000])
def test_counts_of_a_binary_target(engine, n_rows, size):
    """The sizes reach a table for each thread, and one for all rows."""
    rng = np.random.default_rng(0)
    codes = (size * rng.random(n_rows) ** 4).astype("int32")
    folds, labels = (rng.integers(stop, size=n_rows, dtype="uint8") for stop in (3, 2))
    expected = [np.bincount(codes * 3 + folds, weights, 3 * size) for weights in (None, labels)]
    assert_array_equal(engine.group_sums(codes, size, folds, 3, Response(labels), True).reshape(-1, 2).T, expected)
