"""The `categories` parameter: vocabularies that are given, not learned."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, take, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import Column
from gpu_mte.data.read import read_column
from gpu_mte.data.vocabulary import Vocabulary, recode


class DeclaredPart(Vocabulary):
    """Those declared categories that a later batch holds, so that its tables need no cell for all the others."""


def read_declared(values: Any, name: Hashable, backend: Backend) -> Vocabulary:
    """In the order given."""
    vocabulary, codes = Vocabulary.learn(read_column(values, f"categories of {name}"), backend)
    codes = to_host(codes)
    if len(np.unique(codes)) < len(codes):
        raise ValueError(f"The categories of column {name!r} have duplicate values. List each once.")
    return replace(vocabulary, values=take(to_host(vocabulary.values), codes[codes >= FIRST] - FIRST))


def narrow(declared: Vocabulary, codes: Array, backend: Backend) -> tuple[DeclaredPart, Array]:
    """The part of `declared` that these codes use, and their codes in that part."""
    positions, used = backend.factorize(codes)
    used = to_host(used)
    is_value = used >= FIRST
    new_codes = np.where(is_value, FIRST - 1 + is_value.cumsum(), used).astype(np.int32)
    part = DeclaredPart(declared.type, take(declared.values, used[is_value] - FIRST), declared.has_missing)
    return part, recode(positions, backend.asarray(new_codes), backend)


def unite_declared(a: Vocabulary, b: Vocabulary, name: Hashable, backend: Backend) -> tuple[Vocabulary, Array, Array]:
    """As `Vocabulary.union`, but a whole list keeps its order."""
    if isinstance(a, DeclaredPart):
        if not isinstance(b, DeclaredPart):
            whole, theirs, ours = unite_declared(b, a, name, backend)
            return whole, ours, theirs
        united, ours, theirs = a.union(b, name, backend)
        return DeclaredPart(united.type, united.values, united.has_missing), ours, theirs
    same = backend.xp.arange(a.size, dtype="int32")
    if isinstance(b, DeclaredPart):
        found = [a.find(Column(name, b.type, b.values), backend)] if len(b) else []
        return a, same, backend.xp.concatenate([same[:FIRST], *found])
    _, ours, theirs = a.union(b, name, backend)
    if a.has_missing != b.has_missing or not np.array_equal(to_host(ours), to_host(theirs)):
        raise ValueError(f"Cannot merge encoders with different categories for column {name!r}. Use the same lists.")
    return a, same, same
