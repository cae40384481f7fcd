"""What `tune_decisions` adds to macro F1 on rows that neither the model nor the tuning has seen.

Run `python -m benchmarks.decisions`. Each of five folds is held out in turn. On the other four, the decisions are
tuned on the out-of-fold probabilities of a pipeline of `TargetEncoder` and gradient boosting, which is then refitted.
"""

import argparse
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from benchmarks import tables
from gpu_mte import TargetEncoder
from gpu_mte.metrics import tune_decisions

TABLES = ("diabetes130", "midwest_survey", "video_game_sales", "flights")
Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def load(name: str, most_rows: int | None) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    table = tables.load(name)
    X, y = table.sample(most_rows)
    if name == "flights":  # Early, on time, late, and over two hours late.
        y = np.digitize(y, [-10, 15, 120], right=True)
    return X, np.unique(y, return_inverse=True)[1], table.categorical


def probabilities(name: str, most_rows: int | None, n_folds: int = 5) -> Iterator[Split]:
    """For each fold: the labels and probabilities to tune on, and those to score on."""
    X, y, keys = load(name, most_rows)
    encoder = TargetEncoder(keys, remainder="passthrough", target_type="multiclass")
    booster = HistGradientBoostingClassifier(max_leaf_nodes=15, early_stopping=True, n_iter_no_change=5, random_state=0)
    model = make_pipeline(encoder, booster)
    for train, test in StratifiedKFold(n_folds).split(X, y):
        tuning = cross_val_predict(model, X.iloc[train], y[train], cv=3, method="predict_proba")
        yield y[train], tuning, y[test], model.fit(X.iloc[train], y[train]).predict_proba(X.iloc[test])


def held_out_scores(split: Split) -> tuple[float, float, float, float]:
    """Macro F1 of the plain and the tuned decisions, then their accuracies."""
    y_tuning, tuning, y, proba = split
    predictions = proba.argmax(axis=1), tune_decisions(y_tuning, tuning).predict(proba)
    return *(f1_score(y, each, average="macro") for each in predictions), *(np.mean(each == y) for each in predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=120_000, help="the most to take from a table")
    parser.add_argument("--only", choices=TABLES)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "y_true has fewer than")
    print("| Table | Classes | Macro F1, plain | tuned | Gain | Accuracy, plain | tuned |\n|" + "---|" * 7)
    for name in [options.only] if options.only else [name for name in TABLES if name in tables.available()]:
        splits = list(probabilities(name, options.rows))
        scores = np.array([held_out_scores(split) for split in splits])
        plain, tuned, *accuracies = (f"{mean:.3f}" for mean in scores.mean(axis=0))
        gains = scores[:, 1] - scores[:, 0]
        gain = f"{gains.mean():+.3f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.3f}"
        print("|", " | ".join([name, str(splits[0][1].shape[1]), plain, tuned, gain, *accuracies]), "|", flush=True)


if __name__ == "__main__":
    main()
