"""A fitted state as JSON and flat Arrow arrays. Every field is named here, so that the format cannot drift."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values, to_host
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
    arrays, first_names = _sums_to_arrays("key0", state.overall), dict[Vocabulary, str]()

    def put(name: str, vocabulary: Vocabulary) -> dict[str, Any]:
        name = first_names.setdefault(vocabulary, name)  # Crosses that begin alike share their first steps.
        arrays[name] = vocabulary.values
        return {"array": name, "type": astuple(vocabulary.type), "has_missing": vocabulary.has_missing}

    schema, settings, strengths, keys = state.schema, state.settings, state.strengths, [list[Any]()]
    for number, key in enumerate(schema.keys, 1):
        vocabularies = state.codebooks[key].steps if key.parts else [state.codebooks[key]]
        keys.append([put(f"key{number}/values{step}", vocabulary) for step, vocabulary in enumerate(vocabularies)])
        arrays |= _sums_to_arrays(f"key{number}", state.sums[key])
    given = {name: to_json(tuple(key.given for key in getattr(schema, name))) for name in ("columns", "crosses")}
    description = {
        "settings": _fields(settings, _SETTINGS),
        **_fields(settings, ("min_count", "starts_uniform")),
        "names": _given_names(state) if callable(settings.names) else settings.names,
        "half_lives": list(map(astuple, settings.half_lives)),
        "history": state.history and _history_to_json(state.history, arrays),
        "clock": state.clock and astuple(state.clock),
        "schema": _fields(schema, _SCHEMA) | given,
        **_fields(schema, ("unwritten", "also_read")),
        "calibrations": to_json(list(schema.calibrations.items())),
        "targets": [
            _fields(spec, _TARGET) | {"classes": None if spec.classes is None else put(f"classes{at}", spec.classes)}
            for at, spec in enumerate(state.targets)
        ],
        "keys": keys,
        **_fields(state, ("n_rows", "n_copies")),
        "folds": state.folds and put("folds", state.folds),
        "batch_ids": sorted(state.batch_ids),
        "weight_scale": state.weight_scale,
        "strengths": strengths and [[to_host(row)[0].tolist() for row in strengths[key]] for key in schema.keys],
    }
    return description, {name: pa.array(to_host(values)) for name, values in arrays.items() if values is not None}


def saved_bytes(state: State) -> dict[Key, int]:
    """Of each key's arrays. One that several share counts for the first."""
    by_folder = Counter[str]()
    for name, array in state_to_parts(state)[1].items():
        by_folder[name.partition("/")[0]] += array.nbytes
    return {key: by_folder[f"key{number}"] for number, key in enumerate(state.schema.keys, 1)}


def _sums_to_arrays(folder: str, sums: KeySums) -> dict[str, Values]:
    sums = sums.map(to_host)
    arrays = {"recent": sums.recent, "idle": sums.idle, "waiting": sums.waiting}
    if not np.array_equal(sums.counts, sums.summaries[0].n[:, 0, 0]):
        arrays["counts"] = narrowed(sums.counts)
    for track, summary in enumerate(sums.summaries):
        arrays[f"target{track}/sums"] = narrowed(summary.sums)
        arrays |= {f"target{track}/{kind.name}": narrowed(part) for kind, part in summary.parts.items()}
    return {f"{folder}/{name}": part.reshape(-1) for name, part in arrays.items() if part is not None}


def _history_to_json(history: History, arrays: dict[str, Values]) -> dict[str, Any]:
    """Its rows are added to `arrays`."""
    rule, rows = history.rule, history.rows
    own = {"times": rows.times.ticks, "label_times": rows.times.label_ticks, "weights": rows.weights}
    for number, target in enumerate(rows.targets):
        parts = {"values": target.response.values, "weights": target.response.weights, "classes": target.strata}
        own |= {f"target{number}/{name}": part for name, part in parts.items()}
    arrays |= {f"waiting/{name}": part for name, part in own.items()}
    return _fields(rule, ("time", "label_time", "earlier")) | {
        "delay": rule.delay and astuple(rule.delay),
        "refresh": rule.refresh and astuple(rule.refresh),
        "type": astuple(rows.times.type),
        "start": history.start.last,
        "label_weights": history.label_weights,
        "label_counts": history.label_counts,
        "newest_labels": [None if last == -math.inf else last for last in history.newest_labels],
        "absent_strengths": history.absent_strengths,
    }


def _given_names(state: State) -> dict[str, str]:
    """A function cannot be saved, but the names that it gave can."""
    labels = with_bin_details(state.schema, state.settings, state.schema.labels)
    defaults = Layout.of(state.schema, state.settings, state.targets).names(labels)
    return {default: state.settings.names(default) for default in defaults}


def _fields(value: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: to_json(getattr(value, name)) for name in names}


