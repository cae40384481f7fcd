"""True classes beside their scores: read from any container, checked, and gathered or summed over partitions."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpu_mte.arrays import Array, is_array, is_cupy, is_dask, is_instance, namespace, take, to_host
from gpu_mte.backends import Backend, Place, Result, select_backend
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import DECIMAL, EMPTY, INTEGER, Column, as_floats
from gpu_mte.data.frames import place_of, read_column, read_frame, read_weights, unwrap
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import ColumnTypeError
from gpu_mte.limits import explain_memory_errors, require_rows
from gpu_mte.metrics.inputs import (
    WeightedSum,
    column_names,
    deliver,
    is_on_device,
    n_rows_of,
    read_indicators,
    read_target,
    reduce_rows,
    require_summary,
)
from gpu_mte.metrics.labels import ABSENT, HOST, code_columns, join_labels, positions_of, require_complete

_BLOCK_VALUES = 2**16
_FEWER_ROWS = "Score a sample of the rows. Losses and top-k accuracy also run on Dask, one partition at a time."


@dataclass(frozen=True)
class Scores:
    """What is known of the scores without their rows."""

    argument: str
    n_columns: int
    names: list[Hashable] | None
    dtype: np.dtype[Any]
    lowest: float
    highest: float

    def require_probabilities(self) -> None:
        remedy = "Probabilities cannot have values outside [0, 1]: pass predict_proba, not decision_function."
        if self.highest > 1:
            raise ValueError(f"{self.argument} contains values greater than 1: {self.highest}. {remedy}")
        if self.lowest < 0:
            raise ValueError(f"{self.argument} contains values less than 0: {self.lowest}. {remedy}")

    def merge(self, other: "Scores") -> "Scores":
        if (self.n_columns, self.names) != (other.n_columns, other.names):
            raise ValueError(f"The partitions of {self.argument} have different columns. Give all the same ones.")
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return replace(self, dtype=np.promote_types(self.dtype, other.dtype), lowest=lowest, highest=highest)


def block_size(n_values: int) -> int:
    """Large enough for threads to pay, and smaller in a small job, where page faults would dominate."""
    return min(max(n_values // 64, _BLOCK_VALUES // 8), _BLOCK_VALUES)


def each_block(function: Callable[[slice], Result], array: Array, backend: Backend) -> list[Result]:
    """On the host, blocks of rows keep temporaries in cache and use every core. A device takes all rows at once."""
    width = array.size // len(array)  # Most temporaries have one value a row, so a wide block may hold more.
    step = len(array) if backend.on_device else max(1, block_size(array.size) * min(width, 4) // width)
    return backend.map(function, blocks(len(array), step))


def array_backend(name: str, place: Place, n_values: int) -> Backend:
    """Compiled loops save little here, so `auto` loads none for the sake of one call, however large."""
    return select_backend(name, place, n_values, saved_per_value=0)


def read_scores(data: Any, argument: str) -> tuple[Array, list[Hashable] | None]:
    """Shape (rows, columns), left where it lives and as narrow as it came, and the columns' names if any."""
    data = unwrap(data)
    if data is None or isinstance(data, Number):
        raise TypeError(f"{argument} must hold a score for each row, got {data!r}. Pass a list, an array or a frame.")
    if issparse(data):
        raise TypeError(f"Sparse data was passed for {argument}, but dense data is required. Use .toarray().")
    if isinstance(data, list | tuple) and data and is_array(data[0]) and data[0].ndim == 2:
        raise ValueError(
            f"{argument} is a list of matrices, as a multi-output model gives. Stack the positive column of "
            "each: np.column_stack([p[:, 1] for p in proba])."
        )
    if is_array(data) and data.ndim in (1, 2) and data.dtype.char in "?bBhHiIlLqQefd" and not hasattr(data, "mask"):
        matrix = data if is_cupy(data) else np.asarray(data, dtype=data.dtype.newbyteorder("="))
        matrix, names = matrix[:, None] if matrix.ndim == 1 else matrix, None
    elif is_instance(data, "pandas.api.extensions", "ExtensionArray") or isinstance(data, range):
        matrix, names = _numbers(data, argument)[:, None], None
    else:
        frame = read_frame(data)
        columns = [_numbers(frame.native_column(at), argument) for at in range(len(frame.names))]
        names = frame.names if frame.has_names else None
        if len(columns) < 2:
            matrix = columns[0][:, None] if columns else np.empty((frame.n_rows, 0))
        else:
            xp = namespace(columns[0])
            matrix = xp.stack([xp.asarray(column) for column in columns]).T
    if not matrix.shape[1]:
        raise ValueError(f"{argument} has no columns. Pass one for each class, or the positive class's alone.")
    return matrix, names


