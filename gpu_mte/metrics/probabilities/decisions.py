"""Turning probabilities into the labels that score best.

During the search a class's weight is kept as its logarithm: an offset to the class's log probability.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter1d

from gpu_mte.arrays import Array, is_dask, is_instance, namespace, to_host
from gpu_mte.backends import Backend
from gpu_mte.data.frames import read_column
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.formulas import Margins, divide
from gpu_mte.metrics.inputs import Labels, brief_list, deliver, is_on_device, read_matrix
from gpu_mte.metrics.intervals import Metric
from gpu_mte.metrics.labels import ABSENT, sort_labels
from gpu_mte.metrics.probabilities.columns import match_classes, name_columns, warn_of_names
from gpu_mte.metrics.probabilities.inputs import Outline, Rows, Source, array_backend, each_block
from gpu_mte.metrics.probabilities.ranking import from_zero, rank

Objective = Callable[[Margins], Array]

FLOOR = 1e-300
"""Stands for a probability of 0, so that a large enough weight can overrule any row."""
FEWEST_ROWS = 10
"""A class with fewer is not tuned."""

_ROUNDING = 1e-12
_FEWEST_STEPS, _MOST_STEPS = 8, 128
"""The offsets tried on each side of the present one."""
_MOST_SWEEPS = 6
_POWERS = (0, 0.25, 0.5, 0.75, 1)
_BLUR = 0.4
_PULL = 4


@dataclass(frozen=True, eq=False)
class Decisions:
    """A weight for each class, as `tune_decisions` gives it. It can be pickled, and holds nothing on a GPU.

    `labels` and `weights` are NumPy arrays in the order of the columns of probabilities. `score` and `plain_score`
    are those of the weighted and the plain argmax on the rows that were tuned on, so `score` flatters.
    """

    labels: Array
    weights: Array
    score: float
    plain_score: float

    @property
    def threshold(self) -> float:
        """For two classes: the probability of the second above which it is predicted."""
        if len(self.weights) != 2:
            raise AttributeError(f"Only two classes have a threshold, and there are {len(self.weights)}. See weights.")
        return float(self.weights[0] / self.weights.sum())

    def predict(self, proba: ArrayLike, *, backend: str = "auto") -> Array:
        """The label with the greatest `weights * proba` in each row; the first, where several tie.

        `proba` has a column for each of `labels`, in that order or named for them; for two classes the second's
        alone will do. The result is a NumPy array; for numeric labels a CuPy array if `proba` is on a GPU; and a
        Dask array if it is on Dask.
        """
        if is_dask(proba):
            return _map_rows(partial(self.predict, backend=backend), proba, self.labels[:0])
        matrix, names = read_matrix(proba, "proba")
        chosen = np.empty(0, dtype=np.int32)
        if len(matrix):
            compute = array_backend(backend, matrix.size, matrix)
            matrix = compute.asarray(matrix)
            outline = Outline.of_scores(matrix, names, "proba", compute)
            chosen = _choose(self._in_order(matrix, outline), self.weights, compute)
        if is_on_device(proba) and self.labels.dtype.kind in "biuf":
            return deliver(self.labels, True).take(deliver(chosen, True))
        return self.labels.take(to_host(chosen))

    def _in_order(self, matrix: Array, outline: Outline) -> Array:
        if max(outline.n_columns, 2) != len(self.labels):
            raise ValueError(
                f"proba has {outline.n_columns} columns, and the decisions were tuned for the {len(self.labels)} "
                f"classes {brief_list(self.labels)}. Pass a column for each, and a single row as [row]."
            )
        if outline.names is not None:
            known, ranks = sort_labels(read_column(self.labels, "labels"))
            if (named := name_columns(outline, known, may_add=False)) is not None:
                return matrix[:, namespace(matrix).asarray(sort_labels(named)[1].argsort()[ranks])]
            warn_of_names(outline, known, self.labels)
        return _with_both_classes(matrix)


def tune_decisions(
    y_true: Labels,
    proba: ArrayLike,
    metric: str = "f1",
    average: str = "macro",
    *,
    labels: ArrayLike | None = None,
    pos_label: Hashable = None,
    beta: float = 1.0,
    sample_weight: ArrayLike | None = None,
    backend: str = "auto",
) -> Decisions:
    """A weight for each class, such that the class with the greatest weighted probability scores best.

    `proba` has shape (n_rows, n_classes), and should come from rows that the model was not trained on. For two
    classes it may have shape (n_rows,), and is then for `pos_label`: by default the greater label, or 1 with
    `average="binary"`. `labels` lists the classes where `y_true` lacks some. `metric`, `average` and `beta` are
    those of `ConfusionMatrix.interval`.

    For two classes the result is the exact best threshold. For more it is a search that holds small classes
    back from fitting their few rows; one with fewer than 10 is not tuned.

    >>> decisions = tune_decisions(["ok"] * 30 + ["fraud"] * 10, [0.9] * 30 + [0.7] * 10)
    >>> decisions.predict([0.88, 0.72]).tolist(), round(decisions.plain_score, 2), decisions.score
    (['ok', 'fraud'], 0.43, 1.0)
    """
    scored_label = pos_label if average == "binary" and pos_label is not None else 1
    scorer = Metric(metric, Averaging(average, None, scored_label, 0, beta))
    if scorer.average is None:
        raise ValueError("Tuning needs one score. Choose an average, such as 'macro'.")
    with Source(y_true, proba, sample_weight, backend, "proba").gathered() as rows:
        if rows.outline.labels is None:
            raise ValueError("y_true is a matrix, and a decision is one class a row. Tune each column on its own.")
        is_lone_column = rows.scores.shape[1] == 1
        if pos_label is not None and average != "binary" and not is_lone_column:
            warn("pos_label is ignored, since proba has a column for each class and average is not 'binary'.")
        classes = match_classes(rows.outline, labels, pos_label=scored_label if average == "binary" else pos_label)
        truth = classes.columns_of(rows.truth).astype("int32", copy=False)
        names, rows = classes.labels, replace(rows, truth=truth, scores=_with_both_classes(rows.scores))

        known, ranks = sort_labels(read_column(names, "labels"))
        scored = scorer.classes(known, np.sort(ranks[classes.positions != ABSENT]))
        objective = partial(scorer, classes=ranks.argsort()[scored])
        _warn_of_small_classes(rows, names)
        if is_lone_column:
            _warn_if_backward(rows, names)
        search = _best_of_two if len(names) == 2 else _best_of_many
        candidates = [np.ones(len(names)), np.exp(search(rows, objective))]
        plain_score, score = (
            float(objective(_margins_of_choices(rows, _choose(rows.scores, weights, rows.backend))))
            for weights in candidates
        )
    if score > plain_score or np.isnan(plain_score):
        return Decisions(names, candidates[1], score, plain_score)
    return Decisions(names, candidates[0], plain_score, plain_score)


def _map_rows(function: Callable[..., Array], collection: Any, meta: Array) -> Any:
    if not is_instance(collection, "dask.array", "Array"):
        return collection.map_partitions(function, meta=meta)
    if collection.ndim == 1:
        return collection.map_blocks(function, meta=meta)
    return collection.rechunk({1: -1}).map_blocks(function, drop_axis=1, meta=meta)


def _with_both_classes(matrix: Array) -> Array:
    if matrix.shape[1] > 1:
        return matrix
    second = matrix[:, 0].astype("float64")
    return namespace(matrix).stack([1 - second, second]).T


def _choose(proba: Array, weights: Array, backend: Backend) -> Array:
    weights = backend.asarray(weights)

    def choose(rows: slice) -> Array:
        return (proba[rows].astype("float64").clip(FLOOR, None) * weights).argmax(axis=1).astype("int32")

    return backend.xp.concatenate(each_block(choose, proba, backend))


def _warn_if_backward(rows: Rows, names: Array) -> None:
    """Warns if a single column is lower in its own class's rows, and so is likely the other class's."""
    chances, is_second = rows.scores[:, 1], rows.is_class(1)
    share, spread = float(is_second.mean()), float(chances.std())
    covariance = float(((chances - chances.mean()) * is_second).mean())
    # Four standard errors, which a model without skill passes once in 30,000 times.
    if spread > 1e-12 and covariance < -4 * spread * (share * (1 - share) / len(chances)) ** 0.5:
        other, positive = names.tolist()
        warn(
            f"proba is read as the probability of {positive!r}, but is higher in the rows of {other!r}. "
            f"If it is that class's, pass pos_label={other!r}.",
            DataWarning,
        )


def _warn_of_small_classes(rows: Rows, names: Array) -> None:
    n_rows = _effective_rows(rows)
    if np.count_nonzero(n_rows) < 2:
        raise ValueError("y_true has rows of only one class, so there is nothing to weigh it against. Pass more rows.")
    if (is_small := n_rows < FEWEST_ROWS).any():
        outcome = "the threshold fits those rows and may not suit others" if len(names) == 2 else "they are not tuned"
        warn(
            f"y_true has fewer than {FEWEST_ROWS} rows of the classes {brief_list(names[is_small])}, "
            f"so {outcome}. Tune on more rows, such as those of cross_val_predict.",
            DataWarning,
        )


def _log_probabilities(rows: Rows) -> Array:
    logs = rows.scores.astype("float64")
    return rows.backend.xp.log(logs.clip(FLOOR, None, out=logs), out=logs)


def _best_of_two(rows: Rows, objective: Objective) -> Array:
    """The offsets of the best threshold, of all that there are. `rows.truth` holds the number of a column."""
    logs = _log_probabilities(rows)
    extent = np.log(FLOOR), -np.log(FLOOR)
    odds, true, false = rank(rows.is_class(1), logs[:, 1] - logs[:, 0], rows.weights, extent, rows.backend).curve()
    xp = rows.backend.xp
    # Cut i gives class 1 to the i highest log odds, and lies between above[i] and below[i].
    above, below = xp.concatenate([xp.full(1, np.inf), odds]), xp.concatenate([odds, xp.full(1, -np.inf)])
    true, false = from_zero(true), from_zero(false)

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


def _best_of_many(rows: Rows, objective: Objective) -> Array:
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
        """Shifts the offsets so that the average row's class has 0, which is what untuned classes get."""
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


