"""Ranges of a number as categories."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Backend
from gpu_mte.data.column import EMPTY, FLOAT, Column, as_floats
from gpu_mte.encoding.keys.base import MAX_CALIBRATION_ROWS, Calibration, SingleKey
from gpu_mte.errors import quote


@dataclass(frozen=True)
class Bins(SingleKey):
    """A key that puts numbers into bins. Its output is named like `price_bin`, or `price_bin8` beside another binning.

    Parameters
    ----------
    column : name or position
    bins : int or list of numbers
        A count of quantile bins, which are learned without the target, or the rising inner edges. Bins are
        closed on the left, and the outer two are unbounded. Each goes by its lower edge in `categories_`.
    """

    bins: Any

    kind = "bins"

    def __post_init__(self) -> None:
        bins = self.bins
        if isinstance(bins, Integral) and not isinstance(bins, bool) and 2 <= int(bins) <= MAX_CALIBRATION_ROWS:
            object.__setattr__(self, "bins", int(bins))
            return
        edges = list(bins) if np.ndim(bins) == 1 or isinstance(bins, list) else []
        are_finite = all(isinstance(edge, Real) and math.isfinite(edge) for edge in edges)
        if not edges or not are_finite or any(float(low) >= float(high) for low, high in pairwise(edges)):
            raise ValueError(
                f"The bins of column {self.column!r} must be a count from 2 to {MAX_CALIBRATION_ROWS:,}, or a list "
                f"of finite inner edges that rise, such as [10, 100], got {quote(bins)}."
            )
        object.__setattr__(self, "bins", tuple(map(float, edges)))

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return f"{labels[self.column]}_bin{labels.get(self, '')}"

    @property
    def detail(self) -> str:
        """For its name, where another binning of the column would have the same one."""
        return str(self.bins) if self.samples_rows else "".join(f"_{edge:g}" for edge in self.bins)

    @property
    def samples_rows(self) -> bool:
        return isinstance(self.bins, int)

    def calibrate(self, sample: Column, backend: Backend) -> Calibration:
        """The inner edges."""
        if not self.samples_rows:
            return tuple(self.bins)
        xp, values = backend.xp, as_floats(sample, backend)
        is_finite = xp.isfinite(values)
        values = xp.sort(values[is_finite if sample.missing is None else is_finite & ~backend.asarray(sample.missing)])
        if not len(values):
            return ()
        edges, repeats = np.unique(_quantiles(values, np.arange(self.bins) / self.bins), return_counts=True)
        # A value that fills a bin, as zero often does, gets one to itself: its spare edge goes to the next value.
        following = xp.searchsorted(values, backend.asarray(edges[repeats > 1]), side="right")
        return tuple(np.union1d(edges[1:], to_host(values[following[following < len(values)]])).tolist())

    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Column:
        if column.type == EMPTY:
            return column
        values, lower_edges = as_floats(column, backend), backend.asarray(np.array([-math.inf, *calibration]))
        if backend.on_device or not 0 < len(calibration) <= 32:
            positions = backend.xp.searchsorted(lower_edges[1:], values, side="right")
        else:  # A binary search mispredicts its branches.
            positions = sum((values >= edge).view("uint8") for edge in calibration)
        return Column(column.name, FLOAT, lower_edges, column.missing, positions)

    def categorise_one(self, value: Any, calibration: Calibration) -> Any:
        if type(value) not in (float, int, np.float64, np.int64):
            return NotImplemented
        position = bisect_right(calibration, float(value))
        return calibration[position - 1] if position else -math.inf


def _quantiles(ordered: Array, shares: Array) -> Array:
    """`np.quantile`, to the last bit, for which only the two neighbours of each come to the host."""
    places = (len(ordered) - 1) * shares
    below = places.astype("int64")
    neighbours = namespace(ordered).asarray(np.stack([below, np.minimum(below + 1, len(ordered) - 1)]))
    (low, high), part = to_host(ordered.take(neighbours)), places - below
    return np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))
