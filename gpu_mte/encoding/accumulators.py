"""What is kept about the targets of a group of rows: their sums, and whatever else a statistic needs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import Backend, Decay, Response, group_quantiles, pooling_gain
from gpu_mte.backends import Window as Window
from gpu_mte.backends import divide as divide


class Cells(NamedTuple):
    """Each row's place in a table of `size` categories by `n_folds` folds. None puts all rows in the first."""

    codes: Array | None = None
    size: int = 1
    folds: Array | None = None
    n_folds: int = 1


@dataclass(frozen=True)
class Summary:
    """The arrays share their leading axes, usually (codes, folds)."""

    sums: Array
    """The weight, then the weighted sum of each target column."""
    parts: Mapping["Accumulator", Array] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary, (to_host(self.sums), {accumulator: to_host(part) for accumulator, part in self.parts.items()})

    @property
    def n(self) -> Array:
        return self.sums[..., :1]

    @property
    def mean(self) -> Array:
        """0 for an empty cell."""
        return divide(self.sums[..., 1:], self.n)

    def map(self, function: Callable[[Array], Array]) -> "Summary":
        """For a function that moves or copies cells."""
        return Summary(function(self.sums), {accumulator: function(part) for accumulator, part in self.parts.items()})

    def with_part(self, accumulator: "Accumulator", part: Array) -> "Summary":
        return Summary(self.sums, {**self.parts, accumulator: part})

    def take(self, cells: Array) -> "Summary":
        return self.map(lambda part: take_cells(part, cells))

    def placed(self, positions: Array, size: int) -> "Summary":
        """A table of `size` cells that is empty but for these, at `positions`."""

        def place(part: Array, empty: float) -> Array:
            table = namespace(part).full((size, *part.shape[1:]), empty)
            table[positions] = part
            return table

        return Summary(place(self.sums, 0.0), {kind: place(part, kind.empty) for kind, part in self.parts.items()})

    def faded(self, factor: Array | float) -> "Summary":
        parts = {kind: part * factor if kind.fades else part for kind, part in self.parts.items()}
        return Summary(self.sums * factor, parts)

    def shifted(self, amount: float) -> "Summary":
        """As if every target had been larger by `amount`."""
        sums = namespace(self.sums).concatenate([self.n, self.sums[..., 1:] + self.n * amount], axis=-1)
        return Summary(sums, {kind: part + amount if kind.holds_targets else part for kind, part in self.parts.items()})

    def emptied(self, flags: Array) -> "Summary":
        """A copy without the rows of these cells."""
        where = namespace(self.sums).where
        parts = {kind: where(flags, kind.empty, part) for kind, part in self.parts.items()}
        return Summary(where(flags, 0.0, self.sums), parts)

    def clear(self, cells: Array | slice) -> None:
        """Empty these cells, in place."""
        self.sums[cells] = 0
        for accumulator, part in self.parts.items():
            part[cells] = accumulator.empty

    @classmethod
    def empty(
        cls, size: int, width: int, accumulators: Iterable["Accumulator"], target_type: str, backend: Backend
    ) -> "Summary":
        parts = {kind: backend.xp.full((size, 1, kind.width(target_type)), kind.empty) for kind in accumulators}
        return cls(backend.xp.zeros((size, 1, 1 + width)), parts)

    @classmethod
    def join(cls, summaries: Sequence["Summary"]) -> "Summary":
        """One after another along the first axis."""
        concatenate = namespace(summaries[0].sums).concatenate
        parts = {kind: concatenate([summary.parts[kind] for summary in summaries]) for kind in summaries[0].parts}
        return cls(concatenate([summary.sums for summary in summaries]), parts)

    def __add__(self, other: "Summary") -> "Summary":
        """The summary of the rows of both, without the accumulators that cannot merge."""
        mergeable = [kind for kind in self.parts if isinstance(kind, Mergeable)]
        return Summary(self.sums + other.sums, {kind: kind.merge(self, other) for kind in mergeable})


@dataclass(frozen=True)
class Accumulator(ABC):
    """Something other than sums that is kept for each cell. A new one subclasses `Mergeable`."""

    name: ClassVar[str]
    """Of its array in the saved file."""
    empty: ClassVar[float] = 0.0
    """What a cell without rows holds."""
    fades: ClassVar[bool] = True
    """Whether old rows count for less in it, under a half-life."""
    holds_targets: ClassVar[bool] = False
    """Whether it moves by as much as all targets do."""

    def width(self, target_type: str) -> int:
        """Numbers in each cell. With 0 it is not kept for such a target."""
        return 1

    @abstractmethod
    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        """(size, n_folds, width), over each cell's own rows, whose `sums` are known."""

    @abstractmethod
    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        """(rows, width), over the rows that each row may use, whose `sums` are known."""


class Mergeable(Accumulator):
    """Two cells can be merged without their rows, which is all that folds, batches and Dask need."""

    @abstractmethod
    def merge(self, a: Summary, b: Summary) -> Array: ...

    def without_each_fold(self, own: Summary, backend: Backend) -> tuple[Array, Array]:
        """For each cell, over its other folds; and (size, 1, width) over all. May overwrite its part of `own`."""
        own = Summary(own.sums, {self: own.parts[self]})
        folds = [own.map(itemgetter((slice(None), fold))) for fold in range(own.sums.shape[1])]
        nothing = folds[0].emptied(folds[0].n >= 0)
        *before, total = accumulate(folds, initial=nothing)
        after = list(accumulate(folds[:0:-1], initial=nothing))
        others = list(map(self.merge, before, reversed(after)))
        return namespace(own.sums).stack(others, axis=1), total.parts[self][:, None]


