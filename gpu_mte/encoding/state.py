"""The fitted state: a codebook and mergeable sums for each key."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import Backend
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

    def __sizeof__(self) -> int:
        """Dask places and spills results by this."""
        return sum(summary.sums.nbytes for sums in self.sums.values() for summary in sums.summaries) + 24 * self.n_codes

    @property
    def n_codes(self) -> int:
        return sum(len(sums.counts) for sums in self.sums.values())

    def on(self, backend: Backend) -> "State":
        sums = {key: sums.on(backend) for key, sums in self.sums.items()}
        return replace(self, sums=sums, overall=self.overall.on(backend))
