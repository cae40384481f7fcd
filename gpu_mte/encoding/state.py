"""The fitted state: a codebook and mergeable sums for each key."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends import HOST, MAX_FOLDS, Backend
from gpu_mte.data.vocabulary import Vocabulary, narrowed
from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.keys.base import Codebook, Key
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.targets import TargetSpec, WeightScale
from gpu_mte.encoding.times import Clock, History
from gpu_mte.errors import NeedsAllRowsError


@dataclass(frozen=True)
class KeySums:
    counts: Array
    """Each code's rows, with a target or not, unweighted and never faded. Formats 1 and 2 hold their weight."""
    summaries: tuple[Summary, ...]
    """(codes, 1) for each track. In a state with `folds`, the second axis holds each fold's own rows."""
    recent: Array | None = None
    """(half-lives, codes): `counts`, faded as of the state's clock. Only if a statistic reads it."""
    idle: Array | None = None
    """From each code's latest row to the state's clock, in seconds for datetimes, or NaN. Likewise."""
    waiting: Array | None = None
    """With a history: the code of each of its rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return KeySums, tuple(vars(self.map(to_host)).values())

    def map(self, move: Callable[[Array], Array]) -> "KeySums":
        of_time = (None if part is None else move(part) for part in (self.recent, self.idle, self.waiting))
        return KeySums(move(self.counts), tuple(summary.map(move) for summary in self.summaries), *of_time)

    def on(self, backend: Backend) -> "KeySums":
        return self.map(backend.asarray)

    def take(self, codes: Array) -> "KeySums":
        recent, idle = (None if part is None else part.take(codes, axis=-1) for part in (self.recent, self.idle))
        summaries = tuple(summary.take(codes) for summary in self.summaries)
        return KeySums(self.counts.take(codes), summaries, recent, idle, self.waiting)

    def recoded(self, new_codes: Array, size: int) -> "KeySums":
        """In a codebook of `size` codes, of which these are some."""

        def place(part: Array | None, empty: float) -> Array:
            if part is None:
                return None
            table = namespace(part).full((*part.shape[:-1], size), empty)
            table[..., new_codes] = part
            return table

        summaries = tuple(summary.placed(new_codes, size) for summary in self.summaries)
        waiting = None if self.waiting is None else new_codes.take(self.waiting)
        return KeySums(place(self.counts, 0.0), summaries, place(self.recent, 0.0), place(self.idle, math.nan), waiting)

    def __add__(self, other: "KeySums") -> "KeySums":
        """For sums in the same codes, and as of the same clock."""
        xp = namespace(self.counts)
        return KeySums(
            self.counts + other.counts,
            tuple(ours + theirs for ours, theirs in zip(self.summaries, other.summaries, strict=True)),
            None if self.recent is None else self.recent + other.recent,
            None if self.idle is None else xp.fmin(self.idle, other.idle),
            None if self.waiting is None else xp.concatenate([self.waiting, other.waiting]),
        )

    def packed(self) -> "KeySums":
        is_timeless = self.recent is None and self.idle is None and self.waiting is None
        return PackedSums(self) if is_timeless else self.unpacked()

    def unpacked(self) -> "KeySums":
        return self.map(lambda part: part if part is self.waiting else widened(part))

    @property
    def stored(self) -> "KeySums":
        """To read single numbers from. Not for arithmetic: it may hold narrow integers."""
        return self


class PackedSums(KeySums):
    """Whole sums in the narrowest type that holds them, on the host. Each read makes float64 of them anew."""

    _narrow: KeySums

    def __init__(self, sums: KeySums) -> None:
        summaries = tuple(summary.map(narrowed) for summary in sums.summaries)
        n = summaries[0].sums[:, 0, 0]
        counts = n if np.array_equal(n, sums.counts) else narrowed(sums.counts)
        object.__setattr__(self, "_narrow", KeySums(counts, summaries))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSums, (self._narrow,)

    @property
    def stored(self) -> KeySums:
        return self._narrow

    @property
    def counts(self) -> Array:
        return widened(self._narrow.counts)

    @property
    def summaries(self) -> tuple[Summary, ...]:
        return tuple(summary.map(widened) for summary in self._narrow.summaries)

    def on(self, backend: Backend) -> KeySums:
        return super().on(backend) if backend.on_device else self


def widened(values: Array) -> Array:
    return values.astype("float64", copy=False)


@dataclass(frozen=True)
class State:
    """Never changed once made, so that it can be shared between encoders and threads."""

    settings: Settings
    schema: Schema
    targets: tuple[TargetSpec, ...]
    codebooks: Mapping[Key, Codebook]
    sums: Mapping[Key, KeySums]
    overall: KeySums
    """All rows as one category, which gives the prior."""
    clock: Clock | None
    """Set where time matters to the sums, and some row is in them."""
    n_rows: int | None = None
    """How many rows count. Files of format 1 do not say."""
    strengths: Mapping[Key, tuple[Array, ...]] | None = None
    """The "bayes" strength of each key and track where the sums cannot give it: once pruned, or with a history."""
    history: History | None = None
    """Set where rows are encoded as of their own time."""
    weight_scale: WeightScale | None = None
    """None where weights count as they are: without "bayes", and in formats 1 and 2."""
    n_copies: int = 0
    """Rows that were left out as copies of others."""
    folds: Vocabulary | None = None
    """The sorted `fold_ids`, where the sums are kept by fold."""
    batch_ids: frozenset[str] = frozenset()

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        n_bytes = sum(summary.sums.nbytes for sums in self.sums.values() for summary in sums.stored.summaries)
        return n_bytes + 24 * self.n_codes

    @property
    def tracks(self) -> list[TargetSpec]:
        return self.settings.by_track(self.targets)

    @property
    def n_codes(self) -> int:
        """With the waiting rows, which take as much work to merge."""
        n_waiting = 0 if self.history is None else len(self.history.rows)
        return sum(len(sums.stored.counts) + n_waiting for sums in self.sums.values())

    def sums_of(self, key: Key | None) -> KeySums:
        """None is all rows as one category."""
        return self.overall if key is None else self.sums[key]

    def waiting_codes(self, key: Key | None) -> Array:
        """Of the history's rows."""
        assert self.history is not None
        codes = self.sums_of(key).waiting
        return namespace(self.overall.counts).zeros(len(self.history.rows), "int32") if codes is None else codes

    def row_counts(self, key: Key | None) -> Array:
        """On the host: the rows of each code, with those that a history holds back."""
        counts = widened(to_host(self.sums_of(key).counts))
        if self.history is None:
            return counts
        return counts + np.bincount(to_host(self.waiting_codes(key)), to_host(self.history.rows.weights), len(counts))

    def map_sums(self, function: Callable[[KeySums], KeySums]) -> "State":
        """Of each key, and of all rows."""
        sums = {key: function(own) for key, own in self.sums.items()}
        return replace(self, sums=sums, overall=function(self.overall))

    def map_summaries(self, function: Callable[[Summary], Summary]) -> "State":
        return self.map_sums(lambda sums: replace(sums.unpacked(), summaries=tuple(map(function, sums.summaries))))

    def on(self, backend: Backend) -> "State":
        history = self.history and self.history.map(backend.asarray)
        return replace(self.map_sums(lambda sums: sums.on(backend)), history=history)


def unite_folds(states: Sequence[State]) -> Vocabulary | None:
    folds = [state.folds for state in states if state.folds is not None]
    if not folds:
        return None
    if len(folds) < len(states):
        raise ValueError(
            "There are fold_ids for some batches and not for others. Give them for all or none. To go on without "
            "folds, take encoder.prune(), which drops the sums by fold."
        )
    united = reduce(lambda a, b: a.union(b, "fold_ids", HOST)[0], folds).sorted()[0]
    require_few_folds(len(united))
    return united


def require_few_folds(count: int) -> None:
    if count > MAX_FOLDS:
        raise NeedsAllRowsError(
            f"In batches there can be at most {MAX_FOLDS} folds, got {count:,}. Pass them as groups."
        )
