"""How busy a key has been of late, and how long ago it last occurred."""

from gpu_mte.arrays import Array
from gpu_mte.encoding.statistics.base import KeyStatistic
from gpu_mte.encoding.statistics.evidence import Activity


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
