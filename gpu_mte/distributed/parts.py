"""One partition of X with its share of the other training arguments, and how a second pass recognises it."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from dask import compute, config, delayed
from dask.base import tokenize
from dask.sizeof import sizeof

from gpu_mte.arrays import Array, is_array, is_cudf, is_dask, is_instance, namespace, take, to_host
from gpu_mte.backends import Backend, Place, select_backend
from gpu_mte.data.column import Column
from gpu_mte.data.frames import Frame, place_of, read_frame
from gpu_mte.data.partitions import cut_in_memory, partitions_of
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

    @classmethod
    def of(cls, arguments: list[str], names: Mapping[str, Any], X: Any, *others: Any) -> "Part":
        rows = dict(zip(arguments, [X, *others], strict=True))
        for name, piece in rows.items():
            if len(piece) != len(X):
                raise _misaligned(name, f"a partition of {len(piece):,} rows where X has {len(X):,}")
        return cls(rows, names)

    def __len__(self) -> int:
        return len(self.rows["X"])

    def __sizeof__(self) -> int:
        return int(sizeof(list(self.rows.values())))

    def read(self) -> Inputs:
        return read_inputs(**self.rows, **self.names)

    def apply(self, function: Callable[..., Any], plan: Plan, backend_name: str, *arguments: Any) -> Any:
        """`function` of these rows as a batch, and of the arguments. None if there are no rows."""
        if not len(self):
            return None
        inputs = self.read()
        return function(Batch.read(plan, inputs, task_backend(backend_name, inputs.frame)), *arguments)

    def take(self, positions: Any) -> "Part":
        return Part({name: getattr(data, "iloc", data)[positions] for name, data in self.rows.items()}, self.names)

    @staticmethod
    def join(*parts: "Part | None") -> "Part":
        filled = list(filter(None, parts))
        if not filled:
            return Part({"X": ()}, {})
        return Part({name: _join([own.rows[name] for own in filled]) for name in filled[0].rows}, filled[0].names)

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


@dataclass(frozen=True)
class Job:
    parts: list[Any]
    """Each a delayed `Part`."""
    plan: Plan
    backend_name: str

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The delayed `Part.apply` of each part."""
        return self.each_with(function, *([own] * len(self.parts) for own in arguments))

    def each_with(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        """Likewise, where each argument has a value for each part."""
        shared = opaque(function), opaque(self.plan), self.backend_name
        return [delayed(Part.apply)(part, *shared, *own) for part, *own in zip(self.parts, *arguments, strict=True)]

    def fingerprints(self) -> Any:
        return delayed(list)([delayed(Part.fingerprint)(part, self.plan.columns_read) for part in self.parts])


def opaque(value: Any) -> Any:
    """A single key of the graph, which Dask neither looks into nor hashes, and which each worker fetches once."""
    return delayed(value, traverse=False, pure=False)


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


def split_into_parts(X: Any, arguments: Mapping[str, Any]) -> list[Any]:
    """A delayed `Part` for each partition of X."""
    require_frame(X)
    names, values = sort_arguments(X, arguments)
    rows = {"X": partitions_of(X, "X") if values else own_partitions(X)}
    for name, value in values.items():
        rows[name] = partitions_of(value, name) if is_dask(value) else _cut_like(rows["X"], value, name)
        if len(rows[name]) != len(rows["X"]):
            raise _misaligned(name, f"{len(rows[name])} partitions and X has {len(rows['X'])}")
    return [delayed(Part.of)(list(rows), names, *pieces) for pieces in zip(*rows.values(), strict=True)]


def _cut_like(partitions: list[Any], data: Any, name: str) -> list[Any]:
    """Delayed pieces of a column in memory, in a form whose rows can be taken and joined."""
    starts = find_starts(partitions)
    if len(data) != starts[-1]:
        raise _misaligned(name, f"{len(data):,} rows and X has {starts[-1]:,}")
    if not is_array(data) and not hasattr(data, "iloc"):
        data = data.to_pandas() if hasattr(data, "to_pandas") else np.array(data, dtype=object)
    return cut_in_memory(data, starts)


def own_partitions(X: Any) -> list[Any]:
    """X's own partitions, so that the features line up with them. Tuning would join those of a narrow Parquet read."""
    with config.set({"optimization.tune.active": False}):
        pieces = list(X.to_delayed())
    return pieces if len(pieces) == X.npartitions else partitions_of(X, "X")


def find_starts(parts: Sequence[Any]) -> list[int]:
    """The number of each part's first row, and then of all rows."""
    return [0, *accumulate(compute(*map(delayed(len), parts)))]


def sample_parts(parts: Sequence[Any]) -> Any:
    """A delayed `Part` of the rows that would calibrate the keys of a fit in memory."""
    starts = find_starts(parts)
    rows = calibration_rows(starts[-1])
    own_rows = [rows[(rows >= start) & (rows < stop)] - start for start, stop in pairwise(starts)]
    return delayed(Part.join)(*map(delayed(Part.take), parts, own_rows))


def require_frame(X: Any) -> None:
    if not is_instance(X, "dask.dataframe", "DataFrame", "Series"):
        raise TypeError(f"X is a Dask {type(X).__name__}. Pass a Dask DataFrame, for example from dd.from_dask_array.")


def _misaligned(name: str, what: str) -> ValueError:
    return ValueError(f"{name} has {what}. Rows pair by position, so make it a column of X and pass its name.")


def _digest(column: Column, step: int) -> Any:
    """A checksum of every row and its position or, for text, a sample."""
    rows = column.values if column.indices is None else column.indices
    if not is_array(rows):
        return to_host(take(rows, np.arange(0, len(rows), step))).to_pylist()
    words = rows.astype("float64", copy=False).view("int64") if rows.dtype.kind == "f" else rows.astype("int64")
    words = words ^ (words >> 32)  # The low bits of a round float are all zero.
    words *= namespace(rows).arange(1, len(rows) + 1)
    return int(words.sum())


def _join(pieces: list[Any]) -> Any:
    if hasattr(pieces[0], "iloc"):
        return sys.modules["cudf" if is_cudf(pieces[0]) else "pandas"].concat(pieces)
    return namespace(pieces[0]).concatenate(pieces)


@dataclass(frozen=True)
class SecondPass:
    plan: Plan
    backend_name: str
    names: list[str]
    fingerprints: list[str]
    """Of each partition when it was fitted."""
    encode_block: Callable[..., Array]

    def encode(self, part: Part, number: int | None, extra: Any) -> Any:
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
        block = part.apply(self.encode_block, self.plan, self.backend_name, number, extra)
        if block is None:
            block = np.empty((len(self.names), 0), self.plan.settings.dtype)
        return self.plan.schema.build(read_frame(part.rows["X"]), block, self.names)
