"""A call's options, labels and weights: checked, read and counted, in memory or by Dask partition."""

import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray, spmatrix

from gpu_mte.arrays import Array, is_array, is_cudf, is_cupy, is_dask, is_instance, namespace, to_host
from gpu_mte.backends import Backend, Place, select_backend
from gpu_mte.data.column import INTEGER, Column, as_floats, require_length
from gpu_mte.data.frames import is_device_tensor, place_of, read_column, read_frame, read_weights, unwrap
from gpu_mte.data.partitions import cut_in_memory, length_of, partitions_of, reduce_as_tree, slice_rows
from gpu_mte.data.plain_columns import read_array
from gpu_mte.errors import DataWarning, warn
from gpu_mte.limits import explain_memory_errors, require_rows
from gpu_mte.metrics.labels import HOST, require_comparable, require_complete

Labels: TypeAlias = ArrayLike | sparray | spmatrix
"""One label a row, or a matrix of 0 and 1, in any supported container."""

IN_BATCHES = "Add the rows in batches with ConfusionMatrix.update, or pass Dask collections."

_SAVED_PER_LABEL = 1e-9
"""Seconds that the compiled count saves on each label. `auto` weighs this against the time to load it."""
_THREADED_ROWS = 2**18
"""With fewer rows, threads cost more than they save."""
_FAN_IN = 8


def require_option(name: str, value: Any, options: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}.")


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}.")


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}.")


def brief_list(values: Sequence[Any] | Any, most: int = 12) -> str:
    """The first few values, for a message."""
    shown = values[:most].tolist() if isinstance(values, np.ndarray) else list(values[:most])
    return str(shown) if len(values) <= most else f"{str(shown)[:-1]}, ...]"


def require_weight(total: float) -> None:
    if not total:
        raise ValueError("sample_weight is zero for every row. It must contain at least one non-zero number.")


def undefined_value(zero_division: Any) -> float:
    """The score that stands for 0/0."""
    if isinstance(zero_division, str) and zero_division == "warn":
        return 0.0
    if isinstance(zero_division, Real) and (zero_division in (0, 1) or math.isnan(zero_division)):
        return float(zero_division)
    raise ValueError(f"zero_division must be 'warn', 0, 1 or numpy.nan, got {zero_division!r}.")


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
    groups: Column | None = None

    @property
    def total(self) -> float:
        return self.n_rows if self.weights is None else float(self.weights.sum())

    @property
    def holds_plain_integers(self) -> bool:
        return not self.indicators and all(c.indices is None and c.type == INTEGER for c in self.columns)

    def require_single_label(self) -> None:
        if self.indicators:
            raise ValueError(
                "multilabel-indicator is not supported by this metric. Pass one label per row (the argmax "
                "of one-hot rows), or use multilabel_confusion_matrix."
            )


@dataclass(frozen=True)
class ScoreColumns:
    """Asks for a matrix of predictions to be read as class scores, for these labels or for 0, 1, 2..."""

    labels: Column | None


def _read_batch(
    targets: Mapping[str, Any],
    sample_weight: Any,
    backend_name: str,
    place: Place,
    scores: ScoreColumns | None,
) -> Batch:
    """`targets` maps argument names to labels in any container."""
    names = list(targets)
    read = [read_target(data, name) for name, data in targets.items()]
    n_rows = n_rows_of(read[0])
    require_rows(n_rows, IN_BATCHES)
    n_jobs = 1 if n_rows < _THREADED_ROWS else None
    backend = select_backend(backend_name, place, n_rows * len(read), n_jobs, saved_per_value=_SAVED_PER_LABEL)
    if scores is not None and not isinstance(read[1], Column) and isinstance(read[0], Column):
        read[1] = _best_labels(read[1], read[0], scores.labels)

    columns = [require_complete(target) for target in read if isinstance(target, Column)]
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
        is_whole = not n_rows or column.type.name in ("bool", "int64", "uint64")
    on_device = place != "host" and is_on_device(*targets.values())
    return Batch(columns, indicators, n_rows, weights, is_whole, backend, on_device)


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


