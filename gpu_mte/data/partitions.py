"""Dask collections as lists of delayed partitions. Dask is imported only when one is passed."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from gpu_mte.arrays import is_instance


def partitions_of(collection: Any, name: str) -> list[Any]:
    # Optimising each collection alone would run a shared shuffle once for each, and the orders could differ.
    if is_instance(collection, "dask.array", "Array"):
        if collection.ndim not in (1, 2):
            raise ValueError(f"{name} must have one or two dimensions, got shape {collection.shape}.")
        if collection.ndim == 2:
            collection = collection.rechunk({1: -1})
        return list(collection.to_delayed(optimize_graph=False).ravel())
    if not is_instance(collection, "dask.dataframe", "Series", "DataFrame"):
        raise TypeError(f"{name} is a Dask {type(collection).__name__}. Pass a Dask Series or array.")
    return list(collection.to_delayed(optimize_graph=False))


def length_of(data: Any) -> int:
    return int(data.shape[0]) if hasattr(data, "shape") else len(data)


def slice_rows(data: Any, start: int, stop: int | None) -> Any:
    return getattr(data, "iloc", data)[start:stop]


def cut_in_memory(data: Any, cuts: Sequence[int]) -> list[Any]:
    """Delayed pieces of a column that is not a Dask collection, from each cut to the next."""
    from dask import delayed

    return [delayed(slice_rows(data, start, stop), traverse=False) for start, stop in pairwise(cuts)]


def reduce_as_tree(parts: Sequence[Any], merge: Callable[..., Any], fan_in: int) -> Any:
    """The delayed `merge` of one or more delayed parts, less any that are None. Their order is kept."""
    from dask import delayed

    while len(parts) > 1:
        parts = [delayed(_merge)(merge, *parts[start : start + fan_in]) for start in range(0, len(parts), fan_in)]
    return parts[0]


def _merge(merge: Callable[..., Any], *parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    return merge(*present) if len(present) > 1 else next(iter(present), None)
