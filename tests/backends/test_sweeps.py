"""The primitives of the joint model, on every backend, against dense matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte.arrays import to_host
from gpu_mte.backends import select_backend
from gpu_mte.backends.types import JointRows


@pytest.mark.parametrize(
    ("n_rows", "sizes", "n_numbers", "n_folds", "n_columns", "has_weights"),
    [
        (1, [3], 0, 0, 1, False),
        (200, [], 2, 2, 1, True),
        (300, [4, 50, 9], 3, 5, 3, True),
        (300, [9000], 1, 2, 2, False),
        (40_000, [5, 7], 0, 3, 2, False),
    ],
)
def test_effect_sums(backend, n_rows, sizes, n_numbers, n_folds, n_columns, has_weights):
    engine, rng = select_backend(backend, "host", 10**9, n_jobs=2), np.random.default_rng(0)
    starts = np.cumsum([0, *sizes])
    slots = np.array([start + rng.integers(0, size, n_rows) for start, size in zip(starts, sizes, strict=False)])
    slots = slots.astype("int32").reshape(len(sizes), n_rows)
    numbers = rng.normal(size=(n_numbers, n_rows))
    weights = rng.random(n_rows) if has_weights else None
    folds = rng.integers(0, n_folds, n_rows).astype("uint8") if n_folds else None
    table = rng.normal(size=(n_folds + 1, n_columns, starts[-1] + n_numbers))
    intercepts = rng.normal(size=table.shape[:2])

    X = np.hstack([np.zeros((n_rows, starts[-1])), numbers.T])
    X[np.arange(n_rows), slots] = 1
    expected = []
    for model, effects in enumerate(table):
        counted = (1 if weights is None else weights) * (1 if folds is None else folds != model)
        expected.append((effects @ X.T + intercepts[model][:, None]) * counted @ X)

    rows = JointRows(slots, numbers, weights, folds)
    moved = JointRows(*(None if array is None else engine.asarray(array) for array in rows))
    sums = engine.effect_sums(moved, engine.asarray(table), engine.asarray(intercepts))
    assert_allclose(to_host(sums), expected, atol=1e-8)
    if backend == "numba":  # "auto" may switch between the two in the middle of a fit.
        assert_array_equal(sums, select_backend("numpy", "host", 0).effect_sums(rows, table, intercepts))


@pytest.mark.parametrize("shape", [(6,), (2, 6), (6, 3, 6)])
@pytest.mark.parametrize("n_links", [0, 40])
def test_linked_sums(backend, shape, n_links):
    engine, rng = select_backend(backend, "host", 10**9, n_jobs=2), np.random.default_rng(0)
    table, factors = rng.normal(size=shape), rng.random(n_links)
    sources, targets = (rng.integers(0, size, n_links).astype("int32") for size in (6, 11))
    expected = np.zeros((*shape[:-1], 11))
    for source, target, factor in zip(sources, targets, factors, strict=True):
        expected[..., target] += factor * table[..., source]

    sums = engine.linked_sums(*map(engine.asarray, (table, sources, targets, factors)), 11)
    assert_allclose(to_host(sums), expected, atol=1e-12)
