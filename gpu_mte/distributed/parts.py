"""One partition of X together with its share of the other training arguments."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from dask import compute, delayed
from dask.base import tokenize

from gpu_mte.arrays import is_cudf, is_dask, is_instance, namespace
from gpu_mte.backends import select_backend
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.frames import Frame
from gpu_mte.data.partitions import cut_in_memory, length_of, partitions_of
from gpu_mte.encoding.batch import Batch, Job
from gpu_mte.encoding.inputs import Inputs, is_name, read_inputs


@dataclass(frozen=True)
class Part:
    rows: Mapping[str, Any]
    """X, and each argument that was passed as values."""
    names: Mapping[str, Any]
    """Each argument that was passed as a name, or not at all."""

    def __len__(self) -> int:
        return len(self.rows["X"])

    def __sizeof__(self) -> int:
        from dask.sizeof import sizeof

        return int(sizeof(list(self.rows.values())))

    def read(self) -> Inputs:
        return read_inputs(**self.rows, **self.names)

    def batch(self, job: Job, backend_name: str) -> Batch:
        inputs = self.read()
        return Batch(job, inputs, task_backend(backend_name, inputs.frame))

    def take(self, positions: Any) -> "Part":
        return Part({name: _take(data, positions) for name, data in self.rows.items()}, self.names)

    def after(self, earlier: "Part") -> "Part":
        return Part({name: _join(earlier.rows[name], data) for name, data in self.rows.items()}, self.names)

    def fingerprint(self, columns: list[Any]) -> str:
        """Of these columns in a sample of the rows, in order."""
        sample = self.rows["X"].iloc[:: max(1, len(self) // 128)]
        sample = sample[columns] if sample.ndim == 2 else sample
        return str(tokenize(repr((sample.to_pandas() if is_cudf(sample) else sample).to_numpy(dtype=object).tolist())))


def task_backend(name: str, frame: Frame) -> Backend:
    """One thread, since Dask already runs a task on each core."""
    return select_backend(name, frame.place, frame.n_rows * len(frame.names), n_jobs=1)


def sort_arguments(X: Any, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are names or None, and those that are values."""
    names = {name: value for name, value in arguments.items() if value is None or _names_columns(value, X)}
    return names, {name: value for name, value in arguments.items() if name not in names}


def keeps_partitions(data: Any) -> bool:
    """Whether this is a Dask frame whose partitions the optimiser leaves apart. It joins narrow Parquet reads."""
    return (
        is_instance(data, "dask.dataframe", "DataFrame", "Series") and data.optimize().npartitions == data.npartitions
    )


def split_into_parts(X: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """A delayed `Part` for each partition of X."""
    require_frame(X)
    names, values = sort_arguments(X, arguments)
    rows = {"X": partitions_of(X, "X") if values else list(X.to_delayed())}
    for name, value in values.items():
        if is_dask(value):
            rows[name] = partitions_of(value, name)
            if len(rows[name]) != len(rows["X"]):
                raise ValueError(_misaligned(name, f"{len(rows[name])} partitions and X has {len(rows['X'])}"))
            continue
        cuts = [0, *accumulate(compute(*map(delayed(len), rows["X"])))]
        if length_of(value) != cuts[-1]:
            raise ValueError(_misaligned(name, f"{length_of(value):,} rows and X has {cuts[-1]:,}"))
        rows[name] = cut_in_memory(np.array(value, dtype=object) if isinstance(value, list) else value, cuts)
    return [delayed(make_part)(list(rows), names, *pieces) for pieces in zip(*rows.values(), strict=True)]


def require_frame(X: Any) -> None:
    if not is_instance(X, "dask.dataframe", "DataFrame", "Series"):
        raise TypeError(f"X is a Dask {type(X).__name__}. Pass a Dask DataFrame, for example from dd.from_dask_array.")


def _names_columns(value: Any, X: Any) -> bool:
    is_short_list = isinstance(value, list | tuple) and X.ndim == 2 and len(value) < len(X.columns)
    return is_name(value) or (is_short_list and all(isinstance(name, str) and name in X.columns for name in value))


def make_part(arguments: list[str], names: Mapping[str, Any], *pieces: Any) -> Part:
    for name, piece in zip(arguments, pieces, strict=True):
        if len(piece) != len(pieces[0]):
            raise ValueError(_misaligned(name, f"a partition of {len(piece):,} rows where X has {len(pieces[0]):,}"))
    return Part(dict(zip(arguments, pieces, strict=True)), names)


def _misaligned(name: str, what: str) -> str:
    return f"{name} has {what}. Rows pair by position, so make it a column of X and pass that column's name."


def _take(data: Any, positions: Any) -> Any:
    return getattr(data, "iloc", data)[positions]


def _join(first: Any, second: Any) -> Any:
    if hasattr(first, "iloc"):
        return sys.modules["cudf" if is_cudf(first) else "pandas"].concat([first, second])
    return namespace(first).concatenate([first, second])
