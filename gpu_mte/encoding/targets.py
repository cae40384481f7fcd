"""Turning a target column into numbers that can be summed, with warnings where it was probably misread."""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace, take, to_host
from gpu_mte.backends import FIRST, HOST, Backend, Response
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, Column, as_floats, as_number, to_python
from gpu_mte.data.spelling import BLANKS
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.accumulators import SPREAD
from gpu_mte.encoding.settings import Settings
from gpu_mte.errors import ColumnTypeError, DataWarning, quote, show, warn
from gpu_mte.limits import LARGEST_TARGET, MAX_OUTPUT_COLUMNS, require_summable

MAX_INFERRED_CLASSES = 20
_SAY_WHICH = "Set target_type='continuous' if these are amounts, or target_type='{}' to confirm that they are classes."


@dataclass(frozen=True)
class TargetSpec:
    """What a target's sums mean."""

    name: Hashable
    type: str
    classes: Vocabulary | None = None
    """Sorted, on the host."""
    shift: float = 0.0
    """Taken off every value before summing."""
    is_guess: bool = False
    """Whether integers were taken for classes without being told so."""
    warning: str | None = None
    """Found while reading a batch, and given later by `warn_of_doubtful_targets`. It is not saved."""

    @property
    def width(self) -> int:
        return len(self.classes or ()) if self.type == "multiclass" else 1

    @property
    def positives(self) -> Array:
        """For a binary target, 1 for the second class. A lone class is positive unless it is 0 or False."""
        assert self.classes is not None
        if len(self.classes) == 2:
            return np.array([0.0, 1.0])
        is_number = self.classes.type.kind == "number"
        return np.array([float(not is_number or label != 0) for label in self.classes.to_numpy()])


@dataclass(frozen=True)
class Target:
    spec: TargetSpec
    response: Response
    """A row without a target has weight 0."""
    strata: Array | None = None
    """Each row's class number, or the number of classes for a row without one."""
    missing: Array | None = None
    """Flags for the rows without a target, if there are any."""

    def scaled(self, factors: Array) -> "Target":
        return replace(self, response=self.response.scaled(factors))


class WeightScale(NamedTuple):
    """Under "bayes", whole weights count as rows, and others are relative: they are summed in units of their mean."""

    total: float
    n_rows: float
    """Those with a target and some weight."""
    are_whole: bool
    unit: float = 1.0
    """What the weights were divided by."""

    @classmethod
    def of(cls, total: float, n_rows: float, are_whole: bool) -> "WeightScale":
        return cls(total, n_rows, bool(are_whole), 1.0 if are_whole else total / n_rows)

    def united(self, other: "WeightScale") -> "WeightScale":
        both = self.of(self.total + other.total, self.n_rows + other.n_rows, self.are_whole and other.are_whole)
        return both._replace(unit=self.unit) if self.unit == other.unit else both


def read_targets(
    columns: Sequence[Column],
    weights: Array | None,
    settings: Settings,
    backend: Backend,
    known: Sequence[TargetSpec],
    is_noisy: bool = False,
) -> list[Target]:
    """Read each target. `known` are the targets of earlier batches, whose type and classes are carried on."""
    types = settings.target_type * (len(columns) if len(settings.target_type) == 1 else 1)
    if len(types) != len(columns):
        raise ValueError(f"target_type lists {len(types)} types for {len(columns)} targets. Give one, or one each.")
    if known:
        columns = [columns[position] for position in match_targets(known, [column.name for column in columns])]
    with np.errstate(over="ignore"):
        total_weight = float(len(columns[0]) if weights is None else weights.sum())
    takes_squares = is_noisy or settings.smooth == "bayes" or SPREAD in settings.accumulators("continuous")
    targets = []
    for position, (column, type) in enumerate(zip(columns, types, strict=True)):
        earlier = known[position] if known else None
        if _is_continuous(column, type, earlier, settings):
            target, low, high = _read_amounts(column, weights, type, backend, earlier)
        else:
            target, low, high = _read_classes(column, weights, type, backend, earlier), 0.0, 1.0
        require_summable(column.name, max(-low, high), high - low, total_weight, takes_squares)
        _check_stats(target.spec, low + target.spec.shift, high + target.spec.shift, settings)
        targets.append(target)
    return targets


