"""Fitted encoders of every kind, each with new rows that hold unseen and missing values."""

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import strategies as st

from gpu_mte import Bins, DatePart, Expanding, TargetEncoder, Within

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


CLOCKS = {
    "integers": (lambda steps: pa.array(steps - 30), lambda n: n),
    "large integers": (lambda steps: pa.array(steps + 2**60), lambda n: n),
    "floats": (lambda steps: pa.array(steps / 10 - 3), lambda n: n / 10),
    "dates": (lambda steps: pa.array((steps - 30).astype("M8[D]")), lambda n: f"{n}D"),
    "zoned": (lambda steps: pa.array(steps * 3600, pa.timestamp("s", "Europe/Oslo")), lambda n: f"{n}h"),
    "nanoseconds": (lambda steps: pa.array(steps * 1000 + 17 * 10**17, pa.timestamp("ns")), lambda n: f"{n}us"),
}
"""For each kind of time: a column from whole steps, and a length of so many steps."""


@st.composite
def encoders(draw, keys, time=None):
    """`time` is None, "argument" for `fit(time=...)`, or "column" for `Expanding(time=...)`."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    train, new = make_rows(rng, 30, 3, draw(st.sampled_from([0.15, 0]))), make_rows(rng, 60, 5, 0.15)
    amounts = np.where(rng.random(30) < 0.2, np.nan, rng.normal(size=30))
    y, stats = draw(
        st.sampled_from(
            [
                (amounts + 1000, ["std", "var", "min", "max", *["median", "q0.9"] * (time is None)]),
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
    stats = stats + OF_ANY_TARGET + ["recent_count", "since_last"] * (time is not None)
    encoder = TargetEncoder(
        draw(st.lists(some_keys, min_size=1, max_size=3, unique=True)),
        crosses=draw(
            st.lists(st.lists(some_keys, min_size=2, max_size=3, unique=True).map(tuple), max_size=2, unique=True)
        ),
        stats=draw(st.lists(st.sampled_from(stats), min_size=1, max_size=4, unique=True)),
        smooth=draw(st.sampled_from(["bayes", "auto", 0, 2])),
        handle_unknown=draw(st.sampled_from(["prior", "nan"])),
        handle_missing=draw(st.sampled_from(["category", "prior", "nan"])),
        min_count=draw(st.sampled_from([None, 3])),
        dtype=draw(st.sampled_from(["float64", "float32"])),
    )
    arguments = {"sample_weight": draw(st.sampled_from([None, rng.random(30) * 3]))}
    if time is None:
        return encoder.fit(train, y, **arguments), new

    (column, length), steps = CLOCKS[draw(st.sampled_from(list(CLOCKS)))], rng.integers(0, 20, 30)
    cv = {"half_life": draw(st.sampled_from([length(5), None, [length(2), length(40)]]))}
    if time == "argument":
        return encoder.set_params(cv=Expanding(**cv)).fit(train, y, time=column(steps), **arguments), new
    cv["delay"] = draw(st.sampled_from([length(7), None, length(30)]))
    cv["refresh"] = draw(st.sampled_from([length(3), None]))
    cv["label_time"] = draw(st.sampled_from(["known", None]))
    train = train.append_column("when", column(steps)).append_column("known", column(steps + rng.integers(0, 20, 30)))
    new = new.append_column("when", column(np.append(rng.integers(17, 55, 58), [400, 50_000])))
    return encoder.set_params(cv=Expanding(time="when", earlier="latest", **cv)).fit(train, y, **arguments), new
