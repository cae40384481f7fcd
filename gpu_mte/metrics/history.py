"""The counts of all batches so far, kept so that a new batch costs in proportion to its own size."""

import threading
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_cupy, to_host
from gpu_mte.data.column import INTEGER
from gpu_mte.metrics.batch import Batch
from gpu_mte.metrics.counts import ClassCounts
from gpu_mte.metrics.labels import NO_LABELS, require_comparable
from gpu_mte.metrics.tally import Tally, longest_side, tally_integers

_NO_ROWS = Tally(NO_LABELS, np.zeros((0, 0), dtype=np.int64))
_MOST_OPEN_ROWS = 2**19
"""A longer batch repays a table of its own, which several threads can fill."""


class History:
    """Safe to share between threads. Small integer labels go straight into one open table, which stays
    where they are counted; other batches arrive as tallies."""

    def __init__(self, parts: tuple[Tally, ...] = ()) -> None:
        # Parts are merged only with those of their own size, so a small batch never rewrites a large one.
        self._parts = parts
        self._open: Array | None = None
        self._open_is_on_device = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        tally = replace(self.tally(), on_device=False)  # It must open without a GPU.
        return History, ((tally,) if len(tally.labels) else (),)

    def absorb(self, batch: Batch) -> bool:
        """Add the batch to the open table, if it suits one."""
        if batch.weights is not None or batch.n_rows > _MOST_OPEN_ROWS or not batch.holds_plain_integers:
            return False
        backend = batch.backend
        true, predicted = (backend.asarray(column.values) for column in batch.columns)
        with self._lock:
            if self._parts and self._parts[-1].labels.type != INTEGER:
                return False
            is_at_hand = self._open is not None and is_cupy(self._open) == backend.on_device
            if not is_at_hand or not backend.add_to_matrix(self._open, true, predicted):
                # The table serves many batches, so it may be larger than one of them would repay.
                matrix = backend.count_matrix(true, predicted, None, longest_side(16 * batch.n_rows))
                if matrix is None:
                    return False
                table, side = matrix, 1 << (len(matrix) - 1).bit_length()
                if len(matrix) < side:
                    table = backend.xp.zeros((side, side), dtype="int64")
                    table[: len(matrix), : len(matrix)] = matrix
                self._close()
                self._open = table
            self._open_is_on_device |= batch.on_device
        return True

    def add(self, tally: Tally) -> None:
        if len(tally.labels):
            with self._lock:
                if tally.labels.type != INTEGER:
                    self._close()
                self._push(tally)

    def tally(self) -> Tally:
        with self._lock:
            self._close()
            while len(self._parts) > 1:
                self._merge_last()
            return self._parts[0] if self._parts else _NO_ROWS

    def counts(self) -> ClassCounts:
        """All that scores need, without merging the matrices."""
        with self._lock:
            self._close()
            parts = self._parts or (_NO_ROWS,)
        return reduce(ClassCounts.merge, map(ClassCounts.of, reversed(parts)))

    def _close(self) -> None:
        if self._open is not None:
            matrix = to_host(self._open)
            self._push(tally_integers(matrix, matrix, self._open_is_on_device))
            self._open, self._open_is_on_device = None, False

    def _push(self, tally: Tally) -> None:
        """Whatever can fail comes before the one step that adds the rows."""
        is_new_type = bool(self._parts) and self._parts[-1].labels.type != tally.labels.type
        if is_new_type:
            require_comparable(self._parts[-1].labels, tally.labels, "the earlier rows", "the new ones")
        while len(self._parts) > 1 and (is_new_type or self._parts[-2].size <= 2 * self._parts[-1].size):
            self._merge_last()
        self._parts = (self._parts[0].merge(tally),) if is_new_type else (*self._parts, tally)

    def _merge_last(self) -> None:
        self._parts = (*self._parts[:-2], self._parts[-2].merge(self._parts[-1]))
