"""How two keys that do not match may still be one value, written or stored in two ways."""

import datetime as dt
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from gpu_mte.backends.threads import cached_property

BLANKS = {"", "nan", "n/a", "#n/a", "<na>", "null", "\\n"}
MISSING_MARKERS = BLANKS | {"-", "?", "na", "nat", "none", "missing", "unknown"}
"""Those beyond `BLANKS` are also ordinary names of classes."""
_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:\.(\d*?)0*)?")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff]")


def means_missing(value: Any) -> bool:
    """None, or text that readers and writers of tables use for it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in MISSING_MARKERS)


class KnownSpellings:
    """Known values, most common first and None for missing, arranged to find the one that a new value resembles."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = dict.fromkeys(values)
        self._are_integers = all(isinstance(value, int | None) for value in self._values)

    def resembled_by(self, value: Any) -> tuple[Any, str] | None:
        """Another spelling of the value, and what the two differ in."""
        if value in self._values or (self._are_integers and isinstance(value, Integral)):  # No id is another rounded.
            return None
        if isinstance(value, str | None):
            known = self._by_plain_form.get(_plain_form(value), value)
            return None if known == value else (known, _text_difference(known, value))
        rounded = ((own, difference) for own, difference in _roundings_of(value) if own in self._values)
        return self._by_rounding.get(value) or next(rounded, None)

    @cached_property
    def variants(self) -> set[str | None]:
        """Known values that are themselves another spelling of a more common one."""
        return {value for value in self._values if isinstance(value, str | None)} - set(self._by_plain_form.values())

    @cached_property
    def _by_plain_form(self) -> dict[str | None, str | None]:
        return {_plain_form(value): value for value in reversed(self._values) if isinstance(value, str | None)}

    @cached_property
    def _by_rounding(self) -> dict[Any, tuple[Any, str]]:
        return {own: (value, how) for value in reversed(self._values) for own, how in _roundings_of(value)[::-1]}


def _repair_decoding(text: str) -> str:
    """UTF-8 that was read as Windows-1252 or Latin-1."""
    for encoding in () if text.isascii() else ("cp1252", "latin-1"):
        with suppress(UnicodeError):
            return text.encode(encoding).decode()
    return text


def _plain_number(text: str) -> str:
    match = _NUMBER.fullmatch(text.strip())
    return text if match is None else text.replace(match[0], f"{match[1] or ''}{match[2]}.{match[3] or ''}")


_TIDYINGS: dict[str, Callable[[str], str]] = {
    "text encoding": _repair_decoding,
    "Unicode form": lambda text: text if text.isascii() else unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)),
    "spaces": lambda text: " ".join(text.split()),
    "quotes": lambda text: text.replace('"', "").replace("'", ""),
    "case": str.casefold,
    "leading or trailing zeros": _plain_number,
}


def _tidy(text: str, skipped: str = "") -> str:
    for name, tidy in _TIDYINGS.items():
        if name != skipped:
            text = tidy(text)
    return text


def _plain_form(value: str | None) -> str | None:
    return None if value is None or means_missing(value) else _tidy(value)


def _text_difference(a: str | None, b: str | None) -> str:
    """The tidyings without which the two stay apart."""
    if a is None or b is None or means_missing(a):
        return "how a missing value is spelled"
    needed = [name for name in _TIDYINGS if _tidy(a, name) != _tidy(b, name)]
    return " and ".join(needed) or "spaces"  # A no-break space is undone by either of two.


def _roundings_of(value: Any) -> list[tuple[Any, str]]:
    """What other types would make of a value, and what each loses."""
    if isinstance(value, dt.datetime):
        day = dt.datetime.combine(value.date(), dt.time(), value.tzinfo)
        time = dt.datetime.combine(value.date(), value.timetz())  # Without pandas' nanoseconds.
        cuts = [time, time.replace(microsecond=time.microsecond // 1000 * 1000), time.replace(microsecond=0)]
        return [*((cut, "fractions of a second") for cut in cuts), (day, "the time of day")]
    if isinstance(value, int | float | Decimal) and -1e38 < value < 1e38:
        return [(float(type(value)), f"digits that {type.__name__} cannot hold") for type in (np.float64, np.float32)]
    return []
