"""Generated histories: features against a naive loop, and the law that training equals serving."""

import math
import pickle
import warnings
from dataclasses import dataclass
from itertools import pairwise

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone

from gpu_mte import Expanding, TargetEncoder, Within, load
from tests import oracle, time_oracle

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")

KEY_STATS = ["count", "frequency", "recent_count", "since_last"]


@dataclass
class History:
    """Rows in no order, and three later ones whose labels are not known."""

    frame: pd.DataFrame
    later: pd.DataFrame
    encoder: TargetEncoder
    rule: time_oracle.Rule
    weights: str | None

    def fit(self, rows, encoder=None):
        return (encoder or clone(self.encoder)).partial_fit(rows, "y", sample_weight=self.weights)

    def expect(self, rows):
        frame, params = self.frame, self.encoder.get_params()
        y, classes = frame["y"], sorted(frame["y"].dropna().unique())
        targets = [y.tolist()]
        if params["target_type"] != "continuous":
            encoded = classes if params["target_type"] == "multiclass" else classes[1:]
            targets = [np.where(y.isna(), np.nan, y == one).tolist() for one in encoded]
        keys = [oracle.Nested(key.members) if isinstance(key, Within) else (key,) for key in params["columns"]]
        return time_oracle.encode(
            frame[["a", "b"]].to_dict("records"),
            frame["t"].tolist(),
            frame["known" if self.encoder.cv.label_time else "t"].fillna(0).tolist(),
            targets,
            rows[["a", "b"]].to_dict("records"),
            rows["t"].tolist(),
            self.rule,
            keys=keys + params["crosses"],
            weights=self.weights and frame["w"].tolist(),
            kind=params["target_type"],
            skip_missing=params["handle_missing"] == "prior",
            **{name: params[name] for name in ("stats", "smooth", "prior")},
        )


@st.composite
def histories(draw, most_rows, quantiles=False, policies=("prior",), rules=("bayes", "bayes", 0, 2.5, "auto")):
    rng, n_rows = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(5, most_rows))

    def rows(times):
        a, b = (pd.Series(rng.choice(pool, len(times)), dtype=object) for pool in (["p", "q", "r", None], [1, 2, 3, 4]))
        return pd.DataFrame({"a": a, "b": b, "t": times, "known": times + rng.integers(0, 9, len(times)), "w": 1.0})

    frame = rows(rng.integers(-5, draw(st.sampled_from([3, 30])), n_rows))
    kind = draw(st.sampled_from(["continuous", "binary", "multiclass"]))
    amounts = rng.normal(frame["b"].astype(float))
    frame["y"] = (
        amounts if kind == "continuous" else np.digitize(amounts, [2] if kind == "binary" else [2, 3, 4.5]) * 1.0
    )
    if draw(st.booleans()):
        frame.loc[rng.random(n_rows) < 0.2, ["y", "known"]] = np.nan
    weights = draw(st.sampled_from([None, "w"]))
    frame["w"] = rng.choice([0, 0.5, 1, 3], n_rows) if weights else 1.0
    assume(frame["y"].nunique() > 1 and (frame["w"] * frame["y"].notna()).any())
    later = rows(frame["t"].max() + np.array([0, draw(st.integers(1, 6)), 25])).assign(y=np.nan)
    later.loc[1, "b"] = 5

    half_life = draw(st.sampled_from([None, 4, [2, 10.5]]))
    rule = time_oracle.Rule(draw(st.sampled_from([0, 1, 3])), draw(st.sampled_from([None, None, 4])))
    rule.half_lives = tuple(np.atleast_1d(half_life or math.inf))
    cv = Expanding(
        rule.delay, half_life, time="t", label_time=draw(st.sampled_from([None, "known"])), refresh=rule.refresh
    )
    others = [
        "std",
        "var",
        *["min", "max", *["median"] * quantiles] * (kind != "multiclass"),
        *["logit"] * (kind != "continuous"),
    ]
    stats = st.lists(st.sampled_from(["mean", *KEY_STATS, *others * draw(st.booleans())]), max_size=3, unique=True)
    encoder = TargetEncoder(
        draw(st.sampled_from([["a"], ["b", "a"], [Within("b", "a")]])),
        crosses=draw(st.sampled_from([[], [("a", "b")]])),
        stats=list(dict.fromkeys([*draw(stats), "mean"])),
        smooth=draw(st.sampled_from(rules)),
        prior=draw(st.sampled_from([None, 0.25])),
        cv=cv,
        target_type=kind,
        handle_unknown=draw(st.sampled_from(policies)),
        handle_missing=draw(st.sampled_from(["category", *policies])),
    )
    return History(frame, later, encoder, rule, weights)


