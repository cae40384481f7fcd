"""From evidence to numbers."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.portable import parents_prior
from gpu_mte.backends.protocol import MAX_FOLDS, Backend, Parent, Response, Smoothing
from gpu_mte.encoding.accumulators import (
    SPREAD,
    Accumulator,
    Cells,
    Mergeable,
    Quantiles,
    Summary,
    Window,
    divide,
    squares,
)
from gpu_mte.encoding.evidence import STRONGEST_FOR_SHAPE, Activity, Baseline, Evidence


class Statistic:
    name: str
    """In `stats`, and at the end of its columns' names."""
    accumulators: tuple[Accumulator, ...] = ()
    """What it reads besides the weights and sums."""
    fades = True
    """Whether a list of half-lives gives a column for each. If not, it goes by the first."""
    needs_numbers = False
    """Whether a multiclass target is refused."""
    needs_shares = False
    """Whether a target outside 0 to 1 is refused."""

    @classmethod
    def called(cls, name: str, all_names: Sequence[str]) -> Self | None:
        """The statistic that `name` asks for, if it is of this class. `all_names` are asked for with it."""
        return cls() if name == cls.name else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistic) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def noise_scale(self, target_std: Array) -> Array:
        """How far it moves when the targets move by one standard deviation."""
        return target_std


class TargetStatistic(Statistic, ABC):
    """Gives a column for each target and class."""

    is_location = True
    """Whether it moves by as much as all targets do. Formulas see targets less their `shift`."""

    @abstractmethod
    def without_rows(self, baseline: Baseline) -> Array:
        """The value for an unknown key, with an entry for each of the baseline's."""

    @abstractmethod
    def formula(self, evidence: Evidence, toward: Array) -> Array:
        """(rows, width). A category without rows gets `toward`: `without_rows`, or the value of its parents."""

    def write(self, evidence: Evidence, parents: Sequence[Parent], backend: Backend, out: Array) -> None:
        """Fill `out`, (width, rows). Override this only with a faster way to the same numbers."""
        toward = parents_prior(parents).T if parents else evidence.baseline_rows(self.without_rows(evidence.baseline))
        out[...] = self.formula(evidence, toward).T


class DerivedStatistic(Statistic, ABC):
    """A function of another statistic's finished value."""

    source: TargetStatistic

    @abstractmethod
    def formula(self, values: Array) -> Array: ...


class KeyStatistic(Statistic, ABC):
    """Gives one column, or one for each half-life, whatever the targets."""

    reads: tuple[str, ...]
    """The fields of `Activity` that it needs."""
    for_unknown = 0.0
    is_as_read = False
    """Whether the formula returns its one field as it is, which can then be written straight to the output."""

    @abstractmethod
    def formula(self, activity: Activity) -> Array:
        """(rows,), or (half-lives, rows) if it fades."""


def shrink(total: Array, n: Array, toward: Array, strength: Array) -> Array:
    """The average of `n` rows that add up to `total`, and of `strength` rows that each hold `toward`."""
    return namespace(total).where(n > 0, divide(total + strength * toward, n + strength), toward)


def can_fuse(evidence: Evidence) -> bool:
    """Backends take folds as bytes, and know "auto" only as it is without a half-life."""
    if evidence.strength is None and evidence.baseline.fades:
        return False
    by_fold = (
        evidence.strength if evidence.strength is not None or evidence.baseline.by_row else evidence.baseline.prior
    )
    return evidence.folds is None or by_fold is None or len(by_fold) <= MAX_FOLDS


def smoothing(evidence: Evidence, parents: Sequence[Parent], without_rows: Array, strength: Array | None) -> Smoothing:
    baseline, table = evidence.baseline, evidence.table
    prior, by_row = (parents_prior(parents).T, True) if parents else (without_rows, baseline.by_row)
    request = Smoothing(
        table.sums, evidence.cells, evidence.folds, prior, by_row, strength, spread=table.parts.get(SPREAD)
    )
    return (
        request._replace(variance=baseline.variance, variance_by_row=baseline.by_row) if strength is None else request
    )


