"""The standard deviation. Variances are smoothed, each counting for its degrees of freedom."""

from collections.abc import Sequence

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import Backend, Parent
from gpu_mte.encoding.accumulators.spread import SPREAD, squares
from gpu_mte.encoding.accumulators.summary import Summary, divide
from gpu_mte.encoding.statistics.base import TargetStatistic, shrink
from gpu_mte.encoding.statistics.evidence import STRONGEST_FOR_SHAPE, Baseline, Evidence
from gpu_mte.encoding.statistics.fused import can_fuse, smoothing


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
