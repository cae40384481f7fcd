"""`Expanding()` without time: earlier rows in a random order, with the prior and strength of all rows."""

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators import Summary, Window, summarise_windows
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.schemes.folds import random_order
from gpu_mte.encoding.schemes.ordered import Order, OrderedScheme


class ShuffledScheme(OrderedScheme):
    def __init__(self, batch: Batch) -> None:
        if batch.backend.name != "numpy":
            self.row_copies = 1.0  # A compiled loop needs no sorted copies, and the baseline is one for all rows.
        super().__init__(batch, Order(random_order(batch.n_rows, batch.options.seed, batch.backend)))
        self.baselines = {
            target: self.baseline(target, overall.map(lambda part: part[0]), by_row=False)
            for target, overall in self.overall.items()
        }

    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        return summarise_windows(
            Window(codes, size, None), self.ordered[target], target.accumulators(codes), self.backend
        )

    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, None]:
        return target.strength([(total, self.overall[target])], 1), None
