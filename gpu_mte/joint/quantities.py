"""Columns that count by their size: numbers, and times in seconds."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import HOST, Backend
from gpu_mte.data.column import EMPTY, NANOSECONDS, Column, as_floats
from gpu_mte.data.frames import read_column
from gpu_mte.errors import ColumnTypeError
from gpu_mte.runtimes.trace import Trace

_TAIL = 0.02


@dataclass(frozen=True)
class Quantity:
    """How a column becomes finite numbers."""

    column: Hashable
    kind: str
    """That of its training values."""
    mean: float
    spread: float
    """The standard deviation, or 1 if there is none."""
    gap: float
    """What a missing value becomes."""
    extremes: tuple[float, float] | None = None
    """What infinities become. None refuses them."""
    fences: tuple[float, float] | None = None
    """A slope sees no value beyond these, so that a stray 999999 neither flattens it nor gives a wild prediction."""
    origin: float = 0.0
    """What `TableEncoder` subtracts from the column that it outputs."""

    @classmethod
    def learn(cls, column: Column, weights: Array | None, backend: Backend, is_lenient: bool) -> "Quantity":
        """Leniently, a gap becomes the median and an infinity the nearest finite value. Else a gap is the mean."""
        xp, values = backend.xp, to_floats(column, backend)
        rows = xp.isfinite(values) if weights is None else xp.isfinite(values) & (weights > 0)
        values, weights = values[rows], None if weights is None else weights[rows]
        if not len(values):
            return cls(column.name, column.type.kind, 0.0, 1.0, 0.0, (0.0, 0.0) if is_lenient else None)
        low, high = to_host(xp.stack([values.min(), values.max()])).tolist()
        gap, fences = _median_and_fences(values, low, high) if is_lenient else (None, None)
        values = values if fences is None else values.clip(*fences)
        size = max(map(abs, fences or (low, high))) or 1.0  # Squares of the values themselves might overflow.
        mean = float(xp.average(values / size, weights=weights))
        spread = size * math.sqrt(float(xp.average((values / size - mean) ** 2, weights=weights)))
        mean, spread = (mean * size, spread) if spread and low < high else (low, 1.0)
        if gap is None:
            return cls(column.name, column.type.kind, mean, spread, mean)
        return cls(column.name, column.type.kind, mean, spread, gap, (low, high), fences)

    def for_dtype(self, dtype: Any) -> "Quantity":
        """float32 cannot tell large numbers apart that lie close together, as times do. They count from the lowest."""
        low, high = self.extremes or (0, 0)
        return replace(self, origin=low) if np.dtype(dtype) == "float32" and low > max(2**24, high - low) else self

    def values(self, column: Column, backend: Backend) -> Array:
        if column.type != EMPTY and self.kind not in (column.type.kind, EMPTY.kind):
            raise ColumnTypeError(
                f"Column {self.column!r} held values of the kind {self.kind!r} in training, and holds {column.type} "
                "now. Convert it."
            )
        values = to_floats(column, backend)
        if self.extremes is None and bool(backend.xp.isinf(values).any()):
            raise ValueError(f"Column {self.column!r} has infinite values. Clip them, or make them NaN.")
        return self._finite(values, has_gaps=column.missing is not None)

    def traced(self, trace: Trace) -> Array:
        """`values`, for an export."""
        return self._finite(trace.read("number", self.column, self.kind, self.extremes is None), has_gaps=True)

    def _finite(self, values: Array, has_gaps: bool) -> Array:
        xp = namespace(values)
        if self.extremes is not None:
            values = xp.where(xp.isinf(values), values.clip(*self.extremes), values)
        return xp.where(xp.isnan(values), self.gap, values) if has_gaps else values

    def value(self, value: Any) -> float:
        """`values` for a single one."""
        if type(value) in (float, int, bool) and self.kind == "number" and math.isfinite(value):
            return float(value)
        return float(self.values(read_column([value], self.column), HOST)[0])

    def standardised(self, values: Array) -> Array:
        if self.fences is not None:
            low, high = self.fences
            values = min(max(values, low), high) if isinstance(values, float) else values.clip(low, high)
        return (values - self.mean) / self.spread


def _median_and_fences(values: Array, low: float, high: float) -> tuple[float, tuple[float, float]]:
    """The fences lie beyond the bulk of the values by half its width, but not beyond the extremes."""
    ordered, last = values.copy(), len(values) - 1
    ordered.sort()
    tail = math.ceil(_TAIL * last)
    picked = namespace(values).stack([ordered[at] for at in (tail, last // 2, (last + 1) // 2, last - tail)])
    start, below, above, stop = to_host(picked).tolist()
    margin = stop / 2 - start / 2
    return below / 2 + above / 2, (max(low, start - margin), min(high, stop + margin)) if margin > 0 else (low, high)


def to_floats(column: Column, backend: Backend) -> Array:
    """With NaN for a gap. Durations and times of day are seconds, and so are datetimes, from the Unix epoch."""
    if column.type.unit:
        values = backend.asarray(column.decoded().values) * (NANOSECONDS[column.type.unit] / 1e9)
    else:
        values = as_floats(column, backend)
    return values if column.missing is None else backend.xp.where(backend.asarray(column.missing), math.nan, values)
