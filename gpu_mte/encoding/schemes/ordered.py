"""What the schemes share that put the rows in an order, and give each row sums of its own."""

from abc import abstractmethod
from dataclasses import dataclass

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends import Response
from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import Evidence
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.schemes.base import Scheme, TargetRows
from gpu_mte.sharing import cached_property


@dataclass(frozen=True)
class Order:
    rows: Array | None = None
    """The input rows, first to last. None if they are in order already."""

    @cached_property
    def positions(self) -> Array | None:
        """Where each input row stands in the order."""
        if self.rows is None:
            return None
        xp = namespace(self.rows)
        positions = xp.empty(len(self.rows), dtype="int32")
        positions[self.rows] = xp.arange(len(self.rows), dtype="int32")
        return positions

    def arrange(self, values: Array | None) -> Array:
        return values if self.rows is None or values is None else values.take(self.rows, axis=0)

    def arrange_response(self, response: Response) -> Response:
        return Response(self.arrange(response.values), self.arrange(response.weights), response.n_classes)

    def restore(self, values: Array) -> Array:
        return values if self.positions is None else values.take(self.positions, axis=0)


class OrderedScheme(Scheme):
    """The abstract methods take and give rows in order."""

    row_copies = 4.0

    def __init__(self, batch: Batch, order: Order) -> None:
        super().__init__(batch)
        self.order = order
        self.ordered = {target: order.arrange_response(target.response) for target in self.targets}

    @abstractmethod
    def usable(self, target: TargetRows, codes: Array | None, size: int) -> Summary:
        """For each row, the summary of the rows that it may use."""

    @abstractmethod
    def strength(self, target: TargetRows, codes: Array, total: Summary) -> tuple[Array | None, Array | None]:
        """A table of strengths, and for each input row which of them it uses."""

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        total, ordered_codes = self.total(target, codes, size), self.order.arrange(codes)
        table, first_used = self.usable(target, ordered_codes, size), key.first_used_code(self.settings)
        if int(codes.min()) < first_used:
            table.clear(ordered_codes < first_used)
        strengths, chosen = self.strength(target, ordered_codes, total)
        table = table.map(lambda part: part[:, None])
        return Evidence(table, self.order.positions, chosen, self.baselines[target], strengths), total


def first_of_run(ordered: Array) -> Array | None:
    """For each sorted value the position of the first that equals it, or None if all differ."""
    xp = namespace(ordered)
    is_new = xp.ones(len(ordered), dtype=bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    if bool(is_new.all()):
        return None
    return xp.flatnonzero(is_new).take(is_new.cumsum(dtype="int32") - 1)
