"""The task graphs of `fit`, `fit_transform` and `transform`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import dask.dataframe as dd
import numpy as np
from dask import compute, delayed, persist
from tqdm.dask import TqdmCallback

from gpu_mte.arrays import Array, to_host
from gpu_mte.data.frames import read_frame
from gpu_mte.data.partitions import reduce_as_tree
from gpu_mte.distributed import time_order
from gpu_mte.distributed.in_step import in_step_with, keeps_partitions
from gpu_mte.distributed.parts import (
    Job,
    Part,
    SecondPass,
    find_starts,
    merging_backend,
    opaque,
    own_partitions,
    partition_seed,
    require_frame,
    sample_parts,
    sort_arguments,
    split_into_parts,
    task_backend,
)
from gpu_mte.encoding import by_fold, training
from gpu_mte.encoding.batch import Batch, Plan
from gpu_mte.encoding.by_fold import BatchFolds, FoldRule, OtherFolds
from gpu_mte.encoding.merging import merge_states, require_mergeable
from gpu_mte.encoding.schemes.folds import Folds, keep_twins_together, random_folds, stratifying_target
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.encoding.state import State
from gpu_mte.encoding.targets import warn_of_doubtful_targets
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.encoding.times import warn_of_rows_without_past
from gpu_mte.errors import NeedsAllRowsError, NoTargetError
from gpu_mte.runtimes.fitted import Fitted

_FirstPass = tuple[State, list[str], Callable[..., Array], list[Any]]
"""The state, the partitions' fingerprints, how one is encoded, and for each the delayed argument that this takes."""


def fit_partitions(
    params: dict[str, Any],
    X: Any,
    arguments: Mapping[str, Any],
    plan: Plan | None,
    earlier: Fitted | None,
    has_folds: bool,
) -> Fitted:
    """`plan` is that of the `earlier` batches. With `has_folds` the sums are kept by `fold_ids`."""
    parts = split_into_parts(X, arguments)
    plan, fitted_on = (plan, earlier.backend_name) if plan and earlier else _first_plan(params, parts)
    job = Job(parts, plan, params["backend"])
    if plan.settings.as_of and not has_folds:  # A history is built in order of time; sums merge in any order.
        last = time_order.chain(time_order.in_order(job)[0], earlier and opaque(earlier.state))[-1]
        return _judged(_run([last], params["verbose"])[0].compute(), fitted_on, earlier)
    states = job.each(by_fold.sum_by_fold if has_folds else training.fit)
    state = _run([_merged(job, states)], params["verbose"])[0].compute()
    if earlier is None:
        return _judged(state, fitted_on)
    return earlier if state is None else earlier.extended(state, merging_backend(job.backend_name, [state]))


def cross_fit_partitions(params: dict[str, Any], X: Any, arguments: Mapping[str, Any]) -> tuple[Fitted, Any]:
    """Fits now. The lazy result reads the partitions a second time."""
    parts = split_into_parts(X, arguments)
    plan, fitted_on = _first_plan(params, parts)
    fit = _fit_in_time_order if isinstance(plan.options.cv, Expanding) else _fit_by_fold
    state, fingerprints, encode, extras = fit(Job(parts, plan, params["backend"]), arguments, params["verbose"])
    fitted = _judged(state, fitted_on)
    plan = replace(plan, known_targets=fitted.targets)
    second_pass = opaque(SecondPass(plan, params["backend"], fitted.names, fingerprints, encode))

    names, values = sort_arguments(X, arguments)
    filled = list(filter(None, fingerprints))
    if fit is _fit_by_fold and len(set(filled)) == len(filled) and all(map(keeps_partitions, [X, *values.values()])):
        encode_rows = partial(_encode_rows, ["X", *values], names)
        return fitted, _map(encode_rows, X, fitted, second_pass, extras[0], *values.values())
    pieces = map(partial(delayed(SecondPass.encode), second_pass), parts, range(len(parts)), extras)
    return fitted, in_step_with(X, list(pieces), _meta(X, fitted))


def transform_partitions(fitted: Fitted, X: Any, backend_name: str, *arguments: Any) -> Any:
    """`arguments` go to `fitted.transform`."""
    require_frame(X)
    transform, shared = partial(_transform, backend_name, arguments), opaque(fitted)
    if keeps_partitions(X):
        return _map(transform, X, fitted, shared)
    return in_step_with(X, [delayed(transform)(piece, shared) for piece in own_partitions(X)], _meta(X, fitted))


def _first_plan(params: dict[str, Any], parts: list[Any]) -> tuple[Plan, str]:
    """Columns, crosses and target types are settled by the first partition that has targets. Also its backend."""
    settings, _ = check_parameters(params)
    require_mergeable(settings, settings)
    for part in parts:
        with suppress(NoTargetError):
            plan, fitted_on = delayed(_read_plan)(part, opaque(params)).compute()
            if any(key.samples_rows for key in plan.schema.single_keys):
                job = Job([sample_parts(parts)], plan, params["backend"])
                (schema,) = compute(*job.each(lambda rows: rows.schema.calibrated(rows.inputs.frame, rows.backend)))
                plan = replace(plan, schema=schema)
            return plan, fitted_on
    raise NoTargetError(
        "X is empty, or no single partition has a weighted value of every target. Pass training rows, or repartition."
    )


def _read_plan(part: Part, params: dict[str, Any]) -> tuple[Plan, str]:
    inputs = part.read()
    batch = Batch.first(params, inputs, task_backend(params["backend"], inputs.frame), warns=False)
    return replace(batch.plan, known_targets=batch.specs), batch.backend.name


