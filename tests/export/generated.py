"""Fitted encoders of every kind, each with new rows that hold unseen and missing values."""

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import strategies as st

from gpu_mte import Bins, DatePart, TargetEncoder, Within

KEYS = [
    "text",
    "id",
    "real",
    "flag",
    Bins("price", 3),
    Bins("id", [0, 6.5]),
    Within("text", "id"),
    Within("real", "flag", "text"),
]
DATE_KEYS = ["day", DatePart("at", "hour"), DatePart("day", "weekday"), Within(DatePart("at", "date"), "text")]
OF_ANY_TARGET = ["mean", "count", "frequency"]


def make_rows(rng, n_rows, n_values, gaps):
    def column(values, type=None):
        return pa.array([values[i] for i in rng.integers(0, n_values, n_rows)], type, mask=rng.random(n_rows) < gaps)

    hours = pd.Timestamp("2024-03-30 22:00", tz="Europe/Oslo") + pd.to_timedelta([0, 3, 4, 28, 29], unit="h")
    return pa.table(
        {
            "text": column(["a", "A", "a ", "it's", "é"]),
            "id": column([2**53, 2**53 + 1, -5, 7, 2**53 + 2]),
            "real": column([0.1, -0.0, 1e300, 2.0, 0.1 + 2**-56]),
            "flag": column([True, False, True, False, True]),
            "price": column(rng.normal(size=5).tolist()),
            "at": column(hours, pa.timestamp("us", "Europe/Oslo")),
            "day": column(pd.date_range("1969-12-30", periods=5).date),
        }
    )


@st.composite
def encoders(draw, keys):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    train, new = make_rows(rng, 30, 3, draw(st.sampled_from([0.15, 0]))), make_rows(rng, 60, 5, 0.15)
    amounts = np.where(rng.random(30) < 0.2, np.nan, rng.normal(size=30))
    y, stats = draw(
        st.sampled_from(
            [
                (amounts + 1000, ["std", "var", "min", "max", "median", "q0.9"]),
                (rng.random(30) < 0.4, ["logit", "std"]),
                (np.resize(["u", "U", "w"], 30), ["logit"]),
                (
                    pd.DataFrame({"p": np.where(amounts > 0, rng.random(30), np.nan), "q": rng.random(30)}),
                    ["logit", "var", "max"],
                ),
            ]
        )
    )
    some_keys = st.sampled_from(keys)
    encoder = TargetEncoder(
        draw(st.lists(some_keys, min_size=1, max_size=3, unique=True)),
        crosses=draw(
            st.lists(st.lists(some_keys, min_size=2, max_size=3, unique=True).map(tuple), max_size=2, unique=True)
        ),
        stats=draw(st.lists(st.sampled_from(stats + OF_ANY_TARGET), min_size=1, max_size=4, unique=True)),
        smooth=draw(st.sampled_from(["bayes", "auto", 0, 2])),
        handle_unknown=draw(st.sampled_from(["prior", "nan"])),
        handle_missing=draw(st.sampled_from(["category", "prior", "nan"])),
        min_count=draw(st.sampled_from([None, 3])),
        dtype=draw(st.sampled_from(["float64", "float32"])),
    )
    return encoder.fit(train, y, sample_weight=draw(st.sampled_from([None, rng.random(30) * 3]))), new
