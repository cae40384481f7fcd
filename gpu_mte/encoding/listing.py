"""A fitted state for people to read: each key's categories and encodings in sorted order, and a summary of the keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.backends.threads import cached_property
from gpu_mte.data.column import to_arrow
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.lookup import Lookups, coder_for, codes_beneath
from gpu_mte.encoding.state import State, widened
from gpu_mte.encoding.statistics import MEAN


class Listing:
    def __init__(self, lookups: Lookups, names: Sequence[str]) -> None:
        self._state, self._lookups, self._names = lookups.state, lookups, names

    @cached_property
    def categories(self) -> list[Array]:
        return [self._categories(key) for key in self._state.schema.output_keys]

    @cached_property
    def encodings(self) -> list[Array]:
        keys = self._state.schema.output_keys
        return [row for key in keys for row in self._lookups.table(key, [MEAN], "float64").block[:, self._order(key)]]

    def strengths(self, key: Key) -> Array:
        """For each track and class. NaN for "auto"."""
        pairs = zip(self._lookups.evidence[key], self._state.tracks, strict=True)
        return np.concatenate(
            [[np.nan] * spec.width if own.strength is None else own.strength[0] for own, spec in pairs]
        )

    def table(self, key: Key) -> pa.Table:
        """The key's columns, its `count`, and what `transform` gives for it."""
        state, order, columns = self._state, self._order(key), {}
        for leaf, codes in _leaf_codes(state, key, order).items():
            values = to_arrow(state.codebooks[leaf].type, state.codebooks[leaf].values)
            columns[leaf.label(state.schema.labels)] = values.take(pa.array(codes - FIRST, mask=codes < FIRST))
        block = self._lookups.table(key, state.settings.statistics, state.settings.dtype).finish()[:, order]
        names, taken = self._names[state.schema.output_keys.index(key) * len(block) :], set(columns)
        for name, values in [("count", widened(state.sums[key].counts[order])), *zip(names, block, strict=False)]:
            while name in columns:
                name += "_mean" if name in taken and name != "count" else "_"
            columns[name] = values
        return pa.table(columns)

    def _order(self, key: Key) -> Array:
        """The key's codes by sorted value, or as `categories` gave them. Missing comes last."""
        state, codebook = self._state, self._state.codebooks[key]
        if key.parts:
            leaves = _leaf_codes(state, key, slice(FIRST, None))
            return FIRST + np.lexsort([self._ranks(leaf)[codes] for leaf, codes in leaves.items()][::-1])
        is_fixed = state.settings.fixed_categories and key in state.schema.plain_keys
        order = FIRST + (np.arange(len(codebook)) if is_fixed else codebook.sorted_positions())
        return np.append(order, MISSING) if codebook.has_missing else order

    def _ranks(self, leaf: Key) -> Array:
        order, ranks = self._order(leaf), np.zeros(self._state.codebooks[leaf].size, dtype=np.int64)
        ranks[order] = np.arange(len(order))
        return ranks

    def _categories(self, key: Key) -> Array:
        parts = []
        for leaf, codes in _leaf_codes(self._state, key, self._order(key)).items():
            values = self._state.codebooks[leaf].to_numpy()
            values = _with_missing(values) if (codes == MISSING).any() else values
            parts.append(values[codes - FIRST])  # `MISSING - FIRST` is -1, the last.
        return np.fromiter(zip(*parts, strict=True), dtype=object) if key.parts else parts[0]


def describe(state: State, keys: Sequence[Key]) -> dict[str, list[Any]]:
    """The first columns of `summary`."""
    total = float(state.row_counts(None)[0])
    firsts = [MISSING if not key.parts and state.codebooks[key].has_missing else FIRST for key in keys]
    categories = [state.row_counts(key)[first:] for key, first in zip(keys, firsts, strict=True)]
    return {
        "key": [key.label(state.schema.labels) for key in keys],
        "categories": list(map(len, categories)),
        "seen_once": [rows[rows <= 1].sum() / total for rows in categories],
        "missing": [_missing_rows(state, key) / total for key in keys],
    }


def _missing_rows(state: State, key: Key) -> float:
    """Unless missing is a category, a combination keeps no count of the rows that lack a part."""
    if key.parts and state.settings.handle_missing != "category":
        return np.nan if any(state.codebooks[leaf].has_missing for leaf in key.leaves) else 0.0
    is_missing = np.any([codes == MISSING for codes in _leaf_codes(state, key, slice(None)).values()], axis=0)
    return float(state.row_counts(key)[is_missing].sum())


def unseen_shares(state: State, frame: Frame, backend: Backend) -> dict[Key, float]:
    """Under any policy: this is how one finds out what "error" would refuse."""
    handle_missing = state.settings.handle_missing.replace("error", "category")
    settings = replace(state.settings, handle_unknown="prior", handle_missing=handle_missing)
    coder = coder_for(replace(state, settings=settings), frame, backend)
    return {key: int((coder.code(key) == UNKNOWN).sum()) / (frame.n_rows or np.nan) for key in state.schema.keys}


def _leaf_codes(state: State, key: Key, codes: Array | slice) -> dict[Key, Array]:
    """What these codes of a key stand for in each single key beneath it."""
    return {leaf: own[codes] for leaf, own in codes_beneath(state, key).items() if not leaf.parts}


def _with_missing(values: Array) -> Array:
    kind = values.dtype.kind
    if kind in "Mm":
        return np.append(values, np.array("NaT", dtype=values.dtype))
    fits_float = kind == "f" or (kind in "iu" and (np.abs(values.astype(float)) < 2**53).all())
    return np.append(values.astype(float if fits_float else object), np.nan)
