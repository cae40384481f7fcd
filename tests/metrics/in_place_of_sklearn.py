"""A pytest plugin that runs scikit-learn's tests of the metrics of probabilities on ours.

Errors and warnings must arise where its tests expect them and be of their class. The wording is our own.
"""

import inspect

import pytest
import sklearn.calibration
import sklearn.metrics

from gpu_mte import metrics
from tests.metrics.parity import OF_PROBABILITIES

_MARKS = [*OF_PROBABILITIES, "roc_auc", "average_precision", "brier_score"]
# We take labels that are bytes, which it refuses, and have no setting for the array API.
_OTHERWISE = ["bytes_pos_label", "array_api"]


def _whatever_the_wording(expectation):
    return lambda *arguments, match=None, **options: expectation(*arguments, **options)


def _bears_on_ours(item):
    marks = ["calibration_curve"] if item.module.__name__.endswith("test_calibration") else _MARKS
    text = item.name + inspect.getsource(item.function)
    return any(mark in text for mark in marks) and not any(mark in item.name for mark in _OTHERWISE)


def pytest_configure():
    for name in OF_PROBABILITIES:
        setattr(sklearn.calibration if name == "calibration_curve" else sklearn.metrics, name, getattr(metrics, name))
    pytest.raises, pytest.warns = _whatever_the_wording(pytest.raises), _whatever_the_wording(pytest.warns)


def pytest_collection_modifyitems(items):
    items[:] = filter(_bears_on_ours, items)
    used = {getattr(item.module, name, None) for item in items for name in OF_PROBABILITIES} - {None}
    assert used == {getattr(metrics, name) for name in OF_PROBABILITIES}
