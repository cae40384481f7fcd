"""The search behind `tune_decisions`. A weight is kept as its logarithm, an offset to the class's log probability."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Backend
from gpu_mte.metrics.formulas import Margins, divide
from gpu_mte.metrics.probabilities.ranking import rank
from gpu_mte.metrics.probabilities.rows import Rows
from gpu_mte.metrics.probabilities.scores import each_block

Objective = Callable[[Margins], Array]

FLOOR = 1e-300
"""Stands for a probability of 0, so that a large enough weight can overrule any row."""
FEWEST_ROWS = 10
"""A class with fewer is not tuned."""

_ROUNDING = 1e-12
_STEPS = 128
"""The offsets tried on each side of the present one."""
_MOST_SWEEPS = 6
_POWERS = (0, 0.25, 0.5, 0.75, 1)
_BLUR = 0.4
_PULL = 4


def log_probabilities(proba: Array, dtype: str, backend: Backend) -> Array:
    logs = backend.xp.empty(proba.shape, dtype=dtype)

    def fill(rows: slice) -> None:
        logs[rows] = backend.xp.log(proba[rows].astype("float64").clip(FLOOR, None))

    each_block(fill, proba, backend)
    return logs


def best_of_two(rows: Rows, objective: Objective) -> Array:
    """The offsets of the best threshold, of all that there are. `rows.truth` holds the number of a column."""
    logs = log_probabilities(rows.scores, "float64", rows.backend)
    extent = replace(rows.outline.scores, lowest=np.log(FLOOR), highest=-np.log(FLOOR))
    odds, true, false = rank(rows.is_class(1), logs[:, 1] - logs[:, 0], rows.weights, extent, rows.backend).curve()
    xp = rows.backend.xp
    # Cut i gives class 1 to the i highest log odds, and lies between above[i] and below[i].
    above, below = xp.concatenate([xp.full(1, np.inf), odds]), xp.concatenate([odds, xp.full(1, -np.inf)])
    true, false = (xp.concatenate([xp.zeros(1), part]) for part in (true, false))

    def score_cuts(cuts: slice) -> Array:
        missed, cleared = true[-1] - true[cuts], false[-1] - false[cuts]
        pairs = (
            (cleared, true[cuts]),
            (cleared + false[cuts], missed + true[cuts]),
            (cleared + missed, true[cuts] + false[cuts]),
        )
        return objective(Margins(*(xp.stack(pair).T for pair in pairs)))

    scores = xp.concatenate(each_block(score_cuts, true, rows.backend))
    # Odds that differ by rounding alone cannot be parted by a product with a weight.
    scores = xp.where((above - below > _ROUNDING) & ~xp.isnan(scores), scores, -np.inf)
    best = xp.flatnonzero(scores == scores.max())
    above, below = above[best], below[best]
    # Well inside the gap, and of equally good thresholds the nearest to the plain argmax.
    margins = ((above - below) / 2).clip(None, 1)
    thresholds = xp.minimum(xp.maximum(below + margins, 0), above - margins)
    threshold = float(thresholds[abs(thresholds).argmin()])
    return np.array([threshold, -threshold]) / 2


def best_of_many(rows: Rows, objective: Objective) -> Array:
    """Offsets that raise the score. `rows.truth` holds the number of a column.

    The start is the best of ten candidates, too few to overfit: powers of the classes' rarity, with and without a
    correction of the model's bias. Then each class in turn moves to the best offset along its own line. The fewer its
    rows, the more the scores along that line are blurred, so that no lucky row makes a peak, and the harder it is
    pulled back toward the start.
    """
    search = _Search(rows, objective)
    is_tuned = search.n_rows >= FEWEST_ROWS
    if is_tuned.sum() < 2:
        return np.zeros(len(is_tuned))

    def centred(offsets: Array) -> Array:
        """A class that is not tuned stays level with that of the average row."""
        return np.where(is_tuned, offsets - np.average(offsets[is_tuned], weights=search.sizes[is_tuned]), 0)

    rarity = centred(-np.log(np.where(is_tuned, search.sizes, 1)))
    bases = np.zeros(len(rarity)), centred(_calibrating_offsets(rows, search.sizes, is_tuned))
    start = offsets = max((base + power * rarity for base in bases for power in _POWERS), key=search.restart)
    for _ in range(_MOST_SWEEPS):
        search.restart(offsets)
        moves = [search.move(column, start[column]) for column in np.flatnonzero(is_tuned).tolist()]
        offsets = centred(search.offsets)
        if max(moves) <= 1:
            break
    return offsets


def _calibrating_offsets(rows: Rows, sizes: Array, is_tuned: Array) -> Array:
    """Those under which each class's probabilities add up to about its size, by proportional fitting."""
    factors = np.ones(len(sizes))

    def expected_sizes(block: Rows) -> Array:
        proba = block.scores.astype("float64", copy=False)
        weights = 1 if block.weights is None else block.weights
        return divide(weights, proba @ block.backend.asarray(factors)) @ proba

    for _ in range(4):
        ratios = divide(sizes, factors * rows.add_up(expected_sizes), 1.0)
        factors *= np.where(is_tuned, ratios.clip(1e-3, 1e3), 1)
    return np.log(factors)


