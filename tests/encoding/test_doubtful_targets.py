"""Targets that were probably misread get one warning, and ordinary labels get none."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpu_mte import TargetEncoder
from tests.containers import CONTAINERS
from tests.data_warnings import only_warning

pytestmark = pytest.mark.filterwarnings("error::gpu_mte.DataWarning")

AMOUNTS = [f"{number * 1.5}" for number in range(59)]
MISTAKES = {
    "blank": (["yes", "no", "null"] * 4, 3, r"the blank 'null', .* y.replace\('null', None\)"),
    "text nan": (["yes", "no", "nan"] * 4, 3, "the blank 'nan'"),
    "word": ([*AMOUNTS, "#DIV/0!"], 60, "with '#DIV/0!' among them, .* 60 classes"),
    "word among whole amounts": ([*map(str, range(59)), "#DIV/0!"], 60, "'#DIV/0!'"),
    "amounts as text": (AMOUNTS, 59, "numbers as text, .* 59 classes"),
    "codes with gaps": ([1.0, 2.0, 3.0, None] * 10, 1, "whole numbers 1 to 3.*target_type='multiclass'"),
    "counts": ([0, 0, 1, 3, 0, 17], 4, "0, 1, 3, 17, which look like counts.*target_type='continuous'"),
    "flag": ([0, 50, 50, 50], 1, "only 0, 50, .* yes or no.*target_type='continuous'"),
}


def keys_for(y):
    return np.arange(len(y)) % 2


@pytest.mark.parametrize("method", ["fit", "fit_transform", "partial_fit"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_the_target_read_as_before(backend, name, method):
    y, width, message = MISTAKES[name]
    encoder = TargetEncoder(backend=backend, cv=2)
    only_warning(lambda: getattr(encoder, method)(keys_for(y), y), f"Target 'y' .*{message}")
    assert len(encoder.get_feature_names_out()) == width
    encoder.partial_fit(keys_for(y), y)  # Said once is enough.


@pytest.mark.parametrize("container", ["pandas", "pandas objects", "pandas arrow", "polars", "arrow"])
@pytest.mark.parametrize("name", ["blank", "word", "codes with gaps", "counts"])
def test_in_every_container(container, name):
    y, _, message = MISTAKES[name]
    table = CONTAINERS[container]({"k": keys_for(y), "paid": y})
    only_warning(lambda: TargetEncoder().fit(table, "paid"), f"Target 'paid' .*{message}")


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
@pytest.mark.parametrize("name", ["blank", "word", "codes with gaps", "counts"])
def test_on_dask(name, method):
    import dask

    y, _, message = MISTAKES[name]
    table = dd.from_pandas(pd.DataFrame({"k": keys_for(y * 4), "y": y * 4}), npartitions=3)
    with dask.config.set(scheduler="sync"):
        only_warning(lambda: getattr(TargetEncoder(), method)(table, "y"), message)


@pytest.mark.parametrize("name", ["word", "codes with gaps", "counts", "flag"])
def test_a_stated_target_type_settles_it(name):
    y, _, _ = MISTAKES[name]
    for target_type in ["multiclass", "continuous"][: 1 if name == "word" else 2]:
        assert TargetEncoder(target_type=target_type).fit(keys_for(y), y).target_type_ == target_type


def test_a_first_batch_that_looked_binary(backend):
    def first():
        return TargetEncoder(backend=backend).partial_fit(list("aabb"), [0, 0, 1, 1])

    message = "looked binary .* becomes 6, .*target_type"
    encoder = only_warning(lambda: first().partial_fit(list("aabb"), [7, 2, 30, 3]), message)
    assert len(encoder.get_feature_names_out()) == 6
    only_warning(lambda: first().merge(TargetEncoder().fit(list("aabb"), [7, 2, 30, 3])), message)


def test_a_blank_that_comes_in_a_later_batch():
    encoder = TargetEncoder().partial_fit(list("ab"), ["yes", "no"])
    only_warning(lambda: encoder.partial_fit(list("ab"), ["yes", "N/A"]), "the blank 'N/A'")


@pytest.mark.parametrize(
    "labels",
    [
        [1, 2],
        [-1, 1],
        [2, 4],
        [0, 1, None],
        [True, False],
        [-1, 0, 1],
        [1, 2, 3, 5, 6, 7],
        [0, 10, 20, 30],
        [200, 404, 500],
        [0.0, 1.0, None],
        [1.0, 2.5, 3.0, None],
        [10.0, 11.0, 12.0, None],
        ["None", "Mild", "Severe"],
        ["NA", "EU", "?", "-"],
        [*"123456789", "10+"],
        ["3.5", "4.0", "4.5"],
        [f"{code:05d}" for code in range(50)],
    ],
    ids=str,
)
def test_ordinary_labels(labels):
    assert len(TargetEncoder().fit_transform(keys_for(labels * 12), labels * 12)) == 12 * len(labels)


def test_a_third_class_may_come_late():
    encoder = TargetEncoder().partial_fit(list("ab"), [0, 1]).partial_fit(list("ab"), [2, 1])
    assert_array_equal(encoder.classes_, [0, 1, 2])


@pytest.mark.parametrize(
    ("y", "expected"), [([1, 2, 5, 4], [2, 2, 2, 4]), ([0, 0, 17, 3], [0, 0, 0, 3]), ([1, 2, 2, 1], [1, 1, 1, 0])]
)
def test_quantiles_take_integers_for_amounts_unless_they_are_binary(backend, y, expected):
    encoder = TargetEncoder(stats="median", smooth=0, backend=backend).fit(list("aaab"), y)
    assert_allclose(encoder.transform(list("aaab"))[:, 0], expected)


def test_quantiles_of_many_integers():
    encoder = TargetEncoder(stats=["mean", "q0.9"], smooth=0).fit([1] * 101, np.arange(101))
    assert_allclose(encoder.transform([1]), [[50, 90]])
