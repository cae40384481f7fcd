"""The query gives what `transform` gives, on real engines."""

import datetime as dt
import itertools
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Bins, DatePart, ExportError, TargetEncoder
from tests.export.engines import ERRORS

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
B = 2**53


def fitted(columns, keys=None, **params):
    """Each row has a target of its own."""
    rows = pa.table(columns)
    return TargetEncoder(keys, **{"smooth": 0, "stats": ["mean", "count"], **params}).fit(
        rows, np.arange(len(rows)) ** 2.0
    )


@pytest.mark.parametrize(
    ("trained", "served"),
    [
        ([B, B + 1, -(2**63), 2**63 - 1, None], [B + 1, B, B + 2, 2**63 - 1, 2**63 - 2, -(2**63), None]),
        ([B, B + 1, 2, 2**63 - 1, None], [float(B), 2.0, 2.4, 2.0**63, 1e300, np.nan, np.inf]),
        ([float(B), 2.0, 0.5, 2.0**63], [B, B + 1, 2, 2**63 - 1]),
        ([2**24, 2**24 + 1], pa.array([2.0**24], pa.float32())),
        ([0.0, np.inf, -np.inf, 0.1, np.nan], [-0.0, np.inf, -np.inf, 0.1, 0.3, np.nan, None]),
        ([True, False], [1, 0, 2]),
        ([None, None], [1.5, np.nan, None]),
        ([None, None], ["nan", None]),
        ([b"\0", b"\xff'", b""], [b"\xff'", b"", b"\0", b"\0\0", None]),
        (["a", "a\0b", "x" * 4 + np.random.default_rng(0).bytes(5000).hex()], ["a", "b"]),
        (
            pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2).bytes], pa.uuid()),
            pa.array([uuid.UUID(int=2).bytes, uuid.UUID(int=3).bytes], pa.uuid()),
        ),
        (
            [dt.date(2024, 1, 1), dt.date(9999, 12, 31)],
            [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 1), dt.datetime(9999, 12, 31)],
        ),
        ([dt.datetime(1969, 1, 1, 0, 0, 0, 999_999), dt.datetime(1969, 1, 1, 0, 0, 1)],) * 2,
        ([dt.time(1, 2, 3, 4), dt.time(0)], [dt.time(1, 2, 3), dt.time(1, 2, 3, 4), dt.time(0)]),
    ],
)
def test_values_match_exactly_whatever_their_type(engine, trained, served):
    engine.check(fitted({"k": trained}), pa.table({"k": served}))


@pytest.mark.parametrize(
    ("values", "refused_by"),
    [
        ([Decimal("0.1"), Decimal("0.10000000000000000001"), Decimal(3)], {"sqlite"}),
        (pa.array([2**64 - 1, 2**64 - 2, 1], pa.uint64()), {"sqlite"}),
        ([dt.timedelta(days=40, microseconds=1), dt.timedelta(days=40), dt.timedelta(-1)], {"sqlite"}),
        (pa.array([1001, 1002, 1000], pa.timestamp("ns")), {"postgres"}),
    ],
)
def test_types_that_an_engine_lacks_are_refused_by_name(engine, values, refused_by):
    encoder = fitted({"k": values})
    if engine.dialect in refused_by:
        with pytest.raises(ExportError, match=r"Column 'k' holds .* no exact type"):
            encoder.to_sql("events", engine.dialect)
    else:
        engine.check(encoder, pa.table({"k": values}))
        engine.check(fitted({"k": values[2:]}), pa.table({"k": values}))


@pytest.mark.parametrize("zone", [None, "UTC", "America/St_Johns", "Australia/Lord_Howe", "-03:30"])
def test_parts_of_dates(engine, zone):
    starts = pd.to_datetime(["1969-12-28", "2020-12-27", "2024-03-07", "2024-04-04", "2024-11-01", "2024-12-28"])
    moments = np.add.outer(starts.to_numpy("M8[us]"), np.arange(0, 8 * 86_400, 1800) * 10**6 - 1).ravel()
    rows = pa.table(
        {"at": pa.array([*moments, *(moments + 1), None], pa.timestamp("us")).cast(pa.timestamp("us", zone))}
    )
    keys = [DatePart("at", part) for part in ("hour", "weekday", "day", "week", "month", "year", "date")]
    engine.check(fitted(rows, keys), rows)


def test_bins_are_closed_on_the_left_to_the_last_bit(engine):
    edges = np.sort(
        np.append(np.random.default_rng(0).normal(size=200) * 10.0 ** np.linspace(-300, 300, 200), [5e-324, 0.1, 3])
    )
    rows = pa.table({"x": np.concatenate([edges, np.nextafter(edges, -np.inf), [np.inf, -np.inf, np.nan]])})
    engine.check(fitted(rows, [Bins("x", edges.tolist())]), rows)


def test_names_and_values_stay_text(engine):
    texts = [
        'a"b',
        "it's",
        "x; DROP TABLE events; --",
        "select",
        "Mixed",
        "pad ",
        "back\\",
        "%s",
        "?",
        "a.b",
        "two\nlines",
        "c0",
        "r",
        "$1",
        "/* é",
    ]
    rows = pa.table({name: texts[shift:] + texts[:shift] for shift, name in enumerate(texts)})
    encoder = TargetEncoder(crosses=[tuple(texts[:3])], handle_missing="error").fit(rows, texts)
    engine.check(encoder, rows, name='my "events"; a.b --')
    engine.check(fitted({"k": ["a", "a ", "A", "", " "]}), pa.table({"k": ["a ", "A", "a  ", "", "a"]}))


