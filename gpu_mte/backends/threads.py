"""One pool of threads for the whole process. Calls may be nested, made from many threads, or made at exit."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from gpu_mte.backends.protocol import Item, Result


class _Job:
    """One call of `Threads.map`. Its caller works through the items, and idle threads join in."""

    def __init__(self, owner: "Threads", function: Callable[[Any], Any], items: Sequence[Any], n_wanted: int) -> None:
        self.owner, self.n_wanted, self.n_helping = owner, n_wanted, 0
        self.context = copy_context()
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}
        self._function, self._items, self._positions = function, items, iter(range(len(items)))

    def work(self) -> None:
        while not self.errors and (position := next(self._positions, None)) is not None:
            try:
                self.results[position] = self._function(self._items[position])
            except BaseException as error:
                self.errors[position] = error


class _Pool:
    """As many threads as the largest `n_jobs` so far.

    `concurrent.futures` would not do: it takes no work once the main thread has ended.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open: list[_Job] = []
        self._size = 0

    def run(self, job: _Job) -> None:
        """The caller needs no help to finish, so nesting cannot deadlock."""
        me, working = threading.get_ident(), job.owner.working
        is_nested = me in working
        try:
            with self._changed:
                self._grow(job.owner.n_threads)
                working.add(me)
                self._open.append(job)
                self._changed.notify_all()
            job.work()
            with self._changed:
                job.n_wanted = 0
                working.discard(me)  # While this thread waits, another may help with its helpers' nested work.
                self._changed.notify_all()
                self._changed.wait_for(lambda: not job.n_helping)
        except BaseException as interrupt:
            job.errors[-1] = interrupt  # Stops the helpers at their next item.
        with self._changed:
            self._open = [other for other in self._open if other is not job]
            (working.add if is_nested else working.discard)(me)

    def _grow(self, size: int) -> None:
        with suppress(RuntimeError):  # No thread can start at exit, or past a limit on their number.
            while self._size < size:
                threading.Thread(target=self._serve, name=f"gpu_mte_{self._size}", daemon=True).start()
                self._size += 1

    def _serve(self) -> None:
        while True:
            self._help_once()  # A call of its own, so that an idle thread holds on to no job's data.

    def _help_once(self) -> None:
        me = threading.get_ident()
        with self._changed:
            while (job := self._job_in_need()) is None:
                self._changed.wait()
            job.n_wanted -= 1
            job.n_helping += 1
            job.owner.working.add(me)
        job.context.copy().run(job.work)
        with self._changed:
            job.n_wanted = 0
            job.n_helping -= 1
            job.owner.working.discard(me)
            self._changed.notify_all()

    def _job_in_need(self) -> _Job | None:
        return next((job for job in self._open if job.n_wanted and len(job.owner.working) < job.owner.n_threads), None)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


class Threads:
    """One job's share of the pool: at most `n_threads` work for it at a time."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self.working: set[int] = set()

    @property
    def n_free(self) -> int:
        """The threads that could start on something now, this one included."""
        return max(1, self.n_threads - len(self.working - {threading.get_ident()}))

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], most: int = 0) -> list[Result]:
        """Results in order, from at most `most` threads if that is given."""
        if self.n_threads == 1:
            return list(map(function, items))
        n_hands, results = min(self.n_threads, most or self.n_threads), list[Result]()
        # While every thread is busy, offering work would only wake the idle ones of a larger pool.
        while len(results) < len(items) and (n_hands < 2 or len(items) - len(results) < 2 or self.n_free < 2):
            results.append(function(items[len(results)]))
        if not (left := items[len(results) :]):
            return results
        job = _Job(self, function, left, min(n_hands, len(left)) - 1)
        _pool.run(job)
        if job.errors:
            raise job.errors[min(job.errors)]
        return results + [job.results[position] for position in range(len(left))]

    def each_range(self, function: Callable[[int, int], Result], length: int, grain: int = 2**16) -> list[Result]:
        """Call `function(start, stop)` on ranges of at least `grain` that cover `length`."""
        if self.n_threads == 1:
            return [function(0, length)]
        grain *= 1 if self.n_free > 1 else 4  # Each range ends in a wait for Python's lock.
        n_parts = min(4 * self.n_threads, length // grain)
        return self.map(lambda part: function(*part), split(length, n_parts))


def split(length: int, n_parts: int) -> list[tuple[int, int]]:
    """`n_parts` even ranges, and at least one."""
    n_parts = max(n_parts, 1)
    return [(length * part // n_parts, length * (part + 1) // n_parts) for part in range(n_parts)]


def blocks(length: int, size: int = 2**16) -> list[slice]:
    """Slices that cover `length`, short enough for their temporaries to stay in cache."""
    return [slice(start, start + size) for start in range(0, length, size)]
