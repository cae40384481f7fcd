"""The CPU backend that needs no compiling, and the reference for the others.

It also decides how work is shared among threads. The Numba backend replaces only the loops, so the two add the
same numbers in the same order.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends import numpy_keys, numpy_tables, pooling, smoothing, sorting
from gpu_mte.backends.dealing import deal_stratum
from gpu_mte.backends.numpy_tables import FEW, holds_counts
from gpu_mte.backends.portable import PortableBackend
from gpu_mte.backends.protocol import Item, KeyIndex, Response, Result, Smoothing
from gpu_mte.backends.threads import Threads, blocks, split

_MOST_PARTS = 16
_MANY_CODES = 4096
_FEW_VALUES = 2048
"""Too few to repay looking for repeats among them."""


class NumpyBackend(PortableBackend):
    name = "numpy"
    on_device = False
    xp: Any = np

    def __init__(self, n_threads: int = 1) -> None:
        self.threads = Threads(n_threads)

    def asarray(self, array: Array) -> Array:
        return to_host(array)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        # Each item in flight holds its own scratch memory, so at most half of them run at once.
        return self.threads.map(function, items, most=max(2, len(items) // 2))

    def sort_integers(self, keys: Array) -> Array:
        """The sorted keys, which are contiguous int32 or int64. `keys` is used up, and may be the result."""
        if sorting.suits_buckets(len(keys)):
            return self._sort_by_buckets(keys)
        sorting.sort_by_halves(keys, self.threads, self.threads.n_free)
        return keys

    def _sort_by_buckets(self, keys: Array) -> Array:
        return sorting.sort_by_buckets(keys, self.threads, sorting.deal_keys)

    def factorize(self, values: Values) -> tuple[Array, Values]:
        return numpy_keys.factorize(to_host(values))

    def class_numbers(self, values: Array) -> tuple[Array, int] | None:
        values = to_host(values)
        unsigned = values.view(f"u{values.itemsize}")  # Negative labels become large.
        numbers = values if values.dtype == np.int32 else np.empty(len(values), dtype=np.int32)

        def narrow(start: int, stop: int) -> int:
            if numbers is not values:
                numbers[start:stop] = values[start:stop]
            return int(unsigned[start:stop].max())

        n_classes = max(self.threads.each_range(narrow, len(values), 2**17)) + 1
        if n_classes > 128:
            return None
        counts = np.zeros(n_classes, dtype=np.int64)
        for rows in blocks(len(numbers), 2**14):
            counts += np.bincount(numbers[rows], minlength=n_classes)
            if counts.all():
                return numbers, n_classes
        return None

    def index(self, distinct: Values) -> KeyIndex:
        return numpy_keys.index(to_host(distinct))

    def take(self, table: Array, codes: Array) -> Array:
        result = np.empty(len(codes), dtype=table.dtype)
        numpy_tables.gather(np.ascontiguousarray(table)[None], None, codes, None, 1, result[None])
        return result

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        if strata is None:
            return deal_stratum(0, n_rows, n_folds, seed)
        if n_strata > 256:
            return super().assign_folds(strata, n_strata, n_rows, n_folds, seed)
        narrow = strata.astype(np.uint8)
        sizes = [int(np.count_nonzero(narrow == stratum)) for stratum in range(n_strata)]
        starts = accumulate(sizes, initial=0)
        dealt = [deal_stratum(start, size, n_folds, seed) for start, size in zip(starts, sizes, strict=False)]
        folds = np.empty(n_rows, dtype=np.uint8)
        if n_strata > 16:
            folds[narrow.argsort(kind="stable")] = np.concatenate(dealt)
            return folds
        for rows in blocks(n_rows):
            for stratum, left in enumerate(dealt):
                own = np.flatnonzero(narrow[rows] == stratum)
                folds[rows][own], dealt[stratum] = left[: len(own)], left[len(own) :]
        return folds

    def group_sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response
    ) -> Array:
        return self._sums(codes, size, folds, n_folds, response, "float64")

    def compact_sums(self, codes: Array, size: int, folds: Array, n_folds: int, response: Response) -> Array:
        """Counts of rows fit in int32, which halves a table whose speed is that of memory."""
        return self._sums(codes, size, folds, n_folds, response, "int32" if counts_rows(response) else "float64")

    def _sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response, dtype: str
    ) -> Array:
        def add(table: Array, rows: slice) -> None:
            self._add_rows(table, _part(codes, rows), _part(folds, rows), response.take(rows))

        return self._add_in_parts(add, (size, n_folds, 1 + response.width), dtype, len(response.values))

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        centres = np.ascontiguousarray(centres)

        def add(squares: Array, rows: slice) -> None:
            self._add_squares(squares, centres, _part(codes, rows), _part(folds, rows), response.take(rows))

        return self._add_in_parts(add, centres.shape, "float64", len(response.values))

    def _add_in_parts(
        self, add: Callable[[Array, slice], None], shape: tuple[int, ...], dtype: str, n_rows: int
    ) -> Array:
        """A table for each range of rows, added up in order. Where sums round, the ranges ignore the threads."""
        most = _MOST_PARTS if dtype == "float64" else self.threads.n_free
        n_parts = min(most, n_rows // max(4 * math.prod(shape), 2**16))

        def fill(rows: tuple[int, int]) -> Array:
            # Untouched pages from `zeros` would each fault twice, when read and when written.
            table = np.full(shape, 0, dtype)
            add(table, slice(*rows))
            return table

        return _total(self.threads.map(fill, split(n_rows, n_parts))) if n_parts > 1 else fill((0, n_rows))

    def sum_other_folds(self, sums: Array) -> Array:
        totals = np.empty((len(sums), sums.shape[2]))
        self.threads.each_range(lambda a, b: self._sum_other_folds(sums[a:b], totals[a:b]), len(sums), 2**14)
        return totals

    def pool_other_folds(self, sums: Array, spread: Array) -> Array:
        totals = np.empty(len(sums))
        self.threads.each_range(
            lambda a, b: self._pool_other_folds(sums[a:b], spread[a:b], totals[a:b]), len(sums), 2**14
        )
        return totals

    def size_profile(self, sums: Array, centre: Array) -> Array:
        profile = self._profile_by_kind if _is_tallied(sums) else self._size_profile
        return _total(self.threads.map(lambda codes: profile(sums[codes], centre), _profile_parts(sums)))

    def sum_others_and_profile(self, sums: Array, centre: Array) -> tuple[Array, Array]:
        if not _is_tallied(sums):
            return super().sum_others_and_profile(sums, centre)
        totals = np.empty((len(sums), 2))

        def profile(codes: slice) -> Array:
            return self._tallied_profile(sums[codes], *self._sum_others_and_tally(sums[codes], totals[codes]), centre)

        return totals, _total(self.threads.map(profile, _profile_parts(sums)))

    def _profile_by_kind(self, sums: Array, centre: Array) -> Array:
        return self._tallied_profile(sums, *self._tally_kinds(sums), centre)

    def _tallied_profile(self, sums: Array, tally: Array, large: Array, centre: Array) -> Array:
        return numpy_tables.tallied_profile(tally, centre) + self._size_profile(sums.take(large, axis=0), centre)

    def _tally_kinds(self, sums: Array) -> tuple[Array, Array]:
        """How many cells there are of each kind, and the codes that are left out because they have a large one."""
        size, n_folds, _ = sums.shape
        kinds = np.empty((size, n_folds), dtype=np.uint16)
        is_large = np.zeros(size, dtype=bool)
        is_large[self._classify_cells(np.ascontiguousarray(sums), kinds.reshape(-1)) // n_folds] = True
        large = np.flatnonzero(is_large)
        kinds[large] = 0  # That of an empty cell.
        return self._tally(kinds.reshape(-1), n_folds * FEW**2), large

    def smoothed_moments(self, request: Smoothing, out: Array) -> None:
        """Where many rows must get the same number, it is worked out once."""
        if not request.sums.flags.c_contiguous:
            request = request._replace(sums=np.ascontiguousarray(request.sums))
        if out.size <= _FEW_VALUES:
            self._smooth_rows(request, out, 0, out.shape[1])
            return
        sums, codes, folds, n_folds = request.sums, request.cells, request.folds, request.n_folds
        size = len(sums)
        is_shared = codes is not None and not request.prior_by_row and not request.variance_by_row
        is_sparse = size * n_folds > out.shape[1] and smoothing.is_plain(request)
        if is_shared and _is_tallied(sums) and sums.shape[1] == n_folds and not is_sparse:
            kinds, once = self._each_kind_once(request)
        elif is_shared and size * n_folds <= self._most_cells_finished(out):
            every_fold = None if folds is None else np.tile(np.arange(n_folds, dtype=np.uint8), size)
            kinds, once = (
                None,
                request._replace(cells=np.arange(size, dtype=np.int32).repeat(n_folds), folds=every_fold),
            )
        else:
            self._smooth_in_ranges(request, out)
            return
        assert codes is not None
        assert once.cells is not None
        finished = np.empty((len(out), len(once.cells)), out.dtype)
        self._smooth_in_ranges(once, finished)
        self.threads.each_range(
            lambda a, b: self._gather(finished, kinds, codes, folds, n_folds, out, a, b), len(codes)
        )

    def _most_cells_finished(self, out: Array) -> int:
        """Up to how many cells it pays to work each one out, and then only look the rows up."""
        return int(out.shape[1]) // 2

    def _each_kind_once(self, request: Smoothing) -> tuple[Array, Smoothing]:
        """The kind of each cell of counts, and a request with a row for each kind. A large cell is its own kind."""
        sums, n_folds = request.sums, request.n_folds
        kinds = np.empty(len(sums) * n_folds, dtype=np.uint16)

        def classify(start: int, stop: int) -> Array:
            return self._classify_cells(sums[start:stop], kinds[start * n_folds : stop * n_folds]) + start * n_folds

        large = np.concatenate(self.threads.each_range(classify, len(sums)))
        cells = np.concatenate(
            [numpy_tables.small_cells(n_folds).reshape(-1, 2), sums.reshape(-1, 2).take(large, axis=0)]
        )
        folds = np.concatenate([np.arange(n_folds).repeat(FEW**2), large % n_folds]).astype(np.uint8)
        numbers = np.arange(len(cells), dtype=np.int32)
        if len(cells) > 2**16:
            kinds = kinds.astype(np.uint32)
        kinds[large] = numbers[n_folds * FEW**2 :]
        return kinds, request._replace(sums=cells[:, None], cells=numbers, folds=folds)

    def _smooth_in_ranges(self, request: Smoothing, out: Array) -> None:
        self.threads.each_range(lambda a, b: self._smooth_rows(request, out, a, b), out.shape[1])

    # The loops, each run by one thread.

    def _add_rows(self, table: Array, codes: Array | None, folds: Array | None, response: Response) -> None:
        numpy_tables.add_rows(table, codes, folds, response)

    def _add_squares(
        self, squares: Array, centres: Array, codes: Array | None, folds: Array | None, response: Response
    ) -> None:
        numpy_tables.add_squares(squares, centres, codes, folds, response)

    def _sum_other_folds(self, sums: Array, totals: Array) -> None:
        numpy_tables.sum_other_folds(sums, totals)

    def _sum_others_and_tally(self, sums: Array, totals: Array) -> tuple[Array, Array]:
        self._sum_other_folds(sums, totals)
        return self._tally_kinds(sums)

    def _pool_other_folds(self, sums: Array, spread: Array, totals: Array) -> None:
        for codes in blocks(len(sums), 2**13):
            totals[codes] = pooling.pool_other_folds(sums[codes], spread[codes], np)

    def _size_profile(self, sums: Array, centre: Array) -> Array:
        return numpy_tables.size_profile(sums, centre)

    def _smooth_rows(self, request: Smoothing, out: Array, start: int, stop: int) -> None:
        step = max(256, numpy_tables.BLOCK // 2 // len(out))
        if stop - start == out.shape[1] <= step:
            out[...] = smoothing.smoothed_moments(request, np)
            return
        if smoothing.is_plain(request) and len(out) == 1 and request.cells is not None:
            rows, terms = slice(start, stop), smoothing.terms_by_fold(request)
            numpy_tables.plain_means(request.sums, request.cells[rows], _part(request.folds, rows), terms, out[0, rows])
            return
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            out[:, rows] = smoothing.smoothed_moments(request.take(rows), np)

    def _classify_cells(self, sums: Array, kinds: Array) -> Array:
        return numpy_tables.classify_cells(sums, kinds)

    def _tally(self, kinds: Array, n_kinds: int) -> Array:
        return sum(np.bincount(kinds[block], minlength=n_kinds) for block in blocks(len(kinds)))

    def _gather(
        self, finished: Array, kinds: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
    ) -> None:
        rows = slice(start, stop)
        numpy_tables.gather(finished, kinds, codes[rows], _part(folds, rows), n_folds, out[:, rows])


def counts_rows(response: Response) -> bool:
    """Whether its sums are whole counts, which are the same in whatever order they are added."""
    return response.weights is None and response.values.dtype.kind != "f"


def _is_tallied(sums: Array) -> bool:
    return holds_counts(sums) and len(sums) >= _MANY_CODES


def _profile_parts(sums: Array) -> list[slice]:
    return [slice(*part) for part in split(len(sums), min(_MOST_PARTS, len(sums) // 2**16))]


def _part(ids: Array | None, rows: slice) -> Array | None:
    return None if ids is None else ids[rows]


def _total(parts: list[Array]) -> Array:
    for part in parts[1:]:
        parts[0] += part
    return parts[0]