def take_cells(table: Array, cells: Array, axis: int = 0) -> Array:
    """`table.take`, for cells that may be a term of `runtimes/trace.py`. NumPy would not hand that call over."""
    return cells.take_from(table, axis) if hasattr(cells, "take_from") else table.take(cells, axis=axis)


def summarise(
    cells: Cells,
    response: Response,
    accumulators: Iterable[Accumulator],
    backend: Backend,
    unfaded: Response | None = None,
) -> Summary:
    """Each cell's own rows. If `response` is faded, `unfaded` is for the accumulators that do not fade."""
    sums, rows = Summary(backend.group_sums(*cells, response)), {True: response, False: unfaded or response}
    return Summary(sums.sums, {kind: kind.of_cells(cells, rows[kind.fades], sums, backend) for kind in accumulators})


def summarise_windows(
    window: Window,
    response: Response,
    accumulators: Iterable[Accumulator],
    backend: Backend,
    unfaded: Response | None = None,
) -> Summary:
    """For each reader, the rows that it may use."""
    sums, rows = Summary(backend.running_sums(window, response)), {True: response, False: unfaded or response}
    return Summary(sums.sums, {kind: kind.of_windows(window, rows[kind.fades], sums, backend) for kind in accumulators})


def leave_folds_out(own: Summary, backend: Backend) -> tuple[Summary, Summary]:
    """For each fold the summary of all the others, and the total over folds. It overwrites `own`."""
    own = own.map(namespace(own.sums).ascontiguousarray)
    others, totals = dict[Accumulator, Array](), dict[Accumulator, Array]()
    for kind in own.parts:
        if isinstance(kind, Mergeable):
            others[kind], totals[kind] = kind.without_each_fold(own, backend)
    return Summary(own.sums, others), Summary(backend.sum_other_folds(own.sums)[:, None], totals)


class Spread(Mergeable):
    name = "spread"

    def width(self, target_type: str) -> int:
        return int(target_type == "continuous")

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return backend.group_squares(cells.codes, cells.folds, response, sums.mean[..., 0])[..., None]

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        """Each row adds what pooling it with the rows before it adds, and these gains are simply summed."""
        codes, size, before, decay, _ = window
        earlier = sums
        if before is not None or decay is not None:
            on_joining = None if decay is None else Decay(decay.added, decay.added)
            earlier = Summary(backend.running_sums(Window(codes, size, None, on_joining), response))
        weights = backend.xp.ones(len(response.values)) if response.weights is None else response.weights
        own = Summary(backend.xp.stack([weights, weights * response.values], axis=1))
        return backend.running_sums(window, Response(_gain(earlier, own)[:, 0]))[:, 1:]

    def merge(self, a: Summary, b: Summary) -> Array:
        return a.parts[self] + b.parts[self] + _gain(a, b)

    def without_each_fold(self, own: Summary, backend: Backend) -> tuple[Array, Array]:
        return own.parts[self], backend.pool_other_folds(own.sums, own.parts[self][..., 0])[:, None, None]


class Lowest(Mergeable):
    name = "lowest"
    empty = math.inf
    fades = False
    holds_targets = True
    sign = 1.0

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return self.sign * backend.group_minima(*cells, self._candidates(response))[..., None]

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        return self.sign * backend.running_minima(window, self._candidates(response))[:, None]

    def merge(self, a: Summary, b: Summary) -> Array:
        return self.sign * namespace(a.sums).minimum(self.sign * a.parts[self], self.sign * b.parts[self])

    def _candidates(self, response: Response) -> Array:
        values = self.sign * response.values
        return values if response.weights is None else namespace(values).where(response.weights > 0, values, math.inf)


class Highest(Lowest):
    """Minus the lowest of the negated targets."""

    name = "highest"
    empty = -math.inf
    sign = -1.0


SPREAD, LOWEST, HIGHEST = Spread(), Lowest(), Highest()


def squares(summary: Summary, target_type: str) -> Array:
    """The spread. For the zeros and ones of a class it follows from the sums."""
    if target_type == "continuous":
        return summary.parts[SPREAD]
    return namespace(summary.sums).maximum(summary.sums[..., 1:] * (1 - summary.mean), 0.0)


def _gain(a: Summary, b: Summary) -> Array:
    return pooling_gain(a.n, a.sums[..., 1:], b.n, b.sums[..., 1:])


@dataclass(frozen=True)
class Quantiles(Accumulator):
    """All levels together, so that one sort serves them. They need the rows each time, and so one fit in memory."""

    levels: tuple[float, ...]

    name = "quantiles"
    holds_targets = True

    def width(self, target_type: str) -> int:
        return len(self.levels)

    def of_cells(self, cells: Cells, response: Response, sums: Summary, backend: Backend) -> Array:
        return group_quantiles(cells.codes, cells.size, response.values, [response.weights], self.levels)

    def of_other_folds(self, cells: Cells, response: Response, backend: Backend) -> tuple[Array, Array]:
        """For each cell, over its category's other folds; and (size, 1, width) over all folds."""
        weights = 1.0 if response.weights is None else response.weights
        # No row is in the fold past the last, so leaving that one out gives the total.
        weightings = ((cells.folds != fold) * weights for fold in range(cells.n_folds + 1))
        quantiles = group_quantiles(cells.codes, cells.size, response.values, weightings, self.levels)
        return quantiles[:, :-1].copy(), quantiles[:, -1:].copy()

    def of_windows(self, window: Window, response: Response, sums: Summary, backend: Backend) -> Array:
        return backend.running_quantiles(window, None, response, self.levels)
