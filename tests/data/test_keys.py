"""Equal keys match and different keys never do, whatever their type or storage."""

import datetime as dt
import enum
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_mte import TargetEncoder
from tests.containers import column

DAYS = [dt.datetime(2024, 1, 1), dt.datetime(1969, 12, 31), dt.datetime(2100, 6, 1)]
TEXT = ["", "naïve\0x", "naïve\0y and then some more"]
BYTES = [b"\0a\xff", b"\0b\xff", b"abc"]
SPANS = [dt.timedelta(seconds=1), dt.timedelta(days=-3), dt.timedelta(0)]
CLOCK = [dt.time(0), dt.time(9, 30), dt.time(23, 59, 59)]
NUMBERS = [0, 1, 100]
Colour = enum.Enum("Colour", {"A": TEXT[0], "B": TEXT[1], "C": TEXT[2]})


def strided(values):
    array = np.repeat(values, 2)[::2]
    array.flags.writeable = False
    return array


def sliced(values, type=None):
    return pa.array([values[-1], None, *values], type)[2:]


def chunks(values):
    return pa.chunked_array([pa.array(values[:1]).dictionary_encode(), pa.array(values[1:]).dictionary_encode()])


# Within a family, each form holds the same three values in the same order.
FAMILIES = {
    "numbers": [
        NUMBERS,
        *(np.array(NUMBERS, dtype) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "u8", "f2", "f4", ">i4", ">f8")),
        strided(NUMBERS),
        [-0.0, True, Decimal("1E+2")],
        np.ma.masked_array(NUMBERS),
        *(pd.Series(NUMBERS, dtype=dtype) for dtype in ("UInt8", "Float32", "int16[pyarrow]", "Sparse[int]", object)),
        pd.Categorical(NUMBERS, categories=[7, 100, 1, 0]),
        pd.Index(NUMBERS),
        pl.Series(NUMBERS, dtype=pl.Int128),
        pl.Series(NUMBERS).cast(pl.Decimal(10, 3)),
        sliced([Decimal(number) for number in NUMBERS], pa.decimal256(40, 2)),
        pc.run_end_encode(pa.array(NUMBERS)),
        chunks(NUMBERS),
    ],
    "text": [
        TEXT,
        np.array(TEXT),
        np.array(TEXT, dtype=np.dtypes.StringDType()),
        list(Colour),
        *(pd.Series(TEXT, dtype=dtype) for dtype in (object, "string[python]", "string[pyarrow]")),
        pd.Series(pd.Categorical.from_codes(range(3), TEXT)),  # pandas 2.2 would factorize only up to the NUL.
        *(pl.Series(TEXT, dtype=dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(TEXT[::-1]))),
        *(sliced(TEXT, type) for type in (pa.string(), pa.large_string(), pa.string_view())),
        pa.chunked_array([TEXT[:2], [], TEXT[2:]], pa.string()),
        chunks(TEXT),
        pa.DictionaryArray.from_arrays(pa.array([3, 1, 2], pa.uint64()), [*TEXT, TEXT[0], None]),
    ],
    "bytes": [
        BYTES,
        np.array(BYTES),
        pl.Series(BYTES),
        sliced(BYTES, pa.binary(3)),
        sliced(BYTES, pa.binary_view()),
    ],
    "days": [
        DAYS,
        [day.date() for day in DAYS],
        [pd.Timestamp(DAYS[0]), np.datetime64(DAYS[1]), DAYS[2].date()],
        *(np.array(DAYS, dtype=f"M8[{unit}]") for unit in ("D", "h", "s", "ns")),
        pd.Series(DAYS, dtype="category"),
        pl.Series(DAYS).cast(pl.Date),
        sliced(DAYS, pa.date64()),
    ],
    "instants": [
        [day.replace(tzinfo=dt.UTC) for day in DAYS],
        pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pl.Series(DAYS).dt.replace_time_zone("UTC").dt.cast_time_unit("ms"),
    ],
    "durations": [SPANS, np.array(SPANS, dtype="m8[s]"), pd.Series(SPANS), pl.Series(SPANS)],
    "times": [CLOCK, pl.Series(CLOCK), sliced(CLOCK, pa.time32("s"))],
    "bins": [pd.cut([1, 2, 3], [0, 1, 2, 3]), pd.Series(pd.interval_range(0.0, 3.0))],
    "months": [
        pd.period_range("2024-01", periods=3, freq="M"),
        list(pd.period_range("2024-01", periods=3, freq="M")),
    ],
    "uuids": [
        [uuid.UUID(int=n) for n in range(3)],
        pa.array([uuid.UUID(int=n).bytes for n in range(3)], pa.uuid()),
    ],
}


