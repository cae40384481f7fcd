"""How two keys that do not match may still be one value, written or stored in two ways."""

import datetime as dt
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

_MISSING_MARKERS = {
    "",
    "-",
    "?",
    "\\n",
    "#n/a",
    "n/a",
    "na",
    "<na>",
    "nan",
    "nat",
    "none",
    "null",
    "missing",
    "unknown",
}
_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:\.(\d*?)0*)?")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff]")

MISSING_SPELLING = "how a missing value is spelled"


class Likeness(NamedTuple):
    known: Any
    difference: str
    """Completes "They differ in ..."."""


def means_missing(value: Any) -> bool:
    """None, or text that readers and writers of tables use for it."""
    return value is None or (isinstance(value, str | bytes) and _text(value).strip().lower() in _MISSING_MARKERS)


class KnownSpellings:
    """Known values, most common first and None for missing, arranged to find the one that a new value resembles."""

    def __init__(self, values: Iterable[Any], with_rounding: bool) -> None:
        """`with_rounding` is for values that may have lost digits: floats and datetimes, but not integer ids."""
        self._values = dict.fromkeys(values)
        self._roundings = _ROUNDINGS if with_rounding else {}
        self._by_form: dict[Any, Any] = {}
        self.variants: set[Any] = set()
        """Known values that are themselves another spelling of a more common one."""
        for value in self._values:
            if value is None or isinstance(value, str | bytes):
                if self._by_form.setdefault(_plain_form(value), value) != value:
                    self.variants.add(value)
            else:
                for difference, rounded in self._rounded(value):
                    self._by_form.setdefault((difference, rounded), value)

    def resembled_by(self, value: Any) -> Likeness | None:
        if value is None or isinstance(value, str | bytes):
            if (form := _plain_form(value)) not in self._by_form:
                return None
            known = self._by_form[form]
            return Likeness(
                known, MISSING_SPELLING if value is None or form is None else _text_difference(known, value)
            )
        for difference in self._roundings:
            if (difference, value) in self._by_form:
                return Likeness(self._by_form[difference, value], difference)
        return next((Likeness(rounded, how) for how, rounded in self._rounded(value) if rounded in self._values), None)

    def _rounded(self, value: Any) -> list[tuple[str, Any]]:
        return [
            (name, round_off(value)) for name, (kind, round_off) in self._roundings.items() if isinstance(value, kind)
        ]


def _repair_decoding(text: str) -> str:
    """UTF-8 that was read as Windows-1252 or Latin-1."""
    for encoding in () if text.isascii() else ("cp1252", "latin-1"):
        with suppress(UnicodeError):
            return text.encode(encoding).decode()
    return text


def _plain_number(text: str) -> str:
    match = _NUMBER.fullmatch(text.strip())
    return text if match is None else text.replace(match[0], f"{match[1] or ''}{match[2]}.{match[3] or ''}")


def _float32(number: float) -> float:
    return float(np.float32(number)) if abs(number) < 1e38 else number


def _cut(time: dt.datetime, **parts: Any) -> dt.datetime:
    """With these parts replaced, and without pandas' nanoseconds."""
    return dt.datetime.combine(time.date(), time.timetz()).replace(**parts)


_TIDYINGS: dict[str, Callable[[str], str]] = {
    "text encoding": _repair_decoding,
    "Unicode form": lambda text: text if text.isascii() else unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)),
    "spaces": lambda text: " ".join(text.split()),
    "quotes": lambda text: text.replace('"', "").replace("'", ""),
    "case": str.casefold,
    "leading or trailing zeros": _plain_number,
}
_ROUNDINGS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "digits that float64 cannot hold": (int | Decimal, float),
    "digits that float32 cannot hold": (int | float, _float32),
    "nanoseconds": (dt.datetime, _cut),
    "microseconds": (dt.datetime, lambda time: _cut(time, microsecond=time.microsecond // 1000 * 1000)),
    "fractions of a second": (dt.datetime, lambda time: _cut(time, microsecond=0)),
    "the time of day": (dt.datetime, lambda time: _cut(time, hour=0, minute=0, second=0, microsecond=0)),
}


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _plain_form(value: str | bytes | None) -> str | None:
    return None if value is None or means_missing(value) else _tidy(value)


def _tidy(value: str | bytes, skipped: str = "") -> str:
    text = _text(value)
    for name, tidy in _TIDYINGS.items():
        if name != skipped:
            text = tidy(text)
    return text


def _text_difference(a: str | bytes, b: str | bytes) -> str:
    """The tidyings without which the two stay apart."""
    needed = [name for name in _TIDYINGS if _tidy(a, name) != _tidy(b, name)]
    return " and ".join(needed) or "spaces"  # A no-break space is undone by either of two.
