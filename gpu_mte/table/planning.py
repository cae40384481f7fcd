"""Deciding what to do with each column of a raw table; and `plan_`, which records that and can repeat it."""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, Backend
from gpu_mte.data.column import EMPTY, TEXT, Column, to_python
from gpu_mte.data.frames import read_frame
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.keys.base import ColumnKey, Key
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.encoding.keys.words import Words, require_text
from gpu_mte.errors import ColumnTypeError, quote
from gpu_mte.joint.training import columns_of
from gpu_mte.storage.parameters import from_json, to_json
from gpu_mte.table.parsing import Parsing

KINDS = ("category", "text", "number", "number or code", "boolean", "date", "id", "constant", "empty", "drop")

MIN_ROWS_FOR_IDS = 50
"""With fewer, that no value repeats says little."""
MIN_ROWS = 100
"""With fewer, numbers are only kept: they get no bins or slopes."""
COARSE_BINS, FINE_BINS = 8, 32
MIN_ROWS_FOR_FINE_BINS = 500
ROWS_PER_DATE_PART = 3
MIN_REPEATED = 0.1
"""A column is a key, whatever the target, if this share of the rows have a value that occurs again."""
MIN_REPEATS, MIN_Z = 10, 2.5
"""With this many repeats, the target is asked whether a number or an id is a code; and the z-score that says yes."""
MIN_JAGGED = 0.05
"""Of what a code explains, at least this share is not a trend."""
MIN_TEXTS, MIN_WORDS = 20, 1.3
"""Free text has more distinct values than the first, and on average more words than the second."""
MAX_LETTERS, MAX_LETTERS_IN_ALL = 60, 3_000_000
"""Longer texts, or more of them, are not cut into letters."""
MAX_LETTERS_FOR_PAIRS = 10_000_000
"""In all distinct texts. Past that, word pairs would double the memory for a gain of about 1%."""
_N_SAMPLED_TEXTS = 2000
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")
"""Thai, Lao, Japanese and Chinese put no spaces between words."""


class Treatment(NamedTuple):
    """What is done with one column. The joint model takes all of its keys and words."""

    column: Hashable
    kind: str
    parsing: Parsing | None = None
    means: Sequence[Key] = ()
    """Keys whose mean and count are output."""
    levels: Sequence[Key] = ()
    """Keys that are not output, but may be crossed."""
    details: Sequence[Key] = ()
    """Keys that are neither output nor crossed."""
    words: Sequence[Words] = ()
    is_number: bool = False
    """Whether the column itself is output."""
    has_slope: bool = False
    flags_gaps: bool = False
    one_hot: Sequence[str | None] = ()
    """The categories that get a column each, in place of the means. None stands for missing."""
    is_tentative: bool = False
    """Whether `means` depends on what `confirm` finds."""

    @property
    def keys(self) -> list[Key]:
        return [*self.means, *self.levels, *self.details]

    @property
    def is_read_directly(self) -> bool:
        return self.is_number or self.flags_gaps or bool(self.words)


class Profile(NamedTuple):
    column: Column
    n_distinct: int
    n_present: int
    repeated: float
    """The share of the rows with a value whose value occurs again."""
    n_misfits: int

    @classmethod
    def of(cls, column: Column, n_misfits: int, backend: Backend) -> tuple["Profile", Vocabulary]:
        """And the distinct values, which are too many to keep for every column."""
        distinct, codes = Vocabulary.learn(column, backend)
        sizes = backend.xp.bincount(codes, minlength=distinct.size)[FIRST:]
        n_present = int(sizes.sum())
        repeated = 1 - int((sizes == 1).sum()) / max(n_present, 1)
        return cls(column, len(distinct), n_present, repeated, n_misfits), distinct

    @property
    def has_repeats(self) -> bool:
        return self.n_present - self.n_distinct >= MIN_REPEATS


