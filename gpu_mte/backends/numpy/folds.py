"""Assigning rows to folds at random, in integer arithmetic that every backend reproduces exactly.

A stratum's rows are laid out in `n_folds` lines, each line is rotated at random, and each column gives one row to
every fold, from a random start. Folds are balanced, and neighbouring rows are independent. Giving neighbours to the
folds in turn would leak: on data sorted by key, every fold would mirror the category's mean.
"""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numpy.keys import stable_order
from gpu_mte.backends.threads import blocks
from gpu_mte.backends.types import MAX_FOLDS, Response

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

LOW_32 = 0xFFFFFFFF


class Folds:
    """A fold for each row. A subclass may put off assigning them until the first sums, and do both in one pass."""

    def __init__(self, ids: Array, count: int, train_rows: list[Array] | None = None) -> None:
        """`train_rows` has each fold's training rows, unless those are always all the other rows."""
        self._ids = ids if ids is None else ids.astype(fold_dtype(count), copy=False)
        self.count, self.train_rows = count, train_rows

    @property
    def ids(self) -> Array:
        return self._ids

    def sums(self, codes: Array | None, size: int, response: Response, backend: "Backend") -> Array:
        """`group_sums` by these folds, compact unless `codes` is None."""
        return backend.group_sums(codes, size, self.ids, self.count, response, compact=codes is not None)


def fold_dtype(count: int) -> str:
    return "uint8" if count <= MAX_FOLDS else "int32"


def assign_folds(
    backend: "Backend", strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int
) -> Folds:
    """Up to `MAX_FOLDS` folds. `strata` is int32; None is one stratum. `seed` is below 2**32."""
    if strata is None:
        return Folds(_folds_of_stratum(0, n_rows, n_folds, seed), n_folds)
    folds = np.empty(n_rows, dtype=np.uint8)
    if n_strata > 16:
        by_stratum = folds_by_stratum(backend, np.bincount(strata, minlength=1).tolist(), n_folds, seed)
        folds[stable_order(strata, n_strata)] = np.concatenate(by_stratum)
        return Folds(folds, n_folds)
    narrow = strata.astype(np.uint8)
    sizes = [int(np.count_nonzero(narrow == stratum)) for stratum in range(n_strata)]
    by_stratum = folds_by_stratum(backend, sizes, n_folds, seed)
    for rows in blocks(n_rows):
        for stratum, left in enumerate(by_stratum):
            own = np.flatnonzero(narrow[rows] == stratum)
            folds[rows][own], by_stratum[stratum] = left[: len(own)], left[len(own) :]
    return Folds(folds, n_folds)


def folds_by_stratum(backend: "Backend", sizes: list[int], n_folds: int, seed: int) -> list[Array]:
    """For each stratum, the folds of its rows in their order."""
    strata = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return backend.threads.map(lambda stratum: _folds_of_stratum(*stratum, n_folds, seed), strata)


def scramble(word: Any) -> Any:
    """A bijection of the low 32 bits of int64 scalars or arrays."""
    word = word & LOW_32
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & LOW_32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & LOW_32
    return word ^ (word >> 15)


def _folds_of_stratum(start: int, size: int, n_folds: int, seed: int) -> Array:
    """`start` counts the rows of earlier strata."""
    width, salt = size // n_folds, scramble(seed + start)
    folds, first_folds = np.empty(size, dtype=np.uint8), np.empty(width, dtype=np.uint8)
    for block in blocks(width, 2**14):
        first_folds[block] = (scramble(scramble(salt) + np.arange(*block.indices(width))) * n_folds) >> 32
    twice = np.tile(first_folds, 2)
    for line in range(n_folds):
        turn = (scramble(salt + line) * width) >> 32
        np.add(twice[turn : turn + width], line, out=folds[line * width : (line + 1) * width])
    folds[width * n_folds :] = left_over_folds(start, size, n_folds, seed)
    return np.minimum(folds, folds - n_folds, out=folds)  # The remainder: a difference below 0 wraps to a large one.


def left_over_folds(start: int, size: int, n_folds: int, seed: int) -> Array:
    """Rows that fill no column carry on from where the last stratum's ended, which balances the totals too."""
    return (np.arange(size - size % n_folds, size) + start + seed) % n_folds
