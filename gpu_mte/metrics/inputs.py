"""A call's options, labels and weights: checked, read and counted, in memory or by Dask partition."""

import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from numbers import Number
from os.path import commonprefix
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray, spmatrix

from gpu_mte.arrays import Array, is_array, is_cudf, is_cupy, is_dask, is_instance, namespace, to_host
from gpu_mte.backends import HOST, Backend, select_backend
from gpu_mte.data.column import DECIMAL, EMPTY, INTEGER, Column, as_floats, read_array, require_length
from gpu_mte.data.frames import is_device_tensor, place_of, read_column, read_frame, read_weights, unwrap
from gpu_mte.data.partitions import cut_in_memory, length_of, partitions_of, reduce_as_tree, slice_rows
from gpu_mte.errors import ColumnTypeError, DataWarning, quote, warn
from gpu_mte.limits import explain_memory_errors, require_rows
from gpu_mte.metrics.labels import require_comparable, require_complete

Labels: TypeAlias = ArrayLike | sparray | spmatrix
"""One label a row, or a matrix of 0 and 1, in any supported container."""

Summary = TypeVar("Summary")
"""What is kept of some rows. Summaries are added with `+`, and their `total` is the weight of the rows."""

IN_BATCHES = "Add the rows in batches with ConfusionMatrix.update, or pass Dask collections."

_SAVED_PER_LABEL = 1e-9
"""Seconds that the compiled count saves on each label. `auto` weighs this against the time to load it."""
_THREADED_ROWS = 2**18
"""With fewer rows, threads cost more than they save."""
_FAN_IN = 8


def brief_list(values: Sequence[Any] | Array) -> str:
    """The first few values, for a message."""
    return quote(values[:100].tolist() if isinstance(values, np.ndarray) else values)


@dataclass(frozen=True)
class Batch:
    """Either `columns` of labels or boolean `indicators` of shape (rows, labels); the truth comes first."""

    columns: list[Column]
    indicators: list[Any]
    n_rows: int
    weights: Array | None
    has_whole_weights: bool
    backend: Backend
    on_device: bool
    """Whether the caller holds the labels on a GPU, and so expects arrays there."""
    groups: Column | None

    @property
    def holds_plain_integers(self) -> bool:
        return not self.indicators and all(c.indices is None and c.type == INTEGER for c in self.columns)


def require_single_label(is_multilabel: object) -> None:
    if is_multilabel:
        raise ValueError(
            "multilabel-indicator is not supported by this metric. Pass one label per row (the argmax "
            "of one-hot rows), or use multilabel_confusion_matrix."
        )


def summarise(
    count: Callable[[Batch], Summary], targets: Mapping[str, Any], sample_weight: Any, backend: str, groups: Any = None
) -> Summary:
    """`count` of all rows. `targets` maps the names of arguments to labels in any container."""
    (_, expected), *others = [(name, column_names(data)) for name, data in targets.items()]
    for name, names in others:
        warn_of_order(name, names, expected)
    count_part = partial(count_rows, count, backend, None)
    summary: Summary = reduce_rows(count_part, targets, sample_weight=sample_weight, groups=groups)
    require_weight(summary)
    return summary


def require_weight(summary: Any) -> None:
    if summary is None:
        raise ValueError("Found empty input: a score needs at least 1 row of labels.")
    if not summary.total:
        raise ValueError("sample_weight is zero for every row. It must contain at least one non-zero number.")


def count_rows(
    count: Callable[[Batch], Summary],
    backend_name: str,
    choose_labels: Callable[[Column, Any], Column] | None,
    sample_weight: Any = None,
    groups: Any = None,
    **targets: Any,
) -> Summary | None:
    """`count` of rows in memory, or None if there is none. `choose_labels` makes labels of a matrix of scores."""
    names, place = list(targets), place_of(*targets.values())
    with explain_memory_errors(backend_name in ("cupy", "cudf") or place != "host", IN_BATCHES):
        read = [read_target(data, name) for name, data in targets.items()]
        n_rows = length_of(read[0])
        require_rows(n_rows, IN_BATCHES)
        n_jobs = 1 if n_rows < _THREADED_ROWS else None
        backend = select_backend(backend_name, place, n_rows * len(read), n_jobs, saved_per_value=_SAVED_PER_LABEL)
        if choose_labels is not None and isinstance(read[0], Column) and not isinstance(read[1], Column):
            read[1] = choose_labels(*read)

        columns = [target for target in read if isinstance(target, Column)]
        if 0 < len(columns) < len(read):
            raise ValueError(
                f"Classification metrics can't handle a mix of labels and matrices in {' and '.join(names)}. "
                "Take the argmax of scores or one-hot rows first, or pass scores to ConfusionMatrix.update."
            )
        for column in columns[1:]:
            require_comparable(columns[0], require_length(column, n_rows, names[0]), names[0], column.name)
        indicators = [] if columns else read_indicators(read, names, backend)

        weights, is_whole = None, True
        if sample_weight is not None:
            column = read_column(sample_weight, "sample_weight")
            weights = read_weights(column, n_rows, backend, names[0])
            is_whole = column.type.name in ("bool", "int64", "uint64")
        groups = None if groups is None else _read_groups(groups, n_rows)
        on_device = place != "host" and is_on_device(*targets.values())
        batch = Batch(columns, indicators, n_rows, weights, is_whole, backend, on_device, groups)
        return count(batch) if n_rows else None