def _warn_of_column_order(targets: Mapping[str, Any]) -> None:
    """Indicator columns pair by position, as in scikit-learn, even where their names say otherwise."""
    (first, expected), *others = [(name, column_names(data)) for name, data in targets.items()]
    for other, names in others:
        if expected and names and names != expected and set(names) == set(expected):
            warn(
                f"{first} has the columns {brief_list(expected)} and {other} has them in another order, "
                f"{brief_list(names)}. Columns pair by position, so pass {other}[{first}.columns].",
                DataWarning,
            )


def n_rows_of(target: Any) -> int:
    return len(target) if isinstance(target, Column) else int(target.shape[0])


def read_target(data: Any, name: str) -> Any:
    """A `Column`, or a numeric matrix with several columns."""
    data = unwrap(data)
    if type(data) is np.ndarray and data.ndim == 1:  # Keep this cheap: every small update runs it.
        return read_array(data, name)
    if issparse(data):
        if data.ndim < 2 or data.shape[1] < 2:
            raise TypeError(f"{name} is sparse, which only multilabel input may be. Pass a dense column.")
        return data
    if is_instance(data, "polars", "LazyFrame"):
        data = data.collect()
    is_nested = isinstance(data, list | tuple) and data and np.ndim(data[0]) > 0
    if not is_nested and len(getattr(data, "shape", ())) != 2:
        return read_column(data, name)
    if is_array(data) and data.shape[1] > 1 and data.dtype.kind in "biuf" and not hasattr(data, "mask"):
        return data if is_cupy(data) else np.asarray(data)
    frame = read_frame(data)
    columns = [read_column(frame.native_column(position), name) for position in range(len(frame.names))]
    if len(columns) == 1:
        return columns[0]
    if not columns or any(column.type.kind not in ("number", "empty") for column in columns):
        raise ValueError(
            f"{name} has {len(columns)} columns, so it must hold numbers: multiclass-multioutput is not "
            "supported. Score one column at a time, or use scikit-learn's MultiLabelBinarizer."
        )
    backend = HOST if frame.place == "host" else select_backend("cupy", frame.place, frame.n_rows)
    return backend.xp.stack([as_floats(require_complete(column), backend) for column in columns], axis=1)


def _best_labels(scores: Any, true: Column, listed: Column | None) -> Column:
    """The label with the highest score in each row; the first, where several tie."""
    if issparse(scores):
        raise TypeError("Class scores must be dense. Pass y_pred.toarray(), or the predicted labels.")
    n_columns = scores.shape[1]
    if listed is not None and len(listed) != n_columns:
        raise ValueError(f"y_pred has {n_columns} columns of scores for {len(listed)} labels. Give one each.")
    if listed is None and len(true) and not _are_column_numbers(require_complete(true), n_columns):
        raise ValueError(
            f"y_true has labels other than 0 to {n_columns - 1}, so the columns of scores cannot be told "
            "apart. Name them with ConfusionMatrix(labels=model.classes_)."
        )
    if scores.dtype.kind == "f" and len(scores) and namespace(scores).isnan(scores.max()):
        raise ValueError("y_pred has missing scores (NaN). Drop those rows or fill the scores in.")
    best = Column("y_pred", INTEGER, scores.argmax(axis=1))
    return best if listed is None else replace(listed, name="y_pred", indices=best.values)


def _are_column_numbers(true: Column, n_columns: int) -> bool:
    if true.type.kind != "number" or not is_array(true.values):
        return False
    values = true.decoded().values
    return bool((values.min() >= 0) & (values.max() < n_columns))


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


class Mergeable(Protocol):
    @property
    def total(self) -> float: ...

    def merge(self, other: Self) -> Self: ...


Summary = TypeVar("Summary", bound=Mergeable)


@dataclass(frozen=True)
class WeightedSum:
    """A sum over rows, and the weight of those rows."""

    value: Any
    total: float

    def merge(self, other: "WeightedSum") -> "WeightedSum":
        return WeightedSum(self.value + other.value, self.total + other.total)


class _MisalignedError(Exception):
    """Partitions with the same number hold different numbers of rows."""


