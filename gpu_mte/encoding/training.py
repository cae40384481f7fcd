"""Fitting: from a batch to a state and, for `fit_transform`, the encodings of its own rows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from gpu_mte.arrays import Array, allow_underflow
from gpu_mte.backends import MAX_FOLDS
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.combined import with_pairs_learned
from gpu_mte.encoding.output import Features, Layout, output_names
from gpu_mte.encoding.schemes.base import InSampleScheme, Scheme, Totals
from gpu_mte.encoding.schemes.folds import Folds, KFoldScheme, ManyFoldScheme, SplitScheme, is_leave_one_out, make_folds
from gpu_mte.encoding.schemes.time import ShuffledScheme, TimedTotals, TimeScheme
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.times import warn_of_rows_without_past
from gpu_mte.errors import warn


@allow_underflow
def fit(batch: Batch, verbose: bool = False, totals: Totals | None = None) -> State:
    if totals is None and batch.settings.as_of:
        totals = holding_back(batch)
    totals = totals or (Totals(batch) if batch.times is None else TimedTotals(batch))

    def sum_key(key: Key, codes: Array, size: int) -> KeySums:
        return totals.key_sums(codes, [totals.total(target, codes, size) for target in totals.targets])

    return _fit_each_key(totals, sum_key, verbose)


@allow_underflow
def fit_transform(
    batch: Batch, verbose: bool = False, scheme: Scheme | None = None, out: Array | None = None
) -> tuple[State, Array]:
    """The state, and the encodings as (output columns, rows), which are written to `out` if it is given."""
    schema, settings = batch.schema, batch.settings
    output_names(schema, settings, batch.specs)  # Refuses bad names before the work is done.
    layout = Layout.of(schema, settings, batch.specs)
    features = Features(layout, settings, batch.n_rows, settings.dtype, batch.backend, out)
    scheme = scheme or choose_scheme(batch)
    state = _fit_each_key(scheme, partial(scheme.encode_key, features=features), verbose)
    return state, scheme.finish(features)


def _fit_each_key(totals: Totals, use_codes: Callable[[Key, Array, int], KeySums], verbose: bool) -> State:
    batch = totals.batch
    schema, backend, coder = batch.schema, batch.backend, batch.coder()
    overall, sums = totals.overall_sums(), dict[Key, KeySums]()

    with tqdm(total=len(schema.keys), unit="key") if verbose else nullcontext() as progress:

        def fit_key(key: Key) -> KeySums:
            codes = coder.code(key)
            size = coder.codebooks[key].size
            totals.require_memory(key, size)
            key_sums = use_codes(key, codes, size)
            if progress is not None:
                progress.update()
            return key_sums

        for stage in schema.stages:
            for keys in with_pairs_learned(stage, coder, batch.n_rows) if backend.on_device else [stage]:
                sums.update(zip(keys, backend.map(fit_key, keys), strict=True))
    codebooks = {key: coder.codebooks[key] for key in schema.keys}
    state = State(batch.settings, schema, batch.specs, codebooks, sums, overall, None, batch.n_counted)
    return totals.completed(replace(state, weight_scale=batch.weight_scale, n_copies=batch.n_copies))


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
