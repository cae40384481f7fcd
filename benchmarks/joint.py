"""The time that the joint and table encoders take: `python -m benchmarks.joint`."""

import argparse
import timeit
from collections.abc import Sequence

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


def whole_table(n_rows: int) -> None:
    X, y = tables.load("flights").sample(n_rows)
    encoder = TableEncoder()
    fit = measure(lambda: encoder.fit_transform(X, y))
    transform = measure(lambda: encoder.transform(X))
    row = X[:1].to_dict("records")[0]
    one = min(timeit.repeat(lambda: encoder.transform_one(row), number=200, repeat=5)) / 200
    print(
        f"TableEncoder on {len(X):,} flights, {fit.result.shape[1]} features: fit_transform {fit.seconds:.3g} s, "
        f"transform {transform.seconds:.3g} s, transform_one {one * 1e6:.0f} µs"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.joint", description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--kinds", nargs="*", default=["dense integers", "short strings"], help="of keys")
    args = parser.parse_args(argv)
    for kind in args.kinds:
        against_scikit_learn(kind, args.rows)
    whole_table(args.rows)


if __name__ == "__main__":
    main()
