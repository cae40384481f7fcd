"""Learning and finding strings straight from Arrow's buffers, through one 64-bit word each, and reading Python's.

A string of up to seven bytes is its own word, and so is what follows a prefix that a whole column shares. A longer
one is hashed, and every row is then compared byte by byte with the string that its code stands for; a collision makes
the job start over with a new seed.
"""

from itertools import count
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from numba.core import cgutils
from numpy.lib.stride_tricks import as_strided

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba import jit
from gpu_mte.backends.numba.jit import AHEAD, copy_bytes, fold_multiply, frozen, helper, kernel, load_word, prefetch
from gpu_mte.backends.numba.keys import IntegerIndex, factorize_integers
from gpu_mte.backends.numpy import keys as reference
from gpu_mte.backends.threads import Threads
from gpu_mte.backends.types import FIRST, UNKNOWN, KeyIndex

_MANY_OBJECTS = 2000
"""Fewer are converted fastest by Arrow."""


def factorize(backend: Backend, values: Values) -> tuple[Array, Values]:
    values = to_host(values)
    return (factorize_integers if isinstance(values, np.ndarray) else _factorize_strings)(values, backend.threads)


def index(backend: Backend, distinct: Values) -> KeyIndex:
    distinct = to_host(distinct)
    return (IntegerIndex if isinstance(distinct, np.ndarray) else StringIndex)(distinct, backend.threads)


def _factorize_strings(strings: pa.Array, threads: Threads) -> tuple[Array, pa.Array]:
    if (packed := _factorize_suffixes(strings, threads)) is not None:
        return packed
    seeds = count()
    while True:
        row_words, _ = fingerprints(strings, next(seeds), threads)
        codes, distinct_words = factorize_integers(row_words, threads)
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
    codes, packed = factorize_integers(row_words, threads)
    new_offsets = np.zeros(len(packed) + 1, dtype=np.int64)
    np.cumsum((packed >> 56) + n_shared, out=new_offsets[1:])
    new_data = np.empty(new_offsets[-1] + 8, dtype=np.uint8)
    _unpack(packed, prefix, new_offsets, new_data)
    return codes, _from_buffers(strings.type, new_offsets, new_data[:-8])


class StringIndex:
    def __init__(self, distinct: pa.Array, threads: Threads) -> None:
        self._distinct, self._threads = distinct, threads
        for self._seed in count():
            own_words, _ = fingerprints(distinct, self._seed, threads)
            self._words = IntegerIndex(own_words, threads)
            if np.array_equal(self._words.find(own_words), np.arange(FIRST, FIRST + len(distinct))):
                break

    def find(self, values: Values) -> Array:
        strings, threads = to_host(values), self._threads
        row_words, all_short = fingerprints(strings, self._seed, threads)
        codes = self._words.find(row_words)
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


def _examples(strings: pa.Array, codes: Array, n_distinct: int, threads: Threads) -> pa.Array:
    """One row's string for each code. Arrow's `take` is three times as slow."""
    offsets, data = _buffers(strings)
    starts, new_offsets = np.full(n_distinct, -1), np.zeros(n_distinct + 1, dtype=np.int64)
    _locate(offsets, codes, starts, new_offsets[1:])
    new_data = np.empty(new_offsets.cumsum(out=new_offsets)[-1], dtype=np.uint8)
    threads.each_range(lambda a, b: _copy(data, starts[a:b], new_offsets[a : b + 1], new_data), n_distinct)
    return _from_buffers(strings.type, new_offsets, new_data)


