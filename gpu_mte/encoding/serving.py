"""Encoding a single row with dictionary lookups, in microseconds."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from gpu_mte.backends.protocol import FIRST, MISSING, UNKNOWN
from gpu_mte.data.column import DECIMAL, EMPTY, to_arrow
from gpu_mte.data.objects import is_missing
from gpu_mte.data.read import read_column
from gpu_mte.encoding.keys import find_column
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.schema import Key
from gpu_mte.encoding.settings import COUNTING_STATS
from gpu_mte.encoding.statistics import LOGIT_CLIP
from gpu_mte.encoding.tables import Tables

# For these, Python's equality is exact and matches the encoder's, so a value not found really is new.
_PLAIN_TYPES: dict[str, set[type]] = {
    "number": {int, float, bool, np.int64, np.int32, np.float64},
    "text": {str, np.str_},
    "bytes": {bytes},
}


class RowEncoder:
    def __init__(self, tables: Tables) -> None:
        self._tables, state = tables, tables.state
        self._settings, self._schema = settings, schema = state.settings, state.schema
        self._columns = [self._describe(name) for name in schema.read_columns]
        # An unseen cross gets the logit of its columns' average mean, so the means ride along at the end.
        extra = ["mean"] if "logit" in settings.stats and "mean" not in settings.stats else []
        layout = Layout([], [*settings.stats, *extra], state.targets)
        self._values = {
            key: np.ascontiguousarray(tables.model.table(key, layout.stats, tables.backend).T)
            for key in [*((name,) for name in schema.read_columns), *schema.crosses]
        }
        self._is_known = {
            name: np.concatenate([evidence.table.n[:, 0] > 0 for evidence in tables.model.evidence[name,]], axis=1)
            for name in schema.parents
        }
        self._target_of_column = [
            target for (_, target), part in layout.parts.items() for _ in range(part.start, part.stop)
        ]
        self._pairs = {key: self._index_cross(key) for key in schema.crosses}
        self._outputs = [
            (key, Layout([key], settings.stats, state.targets).names(schema.labels), self._values[key])
            for key in schema.output_keys
        ]
        self._counts = [part.start for (stat, _), part in layout.parts.items() if stat in COUNTING_STATS]
        self._logits = [
            (part.start + offset, layout.parts["mean", target].start + offset)
            for (stat, target), part in layout.parts.items()
            if stat == "logit"
            for offset in range(part.stop - part.start)
        ]
        policies = {UNKNOWN: settings.handle_unknown, MISSING: settings.handle_missing}
        self._blank_codes = {code for code, policy in policies.items() if policy == "nan"}
        self._is_float32 = settings.dtype == "float32"
        # With one number a column, a memoryview gives it several times faster than NumPy does.
        n_plain = len(schema.columns) if layout.key_width == 1 and not self._blank_codes else 0
        self._plain_outputs = [(key[0], names[0], table.ravel().data) for key, names, table in self._outputs[:n_plain]]
        del self._outputs[:n_plain]

    def encode(self, row: Mapping[Any, Any]) -> dict[str, float]:
        codes = {}
        for name, known, plain_types, missing_code in self._columns:
            try:
                value = row[name]
            except KeyError:
                value = self._by_label(row, name)
            except (TypeError, IndexError):
                raise TypeError(f"transform_one takes a dict from column name to value, got {row!r}.") from None
            is_plain = type(value) in plain_types
            code = known.get(value) if is_plain else None
            if code is None:
                code = self._find(name, value, known, is_plain, missing_code)
            codes[name] = code

        result: dict[str, float] = {}
        for name, output, by_code in self._plain_outputs:
            result[output] = by_code[codes[name]]
        for key, names, table in self._outputs:
            values = table[codes[key[0]]].tolist() if len(key) == 1 else self._encode_cross(key, codes)
            if self._blank_codes and any(codes[name] in self._blank_codes for name in key):
                values = [value if position in self._counts else math.nan for position, value in enumerate(values)]
            result.update(zip(names, values, strict=False))
        if self._is_float32:
            return dict(zip(result, np.array(list(result.values()), dtype=np.float32).tolist(), strict=True))
        return result

    def _find(self, name: Hashable, value: Any, known: dict[Any, int], is_plain: bool, missing_code: int) -> int:
        settings = self._settings
        if is_missing(value):
            if settings.handle_missing != "error" and (missing_code == MISSING or settings.handle_unknown != "error"):
                return missing_code
        elif is_plain and settings.handle_unknown != "error":
            return UNKNOWN
        elif type(value).__name__ in ("datetime", "Timestamp", "date") and value in known:
            return known[value]
        vocabulary = self._tables.state.vocabularies[name]
        return int(find_column(vocabulary, read_column([value], name), settings, self._tables.backend)[0])

    def _encode_cross(self, key: Key, codes: dict[Hashable, int]) -> list[float]:
        code = self._pairs[key].get(tuple([codes[name] for name in key]))
        if code is not None:
            return self._values[key][code].tolist()  # type: ignore[no-any-return]
        columns = [self._values[name,][codes[name]].tolist() for name in key]
        flags = [self._is_known[name][codes[name]].tolist() for name in key]
        values = []
        for position, target in enumerate(self._target_of_column):
            known = [column[position] for column, by_target in zip(columns, flags, strict=True) if by_target[target]]
            values.append(sum(known) / len(known) if known else columns[0][position])
        for position in self._counts:
            values[position] = 0.0
        for position, source in self._logits:
            mean = min(max(values[source], LOGIT_CLIP), 1 - LOGIT_CLIP)
            values[position] = math.log(mean / (1 - mean))
        return values

    def _by_label(self, row: Mapping[Any, Any], name: Hashable) -> Any:
        label = self._schema.labels[name]
        if label not in row:
            raise ValueError(f"The row lacks the column {label!r}. Give it a value, or None if it is missing.")
        return row[label]

    def _describe(self, name: Hashable) -> tuple[Hashable, dict[Any, int], set[type], int]:
        vocabulary = self._tables.state.vocabularies[name]
        type = vocabulary.type
        values: list[Any] = []
        if type.kind in _PLAIN_TYPES:
            values = vocabulary.to_numpy().tolist()
        elif type.name == "datetime":
            # In a zone that turns its clocks back, Python takes the two 01:00s for one.
            values = to_arrow(replace(type, zone=type.zone and "UTC"), vocabulary.values).to_pylist()
        is_unseen = self._settings.handle_missing == "category" and not vocabulary.has_missing
        plain_types = set().union(*_PLAIN_TYPES.values()) if type == EMPTY else _PLAIN_TYPES.get(type.kind, set())
        if type == DECIMAL:
            plain_types = {int, float, bool, Decimal}  # Decimals cannot be compared with NumPy integers.
        known = dict(zip(values, range(FIRST, FIRST + len(values)), strict=True))
        return name, known, plain_types, UNKNOWN if is_unseen else MISSING

    def _index_cross(self, key: Key) -> dict[tuple[int, ...], int]:
        parts = [codes[FIRST:].tolist() for codes in self._tables.state.crosses[key].column_codes()]
        return {codes: code for code, codes in enumerate(zip(*parts, strict=True), FIRST)}
