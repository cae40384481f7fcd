"""Which rows a training row may use. A new scheme is a subclass of `Scheme`, and a case in `choose_scheme`."""

from gpu_mte.backends import MAX_FOLDS
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.schemes.base import InSampleScheme, Scheme, Totals
from gpu_mte.encoding.schemes.folds import Folds, KFoldScheme, ManyFoldScheme, SplitScheme, is_leave_one_out, make_folds
from gpu_mte.encoding.schemes.time import ShuffledScheme, TimedTotals, TimeScheme
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.times import warn_of_rows_without_past
from gpu_mte.errors import warn


def choose_totals(batch: Batch) -> Totals:
    if batch.settings.as_of:
        return holding_back(batch)
    return Totals(batch) if batch.times is None else TimedTotals(batch)


def holding_back(batch: Batch) -> Totals:
    """Leaves all rows waiting, to be added to the sums once they have joined the history before them."""
    return TimedTotals(batch, batch.backend.xp.arange(batch.n_rows))


def choose_scheme(batch: Batch, warns_of_nan: bool = True) -> Scheme:
    inputs, options = batch.inputs, batch.options
    if isinstance(options.cv, Expanding):
        refuse_folds_with_expanding(inputs.groups, inputs.fold_ids)
        if batch.times is None:
            return ShuffledScheme(batch)
        if warns_of_nan:
            warn_of_rows_without_past(batch.settings, batch.specs)
        return TimeScheme(batch)
    if not batch.settings.reads_target or (options.cv is None and inputs.fold_ids is None and inputs.groups is None):
        return InSampleScheme(batch)
    folds = make_folds(batch)
    if is_leave_one_out(options.cv) and inputs.fold_ids is None and not options.noise:
        warn(
            "Leave-one-out encodings leak: within a category they differ only by the row's own target, "
            "which a tree can read back. Set noise, or use K folds."
        )
    return fold_scheme(batch, folds)


def fold_scheme(batch: Batch, folds: Folds) -> Scheme:
    if folds.train_rows:
        return SplitScheme(batch, folds)
    return KFoldScheme(batch, folds) if folds.count <= MAX_FOLDS else ManyFoldScheme(batch, folds)


def refuse_folds_with_expanding(groups: object, fold_ids: object) -> None:
    if groups is not None or fold_ids is not None:
        raise ValueError("Expanding() has no folds, so it cannot honour groups or fold_ids. Use a fold count.")
