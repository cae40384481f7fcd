"""A row's target never reaches its own encoding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut

from gpu_mte import Expanding, TargetEncoder

ALL_STATS = ["mean", "count", "std", "median"]


@pytest.fixture(scope="module")
def noise():
    rng = np.random.default_rng(0)
    return rng.integers(0, [1500, 300], (12_000, 2)), rng.integers(0, 2, 12_000)


def held_back_auc(encoded, y):
    held = np.random.default_rng(1).random(len(y)) < 0.4
    model = HistGradientBoostingClassifier(max_iter=40, random_state=0).fit(encoded[~held], y[~held])
    return roc_auc_score(y[held], model.predict_proba(encoded[held])[:, 1])


@pytest.mark.parametrize("smooth", [0, "bayes"])
@pytest.mark.parametrize(
    "params", [{}, {"cv": Expanding()}, {"cv": Expanding(), "shuffle": False}, {"crosses": [(0, 1)]}]
)
def test_a_tree_cannot_read_pure_noise_back(noise, params, smooth):
    assert held_back_auc(TargetEncoder(smooth=smooth, **params).fit_transform(*noise), noise[1]) < 0.53


def test_sorting_by_key_does_not_make_the_folds_leak(noise):
    order = np.argsort(noise[0][:, 0], kind="stable")
    keys, y = noise[0][order], noise[1][order]
    assert held_back_auc(TargetEncoder(smooth=0).fit_transform(keys, y), y) < 0.53


def test_the_controls_do_leak(noise):
    keys, y = noise
    assert held_back_auc(TargetEncoder(smooth=0).fit(keys, y).transform(keys), y) > 0.65
    with pytest.warns(UserWarning, match="Leave-one-out"):
        encoded = TargetEncoder(cv=LeaveOneOut(), smooth=1).fit_transform(keys, y)
    assert held_back_auc(encoded, y) > 0.65


@pytest.fixture
def job():
    rng = np.random.default_rng(0)
    keys = rng.integers(0, [30, 4], (600, 2))
    return rng, keys, rng.normal(keys[:, 0] % 3, 1)


def assert_unchanged(backend, before, after):
    if backend in ("numpy", "numba"):
        assert_array_equal(before, after)
    else:
        assert_allclose(before, after, rtol=1e-6, atol=1e-9)  # Atomic sums repeat only up to rounding.


@pytest.mark.parametrize("smooth", [5, "auto", "bayes"])
@pytest.mark.parametrize("n_folds", [4, 100, 600])
def test_a_folds_targets_do_not_touch_its_encodings(backend, job, smooth, n_folds):
    rng, keys, y = job
    folds = rng.permutation(600) % n_folds
    encoder = TargetEncoder(crosses=[(0, 1)], stats=ALL_STATS, smooth=smooth, noise=0.1, backend=backend)
    before = encoder.fit_transform(keys, y, fold_ids=folds)
    after = encoder.fit_transform(keys, np.where(folds == 1, 1e12 * rng.normal(size=600), y), fold_ids=folds)
    assert_unchanged(backend, before[folds == 1], after[folds == 1])
    assert not np.allclose(before[folds == 0], after[folds == 0])


@pytest.mark.parametrize("smooth", [5, "auto", "bayes"])
@pytest.mark.parametrize(("delay", "half_life"), [(0, None), (7, None), (3, 20)])
def test_targets_at_or_after_a_rows_time_do_not_touch_it(backend, job, smooth, delay, half_life):
    rng, keys, y = job
    time = rng.integers(0, 100, 600)
    params = {
        "crosses": [(0, 1)],
        "stats": ALL_STATS,
        "noise": 0.1,
        "backend": backend,
    }
    encoder = TargetEncoder(cv=Expanding(delay, half_life), smooth=smooth, **params)
    before = encoder.fit_transform(keys, y, time=time)
    for now in (11, 60):
        unknown = (time >= now) | (time > now - delay)
        after = encoder.fit_transform(keys, np.where(unknown, 1e12 * rng.normal(size=600), y), time=time)
        assert_unchanged(backend, before[time <= now], after[time <= now])
        assert not np.allclose(before[time == now + 1], after[time == now + 1])
