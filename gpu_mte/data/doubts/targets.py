"""Targets that were probably not meant as they were read. Each function gives the warning, or None."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

from gpu_mte.data.doubts.spelling import show

MAX_INFERRED_CLASSES = 20

# Fewer than for keys: "None", "NA", "?" and "-" are ordinary names of classes.
_BLANKS = {"", "nan", "n/a", "#n/a", "<na>", "null", "\\n"}
_SAY_WHICH = "Set target_type='continuous' if these are amounts, or target_type='{}' to confirm that they are classes."


def doubt_classes(name: Hashable, classes: Sequence[Any], is_inferred: bool, earlier: Sequence[Any] = ()) -> str | None:
    """`classes` are sorted Python values, and `earlier` are those of earlier batches, already judged.

    `is_inferred` says that nothing but the values made them classes.
    """
    if len(classes) == len(earlier):
        return None
    if isinstance(classes[0], str | bytes):
        checks = [_amounts_as_text, _blank_class] if is_inferred else [_blank_class]
    elif is_inferred and not isinstance(classes[0], bool):
        if doubt := _outgrown_binary(name, classes, earlier):
            return doubt
        checks = [_amount_as_flag, _counts_as_classes]
    else:
        return None
    if earlier and any(check(name, earlier) for check in checks):
        return None
    return next(filter(None, (check(name, classes) for check in checks)), None)


def doubt_floats_with_gaps(name: Hashable, values: Sequence[float]) -> str | None:
    """For some rows of a float target that has missing values: a gap turns a column of class codes into floats."""
    distinct = sorted(set(values))
    is_run = distinct[0] in (-1, 0, 1) and _is_run(distinct) and 2 < len(distinct) <= MAX_INFERRED_CLASSES
    if not is_run or len(values) < 3 * len(distinct):
        return None
    return (
        f"Target {name!r} holds only the whole numbers {distinct[0]:g} to {distinct[-1]:g}, and is averaged as amounts "
        f"because it is stored as floats, perhaps only for its missing values. {_SAY_WHICH.format('multiclass')}"
    )


def first_word(texts: Sequence[str | bytes]) -> str | bytes | None:
    """The first text that is not a number."""
    return next((text for text in texts if _as_number(text) is None), None)


def _blank_class(name: Hashable, classes: Sequence[Any]) -> str | None:
    for label in classes:
        if (label.decode("latin-1") if isinstance(label, bytes) else label).strip().lower() in _BLANKS:
            return (
                f"Target {name!r} has the blank {show(label)}, which is being taken for a class. If it means no "
                f"target, make it missing: y.replace({show(label)}, None). Such rows are then left out of the sums."
            )
    return None


def _amounts_as_text(name: Hashable, classes: Sequence[Any]) -> str | None:
    parsed = {label: _as_number(label) for label in classes}
    words = [label for label, number in parsed.items() if number is None]
    numbers = [number for number in parsed.values() if number is not None]
    has_fractions = any(number % 1 for number in numbers)
    # Any one sign alone is ordinary: postcodes, grades such as "4.5", or "1" to "9" and "10+".
    n_signs = (len(numbers) > MAX_INFERRED_CLASSES) + has_fractions + bool(words)
    if n_signs < 2 or len(words) > len(numbers) / 5:
        return None
    among = f", with {', '.join(map(show, words[:3]))} among them" if words else ""
    return (
        f"Target {name!r} holds numbers as text{among}, and is being taken for {len(classes):,} classes. If these are "
        "amounts, convert them: pandas.to_numeric(y, errors='coerce'). If not, set target_type='multiclass'."
    )


def _amount_as_flag(name: Hashable, classes: Sequence[Any]) -> str | None:
    others = [label for label in classes if label != 0]
    if len(others) != 1 or abs(others[0]) < 10:
        return None
    return (
        f"Target {name!r} holds only {_listed(classes)}, so it is taken for a yes or no and encoded between 0 and 1. "
        + _SAY_WHICH.format("binary")
    )


def _counts_as_classes(name: Hashable, classes: Sequence[Any]) -> str | None:
    """Counts start at 0 or 1 and thin out. Codes fill their range, keep one step, or start anywhere."""
    steps = {high - low for low, high in pairwise(classes)}
    if len(steps) < 2 or classes[0] not in (0, 1) or classes[-1] - classes[0] < 2 * len(classes):
        return None
    return (
        f"Target {name!r} holds the integers {_listed(classes)}, which look like counts but are being taken for "
        f"{len(classes)} classes. {_SAY_WHICH.format('multiclass')}"
    )


def _outgrown_binary(name: Hashable, classes: Sequence[Any], earlier: Sequence[Any]) -> str | None:
    if not 0 < len(earlier) <= 2 < len(classes) or (len(classes) == 3 and _is_run(classes)):
        return None
    return (
        f"Target {name!r} looked binary in earlier rows, and now holds {_listed(classes)}, so each of its columns "
        f"becomes {len(classes)}, one for each class. {_SAY_WHICH.format('multiclass')}"
    )


def _is_run(numbers: Sequence[float]) -> bool:
    return all(high - low == 1 for low, high in pairwise(numbers))


def _as_number(text: str | bytes) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _listed(values: Sequence[Any]) -> str:
    return ", ".join(map(str, values if len(values) <= 8 else [*values[:6], "...", values[-1]]))
