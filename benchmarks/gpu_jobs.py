"""The jobs that the GPU benchmark times, and whose work `make gpu-plan` counts."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning

from gpu_mte import DataWarning, Expanding, JointEncoder, TargetEncoder, metrics

N_CLASSES = 10
N_CROSSES = 200
N_SWEEPS = 5
CROSSED_LEVELS = np.geomspace(3, 10_000, 21).astype(int)
SECONDS_A_DAY = 86_400
HALF_LIFE = 30 * SECONDS_A_DAY


@dataclass(frozen=True)
class Job:
    make: Callable
    """From a number of rows and of levels to the inputs, on the host."""
    run: Callable
    """Takes the inputs and `backend=`."""
    share_of_rows: float = 1
    """Of the benchmark's rows, for a job whose input or output is wide."""

    @staticmethod
    def place(column, xp):
        """An input on the device. CuPy has no text, so that stays in Arrow."""
        return xp.asarray(column) if isinstance(column, np.ndarray) else column


def skewed_keys(rng, n_rows, n_levels):
    """A few levels hold many rows, and each has at least one if there are rows enough."""
    keys = (n_levels * rng.random(n_rows) ** 3).astype("int32")
    step = max(n_rows // n_levels, 1)
    keys[: step * n_levels : step] = np.arange(min(n_levels, n_rows))
    return keys


def keys_and_flags(n_rows, n_levels):
    rng = np.random.default_rng(0)
    keys = skewed_keys(rng, n_rows, n_levels)
    return keys, (rng.random(n_rows, dtype="float32") < rng.random(n_levels, dtype="float32")[keys]).astype("int32")


def keys_and_amounts(n_rows, n_levels):
    keys, flags = keys_and_flags(n_rows, n_levels)
    return keys, np.random.default_rng(1).normal(flags)


def keys_and_classes(n_rows, n_levels):
    keys, flags = keys_and_flags(n_rows, n_levels)
    return keys, (keys * flags + np.random.default_rng(1).integers(3, size=n_rows, dtype="int32")) % N_CLASSES


def text_and_flags(n_rows, n_levels):
    keys, flags = keys_and_flags(n_rows, n_levels)
    return pa.array([f"customer-{level:07}" for level in range(n_levels)], pa.large_string()).take(keys), flags


def keys_flags_and_times(n_rows, n_levels):
    """A year of seconds, with ties and in no order."""
    return *keys_and_flags(n_rows, n_levels), np.random.default_rng(1).integers(365 * SECONDS_A_DAY, size=n_rows)


def timed_keys_and_flags(n_rows, n_levels):
    keys, flags, times = keys_flags_and_times(n_rows, n_levels)
    return np.stack([keys, times]).T, flags


def columns_and_flags(n_rows, n_levels):
    """Column by column in memory, as a frame is."""
    rng = np.random.default_rng(0)
    columns = np.stack([skewed_keys(rng, n_rows, levels) for levels in CROSSED_LEVELS]).T
    return columns, (rng.random(n_rows) < (columns[:, 3] + columns[:, 9]) % 5 / 5).astype("int32")


def two_keys_and_amounts(n_rows, n_levels):
    keys, amounts = keys_and_amounts(n_rows, n_levels)
    return np.stack([keys, skewed_keys(np.random.default_rng(2), n_rows, 100)]).T, amounts


def label_pairs(n_rows, n_levels):
    rng = np.random.default_rng(0)
    true, guess = rng.integers(N_CLASSES, size=(2, n_rows), dtype="int32")
    return true, np.where(rng.random(n_rows, dtype="float32") < 0.7, true, guess)


def many_labels_and_weights(n_rows, n_levels):
    rng = np.random.default_rng(0)
    true, guess = rng.integers(1000, size=(2, n_rows), dtype="int32")
    return true, np.where(rng.random(n_rows, dtype="float32") < 0.7, true, guess), rng.random(n_rows)


def flags_and_scores(n_rows, n_levels):
    rng = np.random.default_rng(0)
    scores = rng.random(n_rows)
    return (rng.random(n_rows) < scores).astype("int32"), scores


def classes_and_probabilities(n_rows, n_levels):
    rng = np.random.default_rng(0)
    return rng.integers(N_CLASSES, size=n_rows, dtype="int32"), rng.dirichlet(np.ones(N_CLASSES), n_rows)


def indicator_pairs(n_rows, n_levels):
    return [np.stack([labels < 3, labels % 2 == 0], axis=1) for labels in label_pairs(n_rows, n_levels)]


def encode(X, y, *, backend):
    return TargetEncoder(backend=backend).fit_transform(X, y)


def encode_crosses(X, y, *, backend):
    crosses = list(islice(combinations(range(X.shape[1]), 2), N_CROSSES))
    return TargetEncoder(crosses=crosses, backend=backend).fit_transform(X, y)


def encode_in_time(X, y, times, *, backend):
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # That the first rows have no prior.
        return TargetEncoder(cv=Expanding(half_life=HALF_LIFE), backend=backend).fit_transform(X, y, time=times)


def encode_as_of(X, y, *, backend):
    """The time is a column, so the encoder also keeps what it needs to serve later rows."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return TargetEncoder([0], cv=Expanding(half_life=HALF_LIFE, time=1), backend=backend).fit_transform(X, y)


def encode_jointly(X, y, *, backend):
    """With a set number of sweeps, so that the work does not depend on the data."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return JointEncoder(smooth=10, max_iter=N_SWEEPS, tol=1e-12, backend=backend).fit_transform(X, y)


def macro_f1(true, predicted, weights=None, *, backend):
    return metrics.f1_score(true, predicted, average="macro", sample_weight=weights, backend=backend)


def auc(true, scores, *, backend):
    return metrics.roc_auc_score(true, scores, backend=backend)


def log_loss(true, probabilities, *, backend):
    return metrics.log_loss(true, probabilities, backend=backend)


JOBS = {
    "default": Job(keys_and_flags, encode),
    "f1": Job(label_pairs, macro_f1),
    "crosses": Job(columns_and_flags, encode_crosses, 0.01),
    "expanding": Job(keys_flags_and_times, encode_in_time),
    "as_of": Job(timed_keys_and_flags, encode_as_of),
    "continuous": Job(keys_and_amounts, encode),
    "classes": Job(keys_and_classes, encode, 0.2),
    "text": Job(text_and_flags, encode, 0.2),
    "joint": Job(two_keys_and_amounts, encode_jointly, 0.2),
    "weighted_f1": Job(many_labels_and_weights, macro_f1),
    "multilabel": Job(indicator_pairs, macro_f1),
    "auc": Job(flags_and_scores, auc),
    "log_loss": Job(classes_and_probabilities, log_loss, 0.2),
}
