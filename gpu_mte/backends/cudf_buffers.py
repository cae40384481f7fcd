"""The memory of cuDF columns as CuPy arrays."""

from typing import Any

import cudf
import cupy

from gpu_mte.arrays import Array


def may_spill() -> bool:
    """Whether cuDF may move buffers to the host. It can never again move one whose address was taken."""
    return bool(cudf.get_option("spill"))


def numbers_of(series: Any) -> Array:
    """A view of a column without nulls, or where cuDF may spill it, of a copy."""
    return (series.copy() if may_spill() else series).values


def string_buffers(series: Any) -> tuple[Array, Array]:
    """The int64 offsets and the bytes of a column of at least one string."""
    column, _ = series.to_pylibcudf()
    offsets = column.child(0)
    first = column.offset() + offsets.offset()
    dtype, width = ("int64", 8) if offsets.type().id().name == "INT64" else ("int32", 4)
    own_offsets = _bytes_of(offsets)[width * first : width * (first + len(series) + 1)].view(dtype)
    return own_offsets.astype("int64", copy=False), _bytes_of(column)


def _bytes_of(column: Any) -> Array:
    data = column.data()
    return cupy.empty(0, dtype="uint8") if data is None or not data.size else cupy.asarray(data).view("uint8")
