"""A fitted state as JSON and flat Arrow arrays. Every field is named here, so that the format cannot drift."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import Response
from gpu_mte.data.column import FLOAT, ValueType
from gpu_mte.data.vocabulary import SortedIntegers, Vocabulary, narrowed
from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.keys.base import Codebook, Key, as_key
from gpu_mte.encoding.keys.combined import Combinations, Cross
from gpu_mte.encoding.output import Layout, with_bin_details
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums, State, require_few_folds
from gpu_mte.encoding.targets import Target, TargetSpec, WeightScale
from gpu_mte.encoding.time_settings import Span, TimeRule
from gpu_mte.encoding.times import Clock, History, TimedRows, Times
from gpu_mte.storage.parameters import SavedNames, from_json, to_json

_SETTINGS: tuple[str, ...] = ("stats", "smooth", "prior", "target_type", "fixed_categories", "remainder", "dtype")
_SETTINGS += ("handle_unknown", "handle_missing")
_SCHEMA = ("names", "has_names", "side_columns", "kept", "library")
_TARGET = ("name", "type", "shift", "is_guess")


def state_to_parts(state: State) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    arrays, first_names = {}, dict[Vocabulary, str]()

    def put(name: str, vocabulary: Vocabulary) -> dict[str, Any]:
        name = first_names.setdefault(vocabulary, name)  # Crosses that begin alike share their first steps.
        arrays[name], type = pa.array(to_host(vocabulary.values)), vocabulary.type
        return {
            "array": name,
            "type": [type.name, type.unit, type.zone],
            "has_missing": vocabulary.has_missing,
        }

    def put_sums(prefix: str, sums: KeySums) -> None:
        if not np.array_equal(counts := to_host(sums.counts), to_host(sums.summaries[0].n)[:, 0, 0]):
            arrays[f"{prefix}/counts"] = pa.array(narrowed(counts))
        for name, part in {"recent": sums.recent, "idle": sums.idle, "waiting": sums.waiting}.items():
            if part is not None:
                arrays[f"{prefix}/{name}"] = pa.array(to_host(part).reshape(-1))
        for target, summary in enumerate(sums.summaries):
            for name, part in {
                "sums": summary.sums,
                **{kind.name: part for kind, part in summary.parts.items()},
            }.items():
                arrays[f"{prefix}/target{target}/{name}"] = pa.array(narrowed(to_host(part).reshape(-1)))

    schema, keys = state.schema, [list[Any]()]
    put_sums("key0", state.overall)
    for number, key in enumerate(schema.keys, 1):
        vocabularies = state.codebooks[key].steps if key.parts else [state.codebooks[key]]
        keys.append([put(f"key{number}/values{step}", vocabulary) for step, vocabulary in enumerate(vocabularies)])
        put_sums(f"key{number}", state.sums[key])
    clock, (history, waiting_arrays) = state.clock, history_to_parts(state.history) if state.history else (None, {})
    description = {
        "settings": _fields(state.settings, _SETTINGS),
        "min_count": state.settings.min_count,
        "starts_uniform": state.settings.starts_uniform,
        "names": _names(state),
        "half_lives": list(map(span_to_json, state.settings.half_lives)),
        "history": history,
        "clock": clock and [clock.kind, clock.last],
        "schema": _fields(schema, _SCHEMA) | {"columns": _given(schema.columns), "crosses": _given(schema.crosses)},
        "unwritten": to_json(schema.unwritten),
        "also_read": to_json(schema.also_read),
        "calibrations": to_json(list(schema.calibrations.items())),
        "targets": [
            _fields(spec, _TARGET)
            | {"classes": None if spec.classes is None else put(f"classes{number}", spec.classes)}
            for number, spec in enumerate(state.targets)
        ],
        "keys": keys,
        "n_rows": state.n_rows,
        "n_copies": state.n_copies,
        "folds": state.folds and put("folds", state.folds),
        "batch_ids": sorted(state.batch_ids),
        "weight_scale": state.weight_scale,
        "strengths": state.strengths
        and [[to_host(row)[0].tolist() for row in state.strengths[key]] for key in schema.keys],
    }
    return description, arrays | waiting_arrays


def state_from_parts(saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> State:
    """Compiled loops do not check bounds, so every length and every code is checked here."""

    def get(entry: Mapping[str, Any]) -> Vocabulary:
        values = arrays[entry["array"]]
        if values.null_count:
            raise ValueError("a vocabulary has gaps")
        is_strings = values.type in (pa.large_string(), pa.large_binary())
        return Vocabulary(
            ValueType(*entry["type"]), values if is_strings else values.to_numpy(False), entry["has_missing"]
        )

    steps: dict[str, Vocabulary] = {}

    def get_step(entry: Mapping[str, Any]) -> Vocabulary:
        if entry["array"] not in steps:
            step = get(entry)
            rises = bool((step.values[1:] > step.values[:-1]).all())
            steps[entry["array"]] = SortedIntegers(step.type, step.values) if rises else step
        return steps[entry["array"]]

    def numbers(name: str, *shape: int) -> Array:
        array = arrays[name]
        return (
            (array if pa.types.is_unsigned_integer(array.type) else array.cast(pa.float64())).to_numpy().reshape(shape)
        )

    names = saved.get("names")
    settings = Settings(
        **_restore(saved["settings"], _SETTINGS),
        half_lives=half_lives_from_json(saved),
        as_of=rule_from_json(saved.get("history")),
        min_count=saved.get("min_count"),
        starts_uniform=saved.get("starts_uniform", False),
        names=SavedNames(names) if isinstance(names, dict) else names,
    )
    schema = Schema(
        **_restore(saved["schema"], _SCHEMA),
        columns=tuple(map(as_key, from_json(saved["schema"]["columns"]))),
        crosses=tuple(Cross(*members) for members in from_json(saved["schema"]["crosses"])),
        unwritten=tuple(from_json(saved.get("unwritten", []))),
        also_read=tuple(from_json(saved.get("also_read", []))),
        keeps_all=settings.remainder == "keep",
        calibrations=dict(from_json(saved.get("calibrations", []))),
    )
    targets = [
        TargetSpec(**_restore(entry, _TARGET), classes=entry["classes"] and get(entry["classes"]))
        for entry in saved["targets"]
    ]
    history = history_from_parts(saved["history"], arrays, targets) if settings.as_of else None
    tracks, folds = settings.by_track(targets), saved.get("folds") and get(saved["folds"])
    require_few_folds(n_folds := len(folds) if folds else 1)

    def get_sums(prefix: str, size: int, overall: bool, is_packed: bool = False) -> KeySums:
        summaries = []
        for number, spec in enumerate(tracks):
            folder, accumulators = f"{prefix}/target{number}", settings.accumulators(spec.type, overall)
            parts = {
                kind: numbers(f"{folder}/{kind.name}", size, n_folds, kind.width(spec.type)) for kind in accumulators
            }
            summaries.append(Summary(numbers(f"{folder}/sums", size, n_folds, 1 + spec.width), parts))
        counts = numbers(f"{prefix}/counts", size) if f"{prefix}/counts" in arrays else summaries[0].n[:, 0, 0].copy()
        wanted = () if overall else settings.activity_read
        recent = numbers(f"{prefix}/recent", max(1, len(settings.half_lives)), size) if "recent" in wanted else None
        idle = numbers(f"{prefix}/idle", size) if "idle" in wanted else None
        waiting = codes_below(arrays[f"{prefix}/waiting"], size, len(history.rows)) if history and not overall else None
        sums = KeySums(counts, tuple(summaries), recent, idle, waiting)
        return sums.packed() if is_packed else sums.unpacked()

    codebooks: dict[Key, Codebook] = {}
    sums = {}
    for number, (key, entries) in enumerate(zip(schema.keys, saved["keys"][1:], strict=True), 1):
        if key.parts:
            codebooks[key] = _combinations(list(map(get_step, entries)), [codebooks[part].size for part in key.parts])
        else:
            (codebooks[key],) = map(get, entries)
        sums[key] = get_sums(f"key{number}", codebooks[key].size, overall=False, is_packed=bool(key.parts))
    clock = saved["clock"] and Clock(*saved["clock"])
    overall, strengths = get_sums("key0", 1, overall=True), saved.get("strengths")
    if strengths is not None:
        strengths = {
            key: tuple(
                np.array(row, dtype=float).reshape(1, spec.width) for row, spec in zip(rows, tracks, strict=True)
            )
            for key, rows in zip(schema.keys, strengths, strict=True)
        }
    scale = saved.get("weight_scale")  # Formats 1 and 2 have none, so their weights go on counting as they are.
    state = State(settings, schema, tuple(targets), codebooks, sums, overall, clock, saved.get("n_rows"), strengths)
    state = replace(state, folds=folds, batch_ids=frozenset(saved.get("batch_ids", ())))
    return replace(
        state, history=history, weight_scale=scale and WeightScale(*scale), n_copies=saved.get("n_copies", 0)
    )


def _combinations(steps: Sequence[Vocabulary], part_sizes: Sequence[int]) -> Combinations:
    left_sizes = [part_sizes[0], *(step.size for step in steps[:-1])]
    for step, left, right in zip(steps, left_sizes, part_sizes[1:], strict=True):
        if np.any((step.values < 0) | (step.values >= left * right)):
            raise ValueError("a combination refers to a category that does not exist")
    return Combinations(tuple(steps), tuple(part_sizes[1:]))


def saved_bytes(state: State) -> dict[Key, int]:
    """Of each key's arrays. One that several share counts for the first."""
    by_folder = Counter[str]()
    for name, array in state_to_parts(state)[1].items():
        by_folder[name.partition("/")[0]] += array.nbytes
    return {key: by_folder[f"key{number}"] for number, key in enumerate(state.schema.keys, 1)}


