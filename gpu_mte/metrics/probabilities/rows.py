"""True classes beside their scores: read from any container, checked, and gathered or summed over partitions."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpu_mte.arrays import Array, is_array, is_cupy, is_dask, take, to_host
from gpu_mte.backends import Backend, Result
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.frames import place_of, read_column, read_weights
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.limits import explain_memory_errors, require_rows
from gpu_mte.metrics.batch import column_names, deliver, is_on_device, n_rows_of, read_indicators, read_target
from gpu_mte.metrics.labels import ABSENT, HOST, code_columns, join_labels, positions_of, require_complete
from gpu_mte.metrics.partitions import reduce_rows, require_summary
from gpu_mte.metrics.probabilities.scores import Scores, array_backend, check_scores, each_block, read_scores

_FEWER_ROWS = "Score a sample of the rows. Losses and top-k accuracy also run on Dask, one partition at a time."


@dataclass(frozen=True)
class Outline:
    """All that options are checked against. On Dask it covers every partition."""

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
            yield self._reduce(_Pile.of).join(self.backend)

    def add_up(self, plan: Callable[[Outline], Callable[[Rows], Array]]) -> tuple[Outline, Array]:
        """`plan` checks the options and returns what to sum over blocks of rows. The sum comes to the host.

        On Dask that takes two passes, since a partition alone does not tell which classes there are.
        """
        if not self._is_partitioned:
            with self.gathered() as rows:
                return rows.outline, rows.add_up(plan(rows.outline))
        outline = self._reduce(_outline_of)
        return outline, self._reduce(partial(_sum_partition, plan(outline), outline)).sums

    @property
    def _inputs(self) -> dict[str, Any]:
        inputs = {"y_true": self.y_true, self.argument: self.scores}
        return inputs if self.sample_weight is None else {**inputs, "sample_weight": self.sample_weight}

    @property
    def _is_partitioned(self) -> bool:
        return any(map(is_dask, self._inputs.values()))

    def _reduce(self, summarise: Callable[[Rows], Any]) -> Any:
        return require_summary(reduce_rows(partial(_read_then, summarise, self.argument, self.backend), self._inputs))


@dataclass(frozen=True)
class _Sums:
    sums: Array
    total: float

    def merge(self, other: "_Sums") -> "_Sums":
        return _Sums(self.sums + other.sums, self.total + other.total)


@dataclass(frozen=True)
class _Pile:
    """Partitions on their way to one process. They travel without a backend, whose threads stay behind."""

    outline: Outline
    parts: list[tuple[Outline, Array, Array, Array | None]]

    @classmethod
    def of(cls, rows: Rows) -> "_Pile":
        return cls(rows.outline, [(rows.outline, rows.truth, rows.scores, rows.weights)])

    @property
    def total(self) -> float:
        return self.outline.total

    def merge(self, other: "_Pile") -> "_Pile":
        require_rows(self.outline.n_rows + other.outline.n_rows, _FEWER_ROWS)
        return _Pile(self.outline.merge(other.outline), self.parts + other.parts)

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


def _outline_of(rows: Rows) -> Outline:
    return rows.outline


def _sum_partition(terms: Callable[[Rows], Array], outline: Outline, rows: Rows) -> _Sums:
    return _Sums(rows.within(outline, rows.backend).add_up(terms), rows.outline.total)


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
