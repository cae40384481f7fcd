"""Smoothing in loops.

They take the rows a tile at a time. One loop fetches their cells, which waits on memory, and another does the
arithmetic on what was fetched, several rows to an instruction and with no branch to mispredict.
"""

from functools import cache
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba.jit import CACHED, frozen, inline, kernel, prefetch
from gpu_mte.backends.numpy.smoothing import LOG_GRID, NEWTON_STEPS, bounded_strength, parents_prior
from gpu_mte.backends.types import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS, Parent, Smoothing

_TILE = 256
_AHEAD = 32

# Where each part of the scratch tile starts. Fixed places let the compiler see that the parts do not overlap.
_N, _SPREAD, _PRIOR, _STRENGTH = (np.uint64(part * _TILE) for part in range(4))


def smooth_rows(backend: Backend, request: Smoothing, out: Array, start: int, stop: int) -> None:
    """The loop averages two parents on the way. Any other number of them is averaged first."""
    rows = slice(start, stop)
    pair: list[Array] = [None, None, None, None]
    prior = request.prior[rows] if request.prior_by_row else request.prior
    if len(request.parents) == 2:
        pair = [frozen(part) for parent in request.parents for part in (parent.values, parent.is_known[0])]
    elif request.parents:
        prior = parents_prior([Parent(values[:, rows], is_known[:, rows]) for values, is_known in request.parents]).T
    sums, spread = (None if table is None else frozen(table).reshape(-1) for table in (request.sums, request.spread))
    cells = request.sums.shape[1], frozen(request.cells), frozen(request.folds)
    toward = frozen(prior), request.prior_by_row or bool(request.parents), *pair
    totals = np.empty((len(out), min(_TILE, stop - start) + 8))  # Rows a power of two apart would clash in cache.
    scratch = np.zeros(_TILE + _AHEAD, dtype=np.uint64), np.empty(4 * _TILE), totals
    formula = frozen(request.strength), request.is_auto, request.is_std
    _smooth(sums, spread, *cells, *toward, *formula, *scratch, out, start, stop)


def gather_rows(
    backend: Backend, values: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
) -> None:
    _gather(values, frozen(codes), frozen(folds), n_folds, out, start, stop)


@inline
def _divide(numerator: Any, denominator: Any) -> Any:
    return numerator / (denominator + (denominator == 0))


@kernel
def _smooth(
    sums: Array, spreads: Array, n_folds: int, codes: Array, folds: Array, priors: Array, prior_by_row: bool,
    a: Array, a_is_known: Array, b: Array, b_is_known: Array, strengths: Array, is_auto: bool, is_std: bool,
    cells: Array, tile: Array, totals: Array, out: Array, start: int, stop: int,
) -> None:  # fmt: skip
    """Priors by row begin at `start`."""
    one, width, is_large = np.uint64(1), np.uint64(len(out)), len(sums) * sums.itemsize > CACHED
    for first in range(start, stop, _TILE):
        length, base = np.uint64(min(_TILE, stop - first)), np.uint64(first)
        for i in range(np.uint64(min(_TILE + _AHEAD, stop - first))):
            code = np.int64(base + i) if codes is None else codes[base + i]
            cells[i] = code * n_folds + (0 if folds is None else folds[base + i]) * (n_folds > 1)
        for i in range(length):
            if is_large:
                ahead = cells[i + np.uint64(_AHEAD)]
                prefetch(sums, ahead * (one + width))
                prefetch(sums, ahead * (one + width) + width)
                if spreads is not None:
                    prefetch(spreads, ahead)
            at = cells[i] * (one + width)
            tile[_N + i], totals[0, i] = sums[at], sums[at + one]
            for k in range(one, width):
                totals[k, i] = sums[at + one + k]
            if spreads is not None:
                tile[_SPREAD + i] = spreads[cells[i]]
        for k in range(width):
            for i in range(length):
                fold = np.uint64(0 if folds is None else folds[base + i])
                tile[_STRENGTH + i] = strengths[fold, k]
                if a is None:
                    tile[_PRIOR + i] = priors[np.uint64(first - start) + i if prior_by_row else fold, k]
            if a is not None:
                for i in range(length):
                    own_a, own_b, knows_a = a[k, base + i], b[k, base + i], a_is_known[base + i]
                    known = own_a if knows_a else own_b
                    tile[_PRIOR + i] = (own_a + own_b) / 2 if knows_a == b_is_known[base + i] else known
            if spreads is None and (is_auto or is_std):
                for i in range(length):
                    spread = totals[k, i] * (1 - _divide(totals[k, i], tile[_N + i]))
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
                    mean = (totals[k, i] + strength * prior) / (n + strength)
                    out[k, base + i] = mean if n > 0 else prior


@kernel
def _gather(values: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int) -> None:
    for k in range(len(out)):
        column, part = values[k], out[k]
        for row in range(np.uint64(start), np.uint64(stop)):
            part[row] = column[np.uint64(codes[row] * n_folds + (0 if folds is None else folds[row]))]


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
