"""Assigning folds on the device; `folds.cuh` has the method."""

from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import WARP_THREADS, launch, packed
from gpu_mte.backends.cuda.sums import Table
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy.folds import Folds, left_over_folds
from gpu_mte.backends.types import Response

MOST_CHUNKS = 132 * 64
"""A chunk of rows for each warp that an H100 runs at once."""
MOST_NUMBERED_CLASSES = 64


@dataclass(frozen=True)
class Strata:
    """The stratum of each row, and how many rows of each stratum each chunk has."""

    ids: Array
    counts: Array
    sizes: list[int] | None = None
    """The rows of each stratum, if the host knows them."""


def class_numbers(backend: Any, values: Array) -> tuple[Array, int] | None:
    """One pass checks that the labels are 0, 1, 2..., makes them int32 and counts them."""
    labels = packed(values.view("int64") if values.dtype == "uint64" else values)
    ids = labels if labels.dtype == "int32" else cupy.empty(len(labels), dtype="int32")
    counts, found = _count(labels, MOST_NUMBERED_CLASSES, None if ids is labels else ids)
    *sizes, n_others = found.tolist()
    sizes = sizes[: np.count_nonzero(sizes)]
    if n_others or not all(sizes):
        return None
    backend.counted_strata[id(ids)] = Strata(ids, counts[: len(sizes)], sizes)
    return ids, len(sizes)


def assign_folds(backend: Any, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Folds:
    counted = backend.counted_strata.pop(id(strata), None)
    if counted is None and strata is not None:
        strata = packed(strata, "int32")
        counted = Strata(strata, _count(strata, n_strata, None)[0])
    return _FusedFolds(counted, n_rows, n_folds, seed)


class _FusedFolds(Folds):
    """Assigns the folds in the pass that first sums by them, unless they are asked for sooner."""

    def __init__(self, strata: Strata | None, n_rows: int, n_folds: int, seed: int) -> None:
        super().__init__(None, n_folds)
        self._strata, self._n_rows, self._seed = strata, n_rows, seed

    @property
    def ids(self) -> Array:
        if self._ids is None:
            self._assign("folds.cu", "assign_folds", (), "int32")
        return self._ids

    def sums(self, codes: Array | None, size: int, response: Response, backend: Backend) -> Array:
        strata = self._strata
        if codes is None and strata and strata.sizes and response.values is strata.ids and response.weights is None:
            by_class = _fold_sizes(strata.sizes, self.count, self._seed).T
            columns = by_class if response.n_classes else by_class[:, 1:].sum(axis=1)
            return cupy.asarray(np.column_stack([by_class.sum(axis=1), columns])[None].astype("float64"))
        if self._ids is not None:
            return super().sums(codes, size, response, backend)
        table = Table.empty(codes, size, self.count, response, compact=codes is not None)
        self._assign("sums.cu", "assign_and_sum", table, table.sums.dtype)
        return table.sums

    def _assign(self, file: str, kernel: str, table: tuple[Any, ...], item: Any) -> None:
        n_rows, ids = self._n_rows, cupy.empty(self._n_rows, dtype="uint8")
        n_threads = n_rows
        rows: tuple[Any, ...] = (None, n_rows, 0, None, None)
        if self._strata:
            counts = self._strata.counts
            n_threads = counts.shape[1] * WARP_THREADS
            rows = (self._strata.ids, n_rows, counts.shape[1], counts, counts.cumsum(dtype="int32"))
        launch(file, kernel, n_threads, *table, *rows, self.count, self._seed, ids, item=item)
        self._ids = ids


def _fold_sizes(sizes: list[int], n_folds: int, seed: int) -> Array:
    """(strata, folds): how many rows each gets, which needs no look at the rows."""
    table, start = np.empty((len(sizes), n_folds), dtype=np.int64), 0
    for stratum, size in enumerate(sizes):
        left_over = left_over_folds(start, size, n_folds, seed)
        table[stratum] = size // n_folds + np.bincount(left_over, minlength=n_folds)
        start += size
    return table


def _count(strata: Array, n_strata: int, copy: Array | None) -> tuple[Array, Array]:
    """The counts by stratum and chunk, and the totals by stratum followed by that of all other values."""
    n_rows = len(strata)
    # With very many strata, fewer chunks keep the counts to half a byte a row.
    n_chunks = max(1, min(-(-n_rows // WARP_THREADS), MOST_CHUNKS, max(2**20, n_rows // 8) // n_strata))
    counts, sizes = cupy.zeros((n_strata, n_chunks), dtype="int32"), cupy.zeros(n_strata + 1, dtype="int32")
    arguments = (strata, n_rows, n_strata, n_chunks, counts, sizes, copy)
    launch("folds.cu", "count_strata", n_chunks * WARP_THREADS, *arguments, item=strata.dtype)
    return counts, sizes
