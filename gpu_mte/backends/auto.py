"""`backend="auto"` on the host: NumPy at first, and compiled loops once they repay their cost.

Loading Numba and the loops from disk takes a fraction of a second, and compiling them takes seconds. Each is paid
for once this process has spent about as long in NumPy, or is asked for a job that would take as long. So a script
that encodes once is never held up, and a long job or a loop ends on the fastest path.
"""

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from gpu_mte.backends.compile_permission import NotCompiledError, may_compile
from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import Response, Result
from gpu_mte.sharing import cached_property

SECONDS_TO_LOAD = 0.6
SECONDS_TO_COMPILE = 3.0
SHARE_OF_OWN_TIME = 0.25
"""How much a job's own time in NumPy counts. It may be nearly done, and be the only one."""
SWEEPS_SAVE_PER_VALUE = 1.5e-7
"""In seconds, for each half-life."""


class _Account:
    seconds_in_numpy = 0.0
    seconds_without_sweeps = 0.0


def _delegated(method: str) -> Any:
    def run(self: "AutoBackend", *args: Any, **named: Any) -> Any:
        return self.delegate(lambda chosen: getattr(chosen, method)(*args, **named))

    return run


class AutoBackend(NumpyBackend):
    """Hands each step to one of the two CPU backends. Their arrays and codes are interchangeable."""

    # The steps that have compiled loops. Each either overwrites its whole result or is a single loop, so that it can
    # start again in NumPy.
    read_strings = _delegated("read_strings")
    factorize = _delegated("factorize")
    factorize_pairs = _delegated("factorize_pairs")
    _sort_by_buckets = _delegated("_sort_by_buckets")
    take = _delegated("take")
    assign_folds = _delegated("assign_folds")
    _sums = _delegated("_sums")
    group_squares = _delegated("group_squares")
    _sum_other_folds = _delegated("_sum_other_folds")
    _sum_others_and_tally = _delegated("_sum_others_and_tally")
    _pool_other_folds = _delegated("_pool_other_folds")
    size_profile = _delegated("size_profile")
    likeliest_strength = _delegated("likeliest_strength")
    smoothed_moments = _delegated("smoothed_moments")
    means_toward_parents = _delegated("means_toward_parents")
    running_sums = _delegated("running_sums")
    running_quantiles = _delegated("running_quantiles")
    effect_sums = _delegated("effect_sums")
    linked_sums = _delegated("linked_sums")

    def __init__(self, n_threads: int, expected_seconds: float) -> None:
        """`expected_seconds` is the least that compiled loops would save on the job at hand."""
        self._numpy, self._expected_seconds = NumpyBackend(n_threads), expected_seconds
        self.threads = self._numpy.threads
        self._seconds_before = _Account.seconds_in_numpy
        self._used: set[str] = set()

    @property
    def name(self) -> str:  # type: ignore[override]
        """Says "numba" if every step so far has run compiled."""
        return "numba" if self._used == {"numba"} else "numpy"

    def sweeps(self, rates: Sequence[float], labels: Sequence[Response], n_keys: int) -> Any:
        """They replace many steps, so a job takes them at its start or not at all. What it forgoes counts next time."""
        saved = len(labels[0].values) * len(labels) * n_keys * len(rates) * SWEEPS_SAVE_PER_VALUE
        self._expected_seconds = max(self._expected_seconds, _Account.seconds_without_sweeps + saved)
        sweeps = self.delegate(lambda chosen: chosen.sweeps(rates, labels, n_keys))
        _Account.seconds_without_sweeps += saved * (sweeps is None)
        return sweeps

    def delegate(self, work: Callable[[Any], Result]) -> Result:
        own_seconds = _Account.seconds_in_numpy - self._seconds_before
        at_stake = max(self._seconds_before + SHARE_OF_OWN_TIME * own_seconds, self._expected_seconds)
        is_loaded = "gpu_mte.backends.numba_backend" in sys.modules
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
        start, n_at_once = perf_counter(), max(1, len(self.threads.working))
        result = work(self._numpy)
        _Account.seconds_in_numpy += (perf_counter() - start) / n_at_once
        return result

    @cached_property
    def _numba(self) -> NumpyBackend | None:
        try:
            from gpu_mte.backends.numba_backend import NumbaBackend
        except (ImportError, RuntimeError):  # As when NumPy is newer than Numba allows, or at exit.
            return None
        backend = NumbaBackend()
        backend.threads = self.threads
        return backend
