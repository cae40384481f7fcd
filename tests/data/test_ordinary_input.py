"""Columns as loops and readers leave them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpu_mte import ColumnTypeError, TargetEncoder, metrics


class Tensor:
    """Like a scalar on a device: it gives its number, but not an array."""

    ndim, shape = 0, ()

    def __init__(self, number):
        self.item = lambda: number

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion is not allowed.")


@pytest.mark.parametrize("box", [np.array, Tensor])
def test_lists_of_arrays_without_dimensions_are_read_as_their_numbers(box):
    keys, y = list(map(box, [2**53, 2**53, 2**53 + 1])), list(map(box, [1.0, 2.0, 7.0]))
    assert_array_equal(TargetEncoder(smooth=0).fit(keys, y).transform([2**53, 2**53 + 1]), [[1.5], [7]])
    true, predicted = list(map(box, [0, 1, 1])), list(map(box, [0, 0, 1]))
    assert_array_equal(metrics.confusion_matrix(true, predicted), [[1, 0], [1, 1]])


def test_such_arrays_may_hold_text_dates_and_gaps():
    for first, second in [("a", "b"), (np.datetime64(1, "ns"), np.datetime64(2, "ns"))]:
        keys = [np.array(first), np.array(second), np.ma.masked]
        assert_array_equal(TargetEncoder(smooth=0).fit(keys, [1.0, 2, 6]).transform([second, None]), [[2], [6]])


def test_a_column_read_in_chunks_is_refused_with_the_way_to_read_it():
    with pytest.raises(ColumnTypeError, match=r"'id' mixes number and text .* 1 and 'A3'.*dtype=str.*leading zeros"):
        TargetEncoder().fit(pd.DataFrame({"id": [1, 2, "A3"]}), [0, 1, 0])


def test_the_word_that_keeps_amounts_from_being_numbers_is_named(backend):
    with pytest.raises(ColumnTypeError, match="must hold numbers, but holds text, such as '#DIV/0!'"):
        TargetEncoder(target_type="continuous", backend=backend).fit([1, 1, 2], ["1.5", "#DIV/0!", "3"])
