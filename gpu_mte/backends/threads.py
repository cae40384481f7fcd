"""A small thread pool that may be nested, shared between threads and forked."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count

from gpu_mte.backends.protocol import Item, Result


@cache
def _pool(n_workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers, thread_name_prefix="gpu_mte")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Threads:
    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], most: int = 0) -> list[Result]:
        """Results in order, from at most `most` threads if that is given.

        The caller works too and never waits for a helper that has not started, so nesting cannot deadlock.
        """
        n_helpers = min(self.n_threads, len(items), most or self.n_threads) - 1
        if n_helpers < 1:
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

        # A cancelled helper stays queued for a while; emptying `job` stops it from holding on to the data.
        job = [work]
        helpers = [_pool(self.n_threads - 1).submit(lambda: job[0]()) for _ in range(n_helpers)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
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