def _names(state: State) -> Any:
    """A function cannot be saved, but the names that it gave can."""
    rule = state.settings.names
    labels = with_bin_details(state.schema, state.settings, state.schema.labels)
    defaults = Layout.of(state.schema, state.settings, state.targets).names(labels)
    return {default: rule(default) for default in defaults} if callable(rule) else rule


def _given(keys: Sequence[Key]) -> Any:
    return to_json(tuple(key.given for key in keys))


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: to_json(getattr(value, name)) for name in names}


def _restore(saved: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: from_json(saved[name]) for name in names}


def span_to_json(span: Span | None) -> Any:
    return span and [span.length, span.is_duration]


def half_lives_from_json(saved: Mapping[str, Any]) -> tuple[Span, ...]:
    """Format 1 had one at most."""
    return tuple(Span(*span) for span in saved.get("half_lives", [saved.get("half_life")]) if span)


def rule_from_json(saved: Mapping[str, Any] | None) -> TimeRule | None:
    if saved is None:
        return None
    delay, refresh = (saved[name] and Span(*saved[name]) for name in ("delay", "refresh"))
    earlier = saved.get("earlier", "latest")  # What formats 1 and 2 did.
    return TimeRule(delay, refresh, from_json(saved["time"]), from_json(saved["label_time"]), earlier)


