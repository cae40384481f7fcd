"""The memory that fitting one key or serving a history takes, counted before it is allocated.

The factors are measured peaks, rounded down, so that a job which would fit is not refused.
"""

from gpu_mte.encoding.accumulators import SPREAD
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.reading.batch import Batch
from gpu_mte.encoding.state import State
from gpu_mte.limits import IN_BATCHES, require_host_memory

_COPIES_WITH_SPREAD, _COPIES_WITH_OTHERS = 1.3, 2.5
"""Of a table of folds. Only plain sums leave each fold out in place."""
_COUNT_SHARE = 0.7
"""A table of folds that only counts classes is narrower than float64."""


def require_memory(batch: Batch, key: Key | None, size: int, n_folds: int, row_copies: float, encodes: bool) -> None:
    """`row_copies` is how many summaries the scheme holds for each row. Without a key, only the rows are counted."""
    if batch.backend.on_device:
        return  # A device does not overcommit, so the allocation itself fails.
    settings, for_rows, for_table = batch.settings, 0.0, 0.0
    for spec in batch.specs:
        accumulators = settings.accumulators(spec.type)
        summary_bytes = 8 * (1 + spec.width + sum(accumulator.width(spec.type) for accumulator in accumulators))
        copies = 1.0
        if n_folds > 1 and accumulators:
            copies = _COPIES_WITH_SPREAD if accumulators == (SPREAD,) else _COPIES_WITH_OTHERS
        elif n_folds > 1 and spec.classes is not None and batch.weights is None:
            copies = _COUNT_SHARE
        for_rows = max(for_rows, batch.n_rows * row_copies * summary_bytes)
        for_table = max(for_table, size * n_folds * copies * summary_bytes)
    if encodes:
        layout = Layout.of(batch.schema, settings, batch.specs)
        for_rows += batch.n_rows * len(layout.keys) * layout.key_width * (4 if settings.dtype == "float32" else 8)
    if key is not None and for_table > for_rows:
        what = f"Fitting the {size:,} categories of {key.given!r}"
        remedy = "Group the rare categories or classes, or use fewer folds or statistics."
    else:
        what = f"Encoding {batch.n_rows:,} rows" + (", each with sums of its own," if row_copies else "")
        remedy = f"Use cv=5, or group the rare classes. {IN_BATCHES}" if row_copies else IN_BATCHES
    require_host_memory(int(for_rows + for_table), what, remedy)


def require_memory_to_serve(state: State, n_waiting: int) -> None:
    """Each key, and all rows together, have running sums at every row whose label is not usable yet."""
    n_sums = (1 + len(state.schema.keys)) * sum(1 + spec.width for spec in state.targets)
    require_host_memory(
        8 * n_waiting * n_sums * max(len(state.settings.half_lives), 1),
        f"Serving with {n_waiting:,} rows whose labels are not usable yet",
        "Group the rare classes, or use a shorter delay, fewer keys or fewer half-lives.",
    )
