"""A vocabulary that needs no index, for a saved encoder that has millions of combinations and meets a few rows."""

from bisect import bisect_left
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values
from gpu_mte.backends import FIRST, UNKNOWN, Backend
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.sharing import cached_property


class SortedIntegers(Vocabulary):
    """`values` rise and are on the host, in an integer type as narrow as they allow."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SortedIntegers, (self.type, self.values)

    def find_one(self, value: int) -> int:
        position = bisect_left(self._items, value)
        return FIRST + position if position < len(self._items) and self._items[position] == value else UNKNOWN

    def _look_up(self, values: Values, backend: Backend) -> Array:
        if backend.on_device or len(values) > len(self):  # An index is then small beside the rows, and faster.
            return self._indexed._look_up(values, backend)
        positions = self.values.searchsorted(values.astype(self.values.dtype)).clip(None, len(self) - 1)
        return np.where(self.values[positions] == values, FIRST + positions, UNKNOWN).astype("int32")

    @cached_property
    def _items(self) -> memoryview:
        return memoryview(self.values)

    @cached_property
    def _indexed(self) -> Vocabulary:
        return Vocabulary(self.type, self.values.astype("int64"))


def narrowed(values: Array) -> Array:
    """In the smallest unsigned type of up to 32 bits that holds them all exactly, or as they are."""
    if values.size and values.min() >= 0 and (largest := values.max()) < 2**32:
        narrow = values.astype(np.min_scalar_type(int(largest)), copy=False)
        if np.array_equal(narrow, values):
            return narrow
    return values