def effective_rows(rows: Rows) -> Array:
    """For each class. Unequal weights make it worth fewer rows than it has."""
    xp, n_classes = rows.backend.xp, rows.scores.shape[1]
    sizes = xp.bincount(rows.truth, rows.weights, n_classes)
    if rows.weights is None:
        return to_host(sizes)
    shares = divide(rows.weights, sizes.take(rows.truth))
    return divide(np.ones(n_classes), to_host(xp.bincount(rows.truth, shares**2, n_classes))).round(6)


def margins_of_choices(rows: Rows, chosen: Array) -> Margins:
    table = rows.backend.count_margins(rows.truth, chosen, rows.weights, rows.scores.shape[1])
    return Margins(*to_host(table))


class _Search:
    """Each row's winning class and its value under the present offsets, kept up to date as one offset moves."""

    def __init__(self, rows: Rows, objective: Objective) -> None:
        self._rows, self._objective, self._backend = rows, objective, rows.backend
        xp, n_classes = rows.backend.xp, rows.scores.shape[1]
        self._logs = log_probabilities(rows.scores, "float32", rows.backend)
        self._winner, self._top = xp.empty(len(rows.truth), dtype="int32"), xp.empty(len(rows.truth), dtype="float32")
        self.offsets = np.zeros(n_classes)
        self.sizes = to_host(xp.bincount(rows.truth, rows.weights, n_classes)).astype(float)
        self.n_rows = effective_rows(rows)

    def restart(self, offsets: Array) -> float:
        """Take these offsets, and return their score."""
        self.offsets = offsets.copy()
        added = self._backend.asarray(offsets.astype("float32"))
        each_block(lambda rows: self._choose(rows, self._logs[rows] + added), self._logs, self._backend)
        return float(np.nan_to_num(self._objective(margins_of_choices(self._rows, self._winner)), nan=-np.inf))

    def move(self, column: int, anchor: float) -> int:
        """Give this class its best offset, and return how many steps that was."""
        xp = self._backend.xp
        won = xp.flatnonzero(self._winner == column)
        others = self.offsets.astype("float32")
        others[column] = -np.inf
        self._choose(won, self._logs.take(won, axis=0) + self._backend.asarray(others))
        # A row's class is now its best other one, until this class's offset passes the row's `need`.
        logs = xp.ascontiguousarray(self._logs[:, column])
        needs = self._top - logs

        present = float(self.offsets[column])
        step = self._reach(needs, present, column, won) / _STEPS
        tried = present + step * np.arange(-_STEPS, _STEPS + 1)
        scores = np.nan_to_num(self._objective(self._margins_along(column, needs, float(tried[0]), step)), nan=-1.0)
        n_rows = self.n_rows[column]
        scores = gaussian_filter1d(scores, _BLUR * _STEPS * n_rows ** (-1 / 3) + 1e-9, mode="nearest")
        share = 1 / len(self.offsets)
        scores -= (_PULL * share / np.sqrt(n_rows) + 1e-12) * ((tried - anchor) / (step * _STEPS)) ** 2
        best = int(scores.argmax())

        offset = self.offsets[column] = float(tried[best])
        won = xp.flatnonzero(needs < offset)
        self._winner[won], self._top[won] = column, logs[won] + offset
        return abs(best - _STEPS)

    def _choose(self, rows: Array | slice, values: Array) -> None:
        winners = values.argmax(axis=1)
        self._winner[rows], self._top[rows] = winners, values[self._backend.xp.arange(len(values)), winners]

    def _reach(self, needs: Array, present: float, column: int, won: Array) -> float:
        """How far to look. It follows the rows that the class has or wins, since models differ widely in confidence."""
        xp = namespace(needs)
        distances = abs(xp.concatenate([needs[self._rows.is_class(column)], needs[won]]) - present)
        distances = distances[(distances > 1e-6) & (distances < -np.log(FLOOR) / 2)]  # Neither ties nor zeros tell.
        return 2 * float(distances.mean()) if len(distances) else 1.0

    def _margins_along(self, column: int, needs: Array, lowest: float, step: float) -> Margins:
        """The margins at each offset that is tried, from one count of the rows by need, other class and outcome."""
        xp, rows, n_classes, n_tried = self._backend.xp, self._rows, len(self.offsets), 2 * _STEPS + 1
        cells = xp.empty(len(needs), dtype="int64")

        def place(part: slice) -> None:
            truth, other = rows.truth[part], self._winner[part]
            first_won = ((needs[part] - lowest) / step + 1).clip(0, n_tried).astype("int32")
            outcome = (truth == other).view("int8") + 2 * (truth == column).view("int8")
            cells[part] = (first_won * n_classes + other) * 3 + outcome

        each_block(place, needs, self._backend)
        counts = to_host(xp.bincount(cells, rows.weights, (n_tried + 1) * n_classes * 3)).reshape(-1, n_classes, 3)
        taken, left = counts.cumsum(axis=0)[:-1], counts[::-1].cumsum(axis=0)[::-1][1:]
        hits, predicted = left[..., 1].copy(), left.sum(axis=-1)
        hits[:, column], predicted[:, column] = taken[..., 2].sum(axis=1), taken.sum(axis=(1, 2))
        return Margins(hits, np.broadcast_to(self.sizes, hits.shape), predicted)
