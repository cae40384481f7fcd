"""Codes for combinations of columns, made from the columns' own codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import FIRST, UNKNOWN, Backend
from gpu_mte.data.column import INTEGER, Column, array_column
from gpu_mte.data.vocabulary import Vocabulary


@dataclass(frozen=True)
class Cross:
    """Coded one column at a time, (a, b) and then ((a, b), c), so that no product of sizes can overflow."""

    steps: tuple[Vocabulary, ...]
    """Each holds words `left code * column size + column code`."""
    column_sizes: tuple[int, ...]
    """Of the columns after the first."""

    @property
    def size(self) -> int:
        return self.steps[-1].size

    @classmethod
    def learn(
        cls, codes: Sequence[Array], sizes: Sequence[int], gaps: Array | None, backend: Backend
    ) -> tuple["Cross", Array]:
        """The cross of columns with these codes and sizes, and its codes. Rows flagged in `gaps` are `UNKNOWN`."""
        steps, left = [], codes[0]
        for right, size in zip(codes[1:], sizes[1:], strict=True):
            step, left = Vocabulary.learn(array_column("", INTEGER, _pair(left, right, size), gaps), backend)
            steps.append(replace(step, has_missing=False))
        if gaps is not None:
            left[gaps] = UNKNOWN
        return cls(tuple(steps), tuple(sizes[1:])), left

    def find(self, codes: Sequence[Array], backend: Backend) -> Array:
        left = codes[0]
        for step, right, size in zip(self.steps, codes[1:], self.column_sizes, strict=True):
            left = step.find(Column("", INTEGER, _pair(left, right, size)), backend)
        return left

    def column_codes(self) -> list[Array]:
        """On the host, for each column: its code in each of this cross's codes."""
        parts, left = [], np.arange(self.size)
        for step, size in zip(self.steps[::-1], self.column_sizes[::-1], strict=True):
            words = np.append(np.full(FIRST, UNKNOWN), to_host(step.values))
            left, right = np.divmod(words[left], size)
            parts.append(right)
        return [part.astype(np.int32) for part in [left, *reversed(parts)]]


def _pair(left: Array, right: Array, right_size: int) -> Array:
    words = left.astype("int64")
    words *= right_size
    words += right
    return words