def choose_treatment(
    profile: Profile, distinct: Vocabulary, parsing: Parsing | None, asked: str | None, backend: Backend
) -> Treatment:
    """`asked` is one of `KINDS`, or None to go by the values. The target has no say yet."""
    column, type, key = profile.column, profile.column.type, ColumnKey(profile.column.name)
    plain = Treatment(column.name, asked or "", parsing, flags_gaps=column.missing is not None)
    if type == EMPTY and asked in (None, "id"):
        return Treatment(column.name, asked or "empty")
    if asked is None and len(distinct) == 1 and column.missing is None:
        return plain._replace(kind="constant")
    if asked == "id":
        return plain
    if asked == "category":
        return plain._replace(means=[key], flags_gaps=False)
    if asked == "text":
        require_text(column)
        return _as_text(plain, profile, distinct)
    fitting = ("datetime",) if asked == "date" else ("number",)
    if asked is not None and type != EMPTY and type.kind.split()[0] not in fitting:
        raise ColumnTypeError(f"kinds calls column {column.name!r} a {asked}, but it holds {type}. Convert it first.")
    number = plain._replace(is_number=True, has_slope=len(column) >= MIN_ROWS)
    if type.name == "datetime":
        return number._replace(kind="date", means=_date_parts(profile, distinct, backend))
    if asked == "boolean" or (asked is None and type.name == "bool"):
        return number._replace(kind="boolean", levels=[key] * number.has_slope)
    if asked is not None or (type.kind == "number" and column.indices is None):
        is_id = asked is None and _is_row_number(column, distinct)
        return plain._replace(kind="id") if is_id else _as_number(number, profile)
    return _as_text(plain, profile, distinct)


def _is_row_number(column: Column, distinct: Vocabulary) -> bool:
    if len(distinct) < max(len(column), MIN_ROWS_FOR_IDS) or column.type.name == "decimal":
        return False
    values = distinct.values
    first = float(values.min())
    return first in (0, 1) and float(values.max()) == first + len(values) - 1 and not bool((values % 1).any())


def _as_number(number: Treatment, profile: Profile) -> Treatment:
    name, asked, key = number.column, number.kind, ColumnKey(number.column)
    number = number._replace(kind=asked or "number", means=[key] * (asked == "number or code"))
    if not number.has_slope:
        return number
    if profile.n_distinct <= FINE_BINS:
        return number._replace(levels=[key] * (not number.means))
    fine = [Bins(name, FINE_BINS)] * (profile.n_present >= MIN_ROWS_FOR_FINE_BINS)
    number = number._replace(levels=[Bins(name, COARSE_BINS)], details=fine)
    return number._replace(means=[key], is_tentative=True) if profile.has_repeats and not asked else number


def _date_parts(profile: Profile, distinct: Vocabulary, backend: Backend) -> list[Key]:
    """Those that vary and repeat."""
    moments, parts = Column(profile.column.name, distinct.type, distinct.values), list[Key]()
    for part in ("hour", "weekday", "day", "month", "year", "date"):
        key = DatePart(moments.name, part)
        n_values = len(Vocabulary.learn(key.categorise(moments, (), backend), backend)[0])
        parts += [key] * (1 < n_values <= profile.n_present / ROWS_PER_DATE_PART)
    return parts


