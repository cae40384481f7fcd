"""The fused scheme for time gives the numbers and the state of the plain one."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_mte import DataWarning, Expanding, TargetEncoder
from tests.doubles import recording


def make_rows(rng, n_rows, kind, is_sorted, tick):
    times = rng.integers(rng.choice([1, 8, 300]), size=n_rows)
    keys = (rng.choice([3, 40]) * rng.random((2, n_rows)) ** 2).astype(int)
    amounts = rng.normal(keys[0] % 3, size=n_rows)
    y = {"continuous": amounts, "binary": amounts > 1, "multiclass": np.digitize(amounts, [0, 2])}[kind]
    at = (np.sort(times) if is_sorted else times) * tick
    return pd.DataFrame({"a": keys[0], "b": np.where(keys[1] == 1, np.nan, keys[1]), "at": at}), y


@pytest.mark.slow
@given(
    st.sampled_from([1, 15, 16, 17, 64, 300]),
    st.sampled_from(["binary", "multiclass", "continuous"]),
    st.sampled_from([(None, 1), (None, 0.5), (3, 1), (1000, 1)]),
    st.sampled_from([None, 20, 7.3, [5, 100]]),
    st.fixed_dictionaries(
        {},
        optional={
            "smooth": st.just(2),
            "prior": st.just(0.3),
            "handle_missing": st.just("prior"),
            "crosses": st.just([("a", "b")]),
        },
    ),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(0, 2**32 - 1).map(np.random.default_rng),
)
def test_equal_to_the_plain_scheme(cupy, n_rows, kind, delay_and_tick, half_life, settings, switches, rng):
    (delay, tick), (is_sorted, is_named) = delay_and_tick, switches
    (X, y), (later, later_y) = (make_rows(rng, n, kind, is_sorted, tick) for n in (n_rows, 30))
    later["at"] += X["at"].max()
    cv, time = Expanding(delay, half_life, time="at" if is_named else None), {} if is_named else {"time": "at"}

    def run(backend):
        encoder = TargetEncoder(["a", "b"], cv=cv, target_type=kind, backend=backend, **settings)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            results = [encoder.fit_transform(X, y, **time), encoder.transform(later)]
            return [*results, encoder.partial_fit(later, later_y, **time).transform(later.assign(at=2000))]

    with recording() as ledger:
        actual = run("cupy")
    for ours, expected in zip(actual, run("numpy"), strict=True):
        assert_allclose(ours, expected, rtol=1e-6, atol=1e-12)
    assert not ledger.is_kept or "read_priors" in ledger.calls


@pytest.mark.parametrize("rule", [{"refresh": 4}, {"label_time": "at"}, {"delay": 0.7}])
def test_other_rules_take_the_plain_scheme(cupy, rule):
    X, y = make_rows(np.random.default_rng(1), 100, "binary", False, 0.5)
    encoder = TargetEncoder(["a"], cv=Expanding(time="at", **rule), prior=0.5)
    actual, expected = (encoder.set_params(backend=name).fit_transform(X, y) for name in ("cupy", "numpy"))
    assert_allclose(actual, expected, rtol=1e-6)


def test_times_further_apart_than_int64_can_say(cupy):
    """A first row that is three half-lives older than the second weighs an eighth of it."""
    times = np.array([-6, 6, 7]) * 10**18
    encoder = TargetEncoder(cv=Expanding(half_life=4 * 10**18), smooth=0, prior=0.5, backend="cupy")
    assert_allclose(encoder.fit_transform(np.zeros(3, int), [9.5, 0.5, 3.0], time=times).ravel(), [0.5, 9.5, 1.5])
