"""Which encoding suits a table: one model is trained on each, inside the same outer folds."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import BaseCrossValidator, KFold, StratifiedKFold
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from tqdm import tqdm

from gpu_mte import metrics
from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import NumpyBackend
from gpu_mte.data.column import FLOAT, Column, as_floats, to_arrow
from gpu_mte.data.frames import table_in
from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.batch import read_inputs, warn_if_target_is_a_feature
from gpu_mte.encoding.schema import build_schema
from gpu_mte.encoding.schemes.folds import row_numbers
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.encoding.targets import read_targets
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import NoTargetError
from gpu_mte.joint.encoder import JointEncoder
from gpu_mte.metrics.display import import_matplotlib
from gpu_mte.table.encoder import TableEncoder

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

NEAR_BEST = 0.02
"""A round is near the best if it lacks at most this share of the rise from the first round to the best."""

Encode = Callable[[Any, Any, Any], tuple[Any, Any]]
"""From training rows, their targets and test rows to the features of both."""

MAX_ONE_HOT_CELLS = 2**25
MAX_ONE_HOT_COLUMNS = 2000
METRICS = {"binary": "ROC AUC", "multiclass": "negative log loss", "continuous": "R²"}
"""Higher is better for each."""


@dataclass(frozen=True)
class Study:
    scores: pd.DataFrame
    """A row for each encoding. docs/choosing.md explains its columns."""
    curves: dict[str, Array]
    """For each encoding, the mean held-out score after each boosting round."""
    metric: str

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw held-out score against boosting rounds, one curve an encoding. Returns the Matplotlib Axes."""
        if ax is None:
            ax = import_matplotlib().pyplot.subplots(figsize=(7, 4.2), layout="constrained")[1]
        for name, curve in self.curves.items():
            ax.plot(np.arange(1, len(curve) + 1), curve, label=name, marker="o" if len(curve) == 1 else None)
        ax.set(xlabel="boosting rounds", ylabel=f"held-out {self.metric}")
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        return ax


def compare_encodings(
    X: ArrayLike,
    y: ArrayLike | Hashable,
    *,
    columns: Sequence[Hashable] | None = None,
    encodings: Sequence[str | tuple[str, BaseEstimator]] | Mapping[str, str | BaseEstimator] | None = None,
    model: BaseEstimator | None = None,
    cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] = 3,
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
    chosen = _choose_encodings(encodings, data.target_type, random_state)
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
    return Study(scores.reset_index(), mean_curves, METRICS[data.target_type])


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
    for predicted in _predict_by_round(model, X_test, data.n_classes):
        curve.append(_score(data.target_type, y_test, predicted))
    on_train = _score(data.target_type, y_train, _predict(model, X_train, data.n_classes))
    record = {"score": curve[-1], "gap": on_train - curve[-1]}
    if data.n_classes:
        counts = metrics.ConfusionMatrix().update(y_test, predicted.argmax(axis=1))
        record |= {"accuracy": counts.accuracy(), "macro_f1": float(counts.f1("macro"))}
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


@dataclass(frozen=True)
class StudyData:
    keys: pd.DataFrame
    others: Array
    other_names: list[str]
    y: Array
    """Amounts, or class numbers."""
    target_type: str
    n_classes: int
    has_target: Array
    """For each of the user's rows, whether it is among these."""

    @classmethod
    def read(cls, X: Any, y: Any, columns: Any, target_type: str) -> StudyData:
        inputs, backend = read_inputs(X, y), NumpyBackend()
        if len(inputs.targets) > 1:
            raise ValueError(f"compare_encodings takes one target, got {len(inputs.targets)}. Call it once for each.")
        settings, _ = check_parameters(TargetEncoder(target_type=target_type).get_params())
        (target,) = read_targets(inputs.targets, None, settings, backend, ())
        spec, weights = target.spec, target.response.weights
        has_target = np.ones(inputs.frame.n_rows, dtype=bool) if weights is None else weights > 0
        rows = np.flatnonzero(has_target)
        y = (target.response.values + spec.shift if target.strata is None else target.strata)[rows]
        if len(np.unique(y)) < 2:
            raise ValueError("The target has fewer than two values, so there is nothing to compare. Pass more rows.")

        schema = build_schema(inputs.frame, columns, None, "passthrough", inputs.side_columns)
        names = schema.read_columns
        warn_if_target_is_a_feature(inputs, (*names, *schema.kept))
        read: dict[Hashable, Column] = {name: inputs.frame.column(name) for name in (*names, *schema.kept)}
        if columns is None:
            names = [name for name in names if read[name].type != FLOAT or read[name].indices is not None] or names
        keys = {schema.labels[name]: _with_gaps(read.pop(name).decoded(), rows) for name in names}
        others = np.empty((len(rows), len(read)))
        for position, column in enumerate(read.values()):
            if column.type.kind not in ("number", "empty"):
                raise TypeError(
                    f"Column {column.name!r} holds {column.type}, so it cannot pass through. Encode or drop it."
                )
            values = as_floats(column, backend)
            others[:, position] = (
                values if column.missing is None else np.where(to_host(column.missing), np.nan, values)
            )[rows]
        frame, other_names = table_in("pandas", pa.table(keys)), [schema.labels[name] for name in read]
        return cls(frame, others, other_names, y, spec.type, len(spec.classes or ()), has_target)

    def all_columns(self) -> Any:
        frame = self.keys.copy()
        frame[self.other_names] = self.others
        return frame

    def splits(self, cv: Any, random_state: int | None) -> list[tuple[Array, ...]]:
        """(train, test) positions. A splitter or pairs speak of all the user's rows, with a target or not."""
        if isinstance(cv, int | np.integer):
            splitter = (StratifiedKFold if self.n_classes else KFold)(cv, shuffle=True, random_state=random_state)
            return list(splitter.split(self.keys, self.y))
        if hasattr(cv, "split"):
            y = np.full(len(self.has_target), self.n_classes, self.y.dtype)  # A stratum for rows without a target.
            y[self.has_target] = self.y
            cv = cv.split(y[:, None], y)
        positions = np.where(self.has_target, self.has_target.cumsum() - 1, -1)
        pairs = [[positions[row_numbers(rows, len(positions))] for rows in pair] for pair in cv]
        splits = [tuple(rows[rows >= 0] for rows in pair) for pair in pairs]
        if usable := [split for split in splits if all(map(len, split))]:
            return usable
        raise ValueError("No split of cv has targets among both its training and test rows. Pass a fold count.")