class Mean(TargetStatistic):
    name = "mean"

    def without_rows(self, baseline: Baseline) -> Array:
        return baseline.prior

    def formula(self, evidence: Evidence, toward: Array) -> Array:
        return shrink(evidence.rows.sums[:, 1:], evidence.rows.n, toward, evidence.row_strength)

    def write(self, evidence: Evidence, parents: Sequence[Parent], backend: Backend, out: Array) -> None:
        baseline, strength = evidence.baseline, evidence.strength
        table = (evidence.table.sums, evidence.cells, evidence.folds)
        if not can_fuse(evidence):
            super().write(evidence, parents, backend, out)
        elif strength is None:
            backend.smoothed_moments(smoothing(evidence, parents, baseline.prior, None), out)
        elif parents:
            backend.means_toward_parents(*table, parents, strength, out)
        else:
            backend.smoothed_means(*table, baseline.prior, baseline.by_row, strength, out)


class Count(KeyStatistic):
    name = "count"
    reads = ("count",)
    is_as_read = True
    fades = False

    def formula(self, activity: Activity) -> Array:
        return activity.count


class Frequency(KeyStatistic):
    name = "frequency"
    reads = ("count", "total")
    fades = False

    def formula(self, activity: Activity) -> Array:
        return divide(activity.count, activity.total)


class RecentCount(KeyStatistic):
    name = "recent_count"
    reads = ("recent",)
    is_as_read = True

    def formula(self, activity: Activity) -> Array:
        return activity.recent


class SinceLast(KeyStatistic):
    name = "since_last"
    reads = ("idle",)
    is_as_read = True
    fades = False
    for_unknown = float("nan")

    def formula(self, activity: Activity) -> Array:
        return activity.idle


class Std(TargetStatistic):
    name = "std"
    accumulators = (SPREAD,)
    is_location = False

    def without_rows(self, baseline: Baseline) -> Array:
        return baseline.where_known(_sample_variance(baseline.summary, baseline.target_type) ** 0.5, float("nan"))

    def formula(self, evidence: Evidence, toward: Array) -> Array:
        freedom = (evidence.rows.n - 1).clip(0.0, None)
        variance = _sample_variance(evidence.rows, evidence.baseline.target_type)
        return shrink(freedom * variance, freedom, toward**2, evidence.shape_strength) ** 0.5

    def write(self, evidence: Evidence, parents: Sequence[Parent], backend: Backend, out: Array) -> None:
        if not can_fuse(evidence):
            super().write(evidence, parents, backend, out)
            return
        strength = evidence.strength
        if strength is not None and evidence.baseline.smooth == "bayes":
            strength = strength.clip(None, STRONGEST_FOR_SHAPE)
        request = smoothing(evidence, parents, self.without_rows(evidence.baseline), strength)
        backend.smoothed_moments(request._replace(is_std=True), out)


def _sample_variance(summary: Summary, target_type: str) -> Array:
    """The divisor is n - 1, but at least n / 2: fractional weights can bring n - 1 as near to 0 as they like."""
    return divide(squares(summary, target_type), namespace(summary.n).maximum(summary.n - 1, summary.n / 2))


class Var(DerivedStatistic):
    name = "var"
    source = Std()

    def formula(self, values: Array) -> Array:
        return values**2

    def noise_scale(self, target_std: Array) -> Array:
        return 2 * target_std**2


class Lowest(Mergeable):
    name = "lowest"
    empty = math.inf
    fades = False
    holds_targets = True
    sign = 1.0

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return self.sign * backend.group_minima(*cells, self._candidates(response))[..., None]

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        minima = backend.running_minima(
            window.codes, window.size, self._candidates(response), window.before, window.readers
        )
        return self.sign * minima[:, None]

    def merge(self, a: Summary, b: Summary) -> Array:
        return self.sign * namespace(a.sums).minimum(self.sign * a.parts[self], self.sign * b.parts[self])

    def _candidates(self, response: Response) -> Array:
        values = self.sign * response.values
        return values if response.weights is None else namespace(values).where(response.weights > 0, values, math.inf)


class Highest(Lowest):
    """Minus the lowest of the negated targets."""

    name = "highest"
    empty = -math.inf
    sign = -1.0


