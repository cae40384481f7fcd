"""For each column type of each engine: a fit on what its driver returns, and the query on that column."""

import datetime as dt
import re
from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from gpu_mte import Bins, DatePart, ExportError, TargetEncoder
from tests.export.engines import ERRORS

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
WHOLE, FRACTIONS, TEXTS = ["1", "0", "127"], ["0.1", "0.7", "1.3"], ["NO", "PE", "CHAD"]
DATES = ["1969-12-31", "2024-02-29", "2040-07-01"]
MOMENTS = [f"{date} 12:00:01" for date in DATES]
ZONED = [f"{moment}+02:00" for moment in MOMENTS]
TIMES, BITS, TRUTHS = ["00:00:00", "12:00:00.5", "23:59:59"], ["101", "001", "111"], ["true", "false"]
UUIDS, INTERVALS = [f"{digit * 8}-0000-0000-0000-{digit * 12}" for digit in "1af"], ["1 year", "1 month", "-2 hours"]
JSON = ['"a"', '"b"', '"1"']

# Each type's values as SQL would cast them from text. A refusal is expected only of those in REFUSED.
TYPES = {
    "duckdb": {
        **{
            sign + size: WHOLE for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")
        },
        **dict.fromkeys(["float", "double", "decimal(4, 1)", "decimal(38, 10)"], FRACTIONS),
        **dict.fromkeys(["varchar", "char(4)", "enum('NO', 'PE', 'CHAD')", "blob"], TEXTS),
        **dict.fromkeys(["timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"], MOMENTS),
        **{"boolean": TRUTHS, "date": DATES, "timestamptz": ZONED, "time": TIMES, "interval": INTERVALS},
        **{"uuid": UUIDS, "json": JSON, "bit": BITS, "varint": WHOLE, "timetz": ["12:00:00+02", "11:00:00+01"]},
        **{"integer[]": ["[1]", "[2]"], "struct(a integer)": ["{a: 1}", "{a: 2}"]},
    },
    "postgres": {
        **dict.fromkeys(["smallint", "integer", "bigint", "oid", "money"], WHOLE),
        **dict.fromkeys(["real", "double precision", "numeric", "numeric(6, 2)", "a_real"], FRACTIONS),
        **dict.fromkeys(["text", "varchar(9)", "char(4)", "name", "bytea", "xml", "tsvector", "an_enum"], TEXTS),
        **dict.fromkeys(["json", "jsonb"], JSON),
        **dict.fromkeys(["bit(3)", "varbit"], BITS),
        **dict.fromkeys(["inet", "cidr"], ("10.0.0.0/8", "10.0.0.1/32")),
        **{"boolean": TRUTHS, "date": DATES, "timestamp": MOMENTS, "timestamptz": ZONED, "time": TIMES},
        **{"interval": INTERVALS, "uuid": UUIDS, "timetz": ["12:00:00+02", "11:00:00+01"], '"char"': ["a", "b"]},
        **{"macaddr": ["08002b010203", "08002b010204"], "point": ["(1,2)", "(2,1)"], "pg_lsn": ["0/1", "0/2"]},
        **{"integer[]": ["{1}", "{2}"], "int4range": ["[1,2)", "[2,3)"]},
    },
    "sqlite": {"integer": WHOLE, "real": FRACTIONS, "numeric": ["1", "0.5"], "text": TEXTS, "blob": TEXTS},
}
REFUSED = {
    "duckdb": {"bit", "varint", "timetz", "integer[]", "struct(a integer)"},
    "postgres": {"json", "jsonb", "inet", "cidr", "timetz", "integer[]", "int4range"},
    "sqlite": set(),
}
_numbers = count()


def create(engine, type, values):
    """A table with these values and a NULL, and its rows as the driver returns them."""
    name, execute = f"typed{next(_numbers)}", engine.connection.execute
    if type in ("a_real", "an_enum"):
        execute(f"DROP TYPE IF EXISTS {type} CASCADE")
        execute("CREATE DOMAIN a_real AS real" if type == "a_real" else f"CREATE TYPE an_enum AS ENUM {tuple(TEXTS)}")
    execute(f"CREATE TABLE {name} (id integer, k {type})")
    for number, value in enumerate(values):
        execute(f"INSERT INTO {name} VALUES ({number}, CAST('{value}' AS {type}))")
    execute(f"INSERT INTO {name} VALUES ({len(values)}, NULL)")
    return name, pd.DataFrame({"k": pd.Series([k for (k,) in execute(f"SELECT k FROM {name} ORDER BY id").fetchall()])})


