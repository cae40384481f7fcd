"""What each category's sums will be from `as_of_` on, as its waiting rows fall due. Exports and `prune` read this."""

from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.encoding.fitted.as_of import AsOf, KeySteps
from gpu_mte.encoding.reading.times import LAST_TICK


class Outlook(NamedTuple):
    """A line for each code as of `as_of_`, and one for each later cut-off at which its sums change. Sorted."""

    codes: Array
    since: Array
    """The first cut-off that the line holds for, in ticks."""
    label_cells: Array
    seen_cells: Array

    @classmethod
    def of(cls, as_of: AsOf, steps: KeySteps) -> "Outlook":
        """On the host."""
        timeline, size = as_of.timeline, steps.by_label.size
        due = np.concatenate([timeline.labels_due, timeline.seen_due])
        if timeline.refresh and due.dtype.kind == "i":  # Rows that fall due between two refreshes make one line.
            due = due + np.minimum(-due % timeline.refresh, LAST_TICK - due.clip(0, None))
        start = timeline.cutoffs(np.array([as_of.latest]))
        codes = np.concatenate([np.arange(size), steps.by_label.codes, steps.by_time.codes]).astype("int64")
        since = np.concatenate([start.repeat(size), np.maximum(due, start)])
        order = np.lexsort([since, codes])
        codes, since = codes[order], since[order]
        is_new = np.append(True, (codes[1:] != codes[:-1]) | (since[1:] != since[:-1]))
        codes, since = codes[is_new], since[is_new]
        return cls(
            codes,
            since,
            steps.by_label.cells(codes, np.searchsorted(timeline.labels_due, since, side="right")),
            steps.by_time.cells(codes, np.searchsorted(timeline.seen_due, since, side="right")),
        )


def most_rows_to_come(as_of: AsOf, steps: KeySteps) -> Array:
    """For each code, the most usable weight that any row from `as_of_` on can meet, for any target."""
    outlook, most = Outlook.of(as_of, steps), np.zeros(steps.by_label.size)
    # A row whose time is in a finer unit meets a label up to one tick sooner, and so less faded.
    is_coarse = outlook.since.dtype.kind == "i" and not as_of.timeline.refresh
    earliest = np.maximum(outlook.since - 1, outlook.since.min()) if is_coarse else outlook.since
    for labels in steps.labels:
        np.maximum.at(
            most, outlook.codes, labels.at(outlook.label_cells, as_of.timeline.since_origin(earliest)).n[:, 0]
        )
    return most
