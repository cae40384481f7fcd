"""A fitted state as JSON and flat Arrow arrays. Every field is named here, so that the format cannot drift."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.protocol import FIRST
from gpu_mte.data.column import ValueType
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.crosses import Cross
from gpu_mte.encoding.schema import ALL_ROWS, Key, Schema
from gpu_mte.encoding.settings import Settings, Span
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.encoding.summary import Summary
from gpu_mte.encoding.targets import TargetSpec
from gpu_mte.encoding.timeline import Clock
from gpu_mte.storage.parameters import from_json, to_json

_SETTINGS: tuple[str, ...] = ("stats", "smooth", "prior", "target_type", "fixed_categories", "remainder", "dtype")
_SETTINGS += ("handle_unknown", "handle_missing")
_SCHEMA = ("names", "has_names", "side_columns", "columns", "crosses", "kept", "library")
_TARGET = ("name", "type", "shift", "is_guess")
_SUMMARY = ("sums", "spread", "quantiles")


def state_to_parts(state: State) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    arrays = {}

    def put(name: str, vocabulary: Vocabulary) -> dict[str, Any]:
        arrays[name], type = pa.array(to_host(vocabulary.values)), vocabulary.type
        return {
            "array": name,
            "type": [type.name, type.unit, type.zone],
            "has_missing": vocabulary.has_missing,
        }

    keys = []
    for number, key in enumerate(_keys(state.schema)):
        vocabularies = [state.vocabularies[key[0]]] if len(key) == 1 else state.crosses[key].steps if key else []
        keys.append([put(f"key{number}/values{step}", vocabulary) for step, vocabulary in enumerate(vocabularies)])
        arrays[f"key{number}/counts"] = pa.array(to_host(state.sums[key].counts))
        for target, summary in enumerate(state.sums[key].summaries):
            for part in _SUMMARY:
                if (values := getattr(summary, part)) is not None:
                    arrays[f"key{number}/target{target}/{part}"] = pa.array(to_host(values).reshape(-1))
    half_life, clock = state.settings.half_life, state.clock
    description = {
        "settings": _fields(state.settings, _SETTINGS),
        "half_life": half_life and [half_life.length, half_life.is_duration],
        "clock": clock and [clock.kind, clock.last],
        "schema": _fields(state.schema, _SCHEMA),
        "targets": [
            _fields(spec, _TARGET)
            | {"classes": None if spec.classes is None else put(f"classes{number}", spec.classes)}
            for number, spec in enumerate(state.targets)
        ],
        "keys": keys,
    }
    return description, arrays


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

    def floats(name: str, *shape: int) -> Array:
        return arrays[name].cast(pa.float64()).to_numpy().reshape(shape)

    settings = Settings(
        **_restore(saved["settings"], _SETTINGS), half_life=saved["half_life"] and Span(*saved["half_life"])
    )
    schema = Schema(**_restore(saved["schema"], _SCHEMA))
    targets = [
        TargetSpec(**_restore(entry, _TARGET), classes=entry["classes"] and get(entry["classes"]))
        for entry in saved["targets"]
    ]
    vocabularies, crosses, sums = {}, {}, {}
    for number, (key, entries) in enumerate(zip(_keys(schema), saved["keys"], strict=True)):
        steps = tuple(map(get, entries))
        if len(key) == 1:
            (vocabularies[key[0]],) = steps
        elif key:
            crosses[key] = _checked_cross(steps, [vocabularies[name].size for name in key])
        size, summaries = steps[-1].size if key else 1, []
        for target, spec in enumerate(targets):
            prefix = f"key{number}/target{target}"
            has_spread = spec.type == "continuous" and (not key or settings.needs_spread)
            widths = (1 + spec.width, int(has_spread), len(settings.quantiles))
            parts = zip(_SUMMARY, widths, strict=True)
            summaries.append(
                Summary(*(floats(f"{prefix}/{part}", size, 1, width) if width else None for part, width in parts))
            )
        sums[key] = KeySums(floats(f"key{number}/counts", size), tuple(summaries))
    return State(
        settings,
        schema,
        tuple(targets),
        vocabularies,
        crosses,
        sums,
        saved["clock"] and Clock(*saved["clock"]),
    )


def _keys(schema: Schema) -> list[Key]:
    return [ALL_ROWS, *((name,) for name in schema.read_columns), *schema.crosses]


def _fields(value: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: to_json(getattr(value, name)) for name in names}


def _restore(saved: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: from_json(saved[name]) for name in names}


def _checked_cross(steps: tuple[Vocabulary, ...], sizes: list[int]) -> Cross:
    left_sizes = [sizes[0], *(FIRST + len(step) for step in steps[:-1])]
    for step, left, right in zip(steps, left_sizes, sizes[1:], strict=True):
        if np.any((step.values < 0) | (step.values >= left * right)):
            raise ValueError("a cross refers to a category that does not exist")
    return Cross(steps, tuple(sizes[1:]))
