"""The size of a saved encoder, the memory to serve it, what pruning costs in loss, and the memory of a lazy plan."""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import tables
from benchmarks.measure import measure
from gpu_mte import TargetEncoder, load

MIN_COUNTS = (None, 2, 3, 5, 10)


def all_crosses(columns: Sequence[str], most: int) -> list[tuple[str, ...]]:
    return [cross for size in range(2, most + 1) for cross in itertools.combinations(columns, size)]


def size_and_memory(X: pd.DataFrame, y: pd.Series, most: int, folder: Path) -> None:
    encoder, path = TargetEncoder(crosses=all_crosses(list(X), most)).fit(X, y), folder / "encoder.mte"
    print(f"{len(encoder.crosses_)} crosses of {len(X):,} rows\n")
    print(
        "| `prune` | Categories | File, MB | Peak to load and serve, MB | `transform_one`, ms |\n|---|---|---|---|---|"
    )
    for min_count in (None, 2, 5):
        pruned = encoder.prune(min_count)
        pruned.save(path)
        peak, seconds = _in_a_new_process(_serve, path, X[:200].to_dict("records"))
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


def _serve(path: Path, rows: list[dict[str, Any]]) -> tuple[float, float]:
    def start() -> Any:
        encoder = load(path)
        encoder.transform_one(rows[0])
        return encoder

    started, clock = measure(start, warm_up=False, most=1), time.process_time()
    for row in rows:
        started.result.transform_one(row)
    return started.peak_bytes or np.nan, (time.process_time() - clock) / len(rows)


def _stream(folder: Path, n_parts: int, is_lazy: bool) -> float:
    encoder, plan = load(folder / "encoder.mte"), pl.scan_parquet([folder / "part.parquet"] * n_parts)

    def run() -> None:
        encoder.transform(plan if is_lazy else plan.collect()).lazy().sink_parquet(folder / "features.parquet")

    encoder.set_params(backend="numpy")  # So that no compiler is loaded while memory is measured.
    return measure(run, warm_up=False, most=1).peak_bytes or np.nan


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("size", "pruning", "lazy"), default=("size", "pruning", "lazy"))
    parser.add_argument("--rows", type=int, help="of the amazon table; all by default")
    parser.add_argument(
        "--lazy-rows", type=int, default=40_000_000, help="the most that are collected; four times as many stream"
    )
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if "size" in args.parts:
            size_and_memory(*tables.load("amazon").sample(args.rows), 6, Path(folder))
        if "pruning" in args.parts:
            cost_of_pruning(*tables.load("amazon").sample(args.rows), 3, Path(folder))
        if "lazy" in args.parts:
            lazy_memory(args.lazy_rows, Path(folder))


if __name__ == "__main__":
    main()
