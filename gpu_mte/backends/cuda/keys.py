"""Learning and finding keys on the device; `keys.cu` describes the hash table."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array, Values, is_array, is_cudf, take, to_host
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import KeyIndex

FIRST_ROOM = 2**21
"""How many distinct keys the first hash table has room for. Its 32 MB stay in a large GPU's cache."""


def factorize(backend: Backend, values: Values) -> tuple[Array, Values]:
    if is_array(values):
        keys = packed(values)
        return _finish([_Learning("learn_integers", (keys,), len(keys), 256**keys.itemsize, keys.dtype)])[0]
    codes, rows = _finish([_Learning("learn_strings", _buffers(values), len(values), len(values))])[0]
    return codes, take(values, rows)


def factorize_pairs(
    backend: Backend, left: Array, right: Array, left_size: int, right_size: int
) -> tuple[Array, Array]:
    return factorize_all_pairs(backend, [(left, right, left_size, right_size)])[0]


def factorize_all_pairs(backend: Backend, pairs: Sequence[tuple[Array, Array, int, int]]) -> list[tuple[Array, Array]]:
    started = []
    for left, right, left_size, right_size in pairs:
        keys = (packed(left, "int32"), packed(right, "int32"), right_size)
        started.append(_Learning("learn_pairs", keys, len(left), left_size * right_size))
    return _finish(started)


def index(backend: Backend, distinct: Values) -> KeyIndex:
    return HashIndex(distinct)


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


class _Learning:
    """A queued pass that gives rows their codes. It is void if `count` comes out above `room`."""

    def __init__(self, kernel: str, keys: tuple[Any, ...], n_rows: int, n_possible: int, item: Any = "int64") -> None:
        self._kernel, self._keys, self._item = kernel, keys, item
        self.codes = cupy.empty(n_rows, dtype="int32")
        self.start(min(n_possible, FIRST_ROOM))

    def start(self, room: int) -> None:
        n_rows = len(self.codes)
        self.room = room = min(room, n_rows)
        self.records, self.count = cupy.empty(room, dtype="int64"), cupy.zeros(1, dtype="uint64")
        slots = _vacant_slots(room)
        table = (slots, len(slots), room, self.count, self.records)
        launch("keys.cu", self._kernel, n_rows, *self._keys, n_rows, *table, self.codes, item=self._item)


def _finish(started: list[_Learning]) -> list[tuple[Array, Array]]:
    """For each, the codes and what its kernel records of each distinct key. One wait brings all their counts."""
    counts = started[0].count if len(started) == 1 else cupy.concatenate([one.count for one in started])
    results = []
    for one, count in zip(started, counts.tolist(), strict=True):
        while count > one.room:
            one.start(8 * one.room)
            count = one.count.item()
        # The encoder keeps the records, so they must not hold on to much more memory than they need.
        results.append((one.codes, one.records[:count] if 2 * count >= one.room else one.records[:count].copy()))
    return results


def _vacant_slots(n_keys: int) -> Array:
    return cupy.zeros(1 << (2 * n_keys - 1).bit_length(), dtype="uint64")


def _buffers(strings: Values) -> tuple[Array, Array]:
    """The offsets and bytes of at least one string, on the device. Arrow's are sent as they are."""
    if is_cudf(strings) and not sys.modules["cudf"].get_option("spill"):  # Taking an address would pin the buffer.
        column, _ = strings.to_pylibcudf()
        offsets = column.child(0)
        first = column.offset() + offsets.offset()
        dtype, width = ("int64", 8) if offsets.type().id().name == "INT64" else ("int32", 4)
        own_offsets = _bytes_of(offsets)[width * first : width * (first + len(strings) + 1)].view(dtype)
        return own_offsets.astype("int64", copy=False), _bytes_of(column)
    strings = to_host(strings)
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    start, stop = int(offsets[0]), int(offsets[-1])
    on_device = cupy.asarray(offsets)
    if start:
        on_device -= start
    return on_device, cupy.asarray(np.frombuffer(data or b"", np.uint8)[start:stop])


def _bytes_of(column: Any) -> Array:
    data = column.data()
    return cupy.empty(0, dtype="uint8") if data is None or not data.size else cupy.asarray(data).view("uint8")
