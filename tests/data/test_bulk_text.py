"""Long columns of strings and UUIDs, which are converted a block at a time."""

import random
from uuid import UUID

import numpy as np
import pytest

from gpu_mte.data.frames import read_column
from gpu_mte.errors import ColumnTypeError

N_ROWS = 20_000


def read_back(values):
    column = read_column(values, "key")
    texts = np.array(column.values.to_pylist(), dtype=object)
    return texts.tolist() if column.missing is None else np.where(column.missing, None, texts).tolist()


@pytest.mark.parametrize("odd", ["", "naïve 日本 🙂", "a\0b", "\0", None])
@pytest.mark.parametrize("row", [0, 8191, 8192, N_ROWS - 1])
def test_strings_come_through_unchanged(odd, row):
    values = ["x" * (number % 5) for number in range(N_ROWS)]
    values[row] = odd
    assert read_back(values) == values


@pytest.mark.parametrize("gap", [[], [None], [float("nan"), None]])
def test_uuids_are_spelled_as_str_does(gap):
    bits = random.Random(0).getrandbits
    uuids = [UUID(int=0), UUID(int=2**128 - 1), *(UUID(int=bits(128)) for _ in range(N_ROWS))]
    nones = [None] * len(gap)
    assert read_back([*gap, *uuids, *gap]) == [*nones, *map(str, uuids), *nones]


@pytest.mark.parametrize(("common", "odd"), [("a", b"a"), ("a", 1), (UUID(int=1), 1.5), (UUID(int=1), "a")])
def test_one_value_of_another_kind_is_refused(common, odd):
    with pytest.raises(ColumnTypeError, match="mixes"):
        read_column([common] * N_ROWS + [odd], "key")
