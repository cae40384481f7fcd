"""A small thread pool that may be nested, shared between threads and forked."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count

from gpu_mte.backends.protocol import Item, Result

_this_thread = threading.local()


@cache
def _pool(n_workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers, "gpu_mte", initializer=setattr, initargs=(_this_thread, "is_worker", True))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Threads:
    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._working: set[int] = set()

    @property
    def n_free(self) -> int:
        """The threads that could start on something now, this one included."""
        return max(1, self.n_threads - len(self._working - {threading.get_ident()}))

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], most: int = 0) -> list[Result]:
        """Results in order, from at most `most` threads if that is given.

        A worker that calls this does the work itself, helped by any that fall idle, so nesting cannot
        deadlock. Any other caller only waits: a core that it held could not help with nested work.
        """
        n_hands = min(self.n_threads, len(items), most or self.n_threads)
        if n_hands < 2:
            return [function(item) for item in items]
        results: dict[int, Result] = {}
        errors: dict[int, BaseException] = {}
        tickets = count()

        def work() -> None:
            while not errors and (position := next(tickets)) < len(items):
                try:
                    results[position] = function(items[position])
                except BaseException as error:
                    errors[position] = error

        def help_out() -> None:
            self._working.add(threading.get_ident())
            work()
            self._working.discard(threading.get_ident())

        # A cancelled helper stays queued for a while; emptying `job` stops it from holding on to the data.
        job = [help_out]
        is_worker = getattr(_this_thread, "is_worker", False)
        helpers = [_pool(self.n_threads).submit(lambda: job[0]()) for _ in range(n_hands - is_worker)]
        try:
            if is_worker:
                work()
            for helper in helpers:
                if not (is_worker and helper.cancel()):
                    helper.result()
        except BaseException as interrupt:
            errors[-1] = interrupt  # Stops the helpers at their next item.
        job.clear()
        if errors:
            raise errors[min(errors)]
        return [results[position] for position in range(len(items))]

    def each_range(self, function: Callable[[int, int], Result], length: int, grain: int = 2**16) -> list[Result]:
        """Call `function(start, stop)` on ranges of at least `grain` that cover `length`."""
        n_parts = 1 if self.n_threads == 1 else min(4 * self.n_threads, length // grain)
        return self.map(lambda part: function(*part), split(length, n_parts))


def split(length: int, n_parts: int) -> list[tuple[int, int]]:
    """`n_parts` even ranges, and at least one."""
    n_parts = max(n_parts, 1)
    return [(length * part // n_parts, length * (part + 1) // n_parts) for part in range(n_parts)]


def blocks(length: int, size: int = 2**16) -> list[slice]:
    """Slices that cover `length`, short enough for their temporaries to stay in cache."""
    return [slice(start, start + size) for start in range(0, length, size)]
