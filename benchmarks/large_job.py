"""Parquet to Parquet on a Dask cluster, beside a group-by and merge: `python -m benchmarks.large_job`."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, progress

from benchmarks.workloads import LEVELS
from gpu_mte import TargetEncoder

KEYS = [f"levels_{count}" for count in LEVELS]
SMOOTH = 10


def write_input(folder: Path, n_rows: int, rows_per_file: int) -> None:
    folder.mkdir()
    for number, start in enumerate(range(0, n_rows, rows_per_file)):
        rng, size = np.random.default_rng(number), min(rows_per_file, n_rows - start)
        columns = {
            name: (count * rng.random(size) ** 3).astype("int32") for name, count in zip(KEYS, LEVELS, strict=True)
        }
        columns["y"] = (rng.random(size) < 0.2 + 0.1 * (columns[KEYS[1]] % 5)).astype("int8")
        columns["fold"] = rng.integers(0, 5, size, dtype="int8")
        pd.DataFrame({"row": np.arange(start, start + size), **columns}).to_parquet(
            folder / f"part.{number:04}.parquet"
        )


def with_gpu_mte(rows: dd.DataFrame) -> dd.DataFrame:
    encoder = TargetEncoder(KEYS, smooth=SMOOTH, remainder="passthrough", verbose=True)
    return encoder.fit_transform(rows, "y", fold_ids="fold")


def by_hand(rows: dd.DataFrame) -> dd.DataFrame:
    """One group-by per key for all folds, then a merge with the small result on each partition."""
    groupings = [["fold"], *([key, "fold"] for key in KEYS)]
    # The widest result is split, and the group-bys run one at a time, or a worker runs out of memory.
    by_fold, *by_key = (
        rows.groupby(by)["y"].agg(["sum", "count"], split_out=8 if by[0] == KEYS[-1] else 1).compute()
        for by in groupings
    )
    others = by_fold.sum() - by_fold
    priors = others["sum"] / others["count"]
    tables = {}
    for key, own in zip(KEYS, by_key, strict=True):
        others = own.groupby(level=key).transform("sum") - own
        prior = priors[own.index.get_level_values("fold")].to_numpy()
        tables[key] = ((others["sum"] + SMOOTH * prior) / (others["count"] + SMOOTH)).rename("mean").reset_index()
    meta = pd.DataFrame({**dict.fromkeys(KEYS, np.empty(0)), "row": np.empty(0, dtype="int64")})
    return rows.map_partitions(_merge_tables, dask.delayed(tables, traverse=False), meta=meta)


def _merge_tables(part: pd.DataFrame, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    means = {key: part[[key, "fold"]].merge(tables[key], how="left")["mean"].to_numpy() for key in KEYS}
    return pd.DataFrame({**means, "row": part["row"]}, index=part.index)


def time_job(encode: Callable[[dd.DataFrame], dd.DataFrame], source: Path, target: Path, client: Client) -> float:
    start = time.perf_counter()
    written = client.compute(encode(dd.read_parquet(source)).to_parquet(target, write_index=False, compute=False))
    progress(written)
    written.result()
    seconds = time.perf_counter() - start
    print(f"\n{target.name}: {seconds:.1f} s", flush=True)
    return seconds


def run(client: Client, sizes: Sequence[int], rows_per_file: int) -> list[dict]:
    results = []
    for n_rows in [min(sizes[0], rows_per_file), *sizes]:  # The first only warms the workers up.
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_input(folder / "in", n_rows, rows_per_file)
            jobs = {"gpu_mte": with_gpu_mte, "by hand": by_hand}
            times = {label: time_job(job, folder / "in", folder / label, client) for label, job in jobs.items()}
            ours, theirs = (pd.read_parquet(folder / label, filters=[("row", "<", 100_000)]) for label in jobs)
            pd.testing.assert_frame_equal(ours, theirs, atol=1e-9)
        results.append({"rows": n_rows, **times, "ratio": times["by hand"] / times["gpu_mte"]})
        print(f"\n{results[-1]}")
    return results[1:]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_job", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[25_000_000, 100_000_000])
    parser.add_argument("--rows-per-file", type=int, default=2_500_000)
    args = parser.parse_args(argv)
    with Client(
        n_workers=2, threads_per_worker=1, memory_limit="2GB", host="127.0.0.1", dashboard_address=None
    ) as client:
        print(pd.DataFrame(run(client, args.rows, args.rows_per_file)).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
