"""Each row's smoothed mean or standard deviation, and the search for the "bayes" strength."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import iadd, or_
from typing import TYPE_CHECKING

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numpy.sums import BLOCK, cell_numbers, divide, part_of
from gpu_mte.backends.types import Parent, Smoothing

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend

STRONGEST_SHARE = 0.05
"""The strength stays below this share of the rows, or 100 if that is more.

A few-valued column with faint signal has a nearly flat likelihood. Unbounded, it would be shrunk away in
some folds and kept in others, and a linear model would scale that difference up.
"""
LOG_GRID = np.linspace(np.log(1e-3), np.log(1e8), 52)
NEWTON_STEPS = 5
_MOST_VALUES_AHEAD = 2**19
_FEW_VALUES = 2048
"""Too few to repay looking for repeats among them."""


def parents_prior(parents: Sequence[Parent]) -> Array:
    """(width, rows): the average of each row's known parents, or of all if none is known."""
    if len(parents) == 1:
        return parents[0].values
    none_is_known = ~reduce(or_, (parent.is_known for parent in parents))
    weights = [(parent.is_known | none_is_known).astype("float64") for parent in parents]
    total = reduce(iadd, (weight * parent.values for weight, parent in zip(weights, parents, strict=True)))
    total /= reduce(iadd, weights)
    return total


def smooth(backend: "Backend", request: Smoothing, out: Array) -> None:
    """Write each row's smoothed mean or standard deviation to `out`: contiguous, (width, rows), float32 or float64.

    Where many rows must get the same number, it is worked out ahead for each cell, and then looked up.
    """
    request = request._replace(sums=np.ascontiguousarray(request.sums))
    codes, folds, each_range = request.cells, request.folds, backend.threads.each_range
    size, n_folds, (width, n_rows) = len(request.sums), len(request.strength), out.shape
    # A row's classes lie together among the sums, but far apart once smoothed, so they must stay in cache.
    is_small = size * n_folds <= min(n_rows // 2, _MOST_VALUES_AHEAD // width)
    if codes is None or request.prior_by_row or request.parents or not is_small or out.size <= _FEW_VALUES:
        each_range(partial(backend.smooth_rows, request, out), n_rows)
        return
    every_code = np.arange(size, dtype=np.int32).repeat(n_folds)
    every_fold = None if folds is None else np.tile(np.arange(n_folds, dtype=np.uint8), size)
    values = np.empty((width, size * n_folds), out.dtype)
    every_cell = request._replace(cells=every_code, folds=every_fold)
    each_range(partial(backend.smooth_rows, every_cell, values), size * n_folds)
    each_range(partial(backend.gather_rows, values, codes, folds, n_folds, out), n_rows)


def gather_rows(
    backend: "Backend", values: Array, codes: Array, folds: Array, n_folds: int, out: Array, start: int, stop: int
) -> None:
    """`out[:, i] = values[:, codes[i] * n_folds + folds[i]]`."""
    for first in range(start, stop, BLOCK):
        rows = slice(first, min(first + BLOCK, stop))
        cells = cell_numbers(codes[rows], part_of(folds, rows), n_folds)
        for column, part in zip(values, out[:, rows], strict=True):
            column.take(cells, out=part, mode="clip")  # The default mode writes through a buffer.


def smooth_rows(backend: "Backend", request: Smoothing, out: Array, start: int, stop: int) -> None:
    step = max(256, BLOCK // len(out))
    for first in range(start, stop, step):
        rows = slice(first, min(first + step, stop))
        _smooth_block(request, rows, out[:, rows])


def _smooth_block(request: Smoothing, rows: slice, out: Array) -> None:
    """The formulas of `encoding/statistics.py`, on arrays of shape (width, rows)."""
    folds = None if request.folds is None else request.folds[rows].astype("int64")
    codes = np.arange(rows.start, rows.stop) if request.cells is None else request.cells[rows]
    cells = cell_numbers(codes, folds, request.sums.shape[1])

    def of_own_cell(table: Array) -> Array:
        own = table.reshape(-1, table.shape[-1]).take(cells, axis=0, mode="clip")
        return np.ascontiguousarray(own.T, dtype="float64")

    def of_own_fold(values: Array) -> Array:
        return values.T if folds is None else values.T.take(folds, axis=1, mode="clip")

    own, strength = of_own_cell(request.sums), of_own_fold(request.strength)
    n, total = own[:1], own[1:]
    if request.parents:
        prior = parents_prior([Parent(values[:, rows], is_known[:, rows]) for values, is_known in request.parents])
    else:
        prior = request.prior[rows].T if request.prior_by_row else of_own_fold(request.prior)
    if request.is_auto or request.is_std:
        # For the zeros and ones of a class, the spread follows from the sums.
        spread = (total * (1 - divide(total, n))).clip(0) if request.spread is None else of_own_cell(request.spread)
    if request.is_auto:
        strength = divide(divide(spread, n), strength)
    if request.is_std:
        freedom = np.maximum(n - 1, 0.0)
        n, total, prior = freedom, freedom * divide(spread, np.maximum(n - 1, n / 2)), prior * prior
    strength = strength * (n > 0)
    strength += n <= 0  # A cell without rows then gets exactly the prior.
    total += strength * prior
    strength += n
    if request.is_std:
        np.sqrt(total / strength, out=out)
    else:
        np.divide(total, strength, out=out)


def likeliest_strength(backend: "Backend", profile: Array, squares: Array) -> Array:
    """The "bayes" strength m, (n_folds, width), that maximises the likelihood of the random-intercept model.

    With targets `mean + effect(category) + error` and m = Var(error) / Var(effect), minus twice the log
    likelihood is, up to a constant,

        N * log(W + sum(B * m / (n + m))) + sum(log(1 + n / m))

    over categories of weight n, where B = n * (category mean - mean)**2, W is the sum of squares within
    categories and N the total weight. Categories of one size share their terms, so the search runs over the few
    hundred bins of a `size_profile`. `squares` is the rows' total squared distance from the profile's centre.
    """
    profile = profile[:, profile[..., 0].any(axis=0)]
    count = profile[:, None, :, 0]  # Axes: fold, target column, bin.
    n = profile[:, None, :, 1] / np.maximum(count, 1) + (count == 0)
    total_weight = profile[..., 1].sum(axis=1, keepdims=True)
    is_constant = squares <= 0
    total_weight += total_weight == 0
    between = profile[..., 2:].transpose(0, 2, 1) / (squares + is_constant)[..., None]
    within = np.maximum(1 - between.sum(axis=-1), 0) + 1e-300

    candidates = np.exp(LOG_GRID)
    prior_shares = candidates / (n[:, 0, :, None] + candidates)
    residual = within[..., None] + between @ prior_shares
    loss = total_weight[..., None] * np.log(residual) - count @ np.log(prior_shares, out=prior_shares)
    # Where the data cannot tell, as when every category has one row, the strongest smoothing wins.
    is_best = loss <= loss.min(axis=-1, keepdims=True) + 1e-9 * total_weight[..., None]
    best = len(LOG_GRID) - 1 - is_best[..., ::-1].argmax(axis=-1)

    log_m, low, high = (LOG_GRID.take(best + step, mode="clip") for step in (0, -1, 1))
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
