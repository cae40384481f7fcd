"""`smooth="bayes"`: the strength m that maximises the likelihood of the random-intercept model.

With targets `mean + effect(category) + error` and m = Var(error) / Var(effect), minus twice the log
likelihood is, up to a constant,

    N * log(W + sum(B * m / (n + m))) + sum(log(1 + n / m))

over categories of weight n, where B = n * (category mean - mean)**2, W is the sum of squares within
categories and N the total weight. Categories of one size share their terms, so the search runs over a few
hundred size bins however many categories there are.
"""

import numpy as np

from gpu_mte.arrays import Array

STRONGEST_SHARE = 0.05
"""The strength stays below this share of the rows, or 100 if that is more.

A few-valued column with faint signal has a nearly flat likelihood. Unbounded, it would be shrunk away in
some folds and kept in others, and a linear model would scale that difference up.
"""

LOG_GRID = np.linspace(np.log(1e-3), np.log(1e8), 52)
NEWTON_STEPS = 5


def maximise_likelihood(profile: Array, total_squares: Array) -> Array:
    """On the host; see `Backend.likeliest_strength`."""
    profile = profile[:, profile[..., 0].any(axis=0)]
    count = profile[:, None, :, 0]  # Axes: fold, target column, bin.
    n = profile[:, None, :, 1] / np.maximum(count, 1) + (count == 0)
    total_weight = profile[..., 1].sum(axis=1, keepdims=True)
    is_constant = total_squares <= 0
    total_weight += total_weight == 0
    between = profile[..., 2:].transpose(0, 2, 1) / (total_squares + is_constant)[..., None]
    within = np.maximum(1 - between.sum(axis=-1), 0) + 1e-300

    candidates = np.exp(LOG_GRID)
    prior_shares = candidates / (n[:, 0, :, None] + candidates)
    residual = within[..., None] + between @ prior_shares
    loss = total_weight[..., None] * np.log(residual) - count @ np.log(prior_shares, out=prior_shares)
    # Where the data cannot tell, as when every category has one row, the strongest smoothing wins.
    is_best = loss <= loss.min(axis=-1, keepdims=True) + 1e-9 * total_weight[..., None]
    best = len(LOG_GRID) - 1 - is_best[..., ::-1].argmax(axis=-1)

    log_m, low, high = (
        LOG_GRID[best],
        LOG_GRID[np.maximum(best - 1, 0)],
        LOG_GRID[np.minimum(best + 1, len(LOG_GRID) - 1)],
    )
    for _ in range(NEWTON_STEPS):  # Newton's method in log m.
        own = n / (n + np.exp(log_m)[..., None])
        change = own * (1 - own)
        residual = within + (between * (1 - own)).sum(axis=-1)
        first = (between * change).sum(axis=-1) / residual
        second = (between * change * (2 * own - 1)).sum(axis=-1) / residual
        slope = total_weight * first - (count * own).sum(axis=-1)
        curvature = total_weight * (second - first**2) + (count * change).sum(axis=-1)
        log_m = np.clip(log_m - slope / np.where(curvature > 0, curvature, np.inf), low, high)
    return bounded_strength(log_m, total_weight, is_constant)


def bounded_strength(log_m: Array, total_weight: Array, is_constant: Array) -> Array:
    ceiling = np.clip(STRONGEST_SHARE * total_weight, 100, np.finfo(np.float32).max)
    strength = np.where(is_constant, ceiling, np.minimum(np.exp(log_m), ceiling))
    # Rounding makes the result the same whatever order the bins were added up in.
    return strength.astype(np.float32).astype(np.float64)
