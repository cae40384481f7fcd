"""The words of a text. A row has several, so only a joint model can use them."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, TEXT, Column
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Calibration, SingleKey
from gpu_mte.errors import ColumnTypeError

_TEXTS_AT_ONCE = 2**10  # As Python objects, words take ten times the memory that they take in Arrow.
_WORD = re.compile(r"\w+")


def _letter_triples(words: list[str]) -> list[str]:
    line = f" {' '.join(words)} "
    return [line[start : start + 3] for start in range(len(line) - 2)]


_UNITS: dict[str, Callable[[list[str]], list[str]]] = {
    "words": list,
    "pairs": lambda words: [f"{first} {second}" for first, second in pairwise(words)],
    "letters": _letter_triples,
}


class Bag(NamedTuple):
    """The words of some distinct texts: the text with code `texts[i]` holds `shares[i]` of the word `words[i]`."""

    texts: Array
    words: Array
    shares: Array
    vocabulary: Vocabulary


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

    def split_value(self, value: Any) -> list[str]:
        """`split` for one cell, which may be missing."""
        if isinstance(value, str):
            return self.split(value)
        require_text(read_column([value], self.column))
        return []

    def bag(self, column: Column, known: Vocabulary | None, backend: Backend) -> tuple[Array, int, Bag]:
        """Each row's code, the number of codes, and their words. The words' vocabulary is learned unless `known`."""
        require_text(column)
        distinct, codes = Vocabulary.learn(column, backend)
        texts, chunks, counts = to_host(distinct.values), [], list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            split = list(map(self.split, texts[start : start + _TEXTS_AT_ONCE].to_pylist()))
            chunks.append(pa.array(list(chain.from_iterable(split)), pa.large_string()))
            counts += map(len, split)
        words = read_column(pa.chunked_array(chunks, pa.large_string()), self.column)
        known, word_codes = Vocabulary.learn(words, backend) if known is None else (known, known.find(words, backend))
        owners = np.arange(FIRST, distinct.size, dtype="int32").repeat(counts)
        shares = (np.maximum(counts, 1) ** -0.5).repeat(counts)
        return codes, distinct.size, Bag(backend.asarray(owners), word_codes, backend.asarray(shares), known)

    def label(self, labels: Mapping[Hashable, str]) -> str:
        return f"{labels[self.column]}_{self.unit}"

    def categorise(self, column: Column, calibration: Calibration, backend: Backend) -> Any:
        raise ValueError(
            f"Words({self.column!r}) gives a row several categories, so it has no mean and cannot be crossed. "
            "List it in the columns of a JointEncoder, or use TableEncoder."
        )


def require_text(column: Column) -> None:
    if column.type not in (TEXT, EMPTY):
        raise ColumnTypeError(f"Words needs text, but column {column.name!r} holds {column.type}. Convert it first.")
