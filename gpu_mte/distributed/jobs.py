"""The task graphs of `fit`, `fit_transform` and `transform`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import dask.dataframe as dd
import numpy as np
from dask import compute, delayed, persist
from tqdm.dask import TqdmCallback

from gpu_mte.arrays import Array
from gpu_mte.backends import Place, select_backend
from gpu_mte.data.frames import read_frame
from gpu_mte.data.partitions import reduce_as_tree
from gpu_mte.distributed import folds, history
from gpu_mte.distributed.parts import (
    Part,
    keeps_partitions,
    make_part,
    require_frame,
    sort_arguments,
    split_into_parts,
    task_backend,
)
from gpu_mte.encoding import training
from gpu_mte.encoding.batch import Batch, Job, NoTargetError
from gpu_mte.encoding.fitted import Fitted
from gpu_mte.encoding.merging import merge_states, require_mergeable
from gpu_mte.encoding.settings import Expanding, check_parameters
from gpu_mte.encoding.state import State
from gpu_mte.encoding.timeline import Times


def fit_partitions(params: dict[str, Any], X: Any, arguments: Mapping[str, Any]) -> Fitted:
    parts = split_into_parts(X, arguments)
    job, backend_name = _first_job(params, parts)
    (state,) = _run([_fit_all(parts, job, params["backend"])], params["verbose"])
    return Fitted([state.compute()], backend_name)


def cross_fit_partitions(params: dict[str, Any], X: Any, arguments: Mapping[str, Any]) -> tuple[Fitted, Any]:
    """Fits now. The lazy result reads the partitions a second time."""
    parts = split_into_parts(X, arguments)
    job, backend_name = _first_job(params, parts)
    backend, verbose, groups, fold_ids = (
        params["backend"],
        params["verbose"],
        arguments["groups"],
        arguments["fold_ids"],
    )
    notes = [delayed(_describe)(part, job.schema.read_columns, backend) for part in parts]
    extras: list[tuple[Any, ...]]
    if isinstance(job.training.cv, Expanding):
        training.refuse_folds_with_expanding(groups, fold_ids)
        if arguments["time"] is None and job.training.shuffle:
            raise ValueError("On Dask, Expanding() needs partitions in time order. Pass time=, or set shuffle=False.")
        state, described = _run([_fit_all(parts, job, backend), delayed(list)(notes)], verbose)
        fitted, described = Fitted([state.compute()], backend_name), described.compute()
        _require_time_order([span for _, span in described])
        job = replace(job, known_targets=fitted.targets)
        pasts = [delayed(history.Past)()]
        for part in parts:
            pasts.append(delayed(history.advance)(pasts[-1], part, _opaque(job), backend))
        final = delayed(_share)(state)
        encode: Callable[..., Array] = history.encode_after
        extras = [(number, before, after, final) for number, (before, after) in enumerate(pairwise(pasts))]
    else:
        plan, shared_job = _opaque(folds.plan_folds(parts, job, backend, groups, fold_ids)), _opaque(job)
        states = [
            delayed(folds.sum_by_fold)(part, shared_job, backend, plan, number) for number, part in enumerate(parts)
        ]
        folded = delayed(_share)(reduce_as_tree(states, partial(_merge, backend), fan_in=2))
        folded, described = _run([folded, delayed(list)(notes)], verbose)
        state, described = compute(delayed(_without_folds)(folded), described)
        fitted, encode = Fitted([state], backend_name), folds.encode_by_fold
        extras = [(plan, number, folded) for number in range(len(parts))]

    shared_job, encode_part = _opaque(job), partial(_encode_part, encode, fitted.names)
    fingerprints, meta = [fingerprint for fingerprint, _ in described], _meta(X, fitted)
    names, values = sort_arguments(X, arguments)
    if not isinstance(job.training.cv, Expanding) and all(map(keeps_partitions, [X, *values.values()])):
        encode_rows = partial(_encode_rows, encode_part, list(values), names, fingerprints, job, backend)
        return fitted, _map(encode_rows, X, plan, folded, *values.values(), meta=meta)
    if not X.known_divisions and not job.schema.kept:
        warnings.warn(
            "Dask cannot tell that these features line up with X, so assign or concat would join them by index. "
            "Unless the index is unique, use remainder='passthrough' to keep the other columns beside them.",
            stacklevel=4,
        )
    pieces = [
        delayed(encode_part)(part, fingerprint, shared_job, backend, *extra)
        for part, fingerprint, extra in zip(parts, fingerprints, extras, strict=True)
    ]
    divisions = X.divisions if X.npartitions == len(pieces) else None
    return fitted, dd.from_delayed(pieces, meta=meta, divisions=divisions, verify_meta=False)


def transform_partitions(fitted: Fitted, X: Any, backend_name: str) -> Any:
    require_frame(X)
    # The encoder is one key in the graph, so each worker fetches it once.
    return _map(partial(_transform, backend_name), X, _opaque(fitted), meta=_meta(X, fitted))


def _first_job(params: dict[str, Any], parts: Sequence[Any]) -> tuple[Job, str]:
    """Columns, crosses and target types are settled by the first partition that has targets."""
    settings, _ = check_parameters(params)
    require_mergeable(settings, settings)
    for part in parts:
        with suppress(NoTargetError):
            return delayed(_read_job)(part, _opaque(params)).compute()  # type: ignore[no-any-return]
    raise NoTargetError("X is empty, or no partition has a row with a target and a weight. Pass training rows.")


def _read_job(part: Part, params: dict[str, Any]) -> tuple[Job, str]:
    inputs = part.read()
    batch = Batch.first(params, inputs, task_backend(params["backend"], inputs.frame))
    return Job(batch.schema, batch.settings, batch.training, params["categories"], batch.specs), batch.backend.name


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


def _fit_all(parts: Sequence[Any], job: Job, backend_name: str) -> Any:
    shared_job = _opaque(job)
    states = [delayed(_fit)(part, shared_job, backend_name) for part in parts]
    return reduce_as_tree(states, partial(_merge, backend_name), fan_in=2)


def _fit(part: Part, job: Job, backend_name: str) -> State | None:
    return training.fit(part.batch(job, backend_name)) if len(part) else None


def _merge(backend_name: str, *states: State | None) -> State | None:
    present = [state for state in states if state is not None]
    if not present:
        return None
    place: Place = "cudf" if present[0].schema.library == "cudf" else "host"
    backend = select_backend(backend_name, place, sum(state.n_codes for state in present), n_jobs=1)
    return reduce(lambda a, b: merge_states(a, b, backend), present)


def _share(state: State) -> Fitted:
    """A worker derives the lookup tables from this once, for all its tasks."""
    return Fitted([state], "")


def _without_folds(folded: Fitted) -> State:
    return folds.drop_folds(folded.state)


def _describe(part: Part, columns: list[Any], backend_name: str) -> tuple[str, tuple[float, float] | None]:
    """A partition's fingerprint, and its first and last time."""
    inputs, span = part.read(), None
    if inputs.time is not None and len(part):
        times = Times.read(inputs.time, len(part), task_backend(backend_name, inputs.frame))
        span = times.ticks.min().item() * times.tick_length, times.clock.last
    return part.fingerprint(columns), span


