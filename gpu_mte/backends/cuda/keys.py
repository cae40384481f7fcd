"""Learning and finding keys on the device; `keys.cu` describes the hash table."""

from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array, Values, is_array, is_cudf, take, to_host
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.cuda.lockstep import read_count

FIRST_ROOM = 2**21
"""How many distinct keys the first hash table has room for. Its 32 MB stay in a large GPU's cache."""


def factorize(values: Values) -> tuple[Array, Values]:
    if is_array(values):
        keys = packed(values)
        return _learn("learn_integers", (keys,), len(keys), 256**keys.itemsize, keys.dtype)
    codes, rows = _learn("learn_strings", _buffers(values), len(values), len(values))
    return codes, take(values, rows)


def factorize_pairs(left: Array, right: Array, left_size: int, right_size: int) -> tuple[Array, Array]:
    pairs = (packed(left, "int32"), packed(right, "int32"), right_size)
    return _learn("learn_pairs", pairs, len(left), left_size * right_size)


class HashIndex:
    """Over integers or strings. It is at most half full."""

    def __init__(self, distinct: Values) -> None:
        self._kind = "integers" if is_array(distinct) else "strings"
        self._distinct = (packed(distinct, "int64"),) if is_array(distinct) else _buffers(distinct)
        self._slots = _vacant_slots(len(distinct))
        table = (self._slots, len(self._slots))
        launch("keys.cu", f"fill_{self._kind}", len(distinct), *self._distinct, len(distinct), *table)
        self._filled = cupy.cuda.get_current_stream().record()  # Other threads read it from streams of their own.

    def find(self, values: Values) -> Array:
        n_rows, codes = len(values), cupy.empty(len(values), dtype="int32")
        if n_rows:
            cupy.cuda.get_current_stream().wait_event(self._filled)
            keys, item = ((packed(values),), values.dtype) if is_array(values) else (_buffers(values), "int64")
            table = (*map(packed, self._distinct), packed(self._slots), len(self._slots))
            launch("keys.cu", f"find_{self._kind}", n_rows, *keys, n_rows, *table, codes, item=item)
        return codes


def _learn(
    kernel: str, keys: tuple[Any, ...], n_rows: int, n_possible: int, item: Any = "int64"
) -> tuple[Array, Array]:
    """The codes, and what the kernel records of each distinct key."""
    codes, room = cupy.empty(n_rows, dtype="int32"), min(n_rows, n_possible, FIRST_ROOM)
    while True:
        slots, records, count = _vacant_slots(room), cupy.empty(room, dtype="int64"), cupy.zeros(1, dtype="uint64")
        launch("keys.cu", kernel, n_rows, *keys, n_rows, slots, len(slots), room, count, records, codes, item=item)
        del slots
        if (n_found := read_count(count, codes.nbytes + records.nbytes)) <= room:
            # The encoder keeps these, so they must not hold on to much more memory than they need.
            return codes, records[:n_found] if 2 * n_found >= room else records[:n_found].copy()
        room = min(n_rows, 8 * room)


def _vacant_slots(n_keys: int) -> Array:
    return cupy.zeros(1 << (2 * n_keys - 1).bit_length(), dtype="uint64")


def _buffers(strings: Values) -> tuple[Array, Array]:
    """The offsets and bytes of at least one string, on the device. Arrow's are sent as they are."""
    if is_cudf(strings):
        from gpu_mte.backends import cudf_buffers

        if not cudf_buffers.may_spill():
            return cudf_buffers.string_buffers(strings)
    strings = to_host(strings)
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    start, stop = int(offsets[0]), int(offsets[-1])
    on_device = cupy.asarray(offsets)
    if start:
        on_device -= start
    return on_device, cupy.asarray(np.frombuffer(data or b"", np.uint8)[start:stop])
