"""`backends/pooling.py` in loops, over a tile of codes at a time so that several share an instruction."""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import frozen, helper, kernel

_TILE = 64


def pool_other_folds(sums: Array, spread: Array, totals: Array) -> None:
    n_folds = sums.shape[1]
    own, before = np.zeros((2, n_folds + 1, 3, _TILE))
    _pool_other_folds(frozen(sums), spread, totals, own, before, np.empty((3, _TILE)), np.empty((3, _TILE)))


@helper
def _divide(numerator: Any, denominator: Any) -> Any:
    return numerator / (denominator + (denominator == 0))


@kernel
def _pool(a: Array, b: Array, out: Array) -> None:
    """Each is (3, tile): weights, sums and spreads."""
    for i in range(_TILE):
        distance = _divide(a[1, i], a[0, i]) - _divide(b[1, i], b[0, i])
        out[2, i] = a[2, i] + b[2, i] + _divide(a[0, i] * b[0, i], a[0, i] + b[0, i]) * (distance * distance)
    for i in range(_TILE):
        out[0, i], out[1, i] = a[0, i] + b[0, i], a[1, i] + b[1, i]


@kernel
def _pool_other_folds(
    sums: Array, spread: Array, totals: Array, own: Array, before: Array, after: Array, spare: Array
) -> None:
    """`before[0]` and the last of `own` hold zeros."""
    size, n_folds = spread.shape
    for first in range(0, size, _TILE):
        base, length = np.uint64(first), np.uint64(min(_TILE, size - first))
        for fold in range(n_folds):
            for i in range(length):
                own[fold, 0, i], own[fold, 1, i] = sums[base + i, fold, 0], sums[base + i, fold, 1]
                own[fold, 2, i] = spread[base + i, fold]
            _pool(before[fold], own[fold], before[fold + 1])
        for i in range(length):
            totals[base + i] = before[n_folds, 2, i]
        later = own[n_folds]
        for fold in range(n_folds - 1, -1, -1):
            _pool(before[fold], later, spare)
            for i in range(length):
                spread[base + i, fold] = spare[2, i]
            if fold:
                _pool(own[fold], later, spare)
                after, spare = spare, after
                later = after
