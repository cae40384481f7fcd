"""The encoder's parameters, checked once and frozen."""

import datetime as dt
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpu_mte.backends import BACKENDS
from gpu_mte.encoding.accumulators.spread import SPREAD
from gpu_mte.encoding.accumulators.summary import Accumulator
from gpu_mte.encoding.statistics.base import DerivedStatistic, Statistic
from gpu_mte.encoding.statistics.registry import REGISTERED, find_statistic

TARGET_TYPES = ("auto", "binary", "multiclass", "continuous")


@dataclass(frozen=True)
class Expanding:
    """A `cv` that encodes each training row from earlier rows only.

    "Earlier" follows `time` if that is passed to `fit_transform`, row order if `shuffle=False`,
    and otherwise a seeded random order.

    Parameters
    ----------
    delay : number or duration, optional
        How long a target takes to become known. A row at time t uses rows up to `t - delay`.
    half_life : number or duration, optional
        The age at which a row counts half.

    Both are numbers for numeric times or row order. For datetimes they are a `timedelta`, a
    `numpy.timedelta64` or text that pandas reads, such as "7D".
    """

    delay: Any = None
    half_life: Any = None


@dataclass(frozen=True)
class Span:
    """A length of time: nanoseconds if `is_duration`, else a plain number."""

    length: float
    is_duration: bool


@dataclass(frozen=True)
class Settings:
    """Whatever gives a fitted state its meaning. States merge only if these are equal."""

    stats: tuple[str, ...]
    smooth: float | str
    prior: tuple[float, ...] | None
    target_type: tuple[str, ...]
    fixed_categories: bool
    handle_unknown: str
    handle_missing: str
    remainder: str
    dtype: str
    half_life: Span | None
    min_count: float | None = None
    names: Any = field(default=None, compare=False)

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return _statistics(self.stats)

    def accumulators(self, target_type: str, overall: bool = False) -> tuple[Accumulator, ...]:
        """What a key keeps besides its sums. All rows together, `overall`, keep their spread for the strength."""
        sources = [stat.source if isinstance(stat, DerivedStatistic) else stat for stat in self.statistics]
        wanted = [accumulator for stat in sources for accumulator in stat.accumulators]
        if overall or self.smooth == "auto":
            wanted.insert(0, SPREAD)
        return tuple(accumulator for accumulator in dict.fromkeys(wanted) if accumulator.width(target_type))

    def differences(self, other: "Settings") -> list[str]:
        names = [item.name for item in fields(self) if item.compare]
        return [name.removeprefix("fixed_") for name in names if getattr(self, name) != getattr(other, name)]


@dataclass(frozen=True)
class TrainingOptions:
    """The parameters that matter only while training rows are encoded."""

    cv: Any
    shuffle: bool
    seed: int
    noise: float
    delay: Span | None


@cache
def _statistics(names: tuple[str, ...]) -> tuple[Statistic, ...]:
    return tuple(filter(None, (find_statistic(name, names) for name in names)))


def check_parameters(params: Mapping[str, Any]) -> tuple[Settings, TrainingOptions]:
    """Settings from `get_params()`, or an error that names the bad parameter."""
    cv, smooth, categories = params["cv"], params["smooth"], params["categories"]
    _choose(params, "backend", "auto", *BACKENDS)
    _require(isinstance(params["shuffle"], bool | np.bool_), "shuffle", "True or False", params["shuffle"])
    _require(_is_amount(params["noise"]), "noise", "a finite number >= 0", params["noise"])
    is_rule = isinstance(smooth, str) and smooth in ("auto", "bayes")
    _require(is_rule or _is_amount(smooth), "smooth", "a finite number >= 0, 'auto' or 'bayes'", smooth)
    is_fixed = isinstance(categories, list | tuple | np.ndarray)
    is_auto = isinstance(categories, str) and categories == "auto"
    _require(is_fixed or is_auto, "categories", "'auto' or a list with the values of each column", categories)
    is_splits = not isinstance(cv, str | type) and (hasattr(cv, "split") or hasattr(cv, "__iter__"))
    _require(
        is_splits or isinstance(cv, Expanding) or (_is_whole(cv) and cv >= 2),
        "cv",
        "a fold count of 2 or more, a splitter, (train, test) pairs or Expanding()",
        cv,
    )
    expanding = cv if isinstance(cv, Expanding) else Expanding()
    target_types = _as_tuple(params["target_type"])
    is_known = bool(target_types) and all(isinstance(type, str) and type in TARGET_TYPES for type in target_types)
    _require(
        is_known,
        "target_type",
        f"one of {TARGET_TYPES}, or a list with one per target",
        params["target_type"],
    )
    settings = Settings(
        stats=_check_stats(params["stats"]),
        smooth=smooth if is_rule else float(smooth),
        prior=_check_prior(params["prior"]),
        target_type=target_types,
        fixed_categories=is_fixed,
        handle_unknown=_choose(params, "handle_unknown", "prior", "nan", "error"),
        handle_missing=_choose(params, "handle_missing", "category", "prior", "nan", "error"),
        remainder=_choose(params, "remainder", "drop", "passthrough", "keep"),
        dtype=_check_dtype(params["dtype"]),
        half_life=check_span(expanding.half_life, "half_life"),
        min_count=check_min_count(params.get("min_count")),
        names=_check_names(params.get("names")),
    )
    if settings.half_life is not None:
        _require(settings.half_life.length > 0, "half_life", "above zero", expanding.half_life)
    delay = check_span(expanding.delay, "delay")
    seed = _seed(params["random_state"])
    return settings, TrainingOptions(cv, bool(params["shuffle"]), seed, float(params["noise"]), delay)


