"""Where an array lives, found without importing any GPU library."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]] | Any
"""A NumPy or CuPy array. CuPy has no types, so mypy checks each use of one against NumPy's."""

Values: TypeAlias = Any
"""Keys without gaps: an `Array`, an Arrow large string or binary array, or a cuDF string Series."""

allow_underflow = np.errstate(under="ignore")
"""A decorator. Under a half-life, old weights are meant to fade to zero, whatever the caller's `np.errstate`."""


def is_instance(obj: object, module: str, *classes: str) -> bool:
    """`isinstance` for an optional library: one that was never imported has no instances."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    types = [getattr(loaded, name, ()) for name in classes]
    if "cudf.pandas" in sys.modules:
        types += [unproxied(type) for type in types]
    return isinstance(obj, tuple(types))


def unproxied(member: Any) -> Any:
    """pandas' own class or function, where `cudf.pandas` has put a proxy in its place."""
    return getattr(member, "_fsproxy_slow", member)


def is_cupy(obj: object) -> bool:
    return "cupy" in sys.modules and is_instance(obj, "cupy", "ndarray")


def is_cudf(obj: object) -> bool:
    return "cudf" in sys.modules and is_instance(obj, "cudf", "DataFrame", "Series", "Index")


def is_dask(obj: object) -> bool:
    return hasattr(type(obj), "__dask_graph__")


def is_source(obj: object) -> bool:
    """Whether it is a table that is read a chunk at a time."""
    is_arrow = is_instance(obj, "pyarrow", "RecordBatchReader") or is_instance(obj, "pyarrow.dataset", "Dataset")
    return is_arrow or is_instance(obj, "duckdb", "DuckDBPyRelation") or is_instance(obj, "polars", "LazyFrame")


def is_array(obj: object) -> bool:
    return isinstance(obj, np.ndarray) or is_cupy(obj)


def namespace(array: Array) -> Any:
    """The `cupy` module for a device array, else `numpy`."""
    return sys.modules["cupy"] if is_cupy(array) else np


def to_host(values: Values) -> Any:
    """A CuPy array as NumPy, a cuDF string Series as Arrow, and anything else as it is."""
    if type(values) is np.ndarray:  # By far the most common, and small calls notice the tests below.
        return values
    if is_cupy(values):
        return values.get()
    if is_cudf(values):
        return values.to_arrow().cast("large_string")
    return values


def take(values: Values, positions: Array) -> Values:
    """`values[positions]`, left where `values` lives."""
    if is_cupy(values) or is_cudf(values):
        return values.take(sys.modules["cupy"].asarray(positions))
    return values.take(to_host(positions))
