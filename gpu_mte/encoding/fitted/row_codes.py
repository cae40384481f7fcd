"""Finding the codes of a single row with dictionaries, in microseconds."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import FIRST, MISSING, UNKNOWN
from gpu_mte.data.column import DECIMAL, EMPTY, to_arrow
from gpu_mte.data.doubts.watches import Watches
from gpu_mte.data.objects import is_missing
from gpu_mte.data.read import read_column
from gpu_mte.data.sorted_integers import SortedIntegers
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Coder
from gpu_mte.encoding.keys.column import ColumnKey, SingleKey
from gpu_mte.encoding.keys.combined import Combinations
from gpu_mte.encoding.state import State

# For these, Python's equality is exact and matches the encoder's, so a value not found really is new.
_PLAIN_TYPES: dict[str, set[type]] = {
    "number": {int, float, bool, np.int64, np.int32, np.float64},
    "text": {str, np.str_},
    "bytes": {bytes},
}


MOST_IN_DICTIONARIES = 2**17
"""Combinations, at about 200 bytes each. More are found by halving, which is slower and takes no memory."""


def has_many_combinations(state: State) -> bool:
    return sum(state.codebooks[key].size for key in state.schema.keys if key.parts) > MOST_IN_DICTIONARIES


class RowCoder:
    def __init__(self, state: State, watches: Watches | None = None) -> None:
        self._watches = watches
        self._state, keys = state, state.schema.keys
        self._singles = [
            (key, key.column, isinstance(key, ColumnKey), *_index(state.codebooks[key]))
            for key in state.schema.single_keys
        ]
        positions = {key: position for position, key in enumerate(keys)}
        are_many = has_many_combinations(state)
        self._combined = [
            ([positions[part] for part in key.parts], _index_combinations(state.codebooks[key], are_many))
            for key in keys
            if key.parts
        ]

    def codes(self, row: Mapping[Any, Any]) -> list[int]:
        """In the order of the schema's keys."""
        if self._watches is not None:
            self._watches.n_pooled_rows += 1
        codes = []
        for key, name, is_plain, known, plain_types in self._singles:
            try:
                value = row[name]
            except (KeyError, TypeError, IndexError):
                value = self.value(row, name)
            code = known.get(value) if is_plain and type(value) in plain_types else None
            codes.append(self._find(key, value, known, plain_types) if code is None else code)
        for positions, find in self._combined:
            codes.append(find(tuple([codes[position] for position in positions])) or UNKNOWN)
        return codes

    def value(self, row: Mapping[Any, Any], name: Any) -> Any:
        """A column goes by its name, or by its label such as "x0"."""
        label = self._state.schema.labels[name]
        try:
            return row[name]
        except KeyError:
            if label not in row:
                raise ValueError(
                    f"The row lacks the column {label!r}. Give it a value, or None if it is missing."
                ) from None
            return row[label]
        except (TypeError, IndexError):
            raise TypeError(f"transform_one takes a dict from column name to value, got {row!r}.") from None

    def _find(self, key: SingleKey, value: Any, known: dict[Any, int], plain_types: set[type]) -> int:
        settings = self._state.settings
        is_new_id = type(value) in (int, str) and type(value) in plain_types and key.kind == ColumnKey.kind
        if is_new_id and settings.handle_unknown != "error":  # The usual case, kept short.
            self._show_unseen(key, value)
            return UNKNOWN
        vocabulary, calibrations = self._state.codebooks[key], self._state.schema.calibrations
        if is_missing(value):
            is_unseen = settings.handle_missing == "category" and not vocabulary.has_missing
            if settings.handle_missing != "error" and not (is_unseen and settings.handle_unknown == "error"):
                if not vocabulary.has_missing:
                    self._show_unseen(key, None)
                return UNKNOWN if is_unseen else MISSING
        else:
            category = key.categorise_one(value, calibrations.get(key, ()))
            is_exact = type(category) in plain_types
            if (is_exact or type(category).__name__ in ("datetime", "Timestamp", "date")) and category in known:
                return known[category]
            if is_exact and settings.handle_unknown != "error":
                self._show_unseen(key, value)
                return UNKNOWN
        coder = Coder(lambda name: read_column([value], name), calibrations, settings, NumpyBackend(), (), {})
        code = int(key.find(vocabulary, coder)[0])
        if code == UNKNOWN and isinstance(value, Hashable):
            self._show_unseen(key, value)
        return code

    def _show_unseen(self, key: SingleKey, value: Hashable) -> None:
        if self._watches is not None and key.kind == ColumnKey.kind:
            self._watches.meet(key.column, value)


def _index(vocabulary: Vocabulary) -> tuple[dict[Any, int], set[type]]:
    """The code of each value, and the types that can be looked up there."""
    type = vocabulary.type
    values: list[Any] = []
    if type.kind in _PLAIN_TYPES:
        values = vocabulary.to_numpy().tolist()
    elif type.name == "datetime":
        # In a zone that turns its clocks back, Python takes the two 01:00s for one.
        values = to_arrow(replace(type, zone=type.zone and "UTC"), vocabulary.values).to_pylist()
    plain_types = set().union(*_PLAIN_TYPES.values()) if type == EMPTY else _PLAIN_TYPES.get(type.kind, set())
    if type == DECIMAL:
        plain_types = {int, float, bool, Decimal}  # Decimals cannot be compared with NumPy integers.
    return dict(zip(values, range(FIRST, FIRST + len(values)), strict=True)), plain_types


def _index_combinations(codebook: Combinations, are_many: bool) -> Callable[[tuple[int, ...]], int | None]:
    steps = [step for step in codebook.steps if isinstance(step, SortedIntegers)]
    if are_many and steps:
        return partial(_search, list(zip(steps, codebook.part_sizes, range(1, len(steps) + 1), strict=True)))
    parts = [codes[FIRST:].tolist() for codes in codebook.part_codes()]
    return {codes: code for code, codes in enumerate(zip(*parts, strict=True), FIRST)}.get


def _search(steps: list[tuple[SortedIntegers, int, int]], codes: tuple[int, ...]) -> int:
    code = codes[0]
    for step, size, position in steps:
        code = code and step.find_one(code * size + codes[position])
    return code
