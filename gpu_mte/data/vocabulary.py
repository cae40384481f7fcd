"""The distinct values of a column, and the codes that stand for them."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, Values, is_array, take, to_host
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend, KeyIndex
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import DECIMAL, EMPTY, NANOSECONDS, Column, ValueType, exact_text, require_same_kind, to_numpy
from gpu_mte.limits import MAX_ROWS

FEW_VALUES = 512
"""So few are found faster in a dictionary than by an index, whose every call has a fixed cost."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """`values[i]` has the code `FIRST + i`. The order is whatever the backend found fastest."""

    type: ValueType
    values: Values
    has_missing: bool = False
    _indexes: dict[str, KeyIndex] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.type, to_host(self.values), self.has_missing)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def size(self) -> int:
        """The length of a table with an entry for every code."""
        return FIRST + len(self)

    @classmethod
    def learn(cls, column: Column, backend: Backend) -> tuple["Vocabulary", Array]:
        """The vocabulary of a column, and the code of each row."""
        has_missing = column.missing is not None
        if column.type == EMPTY:
            codes = backend.xp.full(len(column), MISSING, dtype="int32")
            return cls(EMPTY, np.empty(0, dtype=np.int64), has_missing), codes
        if column.indices is None:
            codes, words = backend.factorize(_to_words(column.values))
        else:
            codes, used = backend.factorize(column.indices)
            merged, words = backend.factorize(_to_words(take(column.values, used)))
            codes = recode(codes, merged, backend)
        return cls(column.type, _from_words(words, column.type), has_missing), _mark(codes, column, backend)

    def find(self, column: Column, backend: Backend) -> Array:
        """The code of each row: `UNKNOWN` for a new value, and `MISSING` for none."""
        require_same_kind(column.name, self.type, column.type)
        if not len(self) or column.type == EMPTY:
            return _mark(backend.xp.full(len(column), UNKNOWN, dtype="int32"), column, backend)
        if column.type == self.type and column.indices is None:
            return _mark(self._look_up(column.values, backend), column, backend)
        theirs, codes = Vocabulary.learn(column, backend)
        if theirs.type == self.type:
            return recode(codes, self._look_up(theirs.values, backend), backend)
        converted, exact = convert(to_host(theirs.values), theirs.type, self.type)
        found = self._look_up(converted, backend)
        found[backend.asarray(~exact)] = UNKNOWN
        return recode(codes, found, backend)

    def union(self, other: "Vocabulary", name: Hashable, backend: Backend) -> tuple["Vocabulary", Array, Array]:
        """The vocabulary of both, and for each of the two a table from its codes to the new ones."""
        require_same_kind(name, self.type, other.type)
        has_missing = self.has_missing or other.has_missing
        if not len(self) or not len(other):
            kept = self if len(self) else other
            own, others = (backend.xp.arange(part.size, dtype="int32") for part in (self, other))
            return Vocabulary(kept.type, kept.values, has_missing), own, others
        type, joined = self._joined_values(other, name, backend)
        codes, words = backend.factorize(_to_words(joined))
        if len(words) > MAX_ROWS:
            raise ValueError(f"Column {name!r} has over {MAX_ROWS:,} categories. Group or hash its rare values.")
        own, others = _code_table(codes[: len(self)], backend), _code_table(codes[len(self) :], backend)
        return Vocabulary(type, _from_words(words, type), has_missing), own, others

    def sorted_positions(self) -> Array:
        """On the host: the positions of the values, smallest value first."""
        values: Values = self.to_numpy() if self.type == DECIMAL else to_host(self.values)
        if self.type.name == "interval":
            with suppress(ValueError):  # Ends that are not numbers sort well as text.
                ends = np.array([text[1:-1].split(", ") for text in values.to_pylist()], dtype=float)
                return np.lexsort(ends.T[::-1])
        if isinstance(values, np.ndarray):
            return values.argsort()
        return pc.sort_indices(values).to_numpy().astype(np.int64)

    def sorted(self) -> tuple["Vocabulary", Array]:
        """This vocabulary in sorted order, and the new position of each old one. Both are on the host."""
        order = self.sorted_positions()
        ranks = np.empty(len(self), dtype=np.int32)
        ranks[order] = np.arange(len(self))
        return Vocabulary(self.type, to_host(self.values).take(order), self.has_missing), ranks

    def to_numpy(self) -> Array:
        return to_numpy(self.type, self.values)

    def values_of(self, codes: Array) -> list[Any]:
        """Python objects, with None for missing."""
        values = iter(Column("", self.type, self.values).take(codes[codes >= FIRST] - FIRST).to_list())
        return [next(values) if code >= FIRST else None for code in codes.tolist()]

    def _look_up(self, values: Values, backend: Backend) -> Array:
        words = _to_words(values)
        if len(words) <= FEW_VALUES and len(self) <= 32 * FEW_VALUES and not backend.on_device:
            return np.fromiter(map(self._codes.get, np.asarray(to_host(words)).tolist(), repeat(UNKNOWN)), "int32")
        return backend.delegate(lambda chosen: self._index(chosen).find(words))

    @cached_property
    def _codes(self) -> dict[int | str | bytes, int]:
        return {word: code for code, word in enumerate(_to_words(to_host(self.values)).tolist(), FIRST)}

    def _index(self, backend: Backend) -> KeyIndex:
        # Threads that race here build equal indexes, and either may win.
        if backend.name not in self._indexes:
            self._indexes[backend.name] = backend.index(_to_words(self.values))
        return self._indexes[backend.name]

    def _joined_values(self, other: "Vocabulary", name: Hashable, backend: Backend) -> tuple[ValueType, Values]:
        if self.type == other.type and is_array(self.values):
            return self.type, backend.xp.concatenate([backend.asarray(part.values) for part in (self, other)])
        types = sorted([self.type, other.type], key=lambda type: NANOSECONDS.get(type.unit, 0))  # The finest first.
        is_mixed = self.type != other.type and self.type.kind == "number"
        for type in map(ValueType, ("int64", "uint64", "float64", "decimal")) if is_mixed else types:
            parts = [convert(to_host(part.values), part.type, type) for part in (self, other)]
            if all(exact.all() for _, exact in parts):
                arrays = [values for values, _ in parts]
                return type, np.concatenate(arrays) if is_array(arrays[0]) else pa.concat_arrays(arrays)
        raise ValueError(f"No time unit holds all values of column {name!r}. Convert every batch to one unit.")


def can_always_unite(name: Hashable, vocabularies: Sequence[Vocabulary]) -> bool:
    """Whether `union` is sure to work on these in any order. Only times in several units may leave that open."""
    present = [vocabulary for vocabulary in vocabularies if vocabulary.type != EMPTY]
    for earlier, later in pairwise(present):
        require_same_kind(name, earlier.type, later.type)
    if len({part.type.unit for part in present}) < 2:
        return True
    finest = min((part.type for part in present), key=lambda type: NANOSECONDS[type.unit])
    return all(convert(to_host(part.values), part.type, finest)[1].all() for part in present)


def recode(codes: Array, new_codes: Array, backend: Backend) -> Array:
    """Replace the code of value i by `new_codes[i]`. The reserved codes stay."""
    return backend.take(_code_table(new_codes, backend), codes)


def _code_table(new_codes: Array, backend: Backend) -> Array:
    return backend.xp.concatenate([backend.xp.arange(FIRST, dtype="int32"), new_codes])


def _mark(codes: Array, column: Column, backend: Backend) -> Array:
    if column.missing is not None:
        backend.xp.copyto(codes, backend.xp.int32(MISSING), where=backend.asarray(column.missing))
    return codes


def _to_words(values: Values) -> Values:
    """Integers or strings that are equal exactly when the values are."""
    if not is_array(values):
        return values
    if values.dtype.kind == "f":
        return (values.astype("float64", copy=False) + 0.0).view("int64")  # Adding zero turns -0.0 into 0.0.
    if values.dtype.kind == "b":
        return values.astype("int8")
    return values.view("int64") if values.dtype == "uint64" else values


def _from_words(words: Values, type: ValueType) -> Values:
    if type.name == "bool":
        return words.astype(bool)
    return words.view(type.name) if type.name in ("float64", "uint64") else words


class SortedIntegers(Vocabulary):
    """`values` rise and are on the host, in an integer type as narrow as they allow."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SortedIntegers, (self.type, self.values)

    def find_one(self, value: int) -> int:
        position = bisect_left(self._items, value)
        return FIRST + position if position < len(self._items) and self._items[position] == value else UNKNOWN

    def _look_up(self, values: Values, backend: Backend) -> Array:
        if backend.on_device or len(values) > len(self):  # An index is then small beside the rows, and faster.
            return self._indexed._look_up(values, backend)
        positions = self.values.searchsorted(values.astype(self.values.dtype)).clip(None, len(self) - 1)
        return np.where(self.values[positions] == values, FIRST + positions, UNKNOWN).astype("int32")

    @cached_property
    def _items(self) -> memoryview:
        return memoryview(self.values)

    @cached_property
    def _indexed(self) -> Vocabulary:
        return Vocabulary(self.type, self.values.astype("int64"))


