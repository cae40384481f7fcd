"""What holds model quality back: `python -m benchmarks.ablations`. Needs the folder `GPU_MTE_DATA`."""

import argparse
import warnings
from collections.abc import Sequence
from itertools import combinations

from benchmarks import quality, tables
from gpu_mte import TargetEncoder

STATS = ["mean", "count"]
LARGE_CATEGORY = 50


def ten_pairs(hide_fold: bool) -> quality.Features:
    """Crosses of the second column. Hiding gives large categories one value in all folds, which leaks a little."""

    def features(train, y, test, seed):
        pairs = [(train.columns[1], other) for other in train.columns[2:12]]
        encoder = TargetEncoder(crosses=pairs, stats=STATS, random_state=seed)
        encoded = encoder.fit_transform(train, y)
        if hide_fold:
            counts = encoded.filter(regex="_count$").to_numpy()
            is_large = counts.repeat(encoded.shape[1] // counts.shape[1], axis=1) >= LARGE_CATEGORY
            encoded = encoded.mask(is_large, encoder.transform(train))
        return encoded, encoder.transform(test)

    return features


def all_pairs(train, y, test, seed):
    return quality.ours(crosses=list(combinations(train.columns, 2)), stats=STATS)(train, y, test, seed)


FOLD_EFFECT = {"ten pairs": ten_pairs(False), "ten pairs, fold hidden": ten_pairs(True)}
MORE_WORK = {
    "auto crosses": quality.ours(crosses="auto", stats=STATS),
    "with 20 folds": quality.ours(crosses="auto", stats=STATS, cv=20),
    "all pairs": all_pairs,
}
EXPERIMENTS = [(["midwest_survey"], FOLD_EFFECT), (["amazon", "open_payments", "employee_salaries"], MORE_WORK)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablations", description=__doc__)
    parser.add_argument("--rows", type=int, default=quality.MOST_ROWS)
    parser.add_argument("--learners", nargs="+", choices=quality.BOTH, default=quality.BOTH)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args(argv)
    for names, methods in EXPERIMENTS:
        with warnings.catch_warnings(action="ignore"):
            results = {
                name: {
                    method: quality.losses(tables.load(name), features, args.learners, args.rows, args.seeds)
                    for method, features in {quality.BASELINE: quality.scikit_learn, **methods}.items()
                }
                for name in names
            }
        print(quality.report(results, args.learners), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
