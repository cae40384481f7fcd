"""The weight of a key's rows, and its share of all."""

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators.summary import divide
from gpu_mte.encoding.statistics.base import KeyStatistic
from gpu_mte.encoding.statistics.evidence import Activity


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
