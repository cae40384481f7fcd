"""Giving each row the next of its stratum's folds."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import frozen, kernel
from gpu_mte.backends.numpy import folds as reference
from gpu_mte.backends.numpy.folds import Folds, folds_by_stratum
from gpu_mte.backends.threads import split


def assign_folds(backend: Backend, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Folds:
    if strata is None:
        return reference.assign_folds(backend, strata, n_strata, n_rows, n_folds, seed)
    strata, folds, threads = frozen(strata), np.empty(n_rows, dtype=np.uint8), backend.threads
    parts = [slice(*part) for part in split(n_rows, threads.n_threads)]
    # With four copies, equal neighbours need not wait. Spare strata keep the threads' cache lines apart.
    copies = np.zeros((len(parts), 4, n_strata + 16), dtype=np.int64)
    threads.map(lambda part: _add_counts(strata[parts[part]], copies[part]), range(len(parts)))
    counts, sizes = copies.sum(axis=1), copies.sum(axis=(0, 1))
    by_stratum = np.concatenate(folds_by_stratum(backend, sizes[:n_strata].tolist(), n_folds, seed))
    cursors = sizes.cumsum() - sizes + counts.cumsum(axis=0) - counts
    threads.map(lambda at: _hand_out(strata[parts[at]], cursors[at], by_stratum, folds[parts[at]]), range(len(parts)))
    return Folds(folds, n_folds)


@kernel
def _add_counts(strata: Array, counts: Array) -> None:
    for row in range(len(strata)):
        counts[row & 3, np.uint32(strata[row])] += 1


@kernel
def _hand_out(strata: Array, cursors: Array, by_stratum: Array, folds: Array) -> None:
    for row in range(len(strata)):
        stratum = np.uint32(strata[row])
        folds[row] = by_stratum[np.uint64(cursors[stratum])]
        cursors[stratum] += 1
