"""The smoothed mean."""

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import MAX_FOLDS, Backend
from gpu_mte.encoding.statistics.base import TargetStatistic, shrink
from gpu_mte.encoding.statistics.evidence import Baseline, Evidence


class Mean(TargetStatistic):
    name = "mean"

    def without_rows(self, baseline: Baseline) -> Array:
        return baseline.prior

    def formula(self, evidence: Evidence, toward: Array) -> Array:
        return shrink(evidence.rows.sums[:, 1:], evidence.rows.n, toward, evidence.row_strength)

    def write(self, evidence: Evidence, from_parents: Array | None, backend: Backend, out: Array) -> None:
        baseline, strength = evidence.baseline, evidence.strength
        if strength is None or len(strength) > MAX_FOLDS:
            super().write(evidence, from_parents, backend, out)
            return
        prior, by_row = (baseline.prior, baseline.by_row) if from_parents is None else (from_parents, True)
        backend.smoothed_means(evidence.table.sums, evidence.cells, evidence.folds, prior, by_row, strength, out)
