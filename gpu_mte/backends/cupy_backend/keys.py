"""Learning and finding keys: integers on the device, and strings on the host."""

import cupy
import numpy as np

from gpu_mte.arrays import Array, Values
from gpu_mte.backends.cupy_backend.launch import launch, packed
from gpu_mte.backends.numpy_keys import StringIndex, is_dense
from gpu_mte.backends.protocol import KeyIndex

FIRST_ROOM = 2**21
"""How many distinct keys the first hash table has room for. Its 32 MB stay in a large GPU's cache."""


def factorize(keys: Array) -> tuple[Array, Array]:
    """The distinct keys come out sorted, so that no code depends on which thread won a race."""
    low, high = _extent(keys)
    if is_dense(low, high, len(keys)):
        distinct = _distinct_ids(keys, low, high)
        return DirectIndex(distinct, low, high).find(keys), distinct
    distinct = _distinct_words(keys, low)
    return HashedIndex(distinct).find(keys), distinct


def index(distinct: Array) -> KeyIndex:
    low, high = _extent(distinct)
    # Up to eight ids a key, a direct table is no larger than a hashed one.
    is_direct = is_dense(low, high, 4 * len(distinct))
    built = DirectIndex(distinct, low, high) if is_direct else HashedIndex(distinct)
    cupy.cuda.get_current_stream().synchronize()  # Other threads will read it from streams of their own.
    return built


class DirectIndex:
    """A code for each id from `low` to `high`."""

    def __init__(self, distinct: Array, low: int, high: int) -> None:
        self._low, self._table = low, cupy.zeros(high - low + 1, dtype="int32")
        _over_keys("fill_direct", distinct, low, self._table)

    def find(self, values: Values) -> Array:
        codes = cupy.empty(len(values), dtype="int32")
        _over_keys("find_direct", packed(values), self._low, packed(self._table), len(self._table), codes)
        return codes


class HashedIndex:
    """Open addressing over (key, code) pairs, at most half full."""

    def __init__(self, distinct: Array) -> None:
        self._table = cupy.zeros((_capacity(len(distinct)), 2), dtype="int64")
        _over_keys("fill_hashed", distinct, self._table, len(self._table))

    def find(self, values: Values) -> Array:
        codes = cupy.empty(len(values), dtype="int32")
        _over_keys("find_hashed", packed(values), packed(self._table), len(self._table), codes)
        return codes


class HostTextIndex(StringIndex):
    """Looks strings up on the host, and sends only their codes to the device."""

    def find(self, values: Values) -> Array:
        return cupy.asarray(super().find(values))


def _extent(keys: Array) -> tuple[int, int]:
    limits = np.iinfo(np.int64)
    extent = cupy.asarray([limits.max, limits.min], dtype="int64")
    _over_keys("find_extent", keys, extent)
    low, high = extent.tolist()
    return low, high


def _distinct_ids(keys: Array, low: int, high: int) -> Array:
    n_ids = high - low + 1
    seen, flags = cupy.zeros(-(-n_ids // 32), dtype="uint32"), cupy.empty(n_ids, dtype="uint8")
    _over_keys("mark_seen", keys, low, seen)
    launch("keys.cu", "unpack_seen", n_ids, seen, n_ids, flags, item=keys.dtype)
    return cupy.flatnonzero(flags) + low


def _distinct_words(keys: Array, low: int) -> Array:
    """`low` is known to be among the keys, so it can mark vacant slots without being mistaken for one."""
    room = min(len(keys), FIRST_ROOM)
    while True:
        slots = cupy.full(_capacity(room), low, dtype="int64")
        distinct, count = cupy.full(1 + room, low, dtype="int64"), cupy.zeros(1, dtype="uint64")
        _over_keys("collect_distinct", keys, low, slots, len(slots), distinct[1:], room, count)
        del slots
        if (n_found := count.item()) <= room:
            return cupy.sort(distinct[: 1 + n_found])
        room = min(len(keys), 8 * room)


def _capacity(n_keys: int) -> int:
    return 1 << (2 * n_keys - 1).bit_length()


def _over_keys(kernel: str, keys: Array, *arguments: Array | int) -> None:
    launch("keys.cu", kernel, len(keys), keys, len(keys), *arguments, item=keys.dtype)