def fitted(keys, backend="numpy", **params):
    return TargetEncoder(smooth=0, prior=-1, backend=backend, **params).fit(keys, np.arange(float(len(keys))))


def test_a_gap_among_duration_objects_is_no_duration():
    spans = np.array([None, dt.timedelta(0), dt.timedelta(minutes=1)], dtype=object)
    assert list(column(fitted(spans).transform(spans))) == [0, 1, 2]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_form_matches_every_other(backend, family):
    forms = FAMILIES[family]
    for position, form in enumerate(forms):
        encoder = fitted(form, backend)
        for other in forms if backend == "numpy" else (forms[0], forms[position - 1]):
            assert list(column(encoder.transform(other))) == [0, 1, 2], (form, other)
        assert [encoder.transform_one({0: value})["x0"] for value in forms[0]] == [0, 1, 2], form
        if family == "numbers":
            assert encoder.transform_one({0: np.int64(100)}) == encoder.transform_one({0: Decimal(100)}) == {"x0": 2}
        merged = encoder.merge(fitted(forms[position - 1], backend))
        assert (len(merged.categories_[0]), list(column(merged.transform(form)))) == (3, [0, 1, 2]), form


@pytest.mark.parametrize("before", FAMILIES)
def test_kinds_never_match(before):
    encoder = fitted(FAMILIES[before][0])
    for now in FAMILIES.keys() - {before}:
        with pytest.raises(TypeError, match=r"Column 0 held .* before and holds"):
            encoder.transform(FAMILIES[now][0])
        with pytest.raises(TypeError, match=r"Column 0 held .* before and holds"):
            encoder.transform_one({0: FAMILIES[now][0][0]})


EDGES = [
    0,
    1,
    -1,
    255,
    2**53,
    2**53 + 1,
    2**63 - 1,
    -(2**63),
    2**63,
    2**64 - 1,
    2**64,
    0.1,
    np.float32(0.1).item(),
    2.0**53,
]
EDGES += [2.0**63, -(2.0**63), 2.0**64, float("inf"), Decimal("0.1"), Decimal("255.0"), 5e-324, True]


@given(*[st.lists(st.sampled_from(EDGES), min_size=1, max_size=4, unique=True)] * 2)
def test_numbers_match_exactly_as_python_compares_them(backend, first, second):
    encoder = fitted(first, backend)
    assert list(column(encoder.transform(second))) == [first.index(key) if key in first else -1 for key in second]
    encoder = fitted(first, backend, stats="count").partial_fit(second, [0.0] * len(second))
    assert list(column(encoder.transform(EDGES))) == [(key in first) + (key in second) for key in EDGES]


@pytest.mark.parametrize(
    ("known", "near"),
    [
        (np.array([2**64 - 1], "u8"), np.array([-1])),
        (np.array([255], "u1"), np.array([-1], "i1")),
        (np.array([1, 2]), np.array([1.5])),
        (["a", "a\0"], ["a\0\0"]),
        (np.array(["2024-01-01"], "M8[D]"), np.array(["2024-01-01T00:00:00.000000001"], "M8[ns]")),
        (np.array([0], "M8[ns]"), np.array([2**55], "M8[s]")),  # Times 1e9, this wraps to 0.
        ([pd.Timestamp("2024-01-01")], [pd.Timestamp("2024-01-01") + pd.Timedelta(1, "ns")]),
    ],
)
def test_near_misses_are_unknown(backend, known, near):
    encoder = fitted(known, backend)
    assert column(encoder.transform(near)) == -1
    assert encoder.transform_one({0: near[0]}) == {"x0": -1}


