"""Serving: one row under each option, small batches, start-up, the size of a file, pruning, and lazy plans."""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import tables
from benchmarks.measure import measure
from gpu_mte import Expanding, TargetEncoder, load

PARTS = ("few_rows", "start_up", "size", "pruning", "lazy")
MIN_COUNTS = (None, 2, 3, 5, 10)


def all_crosses(columns: Sequence[str], most: int) -> list[tuple[str, ...]]:
    return [cross for size in range(2, most + 1) for cross in itertools.combinations(columns, size)]


def few_rows(n_rows: int) -> None:
    """Four keys, two of text. With 200,000 rows the wide cross has over 131,072 combinations."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {name: rng.integers(0, size, n_rows) for name, size in {"a": 5000, "b": 20, "c": 300, "d": 9}.items()}
    )
    X, y = X.astype({"c": str, "d": str}).assign(at=np.arange(n_rows)), rng.normal(size=n_rows)
    rows, cv = X[:100].assign(at=n_rows + 2000), Expanding(delay=3000, half_life=40_000, time="at")
    options = {
        "Plain": {},
        "A narrow cross": {"crosses": [("b", "d")]},
        "A wide cross": {"crosses": [("a", "c")]},
        "float32": {"dtype": "float32"},
        "In time": {"cv": cv},
        "In time, with `std` and `min_count`": {"cv": cv, "stats": ["mean", "std"], "min_count": 3},
        "In time, with counts": {"cv": cv, "stats": ["mean", "count", "recent_count", "since_last"]},
    }
    records, encoders = (
        rows.to_dict("records"),
        [TargetEncoder(list("abcd"), **own).fit(X, y) for own in options.values()],
    )
    frames = {"pandas": rows, "Polars": pl.from_pandas(rows), "Arrow": pa.table(rows)}
    calls = [lambda own=own: list(map(own.transform_one, records)) for own in encoders]
    calls += [partial(encoders[0].transform, frame) for frame in frames.values()]
    # In turns, so that a busy machine slows all alike.
    rounds = [[timeit(call, timer=time.process_time, number=5) / 5 for call in calls] for _ in range(20)]
    seconds = np.median(rounds, axis=0)
    print("| Encoder | `transform_one`, µs | Times the plain case |\n|---|---|---|")
    for name, own in zip(options, seconds, strict=False):
        print(f"| {name} | {own * 1e4:.1f} | {own / seconds[0]:.1f} |")
    print("\n| `transform` of 100 rows | µs | Times 100 calls of `transform_one` |\n|---|---|---|")
    for name, own in zip(frames, seconds[len(options) :], strict=True):
        print(f"| {name} | {own * 1e6:.0f} | {own / seconds[0]:.1f} |")


def start_up(n_keys: int, folder: Path) -> None:
    """`load` and the first row, for many users as text and 500 sites. In time there are 18 features."""
    rng, n_rows, path = np.random.default_rng(0), n_keys * 3 // 2, folder / "encoder.mte"
    users = pa.array(rng.permutation(n_rows) % n_keys).cast("string")
    X = pa.table({"user": users, "site": rng.integers(0, 500, n_rows), "at": np.arange(n_rows)})
    cv = Expanding(delay=n_rows // 60, half_life=[n_rows / 30, n_rows / 3, n_rows * 3], time="at")
    options = {
        "In time": {"cv": cv, "stats": ["mean", "count", "frequency", "recent_count", "since_last"]},
        "Without time, with their cross": {"crosses": [("user", "site")]},
    }
    print(f"\n| {n_keys:,} users | File, MB | Seconds | Peak, MB |\n|---|---|---|---|")
    for name, own in options.items():
        TargetEncoder(["user", "site"], **own).fit(X, rng.random(n_rows) < 0.2).save(path)
        peak, seconds, _ = _in_a_new_process(_serve, path, [{"user": "7", "site": 3, "at": n_rows}])
        print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f} |")


def size_and_memory(X: pd.DataFrame, y: pd.Series, most: int, folder: Path) -> None:
    encoder, path = TargetEncoder(crosses=all_crosses(list(X), most)).fit(X, y), folder / "encoder.mte"
    print(f"{len(encoder.crosses_)} crosses of {len(X):,} rows\n")
    print(
        "| `prune` | Categories | File, MB | Peak to load and serve, MB | `transform_one`, ms |\n|---|---|---|---|---|"
    )
    for min_count in (None, 2, 5):
        pruned = encoder.prune(min_count)
        pruned.save(path)
        peak, _, seconds = _in_a_new_process(_serve, path, X[:200].to_dict("records"))
        n_categories, size = pruned.summary()["categories"].sum(), path.stat().st_size
        print(f"| {min_count or 'no'} | {n_categories:,} | {size / 1e6:.1f} | {peak / 1e6:.1f} | {seconds * 1e3:.1f} |")


def cost_of_pruning(X: pd.DataFrame, y: pd.Series, most: int, folder: Path) -> None:
    """A logistic regression on three quarters of the rows, scored on the rest."""
    cut, path = len(X) * 3 // 4, folder / "encoder.mte"
    print("\n| Rows needed | File, MB | Log loss, AUC with `min_count` | With `prune` alone |\n|---|---|---|---|")
    for min_count in MIN_COUNTS:
        encoder = TargetEncoder(crosses=all_crosses(list(X), most), min_count=min_count)
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
        model.fit(encoder.fit_transform(X[:cut], y[:cut]), y[:cut])
        if min_count is None:
            trained_on_all = model
        pruned = encoder.prune()
        pruned.save(path)
        chances = [one.predict_proba(pruned.transform(X[cut:]))[:, 1] for one in (model, trained_on_all)]
        scores = [f"{log_loss(y[cut:], chance):.4f}, {roc_auc_score(y[cut:], chance):.3f}" for chance in chances]
        print(f"| {min_count or 1} | {path.stat().st_size / 1e6:.1f} | {' | '.join(scores)} |")


def lazy_memory(n_rows: int, folder: Path) -> None:
    """Four columns of 10,000 ids, from Parquet to Parquet."""
    rng = np.random.default_rng(0)
    part = pl.DataFrame({name: rng.integers(0, 10_000, n_rows // 20) for name in "abcd"})
    TargetEncoder().fit(part, rng.random(len(part))).save(folder / "encoder.mte")
    part.write_parquet(folder / "part.parquet")
    print("\n| Rows | Peak, MB: lazy | Collected first |\n|---|---|---|")
    for n_parts in (5, 20, 80):
        lazy = _in_a_new_process(_stream, folder, n_parts, True)
        collected = f"{_in_a_new_process(_stream, folder, n_parts, False) / 1e6:.0f}" if n_parts <= 20 else "not run"
        print(f"| {n_parts * len(part):,} | {lazy / 1e6:.0f} | {collected} |")


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _serve(path: Path, rows: list[dict[str, Any]]) -> tuple[float, float, float]:
    """The peak memory and the seconds to load and serve a row, and the seconds of each later row."""

    def start() -> Any:
        encoder = load(path)
        encoder.transform_one(rows[0])
        return encoder

    started, clock = measure(start, warm_up=False, most=1), time.process_time()
    for row in rows:
        started.result.transform_one(row)
    return started.peak_bytes or np.nan, started.seconds, (time.process_time() - clock) / len(rows)


def _stream(folder: Path, n_parts: int, is_lazy: bool) -> float:
    encoder, plan = load(folder / "encoder.mte"), pl.scan_parquet([folder / "part.parquet"] * n_parts)

    def run() -> None:
        encoder.transform(plan if is_lazy else plan.collect()).lazy().sink_parquet(folder / "features.parquet")

    encoder.set_params(backend="numpy")  # So that no compiler is loaded while memory is measured.
    return measure(run, warm_up=False, most=1).peak_bytes or np.nan


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, help="of the amazon table; all by default")
    parser.add_argument(
        "--lazy-rows", type=int, default=40_000_000, help="the most that are collected; four times as many stream"
    )
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if "few_rows" in args.parts:
            few_rows(200_000)
        if "start_up" in args.parts:
            start_up(2_000_000, Path(folder))
        if "size" in args.parts:
            size_and_memory(*tables.load("amazon").sample(args.rows), 6, Path(folder))
        if "pruning" in args.parts:
            cost_of_pruning(*tables.load("amazon").sample(args.rows), 3, Path(folder))
        if "lazy" in args.parts:
            lazy_memory(args.lazy_rows, Path(folder))


if __name__ == "__main__":
    main()
