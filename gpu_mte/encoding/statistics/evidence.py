"""What a row may know. A scheme or a fitted state supplies it, and a statistic turns it into a number."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_mte.arrays import Array, namespace
from gpu_mte.encoding.accumulators.spread import squares
from gpu_mte.encoding.accumulators.summary import Summary, divide
from gpu_mte.sharing import cached_property

STRONGEST_FOR_SHAPE = 10.0
FADED_AWAY = 1e-8
"""With a half-life, "auto" gives the prior to a category of less weight than this, whose variance is rounding error."""


@dataclass(frozen=True)
class Baseline:
    """What all the usable rows say of a target, whatever their key: one entry per fold, or one per row."""

    summary: Summary
    by_row: bool
    fixed_prior: Array | None
    target_type: str
    smooth: float | str
    fades: bool = False

    @cached_property
    def prior(self) -> Array:
        if self.fixed_prior is not None:
            return namespace(self.summary.sums).zeros(self.summary.sums[..., 1:].shape) + self.fixed_prior
        return self.where_known(self.summary.mean, float("nan"))

    @cached_property
    def variance(self) -> Array:
        return divide(squares(self.summary, self.target_type), self.summary.n)

    def where_known(self, values: Array, otherwise: Array) -> Array:
        return namespace(values).where(self.summary.n > 0, values, otherwise)


@dataclass(frozen=True)
class Evidence:
    """What each row may know about one target through one key."""

    table: Summary
    """(cells, folds), where a fold axis of length 1 serves every fold."""
    cells: Array | None
    """Each row's cell; None means its own number."""
    folds: Array | None
    baseline: Baseline
    strength: Array | None
    """(folds, width), or None for `smooth="auto"`."""

    def at(self, cells: Array | None, folds: Array | None = None) -> "Evidence":
        """The same tables, read by other rows."""
        return replace(self, cells=cells, folds=folds)

    @cached_property
    def rows(self) -> Summary:
        """Each row's own cell."""
        return self.table.map(self.by_row)

    @cached_property
    def is_known(self) -> Array:
        """(1, rows): whether a row's category has any weight that it may use."""
        if self.cells is not None and len(self.table.sums) > len(self.cells):
            return self.rows.n.T > 0
        return self.by_row(self.table.n > 0).T

    def by_row(self, table: Array) -> Array:
        """Each row's entry of a (cells, folds, any) array."""
        flat, n_folds = table.reshape(-1, table.shape[-1]), table.shape[1]
        if self.cells is None:
            return flat
        return flat.take(self.cells if n_folds == 1 else self.cells.astype("int64") * n_folds + self.folds, axis=0)

    def baseline_rows(self, values: Array) -> Array:
        """One of the baseline's arrays, in a shape that broadcasts against rows."""
        return values if self.baseline.by_row else self._by_fold(values)

    @cached_property
    def row_strength(self) -> Array:
        if self.strength is not None:
            return self._by_fold(self.strength)
        own_variance = divide(squares(self.rows, self.baseline.target_type), self.rows.n)
        strength = divide(own_variance, self.baseline_rows(self.baseline.variance))
        return strength + FADED_AWAY**2 / self.rows.n.clip(1e-100, None) if self.baseline.fades else strength

    @property
    def shape_strength(self) -> Array:
        """For spreads and quantiles, which can differ where the means that "bayes" goes by do not."""
        strength = self.row_strength
        return strength.clip(None, STRONGEST_FOR_SHAPE) if self.baseline.smooth == "bayes" else strength

    def _by_fold(self, values: Array) -> Array:
        return values if self.folds is None or len(values) == 1 else values.take(self.folds, axis=0)


class Activity(NamedTuple):
    """What each row may know about how often its key occurs, targets aside. What no statistic reads may be None."""

    count: Array = None
    """The weight of the key's rows."""
    total: Array = None
    """That of all rows."""
    recent: Array = None
    """(half-lives, rows): `count`, faded."""
    idle: Array = None
    """The time since the key's latest row, in seconds for datetimes, or NaN."""