def narrowed(values: Array) -> Array:
    """In the smallest unsigned type of up to 32 bits that holds them all exactly, or as they are."""
    if values.size and values.min() >= 0 and (largest := values.max()) < 2**32:
        narrow = values.astype(np.min_scalar_type(int(largest)), copy=False)
        if np.array_equal(narrow, values):
            return narrow
    return values


_RANGES = {"bool": (0, 2), "int64": (-(2**63), 2**63), "uint64": (0, 2**64)}
"""The end is exclusive because 2**63 - 1 is not a float."""


def convert(values: Values, source: ValueType, target: ValueType) -> tuple[Values, Array]:
    """The values as `target`, and a flag for each that `target` holds exactly. The others are arbitrary."""
    if (source.name, source.unit) == (target.name, target.unit):
        return values, np.ones(len(values), dtype=bool)
    if source.unit:
        old, new = NANOSECONDS[source.unit], NANOSECONDS[target.unit]
        if old < new:
            return values // (new // old), values % (new // old) == 0
        return values * (old // new), np.abs(values) <= (2**63 - 1) // (old // new)
    if target == DECIMAL:
        texts = pa.array(map(exact_text, values.tolist()), pa.large_string())
        return texts, np.ones(len(values), dtype=bool)
    values = values.astype("int64") if source.name == "bool" else to_numpy(source, values)
    with np.errstate(invalid="ignore"):
        converted = np.where(_within(values, target), values, 0).astype(target.name)
        return converted, (converted.astype(values.dtype) == values) & _within(converted, source)


def _within(values: Array, type: ValueType) -> Array:
    if type.name not in _RANGES or values.dtype == bool:
        return True
    low, end = _RANGES[type.name]
    return (values >= low) & (values < end)
