"""`backends/smoothing.py` in loops.

Most take the rows a tile at a time. One loop fetches their cells, which waits on memory, and another does the
arithmetic on what was fetched, several rows to an instruction and with no branch to mispredict.
"""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import CACHED, frozen, inline, kernel, prefetch
from gpu_mte.backends.protocol import Parent, Smoothing
from gpu_mte.backends.smoothing import is_plain, terms_by_fold

_TILE = 256
_AHEAD = 32
_CLASSES_AT_ONCE = 8
"""Each class is a stream of writes, and a cache holds only so many that lie a power of two apart."""

# Where each part of the scratch tile starts. Fixed places let the compiler see that the parts do not overlap.
_N, _SUM, _SPREAD, _PRIOR, _STRENGTH = (np.uint64(part * _TILE) for part in range(5))


def smooth_rows(request: Smoothing, out: Array, start: int, stop: int) -> None:
    is_auto = request.variance is not None
    cells = frozen(request.sums).reshape(-1), request.sums.shape[1], frozen(request.cells), frozen(request.folds)
    if is_plain(request):
        _means_by_fold(*cells, terms_by_fold(request).reshape(-1), out, start, stop)
        return
    spread = None if request.spread is None else frozen(request.spread).reshape(-1)
    factor = (request.variance, request.variance_by_row) if is_auto else (request.strength, False)
    by_row = *_strided(request.prior, request.prior_by_row), *_strided(*factor)
    _smooth(*cells, spread, *by_row, is_auto, request.is_std, *_scratch(), out, start, stop)


def smooth_toward_two(
    sums: Array, codes: Array, folds: Array, a: Parent, b: Parent, strength: Array, out: Array, start: int, stop: int
) -> None:
    """`means_toward_parents` for a cross of two keys."""
    cells = frozen(sums).reshape(-1), sums.shape[1], frozen(codes), frozen(folds)
    parents = (frozen(part) for parent in (a, b) for part in (parent.values, parent.is_known[0]))
    _means_toward_two(*cells, *parents, frozen(strength), *_scratch(), out, start, stop)


def _scratch() -> tuple[Array, Array]:
    return np.zeros(_TILE + _AHEAD, dtype=np.uint64), np.empty(5 * _TILE)


def _strided(values: Array, by_row: bool) -> tuple[Array, int, int, int]:
    """A (folds or rows, width) array laid flat, and the steps in it from one row, fold and class to the next."""
    is_transposed = values.flags.f_contiguous
    step, class_step = (1, len(values)) if is_transposed else (values.shape[1], 1)
    flat = frozen(values.T if is_transposed else values).reshape(-1)
    return flat, step * by_row, step * (not by_row and len(values) > 1), class_step


@inline
def _divide(numerator: Any, denominator: Any) -> Any:
    return numerator / (denominator + (denominator == 0))


@inline
def _cell(codes: Array, folds: Array, n_folds: int, row: Any) -> Any:
    code = np.int64(row) if codes is None else codes[row]
    return np.uint64(code * n_folds + (0 if folds is None else folds[row]) * (n_folds > 1))


@kernel
def _means_by_fold(
    sums: Array, n_folds: int, codes: Array, folds: Array, terms: Array, out: Array, start: int, stop: int
) -> None:
    one, width = np.uint64(1), np.uint64(len(out))
    last_ahead = np.uint64(stop - _AHEAD if len(sums) * sums.itemsize > CACHED and stop > _AHEAD else 0)
    if width == one:
        for row in range(np.uint64(start), np.uint64(stop)):
            if row < last_ahead:
                prefetch(sums, _cell(codes, folds, n_folds, row + np.uint64(_AHEAD)) << one)
            at = _cell(codes, folds, n_folds, row) << one
            own = np.uint64(4 * (0 if folds is None else folds[row]) + 2 * (sums[at] <= 0))
            out[0, row] = (sums[at + one] + terms[own]) / (sums[at] + terms[own + one])
        return
    for first in range(start, stop, 2 * _TILE):
        last = np.uint64(first + 2 * _TILE if first + 2 * _TILE < stop else stop)
        for low in range(np.uint64(0), width, np.uint64(_CLASSES_AT_ONCE)):
            high = low + np.uint64(_CLASSES_AT_ONCE) if low + np.uint64(_CLASSES_AT_ONCE) < width else width
            for row in range(np.uint64(first), last):
                if row < last_ahead:
                    ahead = _cell(codes, folds, n_folds, row + np.uint64(_AHEAD)) * (width + one)
                    prefetch(sums, ahead + low)
                    prefetch(sums, ahead + high)
                at = _cell(codes, folds, n_folds, row) * (width + one)
                n = np.float64(sums[at])
                own = np.uint64(2 * (0 if folds is None else folds[row]) + (n <= 0)) * width
                k = low
                while k < high:
                    out[k, row] = (sums[at + one + k] + terms[(own + k) << one]) / (n + terms[((own + k) << one) + one])
                    k += one  # type: ignore[assignment]


