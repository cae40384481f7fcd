"""One harness that holds our functions to scikit-learn's results, warnings and errors."""

import sys
import warnings

import numpy as np
import pytest
import sklearn
from sklearn import calibration
from sklearn import metrics as reference

from gpu_mte import metrics
from gpu_mte.arrays import to_host

IS_OLD_SKLEARN = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 9)

BY_CLASS = [
    "precision_score",
    "recall_score",
    "f1_score",
    "fbeta_score",
    "jaccard_score",
    "precision_recall_fscore_support",
]
UNAVERAGED = [
    "confusion_matrix",
    "multilabel_confusion_matrix",
    "accuracy_score",
    "balanced_accuracy_score",
    "matthews_corrcoef",
    "cohen_kappa_score",
    "classification_report",
]
FUNCTIONS = BY_CLASS + UNAVERAGED
OF_PROBABILITIES = [
    "roc_auc_score",
    "average_precision_score",
    "roc_curve",
    "precision_recall_curve",
    "calibration_curve",
    "log_loss",
    "brier_score_loss",
    "top_k_accuracy_score",
]


def reference_function(name):
    return getattr(calibration if name == "calibration_curve" else reference, name)


def usual_options(name):
    options = {"average": "macro", "zero_division": 0} if name in BY_CLASS else {}
    if name == "classification_report":
        options = {"output_dict": True, "zero_division": 0}
    return {**options, "beta": 2} if name == "fbeta_score" else options


def placed(array, backend):
    """A NumPy array in the container that `auto` would run on `backend`."""
    if backend == "cudf" and array.ndim == 1:
        return sys.modules["cudf"].Series(array)
    if backend in ("cupy", "cudf") and array.dtype.kind in "biuf":
        return sys.modules["cupy"].asarray(array)
    return array


def noisy_labels(n_rows, n_classes, seed=0):
    rng = np.random.default_rng(seed)
    true = (n_classes * rng.random(n_rows) ** 2).astype(np.int64)
    return true, np.where(rng.random(n_rows) < 0.7, true, rng.integers(0, n_classes, n_rows))


def noisy_scores(n_rows, n_classes, seed=0):
    """Labels of unequal classes, and their calibrated probabilities."""
    rng = np.random.default_rng(seed)
    proba = np.exp(1.5 * rng.standard_normal((n_rows, n_classes))) / np.arange(1, n_classes + 1) ** 2
    proba /= proba.sum(axis=1, keepdims=True)
    return (proba.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1), proba


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(theirs, tuple):
        for our_part, their_part in zip(ours, theirs, strict=True):
            assert_same(our_part, their_part)
    elif theirs is None or isinstance(theirs, str):
        assert ours == theirs
    elif np.ndim(theirs):
        np.testing.assert_allclose(to_host(ours), theirs, rtol=1e-10, atol=1e-10)
        assert ours.shape == theirs.shape
    else:
        assert type(ours) is float
        assert ours == pytest.approx(theirs, abs=1e-10, nan_ok=True)


def outcome(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments, **options)
        except ValueError as error:
            return error, set()
    # NumPy's own RuntimeWarnings are no part of the contract, and our message on kappa is our own.
    return result, {
        (entry.category, "kappa" if "cohen_kappa_score" in str(entry.message) else str(entry.message))
        for entry in caught
        if entry.category is not RuntimeWarning
    }


def check(name, true, predicted, backend, **options):
    theirs, their_warnings = outcome(getattr(reference, name), true, predicted, **options)
    if isinstance(true, np.ndarray):
        true, predicted = placed(true, backend), placed(predicted, backend)
    ours, our_warnings = outcome(getattr(metrics, name), true, predicted, backend=backend, **options)
    if isinstance(theirs, ValueError):
        assert isinstance(ours, ValueError), theirs
        return
    if isinstance(ours, ValueError):
        raise ours
    assert_same(ours, theirs)
    if name == "confusion_matrix":
        assert ours.dtype == theirs.dtype
    if not (IS_OLD_SKLEARN and name == "cohen_kappa_score"):
        assert our_warnings == their_warnings
