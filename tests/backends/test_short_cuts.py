"""A backend takes its short cuts only for jobs that they cover, so each statistic is tried alone in each scheme."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Expanding, TargetEncoder

pytestmark = pytest.mark.filterwarnings("ignore:The first rows")

rng = np.random.default_rng(0)
X = pd.DataFrame({"key": rng.integers(6, size=80), "at": rng.integers(20, size=80)})
AMOUNTS = rng.random(80) * (1 + X["key"].to_numpy()) / 6
TARGETS = {"continuous": AMOUNTS, "binary": AMOUNTS > 0.3, "multiclass": np.digitize(AMOUNTS, [0.1, 0.4])}
SCHEMES = {
    "folds": (5, {}),
    "time as an argument": (Expanding(), {"time": "at"}),
    "time as a column": (Expanding(half_life=4, time="at"), {}),
}


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_statistic_alone_equals_numpy(backend, scheme, kind):
    cv, arguments = SCHEMES[scheme]
    stats = ["mean", "logit", "std", "var", "count", "frequency"]
    stats += ["min", "max", "median"] * (kind != "multiclass")
    stats += ["recent_count", "since_last"] * (scheme == "time as a column")
    for stat in stats:
        encoders = (TargetEncoder(["key"], stats=stat, cv=cv, backend=name) for name in (backend, "numpy"))
        actual, expected = (encoder.fit_transform(X, TARGETS[kind], **arguments) for encoder in encoders)
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, err_msg=stat)


@pytest.mark.parametrize("stat", ["std", "var"])
def test_the_spread_of_classes_sees_no_later_row(backend, stat):
    encoder = TargetEncoder(stats=stat, smooth=2, cv=Expanding(), backend=backend)
    encoded = encoder.fit_transform(np.zeros(5), [0, 0, 0, 0, 1], time=[0, 0, 0, 1, 1])
    assert_allclose(encoded.ravel(), [np.nan, np.nan, np.nan, 0, 0])
