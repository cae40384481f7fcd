"""Weighted quantiles per category. With whole weights they equal `numpy.quantile` over repeated rows."""

from dataclasses import dataclass

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import Backend, Response, Window
from gpu_mte.backends.quantiles import group_quantiles
from gpu_mte.encoding.accumulators.summary import Cells, Summary, Unmergeable


@dataclass(frozen=True)
class Quantiles(Unmergeable):
    """All levels together, so that one sort serves them."""

    levels: tuple[float, ...]

    name = "quantiles"
    holds_targets = True

    def width(self, target_type: str) -> int:
        return len(self.levels)

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return group_quantiles(cells.codes, cells.size, response.values, [response.weights], self.levels)

    def of_other_folds(self, cells: Cells, response: Response, backend: Backend) -> tuple[Array, Array]:
        weights = 1.0 if response.weights is None else response.weights
        # No row is in the fold past the last, so leaving that one out gives the total.
        weightings = ((cells.folds != fold) * weights for fold in range(cells.n_folds + 1))
        quantiles = group_quantiles(cells.codes, cells.size, response.values, weightings, self.levels)
        return quantiles[:, :-1].copy(), quantiles[:, -1:].copy()

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        return backend.running_quantiles(window, None, response, self.levels)

    def of_both_sides(self, window: Window, after: Array, response: Response, backend: Backend) -> Array:
        return backend.running_quantiles(window, after, response, self.levels)
