"""Checks of parameters, and warnings about them."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_mte.errors import warn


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


def require_beta(beta: Any) -> None:
    if not isinstance(beta, Real) or not float(beta) >= 0:
        raise ValueError(f"beta must be a number of at least 0, got {beta!r}.")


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


def warn_of_single_label(n_labels: int) -> None:
    if n_labels == 1:
        warn(
            "A single label was found in 'y_true' and 'y_pred'. For the confusion matrix to have the "
            "correct shape, use the 'labels' parameter to pass all known labels."
        )