def _numbers(data: Any, argument: str) -> Array:
    try:
        column = read_column(data, argument)
    except ColumnTypeError as error:
        raise ColumnTypeError(
            f"{argument} must hold one number in each cell. If each row holds a list, pass np.stack of those lists."
        ) from error
    if column.type.kind != "number" and column.type != EMPTY:
        raise ColumnTypeError(f"{column.name} must hold numbers, but holds {column.type}. Pass scores, not labels.")
    if column.missing is not None:
        raise _missing(column.name, int(column.missing.sum()))
    return as_floats(column, HOST) if column.type == DECIMAL else column.decoded().values


def check_scores(matrix: Array, names: list[Hashable] | None, argument: str, backend: Backend) -> Scores:
    """Refuses NaN and infinity. `matrix` has rows, and lives where the backend computes."""
    xp = backend.xp
    ends = each_block(lambda rows: to_host(xp.stack([matrix[rows].min(), matrix[rows].max()])), matrix, backend)
    lowest, highest = float(np.min(ends)), float(np.max(ends))
    if math.isnan(highest):
        raise _missing(argument, int(xp.isnan(matrix).any(axis=1).sum()))
    if math.isinf(lowest) or math.isinf(highest):
        raise ValueError(f"Input contains infinity in {argument}. Clip the scores to finite values.")
    return Scores(argument, matrix.shape[1], names, matrix.dtype, lowest, highest)


def _missing(argument: Hashable, n_rows: int) -> ValueError:
    return ValueError(
        f"Input contains NaN: {argument} has missing scores in {n_rows:,} rows. Drop those rows or fill the scores in."
    )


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
    """The classes, columns and totals of the input, which options are checked against. On Dask, of all partitions."""

    labels: Vocabulary | None
    """Those in `y_true`, sorted; None if it is an indicator matrix."""
    n_indicators: int
    indicator_names: list[Hashable] | None
    scores: Scores
    n_rows: int
    total: float
    """The weight of all rows."""
    on_device: bool
    """Whether the caller holds the rows on a GPU, and so expects arrays there."""

    def merge(self, other: "Outline") -> "Outline":
        return replace(
            self,
            labels=None if self.labels is None or other.labels is None else join_labels([self.labels, other.labels])[0],
            scores=self.scores.merge(other.scores),
            n_rows=self.n_rows + other.n_rows,
            total=self.total + other.total,
        )

    def deliver(self, array: Array) -> Array:
        return deliver(array, self.on_device)


@dataclass(frozen=True)
class Rows:
    """The arrays live where the backend computes."""

    outline: Outline
    truth: Array
    """Each row's position in `outline.labels`, or a boolean indicator matrix."""
    scores: Array
    """Shape (rows, columns), also for one column."""
    weights: Array | None
    backend: Backend

    def is_class(self, position: int) -> Array:
        """A flag for each row: whether it has the label, or the indicator, at this position."""
        if position == ABSENT:
            return self.backend.xp.zeros(len(self.truth), dtype=bool)
        return self.truth[:, position] if self.truth.ndim == 2 else self.truth == position

    def each_block(self, function: Callable[["Rows"], Result]) -> list[Result]:
        def apply(part: slice) -> Result:
            weights = None if self.weights is None else self.weights[part]
            return function(Rows(self.outline, self.truth[part], self.scores[part], weights, self.backend))

        return each_block(apply, self.scores, self.backend)

    def add_up(self, terms: Callable[["Rows"], Array]) -> Array:
        """The sum of `terms` over blocks of rows, on the host."""
        return sum(map(to_host, self.each_block(terms)))

    def within(self, outline: Outline, backend: Backend) -> "Rows":
        """These rows as a part of all those that `outline` covers."""
        truth, own = backend.asarray(self.truth), self.outline.labels
        if own is not None and outline.labels is not None:
            moves = positions_of(Column("y_true", own.type, own.values), outline.labels)
            truth = backend.asarray(moves.astype(np.int32)).take(truth)
        weights = None if self.weights is None else backend.asarray(self.weights)
        return Rows(outline, truth, backend.asarray(self.scores), weights, backend)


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
        place = place_of(self.y_true, self.scores)
        with explain_memory_errors(place != "host" or self.backend in ("cupy", "cudf"), _FEWER_ROWS):
            yield self._reduce(_Gathered.of).join(self.backend)

    def add_up(self, plan: Callable[[Outline], Callable[[Rows], Array]]) -> tuple[Outline, Array]:
        """`plan` checks the options and returns what to sum over blocks of rows. The sum comes to the host.

        On Dask that takes two passes, since a partition alone does not tell which classes there are.
        """
        if not any(map(is_dask, (self.y_true, self.scores, self.sample_weight))):
            with self.gathered() as rows:
                return rows.outline, rows.add_up(plan(rows.outline))
        outline = self._reduce(attrgetter("outline"))
        return outline, self._reduce(partial(_sum_partition, plan(outline), outline)).value

    def _reduce(self, summarise: Callable[[Rows], Any]) -> Any:
        inputs = {"y_true": self.y_true, self.argument: self.scores}
        inputs |= {} if self.sample_weight is None else {"sample_weight": self.sample_weight}
        return require_summary(reduce_rows(partial(_read_then, summarise, self.argument, self.backend), inputs))