def _from_buffers(type: pa.DataType, offsets: Array, data: Array) -> pa.Array:
    return pa.Array.from_buffers(type, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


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
        copy_bytes(data, offsets[i], np.intp(prefix.ctypes.data), n_shared)
        copy_bytes(data, offsets[i] + n_shared, np.intp(packed.ctypes.data) + 8 * i, 8)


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
def _locate(offsets: Array, codes: Array, starts: Array, lengths: Array) -> None:
    """Finds each code's first row. `starts` begin negative."""
    remaining = len(starts)
    for row in range(len(codes)):
        position = np.uint32(codes[row] - FIRST)
        if starts[position] < 0:
            starts[position], lengths[position] = offsets[row], offsets[row + 1] - offsets[row]
            remaining -= 1
            if not remaining:
                return


@kernel
def _copy(data: Array, starts: Array, new_offsets: Array, new_data: Array) -> None:
    for i in range(len(starts)):
        if i + AHEAD < len(starts):
            _prefetch_string(data, starts[i + AHEAD], new_offsets[i + AHEAD + 1] - new_offsets[i + AHEAD])
        copy_bytes(new_data, new_offsets[i], np.intp(data.ctypes.data) + starts[i], new_offsets[i + 1] - new_offsets[i])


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


# Copying the text out of an array of Python objects, through Python's own C interface.


def read_strings(backend: Backend, objects: Array) -> Values | None:
    if len(objects) < _MANY_OBJECTS:
        return reference.read_strings(backend, objects)
    text, is_other = _read_objects(objects)
    if text.null_count and reference.read_strings(backend, np.insert(objects[is_other], 0, "")) is None:
        return None
    return text


def _read_objects(objects: Array) -> tuple[pa.Array, Array]:
    """The strings, and flags for the objects that hold no valid text, which are null among them."""
    offsets, is_other = np.zeros(len(objects) + 1, dtype=np.int64), np.zeros(len(objects), dtype=bool)
    addresses = as_strided(np.frombuffer(objects[:1].data, np.intp), objects.shape, objects.strides, writeable=False)
    data, row = np.empty(2**20, dtype=np.uint8), 0
    while row < len(objects):
        stop = min(row + 2**15, len(objects))  # Other threads get Python's lock between blocks.
        row = _copy_objects(addresses[:stop], row, offsets, data, is_other)
        if row < stop:
            # Pages that are never written cost nothing, so there is room for the rest to be longer.
            expected = offsets[row] * len(objects) // row * 5 // 4 if row > 2**15 else 0
            full, data = data[: offsets[row]], np.empty(max(2 * len(data), expected, offsets[row + 1]), dtype=np.uint8)
            data[: len(full)] = full
    buffers = np.packbits(~is_other, bitorder="little"), offsets, data[: offsets[-1]]
    return pa.Array.from_buffers(pa.large_string(), len(objects), list(map(pa.py_buffer, buffers))), is_other


@jit.instruction
def _text_of(typing_context: Any, address: Any) -> Any:
    """The address and length of an object's UTF-8. The address is 0 if it has none."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        is_text, text, length = python.string_as_string_and_size(builder.inttoptr(arguments[0], python.pyobj))
        with cgutils.if_unlikely(builder, builder.not_(is_text)):
            python.err_clear()
        return context.make_tuple(builder, signature.return_type, [builder.ptrtoint(text, cgutils.intp_t), length])

    return numba.types.UniTuple(numba.intp, 2)(numba.intp), generate


@jit.kernel_with_lock
def _copy_objects(addresses: Array, start: int, offsets: Array, data: Array, is_other: Array) -> int:
    """Stops at the row that `data` has no room for, and returns that row."""
    base, last_other = int(np.intp(data.ctypes.data)), 0
    for row in range(start, len(addresses)):
        if row + AHEAD < len(addresses):
            prefetch(data, addresses[row + AHEAD] - base)
            prefetch(data, addresses[row + AHEAD] - base + 63)
        address, text, length = addresses[row], 0, 0
        if address and address != last_other:  # Gaps are mostly one object, and each refusal is slow.
            text, length = _text_of(address)
        if not text:
            is_other[row], last_other, offsets[row + 1] = True, address, offsets[row]
            continue
        offsets[row + 1] = offsets[row] + length
        if offsets[row + 1] > len(data):
            return row
        copy_bytes(data, offsets[row], text, length)
    return len(addresses)
