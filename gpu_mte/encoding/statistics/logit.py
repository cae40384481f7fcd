"""The logit of the smoothed mean."""

from gpu_mte.arrays import Array, namespace
from gpu_mte.encoding.accumulators.summary import divide
from gpu_mte.encoding.statistics.base import DerivedStatistic
from gpu_mte.encoding.statistics.mean import Mean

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
