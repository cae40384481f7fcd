"""The smoothed mean."""

from collections.abc import Sequence

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend, Parent
from gpu_mte.encoding.statistics.base import TargetStatistic, shrink
from gpu_mte.encoding.statistics.evidence import Baseline, Evidence
from gpu_mte.encoding.statistics.fused import can_fuse, smoothing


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
