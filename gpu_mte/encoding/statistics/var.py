"""The variance, as the square of the smoothed standard deviation."""

from gpu_mte.arrays import Array
from gpu_mte.encoding.statistics.base import DerivedStatistic
from gpu_mte.encoding.statistics.std import Std


class Var(DerivedStatistic):
    name = "var"
    source = Std()

    def formula(self, values: Array) -> Array:
        return values**2

    def noise_scale(self, target_std: Array) -> Array:
        return 2 * target_std**2
