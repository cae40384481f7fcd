"""Assigning rows to folds at random, in integer arithmetic that every backend reproduces exactly.

A stratum's rows are laid out in `n_folds` lines, each line is rotated at random, and each column gives one row to
every fold, from a random start. Folds are balanced, and neighbouring rows are independent. Giving neighbours to the
folds in turn would leak: on data sorted by key, every fold would mirror the category's mean.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numpy.keys import stable_order
from gpu_mte.backends.threads import blocks
from gpu_mte.backends.types import LazyFolds, Response

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

LOW_32 = 0xFFFFFFFF


def assign_folds(
    backend: "Backend", strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int
) -> Array:
    """The uint8 fold that `fold_of` gives each row. `strata` is int32; None is one stratum."""
    if strata is None:
        return _folds_of_stratum(0, n_rows, n_folds, seed)
    folds = np.empty(n_rows, dtype=np.uint8)
    if n_strata > 16:
        order, all_sizes = stable_order(strata, n_strata), np.bincount(strata, minlength=n_strata)
        own_start = (all_sizes.cumsum() - all_sizes).repeat(all_sizes)
        folds[order] = fold_of(np.arange(n_rows) - own_start, own_start, all_sizes.repeat(all_sizes), n_folds, seed)
        return folds
    narrow = strata.astype(np.uint8)
    sizes = [int(np.count_nonzero(narrow == stratum)) for stratum in range(n_strata)]
    starts = accumulate(sizes, initial=0)
    by_stratum = [_folds_of_stratum(start, size, n_folds, seed) for start, size in zip(starts, sizes, strict=False)]
    for rows in blocks(n_rows):
        for stratum, left in enumerate(by_stratum):
            own = np.flatnonzero(narrow[rows] == stratum)
            folds[rows][own], by_stratum[stratum] = left[: len(own)], left[len(own) :]
    return folds


def lazy_folds(
    backend: "Backend", strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int
) -> LazyFolds:
    """The folds of `assign_folds`, for a caller that will sum by them."""
    return KnownFolds(backend.assign_folds(strata, n_strata, n_rows, n_folds, seed), n_folds, backend)


@dataclass(frozen=True)
class KnownFolds:
    """`LazyFolds` that are assigned already."""

    ids: Array
    n_folds: int
    backend: "Backend"

    def sums(self, codes: Array | None, size: int, response: Response) -> Array:
        if codes is None:
            return self.backend.group_sums(None, size, self.ids, self.n_folds, response)
        return self.backend.compact_sums(codes, size, self.ids, self.n_folds, response)


def scramble(word: Any) -> Any:
    """A bijection of the low 32 bits of int64 scalars or arrays."""
    word = word & LOW_32
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & LOW_32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & LOW_32
    return word ^ (word >> 15)


def fold_of(rank: Any, stratum_start: Any, stratum_size: Any, n_folds: Any, seed: Any) -> Any:
    """The fold of the row that is number `rank` in its stratum, for int64 scalars or arrays.

    `stratum_start` counts the rows of earlier strata, and `seed` is below 2**32.
    """
    n_columns = stratum_size // n_folds
    width = n_columns + (n_columns == 0)
    line = rank // width
    salt = scramble(seed + stratum_start)
    column = (rank + ((scramble(salt + line) * width) >> 32)) % width
    fold = line + ((scramble(scramble(salt) + column) * n_folds) >> 32)
    # The rows left over carry on from where the last stratum's ended, which balances the totals too.
    in_lines = rank < n_columns * n_folds
    return (in_lines * fold + (1 - in_lines) * (stratum_start + rank + seed)) % n_folds


def _folds_of_stratum(stratum_start: int, stratum_size: int, n_folds: int, seed: int) -> Any:
    """`fold_of` for every rank of one stratum, as uint8 on the host. It hashes each column only once."""
    width, salt = stratum_size // n_folds, scramble(seed + stratum_start)
    first_folds = np.empty(width, dtype=np.uint8)
    for start in range(0, width, 2**14):  # In blocks that stay in cache.
        columns = np.arange(start, min(start + 2**14, width))
        first_folds[start : start + 2**14] = (scramble(scramble(salt) + columns) * n_folds) >> 32
    lines = [np.roll(first_folds, -((scramble(salt + line) * width) >> 32)) + line for line in range(n_folds)]
    left_over = (np.arange(width * n_folds, stratum_size) + stratum_start + seed) % n_folds
    folds = np.concatenate([*lines, left_over.astype(np.uint8)])
    return np.minimum(folds, folds - n_folds)  # The remainder, since a difference below 0 wraps to a large one.
