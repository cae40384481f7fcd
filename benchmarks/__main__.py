"""Time and peak memory beside other libraries, as a table, JSON and a chart. `--gpu` runs the GPU benchmark."""

import argparse
import json
import platform
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

N_ROWS = 4_000_000
PEERS = ("polars", "category_encoders", "scikit-learn")
PARTS = ("main_workload", "other_workloads", "features", "growth", "serving", "first_calls", "macro_f1")


def main(argv: Sequence[str]) -> None:
    if "--gpu" in argv:  # It needs neither pandas nor the peers, so nothing else is imported.
        from benchmarks import gpu

        gpu.main([argument for argument in argv if argument != "--gpu"])
        return
    import joblib

    from benchmarks import encoding, first_calls, growth, metrics, report

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", type=int, default=N_ROWS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", nargs="+", default=(), help="only these, in growth and first_calls")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="the folder for the files")
    args = parser.parse_args(argv)

    others = {
        "growth": lambda: growth.compare(args.rows, args.jobs),
        "first_calls": lambda: first_calls.compare(args.rows, args.jobs),
        "macro_f1": lambda: metrics.time_macro_f1(args.rows * 5 // 2),
    }
    results = []
    for part in args.parts:
        for row in others[part]() if part in others else getattr(encoding, part)(args.rows, args.peers):
            row.pop("output", None)
            results.append(row)
            print(f"{row['job']}: {row['library']} {row['seconds']:.4g} s", file=sys.stderr)
    report.add_ratios(results)
    wanted = {"numpy", "numba", "pandas", "pyarrow", "category-encoders", *PEERS}
    machine = {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": joblib.cpu_count(),
    }
    machine |= {package.name: package.version for package in distributions() if package.name in wanted}
    print(f"{machine}\n\n{report.table(results)}")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "speed.json").write_text(
        json.dumps({"machine": machine, "rows": args.rows, "results": results}, indent=1)
    )
    if "main_workload" in args.parts:
        title = f"Encoding {args.rows:,} rows by 4 columns in 5 folds, on {machine['cores']} cores"
        report.chart(results, encoding.MAIN_KINDS, title, args.out / "speed.png")


if __name__ == "__main__":
    main(sys.argv[1:])
