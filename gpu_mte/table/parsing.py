"""Reading a column as its kind, whatever type it arrives in. Each distinct cell is read once, on the host."""

import re
from collections import Counter
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, HOST, Backend
from gpu_mte.data.column import EMPTY, FLOAT, NANOSECONDS, TEXT, Column, categorical_column, exact_text, is_missing
from gpu_mte.data.frames import Frame, read_column
from gpu_mte.data.spelling import MISSING_MARKERS
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import ColumnTypeError, DataWarning, quote, warn

COMMA, MONTH_FIRST, DAY_FIRST, YEAR_FIRST = "a decimal comma", "the month first", "the day first", "the year first"
_FORMAT_2 = "the rounding of format 2"

# Signs or brackets and a currency; digits, grouped or not, where "12.-" is 12; and a unit, signs or a bracket.
_AMOUNT = re.compile(
    r"""(?P<before>[-+(\ ]* (?P<prefix>[A-Z]{0,3}[$¢-¥฿₠-⃀%]|[A-Z]{3}\ |(Rs|Rp|RM|kr|Fr)[.,]?)? [-+(\ ]*)
    (?=\.?\d) (?P<digits>(\d*|[1-9](\d{0,2}([,'\ ]\d{3})+|\d?(,\d\d)+,\d{3})) (\.-|\.\d*)? ([eE][-+]?\d{1,3})?)
    (?P<after>\)?\ ? (?P<suffix>[^\d\s.,()+-][^\d()+-]{0,11}[23]?)? [-+)\ ]*)""",
    re.VERBOSE,
)
_SWAP_MARKS = str.maketrans(".,", ",.")
_SIGNS = str.maketrans("\u2212\u2013\u2019\u066b\u066c\u066a年月", "--'.,%--", "日\u200e\u200f")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NUMERIC_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d\d|\d{4})\b"
_TO_ISO = {MONTH_FIRST: r"\3-\1-\2", YEAR_FIRST: r"\3-\1-\2", DAY_FIRST: r"\3-\2-\1"}
_SHORT_YEAR = r"^((?:\d\d?[-/. ]\w+|[A-Za-z]+[-/. ]\d\d?)[-/., ]+|[A-Za-z]{3}-)"
# pandas makes a date of nearly anything. It is given only those that start with year and month, or name the month.
_DATE = r"(?i)^\d{4}[-/.](0?[1-9]|1[0-2])([-/.]\d|$)|^[12]\d{7}$|(\b|\d)(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
_UNTIDY = r"^$|^ | $|[^ -~]"
_ZONE = r":\d\d(\.\d+)? ?(Z|[-+]\d\d)"
_LIKE_A_TIME = r"^\d\d?[-/. ]+[\pL\d]+[-/. ]+\d{4}\b|^\d{4}-\d\d?-\d\d?( |T|$)|(^| )\d+:\d\d(:\d\d)?( |$)"
_TYPED = dict.fromkeys(("amounts", "seconds", "booleans"), "number")
_TYPED |= {"datetimes": "datetime", "zoned datetimes": "datetime with a time zone"}
_ASKED = {"number": ("amounts", "seconds"), "date": ("datetimes", "zoned datetimes"), "boolean": ("booleans",)}
_ASKED["number or code"] = _ASKED["number"]
_NEARLY_ALL, _N_SAMPLED, _LONGEST = 0.9, 200, 100
_FEW = 32
"""With no more distinct values, a column loses little as a category."""


class Parsing(NamedTuple):
    kind: str
    """One of "text", "booleans", "amounts", "seconds", "datetimes" and "zoned datetimes"."""
    unit: str = ""
    convention: str = ""
    """`COMMA`, or the order of a date such as 01/02/2024. Without an order, such a date does not fit."""
    from_text: bool = False
    """Whether the training column needed it. Otherwise it serves later batches alone."""
    misfits: float = 0.0
    """The share of the training cells that did not fit."""

    def __str__(self) -> str:
        return self.kind + f" in {self.unit}" * bool(self.unit) + f" with {self.convention}" * bool(self.convention)

    @classmethod
    def from_format_2(cls, saved: str) -> "Parsing":
        """From words such as "amounts in $" or "datetimes like %d.%m.%Y"."""
        if saved == "seconds":
            return cls(saved, convention=_FORMAT_2)
        words, _, form = saved.partition(" like ")
        kind, _, unit = words.partition(" in ")
        return cls(kind, unit, form and (DAY_FIRST if form.startswith("%d") else MONTH_FIRST), from_text=True)


