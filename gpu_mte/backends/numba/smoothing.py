"""Smoothing in loops.

Most take the rows a tile at a time. One loop fetches their cells, which waits on memory, and another does the
arithmetic on what was fetched, several rows to an instruction and with no branch to mispredict.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import CACHED, frozen, inline, kernel, prefetch
from gpu_mte.backends.numpy import smoothing as reference
from gpu_mte.backends.numpy.smoothing import LOG_GRID, NEWTON_STEPS, bounded_strength, is_plain, terms_by_fold
from gpu_mte.backends.types import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Smoothing

_TILE = 256
_AHEAD = 32
_CLASSES_AT_ONCE = 8
"""Each class is a stream of writes, and a cache holds only so many that lie a power of two apart."""

# Where each part of the scratch tile starts. Fixed places let the compiler see that the parts do not overlap.
_N, _SUM, _SPREAD, _PRIOR, _STRENGTH = (np.uint64(part * _TILE) for part in range(5))


def smooth_rows(backend: Backend, request: Smoothing, out: Array, start: int, stop: int) -> None:
    is_auto = request.variance is not None
    cells = frozen(request.sums).reshape(-1), request.sums.shape[1], frozen(request.cells), frozen(request.folds)
    if is_plain(request):
        _means_by_fold(*cells, terms_by_fold(request).reshape(-1), out, start, stop)
        return
    spread = None if request.spread is None else frozen(request.spread).reshape(-1)
    factor = (request.variance, request.variance_by_row) if is_auto else (request.strength, False)
    by_row = *_strided(request.prior, request.prior_by_row), *_strided(*factor)
    _smooth(*cells, spread, *by_row, is_auto, request.is_std, *_scratch(), out, start, stop)


def smooth(backend: Backend, request: Smoothing, out: Array) -> None:
    """A cross of two keys has a loop that averages its parents on the way."""
    if len(request.parents) != 2 or not request.is_mean:
        reference.smooth(backend, request, out)
        return
    sums, cells, folds = request[:3]
    table = frozen(sums).reshape(-1), sums.shape[1], frozen(cells), frozen(folds)
    priors = [frozen(part) for parent in request.parents for part in (parent.values, parent.is_known[0])]
    write = partial(_means_toward_two, *table, *priors, frozen(request.strength))
    backend.threads.each_range(lambda start, stop: write(np.empty(5 * _TILE), out, start, stop), out.shape[1])


def most_cells_smoothed_ahead(backend: Backend, out: Array) -> int:
    # A row's classes lie together among the sums, but far apart once smoothed, so they must stay in cache.
    return min(reference.most_cells_smoothed_ahead(backend, out), 8 * CACHED // (len(out) * out.itemsize))


def gather_rows(
    backend: Backend,
    values: Array,
    kinds: Array | None,
    codes: Array,
    folds: Array | None,
    n_folds: int,
    out: Array,
    start: int,
    stop: int,
) -> None:
    _gather(values, kinds, frozen(codes), frozen(folds), n_folds, out, start, stop)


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
    strengths: Array, tile: Array, out: Array, start: int, stop: int,
) -> None:  # fmt: skip
    n_channels, is_large = np.uint64(1 + len(out)), len(sums) * sums.itemsize > CACHED
    for first in range(start, stop, _TILE):
        length, base = np.uint64(min(_TILE, stop - first)), np.uint64(first)
        looks_ahead = is_large and first + _TILE + 2 * _AHEAD < stop
        for k in range(np.uint64(len(out))):
            for i in range(length):
                if looks_ahead:
                    prefetch(sums, _cell(codes, folds, n_folds, base + i + np.uint64(2 * _AHEAD)) * n_channels + k)
                at = _cell(codes, folds, n_folds, base + i) * n_channels
                tile[_N + i], tile[_SUM + i] = sums[at], sums[at + np.uint64(1) + k]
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
def _gather(
    values: Array, kinds: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
) -> None:
    last_ahead = np.uint64(0)
    if kinds is not None:
        last_ahead = np.uint64(stop - _AHEAD if len(kinds) > CACHED and stop > _AHEAD else 0)
    for k in range(len(out)):
        column, part = values[k], out[k]
        for row in range(np.uint64(start), np.uint64(stop)):
            cell = np.uint64(codes[row] * n_folds + (0 if folds is None else folds[row]))
            if kinds is not None:
                if row < last_ahead:
                    ahead = row + np.uint64(_AHEAD)
                    prefetch(kinds, codes[ahead] * n_folds + (0 if folds is None else folds[ahead]))
                cell = np.uint64(kinds[cell])
            part[row] = column[cell]


def likeliest_strength(backend: Backend, profile: Array, squares: Array) -> Array:
    """One loop, because NumPy's many small operations hold the GIL, which slows a job of many keys."""
    log_strength, total_weight = np.empty(squares.shape), np.empty((len(profile), 1))
    scratch = np.empty(SIZE_BINS, dtype=np.int64), np.empty((2 + squares.shape[1], len(LOG_GRID)))
    _search(frozen(profile), frozen(squares), *_grid(), NEWTON_STEPS, *scratch, log_strength, total_weight)
    return bounded_strength(log_strength, total_weight, squares <= 0)


