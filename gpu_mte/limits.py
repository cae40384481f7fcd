"""Size limits, and errors that say what to do about them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_mte.errors import MemoryLimitError

MAX_ROWS = 2**31 - 3
"""Rows per call and categories per key: codes are int32, and two are reserved."""

MAX_OUTPUT_COLUMNS = 100_000

MOST_HALF_LIVES = 100
"""How far all of history may fade. A mean does not change by fading further, but could round to 0/0."""

IN_BATCHES = "Work in batches (partial_fit, then transform each batch), or pass a Dask DataFrame."

_ALWAYS_FITS = 2**26


def require_rows(n_rows: int, remedy: str = IN_BATCHES) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"One call takes at most {MAX_ROWS:,} rows, got {n_rows:,}. {remedy}")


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