def test_a_columns_collation_does_not_matter(engine):
    collation = {"duckdb": "NOCASE", "sqlite": "NOCASE", "postgres": '"POSIX"'}[engine.dialect]
    engine.connection.execute(f"CREATE TABLE collated (id INT, k TEXT COLLATE {collation})")
    engine.connection.execute("INSERT INTO collated VALUES (0, 'A'), (1, 'a'), (2, 'B')")
    export = fitted({"k": ["a", "A", "b"]}, stats="count").to_sql("collated", engine.dialect, keep="id")
    assert engine.run(export).tolist() == [[1], [1], [0]]


def test_long_names_stay_apart(engine):
    name = "é" * 40
    encoder = fitted({name: ["a", "b"]})
    engine.check(encoder, pa.table({name: ["b", "c"]}))
    columns = encoder.to_sql("events", engine.dialect).columns
    if engine.dialect == "postgres":
        assert len(set(columns)) == 2
    else:
        assert columns == [name, f"{name}_count"]


@pytest.mark.parametrize(
    ("dialect", "names"), [("duckdb", "aA"), ("sqlite", "aA"), ("postgres", ["n" * 63 + "a", "n" * 63 + "b"])]
)
def test_columns_that_an_engine_cannot_tell_apart_are_refused(dialect, names):
    with pytest.raises(ExportError, match=f"cannot tell the columns '{names[0]}' and '{names[1]}' apart"):
        fitted({name: [1] for name in names}).to_sql("events", dialect)


def test_more_joins_than_an_engine_allows(engine):
    rng = np.random.default_rng(0)
    rows = pa.table({f"k{number}": rng.integers(0, 5, 40) for number in range(70)})
    engine.check(fitted(rows[:20], crosses=list(itertools.pairwise(rows.column_names)), stats="mean"), rows)


def test_wide_outputs(engine):
    rows = pa.table({"k": np.arange(2100) % 3})
    engine.check(TargetEncoder(smooth=1, target_type="multiclass").fit(rows, np.arange(2100) % 1100), rows[:4])
    if engine.dialect != "duckdb":
        with pytest.raises(ExportError, match=r"2,100 columns at once, and .* allows"):
            TargetEncoder(smooth=1, target_type="multiclass").fit(rows, np.arange(2100)).to_sql("t", engine.dialect)


@pytest.mark.parametrize(
    ("params", "served", "message"),
    [
        ({"handle_unknown": "error"}, ["a", "new"], "Column k has unknown categories: .*new"),
        ({"handle_unknown": "error"}, ["a", None], "Column k has unknown categories"),
        ({"handle_missing": "error"}, ["new", None], "Column k has missing values"),
        ({"handle_unknown": "error", "columns": [], "crosses": [("k", "j")]}, ["a", "new"], "Column k has unknown"),
        ({}, [1, 2], r"Column k must hold .* \(text\)"),
    ],
)
def test_what_transform_refuses_stops_the_query(engine, params, served, message):
    rows = pa.table({"k": ["a", "1"], "j": [1, 2]})
    encoder = TargetEncoder(**params).fit(rows, [1.0, 2])
    engine.check(encoder, rows)
    with pytest.raises(ERRORS, match=message):
        engine.encode(encoder, pa.table({"k": served, "j": [1, 2]}))


@pytest.mark.parametrize(("trained", "served"), [([1], ["1"]), ([0.5], ["0.5"]), ([dt.datetime(2024, 1, 1)], [5])])
def test_a_column_of_another_kind_stops_the_query(engine, trained, served):
    with pytest.raises(ERRORS):
        engine.encode(fitted({"k": trained}), pa.table({"k": served}))


def test_the_tables_can_be_loaded_in_any_way(engine):
    rows = pa.table({"id": [0, 1, 2], "k": [B, B + 1, None], "j": ["a", "b", "a"]})
    encoder = fitted(rows, ["k"], crosses=[("k", "j")])
    export = encoder.to_sql("events", engine.dialect, keep=["id"], prefix="by_hand")
    for name, table in {"events": rows, **export.tables}.items():
        engine.create(name, pa.Table.from_pandas(table.to_pandas()) if name != "events" else table)
    assert_allclose(engine.fetch(export), np.column_stack(encoder.transform(rows).columns))


def test_kept_columns_come_first_and_keep_their_names(engine):
    rows = pa.table({"id": [0, 1], "k": [5, 6]})
    schema = {"duckdb": "main", "sqlite": "main", "postgres": "public"}[engine.dialect]
    engine.create("events", rows)
    for remainder, keep in [("drop", ["id", "k"]), ("keep", None)]:
        export = fitted(rows, ["k"], remainder=remainder).to_sql((schema, "events"), engine.dialect, keep=keep)
        assert export.columns == ["id", "k", "k_mean", "k_count"]
        assert engine.run(export).tolist() == [[5, 0, 1], [6, 1, 1]]
    with pytest.raises(ERRORS, match="absent"):
        engine.run(fitted(rows, ["k"]).to_sql("events", engine.dialect, keep=["absent"]))


def test_two_fits_never_share_a_table_of_other_content():
    first, second = (fitted({"k": keys}).to_sql("events") for keys in (["a", "b"], ["a", "c"]))
    assert not first.tables.keys() & second.tables.keys()


@pytest.mark.parametrize("arguments", [{"dialect": "oracle"}, {"table": 5}, {"keep": ["a", "a"]}, {"prefix": "a b"}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must"):
        fitted({"k": [1]}).to_sql(**{"table": "events", **arguments})


@pytest.mark.parametrize(("module", "extra"), [("sqlglot", "sql"), ("onnx", "onnx")])
def test_a_missing_extra_gives_the_install_line(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        getattr(fitted({"k": [1]}), f"to_{extra}")(*["events"] * (extra == "sql"))
