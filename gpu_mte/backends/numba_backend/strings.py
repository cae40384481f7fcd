"""Learning and finding strings straight from Arrow's buffers, through one 64-bit word each.

A string of up to seven bytes is its own word, and so is what follows a prefix that a whole column shares. A longer
one is hashed, and every row is then compared byte by byte with the string that its code stands for; a collision makes
the job start over with a new seed.
"""

from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.numba_backend import integers
from gpu_mte.backends.numba_backend.jit import (
    AHEAD,
    fold_multiply,
    frozen,
    helper,
    kernel,
    load_word,
    prefetch,
    store_word,
)
from gpu_mte.backends.protocol import FIRST, UNKNOWN
from gpu_mte.backends.threads import Threads


def factorize(strings: pa.Array, threads: Threads) -> tuple[Array, pa.Array]:
    if (packed := _factorize_suffixes(strings, threads)) is not None:
        return packed
    seeds = count()
    while True:
        row_words, _ = fingerprints(strings, next(seeds), threads)
        codes, distinct_words = integers.factorize(row_words, threads)
        del row_words
        distinct = _examples(strings, codes, len(distinct_words), threads)
        if not _reject_mismatches(strings, codes, distinct, threads):
            return codes, distinct


def _factorize_suffixes(strings: pa.Array, threads: Threads) -> tuple[Array, pa.Array] | None:
    """For ids such as "user_1234567", which need no hashing or comparing. None if some row is not of that form."""
    offsets, data = _buffers(strings)
    n_shared = max(0, max(threads.each_range(lambda a, b: _longest(offsets[a : b + 1]), len(strings))) - 7)
    if n_shared > offsets[1] - offsets[0]:
        return None
    prefix = frozen(np.append(data[offsets[0] :][:n_shared], np.zeros(8, dtype=np.uint8)))
    row_words = np.empty(len(strings), dtype=np.int64)
    if not all(threads.each_range(lambda a, b: _pack(offsets[a : b + 1], data, prefix, row_words[a:b]), len(strings))):
        return None
    codes, packed = integers.factorize(row_words, threads)
    new_offsets = np.zeros(len(packed) + 1, dtype=np.int64)
    np.cumsum((packed >> 56) + n_shared, out=new_offsets[1:])
    new_data = np.empty(new_offsets[-1] + 8, dtype=np.uint8)
    _unpack(packed, prefix, new_offsets, new_data)
    return codes, _from_buffers(strings.type, new_offsets, new_data[:-8])


class StringIndex:
    def __init__(self, distinct: pa.Array, threads: Threads) -> None:
        self._distinct = distinct
        for self._seed in count():
            own_words, _ = fingerprints(distinct, self._seed, threads)
            self._words = integers.IntegerIndex(own_words)
            if np.array_equal(self._words.find(own_words, threads), np.arange(FIRST, FIRST + len(distinct))):
                break

    def find(self, values: Values, threads: Threads) -> Array:
        strings = to_host(values)
        row_words, all_short = fingerprints(strings, self._seed, threads)
        codes = self._words.find(row_words, threads)
        if not all_short:
            _reject_mismatches(strings, codes, self._distinct, threads)
        return codes


def fingerprints(strings: pa.Array, seed: int, threads: Threads) -> tuple[Array, bool]:
    """A word for each string, and whether all of them are exact."""
    offsets, data = _buffers(strings)
    out = np.empty(len(strings), dtype=np.int64)
    return out, all(threads.each_range(lambda a, b: _fingerprint(offsets[a : b + 1], data, seed, out[a:b]), len(out)))


def _buffers(strings: pa.Array) -> tuple[Array, Array]:
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return frozen(offsets), frozen(np.frombuffer(data or b"", np.uint8))