def _effective_rows(rows: Rows) -> Array:
    """For each class. Unequal weights make it worth fewer rows than it has."""
    xp, n_classes = rows.backend.xp, rows.scores.shape[1]
    sizes = xp.bincount(rows.truth, rows.weights)
    shares = divide(1 if rows.weights is None else rows.weights, sizes.take(rows.truth))
    return divide(1, to_host(xp.bincount(rows.truth, shares**2, n_classes))).round(6)


def _margins_of_choices(rows: Rows, chosen: Array) -> Margins:
    return Margins(*to_host(rows.backend.count_margins(rows.truth, chosen, rows.weights, rows.scores.shape[1])))


class _Search:
    """Each row's winning class and its value under the present offsets, kept up to date as one offset moves."""

    def __init__(self, rows: Rows, objective: Objective) -> None:
        self._rows, self._objective, self._backend = rows, objective, rows.backend
        xp, n_classes = rows.backend.xp, rows.scores.shape[1]
        self._logs = _log_probabilities(rows).astype("float32", order="C")
        self._winner, self._top = xp.empty(len(rows.truth), dtype="int32"), xp.empty(len(rows.truth), dtype="float32")
        self.offsets = np.zeros(n_classes)
        self.sizes = to_host(xp.bincount(rows.truth, rows.weights, n_classes)).astype(float)
        self.n_rows = _effective_rows(rows)
        # A move scores every class at every offset. With many classes, fewer offsets keep that as cheap as the rows.
        self._steps = int(np.clip(max(len(rows.truth), 2**16) // (8 * n_classes), _FEWEST_STEPS, _MOST_STEPS))

    def restart(self, offsets: Array) -> float:
        """Take these offsets, and return their score."""
        self.offsets = offsets.copy()
        added = self._backend.asarray(offsets.astype("float32"))
        each_block(lambda rows: self._choose(rows, self._logs[rows] + added), self._logs, self._backend)
        return float(np.nan_to_num(self._objective(_margins_of_choices(self._rows, self._winner)), nan=-np.inf))

    def move(self, column: int, anchor: float) -> int:
        """Give this class its best offset, and return how many steps that was."""
        xp = self._backend.xp
        won = xp.flatnonzero(self._winner == column)
        others = self.offsets.astype("float32")
        others[column] = -np.inf
        self._choose(won, self._logs.take(won, axis=0) + self._backend.asarray(others))
        # Each row now has its best other class. This class wins it once its offset exceeds the row's `need`.
        logs = xp.ascontiguousarray(self._logs[:, column])
        needs = self._top - logs

        present = float(self.offsets[column])
        step = self._reach(needs, present, column, won) / self._steps
        tried = present + step * np.arange(-self._steps, self._steps + 1)
        scores = np.nan_to_num(self._objective(self._margins_along(column, needs, float(tried[0]), step)), nan=-1.0)
        n_rows = self.n_rows[column]
        scores = gaussian_filter1d(scores, _BLUR * self._steps * n_rows ** (-1 / 3) + 1e-9, mode="nearest")
        share = 1 / len(self.offsets)
        scores -= (_PULL * share / np.sqrt(n_rows) + 1e-12) * ((tried - anchor) / (step * self._steps)) ** 2
        best = int(scores.argmax())

        offset = self.offsets[column] = float(tried[best])
        won = xp.flatnonzero(needs < offset)
        self._winner[won], self._top[won] = column, logs[won] + offset
        return abs(best - self._steps)

    def _choose(self, rows: Array | slice, values: Array) -> None:
        winners = values.argmax(axis=1)
        self._winner[rows], self._top[rows] = winners, values[self._backend.xp.arange(len(values)), winners]

    def _reach(self, needs: Array, present: float, column: int, won: Array) -> float:
        """How far to look. It follows the rows that the class has or wins, since models differ widely in confidence."""
        xp = namespace(needs)
        distances = abs(xp.concatenate([needs[self._rows.is_class(column)], needs[won]]) - present)
        is_telling = (distances > 1e-6) & (distances < -np.log(FLOOR) / 2)  # Not ties, nor zero probabilities.
        return 2 * float(distances[is_telling].mean()) if is_telling.any() else 1.0

    def _margins_along(self, column: int, needs: Array, lowest: float, step: float) -> Margins:
        """The margins at each offset that is tried, from one count of the rows by need, other class and outcome."""
        xp, rows, n_classes, n_tried = self._backend.xp, self._rows, len(self.offsets), 2 * self._steps + 1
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
