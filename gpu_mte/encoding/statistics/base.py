"""The three kinds of statistic: of the target, derived from another statistic, and of the key alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.portable import parents_prior
from gpu_mte.backends.protocol import Backend, Parent
from gpu_mte.encoding.accumulators.summary import Accumulator, divide
from gpu_mte.encoding.statistics.evidence import Activity, Baseline, Evidence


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
