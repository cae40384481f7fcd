"""`Expanding` over partitions: each is encoded as if it were served after those before it.

Partitions that overlap in time are first regrouped into periods that do not.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask import compute, delayed

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.batches import in_time
from gpu_mte.distributed.parts import Job, Part, merging_backend, opaque, partition_seed
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.merging import add_due_labels
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import ROW_ORDER, Times, in_one_unit, warn_of_far_time, warn_of_long_wait

_SAMPLED_TIMES = 64

Period = dict[int, Any]
"""For each partition that may have rows in it, the delayed positions of those rows."""


def chain(job: Job, earlier: Any = None) -> list[Any]:
    """The delayed state before each part, and then after the last. Only the merging is serial."""
    pasts = [earlier]
    for waiting in job.each(in_time.waiting):
        pasts.append(delayed(_advance)(pasts[-1], waiting, job.backend_name))
    return pasts


def _advance(past: State | None, waiting: State | None, backend_name: str) -> State | None:
    if waiting is None:
        return past
    backend = merging_backend(backend_name, [waiting] if past is None else [past, waiting])
    return add_due_labels(in_time.append(past, waiting, backend), backend)


def encode_after(batch: Batch, number: int, past: State | None) -> Array:
    state = in_time.append(past, in_time.waiting(batch), batch.backend)
    return in_time.encode_appended(state, batch, partition_seed(batch, number))


def in_order(job: Job) -> tuple[Job, list[Period]]:
    """The job with a part for each period, and those periods. There are none if it is in order of time already."""
    found = {number: own for number, own in enumerate(compute(*job.each(_sample_times))) if own is not None}
    if not found:
        return job, []
    sizes, samples = [size for size, _ in found.values()], in_one_unit(*(sample for _, sample in found.values()))
    ticks = np.concatenate([own.ticks for own in samples])
    pooled = replace(samples[0], ticks=np.unique(ticks))
    warn_of_far_time(pooled)  # Here a warning reaches the caller, as none from a worker would.
    warn_of_long_wait(pooled, sum(sizes), job.plan.options.rule, job.plan.settings, None)
    if all(earlier.ticks[-1] <= later.ticks[0] for earlier, later in pairwise(samples)):
        return job, []

    lengths = [len(own.ticks) for own in samples]
    shares, levels = np.divide(sizes, lengths).repeat(lengths), np.arange(1, len(samples)) / len(samples)
    edges = np.unique(np.quantile(ticks, levels, weights=shares, method="inverted_cdf"))
    row_periods = job.each(_find_periods, opaque(replace(pooled, ticks=edges)))
    periods = [Period() for _ in range(len(edges) + 1)]
    for number, sample in zip(found, samples, strict=True):
        first, last = np.searchsorted(edges, sample.ticks[[0, -1]], side="right").tolist()
        for period in range(first, last + 1):
            periods[period][number] = delayed(np.flatnonzero)(row_periods[number] == period)
    periods = list(filter(None, periods))
    pieces = [[delayed(Part.take)(job.parts[number], rows) for number, rows in own.items()] for own in periods]
    return replace(job, parts=[delayed(Part.join)(*own) for own in pieces]), periods


def _sample_times(batch: Batch) -> tuple[int, Times] | None:
    """The number of rows, and a few of their times on the host: sorted, from the first to the last."""
    if batch.times is None or batch.times.type == ROW_ORDER:
        return None
    ticks = to_host(batch.times.ticks)
    sample = np.sort(np.append(ticks[:: max(1, len(ticks) // _SAMPLED_TIMES)], [ticks.min(), ticks.max()]))
    return batch.n_rows, Times(batch.times.name, batch.times.type, sample)


def _find_periods(batch: Batch, edges: Times) -> Array:
    assert batch.times is not None
    return np.searchsorted(edges.ticks, to_host(batch.times.converted(edges.type).ticks), side="right")


def pieces_by_partition(job: Job, periods: list[Period], pasts: list[Any], n_partitions: int) -> list[list[Any]]:
    """Encodes each period of the job. A partition gets delayed pairs of its rows' positions and their features."""
    pieces: list[list[Any]] = [[] for _ in range(n_partitions)]
    for period, block in zip(periods, job.each_with(encode_after, range(len(periods)), pasts[:-1]), strict=True):
        pairs = delayed(_split)(block, *period.values())
        for position, number in enumerate(period):
            pieces[number].append(pairs[position])
    return pieces


def _split(block: Array | None, *rows: Array) -> list[tuple[Array, Array]]:
    cuts = np.cumsum([0, *map(len, rows)]).tolist()
    return [(own, None if block is None else block[:, a:b]) for own, (a, b) in zip(rows, pairwise(cuts), strict=True)]


def assemble(batch: Batch, number: int, pieces: list[tuple[Array, Array]]) -> Array:
    """A partition's features, from its part of `pieces_by_partition`."""
    blocks = [block for rows, block in pieces if len(rows)]
    xp = namespace(blocks[0])
    return xp.concatenate(blocks, axis=1)[:, xp.asarray(np.concatenate([rows for rows, _ in pieces]).argsort())]
