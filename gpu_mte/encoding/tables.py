"""Each key's categories and encodings, in sorted order, for people and for joins."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import FIRST, MISSING, Backend
from gpu_mte.data.column import to_arrow
from gpu_mte.encoding.model import Model
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.schema import Key


class Tables:
    def __init__(self, model: Model, backend: Backend) -> None:
        self.model, self.backend, self.state = model, backend, model.state
        self._orders: dict[Key, Array] = {}

    @cached_property
    def categories(self) -> list[Array]:
        return [self._categories(key) for key in self.state.schema.output_keys]

    @cached_property
    def encodings(self) -> list[Array]:
        keys = self.state.schema.output_keys
        return [row for key in keys for row in self.model.table(key, ["mean"], self.backend)[:, self._order(key)]]

    def lookup(self, key: Key) -> pa.Table:
        """The key's columns, its `count`, and what `transform` gives for it."""
        settings, schema, order = self.state.settings, self.state.schema, self._order(key)
        labels, layout = schema.labels, Layout([key], settings.stats, self.state.targets)
        block = self.model.table(key, settings.stats, self.backend)[:, order].astype(settings.dtype)
        if settings.handle_missing == "nan":
            block[np.ix_(layout.target_columns, order == MISSING)] = np.nan
        columns = {labels[name]: self._values(name, codes) for name, codes in self._column_codes(key).items()}
        extra = [
            ("count", self.state.sums[key].counts[order]),
            *zip(layout.names(labels), block, strict=True),
        ]
        for name, values in extra:
            while name in columns:
                name += "_mean" if name in labels.values() and name != "count" else "_"
            columns[name] = values
        return pa.table(columns)

    def _order(self, key: Key) -> Array:
        """The key's codes by sorted value, or as `categories` gave them. Missing comes last."""
        if key not in self._orders:
            if len(key) > 1:
                parts = zip(key, self.state.crosses[key].column_codes(), strict=True)
                order = np.lexsort([self._ranks(name)[codes[FIRST:]] for name, codes in parts][::-1]) + FIRST
            else:
                vocabulary = self.state.vocabularies[key[0]]
                is_fixed = self.state.settings.fixed_categories
                order = FIRST + (np.arange(len(vocabulary)) if is_fixed else vocabulary.sorted_positions())
                order = np.append(order, MISSING) if vocabulary.has_missing else order
            self._orders[key] = order
        return self._orders[key]

    def _ranks(self, name: Hashable) -> Array:
        order = self._order((name,))
        ranks = np.zeros(self.state.vocabularies[name].size, dtype=np.int64)
        ranks[order] = np.arange(len(order))
        return ranks

    def _column_codes(self, key: Key) -> dict[Hashable, Array]:
        order = self._order(key)
        parts = [order] if len(key) == 1 else [codes[order] for codes in self.state.crosses[key].column_codes()]
        return dict(zip(key, parts, strict=True))

    def _values(self, name: Hashable, codes: Array) -> pa.Array:
        vocabulary = self.state.vocabularies[name]
        return to_arrow(vocabulary.type, vocabulary.values).take(pa.array(codes - FIRST, mask=codes < FIRST))

    def _categories(self, key: Key) -> Array:
        parts = []
        for name, codes in self._column_codes(key).items():
            values = self.state.vocabularies[name].to_numpy()
            if (codes == MISSING).any():
                values = _with_missing(values)
            parts.append(values[codes - FIRST])  # `MISSING - FIRST` is -1, the last.
        return parts[0] if len(key) == 1 else np.fromiter(zip(*parts, strict=True), dtype=object)


def _with_missing(values: Array) -> Array:
    if values.dtype.kind in "Mm":
        return np.append(values, np.array("NaT", dtype=values.dtype))
    fits_float = values.dtype.kind == "f" or (
        values.dtype.kind in "iu" and (np.abs(values.astype(float)) < 2**53).all()
    )
    return np.append(values.astype(float if fits_float else object), np.nan)
