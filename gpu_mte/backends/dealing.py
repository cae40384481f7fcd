"""The seeded deal of rows into folds, in integer arithmetic that every backend reproduces exactly.

A stratum's rows are laid out in `n_folds` lines, each line is rotated at random, and each column
is dealt to all folds from a random start. Folds are balanced, and neighbouring rows are independent.
Dealing neighbours in turn would leak: on data sorted by key, every fold would mirror the category's mean.
"""

from typing import Any

import numpy as np

LOW_32 = 0xFFFFFFFF


def scramble(word: Any) -> Any:
    """A bijection of the low 32 bits of int64 scalars or arrays."""
    word = word & LOW_32
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & LOW_32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & LOW_32
    return word ^ (word >> 15)


def deal(rank: Any, stratum_start: Any, stratum_size: Any, n_folds: Any, seed: Any) -> Any:
    """The fold of the row that is number `rank` in its stratum, for int64 scalars or arrays.

    `stratum_start` counts the rows of earlier strata, and `seed` is below 2**32.
    """
    n_columns = stratum_size // n_folds
    width = n_columns + (n_columns == 0)
    line = rank // width
    salt = scramble(seed + stratum_start)
    column = (rank + ((scramble(salt + line) * width) >> 32)) % width
    dealt = line + ((scramble(scramble(salt) + column) * n_folds) >> 32)
    # The rows left over carry on from where the last stratum's ended, which balances the totals too.
    in_lines = rank < n_columns * n_folds
    return (in_lines * dealt + (1 - in_lines) * (stratum_start + rank + seed)) % n_folds


def deal_stratum(stratum_start: int, stratum_size: int, n_folds: int, seed: int) -> Any:
    """`deal` for every rank of one stratum, as uint8 on the host. It hashes each column only once."""
    width, salt = stratum_size // n_folds, scramble(seed + stratum_start)
    first_folds = np.empty(width, dtype=np.uint8)
    for start in range(0, width, 2**14):  # In blocks that stay in cache.
        columns = np.arange(start, min(start + 2**14, width))
        first_folds[start : start + 2**14] = (scramble(scramble(salt) + columns) * n_folds) >> 32
    lines = [np.roll(first_folds, -((scramble(salt + line) * width) >> 32)) + line for line in range(n_folds)]
    left_over = (np.arange(width * n_folds, stratum_size) + stratum_start + seed) % n_folds
    folds = np.concatenate([*lines, left_over.astype(np.uint8)])
    return np.minimum(folds, folds - n_folds)  # The remainder, since a difference below 0 wraps to a large one.
