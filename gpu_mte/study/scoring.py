"""Scoring a fitted model, round by round where it has rounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics import r2_score, roc_auc_score

from gpu_mte import metrics
from gpu_mte.arrays import Array, to_host

METRICS = {"binary": "ROC AUC", "multiclass": "negative log loss", "continuous": "R²"}
"""Higher is better for each."""


def score(target_type: str, y: Array, predicted: Array) -> float:
    if target_type == "continuous":
        return float(r2_score(y, predicted))
    if target_type == "binary":
        return float(roc_auc_score(y, predicted[:, 1]))
    return float(np.log(predicted[np.arange(len(y)), y].clip(1e-15)).mean())


def label_scores(y: Array, probabilities: Array) -> dict[str, float]:
    guesses = probabilities.argmax(axis=1)
    return {
        "accuracy": metrics.accuracy_score(y, guesses),
        "macro_f1": metrics.f1_score(y, guesses, average="macro"),
    }


def predict(model: Any, X: Array, n_classes: int) -> Array:
    """Amounts, or if there are classes a probability for each."""
    return _on_host(model, model.predict_proba(X) if n_classes else model.predict(X), n_classes)


def predict_by_round(model: Any, X: Array, n_classes: int) -> Iterator[Array]:
    """As `predict`, after each boosting round. A model that cannot tell gives its final prediction alone."""
    method = "predict_proba" if n_classes else "predict"
    if hasattr(model, f"staged_{method}"):
        stages = getattr(model, f"staged_{method}")(X)
    elif hasattr(model, "booster_"):  # LightGBM.
        stages = (getattr(model, method)(X, num_iteration=n + 1) for n in range(model.booster_.current_iteration()))
    else:
        stages = [getattr(model, method)(X)]
    return (_on_host(model, stage, n_classes) for stage in stages)


def _on_host(model: Any, predicted: Any, n_classes: int) -> Array:
    predicted = predicted.to_numpy() if hasattr(predicted, "to_numpy") else to_host(predicted)
    if not n_classes or predicted.shape[1] == n_classes:
        return predicted
    every_class = np.zeros((len(predicted), n_classes))  # A rare class was absent from the training rows.
    every_class[:, np.asarray(to_host(model.classes_), dtype=int)] = predicted
    return every_class
