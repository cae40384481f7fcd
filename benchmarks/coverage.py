"""How often intervals hold the true score, and how often comparisons raise a false alarm.

Run `python -m benchmarks.coverage`. Each population is a table of cell probabilities, so its true scores
are known. A sample is drawn cell by cell and passed in as weights, which is the same as passing its rows.
"""

import argparse
import warnings
from typing import Any

import numpy as np
from sklearn import metrics as reference

from gpu_mte.metrics import ConfusionMatrix, compare_predictions

SCORES = {
    "accuracy": (("accuracy",), reference.accuracy_score, {}),
    "macro F1": (("f1", "macro"), reference.f1_score, {"average": "macro"}),
    "weighted F1": (("f1", "weighted"), reference.f1_score, {"average": "weighted"}),
    "macro precision": (("precision", "macro"), reference.precision_score, {"average": "macro"}),
    "macro recall": (("recall", "macro"), reference.recall_score, {"average": "macro"}),
    "Matthews": (("matthews_corrcoef",), reference.matthews_corrcoef, {}),
}


def falling(n_classes: int) -> np.ndarray:
    return 1 / np.arange(1, n_classes + 1)


# The classes' shares, the recall of the first and last class, and the rows in a sample.
INTERVAL_CASES = {
    "3 equal classes, 100 rows": ([1, 1, 1], (0.8, 0.7), 100),
    "5 equal classes, 2,000 rows": ([1] * 5, (0.8, 0.7), 2000),
    "90:9:1, 2,000 rows": ([90, 9, 1], (0.95, 0.6), 2000),
    "90:9:1, 500 rows": ([90, 9, 1], (0.95, 0.6), 500),
    "99:1, 1,000 rows": ([99, 1], (0.99, 0.7), 1000),
    "20 classes as 1/rank, 1,000 rows": (falling(20), (0.9, 0.5), 1000),
    "99% right, 3 classes, 300 rows": ([1, 1, 1], (0.99, 0.99), 300),
    "90:9:1, 100 rows": ([90, 9, 1], (0.95, 0.6), 100),
    "50 classes as 1/rank, 250 rows": (falling(50), (0.9, 0.5), 250),
}

# The classes' shares, each model's recalls, how often model b copies model a, and the rows.
NULL_CASES = {
    "3 equal classes, 200 rows": ([1, 1, 1], (0.8, 0.8), (0.8, 0.8), 0.0, 200),
    "90:9:1, 2,000 rows": ([90, 9, 1], (0.95, 0.6), (0.95, 0.6), 0.5, 2000),
    "10 classes as 1/rank, 1,000 rows": (falling(10), (0.9, 0.5), (0.9, 0.5), 0.5, 1000),
    "equal scores from opposite errors, 500 rows": ([1, 1, 1], (0.9, 0.6), (0.6, 0.9), 0.0, 500),
    "near copies, 300 rows": ([1, 1, 1], (0.8, 0.8), (0.8, 0.8), 0.95, 300),
}


def prediction_chances(shares: np.ndarray, recalls: tuple[float, float]) -> np.ndarray:
    """P(predicted | true). Errors go to the other classes in proportion to their size."""
    recall = np.linspace(*recalls, len(shares))
    errors = shares * (1 - np.eye(len(shares)))
    return np.diag(recall) + errors / errors.sum(axis=1, keepdims=True) * (1 - recall[:, None])


def coverage(case: str, score: str, n_trials: int, n_resamples: int | None = None) -> float:
    """The share of 95% intervals that hold the population's score."""
    sizes, recalls, n_rows = INTERVAL_CASES[case]
    shares = np.divide(sizes, np.sum(sizes))
    chances = (shares[:, None] * prediction_chances(shares, recalls)).ravel()
    true, predicted = np.divmod(np.arange(len(chances)), len(shares))
    arguments, function, options = SCORES[score]
    truth = function(true, predicted, sample_weight=chances, **options)
    n_covered = 0
    for trial, counts in enumerate(np.random.default_rng(0).multinomial(n_rows, chances, n_trials)):
        seen = counts > 0
        matrix = ConfusionMatrix().update(true[seen], predicted[seen], counts[seen])
        low, high = matrix.interval(*arguments, random_state=trial, n_resamples=n_resamples)
        n_covered += low <= truth <= high
    return n_covered / n_trials


def false_alarms(case: str, score: str, n_trials: int, n_resamples: int | None = None) -> float:
    """The share of p-values below 0.05, for two models with the same score on the population."""
    sizes, recalls_a, recalls_b, copied, n_rows = NULL_CASES[case]
    shares = np.divide(sizes, np.sum(sizes))
    a, b = (prediction_chances(shares, recalls) for recalls in (recalls_a, recalls_b))
    b_given_a = copied * np.eye(len(shares)) + (1 - copied) * b[:, None, :]
    chances = shares[:, None, None] * a[:, :, None] * b_given_a
    columns = np.indices(chances.shape).reshape(3, -1)
    n_alarms = 0
    for trial, counts in enumerate(np.random.default_rng(0).multinomial(n_rows, chances.ravel(), n_trials)):
        seen = counts > 0
        options = {"sample_weight": counts[seen], "random_state": trial, "n_resamples": n_resamples}
        n_alarms += compare_predictions(*columns[:, seen], *SCORES[score][0], **options).p_value < 0.05
    return n_alarms / n_trials


def print_table(title: str, measure: Any, cases: list[str], scores: list[str], *arguments: Any) -> None:
    print(f"\n| {title} | {' | '.join(scores)} |\n|{'---|' * (1 + len(scores))}")
    for case in cases:
        rates = [f"{100 * measure(case, score, *arguments):.1f}" for score in scores]
        print(f"| {case} | {' | '.join(rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--resamples", type=int, default=400, help="for each interval")
    parser.add_argument("--match", default="", help="run only the cases whose name holds this text")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Some classes have fewer")  # The last cases show why it warns.
    tables = [
        ("Coverage, %", coverage, INTERVAL_CASES, list(SCORES)),
        ("False alarms, %", false_alarms, NULL_CASES, ["accuracy", "macro F1"]),
    ]
    for title, measure, cases, scores in tables:
        if chosen := [case for case in cases if options.match in case]:
            print_table(title, measure, chosen, scores, options.trials, options.resamples)


if __name__ == "__main__":
    main()
