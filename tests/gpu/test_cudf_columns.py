"""A cuDF column means what the same pandas column means, and its rows stay on the device."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, MISSING, select_backend
from gpu_mte.data.column import EMPTY, to_numpy
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary
from tests.doubles import recording

DAYS = pd.to_datetime(["2024-03-31", "1960-01-01", "2024-03-30"])
DISTINCT = {
    "int8": pd.Series([-128, 0, 127], dtype="Int8"),
    "int64 past 2**53": pd.Series([2**53, 2**53 + 1, 0], dtype="Int64"),
    "uint64": pd.Series([2**64 - 1, 2**63, 0], dtype="UInt64"),
    "Arrow int32": pd.Series([5, 0, -5], dtype="int32[pyarrow]"),
    "bool": pd.Series([True, False], dtype="boolean"),
    "float32": pd.Series([0.5, 0, np.inf], dtype="float32"),
    "nullable float": pd.Series([0.1, 0, -0.1], dtype="Float64"),
    "object text": pd.Series(["b", "", "é"], dtype=object),
    "Arrow text": pd.Series(["b", "", "é"], dtype="string[pyarrow]"),
    "categorical text": pd.Series(["b", "a"], dtype=pd.CategoricalDtype(["unused", "a", "b"])),
    "categorical ids": pd.Series([2**53 + 1, 2**53], dtype="category"),
    "categorical dates": pd.Series(DAYS).astype("category"),
    "bins": pd.Series(pd.cut([1, 7], [0, 5, 10, 15])),
    "intervals": pd.Series(pd.interval_range(0, 3)).astype("interval[float64, right]"),
    "seconds": pd.Series(DAYS.as_unit("s")),
    "nanoseconds": pd.Series(DAYS.as_unit("ns") + pd.Timedelta(1, "ns")),
    "zoned": pd.Series(DAYS.tz_localize("Europe/Paris")),
    "durations": pd.Series(pd.to_timedelta([0, 1, -1], "ms").as_unit("ms")),
    "decimals": pd.Series(map(Decimal, ["1.50", "0", "-7.25"]), dtype=pd.ArrowDtype(pa.decimal128(9, 2))),
}


def repeated(kind, with_gaps):
    """300 rows under a repeating index. With gaps, the first row is one."""
    distinct = DISTINCT[kind]
    positions = np.arange(300) % (len(distinct) + with_gaps) - with_gaps
    return distinct.reindex(positions).set_axis(np.arange(300)[::-1] // 2)


@pytest.mark.parametrize("with_gaps", [False, True])
@pytest.mark.parametrize("kind", DISTINCT)
def test_equal_to_the_pandas_column(cudf, kind, with_gaps):
    series = repeated(kind, with_gaps)
    column, expected = (read_column(data, "key").decoded() for data in (cudf.from_pandas(series), series))
    assert column.type == expected.type
    assert_array_equal(to_host(column.missing), expected.missing)
    assert_array_equal(to_numpy(column.type, column.values), to_numpy(expected.type, expected.values))


@pytest.mark.parametrize("kind", DISTINCT)
def test_keys_are_learnt_and_found_without_copying_rows(cudf, kind):
    on_device, engine = cudf.from_pandas(repeated(kind, True)), select_backend("cudf", "cudf", 1)
    with recording() as ledger:
        vocabulary, codes = Vocabulary.learn(read_column(on_device, "key"), engine)
        found = vocabulary.find(read_column(on_device, "key"), engine)
    assert not ledger.is_kept or max(ledger.copies) <= 4
    assert len(vocabulary) == len(DISTINCT[kind])
    from_host = vocabulary.find(read_column(repeated(kind, True), "key"), engine)
    assert codes.tolist() == found.tolist() == from_host.tolist()
    assert sorted(codes.tolist()[: len(vocabulary) + 1]) == [MISSING, *range(FIRST, vocabulary.size)]


@pytest.mark.parametrize("kind", DISTINCT)
def test_columns_without_a_value(cudf, kind):
    for rows in (slice(0, 0), slice(0, 1)):
        column = read_column(cudf.from_pandas(repeated(kind, True).iloc[rows]), "key")
        assert (column.type, len(column)) == (EMPTY, rows.stop)


@pytest.mark.parametrize("values", [[1.5, np.nan, None], [1.5, np.nan, np.nan]])
def test_nan_and_null_are_one_missing_value(cudf, values):
    column = read_column(cudf.Series(values, nan_as_null=False), "key")
    assert (column.values.tolist(), column.missing.tolist()) == ([1.5] * 3, [False, True, True])


def test_an_index_is_a_column(cudf):
    assert read_column(cudf.Index([7, 5]), "key").values.tolist() == [7, 5]


def test_text_matches_across_string_dtypes(cudf):
    engine = select_backend("cudf", "cudf", 1)
    first, second = (read_column(cudf.from_pandas(DISTINCT[kind]), "key") for kind in ("object text", "Arrow text"))
    vocabulary, codes = Vocabulary.learn(first, engine)
    assert vocabulary.find(second, engine).tolist() == codes.tolist() == [2, 3, 4]


@pytest.mark.parametrize("words", [["", ""], ["b", "", "é", "b", "a longer word"]])
def test_the_cupy_backend_reads_a_slice_of_text(cudf, words):
    codes, distinct = select_backend("cupy", "cudf", 1).factorize(cudf.Series(["left out", *words]).iloc[1:])
    assert len(distinct) == len(set(words))
    assert to_host(distinct).take(codes.get() - FIRST).to_pylist() == words


@pytest.mark.parametrize("spills", [False, True])
def test_numbers_are_copied_only_where_cudf_may_spill_them(cudf, monkeypatch, spills):
    monkeypatch.setattr(
        cudf, "get_option", lambda name, real=cudf.get_option: spills if name == "spill" else real(name)
    )
    series = cudf.Series([1, 2, 3])
    values = read_column(series, "key").values
    assert values.tolist() == [1, 2, 3]
    assert (values.data.ptr == series.values.data.ptr) != spills


@pytest.mark.parametrize("values", [[None, [1], [2, 3]], [{"a": 1}]])
def test_nested_values_are_refused_by_name(cudf, values):
    with pytest.raises(TypeError, match=r"'tags' holds (list|struct)"):
        read_column(cudf.Series.from_arrow(pa.array(values)), "tags")


def test_a_stream_that_cudf_would_overtake_is_refused(cudf):
    import cupy

    series = cudf.Series([1, 2])
    with cupy.cuda.Stream():
        assert read_column(series, "key").values.tolist() == [1, 2]
    with cupy.cuda.Stream(non_blocking=True):
        with pytest.raises(ValueError, match="non-blocking"):
            read_column(series, "key")
        with pytest.raises(ValueError, match="non-blocking"):
            select_backend("cudf", "host", 1)
