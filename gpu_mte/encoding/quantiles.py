"""Weighted quantiles per category. With whole weights they equal `numpy.quantile` over repeated rows."""

from collections.abc import Callable, Iterable, Sequence

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import Response


def group_quantiles(
    codes: Array | None, size: int, values: Array, weightings: Iterable[Array | None], levels: Sequence[float]
) -> Array:
    """(size, weightings, levels): each code's quantiles under each set of row weights. One sort serves all."""
    xp = namespace(values)
    order = xp.argsort(values)
    edges = xp.asarray([0, len(values)])
    if codes is not None:
        order, tagged = _by_code(codes[order], order)
        edges = xp.searchsorted(tagged, xp.arange(size + 1, dtype="int64") << 32)
    ordered = values[order].astype("float64", copy=False)

    def quantiles(weights: Array | None) -> Array:
        reached = _cumulative(xp.ones(len(order)) if weights is None else weights[order])
        before = reached[edges]

        def value_at(depth: Array) -> Array:
            rows = xp.searchsorted(reached, before[:-1] + depth, side="right") - 1
            return ordered[rows.clip(0, len(order) - 1)]

        return _interpolate(value_at, before[1:] - before[:-1], levels)

    return xp.stack([quantiles(weights) for weights in weightings], axis=1)


def running_quantiles(
    codes: Array | None, response: Response, before: Array, after: Array | None, levels: Sequence[float]
) -> Array:
    """(rows, levels): row i's quantiles over the rows of its code up to `before[i]` and from `after[i]` on."""
    xp = namespace(response.values)
    n_rows = len(response.values)
    codes = xp.zeros(n_rows, dtype="int32") if codes is None else codes
    order, tagged = _by_code(codes, xp.arange(n_rows, dtype="int64"))
    group = codes[order].astype("int64") << 32
    limits = [0, before[order]] + ([] if after is None else [after[order], n_rows])
    bounds = xp.stack([xp.searchsorted(tagged, group + limit) for limit in limits])
    distinct, ranks = xp.unique(response.values[order].astype("float64", copy=False), return_inverse=True)
    weights = xp.ones(n_rows) if response.weights is None else response.weights[order]

    def value_at(depth: Array) -> Array:
        return distinct[_select(ranks, len(distinct), weights, bounds, depth).clip(0, len(distinct) - 1)]

    result = xp.empty((n_rows, len(levels)))
    result[order] = _interpolate(value_at, _weight_within(_cumulative(weights), bounds), levels)
    return result


def _select(ranks: Array, n_ranks: int, weights: Array, bounds: Array, depth: Array) -> Array:
    """For each query, the rank found `depth` weight into its ranges of rows, taken in sorted order.

    The answers are settled a bit at a time, all queries at once, by descending a wavelet matrix.
    """
    xp = namespace(ranks)
    found = xp.zeros(len(depth), dtype="int64")
    for bit in reversed(range((n_ranks - 1).bit_length())):
        is_low = ((ranks >> bit) & 1) == 0
        low_weight = _weight_within(_cumulative(weights * is_low), bounds)
        goes_high = depth >= low_weight
        depth = depth - low_weight * goes_high
        found = 2 * found + goes_high
        n_low = _cumulative(is_low.astype("int64"))
        low_bounds = n_low[bounds]
        bounds = xp.where(goes_high, n_low[-1] + bounds - low_bounds, low_bounds)
        order = xp.concatenate([xp.flatnonzero(is_low), xp.flatnonzero(~is_low)])
        ranks, weights = ranks[order], weights[order]
    return found


def _interpolate(value_at: Callable[[Array], Array], total: Array, levels: Sequence[float]) -> Array:
    """Linear interpolation between the two rows around each level; 0 where there are no rows."""
    xp = namespace(total)
    columns = []
    for level in levels:
        position = level * xp.maximum(total - 1, 0.0)
        whole = xp.floor(position + 1e-7)
        # Probing the middle of a row keeps rounding in the running weights from choosing its neighbour.
        last = xp.maximum(total - 0.5, total / 2)
        lower, upper = (value_at(xp.minimum(whole + step, last) + 1e-7 * (last > 1e-6)) for step in (0.5, 1.5))
        columns.append(xp.where(total > 0, lower + xp.maximum(position - whole, 0.0) * (upper - lower), 0.0))
    return xp.stack(columns, axis=-1)


def _by_code(codes: Array, rows: Array) -> tuple[Array, Array]:
    """`rows` stably sorted by code, and their sorted tags: the code above the former position."""
    xp = namespace(codes)
    tagged = xp.sort((codes.astype("int64") << 32) + xp.arange(len(codes), dtype="int64"))
    return rows[tagged & 0xFFFFFFFF], tagged


def _cumulative(terms: Array) -> Array:
    xp = namespace(terms)
    return xp.concatenate([xp.zeros(1, dtype=terms.dtype), terms.cumsum()])


def _weight_within(reached: Array, bounds: Array) -> Array:
    return (reached[bounds[1::2]] - reached[bounds[::2]]).sum(axis=0)
