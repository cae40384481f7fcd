"""The encoder's parameters, checked once and frozen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, TypeVar

import numpy as np

from gpu_mte.backends import BACKENDS
from gpu_mte.encoding.accumulators import SPREAD, Accumulator
from gpu_mte.encoding.statistics import STATISTICS, DerivedStatistic, KeyStatistic, Statistic, find_statistic
from gpu_mte.encoding.time_settings import Expanding, Span, TimeRule, check_expanding
from gpu_mte.limits import as_tuple, is_amount, is_finite, is_whole, require, require_flag, require_option

TARGET_TYPES = ("auto", "binary", "multiclass", "continuous")
_POLICIES = ("prior", "nan", "error")
Item = TypeVar("Item")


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
    half_lives: tuple[Span, ...] = ()
    min_count: float | None = None
    names: Any = field(default=None, compare=False)
    as_of: TimeRule | None = None
    """Set if `transform` encodes each row as of its own time."""
    starts_uniform: bool = field(default=True, compare=False)
    """Whether all classes are equally likely until a label is usable. Formats 1 and 2 served NaN."""

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return _statistics(self.stats)

    @property
    def activity_read(self) -> set[str]:
        """The fields of `Activity` that the statistics need."""
        read = {name for stat in self.statistics if isinstance(stat, KeyStatistic) for name in stat.reads}
        return read | {"count"} if self.blanks_unseen else read

    @property
    def reads_target(self) -> bool:
        return not all(isinstance(stat, KeyStatistic) for stat in self.statistics)

    @property
    def blanks_unseen(self) -> bool:
        """Whether a value is NaN until its first row is seen, as it would be when served."""
        return self.as_of is not None and self.handle_unknown == "nan"

    @property
    def needs_time(self) -> bool:
        return bool(self.half_lives or self.activity_read & {"recent", "idle"})

    @property
    def may_skip_rows(self) -> bool:
        """Whether a training row can have a code that is encoded as if it had no rows."""
        return self.fixed_categories or self.handle_missing != "category"

    def by_track(self, by_target: Sequence[Item]) -> list[Item]:
        """A track is one target under one half-life. All targets under the first half-life come first."""
        return list(by_target) * max(1, len(self.half_lives))

    def accumulators(self, target_type: str, overall: bool = False) -> tuple[Accumulator, ...]:
        """What a key keeps besides its sums. All rows together, `overall`, keep their spread for the strength."""
        sources = [stat.source if isinstance(stat, DerivedStatistic) else stat for stat in self.statistics]
        wanted = [accumulator for stat in sources for accumulator in stat.accumulators]
        if overall or self.smooth == "auto":
            wanted.insert(0, SPREAD)
        return tuple(accumulator for accumulator in dict.fromkeys(wanted) if accumulator.width(target_type))

    def differences(self, other: "Settings") -> list[str]:
        names = [item.name for item in fields(self) if item.compare]
        parameters = {"fixed_categories": "categories", "half_lives": "half_life", "as_of": "cv"}
        return [parameters.get(name, name) for name in names if getattr(self, name) != getattr(other, name)]


@dataclass(frozen=True)
class TrainingOptions:
    """The parameters that matter only while training rows are read and encoded."""

    cv: Any
    shuffle: bool
    seed: int
    noise: float
    rule: TimeRule
    copies: str


@cache
def _statistics(names: tuple[str, ...]) -> tuple[Statistic, ...]:
    return tuple(filter(None, (find_statistic(name, names) for name in names)))


def check_parameters(params: Mapping[str, Any]) -> tuple[Settings, TrainingOptions]:
    """Settings from `get_params()`, or an error that names the bad parameter."""
    cv, smooth, categories = params["cv"], params["smooth"], params["categories"]
    require_option("backend", params["backend"], ("auto", *BACKENDS))
    require_flag("shuffle", params["shuffle"])
    require(is_amount(params["noise"]), "noise", "a finite number >= 0", params["noise"])
    is_rule = isinstance(smooth, str) and smooth in ("auto", "bayes")
    require(is_rule or is_amount(smooth), "smooth", "a finite number >= 0, 'auto' or 'bayes'", smooth)
    is_fixed = isinstance(categories, list | tuple | np.ndarray)
    is_auto = isinstance(categories, str) and categories == "auto"
    require(is_fixed or is_auto, "categories", "'auto' or a list with the values of each column", categories)
    is_splits = not isinstance(cv, str | type) and (hasattr(cv, "split") or hasattr(cv, "__iter__"))
    is_cv = is_splits or isinstance(cv, Expanding | None) or (is_whole(cv) and cv >= 2)
    require(is_cv, "cv", "a fold count of 2 or more, a splitter, (train, test) pairs, Expanding() or None", cv)
    rule, half_lives = check_expanding(cv) if isinstance(cv, Expanding) else (TimeRule(), ())
    target_types = as_tuple(params["target_type"])
    is_known = bool(target_types) and all(isinstance(type, str) and type in TARGET_TYPES for type in target_types)
    require(is_known, "target_type", f"one of {TARGET_TYPES}, or a list with one per target", params["target_type"])
    names = params.get("names")
    is_naming = names is None or callable(names) or (isinstance(names, str) and names == "safe")
    require(is_naming, "names", "None, 'safe' or a function that makes a name from the default one", names)
    settings = Settings(
        stats=_check_stats(params["stats"]),
        smooth=smooth if is_rule else float(smooth),
        prior=_check_prior(params["prior"]),
        target_type=target_types,
        fixed_categories=is_fixed,
        handle_unknown=require_option("handle_unknown", params["handle_unknown"], _POLICIES),
        handle_missing=require_option("handle_missing", params["handle_missing"], ("category", *_POLICIES)),
        remainder=require_option("remainder", params["remainder"], ("drop", "passthrough", "keep")),
        dtype=_check_dtype(params["dtype"]),
        half_lives=half_lives,
        as_of=None if rule.time is None else rule,
        min_count=check_min_count(params.get("min_count")),
        names=names,
    )
    seed, copies = _seed(params["random_state"]), require_option("copies", params["copies"], ("auto", "keep"))
    return settings, TrainingOptions(cv, bool(params["shuffle"]), seed, float(params["noise"]), rule, copies)


def _check_stats(stats: Any) -> tuple[str, ...]:
    names = as_tuple(stats)
    is_known = all(isinstance(name, str) for name in names) and len(_statistics(names)) == len(names)
    expected = f"one or a list of {', '.join(STATISTICS)}, median or a quantile such as 'q0.9', without repeats"
    require(is_known and 0 < len(names) == len(set(names)), "stats", expected, stats)
    return names


def _check_prior(prior: Any) -> tuple[float, ...] | None:
    if prior is None:
        return None
    values = as_tuple(prior)
    expected = "None, a finite number, or a list with one for each class or target"
    require(bool(values) and all(map(is_finite, values)), "prior", expected, prior)
    return tuple(map(float, values))


def check_min_count(min_count: Any) -> float | None:
    require(min_count is None or is_amount(min_count), "min_count", "None or a number of rows >= 0", min_count)
    return float(min_count) if min_count else None


def _check_dtype(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    require(name in ("float32", "float64"), "dtype", "'float64' or 'float32'", dtype)
    return str(name)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    is_valid = random_state is None or isinstance(random_state, np.random.Generator)
    is_valid = is_valid or (is_whole(random_state) and random_state >= 0)
    require(is_valid, "random_state", "None, an integer >= 0 or a NumPy generator", random_state)
    return int(np.random.default_rng(random_state).integers(2**31))
