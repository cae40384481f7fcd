"""Learning and finding keys."""

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, Values, namespace, to_host
from gpu_mte.backends.threads import blocks, cached_property
from gpu_mte.backends.types import FIRST, UNKNOWN, KeyIndex

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

_MULTIPLIER = np.uint64(0xD1342543DE82EF95)
_CACHED_ROWS = 2**18
_MOST_ROWS_WITH_SLOTS = 2**22
"""Past this, a hash table that grows with the distinct values beats one with a slot for each row."""


def read_strings(backend: "Backend", objects: Array) -> Values | None:
    """Python's strings as Arrow's, with nulls for None, NaN and NA. None if there is anything else among them."""
    try:
        text = pa.array(objects, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeEncodeError):
        return None
    return text if text.type == pa.string() else None  # Bytes among the text would have made it binary.


def factorize(backend: "Backend", values: Values) -> tuple[Array, Values]:
    """A new array of codes from `FIRST`, and the distinct values in code order (any order).

    `values` is not empty and may live anywhere. It holds strings, or integers of any type but uint64, whose distinct
    values come back as int64. The distinct values share no memory that the caller can change.
    """
    values = to_host(values)
    if not isinstance(values, np.ndarray):
        return _factorize_by_arrow(values)
    low, high = int(values.min()), int(values.max())
    if fits_table(low, high, len(values)):
        return _factorize_dense(values, low, high)
    if len(values) > _MOST_ROWS_WITH_SLOTS:
        codes, distinct = _factorize_by_arrow(pa.array(values))
        return codes, distinct.to_numpy().astype(np.int64)
    examples = _example_rows(values, 1)
    rows = np.flatnonzero(examples == np.arange(len(values)))
    table = np.empty(len(values), dtype=np.int32)
    table[rows] = np.arange(FIRST, FIRST + len(rows), dtype=np.int32)
    return table.take(examples, mode="clip"), values[rows].astype(np.int64, copy=False)


def factorize_pairs(
    backend: "Backend", left: Array, right: Array, left_size: int, right_size: int
) -> tuple[Array, Array]:
    """`factorize` of `left * right_size + right`, for two columns of codes below these sizes."""
    return backend.factorize(pair_words(left, right, right_size))


def factorize_all_pairs(
    backend: "Backend", pairs: Sequence[tuple[Array, Array, int, int]]
) -> list[tuple[Array, Array]]:
    """`factorize_pairs` of each. A device starts them all, and then waits once for their sizes."""
    return backend.map(lambda pair: backend.factorize_pairs(*pair), pairs)


def class_numbers(backend: "Backend", values: Array) -> tuple[Array, int] | None:
    """A short cut for labels that are 0, 1, 2... with none left out: them as int32, and how many differ.

    `values` may live anywhere, holds integers or booleans, is not empty, and may be what is returned.
    None means "use `factorize`".
    """
    values = to_host(values)
    unsigned = values.view(f"u{values.itemsize}")  # Negative labels become large.
    numbers = values if values.dtype == np.int32 else np.empty(len(values), dtype=np.int32)

    def narrow(start: int, stop: int) -> int:
        if numbers is not values:
            numbers[start:stop] = values[start:stop]
        return int(unsigned[start:stop].max())

    n_classes = max(backend.threads.each_range(narrow, len(values), 2**17)) + 1
    if n_classes > 128:
        return None
    counts = np.zeros(n_classes, dtype=np.int64)
    for rows in blocks(len(numbers), 2**14):
        counts += np.bincount(numbers[rows], minlength=n_classes)
        if counts.all():
            return numbers, n_classes
    return None


def index(backend: "Backend", distinct: Values) -> KeyIndex:
    """A lookup structure over distinct values (at least one), which may live anywhere."""
    distinct = to_host(distinct)
    return _IntegerIndex(distinct) if isinstance(distinct, np.ndarray) else _StringIndex(distinct)


def take(backend: "Backend", table: Array, codes: Array) -> Array:
    """`table[codes]` for a 1-D table."""
    if backend.on_device:
        return table.take(codes)
    table, result = np.ascontiguousarray(table), np.empty(len(codes), dtype=table.dtype)
    for rows in blocks(len(codes), 2**15):  # NumPy widens the codes first, and a block of them stays in cache.
        table.take(codes[rows].astype(np.int64), out=result[rows], mode="clip")
    return result


def pair_words(left: Array, right: Array, right_size: int) -> Array:
    words = left.astype("int64")
    words *= right_size
    words += right
    return words


def is_dense(low: int, high: int, n_values: int) -> bool:
    """Whether a table with a slot for each id from `low` to `high` is small beside the data."""
    return high - low < min(2 * n_values + 256, 2**30)


def fits_table(low: int, high: int, n_values: int) -> bool:
    """`is_dense`, or so nearly that a table of a few megabytes, used once, beats hashing."""
    return is_dense(low, high, max(n_values, min(4 * n_values, 2**20)))


def _factorize_by_arrow(values: pa.Array) -> tuple[Array, pa.Array]:
    # Arrow's own pool takes memory in huge pages, and clearing those would outlast a small job.
    pool = pa.system_memory_pool() if len(values) <= _CACHED_ROWS else None
    encoded = pc.call_function("dictionary_encode", [values], memory_pool=pool)
    return encoded.indices.to_numpy() + FIRST, encoded.dictionary


