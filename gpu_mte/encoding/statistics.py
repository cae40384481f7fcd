"""The statistics that `stats` can name. Each is one declaration in `STATISTICS`, and serves every runtime.

A formula is written in array operations, and is given either arrays or the terms of `runtimes/trace.py`.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Backend, Parent, Smoothing
from gpu_mte.encoding.accumulators import HIGHEST, LOWEST, SPREAD, Accumulator, Quantiles, Summary, divide, squares
from gpu_mte.encoding.evidence import STRONGEST_FOR_SPREADS, Activity, Baseline, Evidence

LOGIT_CLIP = 1e-6


@dataclass(frozen=True, eq=False)
class Statistic:
    name: str
    """In `stats`, and at the end of its columns' names."""
    accumulators: tuple[Accumulator, ...] = field(default=(), kw_only=True)
    """What it reads besides the weights and sums."""
    by_half_life: bool = field(default=True, kw_only=True)
    """Whether a list of half-lives gives a column for each. If not, it goes by the first."""
    needs_numbers: bool = field(default=False, kw_only=True)
    """Whether a multiclass target is refused."""
    needs_shares: bool = field(default=False, kw_only=True)
    """Whether a target outside 0 to 1 is refused."""
    noise_scale: Callable[[Array], Array] = field(default=lambda target_std: target_std, kw_only=True)
    """How far it moves when the targets move by one standard deviation."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistic) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True, eq=False)
class TargetStatistic(Statistic):
    """Gives a column for each target and class."""

    formula: Callable[[Evidence, Array], Array]
    """(rows, width), given what to shrink toward. A category without rows must get just that."""
    without_rows: Callable[[Baseline], Array] = attrgetter("prior")
    """What a key without parents shrinks toward."""
    is_location: bool = True
    """Whether it moves by as much as all targets do. Formulas see targets less their `shift`."""
    kernel: Callable[[Evidence, Sequence[Parent], Backend, Array], None] | None = None
    """A faster way to the formula's numbers, which fills a (width, rows) array."""


@dataclass(frozen=True, eq=False)
class DerivedStatistic(Statistic):
    """A function of another statistic's finished value."""

    source: TargetStatistic
    formula: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class KeyStatistic(Statistic):
    """Involves no target. Gives one column, or one for each half-life if `by_half_life`."""

    reads: tuple[str, ...]
    """The fields of `Activity` that it needs."""
    combine: Callable[..., Array] | None = None
    """A function of those fields. None takes the only one as it is."""
    for_unknown: float = 0.0

    def formula(self, activity: Activity) -> Array:
        fields = [getattr(activity, name) for name in self.reads]
        return fields[0] if self.combine is None else self.combine(*fields)


def shrink(total: Array, n: Array, toward: Array, strength: Array) -> Array:
    """The average of `n` rows that add up to `total`, and of `strength` rows that each hold `toward`."""
    return namespace(total).where(n > 0, divide(total + strength * toward, n + strength), toward)


def _mean(evidence: Evidence, toward: Array) -> Array:
    return shrink(evidence.rows.sums[:, 1:], evidence.rows.n, toward, evidence.row_strength)


def _std(evidence: Evidence, toward: Array) -> Array:
    """Variances are smoothed, each counting for its degrees of freedom."""
    freedom = (evidence.rows.n - 1).clip(0.0, None)
    variance = _sample_variance(evidence.rows, evidence.baseline.target_type)
    return namespace(variance).sqrt(shrink(freedom * variance, freedom, toward * toward, evidence.spread_strength))


def _overall_std(baseline: Baseline) -> Array:
    variance = _sample_variance(baseline.summary, baseline.target_type)
    return baseline.where_known(namespace(variance).sqrt(variance), math.nan)


def _sample_variance(summary: Summary, target_type: str) -> Array:
    """The divisor is n - 1, but at least n / 2: fractional weights can bring n - 1 as near to 0 as they like."""
    return divide(squares(summary, target_type), namespace(summary.n).maximum(summary.n - 1, summary.n / 2))


