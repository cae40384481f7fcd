"""Sharing a job among threads. Calls may be nested, made from many threads, made after a fork, or made at exit."""

import codecs
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import lru_cache
from threading import Lock
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")


@lru_cache(maxsize=1)
def _pool(n_threads: int) -> ThreadPoolExecutor:
    """Kept between calls. The threads of an earlier pool end once their work is done."""
    return ThreadPoolExecutor(n_threads, "gpu_mte")


class Threads:
    """One job's share of the pool: at most `n_threads` work for it at a time, the caller included."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._permits = list(range(n_threads - 1))  # One for each helper. `pop` and `append` are atomic.

    @property
    def n_free(self) -> int:
        """The threads that could start on something now, this one included."""
        return 1 + len(self._permits)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], most: int = 0) -> list[Result]:
        """Results in order, from at most `most` threads if that is given.

        The caller works through the items, and helpers join in as permits come free. Since it needs no help to finish,
        nesting cannot deadlock.
        """
        if self.n_threads == 1 or len(items) < 2:
            return list(map(function, items))
        positions, results, errors = iter(range(len(items))), dict[int, Result](), dict[int, BaseException]()
        borrowed: list[int] = []
        helpers: list[Lock] = []

        def work(n_helpers: int = 0, help_with: Any = None) -> None:
            while not errors and (position := next(positions, None)) is not None:
                try:
                    # An executor takes no work once the main thread has ended, or when no thread can be started.
                    with suppress(IndexError, RuntimeError):
                        while self._permits and len(helpers) < min(n_helpers, len(items) - 1 - position):
                            borrowed.append(self._permits.pop())
                            helpers.append(Lock())
                            _pool(self.n_threads).submit(copy_context().run, _help, helpers[-1], help_with)
                    results[position] = function(items[position])
                except BaseException as error:
                    errors[position] = error
            with suppress(IndexError):  # Whoever runs out of items frees a permit, for the others' nested work.
                self._permits.append(borrowed.pop())

        # `work` is passed in, not named within itself: that cycle would keep the job's arrays until a collection.
        work((most or self.n_threads) - 1, work)
        for working in helpers:
            working.acquire()  # Waits for a helper that has started, and turns away one that has not.
        self._permits += borrowed
        if errors:
            raise errors[min(errors)]
        return [results.pop(position) for position in range(len(items))]

    def each_range(self, function: Callable[[int, int], Result], length: int, grain: int = 2**16) -> list[Result]:
        """Call `function(start, stop)` on ranges of at least `grain` that cover `length`."""
        if self.n_threads == 1:
            return [function(0, length)]
        grain *= 1 if self.n_free > 1 else 4  # Each range ends in a wait for the GIL, so busy threads take fewer.
        n_parts = min(4 * self.n_threads, length // grain)
        return self.map(lambda part: function(*part), split(length, n_parts))


def _help(working: Lock, work: Callable[[], None]) -> None:
    if working.acquire(blocking=False):
        try:
            work()
        finally:
            working.release()


def split(length: int, n_parts: int) -> list[tuple[int, int]]:
    """`n_parts` even ranges, and at least one."""
    n_parts = max(n_parts, 1)
    return [(length * part // n_parts, length * (part + 1) // n_parts) for part in range(n_parts)]


def blocks(length: int, size: int = 2**16) -> list[slice]:
    """Slices that cover `length`, short enough for their temporaries to stay in cache."""
    return [slice(start, start + size) for start in range(0, length, size)]


_locks: "WeakKeyDictionary[object, threading.RLock]" = WeakKeyDictionary()


def _finish_lazy_imports() -> None:
    """These import a module on first use. A child cannot import one that another thread was halfway through."""
    pa.array(np.empty(0))
    codecs.lookup("cp1252")


if hasattr(os, "register_at_fork"):  # A child has neither the pool's threads nor those that hold the locks.
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(before=_finish_lazy_imports, after_in_child=_locks.clear)


def lock_of(owner: object) -> "threading.RLock":
    """An object's own lock. It is kept outside the object, which can thus still be copied and pickled."""
    return _locks.setdefault(owner, threading.RLock())


class cached_property(Generic[Result]):
    """`functools.cached_property` without the lock that it has in Python 3.11, one for all instances of a class.

    Threads that race here each compute the value, and all then use the first that was finished.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        value: Result = self if instance is None else vars(instance).setdefault(self._name, self._compute(instance))  # type: ignore[assignment]
        return value