def _fit_by_fold(job: Job, arguments: Mapping[str, Any], verbose: bool) -> _FirstPass:
    def sizes() -> Any:
        own = job.each(lambda batch: by_fold.group_sizes(batch.inputs, batch.backend))
        return reduce_as_tree(own, by_fold.add_group_sizes, fan_in=2).compute()

    options, starts = job.plan.options, cache(partial(find_starts, job.parts))
    rule = FoldRule.of(options, arguments, sizes, lambda: starts()[-1])
    assign = partial(_assign_folds, rule, starts() if rule.n_rows else None)
    states = job.each_with(lambda batch, at: by_fold.sum_by_fold(batch, assign(batch, at)), range(len(job.parts)))
    folded = delayed(OtherFolds)(_merged(job, states), rule.count == 1)
    may_split_copies = len(job.parts) > 1 and rule.count > 1 and rule.groups is None and options.copies == "auto"
    folded, *results = _run([folded, job.fingerprints(), may_split_copies and _copies_across(job)], verbose)
    state, fingerprints, has_copies = compute(delayed(by_fold.without_folds)(folded.state), *results)
    if has_copies:
        raise NeedsAllRowsError(by_fold.COPIES_ACROSS_BATCHES)
    return state, fingerprints, partial(_encode_by_fold, assign), [folded] * len(job.parts)


def _assign_folds(rule: FoldRule, starts: list[int] | None, batch: Batch, number: int) -> BatchFolds:
    """A partition does not know its rows' numbers, so random folds are stratified within it."""
    labels, ids = rule.assign(batch, starts[number] if starts else 0)
    if rule.count > 1 and rule.groups is None and not starts:
        seed = partition_seed(batch, number)
        ids = random_folds(batch.n_rows, rule.count, stratifying_target(batch), seed, batch.backend).ids
    return BatchFolds(labels, keep_twins_together(Folds(ids, len(labels)), batch).ids)


def _encode_by_fold(assign: Callable[[Batch, int], BatchFolds], batch: Batch, number: int, folded: OtherFolds) -> Array:
    noise = batch.options.noise, partition_seed(batch, number), 0
    return folded.encode(batch.inputs.frame, assign(batch, number), batch.unlabelled, batch.backend, noise)


def _copies_across(job: Job) -> Any:
    """Delayed: whether a pooled sample shows copies, once those within each partition are left out."""

    def sample(batch: Batch, part: Part, number: int) -> Part:
        rows = by_fold.sample_for_copies(len(part), len(part) * n_parts, number)
        return part.take(np.sort(rows if batch.copies is None else rows[to_host(batch.copies.is_first)[rows]]))

    n_parts, plan = len(job.parts), replace(job.plan, options=replace(job.plan.options, copies="keep"))
    pooled = delayed(Part.join)(*job.each_with(sample, job.parts, range(n_parts)))
    n_rows = delayed(sum)(list(map(delayed(len), job.parts)))
    return Job([pooled], plan, job.backend_name).each(by_fold.shows_copies, n_rows)[0]


def _fit_in_time_order(job: Job, arguments: Mapping[str, Any], verbose: bool) -> _FirstPass:
    plan = job.plan
    training.refuse_folds_with_expanding(arguments["groups"], arguments["fold_ids"])
    if arguments["time"] is None and not plan.settings.as_of and plan.options.shuffle:
        raise ValueError("On Dask, Expanding() needs an order of time. Pass time=, or set shuffle=False.")
    warn_of_rows_without_past(plan.settings, plan.known_targets)
    ordered, periods = time_order.in_order(job)
    whole = time_order.chain(ordered)[-1] if plan.settings.as_of else _merged(job, job.each(training.fit))
    state, fingerprints = compute(*_run([whole, job.fingerprints()], verbose))
    ordered = replace(ordered, plan=replace(plan, known_targets=state.targets))
    pasts = time_order.chain(ordered)
    if not periods:
        return state, fingerprints, time_order.encode_after, pasts
    pieces = time_order.pieces_by_partition(ordered, periods, pasts, len(job.parts))
    return state, fingerprints, time_order.assemble, pieces


def _merged(job: Job, states: list[Any]) -> Any:
    name = job.backend_name  # The function travels to the workers, and the job must not.
    return reduce_as_tree(states, lambda a, b: merge_states(a, b, merging_backend(name, [a, b])), fan_in=2)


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


def _judged(state: State, backend_name: str, earlier: Fitted | None = None) -> Fitted:
    """Targets are judged here, where all partitions are known and a warning reaches the caller."""
    warn_of_doubtful_targets(state.targets, earlier.targets if earlier else (), state.settings)
    return Fitted([state], backend_name, earlier)


def _encode_rows(
    arguments: list[str], names: Mapping[str, Any], X: Any, second_pass: SecondPass, folded: Any, *values: Any
) -> Any:
    # Dask's own partition numbers are no guide: they start again at 0 in a slice of the result.
    return second_pass.encode(Part.of(arguments, names, X, *values), None, folded)


def _transform(backend_name: str, arguments: tuple[Any, ...], X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X)
    return fitted.transform(frame, task_backend(backend_name, frame), *arguments)


def _map(function: Callable[..., Any], X: Any, fitted: Fitted, *arguments: Any) -> Any:
    meta = _meta(X, fitted)
    return dd.map_partitions(function, X, *arguments, meta=meta, enforce_metadata=False, align_dataframes=False)


def _meta(X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X._meta)
    fitted.schema.match(frame)
    return fitted.schema.build(frame, np.empty((len(fitted.names), 0), fitted.settings.dtype), fitted.names)
