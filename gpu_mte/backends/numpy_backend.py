"""The portable CPU backend and the reference for the others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, Values, to_host
from gpu_mte.backends import numpy_keys
from gpu_mte.backends.portable import PortableBackend
from gpu_mte.backends.protocol import Item, KeyIndex, Result
from gpu_mte.backends.threads import Threads


class NumpyBackend(PortableBackend):
    name = "numpy"
    on_device = False
    xp: Any = np

    def __init__(self, n_threads: int = 1) -> None:
        self.threads = Threads(n_threads)

    def asarray(self, array: Array) -> Array:
        return to_host(array)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        # Each item in flight holds its own scratch memory, so at most half of them run at once.
        return self.threads.map(function, items, most=max(2, len(items) // 2))

    def factorize(self, values: Values) -> tuple[Array, Values]:
        return numpy_keys.factorize(to_host(values))

    def index(self, distinct: Values) -> KeyIndex:
        return numpy_keys.HostIndex(to_host(distinct))