@dataclass(frozen=True)
class _Gathered:
    """Partitions being collected in one process. They carry no backend, since its threads cannot be pickled."""

    outline: Outline
    parts: list[tuple[Outline, Array, Array, Array | None]]

    @classmethod
    def of(cls, rows: Rows) -> "_Gathered":
        return cls(rows.outline, [(rows.outline, rows.truth, rows.scores, rows.weights)])

    @property
    def total(self) -> float:
        return self.outline.total

    def merge(self, other: "_Gathered") -> "_Gathered":
        require_rows(self.outline.n_rows + other.outline.n_rows, _FEWER_ROWS)
        return _Gathered(self.outline.merge(other.outline), self.parts + other.parts)

    def join(self, backend_name: str) -> Rows:
        outline = self.outline
        backend = array_backend(backend_name, place_of(self.parts[0][2]), outline.n_rows * outline.scores.n_columns)
        if len(self.parts) == 1:
            return Rows(*self.parts[0], backend)
        parts = [Rows(*part, backend).within(outline, backend) for part in self.parts]
        join = backend.xp.concatenate
        weights = None if parts[0].weights is None else join([part.weights for part in parts])
        truth, scores = join([part.truth for part in parts]), join([part.scores for part in parts])
        return Rows(outline, truth, scores, weights, backend)


def _sum_partition(terms: Callable[[Rows], Array], outline: Outline, rows: Rows) -> WeightedSum:
    return WeightedSum(rows.within(outline, rows.backend).add_up(terms), rows.outline.total)


def _read_then(
    summarise: Callable[[Rows], Result],
    argument: str,
    backend_name: str,
    y_true: Any,
    y_score: Any,
    weights: Any = None,
) -> Result | None:
    """`summarise` of one call's or one partition's rows, or None if there is none."""
    if issparse(y_true):
        y_true = y_true.toarray()  # It is no larger than the scores.
    target, (matrix, score_names) = read_target(y_true, "y_true"), read_scores(y_score, argument)
    n_rows = n_rows_of(target)
    lengths = {"y_true": n_rows, argument: len(matrix)}
    if weights is not None:
        weights = read_column(weights, "sample_weight")
        lengths["sample_weight"] = len(weights)
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {list(lengths.values())} in "
            f"{', '.join(lengths)}. Rows pair by position, so pass one value for each."
        )
    if not n_rows:
        return None
    require_rows(n_rows, _FEWER_ROWS)
    backend = array_backend(backend_name, place_of(y_true, y_score), matrix.size)
    if isinstance(target, Column):
        (labels, truth), n_indicators, names = _code_labels(require_complete(target), backend), 0, None
    else:
        (truth,) = read_indicators([target], ["y_true"], backend)
        labels, n_indicators, names = None, truth.shape[1], column_names(y_true)
    matrix = backend.asarray(matrix)
    scores = check_scores(matrix, score_names, argument, backend)
    if weights is not None:
        weights = read_weights(weights, n_rows, backend, "y_true")
    total = n_rows if weights is None else float(weights.sum())
    outline = Outline(labels, n_indicators, names, scores, n_rows, total, is_on_device(y_true, y_score))
    return summarise(Rows(outline, truth, matrix, weights, backend))


def _code_labels(column: Column, backend: Backend) -> tuple[Vocabulary, Array]:
    """The sorted labels and each row's position in them. The usual kinds of labels need no look-up."""
    if (coded := _code_two_labels(column, backend)) is not None:
        return coded
    if column.type == INTEGER and column.indices is None and (numbered := backend.class_numbers(column.values)):
        return Vocabulary(INTEGER, np.arange(numbered[1])), numbered[0]
    labels, (codes,) = code_columns([column], backend)
    return labels, codes


def _code_two_labels(column: Column, backend: Backend) -> tuple[Vocabulary, Array] | None:
    """None if there are more, or if they are strings."""
    words = column.values if column.indices is None else column.indices
    if not is_array(words) or (not is_cupy(words) and len(set(words[:100].tolist())) > 2):
        return None
    xp, words = backend.xp, backend.asarray(words)
    is_other = words != words[0]
    other = int(is_other.argmax())
    if other and xp.count_nonzero(words == words[other]) != xp.count_nonzero(is_other):
        return None
    pair = to_host(take(words, np.array([0, other])))
    entries = (
        replace(column, values=pair)
        if column.indices is None
        else replace(column, values=to_host(column.values), indices=pair)
    )
    labels, ((first, second),) = code_columns([entries], HOST)
    is_second = is_other if first < second else ~is_other if second < first else is_other & False
    return labels, is_second.view("uint8")
