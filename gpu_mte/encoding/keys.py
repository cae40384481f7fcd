"""Codes for columns, under the policies for unseen and missing values."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, take, to_host
from gpu_mte.backends.protocol import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.data.column import Column, to_numpy
from gpu_mte.data.read import read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.settings import Settings


def fixed_vocabularies(categories: Any, names: Sequence[Hashable], backend: Backend) -> dict[Hashable, Vocabulary]:
    """The `categories` parameter, in the order given."""
    if len(categories) != len(names):
        raise ValueError(f"categories has {len(categories)} lists, but needs one for each of {list(names)}.")
    vocabularies: dict[Hashable, Vocabulary] = {}
    for name, values in zip(names, categories, strict=True):
        vocabulary, codes = Vocabulary.learn(read_column(values, f"categories of {name}"), backend)
        codes = to_host(codes)
        if len(np.unique(codes)) < len(codes):
            raise ValueError(f"The categories of column {name!r} have duplicate values. List each once.")
        vocabularies[name] = replace(vocabulary, values=take(to_host(vocabulary.values), codes[codes >= FIRST] - FIRST))
    return vocabularies


def learn_column(column: Column, settings: Settings, backend: Backend) -> tuple[Vocabulary, Array]:
    _check_missing(column, settings)
    return Vocabulary.learn(column, backend)


def find_column(vocabulary: Vocabulary, column: Column, settings: Settings, backend: Backend) -> Array:
    _check_missing(column, settings)
    codes = vocabulary.find(column, backend)
    if column.missing is not None and settings.handle_missing == "category" and not vocabulary.has_missing:
        codes[codes == MISSING] = UNKNOWN
    if settings.handle_unknown == "error" and bool((codes == UNKNOWN).any()):
        rows = to_host(backend.xp.flatnonzero(codes == UNKNOWN))
        row = rows[:1]
        is_gap = column.missing is not None and bool(column.missing[int(row[0])])
        value = None if is_gap else to_numpy(column.type, take(column.decoded().values, row))[0]
        raise ValueError(
            f"Column {column.name!r} has unknown categories in {len(rows):,} rows, first {value} in row {row[0]}. "
            "Set handle_unknown='prior' or 'nan' to encode them."
        )
    return codes


def rows_to_blank(codes: Array, settings: Settings) -> Array | None:
    """Flags for the rows of a column that a "nan" policy applies to."""
    unknown, missing = settings.handle_unknown == "nan", settings.handle_missing == "nan"
    if unknown and missing:
        return codes < FIRST
    return codes == (UNKNOWN if unknown else MISSING) if unknown or missing else None


def _check_missing(column: Column, settings: Settings) -> None:
    if settings.handle_missing == "error" and column.missing is not None:
        raise ValueError(
            f"Column {column.name!r} has missing values in {int(column.missing.sum()):,} rows. Fill them, or set "
            "handle_missing='category', 'prior' or 'nan'."
        )
