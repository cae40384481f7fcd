"""A key's `Outlook` as a table, joined to each row as of its cut-off and faded to then."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators import Summary, divide
from gpu_mte.encoding.as_of import AsOf, LabelSteps, Outlook, SeenSteps
from gpu_mte.encoding.evidence import Activity
from gpu_mte.encoding.keys.base import Key
from gpu_mte.runtimes.sql.dialect import Sql
from gpu_mte.runtimes.sql.query import Query
from gpu_mte.runtimes.sql.times import RowTime
from gpu_mte.runtimes.symbolic import Symbolic

# PostgreSQL stops a query whose product rounds to zero. These keep every product clear of that, and move no result by
# as much as rounding does.
_LEAST_WEIGHT = 2.0**-100
_LEAST_SHARE = 1e-40
_MOST_HALF_LIVES = 200.0

_HALVINGS_TO_ZERO = 1075.0
"""Of a float 1. A category that has faded so far is unknown to `transform`."""


class Line(NamedTuple):
    """What a row may know of its category. The arrays are `Symbolic`, of one row."""

    summaries: list[Summary]
    """For each track."""
    activity: Activity


def join_outlook(as_of: AsOf, key: Key | None, code: Sql | None, time: RowTime, query: Query) -> Line:
    """Without a key, this is all rows as one category."""
    steps, settings = as_of.overall if key is None else as_of.keys[key], as_of.state.settings
    outlook, read = Outlook.of(as_of, steps), settings.activity_read
    arrays = dict(_seen_arrays(steps.seen, outlook.seen_cells, read))
    for track, labels in enumerate(steps.labels):
        arrays |= {(track, name): array for name, array in _label_arrays(labels, outlook.label_cells)}
    label = "all rows" if key is None else key.label(as_of.state.schema.labels)
    columns = iter(
        query.join_as_of(
            f"{label} as of",
            {} if key is None else {"code": (outlook.codes, code)},
            (outlook.since, time.cutoff_ticks),
            [column for array in arrays.values() for column in array.T],
        )
    )
    line = {name: Symbolic.row([next(columns) for _ in array.T], query.sql) for name, array in arrays.items()}
    row_time, cutoff = (Symbolic.row([tick], query.sql) for tick in (time.time, time.cutoff))

    def ages(stamps: Symbolic, rate: float) -> Symbolic:
        return query.define_all(
            ((cutoff - stamps) * Symbolic.row([query.sql.exact_double(rate)], query.sql)).clip(0, None)
        )

    summaries = []
    for track, labels in enumerate(steps.labels):
        summary = Summary(line[track, "sums"], {kind: line[track, kind] for kind in labels.table.parts})
        if labels.rate:
            age = ages(line[track, "stamps"], labels.rate)
            left = _left_after(age) if key is None else np.where(age < line[track, "lasts"], _left_after(age), 0.0)
            summary = summary.faded(query.define_all(left)).map(lambda part: query.define_all(part, once=True))
        summaries.append(summary)
    recent = idle = None
    if "recent" in line:
        by_rate = enumerate(as_of.rates)
        faded = [line["recent"][:, n] * _left_after(ages(line["stamps"], rate)) for n, rate in by_rate]
        recent = Symbolic.row([own.terms.item() for own in faded], query.sql)
    if "latest" in line:
        idle = (row_time - line["latest"]) * as_of.rows.times.tick_in_seconds
    return Line(summaries, Activity(line.get("count"), None, recent, idle))


def _left_after(age: Symbolic) -> Any:
    return 0.5 ** age.clip(None, _MOST_HALF_LIVES)


def _seen_arrays(seen: SeenSteps, cells: Array, read: set[str]) -> Iterator[tuple[Any, Array]]:
    """Each is (lines, any)."""
    if "count" in read:
        yield "count", seen.counts[cells, None]
    if seen.recent is not None:
        yield "recent", np.where(seen.recent < _LEAST_WEIGHT, 0.0, seen.recent).T[cells]
        yield "stamps", seen.stamps[cells, None]
    if seen.latest is not None:
        yield "latest", seen.latest[cells, None]


def _label_arrays(labels: LabelSteps, cells: Array) -> Iterator[tuple[Any, Array]]:
    summary = labels.table.take(cells)
    if labels.rate:
        yield "stamps", labels.stamps[cells, None]
        yield "lasts", _HALVINGS_TO_ZERO + np.log2(np.where(summary.n > 0, summary.n, 1).clip(None, 1))
        summary = _clear_of_underflow(summary)
    yield "sums", summary.sums
    yield from summary.parts.items()


def _clear_of_underflow(summary: Summary) -> Summary:
    """Tiny weights are raised with their sums, and sums that are tiny for their weight become zero."""
    raised = summary.faded(divide(summary.n.clip(_LEAST_WEIGHT, None), summary.n))

    def flushed(part: Array) -> Array:
        shares = np.abs(divide(part, raised.n))
        return np.where(shares < _LEAST_SHARE * shares.max(axis=0).clip(None, 1), 0.0, part)

    return Summary(
        flushed(raised.sums), {kind: flushed(own) if kind.fades else own for kind, own in raised.parts.items()}
    )
