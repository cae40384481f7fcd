"""Columns that are not yet what they stand for: dates and amounts written as text, and lengths of time.

A parsing is named in words, as `plan_` shows it: "amounts", "amounts in $", "datetimes like %d.%m.%Y".
"""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import to_host
from gpu_mte.backends import Backend
from gpu_mte.data.column import FLOAT, NANOSECONDS, TEXT, Column, to_arrow
from gpu_mte.data.frames import Frame, read_column
from gpu_mte.data.plain_columns import read_arrow
from gpu_mte.data.spelling import means_missing
from gpu_mte.errors import ColumnTypeError, DataWarning, warn

_SECONDS, _AMOUNTS, _IN, _LIKE = "seconds", "amounts", "amounts in ", "datetimes like "
_ISO = {"datetimes": pa.timestamp("us"), "zoned datetimes": pa.timestamp("us", "UTC")}
_DATES = ("%m/%d/%Y", "%d/%m/%Y", "%m-%d-%Y", "%d-%m-%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_UNITS = "$€£¥₹%"
_WITH_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_HAS_YEAR = re.compile(r"^\d{4}/|[-/. ]\d{4}( |$)")
_N_TRIED = 100  # Arrow is slow to fail on many rows.
_NEARLY_ALL = 0.9


def choose_parsing(column: Column, as_number: bool = False) -> str | None:
    """What all of a column can be read as. Dates that fit both day first and month first are not guessed at."""
    if column.type.name in ("duration", "time"):
        return _SECONDS
    if column.type != TEXT or (column.indices is not None and not as_number):
        return None
    sample = _first_texts(column)
    if len(sample) and not _parsings_of(sample):
        return None
    texts = _present(column)
    fitting = _parsings_of(texts[:_N_TRIED]) if len(texts) else []
    fitting = [parsing for parsing in fitting if _fits(texts, parsing)]
    if len(fitting) != 1 or (fitting == [_AMOUNTS] and not as_number and _may_be_codes(texts)):
        return None
    return fitting[0]


def warn_if_spoiled(column: Column) -> None:
    """For a column that is dropped as an id: a few stray values may be all that kept it from being parsed."""
    if column.type != TEXT:
        return
    sample = _first_texts(column)
    fitting = Counter(parsing for row in range(len(sample)) for parsing in _parsings_of(sample[row : row + 1]))
    for parsing, count in fitting.most_common(1):
        if count < _NEARLY_ALL * len(sample) or (parsing == _AMOUNTS and not _has_marks(sample)):
            return
        stray = _first_misfit(_present(column), parsing)
        if stray is not None:
            warn(
                f"Column {column.name!r} looks like {parsing}, but {stray!r} is not one, so the column is taken for "
                "an id and dropped. Mend such values, or make them missing.",
                DataWarning,
            )


def parse(column: Column, parsing: str) -> Column:
    """A column that needs no parsing, or cannot be meant for it, is left as it is."""
    if parsing == _SECONDS and column.type.name in ("duration", "time"):
        return replace(column, type=FLOAT, values=column.values * (NANOSECONDS[column.type.unit] / 1e9))
    if parsing == _SECONDS or column.type != TEXT:
        return column
    texts = _texts(column)
    try:
        return read_arrow(_convert(texts, parsing), column.name)
    except pa.ArrowInvalid:
        raise ColumnTypeError(
            f"Column {column.name!r} held {parsing} as text in training, but {_first_misfit(texts, parsing)!r} is not "
            "one. Mend that value, or make it missing."
        ) from None


def parse_one(value: Any, name: Hashable, parsing: str) -> Any:
    column = read_column([value], name)
    parsed = parse(column, parsing)
    if parsed is column:
        return value
    return None if parsed.missing is not None else to_arrow(parsed.type, parsed.values)[0].as_py()


class ParsedFrame(Frame):
    """A frame whose columns are read and parsed once, however many keys use them."""

    def __init__(self, frame: Frame, parsings: Mapping[Hashable, str]) -> None:
        self._frame, self._parsings, self._columns = frame, parsings, dict[Hashable, Column]()
        self._data = frame.native
        self.place, self.has_names, self.library = frame.place, frame.has_names, frame.library
        self._describe(frame.names, frame.n_rows)

    def native_column(self, position: int) -> Any:
        return self._frame.native_column(position)

    def column(self, name: Hashable, backend: Backend | None = None) -> Column:
        if name not in self._columns:
            column = self._frame.column(name, backend)
            self._columns[name] = parse(column, self._parsings[name]) if name in self._parsings else column
        return self._columns[name]


def _parsings_of(texts: pa.Array) -> list[str]:
    first = texts[0].as_py()
    candidates = [_AMOUNTS, *(_IN + unit for unit in _UNITS if unit in first)]
    if sum(map(str.isdigit, first)) >= 5:
        candidates += _ISO
    if _HAS_YEAR.search(first):
        candidates += [_LIKE + date + clock for date in _DATES for clock in _CLOCKS]
    return [parsing for parsing in candidates if _fits(texts, parsing)]


def _convert(texts: pa.Array, parsing: str) -> pa.Array:
    """Raises `ArrowInvalid` unless every text fits."""
    if parsing in _ISO:
        return texts.cast(_ISO[parsing])
    if parsing.startswith(_LIKE):
        moments = pc.strptime(texts, parsing.removeprefix(_LIKE), "us")
        if pc.any(pc.less(pc.year(moments), 1000)).as_py():
            raise pa.ArrowInvalid("A year of two digits has no century.")
        return moments
    if parsing.startswith(_IN):
        texts = pc.utf8_trim_whitespace(pc.replace_substring(texts, parsing.removeprefix(_IN), "", max_replacements=1))
    if pc.any(pc.match_substring(texts, ",")).as_py():
        texts = pc.if_else(
            pc.match_substring_regex(texts, _WITH_THOUSANDS), pc.replace_substring(texts, ",", ""), texts
        )
    return texts.cast(pa.float64())


def _fits(texts: pa.Array, parsing: str) -> bool:
    try:
        _convert(texts, parsing)
    except pa.ArrowInvalid:
        return False
    return True


def _first_misfit(texts: pa.Array, parsing: str) -> str | None:
    while len(texts) > 1:
        half = len(texts) // 2
        texts = texts[half:] if _fits(texts[:half], parsing) else texts[:half]
    return None if _fits(texts, parsing) else str(texts[0].as_py())


def _has_marks(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, "[.,]")).as_py())


def _may_be_codes(texts: pa.Array) -> bool:
    """Digits alone stay text if they repeat, are padded like "007", or are too many for a float."""
    if _has_marks(texts):
        return False
    is_code = pc.match_substring_regex(texts, r"^0\d|\d{16}|[^-\d]")
    return bool(pc.any(is_code).as_py() or len(texts.unique()) < max(_NEARLY_ALL * len(texts), _N_TRIED))


def _texts(column: Column) -> pa.Array:
    """One for each row, and null for a gap."""
    texts = _without_blanks(to_host(column.decoded().values))
    return texts if column.missing is None else pc.if_else(to_host(column.missing), None, texts)


def _present(column: Column) -> pa.Array:
    return _texts(column).drop_null()


def _first_texts(column: Column) -> pa.Array:
    """Most columns fail on these, and so never leave a device."""
    return _without_blanks(to_host(column.take(np.arange(min(len(column), _N_TRIED))).decoded().values)).drop_null()


def _without_blanks(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    wordy = texts.filter(pc.invert(pc.match_substring_regex(texts, r"\d"))).unique().to_pylist()
    blanks = list(filter(means_missing, wordy))
    return pc.if_else(pc.is_in(texts, pa.array(blanks, texts.type)), None, texts) if blanks else texts
