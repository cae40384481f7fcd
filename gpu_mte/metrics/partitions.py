"""Summarising labels, whether they are in memory or in Dask partitions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, Protocol, Self, TypeVar

from gpu_mte.arrays import is_dask
from gpu_mte.data.frames import place_of
from gpu_mte.data.partitions import cut_in_memory, length_of, partitions_of, reduce_as_tree, slice_rows
from gpu_mte.limits import explain_memory_errors
from gpu_mte.metrics.batch import IN_BATCHES, Batch, ScoreColumns, read_batch, read_groups, warn_of_column_order
from gpu_mte.metrics.checks import require_weight

_FAN_IN = 8


class Mergeable(Protocol):
    @property
    def total(self) -> float: ...

    def merge(self, other: Self) -> Self: ...


Summary = TypeVar("Summary", bound=Mergeable)


class _MisalignedError(Exception):
    """Partitions with the same number hold different numbers of rows."""


def summarise(
    count: Callable[[Batch], Summary], targets: Mapping[str, Any], sample_weight: Any, backend: str, groups: Any = None
) -> Summary:
    """`count` of all rows, of which some must have weight."""
    return require_summary(summarise_any(count, targets, sample_weight, backend, groups=groups))


def require_summary(summary: Summary | None) -> Summary:
    if summary is None:
        raise ValueError("Found empty input: a score needs at least 1 row of labels.")
    require_weight(summary.total)
    return summary


def summarise_any(
    count: Callable[[Batch], Summary | None],
    targets: Mapping[str, Any],
    sample_weight: Any,
    backend: str,
    scores: ScoreColumns | None = None,
    groups: Any = None,
) -> Summary | None:
    """`count` of all rows, or None if there is none."""
    warn_of_column_order(targets)
    optional = {"sample_weight": sample_weight, "groups": groups}
    inputs = {**targets, **{name: data for name, data in optional.items() if data is not None}}
    return reduce_rows(partial(_count_rows, count, list(inputs), backend, scores), inputs)


def reduce_rows(count_rows: Callable[..., Summary | None], inputs: Mapping[str, Any]) -> Summary | None:
    """`count_rows(*inputs.values())`; for Dask collections, of each partition and then merged."""
    if not any(map(is_dask, inputs.values())):
        return count_rows(*inputs.values())
    summary: Summary | None = _reduce_partitions(count_rows, inputs)
    return summary


def _count_rows(
    count: Callable[[Batch], Summary | None],
    names: list[str],
    backend: str,
    scores: ScoreColumns | None,
    *data: Any,
) -> Summary | None:
    targets = dict(zip(names, data, strict=True))
    sample_weight, groups = targets.pop("sample_weight", None), targets.pop("groups", None)
    place = place_of(*targets.values())
    with explain_memory_errors(backend in ("cupy", "cudf") or place != "host", IN_BATCHES):
        batch = read_batch(targets, sample_weight, backend, place, scores)
        if groups is not None:
            batch = replace(batch, groups=read_groups(groups, batch.n_rows))
        return count(batch) if batch.n_rows else None


def _reduce_partitions(count_rows: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """Rows pair by position. Lengths cost a pass of their own, so they are found only when needed."""
    from dask import compute, delayed

    partitions = {name: partitions_of(data, name) for name, data in inputs.items() if is_dask(data)}
    if len(partitions) == len(inputs) and len(set(map(len, partitions.values()))) == 1:
        count_aligned = delayed(partial(_count_aligned, count_rows))
        try:
            return _reduce([count_aligned(*parts) for parts in zip(*partitions.values(), strict=True)])
        except _MisalignedError:
            pass

    (lengths,) = compute({name: [delayed(length_of)(part) for part in parts] for name, parts in partitions.items()})
    ends = {name: list(accumulate(lengths.get(name) or [length_of(data)])) for name, data in inputs.items()}
    if len({positions[-1] for positions in ends.values()}) > 1:
        sizes = ", ".join(f"{name} has {positions[-1]:,}" for name, positions in ends.items())
        raise ValueError(f"Found inconsistent numbers of samples: {sizes}. Rows pair by position.")
    cuts = sorted({0}.union(*ends.values()))
    pieces = [
        _cut_partitions(partitions[name], ends[name], cuts) if name in partitions else cut_in_memory(data, cuts)
        for name, data in inputs.items()
    ]
    count_piece = delayed(count_rows)
    return _reduce([count_piece(*parts) for parts in zip(*pieces, strict=True)])


def _count_aligned(count_rows: Callable[..., Any], *parts: Any) -> Any:
    if len(set(map(length_of, parts))) > 1:
        raise _MisalignedError
    return count_rows(*parts)


def _cut_partitions(partitions: Sequence[Any], ends: Sequence[int], cuts: Sequence[int]) -> list[Any]:
    from dask import delayed

    starts, number, pieces = [0, *ends], 0, []
    for start, stop in pairwise(cuts):
        while ends[number] < stop:
            number += 1
        pieces.append(delayed(slice_rows)(partitions[number], start - starts[number], stop - starts[number]))
    return pieces


def _reduce(summaries: list[Any]) -> Any:
    return reduce_as_tree(summaries, _merge, _FAN_IN).compute() if summaries else None


def _merge(*summaries: Summary | None) -> Summary | None:
    present = [summary for summary in summaries if summary is not None]
    return reduce(lambda a, b: a.merge(b), present) if present else None