def _require_time_order(spans: Sequence[tuple[float, float] | None]) -> None:
    numbered = [(number, span) for number, span in enumerate(spans) if span is not None]
    for (earlier, (_, last)), (later, (first, _)) in pairwise(numbered):
        if first < last:
            raise ValueError(
                f"Partition {later} starts before partition {earlier} ends, but Expanding() needs partitions in "
                "time order. Sort the frame by time first, and persist or save it."
            )


def _encode_part(
    encode: Callable[..., Array],
    names: list[str],
    part: Part,
    fingerprint: str,
    job: Job,
    backend_name: str,
    *extra: Any,
) -> Any:
    if part.fingerprint(job.schema.read_columns) != fingerprint:
        raise ValueError(
            "A partition has other rows, or another order, than when it was fitted, so rows would meet their own "
            "targets. A shuffle, merge or random sample does this: persist X, or save it, before fit_transform."
        )
    block = encode(part, job, backend_name, *extra) if len(part) else np.empty((len(names), 0), job.settings.dtype)
    return job.schema.build(read_frame(part.rows["X"]), block, names)


def _encode_rows(
    encode_part: Callable[..., Any],
    arguments: list[str],
    names: Mapping[str, Any],
    fingerprints: list[str],
    job: Job,
    backend_name: str,
    X: Any,
    plan: folds.FoldPlan,
    folded: Fitted,
    *values: Any,
    partition_info: Any = None,
) -> Any:
    number, part = partition_info["number"], make_part(["X", *arguments], names, X, *values)
    return encode_part(part, fingerprints[number], job, backend_name, plan, number, folded)


def _transform(backend_name: str, X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X)
    return fitted.transform(frame, task_backend(backend_name, frame))


def _map(function: Callable[..., Any], X: Any, *arguments: Any, meta: Any) -> Any:
    """Unlike a frame made from delayed pieces, this can be assigned back to X by position."""
    return dd.map_partitions(function, X, *arguments, meta=meta, enforce_metadata=False, align_dataframes=False)


def _meta(X: Any, fitted: Fitted) -> Any:
    frame = read_frame(X._meta)
    fitted.schema.match(frame)
    return fitted.schema.build(frame, np.empty((len(fitted.names), 0), fitted.settings.dtype), fitted.names)