def summarise(
    count: Callable[[Batch], Summary], targets: Mapping[str, Any], sample_weight: Any, backend: str, groups: Any = None
) -> Summary:
    """`count` of all rows, of which some must have weight."""
    return require_summary(summarise_any(count, targets, sample_weight, backend, groups=groups))


def require_summary(summary: Summary | None) -> Summary:
    if summary is None:
        raise ValueError("Found empty input: a score needs at least 1 row of labels.")
    require_weight(summary.total)
    return summary


def summarise_any(
    count: Callable[[Batch], Summary | None],
    targets: Mapping[str, Any],
    sample_weight: Any,
    backend: str,
    scores: ScoreColumns | None = None,
    groups: Any = None,
) -> Summary | None:
    """`count` of all rows, or None if there is none."""
    _warn_of_column_order(targets)
    optional = {"sample_weight": sample_weight, "groups": groups}
    inputs = {**targets, **{name: data for name, data in optional.items() if data is not None}}
    summary: Summary | None = reduce_rows(partial(_count_rows, count, list(inputs), backend, scores), inputs)
    return summary


def _count_rows(
    count: Callable[[Batch], Summary | None],
    names: list[str],
    backend: str,
    scores: ScoreColumns | None,
    *data: Any,
) -> Summary | None:
    targets = dict(zip(names, data, strict=True))
    sample_weight, groups = targets.pop("sample_weight", None), targets.pop("groups", None)
    place = place_of(*targets.values())
    with explain_memory_errors(backend in ("cupy", "cudf") or place != "host", IN_BATCHES):
        batch = _read_batch(targets, sample_weight, backend, place, scores)
        if groups is not None:
            batch = replace(batch, groups=_read_groups(groups, batch.n_rows))
        return count(batch) if batch.n_rows else None


def reduce_rows(count_rows: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """`count_rows(*inputs.values())`; for Dask collections, of each partition and then merged.

    Rows pair by position. The lengths of partitions cost a pass of their own, so they are found only when needed.
    """
    if not any(map(is_dask, inputs.values())):
        return count_rows(*inputs.values())
    from dask import compute, delayed

    partitions = {name: partitions_of(data, name) for name, data in inputs.items() if is_dask(data)}
    if len(partitions) == len(inputs) and len(set(map(len, partitions.values()))) == 1:
        count_aligned = delayed(partial(_count_aligned, count_rows))
        try:
            return _reduce([count_aligned(*parts) for parts in zip(*partitions.values(), strict=True)])
        except _MisalignedError:
            pass

    (lengths,) = compute({name: [delayed(length_of)(part) for part in parts] for name, parts in partitions.items()})
    ends = {name: list(accumulate(lengths.get(name) or [length_of(data)])) for name, data in inputs.items()}
    if len({positions[-1] for positions in ends.values()}) > 1:
        sizes = ", ".join(f"{name} has {positions[-1]:,}" for name, positions in ends.items())
        raise ValueError(f"Found inconsistent numbers of samples: {sizes}. Rows pair by position.")
    cuts = sorted({0}.union(*ends.values()))
    pieces = [
        _cut_partitions(partitions[name], ends[name], cuts) if name in partitions else cut_in_memory(data, cuts)
        for name, data in inputs.items()
    ]
    return _reduce([delayed(count_rows)(*parts) for parts in zip(*pieces, strict=True)])


def _count_aligned(count_rows: Callable[..., Any], *parts: Any) -> Any:
    if len(set(map(length_of, parts))) > 1:
        raise _MisalignedError
    return count_rows(*parts)


def _cut_partitions(partitions: Sequence[Any], ends: Sequence[int], cuts: Sequence[int]) -> list[Any]:
    from dask import delayed

    starts, number, pieces = [0, *ends], 0, []
    for start, stop in pairwise(cuts):
        while ends[number] < stop:
            number += 1
        pieces.append(delayed(slice_rows)(partitions[number], start - starts[number], stop - starts[number]))
    return pieces


def _reduce(summaries: list[Any]) -> Any:
    return reduce_as_tree(summaries, _merge, _FAN_IN).compute() if summaries else None


def _merge(*summaries: Summary | None) -> Summary | None:
    present = [summary for summary in summaries if summary is not None]
    return reduce(lambda a, b: a.merge(b), present) if present else None
