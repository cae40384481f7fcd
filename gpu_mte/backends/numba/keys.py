"""Learning and finding integer keys: by position where ids are dense, else in a hash table.

A hash table is a flat int64 array of (key, code) pairs with linear probing; code `UNKNOWN` marks a free slot.
"""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import AHEAD, count_bits, fold_multiply, frozen, inline, kernel, prefetch
from gpu_mte.backends.numpy.keys import fits_table, is_dense, pair_words
from gpu_mte.backends.threads import Threads, split
from gpu_mte.backends.types import FIRST, UNKNOWN

_SAMPLE = 2**14
_ROWS_PER_PARTITION = 2**15


def factorize_integers(keys: Array, threads: Threads) -> tuple[Array, Array]:
    keys = _widened(keys)
    codes = np.empty(len(keys), dtype=np.int32)
    sample = frozen(keys[:: max(1, len(keys) // _SAMPLE)])
    low, high = _bounds(sample)
    if fits_table(low, high, len(keys)):
        lows, highs = zip(*threads.each_range(lambda a, b: _bounds(keys[a:b]), len(keys)), strict=True)
        if fits_table(min(lows), max(highs), len(keys)):
            return codes, _factorize_dense(keys, min(lows), max(highs), codes, threads)
    if len(keys) >= 8 * _SAMPLE and len(_learn_all(sample, codes[: len(sample)])) > 0.8 * len(sample):
        return codes, _factorize_many(keys, codes, threads)
    return codes, _learn_all(keys, codes)


class IntegerIndex:
    def __init__(self, distinct: Array, threads: Threads) -> None:
        distinct = frozen(distinct.astype(np.int64, copy=False))
        self._low, high = _bounds(distinct)
        self._is_dense = is_dense(self._low, high, 4 * len(distinct))
        if self._is_dense:
            table = np.full(high - self._low + 1, UNKNOWN, dtype=np.int32)
            table[distinct - self._low] = np.arange(FIRST, FIRST + len(distinct), dtype=np.int32)
        else:
            table = np.zeros(2 * _capacity(len(distinct)), dtype=np.int64)
            _fill(table, distinct)
        self._table, self._threads = frozen(table), threads

    def find(self, values: Values) -> Array:
        keys, threads = _widened(to_host(values)), self._threads
        codes = np.empty(len(keys), dtype=np.int32)
        if self._is_dense:
            threads.each_range(lambda a, b: _find_dense(self._table, self._low, keys[a:b], codes[a:b]), len(keys))
        else:
            threads.each_range(lambda a, b: _find(self._table, keys[a:b], codes[a:b]), len(keys))
        return codes


def factorize_pairs(
    backend: Backend, left: Array, right: Array, left_size: int, right_size: int
) -> tuple[Array, Array]:
    left, right, span, threads = frozen(left), frozen(right), left_size * right_size, backend.threads
    if span >= 2**31:
        return factorize_integers(pair_words(left, right, right_size), threads)
    words = np.empty(len(left), dtype=np.int32)
    threads.each_range(lambda a, b: _pair(left[a:b], right[a:b], right_size, words[a:b]), len(words))
    if span > min(256 * len(words), 2**27):  # Up to here, even a sparse table of bits is quicker than a hash table.
        return factorize_integers(words, threads)
    return words, _factorize_dense(frozen(words), 0, span - 1, words, threads)


def take(backend: Backend, table: Array, codes: Array) -> Array:
    result = np.empty(len(codes), dtype=table.dtype)
    table, codes = frozen(table), frozen(codes)
    backend.threads.each_range(lambda a, b: _take(table, codes[a:b], result[a:b]), len(codes))
    return result


def _widened(keys: Array) -> Array:
    """Two integer types rather than seven keep compilation short."""
    return frozen(keys.astype(np.int32 if np.can_cast(keys.dtype, np.int32) else np.int64, copy=False))


def _factorize_dense(keys: Array, low: int, high: int, codes: Array, threads: Threads) -> Array:
    """Fills `codes`, which may be the memory of `keys`, and returns the distinct keys."""
    span = high - low + 1
    ranks, distinct = np.full(span // 32 + 1, 0, np.uint64), np.empty(min(span, len(keys)), dtype=np.int64)
    n_first = 64 * span + _SAMPLE
    n_distinct = _rank_bits(keys[:n_first], low, ranks, distinct)
    if n_distinct < span and n_first < len(keys):  # The first rows often hold every id.
        n_distinct = _rank_bits(keys[n_first:], low, ranks, distinct)
    threads.each_range(lambda a, b: _rank(ranks if n_distinct < span else None, low, keys[a:b], codes[a:b]), len(keys))
    return distinct[:n_distinct].copy()


def _factorize_many(keys: Array, codes: Array, threads: Threads) -> Array:
    """Keys are split by hash into partitions, whose tables fit in cache and need no locks."""
    n_partitions = min(256, 1 << (len(keys) // _ROWS_PER_PARTITION).bit_length())
    parts = [slice(*part) for part in split(len(keys), 2 * threads.n_threads)]
    counts = np.zeros((len(parts), n_partitions), dtype=np.int64)
    threads.map(lambda part: _count_partitions(keys[parts[part]], counts[part]), range(len(parts)))
    edges = np.append(0, counts.sum(axis=0).cumsum())
    cursors = edges[:-1] + counts.cumsum(axis=0) - counts

    scattered = np.empty(len(keys), dtype=np.int64)
    threads.map(lambda part: _scatter(keys[parts[part]], cursors[part].copy(), scattered), range(len(parts)))
    local_codes = np.empty(len(keys), dtype=np.int32)

    def learn(partition: int) -> Array:
        rows = slice(edges[partition], edges[partition + 1])
        return scattered[rows][: _learn(frozen(scattered[rows]), local_codes[rows], scattered[rows], 2**13)]

    local = threads.map(learn, range(n_partitions))
    sizes = np.array([len(part) for part in local])
    bases = sizes.cumsum() - sizes
    threads.map(
        lambda part: _collect(keys[parts[part]], cursors[part].copy(), local_codes, bases, codes[parts[part]]),
        range(len(parts)),
    )
    return np.concatenate(local)


def _learn_all(keys: Array, codes: Array) -> Array:
    distinct = np.empty(len(keys), dtype=np.int64)  # Pages that are never written cost nothing.
    return distinct[: _learn(keys, codes, distinct, 2**10)].copy()


def _learn(keys: Array, codes: Array, distinct: Array, room: int) -> int:
    """Code keys by first appearance and return their number. `distinct` may be the memory of `keys`."""
    row, count, homes = 0, 0, np.empty(256, dtype=np.uint64)
    while row < len(keys):
        table = np.zeros(2 * _capacity(min(room, len(keys))), dtype=np.int64)
        _fill(table, frozen(distinct[:count]))
        row, count = _learn_until_full(table, keys, codes, distinct, homes, row, count, room)
        room *= 4 if room < 2**14 else 2
    return count


def _capacity(n_keys: int) -> int:
    """A small table is kept nearly empty, since there a collision costs more than the memory does."""
    capacity = 1024
    while capacity < n_keys * (8 if capacity < 2**16 else 2):
        capacity *= 2
    return capacity


@inline
def _hash(key: Any) -> Any:
    """Every bit of the key reaches every bit of the hash, so patterned ids spread like random ones."""
    word = fold_multiply(np.uint64(np.int64(key)), np.uint64(0xD6E8FEB86659FD93))
    return fold_multiply(word, np.uint64(0x9E3779B97F4A7C15))


@inline
def _partition(key: Any, n_partitions: int) -> Any:
    return ((np.uint64(np.int64(key)) * np.uint64(0xA0761D6478BD642F)) >> np.uint64(56)) & np.uint64(n_partitions - 1)


@inline
def _home(table: Array, key: Any) -> Any:
    return _hash(key) & np.uint64(len(table) - 2)


@inline
def _probe(table: Array, key: Any, slot: Any) -> Any:
    """From the key's home, the position of its code, or of the free slot where that belongs."""
    while table[slot] != key and table[slot + np.uint64(1)] != UNKNOWN:
        slot = (slot + np.uint64(2)) & np.uint64(len(table) - 2)
    return slot + np.uint64(1)


@kernel
def _fill(table: Array, distinct: Array) -> None:
    for i in range(len(distinct)):
        if i + AHEAD < len(distinct):
            prefetch(table, _home(table, distinct[i + AHEAD]))
        slot = _probe(table, distinct[i], _home(table, distinct[i]))
        table[slot - np.uint64(1)] = distinct[i]
        table[slot] = FIRST + i


@kernel
def _learn_until_full(
    table: Array, keys: Array, codes: Array, distinct: Array, homes: Array, start: int, count: int, room: int
) -> tuple[int, int]:
    """Keys are hashed a few at a time before they are looked up, so that their slots arrive from memory meanwhile."""
    for first in range(start, len(keys), len(homes)):
        base, length = np.uint64(first), np.uint64(min(len(homes), len(keys) - first))
        for i in range(length):
            homes[i] = _home(table, keys[base + i])
            prefetch(table, homes[i])
        for i in range(length):
            key = keys[base + i]
            slot = _probe(table, key, homes[i])
            code = table[slot]
            if code == UNKNOWN:
                if count == room:
                    return np.int64(base + i), count  # type: ignore[return-value]
                code = FIRST + count
                table[slot - np.uint64(1)] = distinct[count] = key
                table[slot] = code
                count += 1
            codes[base + i] = code
    return len(keys), count


@kernel
def _find(table: Array, keys: Array, codes: Array) -> None:
    is_large = len(table) > 2**16
    for row in range(len(keys)):
        if is_large and row + AHEAD < len(keys):
            prefetch(table, _home(table, keys[row + AHEAD]))
        codes[row] = table[_probe(table, keys[row], _home(table, keys[row]))]


@kernel
def _count_partitions(keys: Array, counts: Array) -> None:
    for row in range(len(keys)):
        counts[_partition(keys[row], len(counts))] += 1


@kernel
def _scatter(keys: Array, cursors: Array, scattered: Array) -> None:
    for row in range(len(keys)):
        partition = _partition(keys[row], len(cursors))
        position = cursors[partition]
        cursors[partition] = position + 1
        prefetch(scattered, position + 16)
        scattered[np.uint64(position)] = keys[row]


@kernel
def _collect(keys: Array, cursors: Array, local_codes: Array, bases: Array, codes: Array) -> None:
    for row in range(len(keys)):
        partition = _partition(keys[row], len(cursors))
        position = cursors[partition]
        cursors[partition] = position + 1
        prefetch(local_codes, position + 32)
        codes[row] = local_codes[np.uint64(position)] + bases[partition]


@kernel
def _bounds(keys: Array) -> tuple[int, int]:
    low = high = keys[0]
    for row in range(len(keys)):
        low, high = min(low, keys[row]), max(high, keys[row])
    return low, high


@kernel
def _rank(ranks: Array, low: int, keys: Array, codes: Array) -> None:
    """None for `ranks` means that no id is left out."""
    for row in range(len(keys)):
        offset = np.uint64(keys[row] - low)
        if ranks is None:
            codes[row] = offset + np.uint64(FIRST)
        else:
            word, below = ranks[offset >> np.uint64(5)], (np.uint64(1) << (offset & np.uint64(31))) - np.uint64(1)
            codes[row] = (word >> np.uint64(32)) + count_bits(word & below)


@kernel
def _rank_bits(keys: Array, low: int, ranks: Array, distinct: Array) -> int:
    """Add keys to `ranks`, list all that it holds in `distinct`, and return their number.

    A word of `ranks` has a bit for each of 32 ids, and above those the first one's code. That stays in cache.
    """
    one, n_distinct = np.uint64(1), 0
    for row in range(len(keys)):
        offset = np.uint64(keys[row] - low)
        ranks[offset >> np.uint64(5)] |= one << (offset & np.uint64(31))
    for at in range(len(ranks)):
        bits = ranks[at] & np.uint64(0xFFFFFFFF)
        ranks[at] = bits | np.uint64(FIRST + n_distinct) << np.uint64(32)
        while bits != 0:
            distinct[np.uint64(n_distinct)] = low + 32 * at + np.int64(count_bits(~bits & (bits - one)))
            n_distinct += 1
            bits &= bits - one
    return n_distinct


@kernel
def _find_dense(table: Array, low: int, keys: Array, codes: Array) -> None:
    for row in range(len(keys)):
        offset = np.uint64(np.int64(keys[row])) - np.uint64(low)
        codes[row] = table[offset] if offset < np.uint64(len(table)) else UNKNOWN


@kernel
def _take(table: Array, codes: Array, out: Array) -> None:
    for row in range(len(codes)):
        out[row] = table[np.uint32(codes[row])]


@kernel
def _pair(left: Array, right: Array, right_size: int, out: Array) -> None:
    for row in range(len(out)):
        out[row] = left[row] * right_size + right[row]