class Spellings(NamedTuple):
    """How later cells find the categories of a text column."""

    safe: dict[str, str]
    """The category of each `_plain_form`, unless it has several, or has letters where case tells categories apart."""
    shared: dict[str, list[str]]
    """The categories of each plain form that has several."""

    @classmethod
    def of(cls, categories: list[str]) -> "Spellings":
        groups: dict[str, list[str]] = {}
        for text in sorted(categories):
            groups.setdefault(_plain_form(text), []).append(text)
        shared = {form: texts for form, texts in groups.items() if len(texts) > 1}
        case_matters = any(map(str.islower, shared))
        forms = [form for form in groups if form not in shared and not (case_matters and form.islower())]
        return cls({form: groups[form][0] for form in forms}, shared)


def read_raw(frame: Frame, name: Hashable, backend: Backend) -> Column:
    """Numbers or dates beside text, as a spreadsheet gives them, all become text."""
    try:
        return frame.column(name, backend)
    except ColumnTypeError:
        cells = [None if is_missing(cell) else cell for cell in frame.native_column(frame.position(name))]
        texts = [cell for cell in cells if isinstance(cell, str)]
        has_lost_zeros = any(re.fullmatch(r"0\d+", text) for text in texts)  # Beside "007", 12 may have been "012".
        if not texts or has_lost_zeros or any(isinstance(cell, list | dict) for cell in cells):
            raise
        return read_column([None if cell is None else spell(cell) for cell in cells], name)


def choose_parsing(
    column: Column, asked: str | None, decimal: str | None, dayfirst: bool | None, backend: Backend
) -> Parsing | None:
    """How a training column is read. `asked` is its entry in `kinds`. None leaves bytes, UUIDs and the like alone."""
    mark = None if decimal is None else COMMA if decimal == "," else ""
    order = None if dayfirst is None else DAY_FIRST if dayfirst else MONTH_FIRST
    type = column.type
    if type.name == "datetime":
        return Parsing("zoned datetimes" if type.zone else "datetimes", convention=order or "")
    if type.name in ("bool", "duration", "time"):
        return Parsing("booleans" if type.name == "bool" else "seconds")
    if type == EMPTY or (type != TEXT and asked != "date"):
        return Parsing("amounts", convention=mark or "") if type.kind == "number" else None
    cells, _, counts = _distinct_cells(column, backend)
    if (asked is None or asked in _ASKED) and (parsing := _best_parsing(column, cells, counts, asked, (mark, order))):
        return parsing
    if asked in _ASKED:
        raise ColumnTypeError(f"kinds calls column {column.name!r} a {asked}, but no cell reads as one. Convert it.")
    if asked is None and len(cells) <= 100:
        shared = Spellings.of(list({_read_text(cell, None) or "" for cell in cells.to_pylist()})).shared
        if texts := next((texts for form, texts in shared.items() if form.islower()), None):
            both = f"Column {column.name!r} has both {quote(texts[0])} and {quote(texts[1])}, which are kept apart"
            warn(f"{both}. Spell them alike, or confirm it with kinds={ {column.name: 'category'} }.", DataWarning)
    untidy = cells.filter(_matches(cells, _UNTIDY)).to_pylist()
    return Parsing("text", from_text=any(_read_text(text, None) != text for text in untidy))