def _extreme(kept: Accumulator, evidence: Evidence, toward: Array) -> Array:
    """It is not smoothed."""
    extremes = evidence.by_row(evidence.table.parts[kept])
    return namespace(extremes).where(extremes == kept.empty, toward, extremes)


def _logit(means: Array) -> Array:
    clipped = means.clip(LOGIT_CLIP, 1 - LOGIT_CLIP)
    return namespace(means).log(clipped / (1 - clipped))


def _mean_kernel(evidence: Evidence, parents: Sequence[Parent], backend: Backend, out: Array) -> None:
    backend.smooth(_smoothing(evidence, parents, evidence.baseline.prior, evidence.strength), out)


def _std_kernel(evidence: Evidence, parents: Sequence[Parent], backend: Backend, out: Array) -> None:
    strength = evidence.strength
    if strength is not None and evidence.baseline.smooth == "bayes":
        strength = strength.clip(None, STRONGEST_FOR_SPREADS)
    request = _smoothing(evidence, parents, _overall_std(evidence.baseline), strength)
    backend.smooth(request._replace(is_std=True), out)


def _smoothing(evidence: Evidence, parents: Sequence[Parent], without_rows: Array, strength: Array | None) -> Smoothing:
    baseline, table, is_auto = evidence.baseline, evidence.table, strength is None
    rows, factor = (evidence.cells, evidence.folds), baseline.variance if is_auto else strength
    return Smoothing(
        table.sums, *rows, without_rows, baseline.by_row, factor, parents, is_auto, table.parts.get(SPREAD)
    )


MEAN = TargetStatistic("mean", _mean, kernel=_mean_kernel)
STD = TargetStatistic("std", _std, _overall_std, is_location=False, accumulators=(SPREAD,), kernel=_std_kernel)

STATISTICS: dict[str, Statistic] = {
    statistic.name: statistic
    for statistic in (
        MEAN,
        KeyStatistic("count", ("count",), by_half_life=False),
        KeyStatistic("frequency", ("count", "total"), divide, by_half_life=False),
        KeyStatistic("recent_count", ("recent",)),
        KeyStatistic("since_last", ("idle",), for_unknown=math.nan, by_half_life=False),
        STD,
        DerivedStatistic("var", STD, lambda std: std * std, noise_scale=lambda std: 2 * std**2),
        TargetStatistic(
            "min", partial(_extreme, LOWEST), accumulators=(LOWEST,), by_half_life=False, needs_numbers=True
        ),
        TargetStatistic(
            "max", partial(_extreme, HIGHEST), accumulators=(HIGHEST,), by_half_life=False, needs_numbers=True
        ),
        # The logit's slope at the prior is one over the variance.
        DerivedStatistic("logit", MEAN, _logit, needs_shares=True, noise_scale=lambda std: divide(std, std**2)),
    )
}


def find_statistic(name: str, all_names: Sequence[str]) -> Statistic | None:
    """One of `STATISTICS`, "median", or a quantile such as "q0.9". The quantiles among `all_names` share one sort."""
    if (level := _level(name)) is None:
        return STATISTICS.get(name)
    kept = Quantiles(tuple(own for other in all_names if (own := _level(other)) is not None))

    def unsmoothed(summary: Summary) -> Array:
        return summary.parts[kept][:, kept.levels.index(level)][:, None]

    def formula(evidence: Evidence, toward: Array) -> Array:
        return shrink(evidence.rows.n * unsmoothed(evidence.rows), evidence.rows.n, toward, evidence.spread_strength)

    def without_rows(baseline: Baseline) -> Array:
        return baseline.where_known(unsmoothed(baseline.summary), baseline.prior)

    return TargetStatistic(name, formula, without_rows, accumulators=(kept,), needs_numbers=True)


def _level(name: str) -> float | None:
    if name == "median":
        return 0.5
    return float(name[1:]) if re.fullmatch(r"q(0?\.\d+|[01](\.0*)?)", name) else None
