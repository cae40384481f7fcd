"""The formulas that turn the sums a row may use into its encodings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import MAX_FOLDS, Backend
from gpu_mte.encoding.settings import Settings, quantile_level
from gpu_mte.encoding.summary import Summary, divide

LOGIT_CLIP = 1e-6

STRONGEST_FOR_SHAPE = 10.0
"""The "bayes" strength measures how much *means* differ. Spreads and quantiles can differ when means do not."""


@dataclass(frozen=True)
class Baseline:
    """What all the usable rows say of a target, whatever their key: one entry per fold, or one per row."""

    summary: Summary
    by_row: bool
    fixed_prior: Array | None

    @cached_property
    def prior(self) -> Array:
        xp = namespace(self.summary.sums)
        if self.fixed_prior is not None:
            return xp.zeros(self.summary.sums[..., 1:].shape) + self.fixed_prior
        return self._or_nan(self.summary.mean)

    @cached_property
    def variance(self) -> Array:
        return divide(self.summary.squares, self.summary.n)

    @cached_property
    def std(self) -> Array:
        return self._or_nan(_sample_variance(self.summary) ** 0.5)

    def quantile(self, position: int) -> Array:
        assert self.summary.quantiles is not None
        return namespace(self.prior).where(self.summary.n > 0, self.summary.quantiles[:, position, None], self.prior)

    def _or_nan(self, values: Array) -> Array:
        return namespace(values).where(self.summary.n > 0, values, float("nan"))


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
        variance = self.baseline_rows(self.baseline.variance)
        return divide(divide(self.rows.squares, self.rows.n), variance)

    def _by_fold(self, values: Array) -> Array:
        return values if self.folds is None or len(values) == 1 else values.take(self.folds, axis=0)


class Parent(NamedTuple):
    """A column's encodings, (width, rows), and for each row whether its category has any rows to go by."""

    values: Array
    is_known: Array


def parents_prior(parents: Sequence[Parent]) -> Array:
    """What a cross shrinks toward: the average of its known columns. If none is known, all hold the prior."""
    first, *others = parents
    total = first.values + others[0].values
    n_known = first.is_known.astype("uint8" if len(parents) < 256 else "int32") + others[0].is_known
    for parent in others[1:]:
        total += parent.values
        n_known += parent.is_known
    total /= len(parents)
    xp = namespace(total)
    partly = xp.flatnonzero(((n_known > 0) & (n_known < len(parents))).any(axis=0))
    known_total = sum(xp.where(parent.is_known[:, partly], parent.values[:, partly], 0.0) for parent in parents)
    total[:, partly] = xp.where(n_known[:, partly] > 0, divide(known_total, n_known[:, partly]), total[:, partly])
    return total


def write_statistic(
    stat: str, evidence: Evidence, toward: Array | None, settings: Settings, backend: Backend, out: Array
) -> None:
    """Fill `out`, (width, rows), with a smoothed statistic of the shifted target.

    `toward`, (rows, width), replaces the baseline as what small categories shrink to.
    """
    baseline = evidence.baseline
    if stat == "mean" and evidence.strength is not None and len(evidence.strength) <= MAX_FOLDS:
        prior, by_row = (baseline.prior, baseline.by_row) if toward is None else (toward, True)
        backend.smoothed_means(
            evidence.table.sums, evidence.cells, evidence.folds, prior, by_row, evidence.strength, out
        )
        return

    def or_baseline(values: Array) -> Array:
        return evidence.baseline_rows(values) if toward is None else toward

    rows, strength = evidence.rows, evidence.row_strength
    if stat == "mean":
        out[...] = _shrink(rows.sums[:, 1:], rows.n, or_baseline(baseline.prior), strength).T
        return
    if settings.smooth == "bayes":
        strength = backend.xp.minimum(strength, STRONGEST_FOR_SHAPE)
    if stat == "std":
        freedom = backend.xp.maximum(rows.n - 1, 0.0)
        variance = _shrink(freedom * _sample_variance(rows), freedom, or_baseline(baseline.std) ** 2, strength)
        out[...] = (variance**0.5).T
        return
    assert rows.quantiles is not None
    position = settings.quantiles.index(quantile_level(stat))
    own = rows.quantiles[:, position, None]
    out[...] = _shrink(rows.n * own, rows.n, or_baseline(baseline.quantile(position)), strength).T


def logit(mean: Array) -> Array:
    clipped = mean.astype("float64").clip(LOGIT_CLIP, 1 - LOGIT_CLIP)
    return namespace(mean).log(clipped / (1 - clipped))


def _sample_variance(summary: Summary) -> Array:
    """The divisor is n - 1, but at least n / 2: fractional weights can bring n - 1 as near to 0 as they like."""
    return divide(summary.squares, namespace(summary.n).maximum(summary.n - 1, summary.n / 2))


def _shrink(total: Array, n: Array, toward: Array, strength: Array) -> Array:
    return namespace(total).where(n > 0, divide(total + strength * toward, n + strength), toward)
