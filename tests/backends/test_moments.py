"""Spreads over other folds, `smooth="auto"` and standard deviations, on every backend, against the rows themselves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpu_mte.arrays import to_host
from gpu_mte.backends import Response, Smoothing, select_backend


@pytest.fixture
def engine(backend):
    return select_backend(backend, "host", 10**9, n_jobs=2)


def spread_of(values):
    return len(values) * values.var() if len(values) else 0.0


@pytest.mark.parametrize("n_folds", [1, 2, 3, 5])
def test_pool_other_folds(engine, n_folds):
    rng = np.random.default_rng(0)
    cells = [[rng.normal(1e6, 1, rng.integers(3)) for _ in range(n_folds)] for _ in range(70)]
    sums = engine.asarray(np.array([[[len(rows), rows.sum()] for rows in code] for code in cells]))
    spread = engine.asarray(np.array([[spread_of(rows) for rows in code] for code in cells]))
    totals = engine.pool_other_folds(sums, spread)
    others = [[np.concatenate([[], *code[:fold], *code[fold + 1 :]]) for fold in range(n_folds)] for code in cells]
    assert_allclose(to_host(spread), [[spread_of(rows) for rows in code] for code in others], atol=1e-8)
    assert_allclose(to_host(totals), [spread_of(np.concatenate(code)) for code in cells], atol=1e-8)


@pytest.mark.parametrize("is_std", [False, True])
@pytest.mark.parametrize("is_auto", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2, 18])
@pytest.mark.parametrize("size", [4, 5000])
def test_smoothed_moments(engine, size, n_classes, is_auto, is_std):
    """2 classes are zeros and ones. The sizes reach a table worked out by cell, and by row."""
    rng = np.random.default_rng(0)
    codes, folds = (size * rng.random(3000) ** 6).astype("int32"), rng.integers(3, size=3000, dtype="uint8")
    y = rng.integers(n_classes, size=3000, dtype="int32") if n_classes else rng.normal(size=3000)
    columns = (y[:, None] == np.arange(n_classes) if n_classes > 2 else y[:, None]).astype(float)
    prior, factor = rng.random((2, 3, columns.shape[1]))
    expected, spread = [], np.zeros((size, 3, 1))
    for code, fold in zip(codes[:400], folds, strict=False):
        rows = columns[(codes == code) & (folds == fold)]
        n, spread[code, fold] = len(rows), spread_of(rows[:, 0])
        m = rows.var(axis=0) / factor[fold] if is_auto else factor[fold]
        if not is_std:
            expected.append((rows.sum(axis=0) + m * prior[fold]) / (n + m))
        else:
            expected.append(
                ((n * rows.var(axis=0) + m * prior[fold] ** 2) / (n - 1 + m)) ** 0.5 if n > 1 else prior[fold]
            )

    move = engine.asarray
    response = Response(move(y.astype("uint8") if n_classes == 2 else y), None, n_classes * (n_classes > 2))
    sums = engine.group_sums(move(codes), size, move(folds), 3, response, compact=True)
    request = Smoothing(sums, move(codes[:400]), move(folds[:400]), move(prior), False, move(factor))
    request = request._replace(is_auto=is_auto, is_std=is_std, spread=None if n_classes else move(spread))
    out = engine.xp.empty((columns.shape[1], 400))
    engine.smooth(request, out)
    assert_allclose(to_host(out).T, expected, rtol=1e-11)


@pytest.mark.parametrize("scale", [1e-7, 0.37, 1, 1e15])
@pytest.mark.parametrize("signal", [0, 0.1, 3])
def test_the_compiled_search_finds_the_same_strength(signal, scale):
    """The scales reach the outer size bins. The last fold is empty, and the last target is constant."""
    rng = np.random.default_rng(0)
    n = np.floor(1 + 300 * rng.random((500, 4, 1)) ** 4) * [[1], [1], [1], [0]]
    means = (signal * rng.normal(size=(500, 1, 3)) + rng.normal(size=(500, 4, 3)) / np.sqrt(n + (n == 0))) * [1, 1, 0]
    squares = scale * (n * means**2 + (n - 1).clip(0) * [1, 1, 0]).sum(axis=0)
    plain, compiled = (select_backend(name, "host", 0) for name in ("numpy", "numba"))
    profile = plain.size_profile(scale * np.concatenate([n, n * means], axis=2), np.zeros((4, 3)))
    assert_allclose(
        compiled.likeliest_strength(profile, squares), plain.likeliest_strength(profile, squares), rtol=1e-6
    )