@cache
def _grid() -> tuple[Array, Array, Array, Array]:
    """The logs of the candidates m, the candidates, each bin's middle size n, and `log(1 + n / m)` for each pair."""
    middles = ((np.arange(SIZE_BINS) + SIZE_BIN_ZERO) << SIZE_BIN_SHIFT).view(np.float64)
    return LOG_GRID, np.exp(LOG_GRID), middles, np.log1p(middles[:, None] / np.exp(LOG_GRID))


@kernel
def _search(
    profile: Array, squares: Array, log_grid: Array, grid: Array, middles: Array, logs: Array, n_steps: int,
    used: Array, by_candidate: Array, log_strength: Array, total_weight: Array,
) -> None:  # fmt: skip
    n_folds, width = squares.shape
    penalty, shrunk = by_candidate[width], by_candidate[width + 1]
    for fold in range(n_folds):
        own_bins, n_used, weight = profile[fold], 0, 0.0
        for part in range(len(by_candidate)):
            for at in range(len(grid)):
                by_candidate[part, at] = 0
        for bin in range(SIZE_BINS):
            count = own_bins[bin, 0]
            if count == 0:
                continue
            used[n_used], n_used, weight, n = bin, n_used + 1, weight + own_bins[bin, 1], own_bins[bin, 1] / count
            for at in range(len(grid)):
                shrunk[at] = grid[at] / (n + grid[at])
                # A size is within 2% of its bin's middle, so a short series corrects the table's logarithm.
                x = (middles[bin] - n) / (n + grid[at])
                series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6))))))
                penalty[at] += count * (logs[bin, at] - series) if 0 < bin < SIZE_BINS - 1 else 0.0
            if not 0 < bin < SIZE_BINS - 1:  # The outer bins hold every size beyond them.
                for at in range(len(grid)):
                    penalty[at] += count * np.log1p(n / grid[at])
            for k in range(width):
                for at in range(len(grid)):
                    by_candidate[k, at] += own_bins[bin, 2 + k] * shrunk[at]
        total_weight[fold, 0] = weight = weight if weight else 1.0

        for k in range(width):
            scale = squares[fold, k] + (squares[fold, k] <= 0)
            within = 1.0
            for position in range(n_used):
                within -= own_bins[used[position], 2 + k] / scale
            within = (within if within > 0 else 0.0) + 1e-300
            loss, least = by_candidate[k], np.inf
            for at in range(len(grid)):
                loss[at] = weight * np.log(within + loss[at] / scale) + penalty[at]
                least = loss[at] if loss[at] < least else least
            best = len(grid) - 1
            while best and loss[best] > least + 1e-9 * weight:
                best -= 1

            log_m, low, high = log_grid[best], log_grid[best - (best > 0)], log_grid[best + (best < len(grid) - 1)]
            for _ in range(n_steps):
                m, residual, first, second, owns, changes = np.exp(log_m), within, 0.0, 0.0, 0.0, 0.0
                for position in range(n_used):
                    count, between = own_bins[used[position], 0], own_bins[used[position], 2 + k] / scale
                    own = own_bins[used[position], 1] / (own_bins[used[position], 1] + count * m)
                    change = own * (1 - own)
                    residual += between * (1 - own)
                    first, second = first + between * change, second + between * change * (2 * own - 1)
                    owns, changes = owns + count * own, changes + count * change
                first, second = first / residual, second / residual
                curvature = weight * (second - first * first) + changes
                if curvature > 0:
                    log_m -= (weight * first - owns) / curvature
                log_m = low if log_m < low else high if log_m > high else log_m
            log_strength[fold, k] = log_m
