"""`Expanding` over partitions: each is encoded as if it were served after those before it.

Partitions that overlap in time are first regrouped into periods that do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask import delayed

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.batches import in_time
from gpu_mte.distributed.parts import Part, merging_backend, partition_seed
from gpu_mte.encoding.batch import Plan
from gpu_mte.encoding.merging import add_due_labels
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import ROW_ORDER, Times, in_one_unit, warn_of_far_time, warn_of_long_wait

_ROWS_PER_SAMPLE = 64


def chain(parts: Sequence[Any], plan: Any, backend_name: str, earlier: Any = None) -> list[Any]:
    """The delayed state before each part, and then after the last. Only the merging is serial."""
    pasts = [earlier]
    for part in parts:
        pasts.append(delayed(_advance)(pasts[-1], delayed(_waiting)(part, plan, backend_name), backend_name))
    return pasts


def encode_after(part: Part, plan: Plan, backend_name: str, number: int, past: State | None) -> Array | None:
    if not len(part):
        return None
    batch = part.batch(plan, backend_name)
    state = in_time.append(past, in_time.waiting(batch), batch.backend)
    return in_time.encode_appended(state, batch, partition_seed(batch, number))


def _waiting(part: Part, plan: Plan, backend_name: str) -> State | None:
    return in_time.waiting(part.batch(plan, backend_name)) if len(part) else None


def _advance(past: State | None, waiting: State | None, backend_name: str) -> State | None:
    if waiting is None:
        return past
    backend = merging_backend(backend_name, [waiting] if past is None else [past, waiting])
    return add_due_labels(in_time.append(past, waiting, backend), backend)


class Extent(NamedTuple):
    n_rows: int
    sample: Times
    """A few of a partition's times on the host, sorted, from its first to its last."""


def extent(part: Part, plan: Plan, backend_name: str) -> Extent | None:
    times = part.batch(plan, backend_name).times if len(part) else None
    if times is None or times.type == ROW_ORDER:
        return None
    ticks = to_host(times.ticks)
    sample = np.sort(np.append(ticks[:: max(1, len(ticks) // _ROWS_PER_SAMPLE)], [ticks.min(), ticks.max()]))
    return Extent(len(part), Times(times.name, times.type, sample))


def warn_of_doubtful_times(extents: Sequence[Extent | None], plan: Plan) -> None:
    """Here a warning reaches the caller, as none from a worker would."""
    if filled := list(filter(None, extents)):
        samples = in_one_unit(*(own.sample for own in filled))
        times = replace(samples[0], ticks=np.unique(np.concatenate([own.ticks for own in samples])))
        warn_of_far_time(times)
        warn_of_long_wait(times, sum(own.n_rows for own in filled), plan.options.rule, plan.settings, None)


@dataclass(frozen=True)
class Periods:
    parts: list[Any]
    """A delayed `Part` for each period."""
    members: list[list[int]]
    """For each period, the partitions that may have rows in it."""
    rows: dict[tuple[int, int], Any]
    """For a partition and a period, the delayed positions of its rows that fall there."""

    @classmethod
    def of(cls, parts: list[Any], extents: Sequence[Extent | None], plan: Any, backend_name: str) -> "Periods | None":
        """None if the partitions are in order of time already."""
        filled = {number: own for number, own in enumerate(extents) if own is not None}
        samples = in_one_unit(*(own.sample for own in filled.values())) if filled else []
        if all(earlier.ticks[-1] <= later.ticks[0] for earlier, later in pairwise(samples)):
            return None
        ticks = np.concatenate([own.ticks for own in samples])
        shares = np.concatenate(
            [np.full(len(own.sample.ticks), own.n_rows / len(own.sample.ticks)) for own in filled.values()]
        )
        levels = np.arange(1, len(samples)) / len(samples)
        edges = np.unique(np.quantile(ticks, levels, weights=shares, method="inverted_cdf"))
        starts = Times(samples[0].name, samples[0].type, edges)
        members, rows = [list[int]() for _ in range(len(edges) + 1)], {}
        for number, sample in zip(filled, samples, strict=True):
            periods = delayed(_periods_of_rows)(parts[number], plan, backend_name, delayed(starts, traverse=False))
            first, last = np.searchsorted(edges, sample.ticks[[0, -1]], side="right").tolist()
            for period in range(first, last + 1):
                members[period].append(number)
                rows[number, period] = delayed(np.flatnonzero)(periods == period)
        pieces = [
            [delayed(Part.take)(parts[number], rows[number, period]) for number in own]
            for period, own in enumerate(members)
        ]
        return cls([delayed(_join)(*own) for own in pieces], members, rows)

    def blocks_by_partition(self, blocks: Sequence[Any], n_partitions: int) -> list[list[Any]]:
        """For each partition: delayed pairs of its row positions and their features, from each period's block."""
        pieces: list[list[Any]] = [[] for _ in range(n_partitions)]
        for period, (block, members) in enumerate(zip(blocks, self.members, strict=True)):
            pairs = delayed(_split)(block, *(self.rows[number, period] for number in members))
            for position, number in enumerate(members):
                pieces[number].append(pairs[position])
        return pieces


def assemble(part: Part, plan: Plan, backend_name: str, number: int, *pairs: tuple[Array, Array]) -> Array:
    """A partition's features, from what `blocks_by_partition` gave it."""
    blocks = [block for rows, block in pairs if len(rows)]
    xp = namespace(blocks[0])
    return xp.concatenate(blocks, axis=1)[:, xp.asarray(np.concatenate([rows for rows, _ in pairs]).argsort())]


def _periods_of_rows(part: Part, plan: Plan, backend_name: str, starts: Times) -> Array:
    times = part.batch(plan, backend_name).times
    assert times is not None
    return np.searchsorted(starts.ticks, to_host(times.converted(starts.type).ticks), side="right")


def _join(*pieces: Part) -> Part:
    filled = [piece for piece in pieces if len(piece)]
    return reduce(Part.after, filled[::-1]) if filled else Part({"X": ()}, {})


def _split(block: Array | None, *rows: Array) -> list[tuple[Array, Array]]:
    cuts = np.cumsum([0, *map(len, rows)]).tolist()
    return [(own, None if block is None else block[:, a:b]) for own, (a, b) in zip(rows, pairwise(cuts), strict=True)]
