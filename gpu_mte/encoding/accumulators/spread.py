"""The weighted squared distances of targets from their own cell's mean. A plain sum of squares would cancel."""

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.pooling import pooling_gain
from gpu_mte.backends.protocol import Backend, Decay, Response
from gpu_mte.encoding.accumulators.summary import Cells, Mergeable, Summary, Window


class Spread(Mergeable):
    name = "spread"

    def width(self, target_type: str) -> int:
        return int(target_type == "continuous")

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return backend.group_squares(cells.codes, cells.folds, response, sums.mean[..., 0])[..., None]

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        """Each row adds what pooling it with the rows before it adds, and these gains are simply summed."""
        codes, size, before, decay, readers = window
        earlier = sums
        if before is not None or decay is not None:
            on_joining = None if decay is None else Decay(decay.added, decay.added)
            earlier = Summary(backend.running_sums(codes, size, response, None, on_joining))
        weights = backend.xp.ones(len(response.values)) if response.weights is None else response.weights
        own = Summary(backend.xp.stack([weights, weights * response.values], axis=1))
        return backend.running_sums(codes, size, Response(_gain(earlier, own)[:, 0]), before, decay, readers)[:, 1:]

    def merge(self, a: Summary, b: Summary) -> Array:
        return a.parts[self] + b.parts[self] + _gain(a, b)

    def without_each_fold(self, own: Summary, backend: Backend) -> tuple[Array, Array]:
        return own.parts[self], backend.pool_other_folds(own.sums, own.parts[self][..., 0])[:, None, None]


SPREAD = Spread()


def squares(summary: Summary, target_type: str) -> Array:
    """The spread. For the zeros and ones of a class it follows from the sums."""
    if target_type == "continuous":
        return summary.parts[SPREAD]
    return namespace(summary.sums).maximum(summary.sums[..., 1:] * (1 - summary.mean), 0.0)


def _gain(a: Summary, b: Summary) -> Array:
    return pooling_gain(a.n, a.sums[..., 1:], b.n, b.sums[..., 1:])
