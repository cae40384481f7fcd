"""Python's strings as Arrow's."""

import sys

import numpy as np
import pandas as pd
import pytest

from gpu_mte.backends import select_backend

N_ROWS = 70_000


@pytest.fixture(params=["numpy", "numba"])
def read(request):
    return select_backend(request.param, "host", 0).read_strings


def strings():
    return np.array(["x" * (number % 40) for number in range(N_ROWS)], dtype=object)


class Name(str):
    pass


@pytest.mark.parametrize("odd", ["naïve 日本 🙂", "a\0b", "long" * 2**20, Name("a"), np.str_("a")], ids=range(5))
def test_strings_come_through_unchanged(read, odd):
    values = strings()
    values[[0, 2**15 - 1, 2**15, -1]] = [odd] * 4
    n_references = sys.getrefcount(odd)
    for part in (values, values[::-3]):
        assert read(part).to_pylist() == part.tolist()
    assert sys.getrefcount(odd) == n_references


def test_gaps_become_nulls(read):
    values, rows = strings(), [0, 1, 2, 2**15, N_ROWS - 1]
    values[rows] = [None, None, float("nan"), pd.NA, np.nan]
    text = read(values)
    values[rows] = None
    assert text.to_pylist() == values.tolist()


@pytest.mark.parametrize("odd", [b"a", 1, 1.5, "\ud800", ("a",)], ids=range(5))
def test_anything_else_is_left_to_the_caller(read, odd):
    values = strings()
    values[-2] = odd
    assert read(values) is None
