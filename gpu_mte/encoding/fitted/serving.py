"""`transform_one`: a single row's encodings, read from the lookups."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_mte.backends.protocol import MISSING, UNKNOWN
from gpu_mte.data.doubts.watches import Watches
from gpu_mte.encoding.fitted.lookup import Lookup
from gpu_mte.encoding.fitted.many_crosses import ManyCrosses
from gpu_mte.encoding.fitted.row_codes import RowCoder, has_many_combinations
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.naming import names_by_key
from gpu_mte.encoding.state import State


class RowEncoder:
    """Keys go by their position in the schema here, which is quicker than hashing them."""

    def __init__(self, state: State, lookups: Mapping[Key, Lookup], watches: Watches | None = None) -> None:
        settings, schema = state.settings, state.schema
        positions = {key: position for position, key in enumerate(schema.keys)}
        self._coder, self._lookups = RowCoder(state, watches), [lookups[key] for key in schema.keys]
        self._parents = [[positions[parent] for parent in key.parents] for key in schema.keys]
        policies = {UNKNOWN: settings.handle_unknown, MISSING: settings.handle_missing}
        self._blank_codes = {code for code, policy in policies.items() if policy == "nan"}
        self._is_float32 = settings.dtype == "float32"
        self._outputs: list[tuple[int, list[str], list[int]]] = []
        self._plain_outputs = []
        for key, names in names_by_key(schema, settings, state.targets).items():
            if len(names) == 1 and not (key.parts or self._blank_codes or self._outputs):
                # With one number a key, a memoryview gives it several times faster than NumPy does.
                self._plain_outputs.append((positions[key], names[0], lookups[key].values[0].data))
            else:
                self._outputs.append((positions[key], names, [positions[leaf] for leaf in key.leaves]))
        self._many: list[tuple[list[int], ManyCrosses]] = []
        if has_many_combinations(state):
            self._work_out_on_demand(
                [positions[key] for key in schema.output_keys if key.parts and key not in schema.parts]
            )

    def encode(self, row: Mapping[Any, Any]) -> dict[str, float]:
        codes = self._coder.codes(row)
        result: dict[str, float] = {}
        for position, name, by_code in self._plain_outputs:
            result[name] = by_code[codes[position]]
        worked_out = self._work_out(codes) if self._many else None
        for position, names, leaves in self._outputs:
            values = (worked_out and worked_out.get(position)) or self._values(position, codes)
            if self._blank_codes and any(codes[leaf] in self._blank_codes for leaf in leaves):
                for column in self._lookups[position].layout.target_columns:
                    values[column] = math.nan
            result.update(zip(names, values, strict=False))
        if self._is_float32:
            return dict(zip(result, np.array(list(result.values()), dtype=np.float32).tolist(), strict=True))
        return result

    def _work_out_on_demand(self, crosses: list[int]) -> None:
        """Those with equally many parents are worked out together."""
        self._all_parents = sorted({parent for cross in crosses for parent in self._parents[cross]})
        for n_parents in {len(self._parents[cross]) for cross in crosses}:
            group = [cross for cross in crosses if len(self._parents[cross]) == n_parents]
            parents = np.searchsorted(self._all_parents, [self._parents[cross] for cross in group])
            self._many.append((group, ManyCrosses([self._lookups[cross] for cross in group], parents)))

    def _work_out(self, codes: list[int]) -> dict[int, list[float]]:
        values = np.array([self._values(parent, codes) for parent in self._all_parents]).T
        are_known = np.array([self._lookups[parent].is_known[:, codes[parent]] for parent in self._all_parents]).T
        return {
            cross: row
            for group, many in self._many
            for cross, row in zip(group, many.values([codes[cross] for cross in group], values, are_known), strict=True)
        }

    def _values(self, position: int, codes: list[int]) -> list[float]:
        lookup, parents = self._lookups[position], self._parents[position]
        if codes[position] != UNKNOWN or not parents:
            return lookup.values[:, codes[position]].tolist()  # type: ignore[no-any-return]
        are_known = [self._lookups[parent].is_known[:, codes[parent]].tolist() for parent in parents]
        return lookup.fall_back([self._values(parent, codes) for parent in parents], are_known)
