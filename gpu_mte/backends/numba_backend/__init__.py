"""The tuned CPU backend: fused loops without the GIL, on threads."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.numba_backend import (
    counts,
    effects,
    integers,
    likelihood,
    pooling,
    quantiles,
    smoothing,
    strings,
    tables,
)
from gpu_mte.backends.numba_backend import folds as fold_loops
from gpu_mte.backends.numba_backend.buckets import deal_keys
from gpu_mte.backends.numba_backend.jit import AHEAD, CACHED, frozen
from gpu_mte.backends.numba_backend.objects import read_strings
from gpu_mte.backends.numba_backend.sweeps import Sweeps
from gpu_mte.backends.numpy_backend import NumpyBackend, counts_rows
from gpu_mte.backends.numpy_tables import FEW, as_pairs, holds_counts
from gpu_mte.backends.protocol import SIZE_BINS, Decay, KeyIndex, Parent, Response, Smoothing, Window
from gpu_mte.backends.sorting import sort_by_buckets
from gpu_mte.backends.threads import Threads, split

_MANY_OBJECTS = 2000
"""Fewer are converted fastest by Arrow."""


class NumbaBackend(NumpyBackend):
    """`auto` reaches a primitive that is overridden here only if `AutoBackend` lists it."""

    name = "numba"

    def read_strings(self, objects: Array) -> Values | None:
        if len(objects) < _MANY_OBJECTS:
            return super().read_strings(objects)
        text, is_other = read_strings(objects)
        if text.null_count and super().read_strings(np.append(np.array([""], dtype=object), objects[is_other])) is None:
            return None
        return text

    def factorize(self, values: Values) -> tuple[Array, Values]:
        values = to_host(values)
        if isinstance(values, np.ndarray):
            return integers.factorize(values, self.threads)
        return strings.factorize(values, self.threads)

    def factorize_pairs(self, left: Array, right: Array, left_size: int, right_size: int) -> tuple[Array, Array]:
        if left_size * right_size >= 2**31:
            return super().factorize_pairs(left, right, left_size, right_size)
        return integers.factorize_pairs(left, right, left_size, right_size, self.threads)

    def index(self, distinct: Values) -> KeyIndex:
        return _Index(to_host(distinct), self.threads)

    def _sort_by_buckets(self, keys: Array) -> Array:
        return sort_by_buckets(keys, self.threads, deal_keys)

    def take(self, table: Array, codes: Array) -> Array:
        return integers.take(table, codes, self.threads)

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        return fold_loops.assign_folds(strata, n_strata, n_rows, n_folds, seed, self.threads)

    def _sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response, dtype: str
    ) -> Array:
        if not counts_rows(response):
            return super()._sums(codes, size, folds, n_folds, response, dtype)
        table = np.empty((size, n_folds, 1 + response.width), dtype)
        counts.count_rows(table, codes, folds, response, self.threads)
        return table

    def _add_rows(self, table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
        size, n_folds, n_channels = table.shape
        arguments = table.reshape(-1), n_folds, n_channels, frozen(codes), frozen(folds), *_unpack(response)
        is_shared = codes is not None and table.nbytes > 8 * CACHED

        def add(rows: tuple[int, int], owned: tuple[int, int]) -> None:
            tables.add_rows(*arguments, *rows, *owned, np.zeros((2, tables.TILE + AHEAD), dtype=np.uint64))

        # Each thread reads every row, so only those that are idle are asked, and asked again now and then.
        for rows in split(len(response.values), len(response.values) // 2**19 if is_shared else 1):
            n_owners = self.threads.n_free if is_shared and rows[1] >= 2**17 else 1
            self.threads.map(partial(add, rows), _balanced_ranges(codes, size, n_owners))

    def _add_squares(
        self, squares: Array, centres: Array, codes: Array | None, folds: Array | None, response: Response
    ) -> None:
        numbers, _, weights = _unpack(response)
        flat = squares.reshape(-1), frozen(centres).reshape(-1)
        tables.add_squares(*flat, centres.shape[1], frozen(codes), frozen(folds), numbers, weights)

    def _sum_other_folds(self, sums: Array, totals: Array) -> None:
        size, n_folds, n_channels = sums.shape
        if size == 1 or not sums.flags.c_contiguous:  # Not worth compiling for.
            super()._sum_other_folds(sums, totals)
        elif holds_counts(sums):
            counts.count_other_folds(as_pairs(sums).reshape(-1), n_folds, totals)
        elif sums.dtype == np.int32:
            counts.count_other_folds_by_class(sums.reshape(-1), n_folds, n_channels, totals.reshape(-1))
        elif n_channels > 8:
            scratch = np.zeros((n_folds + 1, n_channels), sums.dtype), np.empty(n_channels, sums.dtype)
            tables.sum_other_wide_folds(sums, totals, *scratch)
        else:
            scratch = np.empty((n_folds, 64), sums.dtype), np.zeros(64, sums.dtype)
            tables.sum_other_folds(sums.reshape(-1), n_folds, n_channels, totals.reshape(-1), *scratch)

    def _sum_others_and_tally(self, sums: Array, totals: Array) -> tuple[Array, Array]:
        if not sums.flags.c_contiguous:
            return NumpyBackend()._sum_others_and_tally(sums, totals)
        tally, large = np.zeros(sums.shape[1] * FEW**2, dtype=np.int64), np.empty(len(sums), dtype=np.int64)
        return tally, large[: counts.count_and_tally(as_pairs(sums).reshape(-1), sums.shape[1], totals, tally, large)]

    def _pool_other_folds(self, sums: Array, spread: Array, totals: Array) -> None:
        if len(sums) == 1:  # Not worth compiling for.
            super()._pool_other_folds(sums, spread, totals)
        else:
            pooling.pool_other_folds(sums, spread, totals)

    def _size_profile(self, sums: Array, centre: Array) -> Array:
        n_folds, width = centre.shape
        profile = np.zeros((n_folds, SIZE_BINS, 2 + width))
        tables.size_profile(frozen(sums), frozen(centre), profile)
        return profile

    def likeliest_strength(self, profile: Array, squares: Array) -> Array:
        return likelihood.maximise_likelihood(profile, squares)

    def _classify_cells(self, sums: Array, kinds: Array) -> Array:
        large = np.empty(len(kinds), dtype=np.int64)  # Pages that are never written cost nothing.
        return large[: counts.classify_cells(frozen(as_pairs(sums)).reshape(-1), sums.shape[1], kinds, large)]

    def _tally(self, kinds: Array, n_kinds: int) -> Array:
        tally = np.zeros(n_kinds, dtype=np.int64)
        counts.tally(kinds, tally)
        return tally

    def means_toward_parents(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        parents: Sequence[Parent],
        strength: Array,
        out: Array,
    ) -> None:
        if len(parents) != 2:
            super().means_toward_parents(sums, cells, folds, parents, strength, out)
            return
        a, b = parents
        write = partial(smoothing.smooth_toward_two, np.ascontiguousarray(sums), cells, folds, a, b, strength, out)
        self.threads.each_range(write, out.shape[1])

    def _most_cells_finished(self, out: Array) -> int:
        # A row's classes lie together among the sums, but far apart once finished, so they must stay in cache.
        return min(super()._most_cells_finished(out), 8 * CACHED // (len(out) * out.itemsize))

    def _smooth_rows(self, request: Smoothing, out: Array, start: int, stop: int) -> None:
        smoothing.smooth_rows(request, out, start, stop)

    def _gather(
        self, finished: Array, kinds: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
    ) -> None:
        smoothing.gather(finished, kinds, frozen(codes), frozen(folds), n_folds, out, start, stop)

    def running_sums(
        self,
        codes: Array | None,
        size: int,
        response: Response,
        usable: Array | None,
        decay: Decay | None,
        readers: Array | None = None,
    ) -> Array:
        out = np.empty((len(response.values), 1 + response.width))
        table = np.zeros(size * (out.shape[1] + (decay is not None)))
        times = (None, None) if decay is None else map(frozen, decay)
        readers = codes if readers is None else readers
        tables.running_sums(table, frozen(codes), frozen(readers), *_unpack(response), frozen(usable), *times, out)
        return out

    def running_quantiles(
        self, window: Window, after: Array | None, response: Response, levels: Sequence[float]
    ) -> Array:
        if after is not None or window.decay is not None:
            return super().running_quantiles(window, after, response, levels)
        codes, size, usable, _, readers = window
        totals = self.running_sums(codes, size, response, usable, None, readers)[:, 0].copy()
        return quantiles.running_quantiles(window, response, totals, levels)

    def sweeps(self, rates: Sequence[float], labels: Sequence[Response], n_keys: int) -> Sweeps:
        return Sweeps(rates, labels, self.threads)

    def effect_sums(
        self, slots: Array, numbers: Array, weights: Array | None, folds: Array | None, table: Array, intercepts: Array
    ) -> Array:
        return effects.effect_sums(slots, numbers, weights, folds, table, intercepts, self.threads)

    def linked_sums(self, table: Array, sources: Array, targets: Array, factors: Array, size: int) -> Array:
        return effects.linked_sums(table, sources, targets, factors, size, self.threads)


class _Index:
    def __init__(self, distinct: Values, threads: Threads) -> None:
        is_words = isinstance(distinct, np.ndarray)
        self._index = integers.IntegerIndex(distinct) if is_words else strings.StringIndex(distinct, threads)
        self._threads = threads

    def find(self, values: Values) -> Array:
        return self._index.find(values, self._threads)


def _unpack(response: Response) -> tuple[Array, Array, Array]:
    """Numbers, classes and weights, of which one of the first two is None."""
    values, weights = frozen(response.values), frozen(response.weights)
    return (None, values, weights) if response.n_classes else (values, None, weights)


def _balanced_ranges(codes: Array, size: int, n_ranges: int) -> list[tuple[int, int]]:
    """Ranges of codes with about as many rows each."""
    if n_ranges == 1:
        return [(0, size)]
    sample = np.sort(codes[:: max(1, len(codes) // 2048)])
    edges = sorted({0, size, *sample[len(sample) * np.arange(1, n_ranges) // n_ranges].tolist()})
    return list(pairwise(edges))
