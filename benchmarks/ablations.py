"""What holds model quality back: `python -m benchmarks.ablations`. Needs the folder `GPU_MTE_DATA`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from benchmarks import quality, tables
from gpu_mte import TargetEncoder

STATS = ["mean", "count"]
LARGE_CATEGORY = 50
N_SEEDS = 2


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


def without_twins(table: tables.Table) -> tables.Table:
    """One row for each combination of keys."""
    return replace(table, frame=table.frame.sample(frac=1, random_state=0).drop_duplicates(table.categorical))


def compare(named: dict[str, tables.Table], methods: dict[str, quality.Method], families: Sequence[str]) -> None:
    methods = {quality.BASELINE: quality.METHODS[quality.BASELINE], **methods}
    with warnings.catch_warnings(action="ignore"):
        results = {
            name: {method: quality.losses(table, how, quality.MOST_ROWS, N_SEEDS) for method, how in methods.items()}
            for name, table in named.items()
        }
    print(quality.report(results, families), end="\n\n", flush=True)


def main() -> None:
    both, auto = quality.BOTH, {"auto crosses": quality.METHODS["auto crosses"]}
    forced = {"ten pairs": quality.Method(ten_pairs(False)), "ten pairs, fold hidden": quality.Method(ten_pairs(True))}
    compare({"midwest_survey": tables.load("midwest_survey")}, forced, both)

    more = {
        "20 folds": quality.Method(quality.ours(crosses="auto", stats=STATS, cv=20)),
        "all pairs": quality.Method(all_pairs),
    }
    compare({name: tables.load(name) for name in ("amazon", "open_payments", "employee_salaries")}, auto | more, both)

    twinless = {"open_payments without twins": without_twins(tables.load("open_payments"))}
    compare(twinless, auto | {"CatBoost": quality.METHODS["CatBoost"]}, ["LightGBM"])


if __name__ == "__main__":
    main()
