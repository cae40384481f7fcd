"""The words of a text. A row has several, so only a joint model can use them."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, UNKNOWN, Backend
from gpu_mte.data.column import EMPTY, TEXT, Column
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary, recode
from gpu_mte.encoding.keys.base import Calibration, SingleKey
from gpu_mte.errors import ColumnTypeError
from gpu_mte.limits import require_option

_TEXTS_AT_ONCE = 2**10  # As Python objects, words take ten times the memory that they take in Arrow.
_WORD = re.compile(r"\w+")
MAX_WORDS = 30_000
NO_WORDS = Vocabulary(EMPTY, np.empty(0, dtype="int64"))


@cache
def _word_with_marks() -> re.Pattern[str]:
    """Python's `\\w` leaves out combining marks, which in many scripts are the vowels."""
    marks = "".join(mark for mark in map(chr, range(0x300, 0x1F000)) if unicodedata.category(mark).startswith("M"))
    return re.compile(rf"\w[\w{marks}]*")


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
        A column of text. A word is a run of letters, their marks, digits and underscores. A missing text has none.
        At most the 30,000 commonest words get an effect.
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
        require_option(f"The unit of Words({self.column!r})", self.unit, tuple(_UNITS))

    def split(self, text: str, keeps_marks: bool = True) -> list[str]:
        """Models in files of format 2 were fitted without `keeps_marks`."""
        if keeps_marks and not text.isascii():
            words = _word_with_marks().findall(unicodedata.normalize("NFC", text.lower()))
        else:
            words = _WORD.findall(text.lower())
        return list(dict.fromkeys(_UNITS[self.unit](words)))

    def split_value(self, value: Any, keeps_marks: bool) -> list[str]:
        """`split` for one cell, which may be missing."""
        if isinstance(value, str):
            return self.split(value, keeps_marks)
        require_text(read_column([value], self.column))
        return []

    def bag(
        self, column: Column, known: Vocabulary | None, backend: Backend, keeps_marks: bool = True
    ) -> tuple[Array, int, Bag]:
        """Each row's code, the number of codes, and their words. The words' vocabulary is learned unless `known`."""
        require_text(column)
        distinct, codes = Vocabulary.learn(column, backend)
        words, counts = self._split_all(to_host(distinct.values), keeps_marks)
        seen, word_codes = Vocabulary.learn(words, backend)
        del words
        owners = backend.asarray(np.arange(FIRST, distinct.size, dtype="int32").repeat(counts))
        if known is None and len(seen) > MAX_WORDS:
            rows = backend.xp.bincount(codes, minlength=distinct.size).astype("float64")
            uses = to_host(backend.xp.bincount(word_codes, rows[owners], seen.size))[FIRST:]
            kept = np.flatnonzero(uses > np.sort(uses)[-MAX_WORDS - 1])  # Ties all go, so row order decides nothing.
            known = Vocabulary(TEXT, to_host(seen.values).take(kept)) if len(kept) else NO_WORDS
        if known is not None:
            word_codes = recode(word_codes, known.find(Column(self.column, seen.type, seen.values), backend), backend)
        is_known = word_codes != UNKNOWN
        shares = backend.asarray(np.maximum(counts, 1) ** -0.5)[owners[is_known] - FIRST]
        bag = Bag(owners[is_known], word_codes[is_known], shares, seen if known is None else known)
        return codes, distinct.size, bag

    def _split_all(self, texts: pa.Array, keeps_marks: bool) -> tuple[Column, Array]:
        """The words of all texts in one column, and how many each has."""
        chunks, counts = [], list[int]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            split = [self.split(text, keeps_marks) for text in texts[start : start + _TEXTS_AT_ONCE].to_pylist()]
            chunks.append(pa.array(list(chain.from_iterable(split)), pa.large_string()))
            counts += map(len, split)
        return read_column(pa.chunked_array(chunks, pa.large_string()), self.column), np.array(counts, dtype="int64")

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
