"""Sharing objects between threads, in a way that leaves a forked child no lock to wait on for ever."""

import codecs
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

Value = TypeVar("Value")

_locks: "WeakKeyDictionary[object, threading.RLock]" = WeakKeyDictionary()


def _finish_lazy_imports() -> None:
    """These import a module on first use. A child cannot import one that another thread was halfway through."""
    pa.array(np.empty(0))
    codecs.lookup("cp1252")


if hasattr(os, "register_at_fork"):
    # The threads that hold the locks are not in the child.
    os.register_at_fork(before=_finish_lazy_imports, after_in_child=_locks.clear)


def lock_of(owner: object) -> "threading.RLock":
    """An object's own lock. It is kept outside the object, which can thus still be copied and pickled."""
    return _locks.setdefault(owner, threading.RLock())


class cached_property(Generic[Value]):
    """`functools.cached_property` without the lock that it has in Python 3.11, one for all instances of a class.

    Threads that race here each compute the value, and all then use the first that was finished.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        value: Value = self if instance is None else vars(instance).setdefault(self._name, self._compute(instance))  # type: ignore[assignment]
        return value
