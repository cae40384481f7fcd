"""The encoder's parameters, and column names, as JSON."""

import datetime as dt
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn import model_selection

from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import ColumnKey, Key
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.encoding.keys.within import Within
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.time_settings import Expanding, check_span
from gpu_mte.errors import quote, warn
from gpu_mte.runtimes.fitted import Fitted

_KEY_CLASSES: dict[str, Any] = {cls.kind: cls for cls in (ColumnKey, Cross, Bins, DatePart, Within, Words)}
_SPLITTERS = ("KFold", "StratifiedKFold", "GroupKFold", "StratifiedGroupKFold", "LeaveOneOut", "LeaveOneGroupOut")


@dataclass(frozen=True)
class UnsavedSplits:
    """Stands for a `cv` that was code or row numbers. Only `fit_transform` needs one."""

    def split(self, *data: Any) -> Any:
        raise ValueError("This encoder's cv was not saved with it. Give it one again with set_params(cv=...).")


@dataclass(frozen=True, eq=False)
class SavedNames:
    """Stands for a `names` that was code, by the names that it had given."""

    given: Mapping[str, str] = field(repr=False)

    def __call__(self, default: str) -> str:
        if default not in self.given:
            warn(f"This encoder's names function was not saved with it, so the new column {default!r} keeps its name.")
        return self.given.get(default, default)


def to_json(value: Any) -> Any:
    """JSON has no tuples or keys, so those are tagged."""
    if isinstance(value, Key):
        return {"key": value.kind, "arguments": [to_json(argument) for argument in value.arguments]}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return {"tuple": [to_json(item) for item in value]}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [to_json(item) for item in value]
    raise TypeError(
        f"Cannot save the name {quote(value)}. Name columns and targets with text, numbers or tuples of those."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, dict) and "key" in value:
        return _KEY_CLASSES[value["key"]](*from_json(value["arguments"]))
    if isinstance(value, dict):
        return tuple(map(from_json, value["tuple"]))
    return list(map(from_json, value)) if isinstance(value, list) else value


def params_to_json(params: Mapping[str, Any], fitted: Fitted) -> dict[str, Any]:
    special = {
        "cv": _cv_to_json(params["cv"]),
        "dtype": np.dtype(params["dtype"]).name,
        "random_state": _seed_to_json(params["random_state"]),
        "categories": None,  # The vocabularies hold them.
        "backend": "auto" if params["backend"] in ("cupy", "cudf") else params["backend"],
    }
    if callable(params.get("columns")):
        special["columns"] = to_json([key.given for key in fitted.schema.columns])
    if callable(params.get("names")):
        special["names"] = None  # The settings hold what it gave.
    return {name: special[name] if name in special else to_json(value) for name, value in params.items()}


def params_from_json(saved: Mapping[str, Any], fitted: Fitted) -> dict[str, Any]:
    params = {name: _cv_from_json(value) if name == "cv" else from_json(value) for name, value in saved.items()}
    if callable(fitted.settings.names):
        params["names"] = fitted.settings.names
    if "categories" in params:
        params["categories"] = listed_categories(fitted) if fitted.settings.fixed_categories else "auto"
    return params


def listed_categories(fitted: Fitted) -> list[Any]:
    """The `categories` parameter that gives these vocabularies."""
    return [_categories(fitted.state.codebooks[key]) for key in fitted.schema.plain_keys]


def _categories(vocabulary: Vocabulary) -> Any:
    """Intervals, periods and UUIDs are kept as text, which needs its type to match them."""
    values = [*vocabulary.to_numpy(), *[None] * vocabulary.has_missing]
    is_spelled = vocabulary.type.name in ("interval", "period", "uuid")
    return replace(read_column(values, ""), type=vocabulary.type) if is_spelled else values


def _seed_to_json(random_state: Any) -> int | None:
    return int(random_state) if isinstance(random_state, int | np.integer) else None


def _cv_to_json(cv: Any) -> Any:
    """None stands for one that cannot be saved."""
    if cv is None:
        return {"in_sample": True}
    if isinstance(cv, int | np.integer):
        return int(cv)
    if isinstance(cv, Expanding):
        return {
            "expanding": [_span_to_json(cv.delay, "delay"), _span_to_json(cv.half_life, "half_life")],
            "columns": to_json([cv.time, cv.label_time]),
            "refresh": _span_to_json(cv.refresh, "refresh"),
            "earlier": cv.earlier,
        }
    name = type(cv).__name__
    if name in _SPLITTERS and type(cv) is getattr(model_selection, name):
        arguments = {key: to_json(getattr(cv, key)) for key in ("n_splits", "shuffle") if hasattr(cv, key)}
        if hasattr(cv, "random_state"):
            arguments["random_state"] = _seed_to_json(cv.random_state)
        return {"splitter": name, "arguments": arguments}
    return None


def _cv_from_json(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return UnsavedSplits() if saved is None else saved
    if "in_sample" in saved:
        return None
    if "expanding" in saved:
        time, label_time = from_json(saved.get("columns", [None, None]))
        delay, half_life, refresh = map(_span_from_json, [*saved["expanding"], saved.get("refresh")])
        earlier = saved.get("earlier", "error" if time is None else "latest")  # What formats 1 and 2 did.
        return Expanding(delay, half_life, time=time, label_time=label_time, refresh=refresh, earlier=earlier)
    return getattr(model_selection, _SPLITTERS[_SPLITTERS.index(saved["splitter"])])(**saved["arguments"])


def _span_to_json(value: Any, name: str) -> Any:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_span_to_json(item, name) for item in value]
    span = check_span(value, name)
    return None if span is None else {"nanoseconds": span.length} if span.is_duration else span.length


def _span_from_json(saved: Any) -> Any:
    if isinstance(saved, list):
        return list(map(_span_from_json, saved))
    if not isinstance(saved, dict):
        return saved
    microseconds, rest = divmod(saved["nanoseconds"], 1000)
    return np.timedelta64(saved["nanoseconds"], "ns") if rest else dt.timedelta(microseconds=microseconds)
