"""The fused way to each row's past, for the usual job in time: no weights, and labels that fall due in order.

A *stop* is a number of rows from the first in time. Sums at a stop are weighed as of the last row before it, and `rate`
is in half-lives per tick. Of a list of stops, the last is for the fitted state and the others are for strengths.
"""

from typing import NamedTuple, Protocol

from gpu_mte.arrays import Array
from gpu_mte.backends.types import Response


class OverallPast(NamedTuple):
    """Of all rows as one category."""

    priors: Array
    """(rows, width), in input order: the mean of the labels that each row may use, or NaN."""
    phases: Array
    """uint8, in input order: how many of the strengths' stops each row may use."""
    sums: Array
    """(stops, 1 + width)."""
    squares: Array | None
    """(stops, 1): squared distances from the mean, if the labels are floats."""


class KeyPast(NamedTuple):
    sums: Array
    """(rows, 1, 1 + width), in input order: what each row may use."""
    profile: Array
    """The `size_profile` at each of the strengths' stops."""
    totals: Array
    """(size, 1, 1 + width), at the last stop."""
    counts: Array
    """(size,): the number of rows at the last stop."""


class Past(Protocol):
    rows: Array | None
    """The input rows in order of time, or None if they are in order."""
    ticks: Array
    """In that order, as are `n_usable` and all `labels`."""
    n_usable: Array
    """For each row, how many are earlier than it, and at least the delay earlier."""

    def overall(self, labels: Response, rate: float, stops: list[int]) -> OverallPast: ...

    def by_key(
        self, codes: Array, size: int, labels: Response, rate: float, stops: list[int], centres: Array, margin: float
    ) -> KeyPast:
        """`codes` are in input order. Sums are multiplied by `margin` before they are profiled about `centres`."""