def _best_parsing(
    column: Column, cells: pa.Array, counts: Array, asked: str | None, preferred: Collection[str | None]
) -> Parsing | None:
    """The parsing that most rows fit, or None to leave them as text. `preferred` are the conventions in the options."""
    if cells.nbytes > _LONGEST * len(cells) and asked is None:
        return None
    is_present = ~_is_blank(cells)
    texts, counts = _tidy(cells.filter(is_present)), counts[is_present]
    candidates, resemblance = _candidates(texts, asked)
    if not candidates:
        return None
    values = {one: _read(texts, one) for one in candidates}
    shares = {one: float(counts[_is_valid(values[one])].sum() / counts.sum()) for one in candidates}
    ranks = {one: (one.convention in preferred and share >= _NEARLY_ALL, share) for one, share in shares.items()}
    tied = [one for one in candidates if ranks[one] == max(ranks.values())]
    tied = [one for one in tied if one.kind == tied[-1].kind]  # 20230205 is a date rather than an amount.
    if len(tied) > 1 and tied[-1].convention == YEAR_FIRST:  # Days that are taken for years span three decades.
        *others, own = (np.ptp(values[one].drop_null().cast("int64")) for one in tied)
        tied = tied[-1:] if 2 * own < min(others) else tied[:-1]
    best = tied[0]._replace(from_text=True, misfits=1 - shares[tied[0]])
    if asked is None and _stays_text(column, texts, counts, ~_is_valid(values[tied[0]]), best, resemblance):
        return None
    if rivals := [one for one in tied if one.unit == best.unit and not values[one].equals(values[tied[0]])]:
        options = "decimal='.' or decimal=','" if best.kind == "amounts" else "dayfirst=True or dayfirst=False"
        ours, theirs = (one.convention or "a decimal point" for one in (best, rivals[0]))
        warn(f"Column {column.name!r} is read with {ours}, but fits {theirs} as well. Set {options}.", DataWarning)
    return best


def _stays_text(
    column: Column, texts: pa.Array, counts: Array, is_stray: Array, parsing: Parsing, resemblance: float
) -> bool:
    """Whether parsing would lose too many cells, or merge codes. A near miss gets a warning, as do lost digits."""
    repeats = counts.sum() >= 2 * len(texts)
    stays = 1 - parsing.misfits < _NEARLY_ALL or (repeats and (counts[is_stray] > 1).sum() > min(3, len(texts) / 10))
    if parsing.kind == "amounts" and re.fullmatch("([A-Z]{3})?", parsing.unit):
        is_label = column.indices is not None or _matches(texts, r"^([A-Z]{3} )?(0\d+|\d{19,})$").any()
        if is_label and _matches(texts, "[.,]").mean() < 0.5:
            return True
        is_version = _matches(texts, r"^\d+\.\d*[1-9]0+$") & np.asarray(pc.is_in(pc.utf8_rtrim(texts, "0"), texts))
        if repeats and is_version.any():  # 1.10 beside 1.1.
            is_stray, stays = is_version, True
    is_near = len(texts) > _FEW and max(1 - parsing.misfits, resemblance * (not repeats)) >= 0.5
    is_stray = is_stray if stays else is_stray & _matches(texts, r"^[^#]*\d")  # Unlike TBD or #DIV/0!.
    if is_stray.any() and (is_near or not stays):
        kinds = {column.name: "date" if "datetimes" in parsing.kind else "number"}
        warn(
            f"Column {column.name!r} looks like {parsing}, but for {counts[is_stray].sum():,} cells like "
            f"{quote(pc.min(texts.filter(is_stray)).as_py())}, so {'it stays text' if stays else 'those become gaps'}. "
            f"Mend them, or settle it with kinds={kinds}, which makes gaps of them, or with 'category' or 'drop'.",
            DataWarning,
        )
    return bool(stays)


