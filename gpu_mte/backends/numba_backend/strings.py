"""Learning and finding strings straight from Arrow's buffers, through one 64-bit word each.

A string of up to seven bytes is its own word. A longer one is hashed, and every row is then compared
byte by byte with the string that its code stands for; a collision makes the job start over with a new seed.
"""

from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.numba_backend import words
from gpu_mte.backends.numba_backend.jit import AHEAD, frozen, inline, kernel, load_word, prefetch
from gpu_mte.backends.protocol import FIRST, UNKNOWN
from gpu_mte.backends.threads import Threads


def factorize(strings: pa.Array, threads: Threads) -> tuple[Array, pa.Array]:
    seeds = count()
    while True:
        row_words, all_short = fingerprints(strings, next(seeds), threads)
        codes, distinct_words = words.factorize(row_words, threads)
        del row_words
        if all_short:
            return codes, _from_buffers(strings.type, *_unpack(distinct_words))
        distinct = _examples(strings, codes, len(distinct_words), threads)
        if not _reject_mismatches(strings, codes, distinct, threads):
            return codes, distinct


class StringIndex:
    def __init__(self, distinct: pa.Array, threads: Threads) -> None:
        self._distinct = distinct
        for self._seed in count():
            own_words, _ = fingerprints(distinct, self._seed, threads)
            self._words = words.WordIndex(own_words)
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


@inline
def _absorb(state: Any, word: Any) -> Any:
    state ^= word
    state = (state ^ (state >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(32))


@kernel
def _fingerprint(offsets: Array, data: Array, seed: int, out: Array) -> bool:
    all_short = True
    salt = _absorb(np.uint64(seed), np.uint64(0x9E3779B97F4A7C15))
    for row in range(len(out)):
        start, stop = offsets[row], offsets[row + 1]
        length = np.uint64(stop - start)
        if length < np.uint64(8):
            word = np.uint64(0)
            if start + 8 <= len(data):
                word = load_word(data, start) & ((np.uint64(1) << (np.uint64(8) * length)) - np.uint64(1))
            else:
                for position in range(start, stop):
                    word |= np.uint64(data[position]) << np.uint64(8 * (position - start))
            out[row] = word | (length << np.uint64(56))
        else:
            all_short = False
            word = salt * (np.uint64(2) * length + np.uint64(1))
            while start < stop - 8:
                word = _absorb(word, load_word(data, start))
                start += 8
            # The top bit keeps hashes apart from short strings.
            out[row] = _absorb(word, load_word(data, stop - 8)) | np.uint64(1 << 63)
    return all_short


def _unpack(packed: Array) -> tuple[Array, Array]:
    """The offsets and bytes of the short strings that these words are."""
    offsets, data = np.zeros(len(packed) + 1, dtype=np.int64), np.empty(8 * len(packed), dtype=np.uint8)
    _write_short(packed, offsets, data)
    return offsets, data[: offsets[-1]]


@kernel
def _write_short(packed: Array, offsets: Array, data: Array) -> None:
    for i in range(len(packed)):
        word, start = packed[i], np.uint64(offsets[i])
        for byte in range(8):  # The next string overwrites the excess.
            data[start + np.uint64(byte)] = word >> (8 * byte)
        offsets[i + 1] = offsets[i] + (word >> 56)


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
            prefetch(data, starts[i + AHEAD])
        source, target = np.uint64(starts[i]), np.uint64(new_offsets[i])
        for byte in range(np.uint64(new_offsets[i + 1]) - target):
            new_data[target + byte] = data[source + byte]


@kernel
def _compare(offsets: Array, data: Array, codes: Array, known_offsets: Array, known_data: Array) -> int:
    n_rejected = 0
    is_large = len(known_offsets) > 2**13
    for row in range(len(codes)):
        if is_large and row + 2 * AHEAD < len(codes):
            prefetch(known_offsets, codes[row + 2 * AHEAD] - FIRST)
            prefetch(known_data, known_offsets[max(codes[row + AHEAD] - FIRST, 0)])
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