def warn_of_doubtful_targets(specs: Sequence[TargetSpec], earlier: Sequence[TargetSpec], settings: Settings) -> None:
    """`earlier` is the same targets before the latest rows, if any. Warnings that those caused are not repeated."""
    for number, (spec, requested) in enumerate(zip(specs, settings.target_type * len(specs), strict=False)):
        before = earlier[number] if earlier else TargetSpec(spec.name, spec.type)
        warning = None if before.warning else spec.warning
        if len(spec.classes or ()) > len(before.classes or ()):
            labels, old = _labels(spec.classes), _labels(before.classes)
            is_inferred = spec.is_guess or (requested == "auto" and isinstance(labels[0], str))
            doubts = _doubts_about_text if isinstance(labels[0], str) else _doubts_about_numbers
            if spec.is_guess and 0 < len(old) <= 2 < len(labels) and (len(labels) > 3 or labels[2] - labels[0] != 2):
                warning = (
                    f"Target {spec.name!r} looked binary in earlier rows, and now holds {_listed(labels)}, so each of "
                    f"its columns becomes {len(labels)}, one for each class. {_SAY_WHICH.format('multiclass')}"
                )
            elif not old or not any(doubts(spec.name, old, is_inferred)):
                warning = next(doubts(spec.name, labels, is_inferred), None)
        if warning:
            warn(warning, DataWarning)


def match_targets(known: Sequence[TargetSpec], names: Sequence[Hashable]) -> list[int]:
    """The position in `names` of each known target."""
    if len(known) == len(names) == 1:
        if len({known[0].name, names[0]} - {"y"}) > 1:  # A target without a name is called "y".
            warn(f"The targets {known[0].name!r} and {names[0]!r} are being taken for one.", DataWarning)
        return [0]
    expected = [spec.name for spec in known]
    if len(names) != len(expected) or set(names) != set(expected):
        raise ValueError(f"The targets were {quote(expected)} before and are {quote(list(names))} now. Use the same.")
    return [names.index(name) for name in expected]


def unite_targets(a: TargetSpec, b: TargetSpec, requested: str) -> TargetSpec:
    """The spec of one target seen in two batches."""
    if (a.classes is None) != (b.classes is None):
        raise ValueError(
            f"Target {a.name!r} is {a.type} in one part of the data and {b.type} in another. "
            "Set target_type, and fit again."
        )
    if a.classes is None or b.classes is None:
        return _suited_to(replace(a, warning=a.warning or b.warning), b.shift)
    classes, _, _ = a.classes.union(b.classes, a.name, HOST)
    return _class_spec(a.name, classes, requested, a.is_guess or b.is_guess)


def fixed_priors(settings: Settings, specs: Sequence[TargetSpec], backend: Backend = HOST) -> list[Array | None]:
    """For each target, the `prior` parameter as a shifted (1, width) array."""
    if settings.prior is None:
        return [None] * len(specs)
    widths = [spec.width for spec in specs]
    if len(settings.prior) not in (1, sum(widths)):
        raise ValueError(
            f"prior has {len(settings.prior)} values, but there are {sum(widths)} classes or targets to encode. "
            "Give one number, or one each."
        )
    parts = np.split(np.broadcast_to(settings.prior, (1, sum(widths))), np.cumsum(widths)[:-1], axis=1)
    return [backend.asarray(part - spec.shift) for part, spec in zip(parts, specs, strict=True)]


def _is_continuous(column: Column, type: str, earlier: TargetSpec | None, settings: Settings) -> bool:
    if earlier is not None:
        return earlier.type == "continuous"
    if type != "auto":
        return type == "continuous"
    if column.indices is not None:
        return False
    if column.type.unit:
        raise ColumnTypeError(f"Target {column.name!r} holds {column.type} values. Convert it to numbers or labels.")
    if column.type.name in ("int64", "uint64") and any(stat.needs_numbers for stat in settings.statistics):
        values = column.values  # Several classes have no median, so more than two integers can only be amounts.
        return bool(((values != values.min()) & (values != values.max())).any())
    return column.type in (FLOAT, DECIMAL, EMPTY)


def _without(missing: Array | None, weights: Array | None) -> Array | None:
    """The weights, with 0 where the target is missing."""
    return weights if missing is None else namespace(missing).where(missing, 0.0, 1.0 if weights is None else weights)