def _require(condition: bool, name: str, expected: str, got: Any) -> None:
    if not condition:
        raise ValueError(f"{name} must be {expected}, got {got!r}.")


def _choose(params: Mapping[str, Any], name: str, *options: str) -> str:
    _require(isinstance(params[name], str) and params[name] in options, name, f"one of {options}", params[name])
    return str(params[name])


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool | np.timedelta64)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64) and math.isfinite(value)


def _is_amount(value: Any) -> bool:
    return _is_finite(value) and bool(value >= 0)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else (value,)


def _check_stats(stats: Any) -> tuple[str, ...]:
    names = _as_tuple(stats)
    is_known = all(isinstance(name, str) for name in names) and len(_statistics(names)) == len(names)
    expected = f"one or a list of {', '.join(REGISTERED)} or a quantile such as 'q0.9', without repeats"
    _require(is_known and 0 < len(names) == len(set(names)), "stats", expected, stats)
    return names


def _check_prior(prior: Any) -> tuple[float, ...] | None:
    if prior is None:
        return None
    values = _as_tuple(prior)
    expected = "None, a finite number, or a list with one for each class or target"
    _require(bool(values) and all(map(_is_finite, values)), "prior", expected, prior)
    return tuple(map(float, values))


def check_min_count(min_count: Any) -> float | None:
    _require(min_count is None or _is_amount(min_count), "min_count", "None or a number of rows >= 0", min_count)
    return float(min_count) if min_count else None


def _check_names(names: Any) -> Any:
    is_valid = names is None or callable(names) or (isinstance(names, str) and names == "safe")
    _require(is_valid, "names", "None, 'safe' or a function that makes a name from the default one", names)
    return names


def _check_dtype(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    _require(name in ("float32", "float64"), "dtype", "'float64' or 'float32'", dtype)
    return str(name)


def check_span(value: Any, name: str) -> Span | None:
    if value is None:
        return None
    if _is_amount(value):
        return Span(int(value) if _is_whole(value) else float(value), is_duration=False)
    expected = "a number or a fixed duration, not negative"
    duration = value
    if isinstance(value, str):
        import pandas as pd

        # pandas would read a bare "7" as nanoseconds.
        duration = pd.to_timedelta(value, errors="coerce") if re.search("[a-zA-Z:]", value) else None
    _require(isinstance(duration, dt.timedelta | np.timedelta64), name, expected, value)
    duration = duration.to_numpy() if hasattr(duration, "to_numpy") else np.timedelta64(duration)
    unit, step = np.datetime_data(duration.dtype)
    _require(unit not in ("Y", "M", "generic") and int(duration.astype("int64")) >= 0, name, expected, value)
    tick = int(np.timedelta64(step, unit) / np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    return Span(int(duration.astype("int64")) * tick, is_duration=True)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    is_valid = random_state is None or isinstance(random_state, np.random.Generator)
    is_valid = is_valid or (_is_whole(random_state) and random_state >= 0)
    _require(is_valid, "random_state", "None, an integer >= 0 or a NumPy generator", random_state)
    return int(np.random.default_rng(random_state).integers(2**31))
