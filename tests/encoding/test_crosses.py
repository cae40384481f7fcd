import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import quality
from gpu_mte import TargetEncoder
from gpu_mte.encoding import cross_search
from tests import public_tables


def test_an_unseen_pair_gets_the_average_of_its_known_columns(backend):
    X = pd.DataFrame({"u": list("aabc"), "v": list("pqpr")})
    encoder = TargetEncoder([], crosses=[("u", "v")], smooth=0, backend=backend).fit(X, [1.0, 3, 5, 11])
    assert encoder.transform(pd.DataFrame({"u": ["b", "new"], "v": ["q", "r"]})).to_dict("list") == {"u_x_v": [4, 11]}


def test_values_are_never_joined_as_text(backend):
    X = [["a_b", "c"], ["a", "b_c"], ["1", "11"], ["11", "1"]]
    encoder = TargetEncoder([], crosses=[(0, 1)], smooth=0, backend=backend)
    assert_allclose(encoder.fit(X, [1.0, 2, 3, 4]).transform(X).ravel(), [1, 2, 3, 4])


def test_a_long_cross_does_not_overflow(backend):
    """With 254 values and two reserved codes a column, the first of nine would be shifted out of 64 bits."""
    X = np.tile(np.arange(254)[:, None], (2, 9))
    X[254:, 0] = (X[254:, 0] + 1) % 254
    encoder = TargetEncoder([], crosses=[tuple(range(9))], smooth=0, backend=backend)
    assert_allclose(encoder.fit(X, np.arange(508.0)).transform(X).ravel(), np.arange(508))


@pytest.fixture
def keys():
    return np.random.default_rng(0).integers(0, [12, 12, 5, 30, 3, 400], (8000, 6))


def effect(keys, columns, seed):
    return np.random.default_rng(seed).normal(size=keys.max(axis=0)[columns] + 1)[tuple(keys[:, columns].T)]


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_the_search_finds_a_pair_and_extends_it(backend, keys, n_classes):
    y = effect(keys, [0, 1], 1) + 0.8 * effect(keys, [0, 1, 4], 2) + effect(keys, [3], 3)
    y += np.random.default_rng(4).normal(size=len(y))
    y = pd.qcut(y, n_classes, labels=False) if n_classes else y
    encoder = TargetEncoder(crosses="auto", backend=backend)
    encoded = encoder.fit_transform(keys, y)
    assert encoder.crosses_[:2] in ([(0, 1), (0, 1, 4)], [(0, 1, 4), (0, 1)])
    assert encoder.crosses_ == TargetEncoder(crosses="auto").fit(keys, y).crosses_
    assert_allclose(encoded, TargetEncoder(crosses=encoder.crosses_).fit_transform(keys, y), atol=1e-7)


@pytest.mark.parametrize("share", [None, 0.5, 0.02])
def test_the_search_picks_next_to_nothing_on_noise(keys, share):
    rng = np.random.default_rng(1)
    targets = [rng.normal(size=len(keys)) if share is None else rng.random(len(keys)) < share for _ in range(20)]
    assert sum(len(TargetEncoder(crosses="auto").fit(keys, y).crosses_) for y in targets) <= 3


def test_main_effects_alone_earn_no_cross(keys):
    y = sum(effect(keys, [column], column) for column in range(5)) + np.random.default_rng(9).normal(size=len(keys))
    assert TargetEncoder(crosses="auto").fit(keys, y).crosses_ == []


def test_the_search_on_wide_and_long_data():
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 6, (120_000, 40))
    y = effect(keys, [31, 38], 1) + rng.normal(size=len(keys))
    assert TargetEncoder(crosses="auto").fit(keys, y).crosses_ == [(31, 38)]


def test_few_valued_noise_is_seldom_crossed_beside_a_real_pair():
    """Such crosses show the fold, which looks like signal with a negative slope."""
    rng = np.random.default_rng(0)
    keys = rng.integers(0, [5, 5, 3, 3, 4, 4, 5, 6], (3000, 8))
    targets = [effect(keys, [0, 1], seed) + rng.normal(size=len(keys)) for seed in range(12)]
    chosen = [TargetEncoder(crosses="auto").fit(keys, y).crosses_ for y in targets]
    assert {crosses[0] for crosses in chosen} == {(0, 1)}
    assert sum(len(crosses) - 1 for crosses in chosen) <= 12


def test_crosses_that_correct_others_lower_a_linear_models_loss(monkeypatch):
    def loss():
        method = quality.METHODS["auto crosses"]._replace(learners=["linear"])
        return sum(quality.losses(public_tables.load("employee_salaries"), method, 10_000, 1)["linear"])

    with_corrections = loss()
    monkeypatch.setattr(cross_search, "CORRECTING_Z", np.inf)
    assert with_corrections < 0.98 * loss()
