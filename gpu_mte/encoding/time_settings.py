"""`Expanding`, and its arguments once they are checked."""

import datetime as dt
import re
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from gpu_mte.limits import as_tuple, is_amount, is_whole, require, require_option

_UNITS = {"D": 86_400 * 10**9, "h": 3600 * 10**9, "min": 60 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

Length = float | str | dt.timedelta | np.timedelta64


@dataclass(frozen=True)
class Expanding:
    """A `cv` that encodes each row from earlier rows only.

    "Earlier" follows the column `time`, or else the `time` passed to `fit_transform`, or else row order if
    `shuffle=False`, and otherwise a seeded random order.

    Parameters
    ----------
    delay : number or duration, optional
        How long a target takes to become known. A row at time t uses the targets of rows up to `t - delay`.
    half_life : number or duration, or a list of them, optional
        The age at which a row counts half. A list gives a column for each, in every statistic that fades.
    time : name of a column of X, optional
        `transform` and `transform_one` then need this column too, and encode each row as of its own time,
        exactly as `fit_transform` would.
    label_time : name of a column of X, optional
        When each row's target became known.
    refresh : number or duration, optional
        How often the served table is rebuilt. A row then knows only what was known at the last multiple of
        this, counted from zero or from the Unix epoch.
    earlier : "error" or "latest", default "error"
        What a served row from before `as_of_` gets. The sums hold its future, so it is refused. "latest" encodes
        it as of `as_of_`, for traffic that arrives a little late.

    Lengths are numbers for numeric times or row order. For datetimes they are a `timedelta`, a
    `numpy.timedelta64` or text that pandas reads, such as "7D".
    """

    delay: Length | None = None
    half_life: Length | Sequence[Length] | None = None
    _: KW_ONLY
    time: Hashable = None
    label_time: Hashable = None
    refresh: Length | None = None
    earlier: Literal["error", "latest"] = "error"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Lets scikit-learn list these as `cv__half_life` and so on."""
        return {item.name: getattr(self, item.name) for item in fields(self)}


@dataclass(frozen=True)
class Span:
    """A length of time: nanoseconds if `is_duration`, else a plain number."""

    length: float
    is_duration: bool

    def __str__(self) -> str:
        """Fit for a column name, and the same however the length was written."""
        if not self.is_duration:
            return np.format_float_positional(self.length, trim="-")
        unit = next(unit for unit, length in _UNITS.items() if self.length % length == 0)
        return f"{self.length // _UNITS[unit]}{unit}"


@dataclass(frozen=True)
class TimeRule:
    """When a row comes to count for others. The fields are those of `Expanding`."""

    delay: Span | None = None
    refresh: Span | None = None
    time: Hashable = None
    label_time: Hashable = None
    earlier: str = field(default="latest", compare=False)
    """It changes no sum, so states that differ in it can merge. Files of format 2 do not say."""


def check_expanding(cv: Expanding) -> tuple[TimeRule, tuple[Span, ...]]:
    """The rule and the half-lives."""
    for name in ("time", "label_time"):
        value = getattr(cv, name)
        require(value is None or isinstance(value, str | tuple) or is_whole(value), name, "a column's name", value)
    listed = () if cv.half_life is None else as_tuple(cv.half_life)
    half_lives = tuple(filter(None, (check_span(value, "half_life") for value in listed)))
    are_distinct = cv.half_life is None or 0 < len(listed) == len(set(half_lives))
    require(are_distinct, "half_life", "one length, or a list of different ones", cv.half_life)
    require(all(span.length > 0 for span in half_lives), "half_life", "above zero", cv.half_life)
    delay, refresh = check_span(cv.delay, "delay"), check_span(cv.refresh, "refresh")
    require(refresh is None or refresh.length > 0, "refresh", "above zero", cv.refresh)
    require_option("earlier", cv.earlier, ("error", "latest"))
    return TimeRule(delay if delay and delay.length else None, refresh, cv.time, cv.label_time, cv.earlier), half_lives


def check_span(value: Any, name: str) -> Span | None:
    if value is None:
        return None
    if is_amount(value):
        return Span(int(value) if is_whole(value) else float(value), is_duration=False)
    expected, duration = "a number or a fixed duration, not negative", value
    if isinstance(value, str) and re.search("[a-zA-Z:]", value):  # pandas would read a bare "7" as nanoseconds.
        import pandas as pd

        duration = pd.to_timedelta(value, errors="coerce")
    require(isinstance(duration, dt.timedelta | np.timedelta64), name, expected, value)
    duration = duration.to_numpy() if hasattr(duration, "to_numpy") else np.timedelta64(duration)
    unit, step = np.datetime_data(duration.dtype)
    require(unit not in ("Y", "M", "generic") and int(duration.astype("int64")) >= 0, name, expected, value)
    tick = int(np.timedelta64(step, unit) / np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    return Span(int(duration.astype("int64")) * tick, is_duration=True)
