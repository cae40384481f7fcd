"""Seeded folds and orders, noise, time, and the "bayes" strength."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

from gpu_mte import Expanding, TargetEncoder
from tests import oracle
from tests.containers import column


def folds_of(backend, labels, cv=5, groups=None, **params):
    """Each row's fold, read off a second target whose out-of-fold mean differs from fold to fold."""
    y = pd.DataFrame({"label": labels, "tag": np.random.default_rng(0).random(len(labels))})
    encoder = TargetEncoder(smooth=0, cv=cv, backend=backend, **params)
    return pd.factorize(encoder.fit_transform(np.zeros(len(y)), y, groups=groups)[:, -1].round(10))[0]


@pytest.mark.parametrize(("n_rows", "cv"), [(5, 5), (13, 4), (1000, 5), (1000, 70)])
def test_folds_are_stratified_even_and_the_same_on_every_backend(backend, n_rows, cv):
    labels = np.random.default_rng(1).choice(3, n_rows, p=[0.7, 0.28, 0.02])
    folds = folds_of(backend, labels, cv)
    counts = pd.crosstab(folds, labels, margins=True)[:-1]
    assert len(counts) == cv
    assert (counts.max() - counts.min()).max() <= 1
    assert np.array_equal(folds, folds_of("numpy", labels, cv))


def test_the_seed_decides_the_folds():
    labels = np.arange(200) % 2
    seeded = [
        tuple(folds_of("numpy", labels, random_state=seed)) for seed in (0, 0, 1, None, None, np.random.RandomState(0))
    ]
    assert seeded[0] == seeded[1]
    assert len(set(seeded)) == 5


@pytest.mark.parametrize("cv", [4, GroupKFold(4)])
def test_groups_stay_together(backend, cv):
    groups = np.char.mod("g%d", 40 * np.random.default_rng(1).random(500) ** 2)
    folds = folds_of(backend, np.arange(500) % 2, cv, groups)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert np.bincount(folds).min() > 90
    assert np.array_equal(folds, folds_of("numpy", np.arange(500) % 2, cv, groups))


def test_shuffled_expanding_uses_earlier_rows_of_one_seeded_order(backend):
    y = 2.0 ** np.arange(12)
    encoded = column(TargetEncoder(cv=Expanding(), smooth=0, backend=backend).fit_transform([0] * 12, y))
    order = [int(np.argmin(abs(encoded - y.mean())))]  # The first row gets the mean of all.
    while len(order) < 12:
        order += [row for row in range(12) if row not in order and np.isclose(encoded[row], y[order].mean())][:1] or [
            -1
        ]
    assert sorted(order) == list(range(12)) != order
    assert_allclose(encoded, column(TargetEncoder(cv=Expanding(), smooth=0).fit_transform([0] * 12, y)))


def test_noise_is_seeded_scaled_and_for_training_rows_only(backend):
    rng = np.random.default_rng(0)
    keys, y = rng.integers(0, 9, (5000, 2)), rng.normal(0, 3, 5000)
    noisy, quiet = (TargetEncoder(noise=noise, stats=["mean", "count"], backend=backend) for noise in (0.2, 0))
    added = noisy.fit_transform(keys, y) - quiet.fit_transform(keys, y)
    assert_allclose(added.std(axis=0), [0.6, 0, 0.6, 0], rtol=0.05)
    assert abs(np.corrcoef(added[:, 0], added[:, 2])[0, 1]) < 0.05
    assert_allclose(noisy.transform(keys), quiet.transform(keys))
    assert_allclose(noisy.fit_transform(keys, y), noisy.set_params(backend="numpy").fit_transform(keys, y), atol=1e-6)


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
@pytest.mark.parametrize(
    "span", [lambda hours: dt.timedelta(hours=hours), lambda hours: np.timedelta64(hours, "h"), "{}h".format]
)
def test_datetimes_act_like_numbers(backend, unit, span):
    rng = np.random.default_rng(0)
    keys, y, days = rng.integers(0, 5, 200), rng.normal(size=200), rng.integers(0, 40, 200)
    dates = (np.datetime64("2024-01-01") + days).astype(f"M8[{unit}]")
    by_date = TargetEncoder(cv=Expanding(span(36), span(120)), backend=backend)
    by_number = TargetEncoder(cv=Expanding(1.5, 5))
    assert_allclose(by_date.fit_transform(keys, y, time=dates), by_number.fit_transform(keys, y, time=days), atol=1e-7)
    assert_allclose(by_date.transform(keys), by_number.transform(keys), atol=1e-7)


