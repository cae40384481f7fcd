"""What a resample reweighs: single rows or whole groups, counted by their distinct combinations of labels."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy.sparse import csr_array

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import HOST, Backend
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.formulas import divide
from gpu_mte.metrics.inputs import Batch, require_single_label
from gpu_mte.metrics.labels import Coded, code_columns, join_labels

MAX_COMPARED_CLASSES = 2**21 - 1
"""Three codes share one int64."""
FEWEST_GROUPS = 20
FEWEST_GROUPS_IN_CLASS = 5


@dataclass(frozen=True)
class Cells:
    """On the host, in sorted order. With groups, a cell comes once for each group that has it."""

    labels: Vocabulary
    codes: list[Array]
    """The truth, then each prediction."""
    counts: Array
    on_device: bool = False
    groups: Vocabulary | None = None
    group_codes: Array | None = None
    n_rows: int = 0

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def __add__(self, other: "Cells") -> "Cells":
        labels, (own, others) = join_labels([self.labels, other.labels])
        codes = [np.concatenate([own[a], others[b]]) for a, b in zip(self.codes, other.codes, strict=True)]
        counts, groups = np.concatenate([self.counts, other.counts]), None
        if self.groups is not None and other.groups is not None:
            names, (own, others) = join_labels([self.groups, other.groups])
            groups = names, [np.concatenate([own[self.group_codes], others[other.group_codes]])]
        cells = _distinct(labels, codes, counts, groups, HOST)
        return replace(cells, n_rows=self.n_rows + other.n_rows, on_device=self.on_device or other.on_device)


def count_cells(batch: Batch) -> Cells:
    require_single_label(batch.indicators)
    # Sorted, so that a seed gives one result on every backend and in every order of the rows.
    groups = None if batch.groups is None else code_columns([batch.groups], batch.backend, are_classes=False)
    cells = _distinct(*code_columns(batch.columns, batch.backend), batch.weights, groups, batch.backend)
    return replace(cells, n_rows=batch.n_rows, on_device=batch.on_device)


def _distinct(
    labels: Vocabulary, codes: list[Array], weights: Array | None, groups: Coded | None, backend: Backend
) -> Cells:
    size = len(labels)
    if len(codes) > 2 and size > MAX_COMPARED_CLASSES:
        raise ValueError(f"A comparison takes at most {MAX_COMPARED_CLASSES:,} classes. Group the rare ones.")
    names = group_codes = None
    if groups is None:
        keys, counts = map(to_host, backend.count_cells(codes, weights, size))
    else:
        names, (members,) = groups
        row_keys = reduce(lambda key, digit: key * size + digit, codes[1:], codes[0].astype("int64"))
        distinct, (cell_codes,) = code_columns([Column("cells", INTEGER, row_keys)], backend)
        base = max(len(distinct), len(names))
        pairs, counts = map(to_host, backend.count_cells([cell_codes, members], weights, base))
        keys, group_codes = distinct.values[pairs // base], pairs % base
    kept = counts > 0
    digits = [(keys[kept] // size**place % size).astype(np.int32) for place in reversed(range(len(codes)))]
    group_codes = None if group_codes is None else group_codes[kept].astype(np.int32)
    return Cells(labels, digits, counts[kept].astype(np.float64), groups=names, group_codes=group_codes)


class Units:
    """Independent rows. `codes` are the distinct cells' true classes, then their predicted ones."""

    row_weight = 1.0
    """The weight that stands for one row."""

    def __init__(self, cells: Cells) -> None:
        if cells.total < 2:
            raise ValueError(
                f"An interval needs at least 2 rows, and the weights add up to {cells.total:g}. A weight of w counts "
                "as w rows, so scale the weights to the effective number of rows."
            )
        self.codes, self.counts = cells.codes, cells.counts
        self.cost = len(self.counts)
        """How many numbers one resample touches."""
        self.design_effect: Array = np.ones(len(cells.labels))
        """For each class, how many of its rows carry the information of one independent row."""

    def draw(self, rng: np.random.Generator, n_resamples: int) -> Array:
        """Shape (cells, resamples): the sum of an exponential weight for each unit."""
        return rng.standard_gamma(self.counts[:, None], size=(len(self.counts), n_resamples))


