"""The portable CPU backend and the reference for the others."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends import numpy_keys
from gpu_mte.backends.dealing import deal_stratum
from gpu_mte.backends.portable import PortableBackend
from gpu_mte.backends.protocol import Item, KeyIndex, Response, Result
from gpu_mte.backends.threads import Threads, blocks, split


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

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        if strata is None:
            return deal_stratum(0, n_rows, n_folds, seed)
        if n_strata > 256:
            return super().assign_folds(strata, n_strata, n_rows, n_folds, seed)
        sizes = np.bincount(strata, minlength=n_strata).tolist()
        starts = accumulate(sizes, initial=0)
        dealt = [deal_stratum(start, size, n_folds, seed) for start, size in zip(starts, sizes, strict=False)]
        folds = np.empty(n_rows, dtype=np.uint8)
        folds[self._stable_order(strata, n_strata)] = np.concatenate(dealt)
        return folds

    def group_sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response
    ) -> Array:
        return self._sums(codes, size, folds, n_folds, response, "float64")

    def compact_sums(self, codes: Array, size: int, folds: Array, n_folds: int, response: Response) -> Array:
        """Counts of rows fit in int32, which halves a table whose speed is that of memory."""
        counts_rows = response.weights is None and response.values.dtype.kind != "f"
        return self._sums(codes, size, folds, n_folds, response, "int32" if counts_rows else "float64")

    def _sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response, dtype: str
    ) -> Array:
        """In place and in blocks, where `bincount` would hold the table and the rows several times over."""
        n_channels = 1 + response.width
        table = np.zeros(size * n_folds * n_channels, dtype)
        for rows in blocks(len(response.values)):
            values, weights, n_classes = response.take(rows)
            own_codes, own_folds = (None if ids is None else ids[rows] for ids in (codes, folds))
            entries = self._cells(own_codes, own_folds, n_folds, len(values))
            entries *= n_channels
            weights = table.dtype.type(1) if weights is None else weights
            np.add.at(table, entries, weights)
            if n_classes:
                np.add.at(table[1:], entries + values, weights)
            else:
                np.add.at(table[1:], entries, values * weights)
        return table.reshape(size, n_folds, n_channels)

    def sum_other_folds(self, sums: Array) -> Array:
        totals = np.empty((len(sums), sums.shape[2]))

        def add_up(start: int, stop: int) -> None:
            totals[start:stop] = PortableBackend.sum_other_folds(self, sums[start:stop])

        self.threads.each_range(add_up, len(sums))
        return totals

    def size_profile(self, sums: Array, centre: Array) -> Array:
        def profile(rows: slice) -> Array:
            return PortableBackend.size_profile(self, sums[rows].astype("float64", copy=False), centre)

        return sum(self.threads.map(profile, blocks(len(sums))))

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
        def write(part: tuple[int, int]) -> None:
            rows = slice(*part)
            table, own_cells = (sums[rows], None) if cells is None else (sums, cells[rows])
            own_folds, own_prior = None if folds is None else folds[rows], prior[rows] if prior_by_row else prior
            PortableBackend.smoothed_means(
                self, table, own_cells, own_folds, own_prior, prior_by_row, strength, out[:, rows]
            )

        # In blocks, the temporaries stay in cache.
        self.threads.map(write, split(out.shape[1], out.size // 2**17))

    def factorize(self, values: Values) -> tuple[Array, Values]:
        return numpy_keys.factorize(to_host(values))

    def index(self, distinct: Values) -> KeyIndex:
        return numpy_keys.index(to_host(distinct))
