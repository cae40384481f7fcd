"""`backends/likelihood.py` as one loop. Its small array operations hold Python's lock, which tells with many keys."""

from functools import cache

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.likelihood import LOG_GRID, NEWTON_STEPS, bounded_strength
from gpu_mte.backends.numba_backend.jit import frozen, kernel
from gpu_mte.backends.protocol import SIZE_BIN_SHIFT, SIZE_BIN_ZERO, SIZE_BINS


def maximise_likelihood(profile: Array, total_squares: Array) -> Array:
    log_strength, total_weight = np.empty(total_squares.shape), np.empty((len(profile), 1))
    scratch = np.empty(SIZE_BINS, dtype=np.int64), np.empty((2 + total_squares.shape[1], len(LOG_GRID)))
    _search(frozen(profile), frozen(total_squares), *_grid(), NEWTON_STEPS, *scratch, log_strength, total_weight)
    return bounded_strength(log_strength, total_weight, total_squares <= 0)


@cache
def _grid() -> tuple[Array, Array, Array, Array]:
    """The logs of the candidates m, the candidates, each bin's middle size n, and `log(1 + n / m)` for each pair."""
    middles = ((np.arange(SIZE_BINS) + SIZE_BIN_ZERO) << SIZE_BIN_SHIFT).view(np.float64)
    return LOG_GRID, np.exp(LOG_GRID), middles, np.log1p(middles[:, None] / np.exp(LOG_GRID))


@kernel
def _search(
    profile: Array, total_squares: Array, log_grid: Array, grid: Array, middles: Array, logs: Array, n_steps: int,
    used: Array, by_candidate: Array, log_strength: Array, total_weight: Array,
) -> None:  # fmt: skip
    n_folds, width = total_squares.shape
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
            scale = total_squares[fold, k] + (total_squares[fold, k] <= 0)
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
