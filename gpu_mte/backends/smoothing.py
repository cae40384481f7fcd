"""The smoothed mean and standard deviation of each row, in array operations. Fused loops are tested against these."""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Smoothing


def cell_numbers(codes: Array, folds: Array | None, n_folds: int) -> Array:
    """Each row's place in a flattened (codes, folds) table, as a new int64 array."""
    cells = codes.astype("int64")
    if n_folds > 1:
        cells *= n_folds
        cells += 0 if folds is None else folds
    return cells


def smoothed_moments(request: Smoothing, xp: Any) -> Array:
    """Shape (width, rows), float64."""
    size, n_folds, _ = request.sums.shape
    cells = request.cells
    if n_folds > 1:
        cells = cell_numbers(xp.arange(size) if cells is None else cells, request.folds, n_folds)
    folds = None if request.folds is None else request.folds.astype("int64")

    def of_own_cell(table: Array) -> Array:
        flat = table.reshape(-1, table.shape[-1])
        return xp.ascontiguousarray((flat if cells is None else flat.take(cells, axis=0)).T, dtype="float64")

    def of_own_fold(values: Array, by_row: bool) -> Array:
        return values.T if by_row or folds is None or len(values) == 1 else values.T.take(folds, axis=1)

    own = of_own_cell(request.sums)
    n, sums = own[:1], own[1:]
    prior = of_own_fold(request.prior, request.prior_by_row)
    if request.variance is None and not request.is_std:
        return _shrink(sums, n, prior, of_own_fold(request.strength, False), xp)

    # For the zeros and ones of a class, the spread follows from the sums.
    spread = xp.maximum(sums * (1 - divide(sums, n)), 0.0) if request.spread is None else of_own_cell(request.spread)
    if request.variance is None:
        strength = of_own_fold(request.strength, False)
    else:
        strength = divide(divide(spread, n), of_own_fold(request.variance, request.variance_by_row))
    if not request.is_std:
        return _shrink(sums, n, prior, strength, xp)
    freedom = xp.maximum(n - 1, 0.0)
    own_variance = divide(spread, xp.maximum(n - 1, n / 2))
    return xp.sqrt(_shrink(freedom * own_variance, freedom, prior * prior, strength, xp))


def terms_by_fold(request: Smoothing) -> Array:
    """For plain means, (folds, 2, width, 2): what is added to a cell's sum and weight, if it has rows and if not."""
    terms = np.ones((request.n_folds, 2, request.prior.shape[1], 2))
    prior, strength = request.prior[: len(terms)], request.strength[: len(terms)]
    terms[:, 0, :, 0], terms[:, 0, :, 1], terms[:, 1, :, 0] = strength * prior, strength, prior
    return terms


def is_plain(request: Smoothing) -> bool:
    """Whether it asks for means whose prior and strength go by the fold alone."""
    return request.variance is None and not request.is_std and not request.prior_by_row


def _shrink(total: Array, n: Array, prior: Array, strength: Array, xp: Any) -> Array:
    return xp.where(n > 0, divide(total + strength * prior, n + strength), prior)


def divide(numerator: Array, denominator: Array) -> Array:
    """0/0 gives 0."""
    return numerator / (denominator + (denominator == 0))
