"""Quantiles of the rows so far, against `numpy.quantile` over repeated rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpu_mte.arrays import to_host
from gpu_mte.backends import Response, Window, select_backend

LEVELS = (0.0, 0.3, 0.5, 1.0)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("is_delayed", [False, True])
def test_running_quantiles(backend, is_delayed, is_weighted):
    engine, rng = select_backend(backend, "host", 0), np.random.default_rng(0)
    n_rows = 20_000 if backend == "numba" else 400  # The compiled loop takes several blocks.
    codes, readers = (60 * rng.random((2, n_rows)) ** 3).astype("int32")
    values, weights = (
        rng.normal(size=n_rows).round(2),
        rng.integers(3, size=n_rows) if is_weighted else np.ones(n_rows, int),
    )
    before = np.arange(n_rows) // 7 * 7 if is_delayed else np.arange(n_rows)
    readers = readers + 1 if is_delayed else codes
    move = engine.asarray
    window = Window(move(codes), 62, move(before), None, move(readers)) if is_delayed else Window(move(codes), 62, None)
    response = Response(move(values), move(weights.astype(float)) if is_weighted else None)
    found = to_host(engine.running_quantiles(window, None, response, LEVELS))
    for row in [*range(100), *rng.integers(n_rows, size=200)]:
        usable = np.flatnonzero(codes[: before[row]] == readers[row])
        past = values[usable].repeat(weights[usable])
        assert_allclose(found[row], np.quantile(past, LEVELS) if len(past) else 0, atol=1e-12)
