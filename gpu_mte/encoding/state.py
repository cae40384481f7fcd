"""The fitted state: a codebook and mergeable sums for each key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import Backend
from gpu_mte.data.sorted_integers import narrowed
from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.keys.base import Codebook, Key
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.encoding.reading.targets import TargetSpec
from gpu_mte.encoding.reading.times import Clock
from gpu_mte.encoding.settings import Settings


@dataclass(frozen=True)
class KeySums:
    counts: Array
    """The weight of each code's rows, with a target or not, never decayed."""
    summaries: tuple[Summary, ...]
    """(codes, 1) for each target. While a Dask job cross-fits, the second axis holds each fold's own rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return KeySums, (to_host(self.counts), self.summaries)

    def on(self, backend: Backend) -> "KeySums":
        return KeySums(backend.asarray(self.counts), tuple(summary.map(backend.asarray) for summary in self.summaries))

    def take(self, codes: Array) -> "KeySums":
        return KeySums(self.counts.take(codes), tuple(summary.take(codes) for summary in self.summaries))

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
    """Set when there is a half-life."""
    n_rows: int | None = None
    """How many rows had any weight. Files of format 1 do not say."""
    strengths: Mapping[Key, tuple[Array, ...]] | None = None
    """Once categories are pruned: the "bayes" strength of each key and target from before, which stays."""

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        return (
            sum(summary.sums.nbytes for sums in self.sums.values() for summary in sums.stored.summaries)
            + 24 * self.n_codes
        )

    @property
    def n_codes(self) -> int:
        return sum(len(sums.stored.counts) for sums in self.sums.values())

    def on(self, backend: Backend) -> "State":
        sums = {key: sums.on(backend) for key, sums in self.sums.items()}
        return replace(self, sums=sums, overall=self.overall.on(backend))
