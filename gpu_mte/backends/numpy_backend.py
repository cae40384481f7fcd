"""The portable CPU backend and the reference for the others."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends import numpy_keys
from gpu_mte.backends.dealing import deal_stratum
from gpu_mte.backends.portable import PortableBackend
from gpu_mte.backends.protocol import Item, KeyIndex, Result
from gpu_mte.backends.threads import Threads, split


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

    def sum_other_folds(self, sums: Array) -> Array:
        totals = np.empty((len(sums), sums.shape[2]))

        def add_up(start: int, stop: int) -> None:
            totals[start:stop] = PortableBackend.sum_other_folds(self, sums[start:stop])

        self.threads.each_range(add_up, len(sums))
        return totals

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
        return numpy_keys.HostIndex(to_host(distinct))