def _read_amounts(
    column: Column, weights: Array | None, requested: str, backend: Backend, earlier: TargetSpec | None
) -> tuple[Target, float, float]:
    """The target, and the lowest and highest of its values as they are summed."""
    values, missing = as_floats(column, backend), None if column.missing is None else backend.asarray(column.missing)
    is_weighted, weights = weights is not None, _without(missing, weights)
    if is_weighted and weights is not None:  # Rows of no weight must not decide the shift.
        values = backend.xp.where(weights > 0, values, values[weights.argmax()])
    extent = [values.min(), values.max(), *([] if weights is None else [weights.max()])]
    low, high, *heaviest = to_host(backend.xp.stack(extent)).tolist()
    if max(-low, high) > LARGEST_TARGET:
        what = "infinite values" if math.isinf(max(-low, high)) else f"values beyond {LARGEST_TARGET:g}"
        raise ValueError(f"Target {column.name!r} has {what}. Clip them, or use NaN to leave those rows out.")
    # Far from zero a sum would round the spread away. This close together, the subtraction is exact.
    shift = low if high - low < 1e-3 * abs(low) else 0.0
    spec = earlier or TargetSpec(column.name, "continuous", shift=shift)
    if heaviest != [0]:
        spec = _suited_to(spec, low, high)
    if column.type == FLOAT and requested == "auto" and not spec.warning and _are_class_codes(values, low, high):
        warning = (
            f"Target {column.name!r} holds only the whole numbers {low:g} to {high:g}, and is averaged as amounts "
            f"because it is stored as floats. {_SAY_WHICH.format('multiclass')}"
        )
        spec = replace(spec, warning=warning)
    response = Response(values - spec.shift if spec.shift else values, weights)
    return Target(spec, response, missing=missing), low - spec.shift, high - spec.shift


def _are_class_codes(values: Array, low: float, high: float) -> bool:
    """Judged on a sample. A gap, or a file format, turns a column of class codes into floats."""
    if low not in (-1, 0, 1) or high - low not in range(2, MAX_INFERRED_CLASSES) or len(values) < 3 * (high - low) + 1:
        return False
    sample = to_host(take(values, np.random.default_rng(0).integers(len(values), size=1000)))
    return np.array_equal(np.union1d(sample, [low, high]), np.arange(low, high + 1))


def _labels(classes: Vocabulary | None) -> list[Any]:
    return [] if classes is None else to_python(classes.type, classes.values)


def _suited_to(spec: TargetSpec, *values: float) -> TargetSpec:
    """Without its shift if that is far from these values, which it would round away."""
    return spec if all(abs(value - spec.shift) <= abs(spec.shift) / 2 for value in values) else replace(spec, shift=0.0)


def _read_classes(
    column: Column, weights: Array | None, type: str, backend: Backend, earlier: TargetSpec | None
) -> Target:
    seen, codes, first_code = _learn_classes(column, backend)
    is_guess = type == "auto" and column.indices is None and column.type.kind == "number" and column.type.name != "bool"
    labels = _without_blanks(seen, earlier)
    spec = _class_spec(column.name, labels, type, is_guess)
    if earlier is not None:
        spec = unite_targets(earlier, spec, type)
    assert spec.classes is not None
    n_classes = len(spec.classes)
    numbers = np.full(first_code + len(seen), n_classes, dtype=np.int32)
    found = spec.classes.find(Column(column.name, seen.type, seen.values), HOST)
    numbers[first_code:] = np.where(found >= FIRST, found - FIRST, n_classes)
    is_numbered = not first_code and np.array_equal(numbers, np.arange(len(numbers)))
    strata = codes if is_numbered else backend.take(backend.asarray(numbers), codes)
    del codes
    missing = None if column.missing is None and labels is seen else strata == n_classes
    if spec.type == "multiclass":
        values = strata if missing is None else backend.xp.minimum(strata, n_classes - 1)
        return Target(spec, Response(values, _without(missing, weights), n_classes), strata, missing)
    if backend.on_device and n_classes == 2 and missing is None:
        return Target(spec, Response(strata, weights), strata)
    positives = np.append(spec.positives, 0).astype("int32" if backend.on_device else "uint8")
    values = backend.take(backend.asarray(positives), strata)
    return Target(spec, Response(values, _without(missing, weights)), strata, missing)


def _without_blanks(seen: Vocabulary, earlier: TargetSpec | None) -> Vocabulary:
    """A blank label is missing, unless that leaves one class, as in a column of "x" and "". The first batch decides."""
    if seen.type.name not in ("text", "bytes"):
        return seen
    known = _labels(earlier.classes if earlier else None)
    is_label = [bool(label.strip()) or label in known for label in _labels(seen)]
    if all(is_label) or (sum(is_label) == 1 and not known):
        return seen
    return replace(seen, values=seen.values.filter(is_label))


def _learn_classes(column: Column, backend: Backend) -> tuple[Vocabulary, Array, int]:
    """The labels on the host, each row's code, and the code of the first label."""
    is_plain = column.indices is None and column.missing is None and column.type.name in ("bool", "int64", "uint64")
    if is_plain and len(column) and (numbered := backend.class_numbers(column.values)) is not None:
        return Vocabulary(column.type, np.arange(numbered[1]).astype(column.type.name)), numbered[0], 0
    seen, codes = Vocabulary.learn(column, backend)
    return replace(seen, values=to_host(seen.values)), codes, FIRST