def _example_rows(values: Array, attempt: int) -> Array:
    """For each row, the number of one row that stands for all those with its value.

    Every row writes its number in the slot that its value hashes to. Values that lose theirs try again.
    """
    n_bits = len(values).bit_length()
    hashes = _mix(values)
    for _ in range(1, attempt):
        hashes = _mix(hashes ^ (hashes >> 32))
    hashes >>= 64 - n_bits
    slots, table = hashes.view(np.int64), np.empty(2**n_bits, dtype=np.int32)
    table[slots] = np.arange(len(values), dtype=np.int32)
    slots[:] = table.take(slots, mode="clip")
    lost = np.flatnonzero(values.take(slots, mode="clip") != values)
    if len(lost):
        slots[lost] = lost[_example_rows(values[lost], attempt + 1)]
    return slots


def _factorize_dense(values: Array, low: int, high: int) -> tuple[Array, Array]:
    origin = 0 if 0 <= low <= high // 2 else low  # Ids that start near 0 are their own positions.

    def positions(rows: slice) -> Array:
        ids = values[rows]
        return np.subtract(ids, origin, dtype=np.int64) if origin else ids.astype(np.int64, copy=False)

    seen = np.zeros(high - origin + 1, dtype=bool)
    for rows in blocks(len(values)):
        seen[positions(rows)] = True
        if len(seen) < 2**16 and seen[low - origin :].all():
            break
    present, codes = np.flatnonzero(seen), np.empty(len(values), dtype=np.int32)
    if len(present) == high - low + 1:
        for rows in blocks(len(values)):
            codes[rows] = positions(rows)
            codes[rows] += FIRST - (low - origin)
    else:
        table = np.empty(len(seen), dtype=np.int32)
        table[present] = np.arange(FIRST, FIRST + len(present), dtype=np.int32)
        for rows in blocks(len(values)):
            table.take(positions(rows), out=codes[rows], mode="clip")
    return codes, present + origin


class _StringIndex:
    """Arrow hashes the whole vocabulary on each call, so small batches use a dictionary that is kept."""

    def __init__(self, distinct: Values) -> None:
        self._distinct = distinct

    def find(self, values: Values) -> Array:
        values = to_host(values)
        if len(values) > len(self._distinct) // 4 + 256:
            return pc.index_in(values, self._distinct).fill_null(UNKNOWN - FIRST).to_numpy() + FIRST
        strings = values.to_pylist()
        return np.fromiter(map(self._by_string.get, strings, repeat(UNKNOWN)), np.int32, len(strings))

    @cached_property
    def _by_string(self) -> dict[Any, int]:
        strings = self._distinct.to_numpy(zero_copy_only=False)
        return {value: code for code, value in enumerate(strings, FIRST)}


class _IntegerIndex:
    """Mixed words are spread evenly, so once they are sorted, a word's top bits say nearly where it stands."""

    def __init__(self, distinct: Array) -> None:
        mixed, n_bits = _mix(distinct), (2 * len(distinct)).bit_length()
        order = mixed.argsort()
        self._mixed, self._shift = mixed[order], np.uint64(64 - n_bits)
        self._codes = np.append(order + FIRST, UNKNOWN).astype(np.int32)
        self._starts = np.zeros(2**n_bits + 1, dtype=np.int32)
        np.add.at(self._starts[1:], self._buckets(self._mixed), np.int32(1))
        np.minimum(self._starts.cumsum(dtype=np.int32), len(mixed) - 1, out=self._starts)

    def find(self, values: Values) -> Array:
        words, codes = to_host(values), np.empty(len(values), dtype=np.int32)
        for rows in blocks(len(words)):
            codes[rows] = self._codes.take(self._search(_mix(words[rows])))
        return codes

    def _search(self, wanted: Array) -> Array:
        """Each word's position among the sorted ones, or -1."""
        at = self._starts.take(self._buckets(wanted))
        met = self._mixed.take(at)
        pending = np.flatnonzero(met < wanted)
        for _ in range(3):
            at[pending] += 1
            met[pending] = following = self._mixed.take(at[pending], mode="clip")
            pending = pending[following < wanted[pending]]
        at[pending] = self._mixed.searchsorted(wanted[pending])  # A crowded bucket costs no more than this.
        met[pending] = self._mixed.take(at[pending], mode="clip")
        at[met != wanted] = -1
        return at

    def _buckets(self, mixed: Array) -> Array:
        return (mixed >> self._shift).view(np.int64)


def _mix(words: Array) -> Array:
    """A bijection to uint64, so equal results mean equal words."""
    mixed = words.astype(np.int64).view(np.uint64)
    mixed *= _MULTIPLIER
    return mixed


def stable_order(codes: Array, size: int) -> Array:
    """The rows in order of code, and within a code in their own order."""
    xp = namespace(codes)
    if size <= 2**16:  # NumPy sorts narrow integers by radix.
        return xp.argsort(codes.astype("uint8" if size <= 2**8 else "uint16"), kind="stable")
    tagged = (codes.astype("int64") << 32) + xp.arange(len(codes), dtype="int64")
    tagged.sort()
    return tagged & 0xFFFFFFFF