def _as_text(plain: Treatment, profile: Profile, distinct: Vocabulary) -> Treatment:
    name, is_asked = plain.column, bool(plain.kind)
    if profile.repeated >= MIN_REPEATED or profile.n_present < MIN_ROWS_FOR_IDS:
        fallback = plain = plain._replace(kind="category", means=[ColumnKey(name)], flags_gaps=False)
    else:
        fallback = plain._replace(kind="id", means=[ColumnKey(name)] * profile.has_repeats)
        fallback = fallback._replace(is_tentative=profile.has_repeats)
    if not is_asked and (distinct.type != TEXT or len(distinct) <= MIN_TEXTS):
        return fallback
    # Rows, unlike codes, have the same order on every backend.
    rows = np.arange(0, len(profile.column), max(1, len(distinct) // _N_SAMPLED_TEXTS))
    sample = distinct.values if len(rows) == len(profile.column) else profile.column.take(rows).decoded().values
    texts, words = to_host(sample).unique().to_pylist() if len(distinct) else [""], Words(name)
    # Words with digits are not counted, or "user-123" and a UUID would pass for text.
    n_words = sum(not re.search(r"\d", word) for text in texts for word in words.split(text))
    n_words += sum(len(_UNSPACED.findall(text)) for text in texts) // 3
    if n_words <= MIN_WORDS * len(texts) and not is_asked:
        return fallback
    length = sum(map(len, texts)) / len(texts)
    pairs = [Words(name, "pairs")] * (length * len(distinct) <= MAX_LETTERS_FOR_PAIRS)
    letters = [Words(name, "letters")] * (length <= MAX_LETTERS and length * len(distinct) <= MAX_LETTERS_IN_ALL)
    return plain._replace(kind="text", words=[words, *pairs, *letters])


def confirm(treatment: Treatment, batch: Batch) -> Treatment:
    """A number or an id is a code if rows with one value are more alike in the target than rows of adjacent values."""
    if not treatment.is_tentative:
        return treatment
    (vocabulary, codes), treatment = batch.coded[treatment.means[0]], treatment._replace(is_tentative=False)
    order, backend, tests = vocabulary.sorted_positions() + FIRST, batch.backend, []
    for values, weights, n_classes in (target.response for target in batch.targets):
        rows = codes >= FIRST if weights is None else (codes >= FIRST) & (weights > 0)
        if len(values := values[rows]):
            commonest = np.argsort(-to_host(backend.xp.bincount(values)), kind="stable")[:3] if n_classes else ()
            for column in [values == int(label) for label in commonest] or [values]:
                tests.append(_test_values(codes[rows], order, column.astype("float64"), backend))
    if not any(z > MIN_Z and (jagged > MIN_JAGGED or not treatment.is_number) for z, jagged in tests):
        return treatment._replace(means=())
    kind = "number or code" if treatment.is_number else "category"
    return treatment._replace(kind=kind, flags_gaps=treatment.flags_gaps and treatment.is_number)


def _test_values(codes: Array, order: Array, target: Array, backend: Backend) -> tuple[float, float]:
    """An F-test of each value's mean against that of its two neighbours in `order`, so that a trend does not count.

    Returns its z-score, and the share of the variance between values that the neighbours leave unexplained.
    """
    target = target - target.mean()
    target = (target / (float(target.std()) or 1.0)).clip(-4, 4)  # Heavy tails would drown the rest.
    moments = [backend.xp.bincount(codes, target**power, len(order) + FIRST) for power in (0, 1, 2)]
    counts, sums, squares = to_host(backend.xp.stack(moments))[:, order]
    counts, sums, squares = (part[counts > 0] for part in (counts, sums, squares))
    means, is_repeated, n_repeats = sums / counts, counts[1:-1] > 1, (counts - 1).sum()
    if n_repeats < MIN_REPEATS or not is_repeated.any() or not squares.any():
        return 0.0, 0.0
    precisions = 1 / (1 / counts[1:-1] + (1 / counts[:-2] + 1 / counts[2:]) / 4)[is_repeated]
    between = ((means[1:-1] - (means[:-2] + means[2:]) / 2)[is_repeated] ** 2 * precisions).mean()
    within, variance = (squares - sums * means).sum() / n_repeats, squares.sum() / counts.sum()
    kurtosis = max(float((target**4).mean()) / variance**2 - 3, 0)
    error = np.sqrt((2 + 2 * kurtosis) / n_repeats + 4 / len(precisions))
    z = np.log(min((between + 0.01 * variance) / (within + 0.01 * variance), 20)) / error
    return z, (between - within) / (1.5 * precisions.mean()) / max(variance - within, 1e-12)


def describe(
    treatments: Sequence[Treatment],
    profiles: Mapping[Hashable, Profile],
    crosses: Sequence[Key],
    labels: Mapping[Hashable, str],
    has_joint: bool,
) -> dict[str, list[Any]]:
    """The columns of `plan_`. A column that is dropped unread has no profile."""
    crossed = list(map(columns_of, crosses))
    rows = []
    for treatment in treatments:
        name, profile = treatment.column, profiles.get(treatment.column)
        partners = dict.fromkeys(other for group in crossed if name in group for other in group if other != name)
        own = [
            (rank, cross.resolved(labels.__getitem__)) for rank, cross in enumerate(crosses) if crossed[rank][0] == name
        ]
        rows.append(
            {
                "column": labels[name],
                "kind": treatment.kind,
                "distinct": profile and profile.n_distinct,
                "missing": profile and 1 - profile.n_present / len(profile.column),
                "misfits": profile and profile.n_misfits,
                "treatment": _in_words(treatment, has_joint),
                "crossed_with": ", ".join(labels[other] for other in partners),
                "recipe": json.dumps(to_json([list(_renamed(treatment, labels.__getitem__)), own])),
            }
        )
    return {name: [row[name] for row in rows] for name in rows[0]}


def read_plan(plan: Any, labels: Mapping[Hashable, str]) -> tuple[list[Treatment], dict[Hashable, str], list[Key]]:
    """The treatments in an earlier `plan_`, the kinds that were edited in it since, and its crosses."""
    try:
        table = read_frame(plan)
        kinds, recipes = (to_python(TEXT, table.column(name).decoded().values) for name in ("kind", "recipe"))
        entries = [from_json(json.loads(recipe)) for recipe in recipes]
        saved = [Treatment(name, kind, how and Parsing(*how), *rest) for (name, kind, how, *rest), _ in entries]
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(
            f"plan must be the plan_ of a TableEncoder, with its 'kind' and 'recipe' columns, got {quote(plan)}. "
            "An encoder from before plan= has no recipes: fit it once more."
        ) from error
    names: dict[Hashable, Hashable] = {label: name for name, label in labels.items()}
    if absent := [one.column for one in saved if one.column not in names and (one.keys or one.is_read_directly)]:
        raise ValueError(
            f"X lacks the columns {quote(absent)}, which the plan uses. Add them, or drop their rows of it."
        )
    present = [(one, kind) for one, kind in zip(saved, kinds, strict=True) if one.column in names]
    edited = {names[one.column]: kind for one, kind in present if kind != one.kind}
    listed = {one.column for one, _ in present}
    crosses = [cross for _, cross in sorted(entry for _, own in entries for entry in own)]
    crosses = [cross for cross in crosses if listed.issuperset(columns_of(cross))]
    treatments = [_renamed(one, names.__getitem__) for one, _ in present]
    return treatments, edited, [cross.resolved(names.__getitem__) for cross in crosses]


def _renamed(treatment: Treatment, rename: Callable[[Any], Hashable]) -> Treatment:
    fields = ("means", "levels", "details", "words")
    keys: dict[str, Any] = {field: [key.resolved(rename) for key in getattr(treatment, field)] for field in fields}
    return treatment._replace(column=rename(treatment.column), **keys)


def _in_words(treatment: Treatment, has_joint: bool) -> str:
    steps = []
    if treatment.is_number:
        steps.append("kept as seconds" if treatment.kind == "date" else "kept")
    if treatment.flags_gaps:
        steps.append("gaps filled with the median and flagged" if treatment.is_number else "gaps flagged")
    if treatment.means:
        steps.append("one-hot" if treatment.one_hot else f"mean and count by {_listed(treatment.means)}")
    if has_joint and (keys := [*treatment.keys, *treatment.words]):
        steps.append(f"joint model by {_listed(keys)}")
    if steps and treatment.parsing and (treatment.parsing.from_text or treatment.parsing.kind == "seconds"):
        steps.insert(0, f"read as {'trimmed ' * (treatment.parsing.kind == 'text')}{treatment.parsing}")
    return "; ".join(steps) or "dropped"


def _listed(keys: Sequence[Key]) -> str:
    def name(key: Key) -> str:
        if isinstance(key, Bins):
            return f"{key.bins} bins"
        return key.part if isinstance(key, DatePart) else key.unit if isinstance(key, Words) else "value"

    return ", ".join(map(name, keys))