class Groups(Units):
    """Rows that depend on each other within a group, such as those of one user.

    `side` is the column of `codes` that gives a row its class, and `class_weights` is each class's share of the
    score. None means that every row counts alike, and a column vector that each class has its own score.
    """

    def __init__(self, cells: Cells, n_groups: int, class_weights: Array | None, side: int) -> None:
        self._cells, self._n_groups, self._class_weights = cells, n_groups, class_weights
        self._classes = cells.codes[side]
        is_first = np.append(True, np.any([codes[1:] != codes[:-1] for codes in cells.codes], axis=0))
        starts = np.append(np.flatnonzero(is_first), len(is_first))
        self._members = csr_array((cells.counts, cells.group_codes, starts), shape=(len(starts) - 1, self._n_groups))
        self.codes, self.counts = [codes[is_first] for codes in cells.codes], self._members.sum(axis=1)
        self.cost = max(self._n_groups, len(self.counts), len(cells.counts) // 4)
        self.row_weight = min(1.0, cells.total / cells.n_rows)  # A weight above 1 may stand for several rows.
        self._require_enough()
        self.design_effect = self._design_effect()

    def _require_enough(self) -> None:
        sizes = self._members.sum(axis=0) / self._cells.total
        if (n_groups := np.count_nonzero(sizes)) < 2:
            raise ValueError("groups has only one group, and an interval needs 2. Pass each row's user or day.")
        if (effective := 1 / (sizes**2).sum()) < FEWEST_GROUPS - 1e-6:
            worth = "" if round(effective) == n_groups else f", so unequal that they count as {effective:.0f}"
            warn(
                f"groups has too few groups: {n_groups:,}{worth}. With fewer than {FEWEST_GROUPS} the interval is "
                "wide and may not hold its level. Score more groups, or finer ones if those are independent.",
                DataWarning,
            )
        elif self._class_weights is not None:
            concentration = (self._shares(self._classes) ** 2).sum(axis=1)[self._class_weights.ravel() > 0]
            if n_classes := np.count_nonzero(concentration * FEWEST_GROUPS_IN_CLASS > 1 + 1e-6):
                warn(
                    f"groups has too few groups for {n_classes:,} of the classes: their rows lie mostly in fewer than "
                    f"{FEWEST_GROUPS_IN_CLASS}, so the interval may not hold its level. Join the rare classes, or use "
                    "a weighted average.",
                    DataWarning,
                )

    def draw(self, rng: np.random.Generator, n_resamples: int) -> Array:
        return self._members @ rng.standard_exponential((self._n_groups, n_resamples))

    def _design_effect(self) -> Array:
        """The variance of a class's hits (of two models' difference in them), over that of independent rows."""
        cells, n_classes = self._cells, len(self._cells.labels)
        true, *predictions = cells.codes
        outcomes = (predictions[0] == true).astype(float) - (len(predictions) > 1 and predictions[1] == true)
        classes, weights = self._classes, cells.counts / cells.total
        sizes = np.bincount(classes, weights, n_classes)
        residuals = outcomes - divide(np.bincount(classes, weights * outcomes, n_classes), sizes)[classes]
        by_group, rows = self._by_class(weights * residuals, classes), self._by_class(weights, classes)
        grouped, alone = (by_group * by_group).sum(axis=1), np.bincount(classes, weights * residuals**2, n_classes)
        # A class without errors has no variance to go by. It takes the pooled effect, capped by its rows per group.
        most = divide((rows * rows).sum(axis=1), sizes)
        borrowed = np.minimum(most, grouped.sum() / alone.sum() if alone.any() else np.inf)
        effects = np.where(alone > 0, divide(grouped, alone), borrowed) * cells.total
        # Each of two models gets half the effect. The whole would make the test twice as strict as its level.
        return np.maximum(effects / len(predictions), self.row_weight)

    def widening(self, rng: np.random.Generator, n_resamples: int) -> Array:
        """For each resample, a factor for its distance from the centre. With few groups the draws are too narrow.

        The score leans toward each group by its share h, so the group's part in the variance is divided by
        (1 - h)**2, as in the jackknife. And the variance is itself uncertain, so the draws become Student's, with
        Satterthwaite's degrees of freedom. Neither applies to a group of one row, whose variance is the binomial one.
        """
        class_weights = self._class_weights
        pooled = self._classes * (class_weights is not None)  # Where all rows count alike, they are of one class.
        shares = self._shares(pooled).tocoo()
        (classes, groups), h = shares.coords, shares.data
        is_shared = (1 - self.row_weight / (h * np.bincount(pooled, self._cells.counts)[classes])).clip(0, 1)
        is_per_class = class_weights is not None and class_weights.ndim == 2
        variances = h**2 if class_weights is None or is_per_class else (h * class_weights[classes]) ** 2
        scores = classes if is_per_class else np.zeros_like(classes)
        n_scores = shares.shape[0] if is_per_class else 1

        total = np.bincount(scores, variances, n_scores)
        inflated = np.bincount(scores, variances / (1 - np.minimum(h, 0.5) * is_shared) ** 2, n_scores)
        uncertain = csr_array((variances * is_shared, (scores, groups)), shape=(n_scores, self._n_groups))
        # Exponential weights have long tails of their own, which give a fifth of the widening already.
        freedom = (divide(1.25 * total**2, (uncertain * uncertain).sum(axis=1), np.inf) - 1).clip(1, 1e9)
        factors = np.sqrt(divide(inflated, total, 1.0) * freedom / rng.chisquare(freedom, (n_resamples, n_scores)))
        return factors if is_per_class else factors[:, 0]

    def _by_class(self, values: Array, classes: Array) -> Array:
        shape = len(self._cells.labels), self._n_groups
        return csr_array((values, (classes, self._cells.group_codes)), shape=shape)

    def _shares(self, classes: Array) -> csr_array:
        """Shape (classes, groups), sparse: each group's share of the class."""
        return self._by_class(self._cells.counts / np.bincount(classes, self._cells.counts)[classes], classes)