def _from_buffers(type: pa.DataType, offsets: Array, data: Array) -> pa.Array:
    return pa.Array.from_buffers(type, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _examples(strings: pa.Array, codes: Array, n_distinct: int, threads: Threads) -> pa.Array:
    """One row's string for each code."""
    offsets, data = _buffers(strings)
    rows = np.full(n_distinct, -1, dtype=np.int32)
    if n_distinct < 2**16:  # Threads would fight over so small a table, and the first rows often fill it.
        _note_first_rows(codes, rows)
    else:
        threads.each_range(lambda a, b: _note_rows(codes, a, b, rows), len(codes))
    starts = np.empty(n_distinct, dtype=np.int64)
    new_offsets = np.zeros(n_distinct + 1, dtype=np.int64)
    threads.each_range(lambda a, b: _locate(offsets, rows[a:b], starts[a:b], new_offsets[a + 1 : b + 1]), n_distinct)
    new_offsets.cumsum(out=new_offsets)
    new_data = np.empty(new_offsets[-1], dtype=np.uint8)
    threads.each_range(lambda a, b: _copy(data, starts[a:b], new_offsets[a : b + 1], new_data), n_distinct)
    return _from_buffers(strings.type, new_offsets, new_data)


def _reject_mismatches(strings: pa.Array, codes: Array, distinct: pa.Array, threads: Threads) -> int:
    """Make `UNKNOWN` each code that stands for another string than its row's. Returns how many there were."""
    offsets, data = _buffers(strings)
    known = _buffers(distinct)
    return sum(threads.each_range(lambda a, b: _compare(offsets[a : b + 1], data, codes[a:b], *known), len(codes)))


@helper
def _short_word(data: Array, start: int, length: int) -> Any:
    """Up to seven bytes, and above them their number."""
    word = np.uint64(length << 56)
    if start + 8 <= len(data):
        return word | load_word(data, start) & ((np.uint64(1) << np.uint64(8 * length)) - np.uint64(1))
    for byte in range(length):
        word |= np.uint64(data[start + byte]) << np.uint64(8 * byte)
    return word


@helper
def _prefetch_string(data: Array, start: int, length: int) -> None:
    """Every cache line of it, up to where the processor sees the pattern for itself."""
    prefetch(data, start + length - 1)
    done = 0
    while done < length and done < 256:
        prefetch(data, start + done)
        done += 64


@kernel
def _longest(offsets: Array) -> int:
    longest = 0
    for row in range(len(offsets) - 1):
        length = offsets[row + 1] - offsets[row]
        longest = length if length > longest else longest
    return longest


@kernel
def _pack(offsets: Array, data: Array, prefix: Array, out: Array) -> bool:
    """The word of what follows `prefix`, which is padded by eight bytes. False at the first row that lacks it."""
    n_shared = len(prefix) - 8
    n_whole, n_left = n_shared & ~7, n_shared & 7
    last_word = _short_word(prefix, n_whole, n_left)
    for row in range(len(out)):
        start, length = offsets[row], offsets[row + 1] - offsets[row]
        if length < n_shared or _short_word(data, start + n_whole, n_left) != last_word:
            return False
        done = 0
        while done < n_whole:
            if load_word(data, start + done) != load_word(prefix, done):
                return False
            done += 8
        out[row] = _short_word(data, start + n_shared, length - n_shared)
    return True


@kernel
def _unpack(packed: Array, prefix: Array, offsets: Array, data: Array) -> None:
    """Whole words are written, and what follows overwrites their excess."""
    n_shared = len(prefix) - 8
    for i in range(len(packed)):
        done = 0
        while done < n_shared:
            store_word(data, offsets[i] + done, load_word(prefix, done))
            done += 8
        store_word(data, offsets[i] + n_shared, packed[i])


@kernel
def _fingerprint(offsets: Array, data: Array, seed: int, out: Array) -> bool:
    all_short = True
    # Bytes that equal one of these make a product 0, so both change with the seed.
    salt = fold_multiply(np.uint64(seed + 1), np.uint64(0x9E3779B97F4A7C15))
    pepper = fold_multiply(salt, np.uint64(0xBF58476D1CE4E5B9))
    for row in range(len(out)):
        start, stop = offsets[row], offsets[row + 1]
        if stop - start < 8:
            out[row] = _short_word(data, start, stop - start)
            continue
        all_short = False
        word = pepper * np.uint64(2 * (stop - start) + 1)
        while start < stop - 16:
            word = fold_multiply(load_word(data, start) ^ salt, load_word(data, start + 8) ^ word)
            start += 16
        start = start if start < stop - 8 else stop - 8
        word = fold_multiply(load_word(data, start) ^ salt, load_word(data, stop - 8) ^ word)
        out[row] = word | np.uint64(1 << 63)  # The top bit keeps hashes apart from short strings.
    return all_short


@kernel
def _note_rows(codes: Array, start: int, stop: int, rows: Array) -> None:
    for row in range(start, stop):
        rows[np.uint32(codes[np.uint64(row)] - FIRST)] = row


@kernel
def _note_first_rows(codes: Array, rows: Array) -> None:
    remaining = len(rows)
    for row in range(len(codes)):
        if rows[codes[row] - FIRST] < 0:
            rows[codes[row] - FIRST] = row
            remaining -= 1
            if not remaining:
                return


@kernel
def _locate(offsets: Array, rows: Array, starts: Array, lengths: Array) -> None:
    for i in range(len(rows)):
        starts[i] = offsets[rows[i]]
        lengths[i] = offsets[rows[i] + 1] - starts[i]


@kernel
def _copy(data: Array, starts: Array, new_offsets: Array, new_data: Array) -> None:
    for i in range(len(starts)):
        if i + AHEAD < len(starts):
            _prefetch_string(data, starts[i + AHEAD], new_offsets[i + AHEAD + 1] - new_offsets[i + AHEAD])
        source, target, length = starts[i], new_offsets[i], new_offsets[i + 1] - new_offsets[i]
        if length < 8:
            for byte in range(length):
                new_data[target + byte] = data[source + byte]
            continue
        done = 0
        while done < length - 8:
            store_word(new_data, target + done, load_word(data, source + done))
            done += 8
        store_word(new_data, target + length - 8, load_word(data, source + length - 8))


@kernel
def _compare(offsets: Array, data: Array, codes: Array, known_offsets: Array, known_data: Array) -> int:
    n_rejected = 0
    is_large = len(known_offsets) > 2**13
    for row in range(len(codes)):
        if is_large and row + 2 * AHEAD < len(codes):
            prefetch(known_offsets, codes[row + 2 * AHEAD] - FIRST)
            known = known_offsets[max(codes[row + AHEAD] - FIRST, 0)]
            _prefetch_string(known_data, known, offsets[row + AHEAD + 1] - offsets[row + AHEAD])
        start, length = offsets[row], offsets[row + 1] - offsets[row]
        if length < 8 or codes[row] == UNKNOWN:
            continue
        position = np.uint64(codes[row] - FIRST)
        known = known_offsets[position]
        difference = np.uint64(known_offsets[position + np.uint64(1)] - known - length)
        if not difference:
            difference = load_word(data, start + length - 8) ^ load_word(known_data, known + length - 8)
            done = 0
            while done < length - 8:
                difference |= load_word(data, start + done) ^ load_word(known_data, known + done)
                done += 8
        if difference:
            codes[row] = UNKNOWN
            n_rejected += 1
    return n_rejected
