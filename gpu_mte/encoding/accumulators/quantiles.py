"""Weighted quantiles per category. With whole weights they equal `numpy.quantile` over repeated rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import Backend, Decay, Response
from gpu_mte.encoding.accumulators.summary import Cells, Summary, Unmergeable, Window, divide
from gpu_mte.limits import MOST_HALF_LIVES


@dataclass(frozen=True)
class Quantiles(Unmergeable):
    """All levels together, so that one sort serves them."""

    levels: tuple[float, ...]

    name = "quantiles"
    holds_targets = True

    def width(self, target_type: str) -> int:
        return len(self.levels)

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return group_quantiles(cells.codes, cells.size, response.values, [response.weights], self.levels)

    def of_other_folds(self, cells: Cells, response: Response, backend: Backend) -> tuple[Array, Array]:
        weights = 1.0 if response.weights is None else response.weights
        # No row is in the fold past the last, so leaving that one out gives the total.
        weightings = ((cells.folds != fold) * weights for fold in range(cells.n_folds + 1))
        quantiles = group_quantiles(cells.codes, cells.size, response.values, weightings, self.levels)
        return quantiles[:, :-1].copy(), quantiles[:, -1:].copy()

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        return running_quantiles(window, None, response, self.levels, backend)

    def of_both_sides(self, window: Window, after: Array, response: Response, backend: Backend) -> Array:
        return running_quantiles(window, after, response, self.levels, backend)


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
        unit = xp.ones(size)
        if weights is not None and codes is not None:
            # A category of next to no weight, such as a long-faded one, would vanish in the running total.
            unit = xp.minimum(xp.bincount(codes, weights, size), 1.0)
            weights = divide(weights, unit[codes])
        reached = _cumulative(xp.ones(len(order)) if weights is None else weights[order])
        before = reached[edges]

        def value_at(depth: Array) -> Array:
            rows = xp.searchsorted(reached, before[:-1] + divide(depth, unit), side="right") - 1
            return ordered[rows.clip(0, len(order) - 1)]

        return _interpolate(value_at, (before[1:] - before[:-1]) * unit, levels)

    return xp.stack([quantiles(weights) for weights in weightings], axis=1)


def running_quantiles(
    window: Window, after: Array | None, response: Response, levels: Sequence[float], backend: Backend
) -> Array:
    """(rows, levels): row i's quantiles over the rows of its code up to `before[i]` and from `after[i]` on.

    There is either an `after` or a `decay`, or neither.
    """
    xp, n_rows, codes, decay = backend.xp, len(response.values), window.codes, window.decay
    before = xp.arange(n_rows, dtype="int64") if window.before is None else window.before
    codes = xp.zeros(n_rows, dtype="int32") if codes is None else codes
    order, tagged = _by_code(codes, xp.arange(n_rows, dtype="int64"))
    group = codes[order].astype("int64") << 32
    # The searches run fastest with the readers sorted by code too.
    reading = order if window.readers is None else _by_code(window.readers, xp.arange(n_rows, dtype="int64"))[0]
    own_group = group if window.readers is None else window.readers[reading].astype("int64") << 32
    limits = [0, before[reading]] + ([] if after is None else [after[reading], n_rows])
    bounds = xp.stack([xp.searchsorted(tagged, own_group + limit) for limit in limits])
    distinct, ranks = xp.unique(response.values[order].astype("float64", copy=False), return_inverse=True)
    rows = _Rows(ranks, xp.ones(n_rows) if response.weights is None else response.weights[order])
    weigh: Weigh = _plain_weight
    if decay is not None:
        rows = rows._replace(groups=group, times=decay.added[order])
        # Quantiles no longer change with further fading, but their weights could round to nothing.
        read = xp.minimum(decay.read[reading], rows.times[bounds[1] - 1] + MOST_HALF_LIVES)
        weigh = partial(_faded_weight, read, backend)
    n_bits = (len(distinct) - 1).bit_length()

    def value_at(depth: Array) -> Array:
        return distinct[_select(rows, n_bits, bounds, depth, weigh).clip(0, len(distinct) - 1)]

    result = xp.empty((n_rows, len(levels)))
    result[reading] = _interpolate(value_at, weigh(rows, rows.weights, n_bits, bounds), levels)
    return result


class _Rows(NamedTuple):
    """Rows that agree in group and in the bits of their rank read so far are neighbours, in order of time."""

    ranks: Array
    weights: Array
    groups: Array = None
    times: Array = None


Weigh = Callable[[_Rows, Array, int, Array], Array]
"""From the rows, their weights, the number of unread bits and the queries' ranges to each query's weight."""


def _select(rows: _Rows, n_bits: int, bounds: Array, depth: Array, weigh: Weigh) -> Array:
    """For each query, the rank found `depth` weight into its ranges of rows, taken in sorted order.

    The answers are settled a bit at a time, all queries at once, by descending a wavelet matrix.
    """
    xp = namespace(depth)
    found = xp.zeros(len(depth), dtype="int64")
    for bit in reversed(range(n_bits)):
        is_low = ((rows.ranks >> bit) & 1) == 0
        low_weight = weigh(rows, rows.weights * is_low, bit + 1, bounds)
        goes_high = depth >= low_weight
        depth = depth - low_weight * goes_high
        found = 2 * found + goes_high
        n_low = _cumulative(is_low.astype("int64"))
        low_bounds = n_low[bounds]
        bounds = xp.where(goes_high, n_low[-1] + bounds - low_bounds, low_bounds)
        order = xp.concatenate([xp.flatnonzero(is_low), xp.flatnonzero(~is_low)])
        rows = _Rows(*(None if part is None else part[order] for part in rows))
    return found


def _plain_weight(rows: _Rows, weights: Array, n_unread: int, bounds: Array) -> Array:
    reached = _cumulative(weights)
    return (reached[bounds[1::2]] - reached[bounds[::2]]).sum(axis=0)


def _faded_weight(read: Array, backend: Backend, rows: _Rows, weights: Array, n_unread: int, bounds: Array) -> Array:
    """Each range starts where a run of like rows does, so its weight is a running sum within that run."""
    xp, heads = backend.xp, rows.ranks >> n_unread
    runs = _cumulative(((heads[1:] != heads[:-1]) | (rows.groups[1:] != rows.groups[:-1])).astype("int32"))
    earlier = backend.running_sums(
        runs.astype("int32"), len(runs), Response(weights), None, Decay(rows.times, rows.times)
    )
    last = bounds[1] - 1
    return (earlier[:, 1] + weights)[last] * xp.exp2(-xp.abs(read - rows.times[last])) * (bounds[1] > bounds[0])


def _interpolate(value_at: Callable[[Array], Array], total: Array, levels: Sequence[float]) -> Array:
    """Linear interpolation between the two rows around each level; 0 where there are no rows."""
    xp = namespace(total)
    columns = []
    for level in levels:
        position = level * xp.maximum(total - 1, 0.0)
        whole = xp.floor(position + 1e-7)
        # Probing the middle of a row keeps rounding in the running weights from choosing its neighbour.
        last = xp.maximum(total - 0.5, total / 2)
        nudge = 1e-7 * xp.minimum(last, 1.0)
        lower, upper = (value_at(xp.minimum(whole + step, last) + nudge) for step in (0.5, 1.5))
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