def test_nanoseconds_are_not_rounded(backend):
    encoder = TargetEncoder(cv=Expanding(delay=2), smooth=0, prior=0, backend=backend)
    assert list(column(encoder.fit_transform([0] * 4, [2.0, 4, 6, 8], time=2**62 + np.arange(4)))) == [
        0,
        0,
        2,
        3,
    ]


def test_a_gap_of_many_half_lives_keeps_the_prior(backend):
    encoder = TargetEncoder(cv=Expanding(half_life=1), smooth=1, backend=backend)
    assert_allclose(column(encoder.fit_transform(list("aab"), [2.0, np.nan, 4], time=[0, 5000, 9000])), [np.nan, 2, 2])


def test_the_order_of_rows_does_not_matter_with_time(backend):
    rng = np.random.default_rng(0)
    keys, time, order = rng.integers(0, 20, 500), rng.integers(0, 30, 500), rng.permutation(500)
    y, encoder = rng.normal(keys % 3), TargetEncoder(cv=Expanding(), backend=backend)
    expected = encoder.fit_transform(keys, y, time=time)[order]
    assert_allclose(encoder.fit_transform(keys[order], y[order], time=time[order]), expected, atol=1e-7)


@pytest.fixture
def effects():
    rng = np.random.default_rng(0)
    keys = (80 * rng.random(900) ** 1.5).astype(int)
    return keys, rng.normal(0, 0.5, 80)[keys] + rng.normal(size=900)


def test_bayes_maximises_the_likelihood(backend, effects):
    keys, y = effects
    encoder = TargetEncoder(backend=backend).fit(keys, y)
    assert_allclose(encoder.smooth_, [oracle.bayes_strength(keys, y)], rtol=1e-4)
    assert_allclose(encoder.transform(keys), TargetEncoder(smooth=encoder.smooth_[0]).fit(keys, y).transform(keys))
    labels = np.digitize(y, [-0.5, 0.5])
    expected = [oracle.bayes_strength(keys, labels == label) for label in (0, 2)]
    assert_allclose(encoder.fit(keys, labels).smooth_[[0, 2]], expected, rtol=1e-4)


def test_each_fold_has_the_strength_of_its_training_rows(backend, effects):
    keys, y = effects
    folds = np.arange(900) % 3
    encoded = TargetEncoder(crosses=[(0, 1)], backend=backend).fit_transform(
        np.c_[keys, keys % 7 + folds], y, fold_ids=folds
    )
    for fold in range(3):
        X, train = np.c_[keys, keys % 7 + folds], folds != fold
        assert_allclose(
            encoded[~train],
            TargetEncoder(crosses=[(0, 1)]).fit(X[train], y[train]).transform(X[~train]),
            atol=1e-7,
        )


def test_bayes_recovers_the_true_ratio_and_shrinks_noise_away():
    rng = np.random.default_rng(0)
    keys = (20_000 * rng.random((200_000, 2)) ** 3).astype(int)
    y = rng.normal(0, 0.25, 20_000)[keys[:, 0]] + rng.normal(size=200_000)
    signal, noise = TargetEncoder().fit(keys, y).smooth_
    assert_allclose(signal, 16, rtol=0.1)
    assert noise > 500


def test_a_weight_is_that_many_rows(backend, effects):
    keys, y = effects
    weights = np.arange(900) % 4
    encoder = TargetEncoder(stats=["mean", "std", "q0.25"], backend=backend)
    expected = encoder.fit(keys.repeat(weights), y.repeat(weights)).transform(keys)
    assert_allclose(encoder.fit(keys, y, sample_weight=weights).transform(keys), expected, atol=1e-7)


def test_std_shows_a_spread_where_means_are_equal():
    keys = np.arange(4000) % 2
    y = np.random.default_rng(0).normal(0, 1 + 4 * keys)
    assert_allclose(column(TargetEncoder(stats="std").fit(keys, y).transform([0, 1])), [1, 5], rtol=0.05)


def test_late_rows_without_a_target_do_not_fade_history_to_nothing(backend):
    encoder = TargetEncoder(cv=Expanding(half_life=1), smooth=1, backend=backend)
    assert_allclose(encoder.fit(list("aabb"), [0.0, 4, 1, np.nan], time=[0, 0, 0, 5000]).transform(["a"]), 5 / 3)
    assert_allclose(encoder.partial_fit(["a"], [np.nan], time=[9000]).transform(["a"]), 5 / 3)
