"""Exact conversion between types of one kind, on the host. Only distinct values come through here."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values
from gpu_mte.data.column import DECIMAL, NANOSECONDS, ValueType
from gpu_mte.data.objects import exact_text

_RANGES = {"bool": (0, 1), "int64": (-(2**63), 2**63 - 1), "uint64": (0, 2**64 - 1)}


def convert(values: Values, source: ValueType, target: ValueType) -> tuple[Values, Array]:
    """The values as `target`, and a flag for each that `target` holds exactly. The others are arbitrary."""
    if (source.name, source.unit) == (target.name, target.unit):
        return values, np.ones(len(values), dtype=bool)
    if source.unit:
        return _convert_unit(values, NANOSECONDS[source.unit], NANOSECONDS[target.unit])
    if target == DECIMAL:
        texts = pa.array(map(exact_text, values.tolist()), pa.large_string())
        return texts, np.ones(len(values), dtype=bool)
    if source == DECIMAL:
        return _convert_decimals([Decimal(text) for text in values.to_pylist()], target)
    if source.name == "bool":
        values = values.astype(np.int64)
    with np.errstate(invalid="ignore"):
        converted = values.astype(target.name)
        exact = converted.astype(values.dtype) == values
    return converted, exact & _within(values, target.name) & _within(converted, source.name)


def common_types(a: ValueType, b: ValueType) -> list[ValueType]:
    """Types that may hold the values of both, best first."""
    if a.unit:
        return sorted((a, b), key=lambda type: NANOSECONDS[type.unit])
    if a == b:
        return [a]
    return [ValueType(name) for name in ("int64", "uint64", "float64", "decimal")]


def _within(values: Array, name: str) -> Array:
    if name not in _RANGES:
        return True
    low, high = _RANGES[name]
    # The end is exclusive because 2**63 - 1 is not a float.
    return (values >= low) & (values < high + 1) if values.dtype != bool else True


def _convert_unit(counts: Array, source: int, target: int) -> tuple[Array, Array]:
    if source < target:
        whole, rest = np.divmod(counts, target // source)
        return whole, rest == 0
    factor = source // target
    return counts * factor, np.abs(counts) <= (2**63 - 1) // factor


def _convert_decimals(numbers: list[Decimal], target: ValueType) -> tuple[Array, Array]:
    if target.name == "float64":
        converted = np.array([float(number) for number in numbers])
    else:
        low, high = _RANGES[target.name]
        converted = np.array([int(number) if low <= number <= high else 0 for number in numbers], target.name)
    exact = [number == value for number, value in zip(numbers, converted.tolist(), strict=True)]
    return converted, np.array(exact, dtype=bool)
