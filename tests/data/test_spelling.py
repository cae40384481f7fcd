"""How a value that does not match is said to differ from a known one."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gpu_mte.data.spelling import KnownSpellings
from gpu_mte.errors import show

MISSING_SPELLING = "how a missing value is spelled"
NOON = dt.datetime(2024, 5, 1, 12)


@pytest.mark.parametrize(
    ("one", "other", "difference"),
    [
        (None, "", MISSING_SPELLING),
        (None, " N/A", MISSING_SPELLING),
        ("nan", "NULL", MISSING_SPELLING),
        ("007", "7", "leading or trailing zeros"),
        ("7", "7.0", "leading or trailing zeros"),
        ("-1.50", "-1.5", "leading or trailing zeros"),
        ("007", " 7", "spaces and leading or trailing zeros"),
        ("Oslo", "OSLO ", "spaces and case"),
        ("New York", "New\xa0York", "spaces"),
        ("Oslo", "Oslo\r", "spaces"),
        ("Oslo", '"Oslo"', "quotes"),
        ("Malm\xf6", "Malmo\u0308", "Unicode form"),
        ("id", "\ufeffid", "Unicode form"),
        ("Malm\xf6", "Malm\xf6".encode().decode("latin-1"), "text encoding"),
        (0.1, float(np.float32(0.1)), "digits that float32 cannot hold"),
        (2**53 + 1, float(2**53), "digits that float64 cannot hold"),
        (Decimal("0.1"), 0.1, "digits that float64 cannot hold"),
        (NOON, pd.Timestamp(NOON) + pd.Timedelta(5, "ns"), "fractions of a second"),
        (NOON, NOON.replace(microsecond=5), "fractions of a second"),
        (NOON, NOON.replace(microsecond=5000), "fractions of a second"),
        (NOON, NOON.replace(hour=0), "the time of day"),
    ],
)
def test_the_difference_is_named_either_way_round(one, other, difference):
    assert KnownSpellings([one]).resembled_by(other) == (one, difference)
    assert KnownSpellings([other]).resembled_by(one) == (other, difference)


@pytest.mark.parametrize(
    ("known", "new"),
    [("7", "70"), ("7", "-7"), ("1.5", "15"), ("Oslo", "Os lo"), ("a", None), (0.1, 0.2), (NOON, NOON.replace(hour=1))],
)
def test_different_values_are_not_alike(known, new):
    assert KnownSpellings([known]).resembled_by(new) is None


def test_neighbouring_integer_ids_are_not_taken_for_rounded_ones():
    assert KnownSpellings([10**8 + 1]).resembled_by(10**8) is None


def test_the_most_common_spelling_stands_for_the_others():
    known = KnownSpellings(["Oslo", "Lima", "oslo"])
    assert (known.resembled_by("OSLO")[0], known.variants) == ("Oslo", {"oslo"})


def test_values_that_look_the_same_are_shown_differently():
    assert [show("\xf6"), show("o\u0308")] == ["'\xf6'", "'o\\u0308'"]
