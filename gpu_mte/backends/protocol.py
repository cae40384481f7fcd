"""The row-sized primitives that a backend supplies. Every formula is written on top of these.

Arrays passed in live where the backend computes (see `Backend.asarray`). They may be read-only or
strided, and are never changed unless a method says so. Codes are int32 and folds are uint8.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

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


class Deal(Protocol):
    """A fold for each row. A backend may put off dealing them until the first sums, and do both in one pass."""

    @property
    def ids(self) -> Array: ...

    def sums(self, codes: Array | None, size: int, response: Response) -> Array:
        """`compact_sums` by these folds, or `group_sums` where `codes` is None."""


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


class Backend(Protocol):
    on_device: bool
    xp: Any
    """The array namespace: `numpy` or `cupy`."""

    @property
    def name(self) -> str:
        """What `backend_` reports."""

    def asarray(self, array: Array) -> Array:
        """A NumPy or CuPy array, moved to where this backend computes."""

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to independent items, several at once where that helps."""

    def delegate(self, work: Callable[["Backend"], Result]) -> Result:
        """Call `work` with the backend that is to do it: this one, or the one that `auto` chooses for now.

        `auto` starts `work` again on NumPy if it meets a loop that is not compiled, so a start must do no harm.
        """

    def read_strings(self, objects: Array) -> Values | None:
        """Python's strings as Arrow's, with nulls for None, NaN and NA. None if there is anything else among them."""

    def factorize(self, values: Values) -> tuple[Array, Values]:
        """A new array of codes from `FIRST`, and the distinct values in code order (any order).

        `values` is not empty and may live anywhere. It holds signed or unsigned integers of any
        width except uint64, whose distinct values come back as int64, or strings. The distinct values
        share no memory that the caller can change.
        """

    def factorize_pairs(self, left: Array, right: Array, left_size: int, right_size: int) -> tuple[Array, Array]:
        """`factorize` of `left * right_size + right`, for two columns of codes below these sizes."""

    def class_numbers(self, values: Array) -> tuple[Array, int] | None:
        """A short cut for labels that are 0, 1, 2... with none left out: them as int32, and how many differ.

        `values` may live anywhere, holds integers or booleans, is not empty, and may be what is returned.
        None means "use `factorize`".
        """

    def index(self, distinct: Values) -> KeyIndex:
        """A lookup structure over distinct values (at least one), which may live anywhere."""

    def take(self, table: Array, codes: Array) -> Array:
        """`table[codes]` for a 1-D table."""

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        """The uint8 fold that `dealing.deal` gives each row. `strata` is int32; None is one stratum."""

    def deal(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Deal:
        """The folds of `assign_folds`."""

    def group_sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response
    ) -> Array:
        """Shape (size, n_folds, 1 + width): each cell's weight, then its weighted sums.

        None for `codes` or `folds` means zeros.
        """

    def compact_sums(self, codes: Array, size: int, folds: Array, n_folds: int, response: Response) -> Array:
        """`group_sums`, in a narrower type if the backend has one that is exact. Not for arithmetic: only
        `sum_other_folds`, `size_profile` and `smoothed_means` may compute with it.
        """

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        """Each cell's weighted squared distance of numbers from its centre. Both are (size, n_folds)."""

    def sum_other_folds(self, sums: Array) -> Array:
        """Replace each fold's sums, in place, by those of the others. Returns the totals, (size, 1 + width).

        The others are added up, never subtracted from the total, so that not even a rounding error
        depends on the fold's own targets.
        """

    def pool_other_folds(self, sums: Array, spread: Array) -> Array:
        """Replace each fold's spread, in place, by that of the others taken together. Returns that of all, (size,).

        `sums` are each fold's own, of numbers, and `spread` is (size, n_folds).
        """

    def size_profile(self, sums: Array, centre: Array) -> Array:
        """Summarise the cells of positive weight n by size bin: (n_folds, SIZE_BINS, 2 + width).

        Per bin: the number of cells, the total of n, and the totals of `(sum - n * centre)**2 / n`.
        `centre` is (n_folds, width).
        """

    def sum_others_and_profile(self, sums: Array, centre: Array) -> tuple[Array, Array]:
        """The results of `sum_other_folds` and then of `size_profile`."""

    def likeliest_strength(self, profile: Array, squares: Array) -> Array:
        """The "bayes" strength of `likelihood.py`, (n_folds, width), from a `size_profile`.

        `squares`, of the same shape, is the rows' total squared distance from the profile's centre.
        """

    def smoothed_means(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        prior: Array,
        prior_by_row: bool,
        strength: Array,
        out: Array,
    ) -> None:
        """Write `(sum + strength * prior) / (n + strength)`, or the prior where n is 0, to `out`.

        Row i of fold f reads `sums[cells[i], f]`, `strength[f]`, and `prior[f]` or `prior[i]`. None for
        `cells` means i, and for `folds` 0. A fold axis of length 1 in `sums` serves every fold. `prior`
        and `strength` have `width` columns. `out` is contiguous, (width, rows), float32 or float64.
        """

    def means_toward_parents(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        parents: Sequence[Parent],
        strength: Array,
        out: Array,
    ) -> None:
        """`smoothed_means` with `portable.parents_prior` as each row's prior."""

    def smoothed_moments(self, request: Smoothing, out: Array) -> None:
        """`smoothed_means` widened to `smooth="auto"` and to standard deviations. `smoothing.py` has the formulas."""

    def running_sums(
        self,
        codes: Array | None,
        size: int,
        response: Response,
        usable: Array | None,
        decay: Decay | None,
        readers: Array | None = None,
    ) -> Array:
        """Shape (rows, 1 + width): reader i's sums over those of the first `usable[i]` rows that share its code.

        There are as many readers as rows. `readers` is their codes, and None means those of the rows. `usable` is
        int64 and non-decreasing; None means i.
        """

    def running_quantiles(
        self, window: Window, after: Array | None, response: Response, levels: Sequence[float]
    ) -> Array:
        """Shape (rows, levels): each reader's quantiles over its window, and its code's rows from `after[i]` on.

        There is either an `after` or a `window.decay`, or neither.
        """

    def past(self, ticks: Array, delay: int) -> Any:
        """The `Past` of rows at these int64 or float64 times, or None if the backend has no such short cut."""

    def sweeps(self, rates: Sequence[float], labels: Sequence[Response], n_keys: int) -> Any:
        """`Sweeps` for these half-lives per tick and targets, or None if the backend has no such short cut."""

    def effect_sums(
        self, slots: Array, numbers: Array, weights: Array | None, folds: Array | None, table: Array, intercepts: Array
    ) -> Array:
        """A new array like `table`, (models, columns, slots): the weighted sums, by slot, of what each model predicts.

        A row's prediction is `intercepts[model, column]`, plus the table at each of `slots[:, row]` (int32), plus
        `numbers[:, row]` times the table's last slots. It is added to those same slots, times the same numbers.
        Model f skips the rows of fold f. No model's result depends on another's table, even in rounding.
        """

    def linked_sums(self, table: Array, sources: Array, targets: Array, factors: Array, size: int) -> Array:
        """(..., size): for each link i, `factors[i] * table[..., sources[i]]` is added at the int32 `targets[i]`."""

    def group_minima(self, codes: Array | None, size: int, folds: Array | None, n_folds: int, values: Array) -> Array:
        """Shape (size, n_folds): each cell's least float64 value, or infinity."""

    def running_minima(
        self, codes: Array | None, size: int, values: Array, usable: Array | None, readers: Array | None = None
    ) -> Array:
        """Shape (rows,): the least value among the rows that `running_sums` would add up, or infinity."""

    def count_matrix(self, true: Array, predicted: Array, weights: Array | None, most: int) -> Array | None:
        """See `LabelCounter.matrix`."""

    def add_to_matrix(self, matrix: Array, true: Array, predicted: Array) -> bool:
        """See `LabelCounter.add_pairs`."""

    def count_margins(self, true: Array, predicted: Array, weights: Array | None, size: int) -> Array:
        """See `LabelCounter.margins`."""

    def count_columns(self, flags: Array, weights: Array | None) -> Array:
        """See `LabelCounter.column_totals`."""

    def count_cells(self, columns: Sequence[Array], weights: Array | None, size: int) -> tuple[Array, Array]:
        """See `LabelCounter.cells`."""

    def sort_integers(self, keys: Array) -> Array:
        """`keys` is used up, and may be the result."""
