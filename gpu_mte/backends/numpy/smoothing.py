"""Each row's smoothed mean or standard deviation, and the search for the "bayes" strength."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.numpy.sums import BLOCK, FEW, as_pairs, cell_numbers, divide, is_tallied, part_of, small_cells
from gpu_mte.backends.threads import blocks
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
_FEW_VALUES = 2048
"""Too few to repay looking for repeats among them."""


def with_parents_as_prior(request: Smoothing) -> Smoothing:
    if not request.parents:
        return request
    return request._replace(prior=parents_prior(request.parents).T, prior_by_row=True, parents=())


def parents_prior(parents: Sequence[Parent]) -> Array:
    """(width, rows): the average of each row's known parents, or of all if none is known."""
    first, *others = parents
    if not others:
        return first.values
    total = first.values + others[0].values
    n_known = first.is_known.astype("uint8" if len(parents) < 256 else "int32") + others[0].is_known
    for parent in others[1:]:
        total += parent.values
        n_known += parent.is_known
    total /= len(parents)
    xp = namespace(total)
    partly = xp.flatnonzero(((n_known > 0) & (n_known < len(parents))).any(axis=0))
    known_total = sum(xp.where(parent.is_known[:, partly], parent.values[:, partly], 0.0) for parent in parents)
    total[:, partly] = xp.where(
        n_known[:, partly] > 0, known_total / xp.maximum(n_known[:, partly], 1), total[:, partly]
    )
    return total


def smooth(backend: "Backend", request: Smoothing, out: Array) -> None:
    """Write each row's smoothed mean or standard deviation to `out`: contiguous, (width, rows), float32 or float64.

    A mean is `(sum + strength * prior) / (n + strength)`, or the prior where n is 0. `_smoothed` has all the formulas.
    Where many rows must get the same number, it is worked out ahead for each cell or kind of cell, and then looked up.
    """
    request = with_parents_as_prior(request)
    if not request.sums.flags.c_contiguous:
        request = request._replace(sums=np.ascontiguousarray(request.sums))
    if out.size <= _FEW_VALUES:
        backend.smooth_rows(request, out, 0, out.shape[1])
        return
    sums, codes, folds, n_folds, each_range = *request[:3], request.n_folds, backend.threads.each_range
    size, kinds = len(sums), None
    is_shared = codes is not None and not request.prior_by_row and not request.variance_by_row
    is_sparse = size * n_folds > out.shape[1] and is_plain(request)
    if is_shared and is_tallied(sums) and sums.shape[1] == n_folds and not is_sparse:
        kinds, ahead = _each_kind_once(backend, request)
    elif is_shared and size * n_folds <= backend.most_cells_smoothed_ahead(out):
        every_fold = None if folds is None else np.tile(np.arange(n_folds, dtype=np.uint8), size)
        ahead = request._replace(cells=np.arange(size, dtype=np.int32).repeat(n_folds), folds=every_fold)
    else:
        each_range(partial(backend.smooth_rows, request, out), out.shape[1])
        return
    assert codes is not None
    assert ahead.cells is not None
    values = np.empty((len(out), len(ahead.cells)), out.dtype)
    each_range(partial(backend.smooth_rows, ahead, values), values.shape[1])
    each_range(partial(backend.gather_rows, values, kinds, codes, folds, n_folds, out), len(codes))


def most_cells_smoothed_ahead(backend: "Backend", out: Array) -> int:
    return int(out.shape[1]) // 2


def _each_kind_once(backend: "Backend", request: Smoothing) -> tuple[Array, Smoothing]:
    """The kind of each cell of counts, and a request with a row for each kind. A large cell is its own kind."""
    sums, n_folds = request.sums, request.n_folds
    kinds: Array = np.empty(len(sums) * n_folds, dtype=np.uint16)

    def classify(start: int, stop: int) -> Array:
        return backend.classify_cells(sums[start:stop], kinds[start * n_folds : stop * n_folds]) + start * n_folds

    large = np.concatenate(backend.threads.each_range(classify, len(sums)))
    cells = np.concatenate([small_cells(n_folds).reshape(-1, 2), sums.reshape(-1, 2).take(large, axis=0)])
    folds = np.concatenate([np.arange(n_folds).repeat(FEW**2), large % n_folds]).astype(np.uint8)
    numbers = np.arange(len(cells), dtype=np.int32)
    if len(cells) > 2**16:
        kinds = kinds.astype(np.uint32)
    kinds[large] = numbers[n_folds * FEW**2 :]
    return kinds, request._replace(sums=cells[:, None], cells=numbers, folds=folds)


