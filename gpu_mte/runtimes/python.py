"""`transform_one`: a row's codes come from dictionaries, and its features from the formula compiled to Python."""

import datetime as dt
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, cast

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, HOST, UNKNOWN
from gpu_mte.backends.threads import blocks
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, ValueType, is_missing, to_arrow
from gpu_mte.data.frames import read_column
from gpu_mte.data.unseen import Watches
from gpu_mte.data.vocabulary import SortedIntegers, Vocabulary
from gpu_mte.encoding.as_of import AsOf
from gpu_mte.encoding.keys.base import Coder, ColumnKey, SingleKey
from gpu_mte.encoding.lookup import Lookups
from gpu_mte.encoding.state import State
from gpu_mte.encoding.times import Times, common_type
from gpu_mte.runtimes.trace import Term, Trace, code_of_missing, count_uses, in_order, refusals, spelling

MOST_IN_DICTIONARIES = 2**17
"""Values, at about 100 bytes each. More are found without a Python object for each, which is a little slower."""

_OUTPUTS_AT_ONCE = 32
"""In one function. The compiler takes about 100 kB for each output of a cross."""

# For these, Python's equality is exact and matches the encoder's, so a value not found really is new.
_PLAIN_TYPES: dict[str, set[type]] = {
    "number": {int, float, bool, np.int64, np.int32, np.float64},
    "text": {str, np.str_},
    "bytes": {bytes},
}
_TIME_TYPES = ("datetime", "Timestamp", "date")
_MICROSECOND = dt.timedelta(microseconds=1)
_EPOCHS = {False: dt.datetime(1970, 1, 1), True: dt.datetime(1970, 1, 1, tzinfo=dt.UTC)}
_OPERATIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "exp2": "2.0 ** {0}",
    "log": "log({0})",
    "sqrt": "sqrt({0})",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "left_shift": "{0} << {1}",
    "right_shift": "{0} >> {1}",
    "where": "{1} if {0} else {2}",
}

Compiled = Callable[..., dict[str, float]]
Finder = Callable[[Any], int | None]
"""Gives a value's code, or something false if it has none."""