def history_to_parts(history: History) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    rule, rows, type = history.rule, history.rows, history.rows.times.type
    arrays = {"times": rows.times.ticks, "label_times": rows.times.label_ticks, "weights": rows.weights}
    for number, target in enumerate(rows.targets):
        own = {"values": target.response.values, "weights": target.response.weights, "classes": target.strata}
        arrays |= {f"target{number}/{name}": part for name, part in own.items()}
    description = {
        "delay": span_to_json(rule.delay),
        "refresh": span_to_json(rule.refresh),
        "time": to_json(rule.time),
        "label_time": to_json(rule.label_time),
        "earlier": rule.earlier,
        "type": [type.name, type.unit, type.zone],
        "start": history.start.last,
        "label_weights": history.label_weights,
        "label_counts": history.label_counts,
        "newest_labels": [None if last == -math.inf else last for last in history.newest_labels],
        "absent_strengths": history.absent_strengths,
    }
    return description, {
        f"waiting/{name}": pa.array(to_host(part)) for name, part in arrays.items() if part is not None
    }


def history_from_parts(
    saved: Mapping[str, Any], arrays: Mapping[str, pa.Array], specs: Sequence[TargetSpec]
) -> History:
    rule, type, n_rows = rule_from_json(saved), ValueType(*saved["type"]), len(arrays["waiting/times"])
    if rule is None or not n_rows or len(saved["label_weights"]) != len(specs):
        raise ValueError("the history is incomplete")

    def get(name: str, dtype: str) -> Array:
        array = arrays.get(f"waiting/{name}")
        return None if array is None else array.cast(dtype).to_numpy().reshape(n_rows)

    def get_target(folder: str, spec: TargetSpec) -> Target:
        n_classes = spec.width if spec.type == "multiclass" else 0
        values = (
            codes_below(arrays[f"waiting/{folder}/values"], n_classes, n_rows)
            if n_classes
            else get(f"{folder}/values", "float64")
        )
        strata = (
            None
            if spec.classes is None
            else codes_below(arrays[f"waiting/{folder}/classes"], len(spec.classes) + 1, n_rows)
        )
        return Target(spec, Response(values, get(f"{folder}/weights", "float64"), n_classes), strata)

    dtype = "float64" if type == FLOAT else "int64"
    times = Times(rule.time, type, get("times", dtype), get("label_times", dtype))
    targets = tuple(get_target(f"target{number}", spec) for number, spec in enumerate(specs))
    rows, start = TimedRows(times, get("weights", "float64"), targets), Clock(type.kind, saved["start"])
    newest = tuple(-math.inf if last is None else last for last in saved.get("newest_labels", ()))
    counts = tuple(map(tuple, saved.get("label_counts", ())))
    return History(rule, rows, tuple(saved["label_weights"]), start, tuple(saved["absent_strengths"]), newest, counts)


def codes_below(array: pa.Array, size: int, n_rows: int) -> Array:
    codes = array.cast(pa.int32()).to_numpy().reshape(n_rows)
    if codes.min() < 0 or codes.max() >= size:
        raise ValueError("a waiting row refers to a category or class that does not exist")
    return codes
