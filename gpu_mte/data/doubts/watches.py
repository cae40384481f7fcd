"""The watches on all columns of one fitted encoder: when each is asked, and that each warns once."""

import sys
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import ClassVar, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, is_cudf, is_cupy
from gpu_mte.backends import MISSING
from gpu_mte.data.column import Column
from gpu_mte.data.doubts.unseen import UnseenWatch, rows_to_watch
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn

CALLS_BETWEEN_FULL_CHECKS, ALWAYS_FULLY_CHECKED = 32, 2**22
"""Looking for a vanished category would show in the time of a call with fewer rows, so those take it in turn."""
FEW_ROWS = 32
"""Calls with fewer say little alone, so they are also judged together."""
MOST_ROWS_HELD = 2**17
"""Up to here, columns are looked at together once all are encoded, which costs half as much as between other work."""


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
        self.columns, self._n_rows, self.warned = columns, n_rows, warned
        self._total_weight = _HostCopy(total_weight)
        self._weights = {name: _HostCopy(trained.weights) for name, trained in columns.items()}
        self.made: dict[Hashable, UnseenWatch] = {}
        """A column's watch is made when its first unseen value comes."""
        self.under_way: dict[Hashable, _Sample] = {}
        self.n_calls = self.largest_call = 0
        self.n_pooled_rows = 0
        """All rows so far of `transform_one` and of calls with `FEW_ROWS`."""

    def meet(self, name: Hashable, value: Hashable) -> None:
        """For an unseen value that is served alone. None stands for missing."""
        if name in self.warned:
            return
        watch = self.made.get(name) or self.watch(name)
        if value is None or isinstance(value, str):
            self.warn(name, watch.doubt_of_one(value))
        if watch.pool(1, self.n_pooled_rows):
            self.warn(name, watch.doubt_of_pooled([value], self.n_pooled_rows))

    def warn(self, name: Hashable, message: str | None) -> None:
        if message is not None and name not in self.warned:
            warn(message, DataWarning)
            self.warned.add(name)  # Not reached where warnings are errors, so that every such call fails.

    def watch(self, name: Hashable) -> UnseenWatch:
        if name not in self.made:
            vocabulary, _, is_declared = self.columns[name]
            total = float(self._total_weight.read().sum())
            weights, n_rows = self._weights[name].read(), self._n_rows or total
            self.made[name] = UnseenWatch(name, vocabulary, weights, total, n_rows, is_declared)
        return self.made[name]


class Look:
    """One call's look at its columns. Each step on the way of clean rows shows in the time of a small call."""

    __slots__ = ("_findings", "_held", "_is_full_check", "_n_rows", "_rows", "_watches")

    def __init__(self, watches: Watches, n_rows: int) -> None:
        # A trial with a few rows must not use up the close look that the first call gets.
        is_first_of_its_size = n_rows > 2 * watches.largest_call
        self._watches, self._n_rows, self._rows = watches, n_rows, rows_to_watch(n_rows, is_first_of_its_size)
        self._is_full_check = (
            is_first_of_its_size or n_rows >= ALWAYS_FULLY_CHECKED or not watches.n_calls % CALLS_BETWEEN_FULL_CHECKS
        )
        self._findings: dict[Hashable, str | _Sample | None] = {}
        self._held: list[tuple[Hashable, Column, Array]] = []
        if n_rows < FEW_ROWS:
            watches.n_pooled_rows += n_rows

    def see(self, name: Hashable, column: Column, codes: Array) -> None:
        """Take a column's codes, from any thread. They must stay as they are until `report`."""
        if self._n_rows <= MOST_ROWS_HELD:
            self._held.append((name, column, codes))
        else:
            self._look_at(name, column, codes)

    def _look_at(self, name: Hashable, column: Column, codes: Array) -> None:
        rows, watches = self._rows, self._watches
        sample = codes if rows.step == 1 else codes[rows]
        if not isinstance(sample, np.ndarray):
            if name not in watches.warned:
                self._findings[name] = _Sample(column, _HostCopy(sample), rows.step, self._is_full_check)
            return
        size = len(sample)
        n_unseen = size - int(np.count_nonzero(sample))
        if column.missing is not None and not watches.columns[name].vocabulary.has_missing:
            n_unseen += int(np.count_nonzero(sample == MISSING))
        if not n_unseen or name in watches.warned:
            return
        watch = watches.made.get(name) or watches.watch(name)
        if self._is_full_check or n_unseen > watch.usual.get(size, 0):
            self._findings[name] = watch.doubt(column, sample, rows.step, self._is_full_check)
        if size < FEW_ROWS and watch.pool(n_unseen, watches.n_pooled_rows) and not self._findings.get(name):
            self._findings[name] = watch.doubt_of_pooled(watch.unseen_values(column, sample, 1), watches.n_pooled_rows)

    def report(self) -> None:
        """Warn, from the caller's thread. A sample that is still on its way from a GPU is left for the next call.

        Only the first call waits for it, as it has already waited for its tables, and may be the only call.
        """
        watches = self._watches
        for held in self._held:
            self._look_at(*held)
        for name in watches.columns if self._findings or watches.under_way else ():
            for finding in (watches.under_way.pop(name, None), self._findings.get(name)):
                if not isinstance(finding, _Sample):
                    watches.warn(name, finding)
                elif watches.largest_call and not finding.codes.has_arrived:
                    watches.under_way.setdefault(name, finding.detached())
                else:
                    column, codes, step, is_full_check = finding
                    watches.warn(name, watches.watch(name).doubt(column, codes.read(), step, is_full_check))
        watches.n_calls += 1
        if self._n_rows > watches.largest_call:
            watches.largest_call = self._n_rows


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
