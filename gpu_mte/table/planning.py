"""Deciding what to do with each column of a raw table, and describing that in `plan_`."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, TEXT, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import ColumnKey, Key, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.encoding.keys.words import Words, require_text
from gpu_mte.encoding.schema import Schema
from gpu_mte.errors import ColumnTypeError
from gpu_mte.joint.quantities import to_floats

KINDS = ("category", "number", "text", "drop")
"""Those that a user can ask for."""

MIN_ROWS_FOR_IDS = 50
"""With fewer, that no value repeats says little."""
MIN_ROWS = 100
"""With fewer, numbers are only kept: they get no bins or slopes."""
COARSE_BINS, FINE_BINS = 8, 32
MIN_ROWS_FOR_FINE_BINS = 500
ROWS_PER_CATEGORY = 3
"""From this many rows for each distinct value, whole numbers and dates may be categories, and get a mean."""
MIN_REPEATED = 0.1
"""A column is a key only if this share of the rows have a value that occurs again."""
MIN_TEXTS, MIN_WORDS = 20, 1.3
"""Free text has more distinct values than the first, and on average more words than the second."""
MAX_LETTERS, MAX_LETTERS_IN_ALL = 60, 3_000_000
"""Longer texts, or more of them, are not cut into letters."""
_N_SAMPLED_TEXTS = 2000
_EXACT = 2**53
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")
"""Thai, Lao, Japanese and Chinese put no spaces between words."""


class Treatment(NamedTuple):
    """What is done with one column. The joint model takes all of its keys and words."""

    column: Hashable
    kind: str
    n_distinct: int | None = None
    missing: float | None = None
    """A share of the rows. A column that the user drops is not even read."""
    means: Sequence[Key] = ()
    """Keys whose mean and count are output."""
    levels: Sequence[Key] = ()
    """Keys that are not output, but may be crossed."""
    details: Sequence[Key] = ()
    """Keys that are neither output nor crossed."""
    words: Sequence[Words] = ()
    is_number: bool = False
    """Whether the column itself is output, and gets a slope."""


class _Profile(NamedTuple):
    column: Column
    distinct: Vocabulary
    n_present: int
    repeated: float
    """The share of the rows with a value whose value occurs again."""


def choose_treatment(column: Column, asked: str | None, backend: Backend) -> Treatment:
    """`asked` is one of `KINDS`, or None to go by the values."""
    profile = _profile(column, backend)
    name, n_distinct, type = column.name, len(profile.distinct), column.type
    plain = Treatment(name, "", n_distinct, 1 - profile.n_present / max(len(column), 1))
    if type == EMPTY:
        return plain._replace(kind="empty")
    if asked is None and n_distinct == 1 and column.missing is None:
        return plain._replace(kind="constant")
    if asked == "category":
        return plain._replace(kind="category", means=[ColumnKey(name)])
    if asked == "text":
        require_text(column)
        return _as_text(plain, profile, is_forced=True)
    if asked == "number" and type.kind != "number":
        raise ColumnTypeError(f"kinds calls column {name!r} a number, but it holds {type}. Convert it first.")
    if type.name == "datetime":
        return _as_date(plain, profile, backend)
    if type.name == "bool":
        return plain._replace(kind="boolean", levels=[ColumnKey(name)] * (len(column) >= MIN_ROWS), is_number=True)
    if type.kind == "number" and (column.indices is None or asked == "number"):
        return _as_number(plain, profile, asked is None, backend)
    return _as_text(plain, profile, is_forced=False)


def _profile(column: Column, backend: Backend) -> _Profile:
    distinct, codes = Vocabulary.learn(column, backend)
    sizes = backend.xp.bincount(codes, minlength=distinct.size)[FIRST:]
    n_present = int(sizes.sum())
    return _Profile(column, distinct, n_present, 1 - int((sizes == 1).sum()) / max(n_present, 1))


def _as_number(plain: Treatment, profile: _Profile, may_be_code: bool, backend: Backend) -> Treatment:
    name, n_rows, key = plain.column, profile.n_present, ColumnKey(plain.column)
    number = plain._replace(kind="number", is_number=True)
    values = to_floats(Column(name, profile.distinct.type, profile.distinct.values), backend)
    is_whole = bool((backend.xp.isfinite(values) & (values == backend.xp.floor(values))).all())
    if is_whole and may_be_code and n_rows >= MIN_ROWS_FOR_IDS and _can_only_be_codes(profile, values):
        return _as_text(plain, profile, is_forced=False)
    if len(profile.column) < MIN_ROWS:
        return number
    if is_whole and len(profile.distinct) <= FINE_BINS:
        return number._replace(levels=[key])
    fine = [Bins(name, FINE_BINS)] * (n_rows >= MIN_ROWS_FOR_FINE_BINS and len(profile.distinct) > COARSE_BINS)
    number = number._replace(levels=[Bins(name, COARSE_BINS)], details=fine)
    if not is_whole or not may_be_code:
        return number
    if n_rows >= ROWS_PER_CATEGORY * len(profile.distinct):
        return number._replace(kind="number or code", means=[key])
    return number._replace(details=[*fine, key]) if profile.repeated >= MIN_REPEATED else number


def _can_only_be_codes(profile: _Profile, values: Array) -> bool:
    """Whole numbers too large for a float, or all distinct where, had they been measured, ten pairs would be equal."""
    if profile.column.type.name != "float64" and float(abs(values).max()) > _EXACT:
        return True
    ordered = values.copy()
    ordered.sort()
    width = 2 * float(ordered[3 * len(values) // 4] - ordered[len(values) // 4])
    return not profile.repeated and len(values) ** 2 / 2 >= 10 * width


def _as_date(plain: Treatment, profile: _Profile, backend: Backend) -> Treatment:
    moments = Column(plain.column, profile.distinct.type, profile.distinct.values)
    counts = {}
    for part in ("hour", "weekday", "day", "month", "year", "date"):
        key = DatePart(plain.column, part)
        counts[key] = len(Vocabulary.learn(key.categorise(moments, (), backend), backend)[0])
    parts = [key for key, count in counts.items() if 1 < count <= profile.n_present / ROWS_PER_CATEGORY]
    return plain._replace(kind="date", means=parts, is_number=True)


def _as_text(plain: Treatment, profile: _Profile, is_forced: bool) -> Treatment:
    name, distinct = plain.column, profile.distinct
    is_key = profile.repeated >= MIN_REPEATED or profile.n_present < MIN_ROWS_FOR_IDS
    category = plain._replace(kind="category", means=[ColumnKey(name)]) if is_key else plain._replace(kind="id")
    if distinct.type != TEXT or (len(distinct) <= MIN_TEXTS and not is_forced):
        return category
    # Rows, unlike codes, have the same order on every backend.
    rows = np.arange(0, len(profile.column), max(1, len(profile.column) // (10 * _N_SAMPLED_TEXTS)))
    sample = distinct.values if len(distinct) <= _N_SAMPLED_TEXTS else profile.column.take(rows).decoded().values
    texts, words = to_host(sample).unique().to_pylist(), Words(name)
    # Words with digits are not counted, or "user-123" and a UUID would pass for text.
    n_words = sum(word.replace("_", "").isalpha() for text in texts for word in words.split(text))
    n_words += sum(len(_UNSPACED.findall(text)) for text in texts) // 3
    if n_words <= MIN_WORDS * len(texts) and not is_forced:
        return category
    length = sum(map(len, texts)) / len(texts)
    is_short = length <= MAX_LETTERS and length * len(distinct) <= MAX_LETTERS_IN_ALL
    return category._replace(kind="text", words=[words, Words(name, "pairs"), *[Words(name, "letters")] * is_short])


def describe(
    treatments: Sequence[Treatment],
    parsings: Mapping[Hashable, str],
    flagged: Collection[Hashable],
    schema: Schema,
    has_joint: bool,
) -> dict[str, list[Any]]:
    """The columns of a table with a row for each treatment."""
    crosses = [key for key in schema.keys if isinstance(key, Cross)]

    def in_words(treatment: Treatment) -> str:
        steps = []
        if treatment.is_number:
            steps.append("kept as seconds since 1970" if treatment.kind == "date" else "kept")
            steps += ["gaps filled with the median and flagged"] * bool(treatment.missing)
        if treatment.column in flagged:
            steps.append("one-hot")
        elif treatment.means:
            steps.append(f"mean and count by {_listed(treatment.means)}")
        keys = [*treatment.means, *treatment.levels, *treatment.details, *treatment.words]
        if keys and has_joint:
            steps.append(f"joint model by {_listed(keys)}")
        if steps and treatment.column in parsings:
            steps.insert(0, f"read as {parsings[treatment.column]}")
        return "; ".join(steps) or "dropped"

    def partners(name: Hashable) -> str:
        groups = [[part.column for part in cross.parts if isinstance(part, SingleKey)] for cross in crosses]
        others = dict.fromkeys(other for group in groups if name in group for other in group if other != name)
        return ", ".join(schema.labels[other] for other in others)

    return {
        "column": [schema.labels[treatment.column] for treatment in treatments],
        "kind": [treatment.kind for treatment in treatments],
        "distinct": [treatment.n_distinct for treatment in treatments],
        "missing": [treatment.missing for treatment in treatments],
        "treatment": list(map(in_words, treatments)),
        "crossed_with": [partners(treatment.column) for treatment in treatments],
    }


def _listed(keys: Sequence[Key]) -> str:
    return ", ".join(map(_name, keys))


def _name(key: Key) -> str:
    if isinstance(key, Bins):
        return f"{key.bins} bins"
    return key.part if isinstance(key, DatePart) else key.unit if isinstance(key, Words) else "value"
