"""The median, and quantiles such as "q0.9"."""

import re
from collections.abc import Sequence
from typing import Self

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators.quantiles import Quantiles
from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.statistics.base import TargetStatistic, shrink
from gpu_mte.encoding.statistics.evidence import Baseline, Evidence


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
