"""What kernels take and return."""

from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

from gpu_mte.arrays import Array, Values

UNKNOWN = 0
"""The code of a key that is not in the vocabulary."""
MISSING = 1
"""The code of a missing key."""
FIRST = 2
"""The code of a vocabulary's first value."""
MAX_FOLDS = 64
"""The longest fold axis of a table of sums."""
# A category's size bin is the exponent and top five mantissa bits of its float64 weight, rounded:
# whole sizes up to 64 have a bin each, and the others share one with sizes within 3%.
SIZE_BINS = 2048
SIZE_BIN_SHIFT = 47
SIZE_BIN_ZERO = (1023 - 16) << 5
Item = TypeVar("Item")
Result = TypeVar("Result")

may_compile = ContextVar("may_compile", default=True)
"""`auto` turns this off to ask for a compiled loop without waiting for the compiler."""


class NotCompiledError(Exception):
    """A loop is neither in memory nor on disk, and `may_compile` is off."""


class Response(NamedTuple):
    """What is summed: finite float64 numbers, or int32 class numbers that stand for one-hot rows.

    Numbers that are all 0 or 1 may be uint8, or on a device int32.
    """

    values: Array
    weights: Array | None = None
    """float64; None means ones."""
    n_classes: int = 0
    """0 for numbers."""

    @property
    def width(self) -> int:
        return max(self.n_classes, 1)

    def scaled(self, factors: Array) -> "Response":
        return self._replace(weights=factors if self.weights is None else factors * self.weights)

    def take(self, rows: Array | slice) -> "Response":
        weights = None if self.weights is None else self.weights[rows]
        return Response(self.values[rows], weights, self.n_classes)


class Decay(NamedTuple):
    """Times in half-lives, as float64."""

    added: Array
    """When each row joins its group's sums; non-decreasing within a group."""
    read: Array
    """When each reader reads them; no earlier than any row that it may use."""


class Window(NamedTuple):
    """For rows in some order: reader i may use those of the first `before[i]` rows that share its code."""

    codes: Array | None
    size: int
    before: Array | None
    """None: all the rows that precede it."""
    decay: Decay | None = None
    readers: Array | None = None
    """The readers' codes, unless the readers are the rows themselves."""


class Parent(NamedTuple):
    """A key's encodings, (width, rows), and as (1, rows) whether each row's category has any rows to go by."""

    values: Array
    is_known: Array


class Smoothing(NamedTuple):
    """What `smoothed_moments` reads. The first five fields and `strength` are as in `smoothed_means`."""

    sums: Array
    cells: Array | None
    folds: Array | None
    prior: Array
    prior_by_row: bool
    strength: Array = None
    variance: Array = None
    """For `smooth="auto"`, in place of `strength`: a cell's strength is its own variance over this one."""
    variance_by_row: bool = False
    spread: Array = None
    """(size, n_folds, 1): squared distances from each cell's mean. None for zeros and ones."""
    is_std: bool = False
    """Whether the standard deviation is wanted, and `prior` is one, rather than the mean."""

    @property
    def n_folds(self) -> int:
        """How many folds the rows can be in."""
        by_fold = [self.strength, None if self.prior_by_row else self.prior]
        lengths = [len(values) for values in by_fold if values is not None]
        return 1 if self.folds is None else max([self.sums.shape[1], *lengths])

    def take(self, rows: slice) -> "Smoothing":
        by_row = {"cells": True, "folds": True, "prior": self.prior_by_row, "variance": self.variance_by_row}
        by_row["sums"] = by_row["spread"] = self.cells is None
        parts = {name: getattr(self, name) for name, is_by_row in by_row.items() if is_by_row}
        return self._replace(**{name: part[rows] for name, part in parts.items() if part is not None})


class KeyIndex(Protocol):
    def find(self, values: Values) -> Array:
        """A new array of codes: `FIRST` plus each value's position, or `UNKNOWN`. Thread-safe."""


class LazyFolds(Protocol):
    """A fold for each row. A backend may put off assigning them until the first sums, and do both in one pass."""

    @property
    def ids(self) -> Array: ...

    def sums(self, codes: Array | None, size: int, response: Response) -> Array:
        """`compact_sums` by these folds, or `group_sums` where `codes` is None."""
