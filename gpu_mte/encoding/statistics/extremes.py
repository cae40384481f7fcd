"""The smallest and the largest target. They are not smoothed, and do not fade."""

import math

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import Backend, Response
from gpu_mte.encoding.accumulators.summary import Cells, Mergeable, Summary, Window
from gpu_mte.encoding.statistics.base import TargetStatistic
from gpu_mte.encoding.statistics.evidence import Baseline, Evidence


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
