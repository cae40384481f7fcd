"""What each row may know of the rows before it: their sums, minima and quantiles.

With whole weights, quantiles equal `numpy.quantile` over repeated rows.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.numpy.keys import stable_order
from gpu_mte.backends.numpy.sums import divide
from gpu_mte.backends.types import Decay, Response, SweepJob, Sweeps, Window
from gpu_mte.limits import MOST_HALF_LIVES

if TYPE_CHECKING:
    from gpu_mte.backends.kernels import Backend


def sweeps(backend: "Backend", job: SweepJob) -> Sweeps | None:
    """A fused way to the means that `running_sums` and `smooth` would give, or None if there is none."""
    return None


def count_earlier(backend: "Backend", ticks: Array) -> Array | None:
    """For each sorted time, how many are earlier. None may stand for 0, 1, 2..."""
    if backend.on_device:  # This takes no wait.
        return backend.xp.searchsorted(ticks, ticks).astype("int32")
    is_new = np.ones(len(ticks), dtype=bool)
    is_new[1:] = ticks[1:] != ticks[:-1]
    return None if is_new.all() else np.flatnonzero(is_new).take(is_new.cumsum(dtype="int32") - 1)


def running_sums(backend: "Backend", window: Window, response: Response) -> Array:
    """Shape (rows, 1 + width): each reader's sums over its window. There are as many readers as rows."""
    xp, n_rows, decay = backend.xp, len(response.values), window.decay
    order, goes_on, reading, last, found = _runs(xp, window, n_rows)
    carried, scale = goes_on.astype("float64"), found.astype("float64")
    if decay is not None:
        added = decay.added[order]
        carried[1:] *= xp.exp2(-xp.abs(added[1:] - added[:-1]))
        scale *= xp.exp2(-xp.abs(decay.read[reading] - added[last]))
    values, weights, n_classes = response.take(order)
    terms = xp.ones((n_rows, 1 + response.width))
    terms[:, 1:] = values[:, None] == xp.arange(n_classes) if n_classes else values[:, None]
    if weights is not None:
        terms *= weights[:, None]
    terms[reading] = _scan(_add, carried[:, None], terms).take(last, axis=0) * scale[:, None]
    return terms


def running_minima(backend: "Backend", window: Window, values: Array) -> Array:
    """Shape (rows,): the least value among the rows that `running_sums` would add up, or infinity."""
    xp = backend.xp
    if window.codes is None and window.before is None and not backend.on_device:  # CuPy has no `accumulate` for this.
        return xp.concatenate([[float("inf")], xp.minimum.accumulate(values)[:-1]])[: len(values)]
    order, goes_on, reading, last, found = _runs(xp, window, len(values))
    minima = xp.empty(len(values))
    minima[reading] = xp.where(found, _scan(_least, goes_on, values[order])[last], float("inf"))
    return minima


def _runs(xp: Any, window: Window, n_rows: int) -> tuple[Array, ...]:
    """The rows in order of code, and whether each has the code of the one before. The readers in order of code, the
    place in that first order of the last row that each may use, and whether there is one.
    """
    codes, size, usable, _, readers = window
    positions = xp.arange(n_rows, dtype="int64")
    reading, own_groups = order, groups = (positions, 0 * positions) if codes is None else _by_code(codes, size)
    if readers is not None and readers is not codes:
        reading, own_groups = _by_code(readers, size)
    last = positions - 1
    if usable is not None or reading is not order:
        n_usable = reading if usable is None else usable[reading]
        last = xp.searchsorted(groups + order, own_groups + n_usable) - 1
    return order, groups == xp.roll(groups, 1), reading, last, (last >= 0) & (groups[last] == own_groups)


def _scan(step: Callable[[Array, Array, Array], Array], carried: Array, terms: Array) -> Array:
    """Solve `s[i] = step(carried[i], s[i - 1], terms[i])` by halving. Groups never mix, even in rounding."""
    if len(terms) < 2:
        return terms
    odd, before_odd, result = slice(1, None, 2), slice(0, -1, 2), terms.copy()
    result[odd] = _scan(step, carried[odd] * carried[before_odd], step(carried[odd], terms[before_odd], terms[odd]))
    result[2::2] = step(carried[2::2], result[1:-1:2], terms[2::2])
    return result


def _add(share: Array, earlier: Array, own: Array) -> Array:
    return share * earlier + own


def _least(goes_on: Array, earlier: Array, own: Array) -> Array:
    return namespace(own).where(goes_on & (earlier < own), earlier, own)


