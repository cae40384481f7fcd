"""`backends/smoothing.py` in loops.

Rows are taken a tile at a time. One loop fetches their cells, which waits on memory, and another does the arithmetic
on what was fetched, several rows to an instruction and with no branch to mispredict.
"""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import CACHED, frozen, helper, kernel, prefetch
from gpu_mte.backends.protocol import Smoothing

_TILE = 256
_AHEAD = 32
_LINE = 64
"""Bytes in a cache line."""


def smooth_rows(request: Smoothing, out: Array, start: int, stop: int) -> None:
    is_auto = request.variance is not None
    factor, factor_by_row = (request.variance, request.variance_by_row) if is_auto else (request.strength, False)
    spread = None if request.spread is None else frozen(request.spread).reshape(-1)
    tables = frozen(request.sums).reshape(-1), spread, request.sums.shape[1]
    rows = frozen(request.cells), frozen(request.folds), start, stop
    prior = _strided(request.prior, request.prior_by_row)
    scratch = np.zeros(_TILE + _AHEAD, dtype=np.uint64), np.empty((5, _TILE))
    _smooth(*tables, *rows, *prior, *_strided(factor, factor_by_row), is_auto, request.is_std, *scratch, out)


def _strided(values: Array, by_row: bool) -> tuple[Array, int, int, int]:
    """A (folds or rows, width) array laid flat, and the steps in it from one row, fold and class to the next."""
    is_transposed = values.flags.f_contiguous
    step, class_step = (1, len(values)) if is_transposed else (values.shape[1], 1)
    flat = frozen(values.T if is_transposed else values).reshape(-1)
    return flat, step * by_row, step * (not by_row and len(values) > 1), class_step


@helper
def _divide(numerator: Any, denominator: Any) -> Any:
    return numerator / (1.0 if denominator == 0 else denominator)


@kernel
def _smooth(
    sums: Array, spreads: Array, n_folds: int, codes: Array, folds: Array, start: int, stop: int,
    priors: Array, prior_row_step: int, prior_fold_step: int, prior_class_step: int,
    factors: Array, factor_row_step: int, factor_fold_step: int, factor_class_step: int,
    is_auto: bool, is_std: bool, cells: Array, tile: Array, out: Array,
) -> None:  # fmt: skip
    """A factor is a strength, or with `is_auto` the variance that a cell's own is divided by."""
    width = len(out)
    n_channels = np.uint64(1 + width)
    is_large = codes is not None and len(sums) * sums.itemsize > CACHED
    for first in range(start, stop, _TILE):
        length, base = np.uint64(min(_TILE, stop - first)), np.uint64(first)
        for i in range(np.uint64(min(_TILE + _AHEAD, stop - first))):
            fold = 0 if folds is None else folds[base + i]
            code = np.int64(base + i) if codes is None else codes[base + i]
            cells[i] = code * n_folds + fold * (n_folds > 1)
        for k in range(width):
            channel = np.uint64(1 + k)
            if k == 0:
                for i in range(length):
                    if is_large:
                        ahead = cells[i + np.uint64(_AHEAD)]
                        prefetch(sums, ahead * n_channels)
                        if width > 1:
                            prefetch(sums, ahead * n_channels + np.uint64(min(width, _LINE // sums.itemsize)))
                        if spreads is not None:
                            prefetch(spreads, ahead)
                    tile[0, i] = sums[cells[i] * n_channels]
                    tile[1, i] = sums[cells[i] * n_channels + channel]
                    if spreads is not None:
                        tile[2, i] = spreads[cells[i]]
            else:
                for i in range(length):
                    tile[1, i] = sums[cells[i] * n_channels + channel]
                if is_large and k * sums.itemsize % _LINE == 0:
                    for i in range(length):
                        prefetch(sums, cells[i] * n_channels + np.uint64(min(width, k + _LINE // sums.itemsize)))
            prior_at = np.uint64(k * prior_class_step + first * prior_row_step)
            factor_at = np.uint64(k * factor_class_step + first * factor_row_step)
            for i in range(length):
                own = np.uint64(0 if folds is None else folds[base + i])
                tile[3, i] = priors[prior_at + own * np.uint64(prior_fold_step)]
                tile[4, i] = factors[factor_at + own * np.uint64(factor_fold_step)]
                prior_at += np.uint64(prior_row_step)
                factor_at += np.uint64(factor_row_step)

            if spreads is None and (is_auto or is_std):
                for i in range(length):
                    tile[2, i] = max(tile[1, i] * (1 - _divide(tile[1, i], tile[0, i])), 0.0)
            if is_auto:
                for i in range(length):
                    tile[4, i] = _divide(_divide(tile[2, i], tile[0, i]), tile[4, i])
            if is_std:  # A variance is smoothed as a mean is, with the degrees of freedom for its weight.
                for i in range(length):
                    n = tile[0, i]
                    tile[0, i] = max(n - 1, 0.0)
                    tile[1, i] = tile[0, i] * _divide(tile[2, i], max(n - 1, n / 2))
                    tile[3, i] *= tile[3, i]
            for i in range(length):
                n, prior, strength = tile[0, i], tile[3, i], tile[4, i]
                mean = (tile[1, i] + strength * prior) / (n + strength)
                tile[1, i] = mean if n > 0 else prior
            if is_std:
                for i in range(length):
                    tile[1, i] = np.sqrt(tile[1, i])
                    tile[0, i] = sums[cells[i] * n_channels]
            for i in range(length):
                out[k, base + i] = tile[1, i]


@kernel
def gather(
    finished: Array, kinds: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
) -> None:
    """See `numpy_tables.gather`."""
    last_ahead = np.uint64(0)
    if kinds is not None:
        last_ahead = np.uint64(stop - _AHEAD if len(kinds) > CACHED and stop > _AHEAD else 0)
    for k in range(len(out)):
        column, part = finished[k], out[k]
        for row in range(np.uint64(start), np.uint64(stop)):
            cell = np.uint64(codes[row] * n_folds + (0 if folds is None else folds[row]))
            if kinds is not None:
                if row < last_ahead:
                    ahead = row + np.uint64(_AHEAD)
                    prefetch(kinds, codes[ahead] * n_folds + (0 if folds is None else folds[ahead]))
                cell = np.uint64(kinds[cell])
            part[row] = column[cell]
