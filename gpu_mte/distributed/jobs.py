"""The task graphs of `fit`, `fit_transform` and `transform`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import dask.dataframe as dd
import numpy as np
from dask import compute, delayed, persist
from tqdm.dask import TqdmCallback

from gpu_mte.arrays import Array, to_host
from gpu_mte.data.frames import read_frame
from gpu_mte.data.partitions import reduce_as_tree
from gpu_mte.distributed import time_order
from gpu_mte.distributed.in_step import in_step_with
from gpu_mte.distributed.parts import (
    Part,
    SecondPass,
    keeps_partitions,
    make_part,
    merging_backend,
    own_partitions,
    partition_seed,
    require_frame,
    sample_parts,
    sort_arguments,
    split_into_parts,
    task_backend,
)
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Plan, calibrate
from gpu_mte.encoding.by_fold import (
    COPIES_ACROSS_BATCHES,
    BatchFolds,
    FoldRule,
    GroupSizes,
    OtherFolds,
    add_group_sizes,
    group_sizes,
    sample_for_copies,
    shows_copies,
    sum_by_fold,
    without_folds,
)
from gpu_mte.encoding.merging import merge_states, require_mergeable
from gpu_mte.encoding.schemes.folds import Folds, keep_twins_together, random_folds, stratifying_target
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.encoding.state import State
from gpu_mte.encoding.targets import WeightScale, warn_of_doubtful_targets
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.times import warn_of_rows_without_past
from gpu_mte.encoding.training import refuse_folds_with_expanding
from gpu_mte.errors import NeedsAllRowsError, NoTargetError, warning_from_here
from gpu_mte.runtimes.fitted import Fitted


def fit_partitions(
    params: dict[str, Any],
    X: Any,
    arguments: Mapping[str, Any],
    plan: Plan | None,
    earlier: Fitted | None,
    by_fold: bool,
) -> Fitted:
    """`plan` is that of the `earlier` batches. `by_fold` keeps the sums by `fold_ids`."""
    parts, backend = split_into_parts(X, arguments), params["backend"]
    plan, fitted_on = (plan, earlier.backend_name) if plan and earlier else _first_plan(params, parts)
    is_chained = plan.settings.as_of and not by_fold  # A history is built in order of time; sums merge in any order.
    if is_chained:
        periods, past = _periods(parts, plan, backend), earlier and _opaque(earlier.state)
        whole = time_order.chain(periods.parts if periods else parts, _opaque(plan), backend, past)[-1]
    else:
        whole = _fit_all(parts, plan, backend, (lambda batch, _: FoldRule().assign(batch, 0)) if by_fold else None)
    state = _run([whole], params["verbose"])[0].compute()
    if earlier is None or is_chained:
        return _judged(state, fitted_on, earlier)
    return earlier if state is None else earlier.extended(state, merging_backend(backend, [state]))


def cross_fit_partitions(params: dict[str, Any], X: Any, arguments: Mapping[str, Any]) -> tuple[Fitted, Any]:
    """Fits now. The lazy result reads the partitions a second time."""
    parts = split_into_parts(X, arguments)
    plan, backend_name = _first_plan(params, parts)
    fit = _fit_in_time_order if isinstance(plan.options.cv, Expanding) else _fit_by_fold
    state, fingerprints, encode, extras_of = fit(parts, plan, params, arguments)
    fitted = _judged(state, backend_name)
    plan, meta = replace(plan, known_targets=fitted.targets), _meta(X, fitted)
    second_pass = SecondPass(plan, params["backend"], fitted.names, fingerprints, encode)

    names, values = sort_arguments(X, arguments)
    if fit is _fit_by_fold and second_pass.knows_parts_apart and all(map(keeps_partitions, [X, *values.values()])):
        encode_rows = partial(_encode_rows, ["X", *values], names)
        return fitted, _map(encode_rows, X, _opaque(second_pass), *extras_of(0), *values.values(), meta=meta)
    shared = _opaque(second_pass)
    pieces = [delayed(SecondPass.encode)(shared, part, number, *extras_of(number)) for number, part in enumerate(parts)]
    return fitted, in_step_with(X, dd.from_delayed(pieces, meta=meta, divisions=X.divisions))


def transform_partitions(fitted: Fitted, X: Any, backend_name: str, *arguments: Any) -> Any:
    """`arguments` go to `fitted.transform`."""
    require_frame(X)
    # The encoder is one key in the graph, so each worker fetches it once.
    transform = warning_from_here(partial(_transform, backend_name, arguments))
    shared, meta = _opaque(fitted), _meta(X, fitted)
    if keeps_partitions(X):
        return _map(transform, X, shared, meta=meta)
    pieces = [delayed(transform)(piece, shared) for piece in own_partitions(X)]
    return in_step_with(X, dd.from_delayed(pieces, meta=meta, divisions=X.divisions))


class _FirstPass(NamedTuple):
    state: State
    fingerprints: list[str]
    encode: Callable[..., Array]
    extras_of: Callable[[int], tuple[Any, ...]]
    """For a partition's number, the delayed arguments that `encode` needs."""