def means(engine, name, rows, key="k"):
    """Fitted so that the rows have the means 10, 20, 30..."""
    encoder = TargetEncoder([key], smooth=0, prior=-1).fit(rows, 10.0 + 10 * np.arange(len(rows)))
    return engine.run(encoder.to_sql(name, engine.dialect, keep=["id"])).ravel()


def test_every_type_gives_each_value_its_mean_or_is_refused(engine):
    outcomes = {}
    for type, values in TYPES[engine.dialect].items():
        name, rows = create(engine, type, values)
        try:
            outcomes[type] = means(engine, name, rows).tolist()
        except (TypeError, ExportError, *ERRORS) as error:
            outcomes[type] = "refused" if re.search("'k'|Column k", str(error)) else error
    assert outcomes == {
        type: "refused" if type in REFUSED[engine.dialect] else [10.0 + 10 * row for row in range(len(values) + 1)]
        for type, values in TYPES[engine.dialect].items()
    }


def test_a_column_of_another_kind_than_at_the_fit_stops_the_query(engine):
    kinds = {"integer": WHOLE, "text": TEXTS, "bytea" if engine.dialect == "postgres" else "blob": TEXTS}
    if engine.dialect != "sqlite":
        kinds |= {"timestamp": MOMENTS, "timestamptz": ZONED, "time": TIMES, "interval": INTERVALS}
    tables = {type: create(engine, type, values) for type, values in kinds.items()}
    for fitted, (_, rows) in tables.items():
        for name, _ in (table for served, table in tables.items() if served != fitted):
            with pytest.raises(ERRORS):
                means(engine, name, rows)


def test_reals_match_as_decimals_and_as_float32(engine):
    name, rows = create(engine, "real", FRACTIONS)
    if engine.dialect != "duckdb":  # Its driver gives them as float32.
        assert_allclose(means(engine, name, rows, Bins("k", [0.7, 1.3])), [10, 20, 30, 40])
    if engine.dialect != "sqlite":  # Its reals are doubles.
        assert_allclose(means(engine, name, rows.astype("float32")), [10, 20, 30, 40])
        name, rows = create(engine, "real", ["0.1", "0.3", "0.6"])
        assert_allclose(means(engine, name, rows.astype("float32"), Bins("k", 2)), [10, 25, 25, 40])


@pytest.mark.parametrize(("zone", "noon"), [("CET", "2024-06-01 10:00"), ("Europe/London", "2040-07-01 11:00")])
def test_the_hour_has_summer_time(engine, zone, noon):
    january = pa.table({"k": pa.array(pd.date_range("2024-01-01", periods=24, freq="h", tz=zone))})
    encoder = TargetEncoder([DatePart("k", "hour")], smooth=0).fit(january, np.arange(24.0))
    moment = dt.datetime.fromisoformat(noon).replace(tzinfo=dt.UTC)
    assert encoder.transform(pa.table({"k": [moment]})).to_pylist() == [{"k_hour": 12}]
    assert encoder.transform_one({"k": moment}) == {"k_hour": 12}
    assert engine.encode(encoder, pa.table({"k": [moment]})) == 12


@pytest.mark.parametrize("key", ["k", DatePart("k", "hour")])
def test_a_zone_on_one_side_only_stops_the_query(engine, key):
    naive, zoned = (pa.table({"k": [dt.datetime.fromisoformat(texts[1])]}) for texts in (MOMENTS, ZONED))
    for fitted, served in (naive, zoned), (zoned, naive):
        with pytest.raises(ERRORS, match="Column k must hold the kind of value that it was fitted on"):
            engine.encode(TargetEncoder([key]).fit(fitted, [1.0]), served)


def test_an_error_quotes_only_the_start_of_a_value(engine):
    encoder = TargetEncoder(handle_unknown="error").fit(pa.table({"k": ["a"]}), [1.0])
    with pytest.raises(ERRORS, match=r"unknown categories: z{80}(?!z)"):
        engine.encode(encoder, pa.table({"k": ["z" * 5000]}))
