"""Size limits and checks of parameters, with errors that say what to do."""

import math
import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from gpu_mte.errors import MemoryLimitError, quote

MAX_ROWS = 2**31 - 3
"""Rows per call and categories per key: codes are int32, and two are reserved."""

MAX_OUTPUT_COLUMNS = 100_000

MOST_HALF_LIVES = 100
"""The cap on decay of the sums of all rows. More would not change a mean, but could underflow to 0/0."""

LARGEST_TARGET = 1e140
# Spreads, the estimated strengths and noise take squares of sums, which float64 holds from about 1e-308 to 1e308.
LARGEST_SUM, LARGEST_SQUARED_SUM, SMALLEST_SQUARED_SUM = 1e300, 1e150, 1e-150

IN_BATCHES = "Work in batches (partial_fit, then transform each batch), or pass a Dask DataFrame."

_ALWAYS_FITS = 2**26


def require_rows(n_rows: int, remedy: str = IN_BATCHES) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"One call takes at most {MAX_ROWS:,} rows, got {n_rows:,}. {remedy}")


def require_summable(name: Hashable, largest: float, span: float, total_weight: float, takes_squares: bool) -> None:
    """Refuse a target whose sums float64 cannot hold. `largest` is its size as summed, and `span` its range."""
    limit = LARGEST_SQUARED_SUM if takes_squares else LARGEST_SUM
    has_spread = takes_squares and span and total_weight
    if total_weight * max(largest, 1) > limit or (has_spread and total_weight < SMALLEST_SQUARED_SUM):
        raise ValueError(
            f"The weights add up to {total_weight:.3g}, so sums of target {name!r} would overflow or be lost in "
            "rounding. Scale the weights to a mean of 1."
        )
    if has_spread and span * min(total_weight, 1) ** 0.5 < SMALLEST_SQUARED_SUM:
        raise ValueError(f"Target {name!r} varies by {span:.3g}, which is lost in rounding: multiply the target.")


def require_host_memory(n_bytes: int, what: str, remedy: str) -> None:
    """Refuse an allocation that cannot succeed: the system would grant it, then kill the process."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (limit := _host_memory_limit()):
        raise MemoryLimitError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, but this process may use at most "
            f"{limit / 1e9:,.1f} GB of memory. {remedy}"
        )


def _host_memory_limit() -> float:
    if sys.platform == "win32":
        return float("inf")  # Windows does not overcommit, so the allocation itself fails.
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


@contextmanager
def explain_memory_errors(on_device: bool, remedy: str = IN_BATCHES) -> Iterator[None]:
    """Add the remedy to an allocation failure. CuPy, RMM and Arrow all raise a `MemoryError`."""
    try:
        yield
    except MemoryLimitError:
        raise
    except MemoryError as error:
        memory = "GPU memory" if on_device else "memory"
        raise MemoryLimitError(f"Out of {memory} ({error}). {remedy}") from error


def require(condition: bool, name: str, expected: str, got: Any) -> None:
    if not condition:
        raise ValueError(f"{name} must be {expected}, got {quote(got)}.")


def require_option(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    require(isinstance(value, str | None) and value in options, name, f"one of {options}", value)
    return value


def require_flag(name: str, value: Any) -> None:
    require(isinstance(value, bool | np.bool_), name, "True or False", value)


def require_package(name: str) -> None:
    if not find_spec(name):
        raise ImportError(f"This call needs {name}. Install it with: pip install {name}")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64) and math.isfinite(value)


def is_amount(value: Any) -> bool:
    return is_finite(value) and bool(value >= 0)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else (value,)