def _with_gaps(column: Column, rows: Array) -> Any:
    mask = None if column.missing is None else to_host(column.missing)[rows]
    return to_arrow(column.type, column.values).take(pa.array(rows, mask=mask))


class Encoding(NamedTuple):
    encode: Encode
    takes_numbers: bool = False
    """Whether it is given the other columns as well as the keys."""
    gives_numbers: bool = False
    """Whether its output has them, so that they need not be put beside it."""


def _choose_encodings(encodings: Any, target_type: str, random_state: Any) -> dict[str, Encoding]:
    """`encodings` is None, a dict from names to transformers, or a list of built-in names and such pairs."""
    shared = {"target_type": target_type, "random_state": random_state}
    ours = partial(TargetEncoder, **shared)
    built_in: dict[str, Encoding] = {
        "label": Encoding(_label),
        "one-hot": Encoding(_one_hot),
        "frequency": _by(ours(stats="frequency")),
        "mean": Encoding(partial(_cross_fitted, ours(smooth=0, cv=None))),
        "smoothed": Encoding(partial(_cross_fitted, ours(smooth=5, cv=None))),
        "k-fold": _by(ours(smooth=5, cv=4)),
        "expanding": _by(ours(smooth=0, cv=Expanding())),
        "defaults": _by(ours()),
        "joint": _by(JointEncoder(**shared)),
        "table": _by(TableEncoder(**shared)),
    }
    if encodings is None:
        return built_in
    entries = encodings.items() if isinstance(encodings, Mapping) else encodings
    chosen: dict[str, Encoding] = {}
    for entry in entries if hasattr(entries, "__len__") and not isinstance(entries, str) else [entries]:
        name, method = entry if isinstance(entry, tuple) else (entry if isinstance(entry, str) else repr(entry), entry)
        is_known = method in built_in if isinstance(method, str) else hasattr(method, "fit_transform")
        if not is_known or name in chosen:
            raise ValueError(
                f"encodings has {entry!r}. Give each a name of its own, "
                f"and use a transformer or one of {list(built_in)}."
            )
        if getattr(method, "target_type", None) == "auto":  # It is given class numbers, and would guess anew.
            method = clone(method).set_params(target_type=target_type)
        chosen[name] = built_in[method] if isinstance(method, str) else _by(method)
    if not chosen:
        raise ValueError(f"encodings is empty. Choose from {list(built_in)}, or leave it out.")
    return chosen


def _by(transformer: Any) -> Encoding:
    if isinstance(transformer, TableEncoder):
        return Encoding(partial(_whole_table, transformer), takes_numbers=True, gives_numbers=True)
    has_slopes = isinstance(transformer, JointEncoder) and transformer.numeric is not None
    return Encoding(partial(_cross_fitted, transformer), takes_numbers=has_slopes)


def _whole_table(encoder: TableEncoder, train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    try:
        return _cross_fitted(encoder, train, y, test)
    except NoTargetError:  # It dropped every column, as it would in a study of how ids leak.
        return np.zeros((len(train), 1)), np.zeros((len(test), 1))


def _cross_fitted(transformer: Any, train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    transformer = clone(transformer, safe=False)
    return transformer.fit_transform(train, y), transformer.transform(test)


def _label(train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)
    return _cross_fitted(encoder, _as_objects(train), y, _as_objects(test))


def _one_hot(train: Any, y: Any, test: Any) -> tuple[Any, Any]:
    """Boosted trees need dense input, so past a budget the rarest levels of a column share one feature."""
    budget = min(MAX_ONE_HOT_COLUMNS, MAX_ONE_HOT_CELLS // len(train))
    levels = train.nunique(dropna=False).to_numpy()
    most = max((cap for cap in range(2, budget + 1) if np.minimum(levels, cap).sum() <= budget), default=2)
    encoder = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=most, sparse_output=False, dtype=np.float32
    )
    return _cross_fitted(encoder, _as_objects(train), y, _as_objects(test))


def _as_objects(keys: Any) -> Any:
    """scikit-learn's encoders take numbers or text, with NaN alone for a gap."""
    columns = [column if column.dtype.kind in "biuf" else column.astype(object).map(str) for _, column in keys.items()]
    return np.where(keys.isna().to_numpy(), np.nan, np.stack([own.to_numpy(dtype=object) for own in columns], axis=1))


def _score(target_type: str, y: Array, predicted: Array) -> float:
    if target_type == "continuous":
        return float(r2_score(y, predicted))
    if target_type == "binary":
        return float(roc_auc_score(y, predicted[:, 1]))
    return float(np.log(predicted[np.arange(len(y)), y].clip(1e-15)).mean())


def _predict(model: Any, X: Array, n_classes: int) -> Array:
    """Amounts, or if there are classes a probability for each."""
    return _on_host(model, model.predict_proba(X) if n_classes else model.predict(X), n_classes)


def _predict_by_round(model: Any, X: Array, n_classes: int) -> Iterator[Array]:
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
