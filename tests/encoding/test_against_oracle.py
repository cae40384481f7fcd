"""Generated jobs on every backend and container, against the row-by-row oracle."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut

from gpu_mte import Expanding, TargetEncoder, Within
from tests import oracle
from tests.containers import CONTAINERS, values

POOLS = [
    ["", "a", "b", "é", "seven77", "eight888", "a long shared prefix 1", "a long shared prefix 2"],
    [0, 1, 2, 3, -1],
    [-(2**40), 2**32, 2**33, 7, 2**52],
    [0.5, -1.25, 1e300, 3.0],
    [True, False],
]


@dataclass
class Job:
    rows: list
    new_rows: list
    y: list
    indicators: list
    weights: list | None
    params: dict
    container: str

    def X(self, rows):
        return CONTAINERS[self.container]({f"c{i}": list(part) for i, part in enumerate(zip(*rows, strict=True))})

    def expect(self, rows, usable, strength_from=None, seen=None):
        keys = [oracle.Nested(key.members) if isinstance(key, Within) else (key,) for key in self.params["columns"]]
        keys += self.params["crosses"]
        shared = {name: self.params[name] for name in ("stats", "smooth", "prior")}
        skip_missing = self.params["handle_missing"] == "prior"
        return oracle.encode(
            self.rows,
            self.indicators,
            rows,
            usable,
            weights=self.weights,
            keys=keys,
            skip_missing=skip_missing,
            strength_from=strength_from,
            seen=seen,
            in_time=seen is not None,
            kind=self.params["target_type"],
            **shared,
        )

    def expect_from_the_past(self, times, delay, half_life=math.inf):
        weights = self.weights or [1] * len(times)
        checkpoints = oracle.the_past_at_checkpoints(times, weights, self.indicators[0], delay, half_life)
        return self.expect(self.rows, oracle.the_past(times, delay, half_life), checkpoints, oracle.the_past(times))

    def check(self, actual, expected, fades=False):
        """The "bayes" strength is kept as float32, and pools categories whose faded weights are within 3%."""
        check(actual, expected, 1e-7 if self.params["smooth"] != "bayes" else 1e-2 if fades else 1e-5)

    def counted(self, rows):
        return any(self.y[j] is not None and (self.weights is None or self.weights[j]) for j in rows)


@st.composite
def jobs(draw, quantiles=True):
    n_rows = draw(st.integers(4, 24))

    def per_row(elements):
        return draw(st.lists(elements, min_size=n_rows, max_size=n_rows))

    pools = [st.sampled_from([*draw(st.sampled_from(POOLS)), None]) for _ in range(3)]
    rows = per_row(st.tuples(*pools))
    new_rows = draw(st.lists(st.tuples(*pools), min_size=1, max_size=6)) + rows[:2]
    kind = draw(st.sampled_from(["continuous", "binary", "multiclass"]))
    labels = {
        "continuous": [-3.5, 0.0, 0.1, 1.0, 2.0, 40.0],
        "binary": ["no", "yes"],
        "multiclass": list("pqrs"),
    }[kind]
    y = per_row(st.sampled_from(labels + [None] * draw(st.booleans())))
    classes = sorted(set(y) - {None})
    assume(len(classes) > 1)
    if kind == "continuous":
        indicators = [[math.nan if label is None else label for label in y]]
    else:
        encoded = classes if kind == "multiclass" else classes[1:]
        indicators = [[math.nan if label is None else float(label == one) for label in y] for one in encoded]
    weight_pool = draw(st.sampled_from([None, None, [0, 1, 1, 2, 3], [0, 0.25, 1, 2.5]]))
    weights = weight_pool and per_row(st.sampled_from(weight_pool))
    stats = ["mean", "count", "frequency", "std", "var"] + ["logit"] * (kind != "continuous")
    stats += ["min", "max"] * (kind != "multiclass")
    stats += ["median", "q0.9"] * (quantiles and kind != "multiclass")
    params = {
        "columns": draw(st.sampled_from([[0], [2, 0], [0, 1, 2], [Within(0, 2)], [1, Within(1, 0, 2)]])),
        "crosses": draw(st.sampled_from([[], [(0, 1)], [(1, 2), (2, 0, 1)]])),
        "stats": draw(st.lists(st.sampled_from(stats), min_size=1, max_size=3, unique=True)),
        "smooth": draw(st.sampled_from(["bayes", "bayes", 0, 0.5, 10, "auto"])),
        "prior": draw(st.sampled_from([None, None, 0.25])),
        "handle_missing": draw(st.sampled_from(["category", "prior"])),
        "target_type": kind,
    }
    job = Job(rows, new_rows, y, indicators, weights, params, draw(st.sampled_from(sorted(CONTAINERS))))
    assume(job.counted(range(n_rows)))
    return job


def check(actual, expected, tolerance=1e-7):
    assert_allclose(values(actual), expected, rtol=tolerance, atol=tolerance)


def per_row(data, job, elements):
    return data.draw(st.lists(elements, min_size=len(job.rows), max_size=len(job.rows)))


@given(job=jobs())
def test_transform(backend, job):
    encoder = TargetEncoder(backend=backend, **job.params).fit(job.X(job.rows), job.y, sample_weight=job.weights)
    expected = job.expect(job.new_rows, oracle.all_rows(len(job.rows)))
    job.check(encoder.transform(job.X(job.new_rows)), expected)
    names = getattr(encoder, "feature_names_in_", range(3))
    served = [encoder.transform_one(dict(zip(names, row, strict=True))) for row in job.new_rows]
    assert list(served[0]) == list(encoder.get_feature_names_out())
    job.check(np.array([list(row.values()) for row in served]), expected)


@pytest.mark.filterwarnings("ignore:Leave-one-out")
@given(job=jobs(), data=st.data(), scheme=st.sampled_from(["fold_ids", "pairs", "leave one out"]))
def test_cross_fitting(backend, job, data, scheme):
    n_rows = len(job.rows)
    folds = list(range(n_rows)) if scheme == "leave one out" else per_row(data, job, st.sampled_from("abc"))
    usable, cv, extras = oracle.other_folds(folds), LeaveOneOut(), {}
    if scheme == "fold_ids":
        cv, extras = 5, {"fold_ids": folds}
    elif scheme == "pairs":
        train = {fold: [j for j in usable(folds.index(fold)) if j % 4] for fold in sorted(set(folds))}
        cv = [(rows, [i for i in range(n_rows) if folds[i] == fold]) for fold, rows in train.items()]
        usable = lambda i: dict.fromkeys(train[folds[i]], 1)  # noqa: E731
    assume(all(job.counted(usable(i)) for i in range(n_rows)))
    encoder = TargetEncoder(cv=cv, backend=backend, **job.params)
    job.check(
        encoder.fit_transform(job.X(job.rows), job.y, sample_weight=job.weights, **extras),
        job.expect(job.rows, lambda i: oracle.all_rows(n_rows)(i) if job.y[i] is None else usable(i)),
    )
    job.check(encoder.transform(job.X(job.new_rows)), job.expect(job.new_rows, oracle.all_rows(n_rows)))


@given(job=jobs(), data=st.data(), delay=st.sampled_from([0, 1, 2.5]), by_row=st.booleans())
def test_expanding(backend, job, data, delay, by_row):
    times = list(range(len(job.rows))) if by_row else per_row(data, job, st.integers(-3, 8))
    encoder = TargetEncoder(cv=Expanding(delay=delay), shuffle=False, backend=backend, **job.params)
    encoded = encoder.fit_transform(job.X(job.rows), job.y, sample_weight=job.weights, time=None if by_row else times)
    job.check(encoded, job.expect_from_the_past(times, delay))


@given(
    job=jobs(),
    data=st.data(),
    delay=st.sampled_from([0, 2]),
    half_life=st.sampled_from([1.5, 20]),
)
def test_half_life(backend, job, data, delay, half_life):
    times = per_row(data, job, st.integers(0, 12))
    encoder = TargetEncoder(cv=Expanding(delay, half_life), backend=backend, **job.params)
    encoded = encoder.fit_transform(job.X(job.rows), job.y, sample_weight=job.weights, time=times)
    job.check(encoded, job.expect_from_the_past(times, delay, half_life), fades=True)
    as_of_last = {j: 0.5 ** ((max(times) - time) / half_life) for j, time in enumerate(times)}
    job.check(encoder.transform(job.X(job.new_rows)), job.expect(job.new_rows, lambda i: as_of_last), fades=True)


@given(job=jobs(quantiles=False), data=st.data(), half_life=st.sampled_from([None, 3]))
def test_batches_and_merges(backend, job, data, half_life):
    n_rows = len(job.rows)
    edges = [0, *sorted(data.draw(st.sets(st.integers(1, n_rows - 1), min_size=1, max_size=4))), n_rows]
    assume(job.counted(range(edges[1])))
    blank = TargetEncoder(cv=Expanding(half_life=half_life), shuffle=False, backend=backend, **job.params)
    ages = {j: 0.5 ** ((n_rows - 1 - j) / (half_life or math.inf)) for j in range(n_rows)}
    expected = job.expect(job.new_rows, lambda i: ages)

    def feed(encoder, start, stop):
        weights = job.weights and job.weights[start:stop]
        return encoder.partial_fit(job.X(job.rows[start:stop]), job.y[start:stop], sample_weight=weights)

    batched = clone(blank)
    for start, stop in pairwise(edges):
        feed(batched, start, stop)
    job.check(batched.transform(job.X(job.new_rows)), expected, fades=bool(half_life))
    if job.counted(range(edges[1], n_rows)):
        merged = feed(clone(blank), 0, edges[1]).merge(feed(clone(blank), edges[1], n_rows))
        job.check(merged.transform(job.X(job.new_rows)), expected, fades=bool(half_life))


@pytest.mark.parametrize("smooth", [2, "auto", "bayes"])
def test_more_folds_than_a_table_holds(backend, smooth):
    rng = np.random.default_rng(0)
    keys, y, folds = rng.integers(0, 6, 200), rng.normal(size=200), rng.permutation(200) % 90
    y += keys / 3
    stats, rows = ["mean", "std", "median"], [(key,) for key in keys]
    encoded = TargetEncoder(stats=stats, smooth=smooth, backend=backend).fit_transform(keys, y, fold_ids=folds)
    usable, fifths = oracle.other_folds(folds), oracle.other_folds(folds % 5)
    expected = oracle.encode(rows, [y], rows, usable, stats=stats, smooth=smooth, strength_from=fifths)
    check(encoded, expected, 1e-5 if smooth == "bayes" else 1e-7)


def test_quantiles_of_a_long_faded_category(backend):
    rng = np.random.default_rng(0)
    times = np.sort(rng.random(120) * 400)
    keys, y = np.where(times < 60, np.arange(120) % 3, 3), rng.normal(size=120)
    keys[-3:] = [0, 1, 4]
    stats, rows = ["median", "q0.9"], [(key,) for key in keys]
    encoder = TargetEncoder(stats=stats, smooth=0, cv=Expanding(half_life=2), backend=backend)
    expected = oracle.encode(rows, [y], rows, oracle.the_past(times, 0, 2), stats=stats)
    check(encoder.fit_transform(keys, y, time=times), expected)
    as_of_last = dict(enumerate(0.5 ** ((times[-1] - times) / 2)))
    check(encoder.transform([2]), oracle.encode(rows, [y], [(2,)], lambda i: as_of_last, stats=stats))