def _fit_by_fold(parts: list[Any], plan: Plan, params: dict[str, Any], arguments: Mapping[str, Any]) -> _FirstPass:
    backend = params["backend"]
    starts = cache(lambda: [0, *accumulate(compute(*map(delayed(len), parts)))])

    def sizes() -> Any:
        return reduce_as_tree([delayed(_group_sizes)(part, backend) for part in parts], _add_sizes, fan_in=4).compute()

    rule = FoldRule.of(plan.options, arguments, sizes, lambda: starts()[-1])
    assign = partial(_assign_folds, rule, starts() if rule.n_rows else None)
    folded = delayed(OtherFolds)(_fit_all(parts, plan, backend, assign), rule.count == 1)
    may_split_copies = len(parts) > 1 and rule.count > 1 and rule.groups is None and plan.options.copies == "auto"
    has_copies = _copies_across(parts, _opaque(plan), backend) if may_split_copies else False
    folded, *results = _run([folded, _fingerprints(parts, plan), has_copies], params["verbose"])
    state, fingerprints, has_copies = compute(delayed(without_folds)(folded.state), *results)
    if has_copies:
        raise NeedsAllRowsError(COPIES_ACROSS_BATCHES)
    extras = _opaque(assign), folded
    return _FirstPass(state, fingerprints, _encode_by_fold, lambda number: extras)


def _copies_across(parts: list[Any], plan: Any, backend_name: str) -> Any:
    """Delayed: whether a pooled sample shows copies, once those within each partition are left out."""

    def sample(part: Part, plan: Plan, number: int) -> tuple[Part, int]:
        if not len(part):
            return part, 0
        rows, copies = sample_for_copies(len(part), len(part) * n_parts, number), part.batch(plan, backend_name).copies
        return part.take(np.sort(rows if copies is None else rows[to_host(copies.is_first)[rows]])), len(part)

    def judge(plan: Plan, *samples: tuple[Part, int]) -> bool:
        pooled = reduce(Part.after, [part for part, n_rows in samples if n_rows])
        batch = pooled.batch(replace(plan, options=replace(plan.options, copies="keep")), backend_name)
        return shows_copies(batch, sum(n_rows for _, n_rows in samples))

    n_parts = len(parts)
    return delayed(judge)(plan, *(delayed(sample)(part, plan, number) for number, part in enumerate(parts)))


def _group_sizes(part: Part, backend_name: str) -> GroupSizes:
    inputs = part.read()
    return group_sizes(inputs, task_backend(backend_name, inputs.frame))


def _add_sizes(*sizes: GroupSizes) -> GroupSizes:
    return reduce(add_group_sizes, sizes)


def _assign_folds(rule: FoldRule, starts: list[int] | None, batch: Batch, number: int) -> BatchFolds:
    """A partition does not know its rows' numbers, so random folds are stratified within it."""
    labels, ids = rule.assign(batch, starts[number] if starts else 0)
    if rule.count > 1 and rule.groups is None and not starts:
        seed = partition_seed(batch, number)
        ids = random_folds(batch.n_rows, rule.count, stratifying_target(batch), seed, batch.backend).ids
    return BatchFolds(labels, keep_twins_together(Folds(ids, len(labels)), batch).ids)


def _encode_by_fold(part: Part, plan: Plan, backend_name: str, number: int, assign: Any, folded: OtherFolds) -> Array:
    batch = part.batch(plan, backend_name)
    noise = plan.options.noise, partition_seed(batch, number), 0
    return folded.encode(batch.inputs.frame, assign(batch, number), batch.unlabelled, batch.backend, noise)


def _fit_in_time_order(
    parts: list[Any], plan: Plan, params: dict[str, Any], arguments: Mapping[str, Any]
) -> _FirstPass:
    backend = params["backend"]
    refuse_folds_with_expanding(arguments["groups"], arguments["fold_ids"])
    if arguments["time"] is None and not plan.settings.as_of and plan.options.shuffle:
        raise ValueError("On Dask, Expanding() needs an order of time. Pass time=, or set shuffle=False.")
    warn_of_rows_without_past(plan.settings, plan.known_targets)
    periods = _periods(parts, plan, backend)
    ordered = parts if periods is None else periods.parts
    whole = (
        time_order.chain(ordered, _opaque(plan), backend)[-1] if plan.settings.as_of else _fit_all(parts, plan, backend)
    )
    state, fingerprints = compute(*_run([whole, _fingerprints(parts, plan)], params["verbose"]))
    shared_plan = _opaque(replace(plan, known_targets=state.targets))
    pasts = time_order.chain(ordered, shared_plan, backend)
    if periods is None:
        return _FirstPass(state, fingerprints, time_order.encode_after, lambda number: (pasts[number],))
    encode = delayed(time_order.encode_after)
    blocks = [encode(part, shared_plan, backend, number, pasts[number]) for number, part in enumerate(ordered)]
    pieces = periods.blocks_by_partition(blocks, len(parts))
    return _FirstPass(state, fingerprints, time_order.assemble, lambda number: tuple(pieces[number]))


