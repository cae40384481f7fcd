"""`fold_of` for rows in order, where counters can stand in for its divisions."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import frozen, helper, kernel
from gpu_mte.backends.numpy.folds import scramble
from gpu_mte.backends.threads import split

_scramble = helper(scramble)


def assign_folds(backend: Backend, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
    folds, threads = np.empty(n_rows, dtype=np.uint8), backend.threads
    if strata is None:
        threads.each_range(
            lambda a, b: _assign_strata(*np.array([[a], [b - a], [0], [n_rows]]), n_folds, seed, folds), n_rows
        )
        return folds
    strata = frozen(strata)
    parts = [slice(*part) for part in split(n_rows, threads.n_threads)]
    counts = np.array(threads.map(lambda rows: _count(strata[rows], n_strata), parts))
    sizes = counts.sum(axis=0)
    starts = sizes.cumsum() - sizes
    ranks = counts.cumsum(axis=0) - counts
    by_stratum = np.empty(n_rows, dtype=np.uint8)

    def assign_part(part: int) -> None:
        _assign_strata(ranks[part], counts[part], starts, sizes, n_folds, seed, by_stratum)
        _hand_out(strata[parts[part]], starts + ranks[part], by_stratum, folds[parts[part]])

    threads.map(assign_part, range(len(parts)))
    return folds


def _count(strata: Array, n_strata: int) -> Array:
    counts = np.zeros((4, n_strata), dtype=np.int64)  # Four copies, so that equal neighbours need not wait.
    _add_counts(strata, counts)
    return counts.sum(axis=0)


@kernel
def _add_counts(strata: Array, counts: Array) -> None:
    for row in range(len(strata)):
        counts[row & 3, np.uint32(strata[row])] += 1


@kernel
def _assign_strata(
    ranks: Array, counts: Array, starts: Array, sizes: Array, n_folds: int, seed: int, out: Array
) -> None:
    """For each stratum, the folds of `counts` consecutive ranks. `out` lists the rows by stratum and rank."""
    for k in range(len(ranks)):
        rank, stop, start, width = ranks[k], ranks[k] + counts[k], starts[k], sizes[k] // n_folds
        salt = _scramble(seed + start)
        column_salt = _scramble(salt)
        while rank < min(stop, width * n_folds):
            line = rank // width
            column = (rank + ((_scramble(salt + line) * width) >> 32)) % width
            length = min(width - column, (line + 1) * width - rank, stop - rank)
            for i in range(length):
                fold = line + ((_scramble(column_salt + column + i) * n_folds) >> 32)
                out[np.uint64(start + rank + i)] = fold - n_folds * (fold >= n_folds)
            rank += length
        for left_over in range(rank, stop):
            out[start + left_over] = (start + left_over + seed) % n_folds


@kernel
def _hand_out(strata: Array, cursors: Array, by_stratum: Array, folds: Array) -> None:
    for row in range(len(strata)):
        stratum = np.uint32(strata[row])
        folds[row] = by_stratum[np.uint64(cursors[stratum])]
        cursors[stratum] += 1
