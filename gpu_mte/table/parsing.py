"""Columns that are not yet what they stand for: dates and amounts written as text, and lengths of time."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_mte.arrays import to_host
from gpu_mte.data.column import FLOAT, NANOSECONDS, TEXT, Column, to_arrow
from gpu_mte.data.frames import Frame
from gpu_mte.data.plain_columns import read_arrow
from gpu_mte.data.read import read_column
from gpu_mte.errors import ColumnTypeError

_TEXT_TYPES = {"amounts": pa.float64(), "datetimes": pa.timestamp("us"), "zoned datetimes": pa.timestamp("us", "UTC")}
_SECONDS = "seconds"


def choose_parsing(column: Column, as_number: bool = False) -> str | None:
    """What all of a column can be read as. Digits alone are left as text, since they are often codes like "007"."""
    if column.type.name in ("duration", "time"):
        return _SECONDS
    if column.type != TEXT or (column.indices is not None and not as_number):
        return None
    texts = to_host(column.values)
    for name, type in _TEXT_TYPES.items():
        with suppress(pa.ArrowInvalid):
            texts[:100].cast(type)  # Arrow is slow to fail on many rows.
            texts.cast(type)
            return name if name != "amounts" or as_number or pc.any(pc.match_substring(texts, ".")).as_py() else None
    return None


def parse(column: Column, parsing: str) -> Column:
    """A column that needs no parsing, or cannot be meant for it, is left as it is."""
    if parsing == _SECONDS and column.type.name in ("duration", "time"):
        return replace(column, type=FLOAT, values=column.values * (NANOSECONDS[column.type.unit] / 1e9))
    if parsing == _SECONDS or column.type != TEXT:
        return column
    column = column.decoded()
    texts = to_host(column.values)
    if column.missing is not None:
        texts = pc.if_else(to_host(column.missing), None, texts)
    try:
        return read_arrow(texts.cast(_TEXT_TYPES[parsing]), column.name)
    except pa.ArrowInvalid as error:
        raise ColumnTypeError(
            f"Column {column.name!r} held {parsing} as text in training, but not now ({error}). Mend that value, or "
            "make it missing."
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

    def column(self, name: Hashable) -> Column:
        if name not in self._columns:
            column = self._frame.column(name)
            self._columns[name] = parse(column, self._parsings[name]) if name in self._parsings else column
        return self._columns[name]
