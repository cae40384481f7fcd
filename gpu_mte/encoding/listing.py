"""Each key's categories and encodings in sorted order, for people and for joins."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import to_arrow
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.lookup import Lookup
from gpu_mte.encoding.output import Layout, names_by_key
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import MEAN


class Listing:
    def __init__(self, state: State, lookups: Mapping[Key, Lookup]) -> None:
        self._state, self._lookups = state, lookups
        self._orders: dict[Key, Array] = {}

    @cached_property
    def categories(self) -> list[Array]:
        return [self._categories(key) for key in self._state.schema.output_keys]

    @cached_property
    def encodings(self) -> list[Array]:
        keys = self._state.schema.output_keys
        return [row for key in keys for row in self._lookups[key].table([MEAN])[:, self._order(key)]]

    def table(self, key: Key) -> pa.Table:
        """The key's columns, its `count`, and what `transform` gives for it."""
        settings, labels, order = self._state.settings, self._state.schema.labels, self._order(key)
        lookup, layout = (
            self._lookups[key],
            Layout([key], settings.statistics, self._state.targets, settings.half_lives),
        )
        block = lookup.table(settings.statistics)[:, order].astype(settings.dtype)
        if settings.handle_missing == "nan":
            for part in layout.target_parts:
                block[layout.parts[part], order == MISSING] = np.nan
        columns = {
            leaf.label(labels): self._values(leaf, codes) for leaf, codes in self._leaf_codes(key, order).items()
        }
        taken = set(columns)
        names = names_by_key(self._state.schema, settings, self._state.targets)[key]
        extra = [("count", lookup.state.sums[key].counts[order]), *zip(names, block, strict=True)]
        for name, values in extra:
            while name in columns:
                name += "_mean" if name in taken and name != "count" else "_"
            columns[name] = values
        return pa.table(columns)

    def _order(self, key: Key) -> Array:
        """The key's codes by sorted value, or as `categories` gave them. Missing comes last."""
        if key not in self._orders:
            codebook = self._state.codebooks[key]
            if key.parts:
                leaves = self._leaf_codes(key, np.arange(FIRST, codebook.size))
                order = np.lexsort([self._ranks(leaf)[codes] for leaf, codes in leaves.items()][::-1]) + FIRST
            else:
                is_fixed = self._state.settings.fixed_categories and key in self._state.schema.plain_keys
                order = FIRST + (np.arange(len(codebook)) if is_fixed else codebook.sorted_positions())
                order = np.append(order, MISSING) if codebook.has_missing else order
            self._orders[key] = order
        return self._orders[key]

    def _ranks(self, leaf: Key) -> Array:
        order = self._order(leaf)
        ranks = np.zeros(self._state.codebooks[leaf].size, dtype=np.int64)
        ranks[order] = np.arange(len(order))
        return ranks

    def _leaf_codes(self, key: Key, codes: Array) -> dict[Key, Array]:
        """What these codes of a key stand for in each single key beneath it."""
        if not key.parts:
            return {key: codes}
        parts = zip(key.parts, self._state.codebooks[key].part_codes(), strict=True)
        return {leaf: own for part, table in parts for leaf, own in self._leaf_codes(part, table[codes]).items()}

    def _values(self, leaf: Key, codes: Array) -> pa.Array:
        vocabulary = self._state.codebooks[leaf]
        return to_arrow(vocabulary.type, vocabulary.values).take(pa.array(codes - FIRST, mask=codes < FIRST))

    def _categories(self, key: Key) -> Array:
        parts = []
        for leaf, codes in self._leaf_codes(key, self._order(key)).items():
            values = self._state.codebooks[leaf].to_numpy()
            if (codes == MISSING).any():
                values = _with_missing(values)
            parts.append(values[codes - FIRST])  # `MISSING - FIRST` is -1, the last.
        return np.fromiter(zip(*parts, strict=True), dtype=object) if key.parts else parts[0]


def _with_missing(values: Array) -> Array:
    if values.dtype.kind in "Mm":
        return np.append(values, np.array("NaT", dtype=values.dtype))
    fits_float = values.dtype.kind == "f" or (
        values.dtype.kind in "iu" and (np.abs(values.astype(float)) < 2**53).all()
    )
    return np.append(values.astype(float if fits_float else object), np.nan)