@pytest.mark.parametrize(
    "keys",
    [
        ["a", pd.NaT, np.float32("nan")],
        [1, Decimal("NaN"), pd.NA],
        np.ma.masked_array([1, 1, 7], [0, 1, 1]),
        np.ma.masked_array(["a", "a", "b"], [0, 1, 1]),
        np.array(["2024", "NaT", "NaT"], "M8[Y]"),
        pl.Series([1.0, None, float("nan")]),
        pd.Series([True, None, None], dtype="boolean"),
        pa.DictionaryArray.from_arrays([0, None, 1], pa.array([1.0, float("nan")])),
        pa.chunked_array(
            [
                pa.array(["a", None]).dictionary_encode("encode"),
                pa.array([None], pa.string()).dictionary_encode(),
            ]
        ),
    ],
)
def test_all_kinds_of_missing_are_one_value(backend, keys):
    encoder = fitted(keys, backend)
    assert_allclose(column(encoder.transform(keys)), [0, 1.5, 1.5])
    assert column(encoder.transform([None])) == 1.5


def test_a_column_that_was_all_missing_takes_any_kind_later(backend):
    assert list(column(fitted([np.nan, np.nan], backend).transform(["a", None]))) == [-1, 0.5]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.Series([1, "1"]), "mixes number and text"),
        (pd.Series(["a", b"a"]), "mixes bytes and text"),
        (pd.Series([DAYS[0], DAYS[0].replace(tzinfo=dt.UTC)], dtype=object), "mixes zoned and naive"),
        (pd.Series([[1], [2]]), "holds list"),
        (pd.Series([{"a": 1}, {}]), "holds dict"),
        (pd.Series(["\ud800", "a"], dtype=object), "invalid text"),
        (pd.Series([1j, 2j]), "Complex"),
        (pl.Series([[1], [2]]), "list<"),
        (pl.Series([{"a": 1}, {"a": 2}]), "struct<"),
    ],
)
def test_what_cannot_be_a_key_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=message) as caught:
        fitted(values.rename("odd"))
    assert "'odd'" in str(caught.value)


@pytest.mark.parametrize("wrap", [np.asarray, pd.Categorical, lambda ids: ids.astype(float), lambda ids: ids << 40])
def test_changing_the_input_after_the_fit_changes_nothing(backend, wrap):
    keys = wrap(np.array([1, 2, 3]))
    original, encoder = keys.copy(), fitted(keys, backend)
    assert list(keys) == list(original)
    keys[:] = keys[0]
    assert list(column(encoder.transform(original))) == [0, 1, 2]


def test_the_hour_that_repeats_when_clocks_go_back():
    keys = pd.date_range("2024-11-03 05:00", periods=2, freq="h", tz="UTC", unit="us").tz_convert("America/New_York")
    encoder = fitted(keys)
    assert [encoder.transform_one({0: key})["x0"] for key in [*keys, *keys.to_pydatetime()]] == [0, 1, 0, 1]


def test_bins_as_a_target_sort_by_value():
    encoder = TargetEncoder(smooth=0).fit(list("aabb"), pd.cut([6, 6, 15, 15], [5, 10.1, 20]))
    assert (list(encoder.classes_), list(encoder.encodings_[0])) == (["(5, 10.1]", "(10.1, 20]"], [0, 1])
    assert TargetEncoder().fit(list("abc"), pd.Categorical([0.5, 1.5, 2.5])).target_type_ == "multiclass"


def test_dates_that_no_unit_holds_together_are_refused():
    with pytest.raises(TypeError, match="far-off"):
        fitted([dt.datetime(9999, 12, 31), pd.Timestamp("2024-01-01 00:00:00.000000001")])
