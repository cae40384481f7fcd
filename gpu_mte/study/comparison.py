"""Training one model on each encoding, inside the same outer folds."""

import time
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone
from tqdm import tqdm

from gpu_mte.arrays import Array, to_host
from gpu_mte.study import scoring
from gpu_mte.study.candidates import Encoding, choose_encodings
from gpu_mte.study.data import StudyData

NEAR_BEST = 0.02
"""A round is near the best if it lacks at most this share of the rise from the first round to the best."""


@dataclass(frozen=True)
class Study:
    scores: Any
    """A pandas frame with a row for each encoding. docs/choosing.md explains its columns."""
    curves: dict[str, Array]
    """For each encoding, the mean held-out score after each boosting round."""
    metric: str

    def plot(self, ax: Any = None) -> Any:
        """Draw held-out score against boosting rounds, one curve an encoding. Returns the Matplotlib Axes."""
        import matplotlib.pyplot as plt

        if ax is None:
            _, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
        for name, curve in self.curves.items():
            ax.plot(np.arange(1, len(curve) + 1), curve, label=name, marker="o" if len(curve) == 1 else None)
        ax.set(xlabel="boosting rounds", ylabel=f"held-out {self.metric}")
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        return ax


def compare_encodings(
    X: Any,
    y: Any,
    *,
    columns: Any = None,
    encodings: Any = None,
    model: Any = None,
    cv: Any = 3,
    random_state: int | None = 0,
    target_type: str = "auto",
    verbose: bool = True,
) -> Study:
    """Train a model on each of several encodings, and score it on held-out rows. Needs pandas.

    Parameters
    ----------
    X : frame or array, shape (rows, columns)
    y : shape (rows,), or the name of a column of X
        Binary, multiclass or continuous, told apart as by `TargetEncoder`. Rows without a target are dropped.
    columns : list of names or positions, optional
        What to encode; None is every column that does not hold floats. The others pass through.
    encodings : list or dict, optional
        Names from "label", "one-hot", "frequency", "mean", "smoothed", "k-fold", "expanding", "defaults", "joint"
        and "table", and `(name, transformer)` pairs; or a dict of those. None is all ten. A `TableEncoder`, or a
        `JointEncoder` with `numeric`, is given the columns that pass through too.
    model : estimator, optional
        With `predict_proba` for classes. None is scikit-learn's histogram gradient boosting, for 100 rounds.
    cv : int, splitter or (train, test) pairs, default 3
        The outer folds. Every encoder is fitted inside them. For groups, pass `GroupKFold().split(X, y, groups)`.
    random_state : int or None, default 0
    target_type : "auto", "binary", "multiclass" or "continuous", default "auto"
    verbose : bool, default True
        Show a progress bar.

    Examples
    --------
    >>> keys = np.arange(600) % 30
    >>> study = compare_encodings(keys, keys % 2, encodings=["k-fold"], verbose=False)
    >>> study.scores[["encoding", "score"]].to_dict("records")
    [{'encoding': 'k-fold', 'score': 1.0}]
    """
    import pandas as pd

    data = StudyData.read(X, y, columns, target_type)
    chosen = choose_encodings(encodings, data.target_type, random_state)
    model = _default_model(data.n_classes, random_state) if model is None else model
    if data.n_classes and not hasattr(model, "predict_proba"):
        raise TypeError("The target has classes, so model needs predict_proba. Pass a classifier, or set target_type.")
    splits = data.splits(cv, random_state)

    records, curves = [], {name: list[Array]() for name in chosen}
    for name, (train, test) in tqdm(list(product(chosen, splits)), unit="fit", disable=not verbose):
        record, curve = _trial(chosen[name], clone(model, safe=False), data, train, test)
        records.append({"encoding": name, **record})
        curves[name].append(curve)

    mean_curves = {name: _mean_curve(by_fold) for name, by_fold in curves.items()}
    by_encoding = pd.DataFrame(records).groupby("encoding", sort=False)
    scores = by_encoding.mean()
    scores.insert(1, "score_std", by_encoding["score"].std())
    scores.insert(3, "best_score", [curve.max() for curve in mean_curves.values()])
    scores.insert(4, "rounds", list(map(_rounds_to_near_best, mean_curves.values())))
    return Study(scores.reset_index(), mean_curves, scoring.METRICS[data.target_type])


def _default_model(n_classes: int, random_state: int | None) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if n_classes else HistGradientBoostingRegressor
    return kind(max_iter=100, early_stopping=False, random_state=random_state)


def _trial(
    encoding: Encoding, model: Any, data: StudyData, train: Array, test: Array
) -> tuple[dict[str, float], Array]:
    y_train, y_test = data.y[train], data.y[test]
    given = data.all_columns() if encoding.takes_numbers else data.keys
    given_train, given_test = (given.iloc[rows].reset_index(drop=True) for rows in (train, test))
    start = time.perf_counter()
    encoded = encoding.encode(given_train, y_train, given_test)
    encode_seconds = time.perf_counter() - start
    others = data.others[:, ~np.isnan(data.others[train]).all(axis=0)]  # A model cannot bin a column of gaps.
    others = others[:, :0] if encoding.gives_numbers else others
    X_train, X_test = (
        np.hstack([_dense(part), others[rows]]) for part, rows in zip(encoded, (train, test), strict=True)
    )
    del encoded
    start = time.perf_counter()
    model.fit(X_train, y_train)
    train_seconds = time.perf_counter() - start

    curve = []
    for predicted in scoring.predict_by_round(model, X_test, data.n_classes):
        curve.append(scoring.score(data.target_type, y_test, predicted))
    on_train = scoring.score(data.target_type, y_train, scoring.predict(model, X_train, data.n_classes))
    record = {"score": curve[-1], "gap": on_train - curve[-1]}
    record |= scoring.label_scores(y_test, predicted) if data.n_classes else {}
    record |= {"features": X_train.shape[1], "encode_seconds": encode_seconds, "train_seconds": train_seconds}
    return record, np.array(curve)


def _dense(features: Any) -> Array:
    features = features.toarray() if issparse(features) else features
    features = features.to_numpy() if hasattr(features, "to_numpy") else to_host(features)
    return np.asarray(features).reshape(len(features), -1)


def _mean_curve(curves: list[Array]) -> Array:
    """A fold whose model stopped early keeps its last score."""
    longest = max(map(len, curves))
    return np.mean([np.pad(curve, (0, longest - len(curve)), mode="edge") for curve in curves], axis=0)


def _rounds_to_near_best(curve: Array) -> float:
    if len(curve) == 1:
        return float("nan")
    return float(1 + np.argmax(curve >= curve.max() - NEAR_BEST * (curve.max() - curve[0])))
