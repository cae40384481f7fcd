"""Amounts and dates that `TableEncoder` is given as text."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from gpu_mte import ColumnTypeError, DataWarning, TableEncoder, load

Y = np.random.default_rng(0).normal(size=150)
AMOUNTS = pd.Series(Y * 3000).round(2)
DAYS = pd.Series(pd.Timestamp("2020-06-01") + pd.to_timedelta((Y * 90).round(), "D"))
MOMENTS = DAYS + pd.Timedelta("15h 30min")
IS_BLANK = np.arange(150) % 11 == 0

WRITTEN = {
    "amounts": (AMOUNTS, AMOUNTS.map(" {:,.2f}".format)),
    "amounts in $": (AMOUNTS, AMOUNTS.map("${:,.2f}".format)),
    "amounts in %": (AMOUNTS, AMOUNTS.map("{} %".format)),
    "datetimes": (DAYS, DAYS.astype(str)),
    **{
        f"datetimes like {form}": (moments, moments.dt.strftime(form))
        for moments, form in [
            (DAYS, "%m/%d/%Y"),
            (DAYS, "%d/%m/%Y"),
            (DAYS, "%b %d, %Y"),
            (MOMENTS, "%d.%m.%Y %H:%M"),
            (MOMENTS, "%m/%d/%Y %I:%M:%S %p"),
        ]
    },
}


def plan_of(values):
    return TableEncoder().fit(pd.DataFrame({"x": values, "other": Y}), Y).plan_.iloc[0]


@pytest.mark.parametrize("parsing", WRITTEN)
def test_text_gives_what_the_clean_column_gives(parsing, tmp_path):
    clean, written = WRITTEN[parsing]
    blanks = np.resize(["", "N/A", "?", None], 150)
    X, encoder = written.mask(IS_BLANK, blanks).to_frame("x"), TableEncoder()
    expected = TableEncoder().fit_transform(clean.mask(IS_BLANK).to_frame("x"), Y)
    assert_frame_equal(encoder.fit_transform(X, Y), expected)
    assert encoder.plan_["treatment"][0].startswith(f"read as {parsing};")

    encoder.save(tmp_path / "encoder.mte")
    served = pd.DataFrame(map(load(tmp_path / "encoder.mte").transform_one, X[:12].to_dict("records")))
    assert_frame_equal(served, encoder.transform(X[:12]))
    with pytest.raises(ColumnTypeError, match=r"'x'.*'€1,5' is not one"):
        encoder.transform(X.mask(X.index.to_frame().to_numpy() == 5, "€1,5"))


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.resize(["01/02/2020", "02/01/2020", "03/04/2021"], 150), id="day or month first"),
        pytest.param(np.resize(["01/25/20", "02/14/21"], 150), id="no century"),
        pytest.param(np.resize(["1,5", "2,25"], 150), id="decimal commas"),
        pytest.param(np.resize(["$1.50", "€1.50"], 150), id="two currencies"),
        pytest.param(np.resize(["7", "12", "130"], 150), id="repeated codes"),
    ],
)
def test_what_could_be_misread_stays_a_category(values):
    assert plan_of(values)["kind"] == "category"


def test_digits_that_never_repeat_are_numbers_unless_padded():
    digits = pd.Series(abs(Y) * 1e6).astype(int).astype(str)
    assert (plan_of(digits)["kind"], plan_of(digits.str.zfill(9))["kind"]) == ("number", "id")


def test_a_stray_value_that_costs_a_column_is_named():
    with pytest.warns(DataWarning, match=r"'x' looks like amounts, but '#DIV/0!'.*dropped"):
        assert plan_of(AMOUNTS.astype(str).mask(AMOUNTS.index == 140, "#DIV/0!"))["kind"] == "id"
