"""A backend takes its short cuts only for jobs that they cover, so each statistic is tried alone in each scheme."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Expanding, TargetEncoder
from tests import oracle, time_oracle

pytestmark = pytest.mark.filterwarnings("ignore:The first rows")

rng = np.random.default_rng(0)
X = pd.DataFrame({"key": rng.integers(6, size=40), "at": rng.integers(20, size=40)})
AMOUNTS = rng.random(40) * (1 + X["key"].to_numpy()) / 6
TARGETS = {"continuous": AMOUNTS, "binary": AMOUNTS > 0.3, "multiclass": np.digitize(AMOUNTS, [0.1, 0.4])}
ROWS, TIMES, FOLDS = [(key,) for key in X["key"]], X["at"].tolist(), np.arange(40) % 5
SCHEMES = {
    "folds": (5, {"fold_ids": FOLDS}),
    "time as an argument": (Expanding(), {"time": "at"}),
    "time as a column": (Expanding(half_life=4, time="at"), {}),
}


def by_the_oracle(scheme, kind, stat):
    y = TARGETS[kind]
    targets = [[float(label == one) for label in y] for one in range(3)] if kind == "multiclass" else [y.astype(float)]
    shared = {"keys": [(0,)], "stats": [stat], "smooth": 3, "kind": kind}
    if scheme == "folds":
        return oracle.encode(ROWS, targets, ROWS, oracle.other_folds(FOLDS), **shared)
    rule = time_oracle.Rule(half_lives=(SCHEMES[scheme][0].half_life or np.inf,))
    return time_oracle.encode(ROWS, TIMES, TIMES, targets, ROWS, TIMES, rule, **shared)


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_statistic_alone(backend, scheme, kind):
    (cv, arguments), y = SCHEMES[scheme], TARGETS[kind]
    stats = ["mean", "logit", "std", "var", "count", "frequency"]
    stats += ["min", "max", "median"] * (kind != "multiclass")
    stats += ["recent_count", "since_last"] * (scheme == "time as a column")
    for stat in stats:
        actual = TargetEncoder(["key"], stats=stat, smooth=3, cv=cv, backend=backend).fit_transform(X, y, **arguments)
        assert_allclose(actual, by_the_oracle(scheme, kind, stat), rtol=1e-6, atol=1e-7, err_msg=stat)


@pytest.mark.parametrize("stat", ["std", "var"])
def test_the_spread_of_classes_sees_no_later_row(backend, stat):
    encoder = TargetEncoder(stats=stat, smooth=2, cv=Expanding(), backend=backend)
    encoded = encoder.fit_transform(np.zeros(5), [0, 0, 0, 0, 1], time=[0, 0, 0, 1, 1])
    assert_allclose(encoded.ravel(), [np.nan, np.nan, np.nan, 0, 0])