def _read_groups(data: Any, n_rows: int) -> Column:
    if (shape := getattr(data, "shape", ()))[1:] > (1,):
        raise ValueError(f"groups must be one column, got shape {shape}. Join the columns, or pass the coarsest.")
    column = read_column(read_frame(data).native_column(0) if len(shape) == 2 else data, "groups")
    if column.missing is not None:
        raise ValueError(
            f"groups has {int(column.missing.sum()):,} missing values. Give those rows a group each if they are "
            "independent, or else one for all."
        )
    return require_length(column, n_rows, "y_true")


def is_on_device(*inputs: Any) -> bool:
    """Unlike `place_of`, false for a `cudf.pandas` proxy: it may live on the GPU, but its user expects NumPy arrays."""
    return any(is_cupy(data) or is_cudf(data) or is_device_tensor(data) for data in inputs)


def deliver(array: Array, on_device: bool) -> Array:
    """The array, where the caller holds the labels."""
    return sys.modules["cupy"].asarray(array) if on_device else to_host(array)


def column_names(data: Any) -> list[Hashable] | None:
    """Those of a frame of any library, lazy or not."""
    if isinstance(data, np.ndarray):
        return None
    if is_instance(data, "polars", "LazyFrame"):
        return list(data.collect_schema())
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return list(data.column_names)
    return list(data.columns) if hasattr(type(data), "columns") else None


def warn_of_order(argument: str, names: Sequence[Hashable] | None, expected: Sequence[Hashable] | None) -> None:
    """For columns that are read by position, though names such as "P(Cat)" suggest another order."""
    if not names or not expected or names == expected:
        return
    spellings = [[str(name) for name in side] for side in (names, expected)]
    if any(given != read and sorted(given) == sorted(read) for given, read in (spellings, map(_stems, spellings))):
        warn(
            f"{argument} has the columns {brief_list(names)}, but they are read in the order {brief_list(expected)}. "
            "Put them in that order.",
            DataWarning,
        )


def _stems(names: list[str]) -> list[str]:
    """The names without case, punctuation, and the start and the end that all share."""
    texts = [re.sub(r"[\W_]", "", name.casefold()) for name in names]
    for _ in ("start", "end"):
        shared = len(commonprefix(texts))  # noqa: RUF071
        texts = [text[shared:][::-1] for text in texts]
    return texts


def read_target(data: Any, name: str) -> Any:
    """A `Column` without gaps, or a numeric matrix with several columns."""
    data = unwrap(data)
    if type(data) is np.ndarray and data.ndim == 1:  # Keep this cheap: every small update runs it.
        return require_complete(read_array(data, name))
    if issparse(data):
        if data.ndim < 2 or data.shape[1] < 2:
            raise TypeError(f"{name} is sparse, which only multilabel input may be. Pass a dense column.")
        return data
    if is_instance(data, "polars", "LazyFrame"):
        data = data.collect()
    is_list = isinstance(data, list | tuple) and len(data) > 0
    row_shape = np.shape(data[0]) if is_list else tuple(getattr(data, "shape", ()))[1:]
    if len(row_shape) != 1:
        return require_complete(read_column(data, name))
    if row_shape == (1,):
        return require_complete(read_column(read_frame(data).native_column(0), name))
    return read_matrix(data, name)[0]


def read_matrix(data: Any, argument: str) -> tuple[Array, list[Hashable] | None]:
    """Numbers of shape (rows, columns), left where they live and as narrow as they came, and the columns' names."""
    data = unwrap(data)
    if data is None or isinstance(data, Number):
        raise TypeError(f"{argument} must hold a score for each row, got {data!r}. Pass a list, an array or a frame.")
    if issparse(data):
        raise TypeError(f"Sparse data was passed for {argument}, but dense data is required. Use .toarray().")
    if isinstance(data, list | tuple) and data and np.ndim(data[0]) == 2:  # As a multi-output model gives.
        raise ValueError(f"{argument} is a list of matrices. Pass np.column_stack([p[:, 1] for p in proba]).")
    if is_array(data) and data.ndim in (1, 2) and data.dtype.char in "?bBhHiIlLqQefd" and not hasattr(data, "mask"):
        matrix = data if is_cupy(data) else np.asarray(data, dtype=data.dtype.newbyteorder("="))
        if matrix.shape[1:] != (0,):
            return matrix[:, None] if matrix.ndim == 1 else matrix, None
    if is_instance(data, "pandas.api.extensions", "ExtensionArray") or isinstance(data, range):
        return _numbers(data, argument)[:, None], None
    frame = read_frame(data)
    columns = [_numbers(frame.native_column(at), argument) for at in range(len(frame.names))]
    if not columns:
        raise ValueError(f"{argument} has no columns. Pass one for each class, or the positive class's alone.")
    xp = namespace(columns[0])
    matrix = columns[0][:, None] if len(columns) == 1 else xp.stack([xp.asarray(column) for column in columns]).T
    return matrix, frame.names if frame.has_names else None


