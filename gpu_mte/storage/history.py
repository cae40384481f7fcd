"""What a state holds about time, as JSON and flat Arrow arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import Response
from gpu_mte.data.column import FLOAT, ValueType
from gpu_mte.encoding.history import History, TimedRows
from gpu_mte.encoding.reading.targets import Target, TargetSpec
from gpu_mte.encoding.reading.times import Clock, Times
from gpu_mte.encoding.time_settings import Span, TimeRule
from gpu_mte.storage.parameters import from_json, to_json


def span_to_json(span: Span | None) -> Any:
    return span and [span.length, span.is_duration]


def half_lives_from_json(saved: Mapping[str, Any]) -> tuple[Span, ...]:
    """Format 1 had one at most."""
    return tuple(Span(*span) for span in saved.get("half_lives", [saved.get("half_life")]) if span)


def rule_from_json(saved: Mapping[str, Any] | None) -> TimeRule | None:
    if saved is None:
        return None
    delay, refresh = (saved[name] and Span(*saved[name]) for name in ("delay", "refresh"))
    return TimeRule(delay, refresh, from_json(saved["time"]), from_json(saved["label_time"]))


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
        "type": [type.name, type.unit, type.zone],
        "start": history.start.last,
        "label_weights": history.label_weights,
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
    return History(rule, rows, tuple(saved["label_weights"]), start, tuple(saved["absent_strengths"]))


def codes_below(array: pa.Array, size: int, n_rows: int) -> Array:
    codes = array.cast(pa.int32()).to_numpy().reshape(n_rows)
    if codes.min() < 0 or codes.max() >= size:
        raise ValueError("a waiting row refers to a category or class that does not exist")
    return codes