def gather_rows(
    backend: "Backend",
    values: Array,
    kinds: Array | None,
    codes: Array,
    folds: Array | None,
    n_folds: int,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """`out[:, i] = values[:, kinds[codes[i] * n_folds + folds[i]]]`, where None makes each cell its own kind."""
    for first in range(start, stop, BLOCK):
        rows = slice(first, min(first + BLOCK, stop))
        cells = cell_numbers(codes[rows], part_of(folds, rows), n_folds)
        if kinds is not None:
            cells = kinds.take(cells, mode="clip").astype(np.int64)
        for column, part in zip(values, out[:, rows], strict=True):
            column.take(cells, out=part, mode="clip")  # The default mode writes through a buffer.


def smooth_rows(backend: "Backend", request: Smoothing, out: Array, start: int, stop: int) -> None:
    step = max(256, BLOCK // 2 // len(out))
    if stop - start == out.shape[1] <= step:
        out[...] = _smoothed(request)
    elif request.is_mean and len(out) == 1 and request.cells is not None:
        _one_column_of_means(request.take(slice(start, stop)), out[0, start:stop])
    else:
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            out[:, rows] = _smoothed(request.take(rows))


def _smoothed(request: Smoothing) -> Array:
    """Shape (width, rows), float64."""
    size, n_folds, _ = request.sums.shape
    cells = request.cells
    if n_folds > 1:
        cells = cell_numbers(np.arange(size) if cells is None else cells, request.folds, n_folds)
    folds = None if request.folds is None else request.folds.astype("int64")

    def of_own_cell(table: Array) -> Array:
        flat = table.reshape(-1, table.shape[-1])
        return np.ascontiguousarray((flat if cells is None else flat.take(cells, axis=0)).T, dtype="float64")

    def of_own_fold(values: Array, by_row: bool) -> Array:
        return values.T if by_row or folds is None or len(values) == 1 else values.T.take(folds, axis=1)

    own = of_own_cell(request.sums)
    n, sums = own[:1], own[1:]
    prior = of_own_fold(request.prior, request.prior_by_row)
    if request.is_mean:
        return _shrink(sums, n, prior, of_own_fold(request.strength, False))

    # For the zeros and ones of a class, the spread follows from the sums.
    spread = np.maximum(sums * (1 - divide(sums, n)), 0.0) if request.spread is None else of_own_cell(request.spread)
    if request.variance is None:
        strength = of_own_fold(request.strength, False)
    else:
        strength = divide(divide(spread, n), of_own_fold(request.variance, request.variance_by_row))
    if not request.is_std:
        return _shrink(sums, n, prior, strength)
    freedom = np.maximum(n - 1, 0.0)
    own_variance = divide(spread, np.maximum(n - 1, n / 2))
    return np.sqrt(_shrink(freedom * own_variance, freedom, prior * prior, strength))


def _shrink(total: Array, n: Array, prior: Array, strength: Array) -> Array:
    return np.where(n > 0, divide(total + strength * prior, n + strength), prior)


def terms_by_fold(request: Smoothing) -> Array:
    """For plain means, (folds, 2, width, 2): what is added to a cell's sum and weight, if it has rows and if not."""
    terms = np.ones((request.n_folds, 2, request.prior.shape[1], 2))
    prior, strength = request.prior[: len(terms)], request.strength[: len(terms)]
    terms[:, 0, :, 0], terms[:, 0, :, 1], terms[:, 1, :, 0] = strength * prior, strength, prior
    return terms


def is_plain(request: Smoothing) -> bool:
    """Whether it asks for means whose prior and strength go by the fold alone."""
    return request.is_mean and not request.prior_by_row


def _one_column_of_means(request: Smoothing, out: Array) -> None:
    """`_smoothed` in fewer passes."""
    sums, codes, folds, prior, prior_by_row = request[:5]
    assert codes is not None
    terms = terms_by_fold(request._replace(prior=np.ones((1, 1)), prior_by_row=False) if prior_by_row else request)
    pairs, (prior_totals, strengths) = as_pairs(sums).reshape(-1), terms.reshape(-1, 2).T.copy()
    for rows in blocks(len(codes), BLOCK):
        own_folds = part_of(folds, rows)
        cells = pairs.take(cell_numbers(codes[rows], own_folds, sums.shape[1]), mode="clip").view(sums.dtype)
        n, total = cells[::2], cells[1::2]
        own = (n <= 0).astype(np.int64)
        if own_folds is not None:
            own += own_folds * np.uint16(2)
        denominator = strengths.take(own, mode="clip")
        numerator = denominator * prior[rows, 0] if prior_by_row else prior_totals.take(own, mode="clip")
        numerator += total
        denominator += n
        np.divide(numerator, denominator, out=out[rows])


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