class RowEncoder:
    def __init__(
        self, state: State, names: Sequence[str], source: Lookups | Callable[[ValueType], AsOf], watches: Watches
    ) -> None:
        """With a history, `source` gives the sums for times of each type."""
        self._state, self._names, self._source, self._coder = state, names, source, RowCoder(state, watches)
        self._is_float32 = state.settings.dtype == "float32"
        self._by_type: dict[tuple[str, str], tuple[AsOf, Compiled]] = {}
        self._untimed = None if callable(source) else self._compile(source)
        if state.history is not None:
            self._time_column, self._times = state.history.rule.time, (times := state.history.rows.times)
            self._datetime_type = common_type(times, replace(times, type=replace(times.type, unit="us")))

    def encode(self, row: Mapping[Any, Any]) -> dict[str, float]:
        codes = self._coder.codes(row)
        features = self._untimed(*codes) if self._untimed else self._encode_in_time(row, codes)
        return dict(zip(features, array("f", features.values()), strict=True)) if self._is_float32 else features

    def _encode_in_time(self, row: Mapping[Any, Any], codes: list[int]) -> dict[str, float]:
        tick, type = self._read_time(self._coder.value(row, self._time_column))
        if (prepared := self._by_type.get((type.name, type.unit))) is None:
            assert callable(self._source)
            prepared = self._by_type[type.name, type.unit] = (as_of := self._source(type)), self._compile(as_of)
        as_of, function = prepared
        if tick < as_of.latest:
            tick = as_of.no_earlier_than_latest(np.array([tick])).item()
        refresh, origin = as_of.timeline.refresh, as_of.timeline.origin
        cutoff = min(tick // refresh * refresh, tick) if refresh else tick
        return function(*codes, cutoff, float(cutoff - origin), float(tick - origin))

    def _read_time(self, value: Any) -> tuple[Any, ValueType]:
        """In the finer of its own unit and the state's."""
        own, kind = self._times.type, type(value)
        if kind is int and own.name == INTEGER.name and abs(value) < 2**62:
            return value, own
        if kind in (int, float, np.float64) and own.name in (INTEGER.name, FLOAT.name) and math.isfinite(value):
            return float(value), FLOAT
        is_datetime = kind is dt.datetime or (kind.__name__ == "Timestamp" and not value.nanosecond)
        if is_datetime and own.name == "datetime" and bool(own.zone) == (value.tzinfo is not None):
            # The subtraction of a Timestamp's own class takes several times as long.
            microseconds = dt.datetime.__sub__(value, _EPOCHS[bool(own.zone)]) // _MICROSECOND
            if own.unit != "ns" or abs(microseconds) < 2**63 // 1000:
                return microseconds * (1000 if own.unit == "ns" else 1), self._datetime_type
        times = Times.read(read_column([value], self._time_column), HOST)
        times = times.converted(common_type(self._times, times))
        return times.ticks.item(), times.type

    def _compile(self, source: Lookups | AsOf) -> Compiled:
        trace = Trace(self._state, most_cells=MOST_IN_DICTIONARIES)
        inputs = [*trace.codes.values(), *(trace.times if isinstance(source, AsOf) else ())]
        columns = [column for term in trace.features(source) for column in term.columns]
        parts = [_compile(inputs, self._names[part], columns[part]) for part in blocks(len(columns), _OUTPUTS_AT_ONCE)]
        if len(parts) == 1:
            return parts[0]
        return lambda *row: {name: value for part in parts for name, value in part(*row).items()}


def _compile(inputs: Sequence[Term], names: Sequence[str], outputs: Sequence[Term]) -> Compiled:
    """A function from one row's inputs to a dict of its outputs. Data reaches it as variables, never as source."""
    terms, lines = in_order(outputs), list[str]()
    texts, uses = {term: f"x{number}" for number, term in enumerate(inputs)}, count_uses(terms, outputs)
    scope: dict[str, Any] = {
        function.__name__: function for function in (bisect_left, bisect_right, math.log, math.sqrt)
    }

    def variable(value: Any) -> str:
        scope[name := f"t{len(scope)}"] = value
        return name

    def write(term: Term, *args: str) -> str:
        if term.operation == "take":
            cell = f"{variable(_items(term.data[:, 0]))}[{args[0]}]"
            return f"{cell} + 0.0" if term.data.dtype.kind == "u" else cell  # Whole sums are stored narrow.
        if term.operation == "searchsorted":
            ordered, side = term.data  # A list is searched twice as fast, and takes five times the memory.
            ordered = ordered.tolist() if len(ordered) < 2**13 else _items(ordered)
            return f"bisect_{side}({variable(ordered)}, {args[0]})"
        return spelling(_OPERATIONS, term).format(*args)

    for term in terms:
        if term.operation == "constant":
            texts[term] = variable(term.data.item())
        elif term not in texts:
            texts[term] = f"({write(term, *(texts[arg] for arg in term.args))})"
            if uses[term] > 1 or len(texts[term]) > 400:  # Others stay in place, so a branch not taken costs nothing.
                lines.append(f"v{len(lines)} = {texts[term]}")
                texts[term] = f"v{len(lines) - 1}"
    header = f"def encode({', '.join(texts[term] for term in inputs)}):"
    entries = [f"{variable(name)}: {texts[term]}" for name, term in zip(names, outputs, strict=True)]
    exec("\n    ".join([header, *lines, f"return {{{', '.join(entries)}}}"]), scope)
    return cast(Compiled, scope["encode"])


def _items(values: Array) -> Any:
    """Its items are read several times faster than an array's."""
    return np.require(values, requirements="A").data


class RowCoder:
    def __init__(self, state: State, watches: Watches | None = None) -> None:
        self._state, self._watches = state, watches
        self._singles = [
            (key, key.column, isinstance(key, ColumnKey), *_index(state.codebooks[key]))
            for key in state.schema.single_keys
        ]
        self._refused = {code for key in state.schema.single_keys for code in refusals(key, state)}
        positions = {key: position for position, key in enumerate(state.schema.keys)}
        combined = {key: state.codebooks[key] for key in state.schema.keys if key.parts}
        steps = dict.fromkeys(step for codebook in combined.values() for step in codebook.steps)
        are_many = sum(map(len, steps)) > MOST_IN_DICTIONARIES
        finders = {step: _step_finder(step, are_many) for step in steps}
        self._combined = []
        for key, codebook in combined.items():
            first, *others = (positions[part] for part in key.parts)
            each_step = zip(map(finders.__getitem__, codebook.steps), codebook.part_sizes, others, strict=True)
            self._combined.append((first, list(each_step)))

    def codes(self, row: Mapping[Any, Any]) -> list[int]:
        """In the order of the schema's keys."""
        if self._watches is not None:
            self._watches.n_pooled_rows += 1
        codes = []
        for key, name, is_plain, find, plain_types in self._singles:
            try:
                value = row[name]
            except (KeyError, TypeError, IndexError):
                value = self.value(row, name)
            code = find(value) if is_plain and type(value) in plain_types else None
            codes.append(code or self._find(key, value, find, plain_types))
        for first, steps in self._combined:
            code = codes[first]
            for find, size, position in steps:
                code = (code and find(code * size + codes[position])) or UNKNOWN
            codes.append(code)
        return codes

    def value(self, row: Mapping[Any, Any], name: Any) -> Any:
        """A column goes by its name, or by its label such as "x0"."""
        try:
            return row[name]
        except KeyError:
            if (label := self._state.schema.labels[name]) not in row:
                raise ValueError(
                    f"The row lacks the column {label!r}. Give it a value, or None if it is missing."
                ) from None
            return row[label]
        except (TypeError, IndexError):
            raise TypeError(f"transform_one takes a dict from column name to value, got {row!r:.100}.") from None

    def _find(self, key: SingleKey, value: Any, find: Finder, plain_types: set[type]) -> int:
        """For a value that was not found at once. Whatever is unusual, or an error, goes the way of a column."""
        state, is_plain, code = self._state, key.kind == ColumnKey.kind, None
        if is_plain and type(value) in (int, str) and type(value) in plain_types:
            code = UNKNOWN
        elif is_missing(value):
            code, value = code_of_missing(key, state), None
        elif type(category := key.categorise_one(value, state.schema.calibrations.get(key, ()))) in plain_types:
            code = find(category) or UNKNOWN
        elif type(category).__name__ in _TIME_TYPES:
            code = find(category) or None
        if code is None or code in self._refused:
            coder = Coder(partial(read_column, [value]), state.schema.calibrations, state.settings, HOST, (), {})
            code = int(key.find(state.codebooks[key], coder)[0])
        is_unseen = not state.codebooks[key].has_missing if value is None else code == UNKNOWN
        if is_unseen and is_plain and self._watches is not None and type(value).__hash__ is not None:
            self._watches.meet(key.column, value)
        return code


def _index(vocabulary: Vocabulary) -> tuple[Finder, set[type]]:
    """How to find the code of a value, and the types that can be looked up so."""
    type = vocabulary.type
    plain_types = set().union(*_PLAIN_TYPES.values()) if type == EMPTY else _PLAIN_TYPES.get(type.kind, set())
    if type == DECIMAL:
        plain_types = {int, float, bool, Decimal}  # Decimals cannot be compared with NumPy integers.
    elif type.kind in _PLAIN_TYPES and len(vocabulary) > MOST_IN_DICTIONARIES:
        return _hash_table(to_host(vocabulary.values)), plain_types
    values = vocabulary.to_numpy().tolist() if type.kind in _PLAIN_TYPES else []
    if type.name == "datetime":
        # In a zone that turns its clocks back, Python takes the two 01:00s for one.
        values = to_arrow(replace(type, zone=type.zone and "UTC"), vocabulary.values).to_pylist()
    return _dictionary(values), plain_types


def _step_finder(step: Vocabulary, are_many: bool) -> Finder:
    if not are_many:
        return _dictionary(to_host(step.values).tolist())
    return step.find_one if isinstance(step, SortedIntegers) else _hash_table(to_host(step.values))


def _dictionary(values: Sequence[Any]) -> Finder:
    return dict(zip(values, range(FIRST, FIRST + len(values)), strict=True)).get


def _hash_table(values: Any) -> Finder:
    """For an array of numbers, or an Arrow array of text or bytes. It takes 8 bytes a value."""
    is_array, size = isinstance(values, np.ndarray), len(values) | 1
    buckets = np.empty(len(values), dtype="int64")
    for start in range(0, len(values), 2**16):
        chunk = values[start : start + 2**16]
        objects = (chunk if is_array else chunk.to_numpy(zero_copy_only=False)).tolist()
        buckets[start : start + 2**16] = np.fromiter(map(hash, objects), "int64", len(objects)) % size
    starts = _items(np.append(0, np.bincount(buckets, minlength=size).cumsum()).astype("int32"))
    by_bucket = _items((np.sort((buckets << 32) + np.arange(len(values))) & (2**32 - 1)).astype("int32"))
    value_at = _items(values).__getitem__ if is_array else _string_reader(values)

    def find(value: Any) -> Any:
        bucket = hash(value) % size
        for position in by_bucket[starts[bucket] : starts[bucket + 1]]:
            if value_at(position) == value:
                return FIRST + position
        return UNKNOWN

    return find


def _string_reader(strings: Any) -> Callable[[int], str | bytes]:
    """Straight from the buffers, since making an Arrow scalar takes several times as long."""
    ends, data = memoryview(strings.buffers()[1]).cast("q")[strings.offset :], memoryview(strings.buffers()[2])
    if strings.type == "large_binary":
        return lambda at: bytes(data[ends[at] : ends[at + 1]])
    return lambda at: str(data[ends[at] : ends[at + 1]], "utf-8")
