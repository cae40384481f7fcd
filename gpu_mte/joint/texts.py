"""From a column of text to a term of the joint model. Each distinct text is split once, on the host."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, TEXT, Column
from gpu_mte.data.plain_columns import read_arrow
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.words import Words
from gpu_mte.errors import ColumnTypeError
from gpu_mte.joint.design import Bag, Term

_TEXTS_AT_ONCE = 2**14  # As Python objects, words take ten times the memory that they take in Arrow.


def text_term(key: Words, column: Column, known: Vocabulary | None, backend: Backend) -> tuple[Term, Vocabulary]:
    """The term, and the vocabulary of its words, which is learned unless it is `known`."""
    require_text(column)
    texts, codes = Vocabulary.learn(column, backend)
    words, counts = _split(key, to_host(texts.values).to_pylist() if len(texts) else [])
    if known is None:
        known, word_codes = Vocabulary.learn(words, backend)
    else:
        word_codes = known.find(words, backend)
    owners = np.arange(FIRST, texts.size, dtype="int32").repeat(counts)
    shares = (np.maximum(counts, 1) ** -0.5).repeat(counts)
    return Term(codes, texts.size, Bag(backend.asarray(owners), word_codes, backend.asarray(shares), known.size)), known


def require_text(column: Column) -> None:
    if column.type not in (TEXT, EMPTY):
        raise ColumnTypeError(f"Words needs text, but column {column.name!r} holds {column.type}. Convert it first.")


def _split(key: Words, texts: Sequence[str]) -> tuple[Column, np.ndarray]:
    """The words of all texts in one column, and how many each has."""
    chunks, counts = [], list[int]()
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        split = list(map(key.split, texts[start : start + _TEXTS_AT_ONCE]))
        chunks.append(pa.array(list(chain.from_iterable(split)), pa.large_string()))
        counts += map(len, split)
    return read_arrow(pa.chunked_array(chunks, pa.large_string()), key.column), np.array(counts, dtype="int64")
