"""`dealing.deal` for rows in order, where counters can stand in for its divisions."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import dealing
from gpu_mte.backends.numba_backend.jit import frozen, inline, kernel
from gpu_mte.backends.threads import Threads, split

_scramble = inline(dealing.scramble)


def assign_folds(strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int, threads: Threads) -> Array:
    folds = np.empty(n_rows, dtype=np.uint8)
    if strata is None:
        threads.each_range(lambda a, b: _deal_run(a, 0, n_rows, n_folds, seed, folds[a:b]), n_rows)
        return folds
    strata = frozen(strata)
    parts = [slice(*part) for part in split(n_rows, threads.n_threads)]
    counts = np.array(threads.map(lambda rows: _count(strata[rows], n_strata), parts))
    sizes = counts.sum(axis=0)
    starts = sizes.cumsum() - sizes
    ranks = counts.cumsum(axis=0) - counts
    by_stratum = np.empty(n_rows, dtype=np.uint8)

    def deal_part(part: int) -> None:
        _deal_strata(ranks[part], counts[part], starts, sizes, n_folds, seed, by_stratum)
        _hand_out(strata[parts[part]], starts + ranks[part], by_stratum, folds[parts[part]])

    threads.map(deal_part, range(len(parts)))
    return folds


@kernel
def _count(strata: Array, n_strata: int) -> Array:
    counts = np.zeros((4, n_strata), dtype=np.int64)  # Four copies, so that equal neighbours need not wait.
    for row in range(len(strata)):
        counts[row & 3, np.uint32(strata[row])] += 1
    return counts[0] + counts[1] + counts[2] + counts[3]


@kernel
def _deal_run(rank: int, stratum_start: int, stratum_size: int, n_folds: int, seed: int, out: Array) -> None:
    """The folds of consecutive ranks in one stratum."""
    width = stratum_size // n_folds
    salt = _scramble(seed + stratum_start)
    column_salt = _scramble(salt)
    done = 0
    while done < len(out) and rank < width * n_folds:
        line = rank // width
        column = (rank + ((_scramble(salt + line) * width) >> 32)) % width
        run = out[done : done + min(width - column, (line + 1) * width - rank)]
        for i in range(len(run)):
            fold = line + ((_scramble(column_salt + column + i) * n_folds) >> 32)
            run[i] = fold - n_folds * (fold >= n_folds)
        done += len(run)
        rank += len(run)
    for i in range(done, len(out)):
        out[i] = (stratum_start + rank + i - done + seed) % n_folds


@kernel
def _deal_strata(ranks: Array, counts: Array, starts: Array, sizes: Array, n_folds: int, seed: int, out: Array) -> None:
    for k in range(len(ranks)):
        first = starts[k] + ranks[k]
        _deal_run(ranks[k], starts[k], sizes[k], n_folds, seed, out[first : first + counts[k]])


@kernel
def _hand_out(strata: Array, cursors: Array, by_stratum: Array, folds: Array) -> None:
    for row in range(len(strata)):
        stratum = np.uint32(strata[row])
        folds[row] = by_stratum[np.uint64(cursors[stratum])]
        cursors[stratum] += 1
