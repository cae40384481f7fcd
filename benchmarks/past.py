"""Features as of each row's time, beside one mean and beside Polars and DuckDB: `python -m benchmarks.past`."""

import argparse
import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.encoding import in_turns
from benchmarks.measure import measure
from benchmarks.peers import SMOOTH
from benchmarks.workloads import make_table
from gpu_mte import DataWarning, Expanding, TargetEncoder

DAYS = (1, 7, 30, 90)
STATS = ("mean", "count", "recent_count", "since_last")
_DAY = 86_400 * 10**6


def make_events(n_rows: int) -> tuple[pd.DataFrame, list[str]]:
    """The main workload's keys, over a year. No two times are equal, which spares the peers a step."""
    X, y = make_table("dense integers", n_rows)
    gaps = np.random.default_rng(0).integers(1, 2 * 365 * _DAY // n_rows, n_rows)
    return X.assign(at=np.datetime64("2025-01-01", "us") + gaps.cumsum(), y=y), list(X)


def encoder(keys: Sequence[str], days: Sequence[int] = DAYS, stats: Any = STATS, **params: Any) -> TargetEncoder:
    cv = Expanding(half_life=[f"{day}D" for day in days], time="at", **params.pop("rule", {}))
    return TargetEncoder(list(keys), cv=cv, stats=list(stats), **{"smooth": SMOOTH, "backend": "numba", **params})


# Both peers let later rows grow rather than earlier ones fade, which needs only running sums. It is their fastest way,
# though it overflows past a thousand half-lives. Each is handed the rows in its own container, untimed.


def with_polars(events: pd.DataFrame, keys: Sequence[str]) -> Callable[[], Any]:
    import polars as pl

    frame, age = pl.from_pandas(events), (pl.col("at") - pl.col("at").min()).dt.total_microseconds()

    def earlier(name: str, key: str | None = None) -> pl.Expr:
        sums = pl.col(name).cum_sum()
        return sums.over(key) - pl.col(name) if key else sums.shift()  # A shift within each group is slower.

    def run() -> pl.DataFrame:
        rows = frame.lazy().with_columns(**{f"n{d}": 2.0 ** (age / (d * _DAY)) for d in DAYS})
        rows = rows.with_columns(**{f"s{d}": pl.col(f"n{d}") * pl.col("y") for d in DAYS})
        rows = rows.with_columns(
            **{f"prior{d}": (earlier(f"s{d}") / earlier(f"n{d}")).fill_null(0.5) for d in DAYS},
            **{f"{key}{part}{d}": earlier(f"{part}{d}", key) for key in keys for part in "ns" for d in DAYS},
        )
        features = []
        for key in keys:
            n, s = ({d: pl.col(f"{key}{part}{d}") / pl.col(f"n{d}") for d in DAYS} for part in "ns")
            features += [(s[d] + SMOOTH * pl.col(f"prior{d}")) / (n[d] + SMOOTH) for d in DAYS]
            features += [pl.int_range(pl.len()).over(key), *n.values()]
            features.append(pl.col("at").diff().over(key).dt.total_microseconds() / 1e6)
        return rows.select(feature.alias(str(number)) for number, feature in enumerate(features)).collect()

    return run


def with_duckdb(events: pd.DataFrame, keys: Sequence[str]) -> Callable[[], Any]:
    import duckdb

    database = duckdb.connect()
    database.execute("SET enable_progress_bar = false")
    database.from_df(events.assign(at=(events["at"] - events["at"].min()).astype("int64"))).create("events")
    before = 'ORDER BY "at" ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING'
    features = []
    for key in keys:
        n, s = ({d: f"coalesce(sum(n{d}{y}) OVER by_{key}, 0) / n{d}" for d in DAYS} for y in ("", " * y"))
        features += [f"({s[d]} + {SMOOTH} * prior{d}) / ({n[d]} + {SMOOTH})" for d in DAYS]
        features += [f"count(*) OVER by_{key}", *n.values(), f'("at" - lag("at") OVER by_{key}) / 1e6']
    priors = [f"coalesce(sum(n{d} * y) OVER earlier / sum(n{d}) OVER earlier, 0.5) AS prior{d}" for d in DAYS]
    query = f"""
        WITH grown AS (SELECT *, {", ".join(f'pow(2, "at" / {d * _DAY}) AS n{d}' for d in DAYS)} FROM events),
        rows AS (
            SELECT *, {", ".join(priors)}
            FROM grown WINDOW earlier AS ({before})
        )
        SELECT {", ".join(f"{feature} AS f{number}" for number, feature in enumerate(features))} FROM rows
        WINDOW {", ".join(f"by_{key} AS (PARTITION BY {key} {before})" for key in keys)} ORDER BY "at"
    """
    return lambda: database.execute(query).df()


PEERS = {"polars": with_polars, "duckdb": with_duckdb}


def against_one_mean(events: pd.DataFrame, keys: Sequence[str], n_turns: int) -> None:
    events = events.assign(known=events["at"] + pd.to_timedelta(events[keys[1]] % 72, unit="h"))
    jobs = {
        f"smooth={SMOOTH}": (events, {}),
        "default smoothing": (events, {"smooth": "bayes"}),
        "with label_time and refresh": (events, {"smooth": "bayes", "rule": {"label_time": "known", "refresh": "1D"}}),
        "rows in no order": (events.sample(frac=1, random_state=0), {"smooth": "bayes"}),
    }
    for job, (rows, params) in jobs.items():
        encoders = {"one": encoder(keys, DAYS[2:3], ["mean"], **params), "all": encoder(keys, **params)}
        calls = {name: lambda own=own, rows=rows: own.fit_transform(rows, "y") for name, own in encoders.items()}
        one, all_ = (row["seconds"] for row in in_turns(job, calls, n_turns))
        print(f"{job}: one mean {one:.3g} s, four half-lives and statistics {all_:.3g} s, {all_ / one:.2f} times")


def against_peers(events: pd.DataFrame, keys: Sequence[str], peers: Sequence[str]) -> None:
    ours = measure(lambda: encoder(keys).fit_transform(events, "y"))
    print(f"gpu_mte: {ours.seconds:.3g} s, peak {(ours.peak_bytes or 0) / 1e6:,.0f} MB")
    for name in peers:
        theirs = measure(PEERS[name](events, keys), warm_up=False, budget=10, most=3)
        step = max(1, len(events) // 10_000)
        found, expected = theirs.result[::step].to_numpy(), ours.result[::step]
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12, err_msg=name)
        print(f"{name}: {theirs.seconds:.3g} s, {theirs.seconds / ours.seconds:.3g} times as long")


def one_row(events: pd.DataFrame, keys: Sequence[str]) -> None:
    for name, rule in (("no delay", {}), ("a day's delay", {"delay": "1D"})):
        fitted = encoder(keys, smooth="bayes", rule=rule).fit(events, "y")
        row = events[-1:].to_dict("records")[0]
        row["at"] += pd.Timedelta("6h")
        seconds = min(timeit.repeat(lambda fitted=fitted, row=row: fitted.transform_one(row), number=200, repeat=5))
        print(f"transform_one, {len(fitted.get_feature_names_out())} features, {name}: {seconds / 200 * 1e6:.0f} µs")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.past", description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--turns", type=int, default=5, help="for the comparison with one mean")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    args = parser.parse_args(argv)
    events, keys = make_events(args.rows)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # The first row has no past.
        against_one_mean(events, keys, args.turns)
        against_peers(events, keys, args.peers)
        one_row(events, keys)


if __name__ == "__main__":
    main()