@kernel
def _means_toward_two(
    sums: Array, n_folds: int, codes: Array, folds: Array, a: Array, a_is_known: Array, b: Array, b_is_known: Array,
    strengths: Array, cells: Array, tile: Array, out: Array, start: int, stop: int,
) -> None:  # fmt: skip
    n_channels, is_large = np.uint64(1 + len(out)), len(sums) * sums.itemsize > CACHED
    for first in range(start, stop, _TILE):
        length, base = np.uint64(min(_TILE, stop - first)), np.uint64(first)
        for i in range(np.uint64(min(_TILE + _AHEAD, stop - first))):
            cells[i] = _cell(codes, folds, n_folds, base + i) * n_channels
        for k in range(len(out)):
            for i in range(length):
                if is_large:
                    prefetch(sums, cells[i + np.uint64(_AHEAD)] + np.uint64(k))
                tile[_N + i], tile[_SUM + i] = sums[cells[i]], sums[cells[i] + np.uint64(1 + k)]
                tile[_STRENGTH + i] = strengths[0 if folds is None else folds[base + i], k]
            for i in range(length):
                row = base + i
                own_a, own_b = a[k, row], b[k, row]
                known = own_a if a_is_known[row] else own_b
                prior = (own_a + own_b) / 2 if a_is_known[row] == b_is_known[row] else known
                n, strength = tile[_N + i], tile[_STRENGTH + i]
                mean = (tile[_SUM + i] + strength * prior) / (n + strength)
                out[k, row] = mean if n > 0 else prior


@kernel
def _smooth(
    sums: Array, n_folds: int, codes: Array, folds: Array, spreads: Array,
    priors: Array, prior_row_step: int, prior_fold_step: int, prior_class_step: int,
    factors: Array, factor_row_step: int, factor_fold_step: int, factor_class_step: int,
    is_auto: bool, is_std: bool, cells: Array, tile: Array, out: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """A factor is a strength, or with `is_auto` the variance that a cell's own is divided by."""
    n_channels, is_large = np.uint64(1 + len(out)), codes is not None and len(sums) * sums.itemsize > CACHED
    for first in range(start, stop, _TILE):
        length, base = np.uint64(min(_TILE, stop - first)), np.uint64(first)
        for i in range(np.uint64(min(_TILE + _AHEAD, stop - first))):
            cells[i] = _cell(codes, folds, n_folds, base + i)
        for k in range(len(out)):
            prior_at = np.uint64(k * prior_class_step + first * prior_row_step)
            factor_at = np.uint64(k * factor_class_step + first * factor_row_step)
            for i in range(length):
                if is_large:
                    prefetch(sums, cells[i + np.uint64(_AHEAD)] * n_channels + np.uint64(k))
                    if spreads is not None:
                        prefetch(spreads, cells[i + np.uint64(_AHEAD)])
                cell, fold = cells[i], np.uint64(0 if folds is None else folds[base + i])
                tile[_N + i], tile[_SUM + i] = sums[cell * n_channels], sums[cell * n_channels + np.uint64(1 + k)]
                if spreads is not None:
                    tile[_SPREAD + i] = spreads[cell]
                tile[_PRIOR + i] = priors[prior_at + fold * np.uint64(prior_fold_step)]
                tile[_STRENGTH + i] = factors[factor_at + fold * np.uint64(factor_fold_step)]
                prior_at += np.uint64(prior_row_step)
                factor_at += np.uint64(factor_row_step)

            if spreads is None and (is_auto or is_std):
                for i in range(length):
                    spread = tile[_SUM + i] * (1 - _divide(tile[_SUM + i], tile[_N + i]))
                    tile[_SPREAD + i] = spread if spread > 0 else 0.0
            if is_auto:
                for i in range(length):
                    tile[_STRENGTH + i] = _divide(_divide(tile[_SPREAD + i], tile[_N + i]), tile[_STRENGTH + i])
            if is_std:  # A variance is smoothed as a mean is, with the degrees of freedom for its weight.
                for i in range(length):
                    n, prior, strength = tile[_N + i], tile[_PRIOR + i] * tile[_PRIOR + i], tile[_STRENGTH + i]
                    total = (n - 1) * (tile[_SPREAD + i] / (n - 1 if n > 2 else n / 2))
                    variance = (total + strength * prior) / (n - 1 + strength)
                    out[k, base + i] = np.sqrt(variance if n > 1 else prior)
            else:
                for i in range(length):
                    n, prior, strength = tile[_N + i], tile[_PRIOR + i], tile[_STRENGTH + i]
                    mean = (tile[_SUM + i] + strength * prior) / (n + strength)
                    out[k, base + i] = mean if n > 0 else prior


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
