"""`TableEncoder` on columns as people and programs write them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from gpu_mte import ColumnTypeError, DataWarning, TableEncoder, load
from gpu_mte.table.parsing import Parsing, parse_one

pytestmark = pytest.mark.filterwarnings("error::gpu_mte.DataWarning")

N = 90
Y = np.random.default_rng(0).normal(size=N)
AMOUNTS = pd.Series(Y * 3000).round(2)
DAYS = pd.Series(pd.Timestamp("2020-06-01") + pd.to_timedelta((Y * 200).round(), "D"))
MOMENTS = DAYS + pd.to_timedelta(np.arange(N) * 16, "min")
CLOCKS = MOMENTS - DAYS
GROUPED = AMOUNTS.map("{:,.2f}".format)


def respelled(texts, old, new):
    return texts.str.translate(str.maketrans(old, new))


def signed(positive, negative):
    return AMOUNTS.map(lambda amount: (negative if amount < 0 else positive).format(abs(amount)))


WRITTEN = [
    ("amounts", AMOUNTS, " " + GROUPED),
    ("amounts", AMOUNTS, AMOUNTS.map("{:.6e}".format)),
    ("amounts", AMOUNTS, respelled(GROUPED, ",-", "\u202f\u2212")),
    ("amounts", AMOUNTS, respelled(GROUPED, "0123456789.,", "٠١٢٣٤٥٦٧٨٩\u066b\u066c")),
    ("amounts", AMOUNTS, signed("+{}", "{}-")),
    ("amounts with a decimal comma", AMOUNTS, respelled(AMOUNTS.astype(str), ".", ",")),
    ("amounts in € with a decimal comma", AMOUNTS, respelled(GROUPED, ".,", ",.") + "\xa0€"),
    ("amounts in $", AMOUNTS, signed("${:,.2f}", "(${:,.2f})")),
    ("amounts in R$ with a decimal comma", AMOUNTS, respelled(signed("R$ {:,.2f}", "-R$ {:,.2f}"), ".,", ",.")),
    ("amounts in CHF", AMOUNTS, "CHF " + respelled(GROUPED, ",", "\u2019")),
    ("amounts in %", AMOUNTS, AMOUNTS.map("{} %".format)),
    ("amounts in m2", AMOUNTS, AMOUNTS.map("{} m²".format)),
    ("amounts in kg", AMOUNTS, AMOUNTS.map("{}kg".format).astype("category")),
    ("booleans", pd.Series(Y > 0, dtype="boolean"), pd.Series(np.where(Y > 0, " TRUE", "false"))),
    ("datetimes", DAYS, DAYS.astype(str).astype("category")),
    ("datetimes", DAYS, DAYS.dt.strftime("%Y年%m月%d日")),
    *(("datetimes", DAYS, DAYS.dt.strftime(form)) for form in ("%Y.%m.%d", "%d-%b-%y", "%A, %B %d, %Y", "%d%b%Y")),
    ("datetimes", MOMENTS, MOMENTS.astype(str) + " EST"),
    ("datetimes with the month first", MOMENTS, MOMENTS.dt.strftime("%m/%d/%y %H:%M")),
    ("datetimes with the month first", MOMENTS, MOMENTS.dt.strftime("%m/%d/%Y %I:%M:%S %p")),
    ("datetimes with the day first", MOMENTS, MOMENTS.dt.strftime("%d.%m.%Y %H:%M")),
    ("datetimes with the day first", DAYS, DAYS.dt.strftime("%d/%m/%y")),
    ("datetimes with the year first", DAYS, DAYS.dt.strftime("%y-%m-%d")),
    ("zoned datetimes", MOMENTS.dt.tz_localize("UTC"), MOMENTS.astype(str) + " UTC"),
    ("zoned datetimes", MOMENTS.dt.tz_localize("UTC"), MOMENTS.dt.strftime("%a %b %d %H:%M:%S +0000 %Y")),
    ("zoned datetimes", MOMENTS.dt.tz_localize("UTC"), MOMENTS.dt.tz_localize("UTC").dt.tz_convert("CET").astype(str)),
    *(("seconds", CLOCKS, MOMENTS.dt.strftime(form)) for form in ("%H:%M:%S", "%H:%M", "%I:%M %p")),
    ("seconds", 3 * CLOCKS, (3 * CLOCKS).astype(str)),
]


def fit(values, y=Y, **params):
    encoder = TableEncoder(**params)
    features = encoder.fit_transform(pd.DataFrame({"x": values, "other": np.resize([1.5, 2.5], len(y))}), y)
    return encoder, features, encoder.plan_.iloc[0]


def later(encoder, values):
    return encoder.transform(pd.DataFrame({"x": values, "other": 1.5}))


@pytest.mark.parametrize(("reading", "clean", "written"), WRITTEN, ids=[written[1] for *_, written in WRITTEN])
def test_text_gives_what_the_clean_column_gives(reading, clean, written):
    gaps = dict(zip(range(0, N, 19), ["", "N/A", "?", None, "#DIV/0!"], strict=True))
    clean = clean.mask(clean.index.isin(gaps))
    written = pd.Series([gaps.get(row, text) for row, text in enumerate(written)], dtype=written.dtype.name)
    if reading == "booleans":
        written = written.replace("#DIV/0!", None)
    encoder, features, plan = fit(written)
    assert_frame_equal(features, fit(clean)[1])
    assert plan["treatment"].startswith(f"read as {reading};")
    assert plan["misfits"] == (reading != "booleans")

    encoder.save(file := io.BytesIO())
    loaded, expected = load(file.getvalue()), later(encoder, clean)
    assert_frame_equal(later(loaded, written), expected)
    assert_frame_equal(
        pd.DataFrame(loaded.transform_one({"x": text, "other": 1.5}) for text in written[:4]), expected[:4]
    )


@pytest.mark.parametrize(
    ("saved", "text", "value"),
    [
        ("amounts in $", "$-1,234.5", -1234.5),
        ("amounts in %", ".5", 0.5),
        ("amounts", "inf", np.inf),
        ("datetimes like %d.%m.%Y %H:%M", "01.02.2020 15:30", pd.Timestamp("2020-02-01 15:30")),
        ("datetimes like %m-%d-%Y %I:%M %p", "01-02-2020 12:30 AM", pd.Timestamp("2020-01-02 00:30")),
        ("datetimes like %b %d, %Y", "Jan 02, 2020", pd.Timestamp("2020-01-02")),
        ("datetimes like %Y/%m/%d", "2020/01/02", pd.Timestamp("2020-01-02")),
        ("zoned datetimes", "2020-01-02T03:00+02:00", pd.Timestamp("2020-01-02 01:00Z")),
    ],
)
def test_the_parsings_of_format_2_read_what_they_read(saved, text, value):
    assert parse_one(text, "x", Parsing.from_format_2(saved), None) == value


@pytest.mark.parametrize(
    ("texts", "option", "expected"),
    [
        (["950 €", "1.250 €"], {"decimal": ","}, [950, 1250]),
        (["950 €", "1.250 €"], {"decimal": "."}, [950, 1.25]),
        (["1,659", "2,001"], {"decimal": ","}, [1.659, 2.001]),
        (["01/02/1970", "02/02/1970"], {"dayfirst": True}, [31 * 86400, 32 * 86400]),
        (["01/02/1970", "02/02/1970"], {"dayfirst": False}, [86400, 32 * 86400]),
    ],
)
def test_two_readings_are_named_and_settled_by_an_option(texts, option, expected):
    with pytest.warns(DataWarning, match=f"'x'.*as well. Set {next(iter(option))}="):
        fit(np.resize(texts, N))
    assert_array_equal(fit(np.resize(texts, N), **option)[1]["x"][:2], expected)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["0", "$4.99", "$0.99"], [0, 4.99, 0.99]),
        (["$4.99", "0", "$0.99"], [4.99, 0, 0.99]),
        (["Rs. 1,23,456", "Rs. 900"], [123456, 900]),
        (["12,- €", "7,50 €"], [12, 7.5]),
        (["1.5", "2.5", "07"], [1.5, 2.5, 7]),
        (["1 day", "2 days"], [1, 2]),
        (["19700102", "19700201"], [86400, 31 * 86400]),
        (["7", "12", "130"], [7, 12, 130]),
        ([1.5, "2.5", 3], [1.5, 2.5, 3]),
        (["Jan-70", "Feb-70"], [0, 31 * 86400]),
    ],
)
def test_few_values(texts, expected):
    assert_array_equal(fit(pd.Series(texts * N, dtype=object)[:N])[1]["x"][: len(texts)], expected)


@pytest.mark.parametrize(
    "texts",
    [["1.1", "1.10", "1.2"], ["007", "120"], ["$1.50", "€1.50"], ["950", "1.2k"], ["C85", "C23"], ["1.2.3", "1.2.10"]],
    ids=" ".join,
)
def test_codes_are_kept_apart(texts):
    plan = fit(np.resize(texts, N))[2]
    assert (plan["kind"], plan["distinct"]) == ("category", len(texts))


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(GROUPED.mask(GROUPED.index % 4 == 0, "tbd"), id="many strays"),
        pytest.param(GROUPED + np.resize([" kg", " g", " lb"], N), id="three units"),
        pytest.param(DAYS.dt.strftime("%d février %Y") + MOMENTS.dt.strftime(" %H:%M"), id="a French month"),
        pytest.param(pd.Series([f"{row % 60}:{row // 2:02}" for row in range(N)]), id="minutes and seconds"),
    ],
)
def test_what_only_resembles_a_number_or_a_date_is_named(values):
    with pytest.warns(DataWarning, match="'x' looks like.*kinds="):
        fit(values)
    fit(values, kinds={"x": "category"})


@pytest.mark.parametrize(("usual", "odd"), [("{}", "{}k"), ("{} kg", "{} g"), ("{}", "<{}")])
def test_a_few_misfits_that_hold_digits_are_named(usual, odd):
    values = [(odd if row < 5 else usual).format(amount) for row, amount in enumerate(AMOUNTS.abs())]
    with pytest.warns(DataWarning, match=r"'x' looks like amounts.*5 cells like.*become gaps.*kinds={'x': 'number'}"):
        assert fit(values)[2]["misfits"] == 5
    fit(values, kinds={"x": "number"})


def test_codes_that_a_later_reader_merged_are_named():
    encoder = fit(np.resize(["1.1", "1.10", "2.0", "x"], N))[0]
    assert_frame_equal(later(encoder, [2.0]), later(encoder, ["2.0"]))
    with pytest.warns(DataWarning, match=r"\['1.1', '1.10'\] cannot be told apart"):
        later(encoder, [2.0, 1.1])


def test_addresses_of_machines_are_not_taken_for_amounts():
    addresses = [".".join(map(str, row)) for row in np.random.default_rng(0).integers(1, 256, (N, 4))]
    assert fit(addresses)[2]["kind"] == "id"


def test_kinds_make_gaps_of_many_strays_and_later_batches_may_have_as_many():
    values = GROUPED.mask(GROUPED.index % 3 == 0, "tbd")
    encoder, features, plan = fit(values, kinds={"x": "number"})
    assert plan["misfits"] == features["x_missing"].sum() == later(encoder, values)["x_missing"].sum() == N / 3


def test_a_few_later_misfits_are_gaps_and_many_are_an_error():
    written = DAYS.dt.strftime("%m/%d/%Y")
    encoder = fit(written)[0]
    strays = written.mask(written.index == 3, "TBD").mask(written.index == 4, "02/30/2023")
    assert_frame_equal(later(encoder, strays), later(encoder, DAYS.mask(DAYS.index.isin([3, 4]))))
    with pytest.warns(DataWarning, match="'TBD'.*gaps"):
        assert encoder.transform_one({"x": "TBD", "other": 1.5}) == encoder.transform_one({"x": None, "other": 1.5})
    for wrong in DAYS.dt.strftime("%d/%m/%Y"), 44_000 + DAYS.index, DAYS.dt.tz_localize("UTC"):
        with pytest.raises(ColumnTypeError, match=r"'x' held datetimes with the month first.*like '"):
            later(encoder, wrong)


@pytest.mark.parametrize(
    ("trained", "guessed", "meant"),
    [
        (["A/5 21171", "347082", "00501"], [347082, 501], ["347082", "00501"]),
        (["A/5 21171", "347082", "00501"], [347082.0, np.nan], ["347082", None]),
        (["true", "false", "maybe"], [True, False], ["true", "false"]),
        (["Oslo", "São Paulo", "Lima"], [" Oslo ", "Sa\u0303o Paulo", "LIMA."], ["Oslo", "São Paulo", "Lima"]),
        ([1.5, 1889.5, 7], [" ", "1,889.50"], [None, 1889.5]),
        ([True, False], ["TRUE", " no"], [True, False]),
        (DAYS[:30], DAYS[:3].astype(str), DAYS[:3]),
        (DAYS[:30], DAYS[:3].dt.strftime("%Y%m%d").astype(int), DAYS[:3]),
    ],
)
def test_a_later_batch_is_read_by_the_fitted_kind(trained, guessed, meant):
    encoder = fit(np.resize(trained, N))[0]
    expected = later(encoder, meant)
    assert_frame_equal(later(encoder, guessed), expected)
    assert encoder.transform_one({"x": list(guessed)[-1], "other": 1.5}) == pytest.approx(expected.iloc[-1].to_dict())


def test_categories_are_trimmed_and_two_spellings_are_named():
    cities = pd.Series(np.resize(["Oslo", "São Paulo", "Lima"], N))
    assert_frame_equal(fit([" Oslo", "Sa\u0303o Paulo", *cities[2:]])[1], fit(cities)[1])
    with pytest.warns(DataWarning, match="'x' has both 'OSLO' and 'Oslo'"):
        fit(["OSLO", *cities[1:]])


def test_pandas_and_polars_give_one_plan():
    text = pd.DataFrame({"day": DAYS, "age": ["NA", *(Y[1:] * 9).astype(int)], "amount": GROUPED}).to_csv(index=False)
    tables = pd.read_csv(io.StringIO(text)), pl.read_csv(text.encode())
    ours, theirs = (TableEncoder().fit_transform(table, Y) for table in tables)
    assert_frame_equal(theirs.to_pandas(), ours)


@pytest.mark.parametrize("form", ["{:.2f}%", "${:,.2f}"])
def test_a_target_of_amounts_as_text(form):
    y = AMOUNTS.map(form.format)
    assert_frame_equal(fit(np.resize(list("abcd"), N), y)[1], fit(np.resize(list("abcd"), N), AMOUNTS)[1])
    with pytest.raises(ColumnTypeError, match=r"Target 'y' holds amounts in.*multiclass"):
        fit(Y, y.mask(y.index == 3, "soon"))


def test_float32_keeps_close_times_apart():
    seconds = np.arange(N) // 2
    encoder, features, _ = fit(pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"), dtype="float32")
    assert_allclose(features["x"], seconds)
    assert encoder.transform_one({"x": "2024-01-01 00:00:07", "other": 1.5})["x"] == 7


def test_a_date_that_stands_for_never_is_a_date():
    days = pd.date_range("2020-01-01", periods=200)
    X = pd.DataFrame({"ends": [*days.strftime("%m/%d/%Y"), "12/31/9999", "01/01/1600"]})
    seconds = TableEncoder().fit_transform(X, np.arange(202.0))["ends"]
    assert seconds[-2:].tolist() == np.array(["9999-12-31", "1600-01-01"], "M8[s]").astype(float).tolist()