def served_one_by_one(encoder, rows):
    return [list(encoder.transform_one(row).values()) for row in rows.to_dict("records")]


@given(history=histories(most_rows=30, quantiles=True))
def test_features_equal_a_naive_loop(backend, history):
    encoder = history.encoder.set_params(backend=backend)
    # The "bayes" strength pools categories whose weights are within 3% of each other.
    tolerance = {"bayes": 1e-2, "auto": 1e-4}.get(encoder.smooth, 1e-7)
    encoded = encoder.fit_transform(history.frame, "y", sample_weight=history.weights)
    assert_allclose(encoded, history.expect(history.frame), rtol=tolerance, atol=tolerance)
    if "median" not in encoder.stats:
        assert_allclose(encoder.transform(history.later), history.expect(history.later), rtol=tolerance, atol=tolerance)


@given(history=histories(most_rows=120, policies=("prior", "prior", "nan")), data=st.data())
def test_training_equals_serving(backend, tmp_path, history, data):
    frame, blank = (
        history.frame,
        history.encoder.set_params(backend=backend, min_count=data.draw(st.sampled_from([None, None, 2]))),
    )

    extended = (pd.concat([frame, history.later[i : i + 1]]) for i in range(len(history.later)))
    trained = [clone(blank).fit_transform(rows, "y", sample_weight=history.weights).iloc[-1] for rows in extended]

    def check(features):
        assert_allclose(features, trained, rtol=1e-6, atol=1e-6)

    whole = history.fit(frame)
    check(whole.transform(history.later))
    check(served_one_by_one(whole, history.later))
    check(pickle.loads(pickle.dumps(whole)).transform(history.later))
    streamed = clone(blank)
    streamed.fit_transform(frame, "y", sample_weight=history.weights)
    check(streamed.transform(history.later))

    # Only the "bayes" strength needs batches in order of time.
    rows = frame.sort_values("t") if blank.smooth == "bayes" else frame
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, len(rows) - 1), min_size=1, max_size=3))), len(rows)]
    batches, has_label = [rows[start:stop] for start, stop in pairwise(cuts)], rows["y"].notna() & (rows["w"] > 0)
    assume(has_label[: cuts[1]].any())
    batched = history.fit(batches[0])
    for batch in batches[1:]:
        batched.save(tmp_path / "encoder")
        batched = history.fit(batch, load(tmp_path / "encoder").set_params(backend=backend))
    check(batched.transform(history.later))
    check(served_one_by_one(batched, history.later))
    assert batched.as_of_ == frame["t"].max()

    if has_label[cuts[1] :].any():
        halves = data.draw(st.permutations([history.fit(batches[0]), history.fit(rows[cuts[1] :])]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "One fit on all these rows")
            merged = halves[0].merge(halves[1])
        if caught:
            assert blank.smooth == "bayes"
        else:
            check(merged.transform(history.later))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dask cannot tell")
@given(
    history=histories(most_rows=120), is_sorted=st.booleans(), is_named=st.booleans(), n_partitions=st.integers(2, 5)
)
def test_dask_equals_memory(history, is_sorted, is_named, n_partitions):
    frame = (history.frame.sort_values("t") if is_sorted else history.frame).reset_index(drop=True)
    encoder = history.encoder if is_named else history.encoder.set_params(cv__time=None)
    extras = {"sample_weight": history.weights, "time": None if is_named else "t"}
    frame["b"] = frame["b"].astype(int)
    on_dask = clone(encoder)
    features = on_dask.fit_transform(dd.from_pandas(frame, npartitions=n_partitions), "y", **extras)
    assert_allclose(features.compute(), encoder.fit_transform(frame, "y", **extras), rtol=1e-6, atol=1e-7)
    if is_named or encoder.smooth != "bayes":
        assert_allclose(on_dask.transform(history.later), encoder.transform(history.later), rtol=1e-6, atol=1e-7)
