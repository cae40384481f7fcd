"""How often intervals hold the true score when rows come in groups, and how often comparisons raise a false alarm.

Run `python -m benchmarks.group_coverage`. Each group has its own mix of classes and its own skill, drawn around the
population's, so the true scores are known. A group's cells are passed in as weights, which is the same as its rows.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np

from benchmarks.coverage import SCORES, prediction_chances, print_table
from gpu_mte.metrics import compare_predictions, score_interval


class Case(NamedTuple):
    n_groups: int
    median_rows: int
    size_spread: float
    """The standard deviation of the logarithm of a group's size."""
    likeness: float
    """The correlation of two rows of one group."""
    classes: tuple[int, ...] = (6, 3, 1)


CASES = {
    "200 groups of 30 rows": Case(200, 30, 0, 0.1),
    "50 groups of 100 rows": Case(50, 100, 0, 0.1),
    "20 groups of 100 rows": Case(20, 100, 0, 0.1),
    "100 groups of 20 very like rows": Case(100, 20, 0, 0.5),
    "50 groups of 100 independent rows": Case(50, 100, 0, 1e-6),
    "500 groups of 2 rows": Case(500, 2, 0, 0.3),
    "100 unequal groups": Case(100, 20, 1, 0.1),
    "1,000 very unequal groups": Case(1000, 4, 1.5, 0.1),
    "300 groups of 30 rows, 90:9:1": Case(300, 30, 0.5, 0.1, (90, 9, 1)),
    "8 groups of 100 rows": Case(8, 100, 0, 0.1),
}


def draw_groups(case: Case, chances: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """For each occupied cell of each group: its group, its labels and its number of rows."""
    sizes = np.ceil(case.median_rows * rng.lognormal(0, case.size_spread, case.n_groups)).astype(int)
    own_chances = rng.dirichlet(chances.ravel() * (1 / case.likeness - 1), case.n_groups)
    counts = rng.multinomial(sizes, own_chances).reshape(-1, *chances.shape)
    return *counts.nonzero(), counts[counts > 0]


def coverage(name: str, score: str, n_trials: int, n_resamples: int | None = None, use_groups: bool = True) -> float:
    """The share of 95% intervals that hold the population's score."""
    case, rng = CASES[name], np.random.default_rng(0)
    shares = np.divide(case.classes, sum(case.classes))
    chances = shares[:, None] * prediction_chances(shares, (0.85, 0.6))
    arguments, function, options = SCORES[score]
    truth = function(*np.indices(chances.shape).reshape(2, -1), sample_weight=chances.ravel(), **options)
    n_covered = 0
    for trial in range(n_trials):
        groups, true, predicted, counts = draw_groups(case, chances, rng)
        sampling = {"groups": groups if use_groups else None, "random_state": trial, "n_resamples": n_resamples}
        low, high = score_interval(true, predicted, *arguments, sample_weight=counts, **sampling)
        n_covered += low <= truth <= high
    return n_covered / n_trials


def false_alarms(name: str, score: str, n_trials: int, n_resamples: int | None = None) -> float:
    """The share of p-values below 0.05, for two equally good models that agree on half the rows by design."""
    case, rng = CASES[name], np.random.default_rng(0)
    shares = np.divide(case.classes, sum(case.classes))
    model = prediction_chances(shares, (0.85, 0.6))
    chances = shares[:, None, None] * model[:, :, None] * (np.eye(len(shares)) + model[:, None, :]) / 2
    n_alarms = 0
    for trial in range(n_trials):
        groups, *columns, counts = draw_groups(case, chances, rng)
        sampling = {"groups": groups, "random_state": trial, "n_resamples": n_resamples}
        n_alarms += compare_predictions(*columns, *SCORES[score][0], sample_weight=counts, **sampling).p_value < 0.05
    return n_alarms / n_trials


COLUMNS = {
    "accuracy": lambda case, *sizes: coverage(case, "accuracy", *sizes),
    "macro F1": lambda case, *sizes: coverage(case, "macro F1", *sizes),
    "macro F1 without `groups`": lambda case, *sizes: coverage(case, "macro F1", *sizes, use_groups=False),
    "false alarms, macro F1": lambda case, *sizes: false_alarms(case, "macro F1", *sizes),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--resamples", type=int, default=200, help="for each interval")
    parser.add_argument("--match", default="", help="run only the cases whose name holds this text")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "groups has too few|Some classes have fewer")
    cases = [name for name in CASES if options.match in name]
    sizes = options.trials, options.resamples
    print_table("Coverage, %", lambda case, column: COLUMNS[column](case, *sizes), cases, options.columns)


if __name__ == "__main__":
    main()
