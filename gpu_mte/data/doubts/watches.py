"""The watches on all columns of one fitted encoder: when each is asked, and that each warns once."""

import sys
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, is_cudf, is_cupy
from gpu_mte.data.column import Column
from gpu_mte.data.doubts.unseen import UnseenWatch, rows_to_watch
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn

CALLS_BETWEEN_FULL_CHECKS, ALWAYS_FULLY_CHECKED = 32, 2**22
"""Looking for a vanished category would show in the time of a call with fewer rows, so those take it in turn."""


class Trained(NamedTuple):
    """What training saw of one column."""

    vocabulary: Vocabulary
    weights: Array
    """Of each code's rows."""
    is_declared: bool


class Watches:
    def __init__(
        self, columns: Mapping[Hashable, Trained], total_weight: Array, n_rows: int | None, warned: set[Hashable]
    ) -> None:
        """`n_rows` is None where it is not known; a unit of weight is then taken for a row."""
        self._columns, self._n_rows, self.warned = columns, n_rows, warned
        self._total_weight = _HostCopy(total_weight)
        self._weights = {name: _HostCopy(trained.weights) for name, trained in columns.items()}
        self._watches: dict[Hashable, UnseenWatch] = {}
        self._under_way: dict[Hashable, _Sample] = {}
        self._n_calls = 0

    def see(self, name: Hashable, column: Column, codes: Array) -> "Finding":
        """Look at a column's codes, from any thread. Pass the result to `report`."""
        if name in self.warned:
            return None
        rows = rows_to_watch(len(codes), not self._n_calls)
        is_full_check = len(codes) >= ALWAYS_FULLY_CHECKED or not self._n_calls % CALLS_BETWEEN_FULL_CHECKS
        if not isinstance(codes, np.ndarray):
            return _Sample(column, _HostCopy(codes[rows]), rows.step, is_full_check)
        sample = codes if rows.step == 1 else codes[rows]
        if column.missing is None:  # The usual cases come first, since each step shows in a small transform.
            n_unseen = len(sample) - int(np.count_nonzero(sample))
            if not n_unseen:
                return None
            size, allowed = self._watches[name].usual if name in self._watches else (0, 0)
            if n_unseen <= allowed and size == len(sample) and not is_full_check:
                return None
        return self._watch(name).doubt(column, sample, rows.step, is_full_check)

    def report(self, findings: Mapping[Hashable, "Finding"]) -> None:
        """Warn, from the caller's thread. A sample that is still on its way from a GPU is left for the next call.

        Only the first call waits for it, as it has already waited for its tables, and may be the only call.
        """
        may_wait = not self._n_calls
        self._n_calls += 1
        for name in self._columns if self._under_way or any(findings.values()) else ():
            for finding in (self._under_way.pop(name, None), findings.get(name)):
                if isinstance(finding, _Sample) and not (may_wait or finding.codes.has_arrived):
                    self._under_way.setdefault(name, finding.detached())
                elif isinstance(finding, _Sample):
                    column, codes, step, is_full_check = finding
                    self._warn(name, self._watch(name).doubt(column, codes.read(), step, is_full_check))
                else:
                    self._warn(name, finding)

    def meet(self, name: Hashable, value: Any) -> None:
        """For an unseen value that is served alone. None stands for missing."""
        if name not in self.warned:
            self._warn(name, self._watch(name).doubt_of_one(value))

    def _warn(self, name: Hashable, message: str | None) -> None:
        if message is not None and name not in self.warned:
            warn(message, DataWarning)
            self.warned.add(name)  # Not reached where warnings are errors, so that every such call fails.

    def _watch(self, name: Hashable) -> UnseenWatch:
        if name not in self._watches:
            vocabulary, _, is_declared = self._columns[name]
            total = float(self._total_weight.read().sum())
            weights, n_rows = self._weights[name].read(), self._n_rows or total
            self._watches[name] = UnseenWatch(name, vocabulary, weights, total, n_rows, is_declared)
        return self._watches[name]


class _HostCopy:
    """An array on the host, or on its way there while the host goes on."""

    _under_way: ClassVar[deque["_HostCopy"]] = deque()
    """CuPy would lend a dropped copy's pinned memory to an upload, which the late copy would then overwrite."""

    def __init__(self, array: Array) -> None:
        self._array, self._arrival = array, None
        if is_cupy(array):
            import cupyx

            cupy = sys.modules["cupy"]
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
            self._array = cupy.ascontiguousarray(array).get(out=pinned, blocking=False)
            self._arrival = cupy.cuda.get_current_stream().record()
            with suppress(IndexError):
                while (oldest := self._under_way.popleft()).has_arrived:
                    pass
                self._under_way.appendleft(oldest)
            self._under_way.append(self)

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.done)

    def read(self) -> Array:
        if self._arrival is not None and not self.has_arrived:
            self._arrival.synchronize()
        return self._array


class _Sample(NamedTuple):
    column: Column
    codes: _HostCopy
    step: int
    """The codes are those of every `step`th row of the column."""
    is_full_check: bool

    def detached(self) -> "_Sample":
        """With its own copy of the rows, which the caller is then free to change or release."""
        if is_cudf(self.column.values) and self.column.indices is None:
            return self  # cuDF would wait to take them.
        return self._replace(column=self.column.take(np.arange(0, len(self.column), self.step)), step=1)


Finding = str | _Sample | None
