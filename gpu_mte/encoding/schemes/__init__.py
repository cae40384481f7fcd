"""Which rows a training row may use. A new scheme is a file here, and a case in `choose_scheme`."""

from gpu_mte.backends import MAX_FOLDS
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.schemes.base import Encodes, Scheme, Totals
from gpu_mte.encoding.schemes.expanding import ExpandingScheme, TimedTotals
from gpu_mte.encoding.schemes.folds import Folds, is_leave_one_out, make_folds
from gpu_mte.encoding.schemes.fused_expanding import FusedExpandingScheme, fused_past
from gpu_mte.encoding.schemes.k_fold import KFoldScheme
from gpu_mte.encoding.schemes.many_folds import ManyFoldScheme
from gpu_mte.encoding.schemes.shuffled import ShuffledScheme
from gpu_mte.encoding.schemes.splits import SplitScheme
from gpu_mte.encoding.schemes.swept import SweptScheme, sweeps_for
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.times import warn_of_rows_without_past
from gpu_mte.errors import warn


def choose_totals(batch: Batch) -> Totals:
    if batch.settings.as_of:
        return holding_back(batch)
    return Totals(batch) if batch.times is None else TimedTotals(batch)


def holding_back(batch: Batch) -> Totals:
    """Leaves all rows waiting, to be settled once they have joined the history before them."""
    return TimedTotals(batch, batch.backend.xp.zeros(batch.n_rows, dtype=bool))


def choose_scheme(batch: Batch) -> Encodes:
    inputs, options = batch.inputs, batch.options
    if isinstance(options.cv, Expanding):
        refuse_folds_with_expanding(inputs.groups, inputs.fold_ids)
        if batch.times is None:
            return ShuffledScheme(batch)
        warn_of_rows_without_past(batch.settings)
        return _scheme_in_time(batch)
    folds = make_folds(batch)
    if is_leave_one_out(options.cv) and inputs.fold_ids is None and not options.noise:
        warn(
            "Leave-one-out encodings leak: within a category they differ only by the row's own target, "
            "which a tree can read back. Set noise, or use K folds."
        )
    return fold_scheme(batch, folds)


def _scheme_in_time(batch: Batch) -> Encodes:
    """The last is the definition. The others are short cuts to it, for a GPU and for compiled loops."""
    if (past := fused_past(batch)) is not None:
        return FusedExpandingScheme(batch, past)
    if (sweeps := sweeps_for(batch)) is not None:
        return SweptScheme(batch, sweeps)
    return ExpandingScheme(batch)


def fold_scheme(batch: Batch, folds: Folds) -> Scheme:
    if folds.train_rows:
        return SplitScheme(batch, folds)
    return KFoldScheme(batch, folds) if folds.count <= MAX_FOLDS else ManyFoldScheme(batch, folds)


def refuse_folds_with_expanding(groups: object, fold_ids: object) -> None:
    if groups is not None or fold_ids is not None:
        raise ValueError("Expanding() has no folds, so it cannot honour groups or fold_ids. Use a fold count.")