def group_quantiles(
    codes: Array | None, size: int, values: Array, weightings: Iterable[Array | None], levels: Sequence[float]
) -> Array:
    """(size, weightings, levels): each code's quantiles under each set of row weights. One sort serves all."""
    xp = namespace(values)
    order = xp.argsort(values)
    edges = xp.asarray([0, len(values)])
    if codes is not None:
        order, edges = order[stable_order(codes[order], size)], _cumulative(xp.bincount(codes, minlength=size))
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
    backend: "Backend", window: Window, after: Array | None, response: Response, levels: Sequence[float]
) -> Array:
    """Shape (rows, levels): each reader's quantiles over its window, and its code's rows from `after[i]` on.

    There is either an `after` or a `window.decay`, or neither.
    """
    xp, n_rows, (codes, size, before, decay, readers) = backend.xp, len(response.values), window
    codes = xp.zeros(n_rows, dtype="int32") if codes is None else codes
    order, group = _by_code(codes, size)
    # The searches run fastest with the readers sorted by code too.
    reading, own_group = (order, group) if readers is None else _by_code(readers, size)
    limits = [0, reading if before is None else before[reading]] + ([] if after is None else [after[reading], n_rows])
    bounds = xp.stack([xp.searchsorted(group + order, own_group + limit).astype("int32") for limit in limits])
    del own_group, limits
    distinct, ranks = xp.unique(response.values[order].astype("float64", copy=False), return_inverse=True)
    ranks = ranks.astype("int32")
    rows = _Rows(ranks, xp.ones(n_rows, dtype=bool) if response.weights is None else response.weights[order])
    weigh: Weigh = _plain_weight
    if decay is not None:
        rows = _Rows(ranks, rows.weights.astype("float64"), group, decay.added[order])
        # Quantiles no longer change with further fading, but their weights could round to nothing.
        read = xp.minimum(decay.read[reading], rows.times[bounds[1] - 1] + MOST_HALF_LIVES)
        weigh = partial(_faded_weight, read, backend)
    del group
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
    found = xp.zeros(len(depth), dtype="int32")
    for bit in reversed(range(n_bits)):
        is_low = ((rows.ranks >> bit) & 1) == 0
        low_weight = weigh(rows, rows.weights * is_low, bit + 1, bounds)
        goes_high = depth >= low_weight
        depth = depth - low_weight * goes_high
        found = 2 * found + goes_high
        n_low = _cumulative(is_low)
        low_bounds = n_low[bounds]
        bounds = xp.where(goes_high, n_low[-1] + bounds - low_bounds, low_bounds)
        order = xp.concatenate([xp.flatnonzero(is_low), xp.flatnonzero(~is_low)])
        rows = _Rows(*(None if part is None else part[order] for part in rows))
    return found


def _plain_weight(rows: _Rows, weights: Array, n_unread: int, bounds: Array) -> Array:
    reached = _cumulative(weights)
    return (reached[bounds[1::2]] - reached[bounds[::2]]).sum(axis=0, dtype="float64")


def _faded_weight(read: Array, backend: "Backend", rows: _Rows, weights: Array, n_unread: int, bounds: Array) -> Array:
    """Each range starts where a run of like rows does, so its weight is a running sum within that run."""
    xp, heads = backend.xp, rows.ranks >> n_unread
    runs = _cumulative(((heads[1:] != heads[:-1]) | (rows.groups[1:] != rows.groups[:-1])).astype("int32"))
    window = Window(runs.astype("int32"), len(runs), None, Decay(rows.times, rows.times))
    earlier = backend.running_sums(window, Response(weights))
    last = bounds[1] - 1
    return (earlier[:, 1] + weights)[last] * xp.exp2(-xp.abs(read - rows.times[last])) * (bounds[1] > bounds[0])


def probe_depths(total: Array, level: float) -> tuple[Array, Array]:
    """How much weight lies below the two rows around a level, among sorted rows of this total weight."""
    xp = namespace(total)
    # Probing the middle of a row keeps rounding in the running weights from choosing its neighbour.
    whole, last = _position(total, level)[0], xp.maximum(total - 0.5, total / 2)
    nudge = 1e-7 * xp.minimum(last, 1.0)
    return xp.minimum(whole + 0.5, last) + nudge, xp.minimum(whole + 1.5, last) + nudge


def between(lower: Array, upper: Array, total: Array, level: float) -> Array:
    """The quantile, from the values at `probe_depths`; 0 where there are no rows."""
    return namespace(total).where(total > 0, lower + _position(total, level)[1] * (upper - lower), 0.0)


def _position(total: Array, level: float) -> tuple[Array, Array]:
    """A level's position among rows of this total weight, as its whole part and its fraction."""
    xp = namespace(total)
    position = level * xp.maximum(total - 1, 0.0)
    whole = xp.floor(position + 1e-7)
    return whole, xp.maximum(position - whole, 0.0)


def _interpolate(value_at: Callable[[Array], Array], total: Array, levels: Sequence[float]) -> Array:
    columns = []
    for level in levels:
        lower, upper = map(value_at, probe_depths(total, level))
        columns.append(between(lower, upper, total, level))
    return namespace(total).stack(columns, axis=-1)


def _by_code(codes: Array, size: int) -> tuple[Array, Array]:
    """The rows in order of code, and those codes, shifted to leave room for a position below them."""
    order = stable_order(codes, size)
    return order, codes[order].astype("int64") << 32


def _cumulative(terms: Array) -> Array:
    xp = namespace(terms)
    reached = xp.zeros(len(terms) + 1, dtype="int32" if terms.dtype == bool else terms.dtype)
    terms.cumsum(dtype=reached.dtype, out=reached[1:])
    return reached
