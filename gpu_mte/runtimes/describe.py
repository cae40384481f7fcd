"""`TargetEncoder.summary`: each key's size, its share of lone and missing rows, and its share of unseen new rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, MISSING, UNKNOWN, Backend
from gpu_mte.data.frames import Frame
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.lookup import Lookup, coder_for
from gpu_mte.encoding.state import State
from gpu_mte.runtimes.fitted import Fitted


def describe_keys(
    fitted: Fitted, sizes: dict[Key, int], new_rows: tuple[Frame, Backend] | None
) -> dict[str, list[Any]]:
    state, keys = fitted.state, fitted.schema.output_keys
    total = float(state.row_counts(None)[0])
    categories = {key: _category_counts(state, key) for key in keys}
    columns: dict[str, list[Any]] = {
        "key": [key.label(state.schema.labels) for key in keys],
        "categories": [len(counts) for counts in categories.values()],
        "seen_once": [float(counts[counts <= 1].sum()) / total for counts in categories.values()],
        "missing": [_missing_weight(state, key) / total for key in keys],
        "strength": [_strength(fitted.lookups()[key]) for key in keys],
        "bytes": [sizes[key] for key in keys],
    }
    if new_rows is not None:
        unseen = _unseen_shares(fitted.served, *new_rows)
        columns["unseen"] = [unseen[key] for key in keys]
    return columns


def _category_counts(state: State, key: Key) -> Array:
    """The weight of each of the key's `categories_`."""
    has_missing = not key.parts and state.codebooks[key].has_missing
    return state.row_counts(key)[MISSING if has_missing else FIRST :]


def _missing_weight(state: State, key: Key) -> float:
    """Unless missing is a category, a combination keeps no count of the rows that lack a part."""
    if key.parts and state.settings.handle_missing != "category":
        return np.nan if any(state.codebooks[leaf].has_missing for leaf in key.leaves) else 0.0
    return float(state.row_counts(key)[_is_missing(state, key)].sum())


def _is_missing(state: State, key: Key) -> Array:
    codebook = state.codebooks[key]
    if not key.parts:
        return np.arange(codebook.size) == MISSING
    parts = zip(key.parts, codebook.part_codes(), strict=True)
    return np.any([_is_missing(state, part)[codes] for part, codes in parts], axis=0)


def _strength(lookup: Lookup) -> float:
    strengths = [evidence.strength[0] for evidence in lookup.evidence if evidence.strength is not None]
    return float(np.median(np.concatenate(strengths))) if strengths else np.nan


def _unseen_shares(state: State, frame: Frame, backend: Backend) -> dict[Key, float]:
    """Under any policy: this is how one finds out what "error" would refuse."""
    handle_missing = state.settings.handle_missing.replace("error", "category")
    settings = replace(state.settings, handle_unknown="prior", handle_missing=handle_missing)
    coder = replace(coder_for(state, frame, backend), settings=settings)
    n_unseen = {key: int((coder.code(key) == UNKNOWN).sum()) for key in state.schema.keys}
    return {key: n_rows / frame.n_rows if frame.n_rows else np.nan for key, n_rows in n_unseen.items()}