def state_from_parts(saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> State:
    """Compiled loops do not check bounds, so every length and every code is checked here."""
    targets = tuple(
        TargetSpec(**_restore(entry, _TARGET), classes=entry["classes"] and _vocabulary(entry["classes"], arrays))
        for entry in saved["targets"]
    )
    history, names = saved.get("history") and _history(saved["history"], arrays, targets), saved.get("names")
    settings = Settings(
        **_restore(saved["settings"], _SETTINGS),
        half_lives=tuple(Span(*span) for span in saved.get("half_lives", [saved.get("half_life")]) if span),
        as_of=history.rule if history else None,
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
    tracks, folds = settings.by_track(targets), saved.get("folds") and _vocabulary(saved["folds"], arrays)
    require_few_folds(n_folds := len(folds) if folds else 1)

    def get_sums(folder: str, size: int, overall: bool) -> KeySums:
        def get(name: str, *shape: int) -> Array:
            array = arrays[f"{folder}/{name}"]
            return (array if pa.types.is_unsigned_integer(array.type) else array.cast("f8")).to_numpy().reshape(shape)

        summaries = []
        for track, spec in enumerate(tracks):
            kinds = settings.accumulators(spec.type, overall)
            parts = {kind: get(f"target{track}/{kind.name}", size, n_folds, kind.width(spec.type)) for kind in kinds}
            summaries.append(Summary(get(f"target{track}/sums", size, n_folds, 1 + spec.width), parts))
        counts = get("counts", size) if f"{folder}/counts" in arrays else summaries[0].n[:, 0, 0].copy()
        if overall:
            return KeySums(counts, tuple(summaries))
        recent = get("recent", max(1, len(settings.half_lives)), size) if "recent" in settings.activity_read else None
        idle = get("idle", size) if "idle" in settings.activity_read else None
        waiting = history and arrays[f"{folder}/waiting"].cast("int32").to_numpy().reshape(len(history.rows))
        if history:
            _require_below(size, waiting)
        return KeySums(counts, tuple(summaries), recent, idle, waiting)

    codebooks, sums, steps = dict[Key, Codebook](), {}, dict[str, Vocabulary]()
    for number, (key, entries) in enumerate(zip(schema.keys, saved["keys"][1:], strict=True), 1):
        if key.parts:
            steps |= {entry["array"]: _step(entry, arrays) for entry in entries if entry["array"] not in steps}
            sizes = [codebooks[part].size for part in key.parts]
            codebooks[key] = _combinations([steps[entry["array"]] for entry in entries], sizes)
        else:
            (codebooks[key],) = (_vocabulary(entry, arrays) for entry in entries)
        own = get_sums(f"key{number}", codebooks[key].size, overall=False)
        sums[key] = own.packed() if key.parts else own.unpacked()
    strengths = saved.get("strengths") and {
        key: tuple(np.array(row, dtype=float).reshape(1, spec.width) for row, spec in zip(rows, tracks, strict=True))
        for key, rows in zip(schema.keys, saved["strengths"], strict=True)
    }
    overall, clock = get_sums("key0", 1, overall=True).unpacked(), saved["clock"] and Clock(*saved["clock"])
    scale = saved.get("weight_scale") and WeightScale(*saved["weight_scale"])
    state = State(settings, schema, targets, codebooks, sums, overall, clock, saved.get("n_rows"), strengths, history)
    batch_ids, n_copies = frozenset(saved.get("batch_ids", ())), saved.get("n_copies", 0)
    return replace(state, weight_scale=scale, n_copies=n_copies, folds=folds, batch_ids=batch_ids)


def _restore(saved: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: from_json(saved[name]) for name in names}


def _vocabulary(entry: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Vocabulary:
    values = arrays[entry["array"]]
    if values.null_count:
        raise ValueError("a vocabulary has gaps")
    is_strings = values.type in (pa.large_string(), pa.large_binary())
    return Vocabulary(ValueType(*entry["type"]), values if is_strings else values.to_numpy(False), entry["has_missing"])


def _step(entry: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> Vocabulary:
    step = _vocabulary(entry, arrays)
    return SortedIntegers(step.type, step.values) if (step.values[1:] > step.values[:-1]).all() else step


def _combinations(steps: Sequence[Vocabulary], part_sizes: Sequence[int]) -> Combinations:
    left_sizes = [part_sizes[0], *(step.size for step in steps[:-1])]
    for step, left, right in zip(steps, left_sizes, part_sizes[1:], strict=True):
        _require_below(left * right, step.values)
    return Combinations(tuple(steps), tuple(part_sizes[1:]))


def _history(saved: Mapping[str, Any], arrays: Mapping[str, pa.Array], specs: Sequence[TargetSpec]) -> History:
    n_rows, type = len(arrays["waiting/times"]), ValueType(*saved["type"])
    if not n_rows or len(saved["label_weights"]) != len(specs):
        raise ValueError("the history is incomplete")

    def get(name: str, dtype: str = "float64") -> Array:
        array = arrays.get(f"waiting/{name}")
        return None if array is None else array.cast(dtype).to_numpy().reshape(n_rows)

    targets = []
    for number, spec in enumerate(specs):
        folder, n_classes = f"target{number}", spec.width if spec.type == "multiclass" else 0
        values, strata = get(f"{folder}/values", "int32" if n_classes else "float64"), get(f"{folder}/classes", "int32")
        if n_classes:
            _require_below(n_classes, values)
        if spec.classes is not None:
            _require_below(len(spec.classes) + 1, strata)
        targets.append(Target(spec, Response(values, get(f"{folder}/weights"), n_classes), strata))
    delay, refresh = (saved[name] and Span(*saved[name]) for name in ("delay", "refresh"))
    rule = TimeRule(delay, refresh, **_restore(saved, ("time", "label_time")), earlier=saved.get("earlier", "latest"))
    dtype = "float64" if type == FLOAT else "int64"
    times = Times(rule.time, type, get("times", dtype), get("label_times", dtype))
    rows, start = TimedRows(times, get("weights"), tuple(targets)), Clock(type.kind, saved["start"])
    newest = tuple(-math.inf if last is None else last for last in saved.get("newest_labels", ()))
    counts = tuple(map(tuple, saved.get("label_counts", ())))
    return History(rule, rows, tuple(saved["label_weights"]), start, tuple(saved["absent_strengths"]), newest, counts)


def _require_below(size: int, codes: Array) -> None:
    if len(codes) and (codes.min() < 0 or int(codes.max()) >= size):
        raise ValueError("a code refers to a category or class that does not exist")
