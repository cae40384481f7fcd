"""The time that the joint and table encoders take: `python -m benchmarks.joint`."""

import argparse
import timeit
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import pandas as pd

from benchmarks import peers, tables
from benchmarks.measure import measure
from benchmarks.workloads import make_table
from gpu_mte import JointEncoder, TableEncoder


def against_scikit_learn(kind: str, n_rows: int) -> None:
    X, y = make_table(kind, n_rows)
    theirs = measure(lambda: peers.scikit_learn_encoder().fit_transform(X, y), warm_up=False).seconds
    print(f"{n_rows:,} rows of {kind}: scikit-learn's TargetEncoder {theirs:.3g} s")
    for smooth in ("bayes", peers.SMOOTH):
        encoder = JointEncoder(smooth=smooth)
        ours = measure(lambda encoder=encoder: encoder.fit_transform(X, y))
        print(
            f"  JointEncoder(smooth={smooth!r}) {ours.seconds:.3g} s in {encoder.n_iter_} sweeps, "
            f"{theirs / ours.seconds:.3g} times as fast, peak {(ours.peak_bytes or 0) / 1e6:,.0f} MB"
        )


def mostly_numbers(n_rows: int) -> tuple[pd.DataFrame, pd.Series]:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 20))).add_prefix("x").assign(shop=rng.integers(0, 500, n_rows))
    return X, X["x0"] ** 2 + X["x1"] * X["x2"] + rng.normal(size=500)[X["shop"]] + rng.normal(size=n_rows)


def whole_table(name: str, X: pd.DataFrame, y: pd.Series) -> None:
    from lightgbm import LGBMRegressor

    encoder = TableEncoder()
    encoder.fit_transform(X, y)  # With an empty cache, `auto` compiles only in the next call, which warms up.
    fit = measure(lambda: encoder.fit_transform(X, y))
    transform = measure(lambda: encoder.transform(X))
    row = X[:1].to_dict("records")[0]
    one = min(timeit.repeat(lambda: encoder.transform_one(row), number=200, repeat=5)) / 200
    print(
        f"TableEncoder on {len(X):,} {name}, {fit.result.shape[1]} features: fit_transform {fit.seconds:.3g} s, "
        f"transform {transform.seconds:.3g} s, transform_one {one * 1e6:.0f} µs, peak "
        f"{(fit.peak_bytes or 0) / 1e6:,.0f} MB for {fit.result.size * 8 / 1e6:,.0f} MB of output"
    )
    trees = measure(lambda: LGBMRegressor(verbose=-1).fit(fit.result, y), warm_up=False).seconds
    print(f"  LightGBM's 100 trees on that output {trees:.3g} s, {trees / fit.seconds:.3g} times as long")
    if find_spec("skrub"):
        from skrub import TableVectorizer

        theirs = measure(lambda: TableVectorizer().fit_transform(X), warm_up=False).seconds
        print(f"  skrub's TableVectorizer {theirs:.3g} s, {theirs / fit.seconds:.3g} times as long")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.joint", description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--kinds", nargs="*", default=["dense integers", "short strings"], help="of keys")
    args = parser.parse_args(argv)
    for kind in args.kinds:
        against_scikit_learn(kind, args.rows)
    whole_table("flights", *tables.load("flights").sample(args.rows))
    whole_table("rows of mostly numbers", *mostly_numbers(min(args.rows, 300_000)))


if __name__ == "__main__":
    main()
