"""One partition of X with its share of the other training arguments, and how a second pass recognises it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask import compute, config, delayed
from dask.base import tokenize

from gpu_mte.arrays import Array, is_array, is_cudf, is_dask, is_instance, namespace, take, to_host
from gpu_mte.backends import Backend, Place, select_backend
from gpu_mte.data.column import Column
from gpu_mte.data.frames import Frame, place_of, read_frame
from gpu_mte.data.partitions import cut_in_memory, length_of, partitions_of, reduce_as_tree
from gpu_mte.encoding.batch import Batch, Inputs, Plan, TargetNames, as_target_names, is_name, read_inputs
from gpu_mte.encoding.keys.base import calibration_rows
from gpu_mte.encoding.state import State

_SAMPLE_ROWS = 128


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

    def batch(self, plan: Plan, backend_name: str) -> Batch:
        inputs = self.read()
        return Batch.read(plan, inputs, task_backend(backend_name, inputs.frame))

    def take(self, positions: Any) -> "Part":
        return Part({name: _take(data, positions) for name, data in self.rows.items()}, self.names)

    def after(self, earlier: "Part") -> "Part":
        return Part({name: _join(earlier.rows[name], data) for name, data in self.rows.items()}, self.names)

    def fingerprint(self, columns: list[Any]) -> str:
        """Of a sample of these key columns, and of the targets and all else that decides who sees them."""
        if not len(self):
            return ""
        step = max(1, len(self) // _SAMPLE_ROWS)
        sample = self.rows["X"].iloc[::step]
        sample = sample[columns] if sample.ndim == 2 else sample
        keys = (sample.to_pandas() if is_cudf(sample) else sample).to_numpy(dtype=object).tolist()
        inputs = self.read()
        others = [*inputs.targets, inputs.sample_weight, inputs.groups, inputs.fold_ids, inputs.time]
        return str(tokenize(repr([keys, *(_digest(column, step) for column in others if column is not None)])))


# dask-cuda spills only what it knows to hold device memory. Its workers have loaded this before any task arrives.
if _device_objects := sys.modules.get("dask_cuda.is_device_object"):
    _device_objects.is_device_object.register(Part, lambda part: place_of(*part.rows.values()) != "host")


def task_backend(name: str, frame: Frame) -> Backend:
    """One thread, since Dask already runs a task on each core."""
    return select_backend(name, frame.place, frame.n_rows * len(frame.names), n_jobs=1)


def partition_seed(batch: Batch, number: int) -> int:
    return (batch.options.seed + number * 0x3779B1) % 2**31


def merging_backend(name: str, states: Sequence[State]) -> Backend:
    place: Place = "cudf" if states[0].schema.library == "cudf" else "host"
    return select_backend(name, place, sum(state.n_codes for state in states), n_jobs=1)


def sort_arguments(X: Any, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that are names or None, and those that are values."""
    arguments = {**arguments, "y": as_target_names(arguments["y"], list(X.columns) if X.ndim == 2 else [])}
    names = {
        name: value
        for name, value in arguments.items()
        if value is None or is_name(value) or type(value) is TargetNames
    }
    return names, {name: value for name, value in arguments.items() if name not in names}


def keeps_partitions(data: Any) -> bool:
    """Whether this is a Dask frame whose partitions stay apart. Dask joins narrow Parquet reads that are mapped."""
    if not is_instance(data, "dask.dataframe", "DataFrame", "Series"):
        return False
    return bool(data.map_partitions(len, meta=data._meta).optimize().npartitions == data.npartitions)