def _numbers(data: Any, argument: str) -> Array:
    try:
        column = read_column(data, argument)
    except ColumnTypeError as error:
        raise ColumnTypeError(
            f"{argument} must hold one number in each cell. If each row holds a list, pass np.stack of those lists."
        ) from error
    if column.type.kind != "number" and column.type != EMPTY:
        raise ColumnTypeError(
            f"{argument} must hold numbers, but holds {column.type}. Pass scores, or flags of 0 and 1. "
            "For multioutput labels, score one column at a time."
        )
    if column.missing is not None:
        raise missing_scores(argument, column.missing)
    return as_floats(column, HOST) if column.type == DECIMAL else column.decoded().values


def missing_scores(argument: str, is_missing: Array) -> ValueError:
    return ValueError(f"{argument} has missing scores in {int(is_missing.sum()):,} rows. Drop or fill each NaN.")


def read_indicators(matrices: list[Any], names: list[str], backend: Backend) -> list[Any]:
    if len({matrix.shape for matrix in matrices}) > 1:
        shapes = " and ".join(f"{name} is {matrix.shape}" for name, matrix in zip(names, matrices, strict=True))
        raise ValueError(f"Found inconsistent numbers of samples or labels: {shapes}. Give them one shape.")
    is_sparse = any(map(issparse, matrices))
    indicators = []
    for name, matrix in zip(names, matrices, strict=True):
        if is_sparse:
            matrix = csr_array(matrix if issparse(matrix) else HOST.asarray(matrix), copy=True)
            matrix.sum_duplicates()
        values = matrix.data if is_sparse else matrix
        if values.dtype != bool and ((values != 0) & (values != 1)).any():
            raise ValueError(
                f"{name} is a matrix, so it must hold only 0 and 1: continuous-multioutput and "
                "multiclass-multioutput are not supported. Threshold the scores, or take their argmax."
            )
        matrix = matrix.astype(bool, copy=False)
        indicators.append(matrix if is_sparse else backend.asarray(matrix))
    return indicators


class _MisalignedError(Exception):
    """Partitions with the same number hold different numbers of rows."""


def reduce_rows(count: Callable[..., Any], inputs: Mapping[str, Any], **optional: Any) -> Any:
    """`count(**inputs, **optional)`; for Dask collections, its sum over the partitions that give one, or None.

    Rows pair by position. The lengths of partitions cost a pass of their own, so they are found only when needed.
    """
    inputs = {**inputs, **{name: data for name, data in optional.items() if data is not None}}
    if not any(map(is_dask, inputs.values())):
        return count(**inputs)
    from dask import compute, delayed

    def add_up(pieces: Mapping[str, Sequence[Any]]) -> Any:
        count_piece = delayed(partial(_count_aligned, count, list(pieces)))
        summaries = [count_piece(*parts) for parts in zip(*pieces.values(), strict=True)]
        return reduce_as_tree(summaries, lambda a, *rest: sum(rest, a), _FAN_IN).compute() if summaries else None

    pieces = {name: partitions_of(data, name) for name, data in inputs.items() if is_dask(data)}
    if len(pieces) == len(inputs) and len(set(map(len, pieces.values()))) == 1:
        with suppress(_MisalignedError):
            return add_up(pieces)

    (lengths,) = compute({name: [delayed(length_of)(part) for part in parts] for name, parts in pieces.items()})
    edges = {name: [0, *accumulate(lengths.get(name) or [length_of(data)])] for name, data in inputs.items()}
    if len({positions[-1] for positions in edges.values()}) > 1:
        sizes = ", ".join(f"{name} has {positions[-1]:,}" for name, positions in edges.items())
        raise ValueError(f"Found inconsistent numbers of samples: {sizes}. Rows pair by position.")
    cuts = sorted(set().union(*edges.values()))

    def cut(name: str, start: int, stop: int) -> Any:
        number = bisect_right(edges[name], start) - 1
        return delayed(slice_rows)(pieces[name][number], start - edges[name][number], stop - edges[name][number])

    for name, data in inputs.items():
        pieces[name] = [cut(name, *span) for span in pairwise(cuts)] if name in pieces else cut_in_memory(data, cuts)
    return add_up(pieces)


def _count_aligned(count: Callable[..., Any], names: list[str], *parts: Any) -> Any:
    if len(set(map(length_of, parts))) > 1:
        raise _MisalignedError
    return count(**dict(zip(names, parts, strict=True)))
