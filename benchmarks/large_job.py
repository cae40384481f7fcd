"""Out-of-fold features from Parquet files to Parquet files: `python -m benchmarks.large_job`.

The `gpu-mte` command, our Dask job and a hand-written DuckDB query each run in a new process, and must agree.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

LEVELS = (100, 10_000, 100_000, 1_000_000)
KEYS = [f"levels_{count}" for count in LEVELS]
FEATURES = [f"{key}_mean" for key in KEYS]
SMOOTH = 10
ROWS_PER_FILE = 2_500_000


def write_input(folder: Path, n_rows: int) -> None:
    """Skewed ids. The first rows hold every id, so the vocabulary is the same at any size from a million rows."""
    draft = folder.with_suffix(".draft")
    draft.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, n_rows, ROWS_PER_FILE)):
        rng, rows = np.random.default_rng(number), np.arange(start, min(start + ROWS_PER_FILE, n_rows))
        columns = {"row": rows}
        for key, count in zip(KEYS, LEVELS, strict=True):
            columns[key] = np.where(rows < count, rows, count * rng.random(len(rows)) ** 3).astype("int32")
        columns["y"] = (rng.random(len(rows)) < 0.2 + 0.1 * (columns[KEYS[1]] % 5)).astype("int8")
        columns["fold"] = rng.integers(0, 5, len(rows), dtype="int8")
        pq.write_table(pa.table(columns), draft / f"part.{number:04}.parquet")
    draft.rename(folder)


def with_command(source: str, target: str) -> None:
    from gpu_mte.__main__ import main

    options = ["--target", "y", "--columns", ",".join(KEYS), "--fold-ids", "fold", "--smooth", str(SMOOTH)]
    main(["encode", source, target, *options])


def with_dask(source: str, target: str) -> None:
    """On threads, which is quicker on one machine than worker processes."""
    import dask.dataframe as dd

    from gpu_mte import TargetEncoder

    encoder = TargetEncoder(KEYS, smooth=SMOOTH, remainder="keep")
    encoder.fit_transform(dd.read_parquet(source), "y", fold_ids="fold").to_parquet(target, write_index=False)


def with_duckdb(source: str, target: str) -> None:
    """A small table of means for each key and fold, joined to the rows. It may write the rows in any order."""
    import duckdb

    db = duckdb.connect(config={"preserve_insertion_order": False})
    db.sql(f"CREATE VIEW visits AS FROM '{source}/*.parquet'")
    db.sql("""CREATE TABLE priors AS SELECT fold, (sum(s) OVER () - s) / (sum(n) OVER () - n) AS prior
              FROM (SELECT fold, sum(y)::DOUBLE AS s, count(*) AS n FROM visits GROUP BY fold)""")
    for key in KEYS:
        db.sql(f"""CREATE TABLE by_{key} AS
                   SELECT {key}, fold,
                          (sum(s) OVER k - s + {SMOOTH} * prior) / (sum(n) OVER k - n + {SMOOTH}) AS {key}_mean
                   FROM (SELECT {key}, fold, sum(y)::DOUBLE AS s, count(*) AS n FROM visits GROUP BY ALL)
                   JOIN priors USING (fold) WINDOW k AS (PARTITION BY {key})""")
    joins = " ".join(f"JOIN by_{key} USING ({key}, fold)" for key in KEYS)
    query = f"SELECT visits.*, {', '.join(FEATURES)} FROM visits {joins}"
    db.sql(f"COPY ({query}) TO '{target}' (FORMAT parquet, PER_THREAD_OUTPUT)")


JOBS = {"command": with_command, "dask": with_dask, "duckdb": with_duckdb}


def run_job(name: str, source: Path, target: Path) -> dict:
    """Seconds from the start of the process to its end, and its peak resident memory."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.large_job", "--job", name, str(source), str(target)]
    cpu_seconds, peak = subprocess.check_output(command, text=True).split()[-2:]
    seconds, size = time.perf_counter() - start, sum(file.stat().st_size for file in target.iterdir()) / 1e9
    return {"seconds": seconds, "CPU seconds": float(cpu_seconds), "peak GB": float(peak), "output GB": size}


def checksums(folder: Path) -> np.ndarray:
    """The number of rows, and the sum of each feature under weights that depend on the row."""
    import duckdb

    sums = ", ".join(f'sum({name} * ("row" % 1009))' for name in FEATURES)
    return np.array(duckdb.sql(f"SELECT count(*), {sums} FROM '{folder}/*.parquet'").fetchall()[0])


def run(sizes: Sequence[int], jobs: Sequence[str], data: Path) -> list[dict]:
    results = []
    for n_rows in sizes:
        source, expected = data / f"rows_{n_rows}", None
        if not source.exists():
            write_input(source, n_rows)
        for name in jobs:
            target = data / "output"
            shutil.rmtree(target, ignore_errors=True)
            results.append({"rows": n_rows, "job": name, **run_job(name, source, target)})
            print(results[-1], flush=True)
            found = checksums(target)
            expected = found if expected is None else expected
            np.testing.assert_allclose(found, expected, rtol=1e-10)
            shutil.rmtree(target)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_job", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000, 100_000_000])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--data", type=Path, help="a folder in which the input is made once and kept")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.job:
        JOBS[args.job[0]](*args.job[1:])
        status = Path("/proc/self/status").read_text()
        print(time.process_time(), int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9)
        return
    import pandas as pd

    with tempfile.TemporaryDirectory() as scratch:
        print(pd.DataFrame(run(args.rows, args.jobs, args.data or Path(scratch))).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