def split_into_parts(X: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """A delayed `Part` for each partition of X."""
    require_frame(X)
    names, values = sort_arguments(X, arguments)
    rows = {"X": partitions_of(X, "X") if values else own_partitions(X)}
    for name, value in values.items():
        if is_dask(value):
            rows[name] = partitions_of(value, name)
            if len(rows[name]) != len(rows["X"]):
                raise ValueError(_misaligned(name, f"{len(rows[name])} partitions and X has {len(rows['X'])}"))
            continue
        cuts = [0, *accumulate(compute(*map(delayed(len), rows["X"])))]
        if length_of(value) != cuts[-1]:
            raise ValueError(_misaligned(name, f"{length_of(value):,} rows and X has {cuts[-1]:,}"))
        rows[name] = cut_in_memory(_as_array_or_pandas(value), cuts)
    return [delayed(make_part)(list(rows), names, *pieces) for pieces in zip(*rows.values(), strict=True)]


def own_partitions(X: Any) -> list[Any]:
    """X's own partitions, so that the features line up with them. Tuning would join those of a narrow Parquet read."""
    with config.set({"optimization.tune.active": False}):
        pieces = list(X.to_delayed())
    return pieces if len(pieces) == X.npartitions else partitions_of(X, "X")


def sample_parts(parts: Sequence[Any]) -> Any:
    """A delayed `Part` of the rows that would calibrate the keys of a fit in memory."""
    starts = [0, *accumulate(compute(*map(delayed(len), parts)))]
    rows = calibration_rows(starts[-1])
    own_rows = [rows[(rows >= start) & (rows < stop)] - start for start, stop in pairwise(starts)]
    samples = [delayed(Part.take)(part, own) for part, own in zip(parts, own_rows, strict=True) if len(own)]
    return reduce_as_tree(samples[::-1], lambda later, *earlier: reduce(Part.after, earlier, later), fan_in=2)


def require_frame(X: Any) -> None:
    if not is_instance(X, "dask.dataframe", "DataFrame", "Series"):
        raise TypeError(f"X is a Dask {type(X).__name__}. Pass a Dask DataFrame, for example from dd.from_dask_array.")


def make_part(arguments: list[str], names: Mapping[str, Any], *pieces: Any) -> Part:
    for name, piece in zip(arguments, pieces, strict=True):
        if len(piece) != len(pieces[0]):
            raise ValueError(_misaligned(name, f"a partition of {len(piece):,} rows where X has {len(pieces[0]):,}"))
    return Part(dict(zip(arguments, pieces, strict=True)), names)


def _misaligned(name: str, what: str) -> str:
    return f"{name} has {what}. Rows pair by position, so make it a column of X and pass that column's name."


def _digest(column: Column, step: int) -> Any:
    """A checksum of every row and its position or, for text, a sample."""
    rows = column.values if column.indices is None else column.indices
    if not is_array(rows):
        return to_host(take(rows, np.arange(0, len(rows), step))).to_pylist()
    words = rows.astype("float64", copy=False).view("int64") if rows.dtype.kind == "f" else rows.astype("int64")
    words = words ^ (words >> 32)  # The low bits of a round float are all zero.
    words *= namespace(rows).arange(1, len(rows) + 1)
    return int(words.sum())


def _as_array_or_pandas(data: Any) -> Any:
    """In a form whose rows can be taken and joined."""
    if is_array(data) or hasattr(data, "iloc"):
        return data
    if is_instance(data, "polars", "Series", "DataFrame"):
        return data.to_pandas(use_pyarrow_extension_array=True)
    if isinstance(data, pa.Array | pa.ChunkedArray | pa.Table):
        return data.to_pandas(types_mapper=pd.ArrowDtype)
    return pd.Series(data) if hasattr(data, "dtype") else np.array(data, dtype=object)


def _take(data: Any, positions: Any) -> Any:
    return getattr(data, "iloc", data)[positions]


def _join(first: Any, second: Any) -> Any:
    if hasattr(first, "iloc"):
        return sys.modules["cudf" if is_cudf(first) else "pandas"].concat([first, second])
    return namespace(first).concatenate([first, second])


@dataclass(frozen=True)
class SecondPass:
    plan: Plan
    backend_name: str
    names: list[str]
    fingerprints: list[str]
    """Of each partition when it was fitted."""
    encode_block: Callable[..., Array]

    @property
    def knows_parts_apart(self) -> bool:
        filled = list(filter(None, self.fingerprints))
        return len(set(filled)) == len(filled)

    def encode(self, part: Part, number: int | None, *extras: Any) -> Any:
        """Without a `number`, the partition is recognised by its fingerprint."""
        fingerprint = part.fingerprint(self.plan.columns_read)
        if number is None and fingerprint in self.fingerprints:
            number = self.fingerprints.index(fingerprint)
        if number is None or fingerprint != self.fingerprints[number]:
            raise ValueError(
                "A partition has other rows, or another order, than when it was fitted, so rows would meet their own "
                "targets. A shuffle, merge, sample or random column does this: persist X, or save it, before "
                "fit_transform."
            )
        block = np.empty((len(self.names), 0), self.plan.settings.dtype)
        if len(part):
            block = self.encode_block(part, self.plan, self.backend_name, number, *extras)
        return self.plan.schema.build(read_frame(part.rows["X"]), block, self.names)
