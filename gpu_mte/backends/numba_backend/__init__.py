"""The tuned CPU backend: fused loops without the GIL, on threads."""

from itertools import pairwise

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends.numba_backend import folds as fold_loops
from gpu_mte.backends.numba_backend import strings, tables, words
from gpu_mte.backends.numba_backend.jit import frozen
from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import Decay, KeyIndex, Response
from gpu_mte.backends.threads import Threads, split


class NumbaBackend(NumpyBackend):
    name = "numba"

    def factorize(self, values: Values) -> tuple[Array, Values]:
        values = to_host(values)
        if isinstance(values, np.ndarray):
            return words.factorize(values, self.threads)
        return strings.factorize(values, self.threads)

    def index(self, distinct: Values) -> KeyIndex:
        return _Index(to_host(distinct), self.threads)

    def take(self, table: Array, codes: Array) -> Array:
        return words.take(table, codes, self.threads)

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        return fold_loops.assign_folds(strata, n_strata, n_rows, n_folds, seed, self.threads)

    def _sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response, dtype: str
    ) -> Array:
        shape = (size, n_folds, 1 + response.width)
        n_entries, n_rows = size * n_folds * shape[2], len(response.values)
        arguments = (*shape[1:], frozen(codes), frozen(folds), *_unpack(response))

        def add_part(part: tuple[int, int]) -> Array:
            table = np.zeros(n_entries, dtype)
            tables.add_rows(table, *arguments, *part)
            return table

        n_copies = self._count_copies(n_entries, n_rows)
        if codes is None or not n_rows or 2 * n_copies > self.threads.n_threads:
            return _total(self.threads.map(add_part, split(n_rows, n_copies))).reshape(shape)
        shared = np.zeros(n_entries, dtype)
        owners = _balanced_ranges(codes, size, self.threads.n_threads)
        self.threads.map(lambda owned: tables.add_owned_rows(shared, *arguments, *owned), owners)
        return shared.reshape(shape)

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        numbers, _, weights = _unpack(response)
        arguments = (
            frozen(centres).reshape(-1),
            centres.shape[1],
            frozen(codes),
            frozen(folds),
            numbers,
            weights,
        )
        parts = split(len(numbers), self._count_copies(centres.size, len(numbers)))
        return _total(self.threads.map(lambda part: tables.add_squares(*arguments, *part), parts)).reshape(
            centres.shape
        )

    def sum_other_folds(self, sums: Array) -> Array:
        size, n_folds, n_channels = sums.shape
        totals = np.empty((size, n_channels))
        self.threads.each_range(
            lambda a, b: tables.sum_other_folds(sums[a:b].reshape(-1), n_folds, n_channels, totals[a:b].reshape(-1)),
            size,
            grain=2**13,
        )
        return totals

    def size_profile(self, sums: Array, centre: Array) -> Array:
        sums, centre = frozen(sums), frozen(centre)
        return _total(self.threads.each_range(lambda a, b: tables.size_profile(sums[a:b], centre), len(sums), 2**15))

    def smoothed_means(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        prior: Array,
        prior_by_row: bool,
        strength: Array,
        out: Array,
    ) -> None:
        priors = (None, frozen(prior)) if prior_by_row else (frozen(prior), None)
        arguments = (
            frozen(sums).reshape(-1),
            sums.shape[1],
            frozen(cells),
            frozen(folds),
            *priors,
            frozen(strength),
        )
        self.threads.each_range(lambda a, b: tables.smoothed_means(*arguments, out, a, b), out.shape[1])

    def running_sums(
        self, codes: Array | None, size: int, response: Response, usable: Array | None, decay: Decay | None
    ) -> Array:
        out = np.empty((len(response.values), 1 + response.width))
        table = np.zeros(size * (out.shape[1] + (decay is not None)))
        times = (None, None) if decay is None else map(frozen, decay)
        tables.running_sums(table, frozen(codes), *_unpack(response), frozen(usable), *times, out)
        return out

    def _count_copies(self, n_entries: int, n_rows: int) -> int:
        """How many threads can have a table of their own before adding those up outweighs the rows."""
        return max(1, min(self.threads.n_threads, n_rows // max(2 * n_entries, 2**15)))


class _Index:
    def __init__(self, distinct: Values, threads: Threads) -> None:
        is_words = isinstance(distinct, np.ndarray)
        self._index = words.WordIndex(distinct) if is_words else strings.StringIndex(distinct, threads)
        self._threads = threads

    def find(self, values: Values) -> Array:
        return self._index.find(values, self._threads)


def _unpack(response: Response) -> tuple[Array, Array, Array]:
    """Numbers, classes and weights, of which one of the first two is None."""
    values, weights = frozen(response.values), frozen(response.weights)
    return (None, values, weights) if response.n_classes else (values, None, weights)


def _total(parts: list[Array]) -> Array:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


def _balanced_ranges(codes: Array, size: int, n_ranges: int) -> list[tuple[int, int]]:
    """Ranges of codes with about as many rows each."""
    sample = np.sort(codes[:: max(1, len(codes) // 2048)])
    edges = sorted({0, size, *sample[len(sample) * np.arange(1, n_ranges) // n_ranges].tolist()})
    return list(pairwise(edges))