def _periods(parts: list[Any], plan: Plan, backend_name: str) -> time_order.Periods | None:
    shared_plan = _opaque(plan)
    extents = compute(*(delayed(time_order.extent)(part, shared_plan, backend_name) for part in parts))
    time_order.warn_of_doubtful_times(extents, plan)
    return time_order.Periods.of(parts, extents, shared_plan, backend_name)


def _fingerprints(parts: list[Any], plan: Plan) -> Any:
    return delayed(list)([delayed(Part.fingerprint)(part, plan.columns_read) for part in parts])


def _first_plan(params: dict[str, Any], parts: Sequence[Any]) -> tuple[Plan, str]:
    """Columns, crosses and target types are settled by the first partition that has targets."""
    settings, _ = check_parameters(params)
    require_mergeable(settings, settings)
    for part in parts:
        with suppress(NoTargetError):
            plan, backend_name, has_weights = delayed(_read_plan)(part, _opaque(params)).compute()
            if has_weights and settings.smooth == "bayes" and isinstance(plan.options.cv, Expanding):
                # Early rows are encoded before later partitions are merged, so all must share one unit of weight.
                scales = compute(*(delayed(_weight_scale)(own, _opaque(plan), params["backend"]) for own in parts))
                plan = replace(plan, weight_unit=reduce(WeightScale.united, filter(None, scales)).unit)
            if any(key.samples_rows for key in plan.schema.single_keys):
                plan = delayed(_calibrated)(_opaque(plan), sample_parts(parts), params["backend"]).compute()
            return plan, backend_name
    raise NoTargetError(
        "X is empty, or no single partition has a weighted value of every target. Pass training rows, or repartition."
    )


def _read_plan(part: Part, params: dict[str, Any]) -> tuple[Plan, str, bool]:
    inputs = part.read()
    batch = Batch.first(params, inputs, task_backend(params["backend"], inputs.frame), warns=False)
    return replace(batch.plan, known_targets=batch.specs), batch.backend.name, batch.weights is not None


def _weight_scale(part: Part, plan: Plan, backend_name: str) -> WeightScale | None:
    return part.batch(plan, backend_name).weight_scale if len(part) else None


def _calibrated(plan: Plan, sample: Part, backend_name: str) -> Plan:
    inputs = sample.read()
    calibrations = calibrate(plan.schema, inputs, task_backend(backend_name, inputs.frame))
    return replace(plan, schema=replace(plan.schema, calibrations=calibrations))


def _judged(state: State, backend_name: str, earlier: Fitted | None = None) -> Fitted:
    """Targets are judged here, where all partitions are known and a warning reaches the caller."""
    warn_of_doubtful_targets(state.targets, earlier.targets if earlier else (), state.settings)
    return Fitted([state], backend_name, earlier)


def _opaque(value: Any) -> Any:
    """A single key of the graph, which Dask neither looks into nor hashes."""
    return delayed(value, traverse=False, pure=False)


def _run(values: list[Any], verbose: bool) -> Any:
    """Compute these and keep the results where they are, so that large ones stay on the workers."""
    if not verbose:
        return persist(*values)
    with TqdmCallback(desc="Fitting"):  # Only the local schedulers call this.
        results = persist(*values)
    from distributed import futures_of, progress

    if futures_of(results):
        progress(*results)
    return results


def _fit_all(parts: Sequence[Any], plan: Plan, backend_name: str, assign: Any = None) -> Any:
    """With a function to `assign` folds, the sums are kept by fold."""
    shared = _opaque(plan), backend_name, assign and _opaque(assign)
    states = [delayed(_fit)(part, number, *shared) for number, part in enumerate(parts)]
    return reduce_as_tree(states, partial(_merge, backend_name), fan_in=2)


def _fit(part: Part, number: int, plan: Plan, backend_name: str, assign: Any) -> State | None:
    if not len(part):
        return None
    batch = part.batch(plan, backend_name)
    return training.fit(batch) if assign is None else sum_by_fold(batch, assign(batch, number))


def _merge(backend_name: str, *states: State | None) -> State | None:
    present = [state for state in states if state is not None]
    if not present:
        return None
    backend = merging_backend(backend_name, present)
    return reduce(lambda a, b: merge_states(a, b, backend), present)


def _encode_rows(
    arguments: list[str],
    names: Mapping[str, Any],
    X: Any,
    second_pass: SecondPass,
    rule: Any,
    folded: Any,
    *values: Any,
) -> Any:
    # Dask's own partition numbers are no guide: they start again at 0 in a slice of the result.
    return second_pass.encode(make_part(arguments, names, X, *values), None, rule, folded)


def _transform(backend_name: str, arguments: tuple[Any, ...], X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X)
    return fitted.transform(frame, task_backend(backend_name, frame), *arguments)


def _map(function: Callable[..., Any], X: Any, *arguments: Any, meta: Any) -> Any:
    return dd.map_partitions(function, X, *arguments, meta=meta, enforce_metadata=False, align_dataframes=False)


def _meta(X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X._meta)
    fitted.schema.match(frame)
    return fitted.schema.build(frame, np.empty((len(fitted.names), 0), fitted.settings.dtype), fitted.names)