def _class_spec(name: Hashable, seen: Vocabulary, requested: str, is_guess: bool) -> TargetSpec:
    count = len(seen)
    has_fractions = is_guess and seen.type in (FLOAT, DECIMAL) and any(seen.to_numpy() % 1 != 0)
    if has_fractions or (is_guess and count > MAX_INFERRED_CLASSES):
        what = "integers in one batch and fractions in another" if has_fractions else f"{count:,} distinct integers"
        raise ValueError(f"Target {name!r} has {what}. {_SAY_WHICH.format('multiclass')}")
    if requested == "binary" and count > 2:
        raise ValueError(f"target_type is 'binary', but target {name!r} has {count:,} classes. Use 'multiclass'.")
    if count > MAX_OUTPUT_COLUMNS:
        raise ValueError(
            f"Target {name!r} has {count:,} classes, over the limit of {MAX_OUTPUT_COLUMNS:,} output columns. "
            "Group the rare classes, or if these are amounts, make them floats."
        )
    type = "multiclass" if count > 2 or (requested == "multiclass" and count) else "binary"
    return TargetSpec(name, type, replace(seen, has_missing=False).sorted()[0], is_guess=is_guess)


def _check_stats(spec: TargetSpec, low: float, high: float, settings: Settings) -> None:
    for stat in settings.statistics:
        if stat.needs_numbers and spec.type == "multiclass":
            raise ValueError(
                f"Statistics such as {stat.name!r} need numbers, but target {spec.name!r} is multiclass. "
                "Drop it from stats, or set target_type='continuous'."
            )
        if stat.needs_shares and (low < 0 or high > 1):
            raise ValueError(
                f"The {stat.name} needs classes or values from 0 to 1, but target {spec.name!r} has others. "
                f"Drop {stat.name!r} from stats."
            )


def _doubts_about_text(name: Hashable, classes: Sequence[str], is_inferred: bool) -> Iterator[str]:
    """`is_inferred` says that nothing but the values made them classes."""
    parsed = {label: as_number(re.sub("[$€£¥%,]", "", label)) for label in classes}
    numbers = {label: number for label, number in parsed.items() if number is not None}
    words = [label for label in classes if label not in numbers]
    has_fractions, has_units = any(number % 1 for number in numbers.values()), None in map(as_number, numbers)
    # Any one sign alone is ordinary: postcodes, grades such as "4.5", or "1" to "9" and "10+".
    n_signs = (len(numbers) > MAX_INFERRED_CLASSES) + has_fractions + bool(words) + has_units
    if is_inferred and n_signs >= 2 and len(words) <= len(numbers) / 5:
        among = f", with {', '.join(map(show, words[:3]))} among them" if words else ""
        yield (
            f"Target {name!r} holds numbers as text{among}, and is being taken for {len(classes):,} classes. Convert "
            "amounts, as with pandas.to_numeric(y, errors='coerce'). For classes, set target_type='multiclass'."
        )
    spellings: dict[str, str] = {}
    for label in classes:
        if (plain := label.strip().lower()) in BLANKS:
            yield (
                f"Target {name!r} has the blank {show(label)}, which is being taken for a class. If it means no "
                f"target, make it missing: y.replace({show(label)}, None). Such rows are then left out of the sums."
            )
        if (other := spellings.setdefault(plain, label)) != label:
            yield (
                f"Target {name!r} has both {show(other)} and {show(label)}, which are being taken for two classes. "
                "If they are one, clean the column: y.str.strip().str.lower()."
            )


def _doubts_about_numbers(name: Hashable, classes: Sequence[Any], is_inferred: bool) -> Iterator[str]:
    if not is_inferred:
        return
    if len(others := set(classes) - {0}) == 1 and abs(others.pop()) >= 10:
        yield f"Target {name!r} holds only {_listed(classes)}, taken for a yes or no. {_SAY_WHICH.format('binary')}"
    # Counts start at 0 or 1 and grow sparse. Class codes are dense, evenly spaced, or start elsewhere.
    steps = {high - low for low, high in pairwise(classes)}
    if len(steps) > 1 and classes[0] in (0, 1) and classes[-1] - classes[0] >= 2 * len(classes):
        yield (
            f"Target {name!r} holds the integers {_listed(classes)}, which look like counts but are being taken for "
            f"{len(classes)} classes. {_SAY_WHICH.format('multiclass')}"
        )


def _listed(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values if len(values) <= 8 else [*values[:6], "...", values[-1]]))
