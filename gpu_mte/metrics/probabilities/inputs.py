"""True classes beside their scores: read from any container, checked, and gathered or summed over partitions."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpu_mte.arrays import Array, is_dask, is_instance, namespace, to_host
from gpu_mte.backends import Backend, Result, select_backend
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import Column
from gpu_mte.data.frames import place_of, read_weights
from gpu_mte.data.partitions import length_of, partitions_of
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.limits import explain_memory_errors, require_rows
from gpu_mte.metrics.inputs import (
    column_names,
    is_on_device,
    missing_scores,
    read_indicators,
    read_matrix,
    read_target,
    reduce_rows,
    require_weight,
)
from gpu_mte.metrics.labels import code_columns, join_labels

_BLOCK_VALUES = 2**16
_FEWER_ROWS = "Score a sample of the rows. Losses and top-k accuracy also run on Dask, one partition at a time."


def block_size(n_values: int) -> int:
    """Large enough for threads to pay, and smaller in a small job, where page faults would dominate."""
    return min(max(n_values // 64, _BLOCK_VALUES // 8), _BLOCK_VALUES)


def each_block(function: Callable[[slice], Result], array: Array, backend: Backend) -> list[Result]:
    """On the host, blocks of rows keep temporaries in cache and use every core. A device takes all rows at once."""
    width = array.size // len(array)  # Most temporaries have one value a row, so a wide block may hold more.
    step = len(array) if backend.on_device else max(1, block_size(array.size) * min(width, 4) // width)
    return backend.map(function, blocks(len(array), step))


def array_backend(name: str, n_values: int, *inputs: Any) -> Backend:
    """Compiled loops save little here, so `auto` loads none for the sake of one call, however large."""
    return select_backend(name, place_of(*inputs), n_values, saved_per_value=0)


def count_unnormalised(matrix: Array, tolerance: float) -> Array:
    """How many rows do not sum to one."""
    dtype = matrix.dtype if matrix.dtype == "float32" else "float64"
    xp = namespace(matrix)
    # A product is several times as fast as a sum along short rows.
    excess = matrix.astype(dtype, copy=False) @ xp.ones(matrix.shape[1], dtype)
    excess -= 1
    return xp.count_nonzero(xp.abs(excess, out=excess) > tolerance)


@dataclass(frozen=True)
class Outline:
    """What is known of the input without its rows, which options are checked against. On Dask, of all partitions."""

    argument: str
    """The name of the scores: "y_score", or another for probabilities. The fields down to `extent` are theirs."""
    n_columns: int
    names: list[Hashable] | None
    precision: float
    extent: tuple[float, float]
    """The lowest and the highest."""
    labels: Vocabulary | None = None
    """Those in `y_true`, sorted; None if it is an indicator matrix."""
    total: float = 0
    """The weight of all rows."""
    on_device: bool = False

    @classmethod
    def of_scores(cls, matrix: Array, names: list[Hashable] | None, argument: str, backend: Backend) -> "Outline":
        """Refuses NaN and infinity. `matrix` has rows, and lives where the backend computes."""
        xp = backend.xp
        ends = each_block(lambda rows: to_host(xp.stack([matrix[rows].min(), matrix[rows].max()])), matrix, backend)
        lowest, highest = float(np.min(ends)), float(np.max(ends))
        if math.isnan(highest):
            raise missing_scores(argument, xp.isnan(matrix).any(axis=1))
        if math.isinf(lowest) or math.isinf(highest):
            raise ValueError(f"Input contains infinity in {argument}. Clip the scores to finite values.")
        if argument != "y_score" and (lowest < 0 or highest > 1):
            which = f"greater than 1: {highest}" if highest > 1 else f"less than 0: {lowest}"
            raise ValueError(f"{argument} contains values {which}. Pass predict_proba, not decision_function.")
        precision = np.finfo(matrix.dtype if matrix.dtype.kind == "f" else np.float64).eps
        return cls(argument, matrix.shape[1], names, float(precision), (lowest, highest))

    def __add__(self, other: "Outline") -> "Outline":
        if (self.n_columns, self.names) != (other.n_columns, other.names):
            raise ValueError(f"The partitions of {self.argument} have different columns. Give all the same ones.")
        return replace(
            self,
            precision=min(self.precision, other.precision),
            extent=(min(self.extent + other.extent), max(self.extent + other.extent)),
            labels=None if self.labels is None or other.labels is None else join_labels([self.labels, other.labels])[0],
            total=self.total + other.total,
        )


@dataclass(frozen=True)
class Rows:
    """The arrays live where the backend computes."""

    outline: Outline
    truth: Array
    """Each row's position in `outline.labels`, or a boolean indicator matrix in the shape of the scores."""
    scores: Array
    """Shape (rows, columns), also for one column."""
    weights: Array | None
    backend: Backend

    def is_class(self, position: int) -> Array:
        """A flag for each row: whether it has the label, or the indicator, at this position."""
        return self.truth[:, position] if self.truth.ndim == 2 else self.truth == position

    def add_up(self, terms: Callable[["Rows"], Array]) -> Array:
        """The sum of `terms` over blocks of rows, on the host."""

        def of_block(part: slice) -> Array:
            weights = None if self.weights is None else self.weights[part]
            return terms(Rows(self.outline, self.truth[part], self.scores[part], weights, self.backend))

        return sum(map(to_host, each_block(of_block, self.scores, self.backend)))