class Min(TargetStatistic):
    name = "min"
    accumulators = (Lowest(),)
    needs_numbers = True
    fades = False

    def without_rows(self, baseline: Baseline) -> Array:
        return baseline.prior

    def formula(self, evidence: Evidence, toward: Array) -> Array:
        extremes = evidence.by_row(evidence.table.parts[self.accumulators[0]])
        return namespace(extremes).where(extremes == self.accumulators[0].empty, toward, extremes)


class Max(Min):
    name = "max"
    accumulators = (Highest(),)


LOGIT_CLIP = 1e-6


class Logit(DerivedStatistic):
    name = "logit"
    source = Mean()
    needs_shares = True

    def formula(self, values: Array) -> Array:
        xp = namespace(values)
        clipped = xp.minimum(xp.maximum(values, LOGIT_CLIP), 1 - LOGIT_CLIP)
        return xp.log(clipped / (1 - clipped))

    def noise_scale(self, target_std: Array) -> Array:
        """The logit's slope at the prior is one over the variance."""
        return divide(target_std, target_std**2)


class Quantile(TargetStatistic):
    name = "median"
    needs_numbers = True

    def __init__(self, name: str, levels: tuple[float, ...]) -> None:
        self.name, self.accumulators = name, (Quantiles(levels),)
        self._position = levels.index(_level(name))

    @classmethod
    def called(cls, name: str, all_names: Sequence[str]) -> Self | None:
        levels = tuple(level for other in all_names if (level := _level(other)) is not None)
        return None if _level(name) is None else cls(name, levels)

    def without_rows(self, baseline: Baseline) -> Array:
        return baseline.where_known(self._unsmoothed(baseline.summary), baseline.prior)

    def formula(self, evidence: Evidence, toward: Array) -> Array:
        rows = evidence.rows
        return shrink(rows.n * self._unsmoothed(rows), rows.n, toward, evidence.shape_strength)

    def _unsmoothed(self, summary: Summary) -> Array:
        return summary.parts[self.accumulators[0]][:, self._position, None]


def _level(name: str) -> float | None:
    if name == "median":
        return 0.5
    return float(name[1:]) if re.fullmatch(r"q(0?\.\d+|[01](\.0*)?)", name) else None


REGISTERED: dict[str, type[Statistic]] = {}


def register(*classes: type[Statistic]) -> None:
    for cls in classes:
        try:
            statistic = cls.called(cls.name, [cls.name])
            if isinstance(statistic, KeyStatistic):
                _try_on_one_row(statistic)
            else:
                _try_on_an_unknown_key(statistic)
        except KeyError as error:
            raise TypeError(f"{cls.__name__} reads {error}, so it must list that in its accumulators.") from error
        except (AttributeError, TypeError) as error:
            raise TypeError(f"The statistic {cls.__name__} is incomplete: {error}.") from error
        if REGISTERED.setdefault(cls.name, cls) is not cls:
            raise TypeError(f"There is a statistic called {cls.name!r} already. Give {cls.__name__} another name.")


def find_statistic(name: str, all_names: Sequence[str]) -> Statistic | None:
    return next(filter(None, (cls.called(name, all_names) for cls in REGISTERED.values())), None)


def _try_on_one_row(statistic: KeyStatistic) -> None:
    if statistic.formula(Activity(**{name: np.ones(1) for name in statistic.reads})) is None:
        raise TypeError("its formula needs a field of Activity that `reads` does not list")


def _try_on_an_unknown_key(statistic: Statistic | None) -> None:
    source = statistic.source if isinstance(statistic, DerivedStatistic) else statistic
    if not isinstance(source, TargetStatistic):
        raise TypeError("it is no TargetStatistic, DerivedStatistic or KeyStatistic")
    parts = {kind: np.full((1, 1, kind.width("continuous")), kind.empty) for kind in source.accumulators}
    table = Summary(np.zeros((1, 1, 2)), parts)
    baseline = Baseline(table.map(lambda part: part[0]), False, None, "continuous", 1.0)
    source.without_rows(baseline)
    toward = np.full((1, 1), 0.25)
    if not np.array_equal(source.formula(Evidence(table, None, None, baseline, np.ones((1, 1))), toward), toward):
        raise TypeError("its formula does not give `toward` to a category without rows")


register(Mean, Count, Frequency, RecentCount, SinceLast, Std, Var, Min, Max, Logit, Quantile)
