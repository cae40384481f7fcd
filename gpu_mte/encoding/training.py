"""Fitting: from a batch to a state and, for `fit_transform`, the encodings of its own rows."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext

from tqdm import tqdm

from gpu_mte.arrays import Array
from gpu_mte.backends.protocol import MAX_FOLDS, UNKNOWN, Response
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.crossfit import CrossFit, FoldFit, SplitFit, TargetFit
from gpu_mte.encoding.folds import is_leave_one_out, make_folds
from gpu_mte.encoding.keys import rows_to_blank
from gpu_mte.encoding.noise import add_noise, target_std
from gpu_mte.encoding.output import Layout, Sheet, output_names
from gpu_mte.encoding.running import ManyFoldFit, PastFit, ShuffledFit
from gpu_mte.encoding.schema import ALL_ROWS, Key
from gpu_mte.encoding.settings import Expanding
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.summary import Summary
from gpu_mte.encoding.timeline import Timeline, random_order
from gpu_mte.errors import warn
from gpu_mte.limits import require_host_memory


def fit(batch: Batch, verbose: bool = False, fits: Sequence[TargetFit] = ()) -> State:
    fits = fits or [TargetFit(batch, number) for number in range(len(batch.targets))]

    def summarise(key: Key, codes: Array, size: int) -> KeySums:
        return _with_counts(batch, codes, [fit.total(codes, size) for fit in fits])

    return _fit_keys(batch, fits, summarise, verbose)


def fit_transform(batch: Batch, verbose: bool = False, fits: Sequence[CrossFit] = ()) -> tuple[State, Sheet]:
    schema, settings = batch.schema, batch.settings
    output_names(schema, settings, batch.specs)
    layout = Layout(schema.output_keys, settings.stats, batch.specs)
    sheet = Sheet(layout, schema.parents, settings, batch.n_rows, settings.dtype, batch.backend)
    fits = fits or _cross_fits(batch)
    blanks: dict[Hashable, Array] = {}
    stds: list[Array] = []

    def encode(key: Key, codes: Array, size: int) -> KeySums:
        totals = []
        for number, fit in enumerate(fits):
            evidence, total = fit.cross_fit(key, codes, size)
            sheet.write(key, number, evidence)
            totals.append(total)
            if batch.training.noise and key == layout.keys[0]:
                stds.append(target_std(evidence))
            del evidence
        sums = _with_counts(batch, codes, totals)
        sheet.write_counts(key, sums.counts, batch.total_weight, codes)
        if len(key) == 1 and (flags := rows_to_blank(codes, settings)) is not None:
            blanks[key[0]] = flags
        return sums

    state = _fit_keys(batch, fits, encode, verbose)
    if batch.training.noise:
        add_noise(sheet, stds, batch.training.noise, batch.training.seed)
    sheet.blank(blanks)
    return state, sheet


def refuse_folds_with_expanding(groups: object, fold_ids: object) -> None:
    if groups is not None or fold_ids is not None:
        raise ValueError("Expanding() has no folds, so it cannot honour groups or fold_ids. Use a fold count.")


def _cross_fits(batch: Batch) -> list[CrossFit]:
    inputs, training, numbers = batch.inputs, batch.training, range(len(batch.targets))
    if isinstance(training.cv, Expanding):
        refuse_folds_with_expanding(inputs.groups, inputs.fold_ids)
        if batch.times is None:
            shuffled = Timeline(random_order(batch.n_rows, training.seed, batch.backend))
            return [ShuffledFit(batch, number, shuffled) for number in numbers]
        timeline = batch.times.timeline(training.delay, batch.settings.half_life)
        return [PastFit(batch, number, timeline) for number in numbers]
    folds = make_folds(batch)
    if is_leave_one_out(training.cv) and inputs.fold_ids is None and not training.noise:
        warn(
            "Leave-one-out encodings leak: within a category they differ only by the row's own target, "
            "which a tree can read back. Set noise, or use K folds."
        )
    scheme = SplitFit if folds.train_rows else FoldFit if folds.count <= MAX_FOLDS else ManyFoldFit
    return [scheme(batch, number, folds) for number in numbers]


def _fit_keys(
    batch: Batch, fits: Sequence[TargetFit], summarise: Callable[[Key, Array, int], KeySums], verbose: bool
) -> State:
    schema, backend = batch.schema, batch.backend
    columns: list[Key] = [(name,) for name in schema.read_columns]
    sums = {ALL_ROWS: KeySums(backend.xp.ones(1) * batch.total_weight, tuple(fit.overall for fit in fits))}
    cell_bytes = 8 * max(fit.n_folds * (1 + fit.spec.width) for fit in fits)

    with tqdm(total=len(columns) + len(schema.crosses), unit="key") if verbose else nullcontext() as progress:

        def fit_key(key: Key) -> KeySums:
            codes, size = batch.code(key)
            if not backend.on_device:
                what = f"The sums for the {size:,} categories of {' x '.join(map(repr, key))}"
                require_host_memory(
                    size * cell_bytes, what, "Group the rare categories or classes, or use fewer folds."
                )
            key_sums = summarise(key, codes, size)
            if progress is not None:
                progress.update()
            return key_sums

        for keys in (columns, schema.crosses):
            sums.update(zip(keys, backend.map(fit_key, keys), strict=True))
    vocabularies = {name: batch.vocabularies[name] for name in schema.read_columns}
    crosses = {key: batch.crosses[key] for key in schema.crosses}
    clock = batch.times.clock if batch.times and batch.settings.half_life else None
    return State(batch.settings, schema, batch.specs, vocabularies, crosses, sums, clock)


def _with_counts(batch: Batch, codes: Array, totals: list[Summary]) -> KeySums:
    first, sums = batch.targets[0], totals[0].sums
    if first.response.weights is not batch.weights or first.kept is not None:
        # Missing targets or decay have changed the weights of these sums.
        response = Response(batch.backend.xp.zeros(batch.n_rows), batch.weights)
        sums = batch.backend.group_sums(codes, len(sums), None, 1, response)
    counts = sums[:, 0, 0].copy() if sums.shape[1] == 1 else sums[:, :, 0].sum(axis=1)
    counts[UNKNOWN] = 0
    return KeySums(counts, tuple(totals))