def _candidates(texts: pa.Array, asked: str | None) -> tuple[list[Parsing], float]:
    """The parsings that do best on a sample, likeliest first; and the share of it that resembles any number or time."""
    if len(texts) and (asked == "boolean" or (asked is None and _matches(texts, "(?i)^(true|false)$").all())):
        return [Parsing("booleans")], 1.0
    sample = texts.take(np.arange(0, len(texts), max(1, -(-len(texts) // _N_SAMPLED))))
    if not _matches(sample, r"\d").any():
        return [], 0.0
    found = (_AMOUNT.fullmatch(text) or _AMOUNT.fullmatch(text.translate(_SWAP_MARKS)) for text in sample.to_pylist())
    units = [unit for unit, _ in Counter(map(_unit, filter(None, found))).most_common(5)]
    # 950 beside 1.250 is likelier to be 1250.
    has_point, has_comma = _matches(texts, r"\."), _matches(texts, ",")
    marks = [COMMA, ""] if has_point.any() and not has_point.all() and not has_comma.any() else ["", COMMA]
    orders = [MONTH_FIRST, DAY_FIRST, YEAR_FIRST] if _matches(texts, _NUMERIC_DATE).any() else [""]
    dates = "zoned datetimes" if _matches(sample, _ZONE + "|UTC|GMT").mean() > 0.5 else "datetimes"
    candidates = [Parsing("amounts", unit, mark) for unit in units for mark in marks]
    candidates += [Parsing("seconds"), *(Parsing(dates, "", order) for order in orders)]
    fits = {one: _is_valid(_read(sample, one)) for one in candidates if asked is None or one.kind in _ASKED[asked]}
    resemblance = np.any([*fits.values(), _matches(sample, _LIKE_A_TIME)], axis=0).mean()
    if not (most := max(map(np.sum, fits.values()))):
        return [Parsing(dates)] if asked is None and resemblance >= 0.5 else [], resemblance
    return [one for one, own in fits.items() if (asked or resemblance >= 0.3) and own.sum() >= 0.7 * most], resemblance


def parse(column: Column, parsing: Parsing | None, spellings: Spellings | None, backend: Backend) -> tuple[Column, int]:
    """The column as its kind, and how many cells did not fit and are gaps."""
    if parsing is None or column.type == EMPTY or column.type.kind == _TYPED.get(parsing.kind):
        return column, 0
    if parsing.kind == "seconds" and column.type.name in ("duration", "time"):
        tick = float(NANOSECONDS[column.type.unit])
        seconds = column.values * (tick / 1e9) if parsing.convention == _FORMAT_2 else column.values * tick / 1e9
        return replace(column, type=FLOAT, values=seconds), 0
    cells, codes, counts = _distinct_cells(column, backend)
    if parsing.kind != "text":
        parsed = read_column(values := _read(_tidy(cells), parsing), column.name)
        rows = categorical_column(replace(parsed, values=backend.asarray(parsed.values)), codes - FIRST, codes < FIRST)
        return rows.decoded(), _count_misfits(column.name, cells, _is_valid(values), counts, parsing)
    if column.type == TEXT and spellings is None and not _matches(cells, _UNTIDY).any():
        return column, 0
    if column.type != TEXT and spellings and (lost := spellings.shared.keys() & set(cells.to_pylist())):
        cause = f"Column {column.name!r} held text, and as numbers {quote(spellings.shared[min(lost)])}"
        warn(f"{cause} cannot be told apart. Read it as text, as with dtype=str.", DataWarning)
    texts = pa.array([_read_text(cell, spellings) for cell in cells.to_pylist()], pa.large_string())
    return categorical_column(read_column(texts, column.name), codes - FIRST, codes < FIRST), 0


def parse_target(column: Column, decimal: str | None, backend: Backend) -> Column:
    """Many distinct amounts written as text, such as "8.90%", are not classes."""
    if column.type != TEXT or column.indices is not None:
        return column
    cells, _, counts = _distinct_cells(column, backend)
    if len(cells) <= 20 or _matches(cells, r"[.,%\p{Sc}]").mean() <= 0.5:
        return column
    parsing = _best_parsing(column, cells, counts, None, [{".": "", ",": COMMA}.get(decimal or "")])
    if parsing is None or parsing.kind != "amounts":
        return column
    if parsing.misfits:
        raise ColumnTypeError(
            f"Target {column.name!r} holds {parsing} as text, but some cells are not. Mend those or make them missing; "
            "or if these are classes, set target_type='multiclass'."
        )
    parsed, _ = parse(column, parsing, None, backend)
    return replace(parsed, type=FLOAT, values=parsed.values.astype("float64"))


def parse_one(value: Any, name: Hashable, parsing: Parsing, spellings: Spellings | None) -> Any:
    """`parse` for one cell."""
    if value is None or (type(value) in (int, float, bool) and _TYPED.get(parsing.kind) == "number"):
        return value
    if isinstance(value, str) and parsing.kind == "text":
        return _read_text(value, spellings)
    parsed, _ = parse(column := read_column([value], name), parsing, spellings, HOST)
    return value if parsed is column else parsed.to_list()[0]


def _distinct_cells(column: Column, backend: Backend) -> tuple[pa.Array, Array, Array]:
    """The distinct cells as text, each row's code, and on the host the number of rows of each cell."""
    distinct, codes = Vocabulary.learn(column, backend)
    cells = to_host(distinct.values)
    if column.type != TEXT:
        cells = pa.array(map(spell, Column("", distinct.type, cells).to_list()), pa.large_string())
    return cells, codes, to_host(backend.xp.bincount(codes, minlength=distinct.size))[FIRST:]


def spell(value: object) -> str:
    """As a file held it before a reader took it for a number."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_text(text: str, spellings: Spellings | None) -> str | None:
    """Trimmed, with plain spaces and composed accents."""
    text = normalize("NFC", text.strip().replace("\xa0", " "))
    return (text if spellings is None else spellings.safe.get(_plain_form(text), text)) or None


def _plain_form(text: str) -> str:
    """What is left of a category if case, character width, a final period and padding zeros are ignored."""
    text = normalize("NFKC", text).casefold().removesuffix(".")
    return exact_text(text) if re.fullmatch(r"[-+]?\d+(\.\d+)?", text) else text


def _read(texts: pa.Array, parsing: Parsing) -> pa.Array:
    """Null where a cell does not fit."""
    if parsing.kind.endswith("datetimes"):
        return _read_datetimes(texts, parsing)
    if parsing.kind == "seconds":
        return _read_seconds(texts)
    if parsing.kind == "booleans":
        return pa.array([_BOOLEANS.get(text.lower()) for text in texts.to_pylist()], pa.bool_())
    amounts = [_read_amount(text, parsing) for text in texts.to_pylist()]
    with suppress(pa.ArrowInvalid, OverflowError):
        return pa.array(amounts)  # Whole numbers stay exact.
    return pa.array([None if amount is None else float(amount) for amount in amounts])


def _tidy(cells: pa.Array) -> pa.Array:
    """Trimmed, and with the digits and signs of other scripts in ASCII."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        texts = (normalize("NFKC", text).translate(_SIGNS) for text in cells.to_pylist())
        cells = pa.array((re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text) for text in texts), cells.type)
    return pc.utf8_trim_whitespace(cells)


def _is_blank(cells: pa.Array) -> Array:
    return np.asarray(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(MISSING_MARKERS)))


def _is_valid(values: pa.Array) -> Array:
    return np.asarray(values.is_valid())


def _matches(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _unit(match: re.Match[str]) -> str:
    unit = ((match["prefix"] or "") + (match["suffix"] or "")).replace(",", "").replace(".", "").strip()
    return unit.removesuffix("s") if len(unit) > 2 else unit


def _read_amount(text: str, parsing: Parsing) -> float | None:
    match = _AMOUNT.fullmatch(text.translate(_SWAP_MARKS) if parsing.convention == COMMA else text)
    if match is None:
        return float(text) if re.fullmatch(r"(?i)[-+]?inf(inity)?", text) else None
    digits, unit, marks = re.sub("[,' ]|-$", "", match["digits"]), _unit(match), match["before"] + match["after"]
    amount = int(digits) if digits.isdigit() and len(digits) < 20 else float(digits)
    # A symbol may be left out, but not letters: 950 beside 1.2k is not 950k.
    if unit != parsing.unit and (unit or (amount and parsing.unit[-1].isalpha())):
        return None
    return -amount if "-" in marks or "(" in marks else amount


def _read_datetimes(texts: pa.Array, parsing: Parsing) -> pa.Array:
    import pandas as pd

    type = pa.timestamp("us", None if parsing.kind == "datetimes" else "UTC")
    with suppress(pa.ArrowInvalid):
        return texts.cast(type)  # Clean ISO text, ten times as fast.
    if parsing.convention == YEAR_FIRST:
        texts = _replace(texts, (r"^(\d\d)[-/.](\d\d?)[-/.](\d\d?)\b", r"\2/\3/\1"))
    texts = _replace(
        texts,
        (_SHORT_YEAR + r"(69|[7-9]\d)([ ,T]|$)", r"\119\2\3"),
        (_SHORT_YEAR + r"(\d\d)([ ,T]|$)", r"\120\2\3"),
        (_NUMERIC_DATE, _TO_ISO.get(parsing.convention, "")),
        (r" ?(UTC|GMT)$", "Z"),
        (r" [A-Z]{1,2}[SDE]T\b", ""),  # EST and the like name no one offset, so the clock's time is kept.
    )
    texts, is_afternoon = _without_am_pm(texts)
    fits = _matches(texts, _DATE) & _matches(texts, r"\d{4}") & (_matches(texts, _ZONE) == bool(type.tz))
    moments = pd.to_datetime(pc.if_else(fits, texts, None).to_pandas(), format="mixed", utc=True, errors="coerce")
    read = pa.array(moments + pd.to_timedelta(12 * is_afternoon, "h")).cast(type, safe=False)
    # pandas 2 holds only the years 1678 to 2261, and tables write "never" as 12/31/9999.
    far = pc.if_else(fits & _matches(texts, r"^(0\d|1[0-6]|2[2-9]|[3-9]\d)\d\d-"), texts, None)
    return pc.coalesce(read, pc.strptime(far, "%Y-%m-%d", "us", error_is_null=True).cast(type))


def _read_seconds(texts: pa.Array) -> pa.Array:
    """Times of day and lengths of time."""
    import pandas as pd

    texts, is_afternoon = _without_am_pm(texts)
    texts = _replace(texts, (r"^([01]?\d|2[0-3]):\d\d$", r"\0:00"))
    lengths = pd.to_timedelta(pc.if_else(_matches(texts, r"\d:\d\d:\d\d"), texts, None).to_pandas(), errors="coerce")
    return pa.array(lengths.dt.total_seconds() + 12 * 3600 * is_afternoon)


def _without_am_pm(texts: pa.Array) -> tuple[pa.Array, Array]:
    """The clocks from 0 to 11 o'clock, and flags for the afternoon. pandas is slow at AM and PM."""
    clock, noon = r"(?i)\b(?:12|(0?\d|1[01]))(:\d\d[\d:.]*) ?", r"\.?m\b\.?"
    plain = _replace(texts, (clock + "[ap]" + noon, r"00\1\2"), (r"\b0*(\d\d:\d\d)", r"\1"))
    return plain, _matches(texts, clock + "p" + noon)


def _replace(texts: pa.Array, *rules: tuple[str, str]) -> pa.Array:
    for pattern, replacement in rules:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _count_misfits(name: Hashable, cells: pa.Array, fits: Array, counts: Array, parsing: Parsing) -> int:
    is_misfit = ~fits & ~_is_blank(cells)
    n_misfits, n_cells = int(counts[is_misfit].sum()), int(counts[is_misfit | fits].sum())
    if n_misfits > (parsing.misfits + 0.1) * n_cells:
        message = (
            f"Column {name!r} held {parsing} in training, but {n_misfits:,} of {n_cells:,} cells now do not read as "
            f"such, like {quote(cells[is_misfit.argmax()].as_py())}. Write them as in training, or make them missing."
        )
        if n_misfits >= 5 and n_misfits > (parsing.misfits + 0.2) * n_cells:
            raise ColumnTypeError(message)
        warn(f"{message} They are encoded as gaps.", DataWarning)
    return n_misfits