@dataclass(frozen=True)
class Source:
    """A call's arguments, in any container."""

    y_true: Any
    scores: Any
    sample_weight: Any
    backend: str
    argument: str = "y_score"

    @contextmanager
    def gathered(self) -> Iterator[Rows]:
        """All rows in this process, as a sort needs them."""
        on_device = place_of(self.y_true, self.scores) != "host" or self.backend in ("cupy", "cudf")
        with explain_memory_errors(on_device, _FEWER_ROWS):
            inputs = _computed({"y_true": self.y_true, self.argument: self.scores, "sample_weight": self.sample_weight})
            rows = _read_rows(self.argument, self.backend, **inputs)
            require_weight(rows and rows.outline)
            assert rows is not None
            yield rows

    def add_up(self, plan: Callable[[Outline], Callable[[Rows], Array]]) -> tuple[Outline, Array]:
        """`plan` checks the options and returns what to sum over blocks of rows. The sum comes to the host.

        On Dask that takes two passes, since a partition alone does not tell which classes there are.
        """
        if not any(map(is_dask, (self.y_true, self.scores, self.sample_weight))):
            with self.gathered() as rows:
                return rows.outline, rows.add_up(plan(rows.outline))
        outline = self._reduce(attrgetter("outline"))
        require_weight(outline)
        return outline, self._reduce(partial(_sum_partition, plan(outline), outline))

    def _reduce(self, summarise: Callable[[Rows], Any]) -> Any:
        argument, backend = self.argument, self.backend  # The function travels to the workers, and `self` must not.

        def read(**inputs: Any) -> Any:
            rows = _read_rows(argument, backend, **inputs)
            return None if rows is None else summarise(rows)

        return reduce_rows(read, {"y_true": self.y_true, argument: self.scores}, sample_weight=self.sample_weight)


def _computed(inputs: dict[str, Any]) -> dict[str, Any]:
    """Dask collections as whole ones, from one run of the work that they share."""
    lazy = {name: data for name, data in inputs.items() if is_dask(data)}
    if not lazy:
        return inputs
    from dask import compute, delayed

    for name, data in lazy.items():
        if not is_instance(data, "dask.array", "Array"):
            lazy[name] = delayed(import_module("dask.dataframe.dispatch").concat)(partitions_of(data, name))
    return {**inputs, **compute(lazy, optimize_graph=False)[0]}


def _sum_partition(terms: Callable[[Rows], Array], outline: Outline, rows: Rows) -> Array:
    truth = rows.truth
    if outline.labels is not None and rows.outline.labels is not None:
        _, (_, moves) = join_labels([outline.labels, rows.outline.labels])
        truth = rows.backend.asarray(moves).take(truth)
    return replace(rows, outline=outline, truth=truth).add_up(terms)


def _read_rows(argument: str, backend_name: str, y_true: Any, sample_weight: Any = None, **scores: Any) -> Rows | None:
    """One call's or one partition's rows, or None if there is none."""
    target = read_target(y_true.toarray() if issparse(y_true) else y_true, "y_true")  # No larger than the scores.
    (matrix, names), n_rows = read_matrix(scores[argument], argument), length_of(target)
    if len(matrix) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {[n_rows, len(matrix)]} in "
            f"y_true, {argument}. Rows pair by position, so pass one value for each."
        )
    if not n_rows:
        return None
    require_rows(n_rows, _FEWER_ROWS)
    backend = array_backend(backend_name, matrix.size, y_true, matrix)
    matrix, labels = backend.asarray(matrix), None
    if not isinstance(target, Column):
        (truth,) = read_indicators([target], ["y_true"], backend)
        if truth.shape != matrix.shape:
            raise ValueError(f"y_true is {truth.shape} and {argument} is {matrix.shape}. Give each label one column.")
        given, names = names, column_names(y_true)
        if names and given and names != given and len(set(names)) == len(names) and set(names) == set(given):
            matrix = matrix[:, backend.xp.asarray([given.index(name) for name in names])]
    else:
        labels, truth = _code_labels(target, backend)
    outline = Outline.of_scores(matrix, names, argument, backend)
    weights = None if sample_weight is None else read_weights(sample_weight, n_rows, backend, "y_true")
    total = n_rows if weights is None else float(weights.sum())
    outline = replace(outline, labels=labels, total=total, on_device=is_on_device(y_true, scores[argument]))
    return Rows(outline, truth, matrix, weights, backend)


def _code_labels(column: Column, backend: Backend) -> tuple[Vocabulary, Array]:
    """The sorted labels and each row's position in them. Labels that are 0, 1, 2... need no look-up."""
    if column.type.name in ("int64", "bool") and column.indices is None:
        numbered = backend.class_numbers(column.values)
        if numbered is not None:
            return Vocabulary(column.type, np.arange(numbered[1]).astype(column.type.name)), numbered[0]
    labels, (codes,) = code_columns([column], backend)
    return labels, codes
