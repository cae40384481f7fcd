"""The words of a text. A row has several, so only a joint model can use them."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpu_mte.backends import Backend
from gpu_mte.data.column import Column
from gpu_mte.encoding.keys.base import Calibration, SingleKey

_WORD = re.compile(r"\w+")


def _letter_triples(words: list[str]) -> list[str]:
    line = f" {' '.join(words)} "
    return [line[start : start + 3] for start in range(len(line) - 2)]


_UNITS: dict[str, Callable[[list[str]], list[str]]] = {
    "words": list,
    "pairs": lambda words: [f"{first} {second}" for first, second in pairwise(words)],
    "letters": _letter_triples,
}


@dataclass(frozen=True)
class Words(SingleKey):
    """For `JointEncoder`: the distinct lower-cased words of a text, each weighted by one over the root of their number.

    Parameters
    ----------
    column : name or position
        A column of text. A word is a run of letters, digits and underscores. A missing text has none.
    unit : "words", "pairs" or "letters", default "words"
        "pairs" takes two neighbouring words for one, and "letters" three neighbouring letters, which
        ties a word to its misspellings and endings.

    Examples
    --------
    >>> Words("title").split("Police Officer II (police)")
    ['police', 'officer', 'ii']
    """

    unit: str = "words"

    kind = "words"

    def __post_init__(self) -> None:
        if not isinstance(self.unit, str) or self.unit not in _UNITS:
            raise ValueError(f"The unit of Words({self.column!r}) must be one of {list(_UNITS)}, got {self.unit!r}.")

    def split(self, text: str) -> list[str]:
        return list(dict.fromkeys(_UNITS[self.unit](_WORD.findall(text.lower()))))

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return f"{labels[self.column]}_{self.unit}"

    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Any:
        raise ValueError(
            f"Words({self.column!r}) gives a row several categories, so it has no mean and cannot be crossed. "
            "List it in the columns of a JointEncoder, or use TableEncoder."
        )
