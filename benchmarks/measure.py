"""Timing and peak memory of a call."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int | None
    """The rise in resident memory during the first timed call, its result included. Linux only."""
    result: Any


def measure(call: Callable[[], Any], warm_up: bool = True, budget: float = 2.0, most: int = 9) -> Measurement:
    """The median time of up to `most` calls, stopping once they have taken `budget` seconds."""
    if warm_up:
        call()
    start_bytes = _reset_peak()
    times, peak, result = [], None, None
    while len(times) < most and sum(times) < budget:
        result = None
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        if peak is None and start_bytes is not None:
            peak = max(_status("VmHWM") - start_bytes, 0)
    return Measurement(median(times), peak, result)


def _reset_peak() -> int | None:
    """Hand freed memory back to the system first, or a call could reuse it unseen."""
    gc.collect()
    if sys.platform != "linux":
        return None
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _status("VmRSS")


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
