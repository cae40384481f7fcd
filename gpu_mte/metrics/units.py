"""What a resample reweighs: single rows, or whole groups of rows."""

import numpy as np
from scipy.sparse import csr_array

from gpu_mte.arrays import Array
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.cells import Cells
from gpu_mte.metrics.formulas import divide

FEWEST_GROUPS = 20
FEWEST_GROUPS_IN_CLASS = 5


class Units:
    """Independent rows. `codes` are the distinct cells' true classes, then their predicted ones."""

    row_weight = 1.0
    """The weight that stands for one row."""

    def __init__(self, codes: list[Array], counts: Array) -> None:
        self.codes, self.counts = codes, counts
        self.cost = len(counts)
        """The numbers that one resample touches."""

    def check(self, emphasis: Array | None, side: int) -> None:
        """Refuse, or warn of, too few units. See `Groups` for the arguments."""
        if (total := self.counts.sum()) < 2:
            raise ValueError(
                f"An interval needs at least 2 rows, and the weights add up to {total:g}. A weight of w counts "
                "as w rows, so scale the weights to the effective number of rows."
            )

    def draw(self, rng: np.random.Generator, n_resamples: int) -> Array:
        """Shape (cells, resamples): the sum of an exponential weight for each unit."""
        return rng.standard_gamma(self.counts[:, None], size=(len(self.counts), n_resamples))

    def worth(self, n_classes: int, side: int) -> Array:
        """For each class, how many rows tell as much as one independent row does."""
        return np.ones(n_classes)

    def stretch(self, rng: np.random.Generator, n_resamples: int, emphasis: Array | None, side: int) -> Array | None:
        """For each resample, a factor for its distance from the centre; None leaves the draws as they are."""
        return None


class Groups(Units):
    """Rows that depend on each other within a group, such as those of one user.

    In the methods, `side` is the column of `codes` that gives a row its class, and `emphasis` is each class's
    share of the score. None means that every row counts alike, and a column vector that each class has its own score.
    """

    def __init__(self, cells: Cells) -> None:
        assert cells.groups is not None
        self._cells, self._n_groups = cells, len(cells.groups)
        is_first = np.append(True, np.any([codes[1:] != codes[:-1] for codes in cells.codes], axis=0))
        starts = np.append(np.flatnonzero(is_first), len(is_first))
        self._members = csr_array((cells.counts, cells.group_codes, starts), shape=(len(starts) - 1, self._n_groups))
        super().__init__([codes[is_first] for codes in cells.codes], self._members.sum(axis=1))
        self.cost = max(self._n_groups, len(self.counts), len(cells.counts) // 4)
        self.row_weight = min(1.0, cells.total / cells.n_rows)  # Weights above 1 may be counts; those below cannot.

    def check(self, emphasis: Array | None, side: int) -> None:
        sizes = self._members.sum(axis=0) / self._cells.total
        if (n_groups := np.count_nonzero(sizes)) < 2:
            raise ValueError(
                "groups has only one group, and an interval needs at least 2. Pass each row's user or day."
            )
        if (effective := 1 / (sizes**2).sum()) < FEWEST_GROUPS - 1e-6:
            worth = "" if round(effective) == n_groups else f", so unequal that they count as {effective:.0f}"
            warn(
                f"groups has too few groups: {n_groups:,}{worth}. With fewer than {FEWEST_GROUPS} the interval is "
                "wide and may not hold its level. Score more groups, or finer ones if those are independent.",
                DataWarning,
            )
        elif emphasis is not None:
            shares = self._shares(side, is_pooled=False)
            concentration = (shares * shares).sum(axis=1)[emphasis.ravel() > 0]
            if n_classes := np.count_nonzero(concentration * FEWEST_GROUPS_IN_CLASS > 1 + 1e-6):
                warn(
                    f"groups has too few groups for {n_classes:,} of the classes: their rows lie mostly in fewer than "
                    f"{FEWEST_GROUPS_IN_CLASS}, so the interval may not hold its level. Join the rare classes, or use "
                    "a weighted average.",
                    DataWarning,
                )

    def draw(self, rng: np.random.Generator, n_resamples: int) -> Array:
        return self._members @ rng.standard_exponential((self._n_groups, n_resamples))

    def worth(self, n_classes: int, side: int) -> Array:
        """The design effect: the variance of a class's hits, or two models' difference in them, over lone rows'."""
        cells = self._cells
        true, *predictions = cells.codes
        outcomes = (predictions[0] == true).astype(float) - (len(predictions) > 1 and predictions[1] == true)
        classes, weights = cells.codes[side], cells.counts / cells.total
        sizes = np.bincount(classes, weights, n_classes)
        residuals = outcomes - divide(np.bincount(classes, weights * outcomes, n_classes), sizes)[classes]
        by_group, rows = self._by_class(weights * residuals, classes), self._by_class(weights, classes)
        grouped, alone = (by_group * by_group).sum(axis=1), np.bincount(classes, weights * residuals**2, n_classes)
        # A class without errors borrows the others' effect, up to its rows in a group: the most that it can be.
        most = divide((rows * rows).sum(axis=1), sizes)
        borrowed = np.minimum(most, grouped.sum() / alone.sum() if alone.any() else np.inf)
        effects = np.where(alone > 0, divide(grouped, alone), borrowed) * cells.total
        # Two models share the effect: in full it would hold their false alarms to half the level.
        return np.maximum(effects / len(predictions), self.row_weight)

    def stretch(self, rng: np.random.Generator, n_resamples: int, emphasis: Array | None, side: int) -> Array | None:
        """Few groups make the draws too narrow twice over, as they do the variance of a small sample.

        The score leans toward each group by its share h, so the group's part in the variance is divided by
        (1 - h)**2, as in the jackknife. And the variance is itself uncertain, so the draws become Student's, with
        Satterthwaite's degrees of freedom. Neither applies to a group of one row, whose variance is the binomial one.
        """
        shares = self._shares(side, is_pooled=emphasis is None).tocoo()
        (classes, groups), h = shares.coords, shares.data
        totals = [self._cells.total] if emphasis is None else np.bincount(self.codes[side], self.counts)
        is_shared = (1 - self.row_weight / (h * np.take(totals, classes))).clip(0, 1)
        is_per_class = emphasis is not None and emphasis.ndim == 2
        variances = h**2 if emphasis is None or is_per_class else (h * emphasis[classes]) ** 2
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

    def _shares(self, side: int, is_pooled: bool) -> Array:
        """Shape (classes, groups), sparse: each group's share of the class. Pooled, all rows are of class 0."""
        classes = self._cells.codes[side] * (not is_pooled)
        return self._by_class(self._cells.counts / np.bincount(classes, self._cells.counts)[classes], classes)


def units_of(cells: Cells) -> Units:
    return Units(cells.codes, cells.counts) if cells.groups is None else Groups(cells)
