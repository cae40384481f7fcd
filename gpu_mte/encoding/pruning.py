"""Taking categories out of a state, so that they behave as if never seen and all others as before."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, HOST, MISSING, UNKNOWN
from gpu_mte.data.column import INTEGER
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import SortedIntegers, Vocabulary, narrowed
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.evidence import fewest_rows
from gpu_mte.encoding.keys.base import Codebook, Key
from gpu_mte.encoding.keys.combined import Combinations
from gpu_mte.encoding.lookup import Lookups
from gpu_mte.encoding.state import State


def prune(state: State, min_count: float | None, drop: Mapping[Any, Any] | None = None) -> State:
    """Without the categories that have under `min_count` rows for every target, or that `drop` lists.

    With a history, a category stays if its waiting labels will bring it to `min_count`. The waiting rows of one that
    goes stay for the prior and the other keys, as rows of an unknown category.
    """
    backend, kept = HOST, {}
    as_of = AsOf(state, state.history.rows.times.type, backend) if state.history and min_count else None
    for key, sums in state.sums.items():
        if as_of is None:
            most_rows = np.max([to_host(summary.n)[:, 0, 0] for summary in sums.summaries], axis=0)
        else:
            most_rows = as_of.most_rows_to_come(key)
        kept[key] = most_rows >= fewest_rows(min_count or 0)
        kept[key][: key.first_used_code(state.settings)] = True
    for key, values in (drop or {}).items():
        is_one = isinstance(values, str | bytes) or not np.iterable(values)
        column = read_column([values] if is_one else values if hasattr(values, "dtype") else list(values), key.given)
        kept[key][state.codebooks[key].find(column, backend)] = False
    # Estimated from what is left, the strengths would change.
    strengths = {key: tuple(own.strength for own in tracks) for key, tracks in Lookups(state, backend).evidence.items()}
    return replace(_renumbered(state, kept), strengths=strengths if state.settings.smooth == "bayes" else None)


def compacted(state: State) -> State:
    """The same encoder in less memory. Its crosses need no index, and those that begin alike share that beginning."""
    steps = [step for key in state.schema.keys if key.parts for step in state.codebooks[key].steps]
    return state if all(isinstance(step, SortedIntegers) for step in steps) else _renumbered(state, {})


def _renumbered(state: State, kept: Mapping[Key, Array]) -> State:
    """`kept` has a flag for each code of the keys that lose some. A combination goes with any of its parts."""
    codebooks: dict[Key, Codebook] = {}
    sums, new_codes = {}, dict[Key, Array]()
    known_steps: dict[bytes, SortedIntegers] = {}
    for key in state.schema.keys:
        old = state.codebooks[key]
        flags = kept[key].copy() if key in kept else np.ones(old.size, dtype=bool)
        if key.parts:
            parts = [new_codes[part][codes] for part, codes in zip(key.parts, old.part_codes(), strict=True)]
            left = FIRST + np.flatnonzero((flags & np.all(np.array(parts) != UNKNOWN, axis=0))[FIRST:])
            sizes = [codebooks[part].size for part in key.parts]
            codebooks[key], positions = _sorted_combinations([codes[left] for codes in parts], sizes, known_steps)
            left[positions] = left.copy()
        else:
            left = FIRST + np.flatnonzero(flags[FIRST:])
            values = to_host(old.values).take(left - FIRST) if key in kept else old.values
            codebooks[key] = Vocabulary(old.type, values, old.has_missing and bool(flags[MISSING]))
        new = new_codes[key] = np.full(old.size, UNKNOWN)
        new[left], new[MISSING] = FIRST + np.arange(len(left)), MISSING if flags[MISSING] else UNKNOWN
        own, staying = state.sums[key].on(HOST), np.append(UNKNOWN, np.flatnonzero(new))
        moved = replace(own.take(staying), waiting=None).recoded(new[staying], FIRST + len(left))
        moved = moved if own.waiting is None else replace(moved, waiting=new[own.waiting].astype("int32"))
        sums[key] = moved.packed() if key.parts else moved
    return replace(state, codebooks=codebooks, sums=sums)


def _sorted_combinations(
    codes: list[Array], sizes: list[int], known_steps: dict[bytes, SortedIntegers]
) -> tuple[Combinations, Array]:
    """The codebook of these distinct combinations, and the position of each in it."""
    steps, left = [], codes[0]
    for right, size in zip(codes[1:], sizes[1:], strict=True):
        pairs, positions = np.unique(left * size + right, return_inverse=True)
        steps.append(known_steps.setdefault(sha256(pairs.data).digest(), SortedIntegers(INTEGER, narrowed(pairs))))
        left = FIRST + positions
    return Combinations(tuple(steps), tuple(sizes[1:])), left - FIRST
