"""A frame as users have it."""

import uuid

import numpy as np
import pandas as pd

WORDS = np.array([f"{start}{end}" for start in ("ka", "lo", "mi", "nu", "po") for end in ("ra", "sen", "til", "vo")])


def make_messy(n_rows):
    """The target has noise of variance 0.25, and needs a word, an hour, a code, a bend and a cross."""
    rng = np.random.default_rng(0)
    city, shop, rooms = (rng.integers(0, count, n_rows) for count in (8, 60, 4))
    price, words = rng.normal(size=n_rows), rng.choice(WORDS, (n_rows, 5))
    at = pd.Series(pd.Timestamp("2024-01-01", tz="Europe/Oslo") + pd.to_timedelta(rng.random(n_rows) * 90, "D"))
    at = at.dt.floor("s", ambiguous=False).dt.as_unit("us")
    X = pd.DataFrame(
        {
            "row": rng.permutation(n_rows),
            "uuid": [str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(n_rows)],
            "same": "x",
            "nothing": np.nan,
            "city": pd.Series(city).map("city {}".format).where(city > 0),
            "side": rng.choice(["left", "right"], n_rows),
            "shop": 1000 + 17 * shop,
            "rooms": rooms,
            "price": np.select([np.arange(n_rows) % 50 == at for at in range(3)], [np.nan, np.inf, -np.inf], price),
            "amount": [f"{value:.2f}" for value in 100 * rng.random(n_rows)],
            "paid": pd.array(rng.choice([True, False, None], n_rows), "boolean"),
            "at": at.where(np.arange(n_rows) % 70 > 0),
            "stamp": (np.datetime64("2020-01-01T00:00") + rng.integers(0, 10**6, n_rows)).astype(str),
            "wait": pd.to_timedelta(rng.integers(0, 10**7, n_rows), "ms"),
            "note": [" ".join(row).capitalize() for row in words],
        }
    )
    effects = rng.normal(size=60)[shop] + rng.normal(size=(8, 4))[city, rooms] + (words == "kara").any(axis=1)
    return X, effects + (at.dt.hour < 8).to_numpy() + abs(price) + 0.5 * rng.normal(size=n_rows)
