"""Batches in order of time: each is encoded as if it were served after those before it, and then joins them."""

from dataclasses import replace

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend
from gpu_mte.data.column import INTEGER
from gpu_mte.encoding import training
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.merging import add_due_labels, history_of, merge_states, require_not_late
from gpu_mte.encoding.output import add_noise
from gpu_mte.encoding.schemes.timeline import Timeline
from gpu_mte.encoding.state import State
from gpu_mte.encoding.targets import warn_of_doubtful_targets
from gpu_mte.encoding.times import ROW_ORDER, Times, in_one_unit
from gpu_mte.encoding.training import holding_back
from gpu_mte.runtimes.fitted import Fitted


def waiting(batch: Batch) -> State:
    """A state that holds the batch's rows themselves, none of them summed yet."""
    return training.fit(batch, totals=holding_back(batch))


def append(past: State | None, new: State, backend: Backend) -> State:
    """`past`, with the rows of `new` as its last waiting ones."""
    history = history_of(new)
    if (times := history.rows.times).type == ROW_ORDER:  # Rows are numbered on from those before.
        times = replace(times, type=INTEGER, ticks=times.ticks + (0 if past is None else history_of(past).as_of.last))
        new = replace(new, history=replace(history, rows=replace(history.rows, times=times)))
    if past is None:
        return new
    require_not_late([past], new, backend)
    return merge_states(past, new, backend)


def encode_appended(state: State, batch: Batch, seed: int, first_row: int = 0) -> Array:
    """The features of the batch that was last appended to `state`, as (output columns, rows)."""
    times, own = history_of(state).rows.times, slice(-batch.n_rows, None)
    as_of = AsOf(state, times.type, batch.backend)
    features, overall = as_of.encode(times.ticks[own], lambda key: as_of.state.waiting_codes(key)[own], batch.backend)
    if batch.options.noise:
        stds = [baseline.variance.T**0.5 for baseline in overall.baselines]
        add_noise(features, stds, batch.options.noise, seed, first_row)
    return batch.shared_by_twins(features.finish())


def encode_and_add(fitted: Fitted | None, batch: Batch, batch_id: str | None) -> tuple[Fitted, Array]:
    """What is known after the batch, and its features."""
    past, backend = None if fitted is None else fitted.state, batch.backend
    is_known = fitted is not None and fitted.holds(batch_id)
    if past is not None and (n_early := count_early_rows(past, batch)):
        raise ValueError(
            "This batch was added already, and its features cannot be worked out again: the sums now hold its own "
            "labels, or later ones. Keep the features with the encoder, or start from the previous file."
            if is_known
            else f"{n_early:,} rows are from before as_of_, so they would be encoded from their own future. Add them "
            "with partial_fit, or encode all rows with fit_transform."
        )
    seed, first_row = batch.options.seed, (past.n_rows or 0) - is_known * batch.n_rows if past else 0
    if fitted is not None and is_known:  # Append the rows again with no weight, only to encode them.
        again = labels_only(fitted.state, batch)
        again = replace(again, history=history_of(again).scaled(0.0))
        return fitted, encode_appended(append(past, again, backend), batch, seed, first_row)
    state = append(past, waiting(batch), backend)
    warn_of_doubtful_targets(state.targets, past.targets if past else state.targets, state.settings)
    block = encode_appended(state, batch, seed, first_row)
    return Fitted([add_due_labels(state, backend)], backend.name, fitted).with_batch_id(batch_id), block


def labels_only(past: State, batch: Batch) -> State:
    """The batch as waiting rows that add their labels, and nothing to the counts."""
    latest, times = _latest_beside(past, batch)
    if n_new := int((times.ticks > latest).sum()):
        raise ValueError(
            f"{n_new:,} of these rows have not been added: their {times.name!r} is after as_of_, "
            f"{times.value(latest)}. Add rows with partial_fit, with or without labels, before add_labels."
        )
    state = waiting(batch)
    rows = replace(history_of(state).rows, weights=batch.backend.xp.zeros(batch.n_rows))
    return replace(state, history=replace(history_of(state), rows=rows), n_rows=0)


def count_early_rows(past: State, batch: Batch) -> int:
    """How many rows have a cut-off before that of the latest row of `past`, whose sums would be their future."""
    latest, times = _latest_beside(past, batch)
    timeline = Timeline(times, history_of(past).rule, batch.backend)
    return int((timeline.cutoffs(times.ticks) < timeline.cutoffs(batch.backend.xp.asarray([latest]))).sum())


def _latest_beside(past: State, batch: Batch) -> tuple[float, Times]:
    """`as_of_` and the batch's times, in one unit."""
    assert batch.times is not None
    earlier, times = in_one_unit(history_of(past).rows.times, batch.times)
    return earlier.ticks.max().item(), times
