"""Learning and finding keys on the host without compiled code of our own."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.protocol import FIRST, UNKNOWN


def is_dense(low: int, high: int, n_values: int) -> bool:
    """Whether a table with a slot for each id from `low` to `high` is small beside the data."""
    return high - low < min(2 * n_values + 256, 2**30)


def factorize(values: Values) -> tuple[Array, Values]:
    if isinstance(values, np.ndarray):
        low, high = int(values.min()), int(values.max())
        if is_dense(low, high, len(values)):
            offsets = np.subtract(values, low, dtype=np.int64)
            seen = np.zeros(high - low + 1, dtype=bool)
            seen[offsets] = True
            return (seen.cumsum(dtype=np.int32) + (FIRST - 1)).take(offsets), np.flatnonzero(seen) + low
        codes, distinct = factorize(pa.array(values.astype(np.int64, copy=False)))
        return codes, distinct.to_numpy()
    encoded = values.dictionary_encode()
    return encoded.indices.to_numpy() + FIRST, encoded.dictionary


class HostIndex:
    """Arrow hashes the whole vocabulary on each call, so small batches use a structure that is kept."""

    def __init__(self, distinct: Values) -> None:
        self._distinct = distinct

    def find(self, values: Values) -> Array:
        values = to_host(values)
        is_words = isinstance(values, np.ndarray)
        if is_words:
            values = values.astype(np.int64, copy=False)
        if len(values) > len(self._distinct) // 4 + 256:
            positions = pc.index_in(pa.array(values) if is_words else values, pa.array(self._distinct))
            return positions.fill_null(UNKNOWN - FIRST).to_numpy() + FIRST
        if is_words:
            words, codes = self._sorted
            nearest = words.searchsorted(values).clip(max=len(words) - 1)
            return np.where(words[nearest] == values, codes[nearest], np.int32(UNKNOWN))
        return np.array([self._by_string.get(value, UNKNOWN) for value in values.to_pylist()], dtype=np.int32)

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = self._distinct.argsort()
        return self._distinct[order], (order + FIRST).astype(np.int32)

    @cached_property
    def _by_string(self) -> dict[Any, int]:
        strings = self._distinct.to_numpy(zero_copy_only=False)
        return {value: code for code, value in enumerate(strings, FIRST)}
