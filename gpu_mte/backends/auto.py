"""`backend="auto"` on the host: NumPy at first, and compiled loops once they repay their cost.

Loading Numba and the loops from disk takes a fraction of a second, and compiling them takes seconds. Each is paid
for once this process has spent about as long in NumPy, or is asked for a job that would take as long. So a script
that encodes once is never held up, and a long job or a loop ends on the fastest path.
"""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.threads import Result, cached_property
from gpu_mte.backends.types import NotCompiledError, SweepJob, Sweeps, may_compile

SECONDS_TO_LOAD = 0.6
SECONDS_TO_COMPILE = 3.0
SHARE_OF_OWN_TIME = 0.25
"""How much a job's own time in NumPy counts. It may be nearly done, and be the only one."""
SWEEPS_SAVE_PER_VALUE = 1.5e-7
"""In seconds, for each half-life."""

_IN_PLACE = {"sum_other_folds", "pool_other_folds", "sum_others_and_profile"}
"""These change their input, so they cannot start again in NumPy. Their inner steps are handed on one at a time."""
_NOT_COMPILED = {"class_numbers", "count_earlier", "sort_integers"}
"""Compiling would not save the time that these take themselves, so it is not counted."""


class _Account:
    """What this process has spent so far for want of compiled loops."""

    seconds_in_numpy = 0.0
    seconds_without_sweeps = 0.0


class AutoBackend(Backend):
    """Hands each kernel to one of the two CPU backends. Their arrays and codes are interchangeable."""

    def __init__(self, n_threads: int, expected_seconds: float) -> None:
        """`expected_seconds` is the least that compiled loops would save on the job at hand."""
        self._numpy, self._expected_seconds = Backend(n_threads), expected_seconds
        self.threads = self._numpy.threads
        self._seconds_before = _Account.seconds_in_numpy
        self._used: set[str] = set()

    @property
    def name(self) -> str:  # type: ignore[override]
        """Says "numba" if every step so far has run compiled."""
        return "numba" if self._used == {"numba"} else "numpy"

    def sweeps(self, job: SweepJob) -> Sweeps | None:
        """They replace many steps, so a job takes them at its start or not at all. What it forgoes counts next time."""
        if not job.suits_host_loops:
            return None
        saved = len(job.timeline.ticks) * len(job.targets) * job.n_keys * len(job.rates) * SWEEPS_SAVE_PER_VALUE
        self._expected_seconds = max(self._expected_seconds, _Account.seconds_without_sweeps + saved)
        sweeps = self.delegate(lambda chosen: chosen.sweeps(job))
        _Account.seconds_without_sweeps += saved * (sweeps is None)
        return sweeps

    def delegate(self, work: Callable[[Backend], Result]) -> Result:
        own_seconds = _Account.seconds_in_numpy - self._seconds_before
        at_stake = max(self._seconds_before + SHARE_OF_OWN_TIME * own_seconds, self._expected_seconds)
        is_loaded = "gpu_mte.backends.numba" in sys.modules
        if (is_loaded or at_stake >= SECONDS_TO_LOAD) and self._numba is not None:
            permission = may_compile.set(at_stake >= SECONDS_TO_COMPILE)
            try:
                result = work(self._numba)
                self._used.add("numba")
                return result
            except NotCompiledError:
                pass
            finally:
                may_compile.reset(permission)
        self._used.add("numpy")
        start, n_at_once = perf_counter(), 1 + self.threads.n_threads - self.threads.n_free
        result = work(self._numpy)
        _Account.seconds_in_numpy += (perf_counter() - start) / n_at_once
        return result

    @cached_property
    def _numba(self) -> Backend | None:
        try:
            from gpu_mte.backends.numba import NumbaBackend
        except (ImportError, RuntimeError):  # As when NumPy is newer than Numba allows, or at exit.
            return None
        backend = NumbaBackend()
        backend.threads = self.threads
        return backend


def _delegated(kernel: str) -> Callable[..., Any]:
    def run(backend: AutoBackend, *arguments: Any, **named: Any) -> Any:
        return backend.delegate(lambda chosen: getattr(chosen, kernel)(*arguments, **named))

    return run


for _name, _entry in vars(Backend).items():
    _is_kernel = callable(_entry) and _entry.__module__.startswith("gpu_mte.backends.numpy.")
    if _is_kernel and _name not in {*_IN_PLACE, *_NOT_COMPILED, *vars(AutoBackend)}:
        setattr(AutoBackend, _name, _delegated(_name))
