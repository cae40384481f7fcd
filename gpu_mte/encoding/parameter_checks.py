"""Small tests of parameter values."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def require(condition: bool, name: str, expected: str, got: Any) -> None:
    if not condition:
        raise ValueError(f"{name} must be {expected}, got {got!r}.")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64) and math.isfinite(value)


def is_amount(value: Any) -> bool:
    return is_finite(value) and bool(value >= 0)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else (value,)
