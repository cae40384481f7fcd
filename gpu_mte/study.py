"""Which encoding suits a table: one model is trained on each, inside the same outer folds."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import BaseCrossValidator, KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from tqdm import tqdm

from gpu_mte import metrics
from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import HOST
from gpu_mte.data.column import FLOAT, to_arrow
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
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    data = StudyData(X, y, columns, target_type)
    chosen = _choose_encodings(encodings, data.target_type, random_state)
    if model is None:
        boosting = HistGradientBoostingClassifier if data.n_classes else HistGradientBoostingRegressor
        model = boosting(max_iter=100, early_stopping=False, random_state=random_state)
    if data.n_classes and not hasattr(model, "predict_proba"):
        raise TypeError("The target has classes, so model needs predict_proba. Pass a classifier, or set target_type.")

    records, by_fold = [], {name: list[list[float]]() for name in chosen}
    for name, split in tqdm(list(product(chosen, data.splits(cv, random_state))), unit="fit", disable=not verbose):
        record, curve = data.trial(clone(chosen[name], safe=False), clone(model, safe=False), *split)
        records.append({"encoding": name, **record})
        by_fold[name].append(curve)

    # A fold whose model stopped early keeps its last score.
    curves = {name: pd.DataFrame(own).ffill(axis=1).mean(skipna=False).to_numpy() for name, own in by_fold.items()}
    by_encoding = pd.DataFrame(records).groupby("encoding", sort=False)
    scores = by_encoding.mean()
    scores.insert(1, "score_std", by_encoding["score"].std())
    scores.insert(3, "best_score", [curve.max() for curve in curves.values()])
    scores.insert(4, "rounds", list(map(_rounds_to_near_best, curves.values())))
    return Study(scores.reset_index(), curves, METRICS[data.target_type])


def _rounds_to_near_best(curve: Array) -> float:
    is_near = curve >= curve.max() - NEAR_BEST * (curve.max() - curve[0])
    return 1.0 + int(is_near.argmax()) if len(curve) > 1 else np.nan


class StudyData:
    """The rows that have a target: `keys` to encode, `others` as floats, and in `y` amounts or class numbers."""

    def __init__(self, X: Any, y: Any, columns: Any, target_type: str) -> None:
        inputs = read_inputs(X, y)
        if len(inputs.targets) > 1:
            raise ValueError(f"compare_encodings takes one target, got {len(inputs.targets)}. Call it once for each.")
        settings, _ = check_parameters(TargetEncoder(target_type=target_type).get_params())
        (target,) = read_targets(inputs.targets, None, settings, HOST, ())
        self.target_type, self.n_classes = target.spec.type, len(target.spec.classes or ())
        self._all_y = target.response.values + target.spec.shift if target.strata is None else target.strata
        self._has_target = np.full(len(self._all_y), True) if target.missing is None else ~target.missing
        self.y, rows = self._all_y[self._has_target], np.flatnonzero(self._has_target)
        if len(np.unique(self.y)) < 2:
            raise ValueError("The target has fewer than two values, so there is nothing to compare. Pass more rows.")

        schema = build_schema(inputs.frame, columns, None, "passthrough", inputs.side_columns)
        names = schema.read_columns
        warn_if_target_is_a_feature(inputs, (*names, *schema.kept))
        read, arrays = {name: inputs.frame.column(name) for name in (*names, *schema.kept)}, {}
        if columns is None:
            names = [name for name in names if read[name].type != FLOAT or read[name].indices is not None] or names
        for name, column in read.items():
            if name not in names and column.type.kind not in ("number", "empty"):
                raise TypeError(f"Column {name!r} holds {column.type}, so it cannot pass through. Encode or drop it.")
            positions = pa.array(rows, mask=None if column.missing is None else to_host(column.missing)[rows])
            array = to_arrow(column.type, column.decoded().values).take(positions)
            arrays[schema.labels[name]] = array if name in names else array.cast("float64", safe=False)
        table = table_in("pandas", pa.table(arrays))
        self.keys = table[[schema.labels[name] for name in names]]
        self.others = table.drop(columns=self.keys.columns)

    def splits(self, cv: Any, random_state: int | None) -> list[tuple[Array, ...]]:
        """(train, test) positions. A splitter or pairs speak of all the user's rows, with a target or not."""
        if isinstance(cv, int | np.integer):
            splitter = (StratifiedKFold if self.n_classes else KFold)(cv, shuffle=True, random_state=random_state)
            return list(splitter.split(self.keys, self.y))
        positions = np.where(self._has_target, self._has_target.cumsum() - 1, -1)
        pairs = cv.split(self._all_y[:, None], self._all_y) if hasattr(cv, "split") else cv
        pairs = [[positions[row_numbers(rows, len(positions))] for rows in pair] for pair in pairs]
        splits = [tuple(rows[rows >= 0] for rows in pair) for pair in pairs]
        if usable := [split for split in splits if all(map(len, split))]:
            return usable
        raise ValueError("No split of cv has targets among both its training and test rows. Pass a fold count.")

    def trial(self, encoder: Any, model: Any, train: Array, test: Array) -> tuple[dict[str, float], list[float]]:
        """One fold's row of `scores`, and its held-out score after each round."""
        started = time.perf_counter()
        X_train, X_test = self._features(encoder, train, test)
        encoded = time.perf_counter()
        model.fit(X_train, self.y[train])
        seconds = {"encode_seconds": encoded - started, "train_seconds": time.perf_counter() - encoded}
        curve = []
        for predicted in self._predict(model, X_test, by_round=True):
            curve.append(self._score(self.y[test], predicted))
        on_train = self._score(self.y[train], next(self._predict(model, X_train, by_round=False)))
        record = {"score": curve[-1], "gap": on_train - curve[-1]}
        if self.n_classes:
            counts = metrics.ConfusionMatrix().update(self.y[test], predicted.argmax(axis=1))
            record |= {"accuracy": counts.accuracy(), "macro_f1": float(counts.f1("macro"))}
        return record | {"features": X_train.shape[1]} | seconds, curve

    def _features(self, encoder: Any, train: Array, test: Array) -> list[Array]:
        """A `TableEncoder` is given the other columns and returns them. Beside any other's features they are added."""
        is_table = isinstance(encoder, TableEncoder)
        has_slopes = isinstance(encoder, JointEncoder) and encoder.numeric is not None
        given = self.keys.join(self.others) if is_table or has_slopes else self.keys
        given_train, given_test = (given.iloc[rows].reset_index(drop=True) for rows in (train, test))
        try:
            encoded = [_dense(encoder.fit_transform(given_train, self.y[train])), _dense(encoder.transform(given_test))]
        except NoTargetError:  # It dropped every column, as it would in a study of how ids leak.
            if not is_table:
                raise
            encoded = [np.zeros((len(rows), 1)) for rows in (train, test)]
        # A model cannot bin a column of gaps.
        others = self.others.to_numpy(float)[:, self.others.iloc[train].notna().any().to_numpy(bool) & (not is_table)]
        return [np.column_stack([own, others[rows]]) for own, rows in zip(encoded, (train, test), strict=True)]

    def _predict(self, model: Any, X: Array, by_round: bool) -> Iterator[Array]:
        """Amounts, or a probability for each class. A model that cannot tell its rounds gives the last alone."""
        method = "predict_proba" if self.n_classes else "predict"
        if by_round and hasattr(model, f"staged_{method}"):
            stages = getattr(model, f"staged_{method}")(X)
        elif by_round and hasattr(model, "booster_"):  # LightGBM.
            stages = (getattr(model, method)(X, num_iteration=n + 1) for n in range(model.booster_.current_iteration()))
        else:
            stages = [getattr(model, method)(X)]
        for predicted in map(_dense, stages):
            if self.n_classes and predicted.shape[1] < self.n_classes:  # A rare class was not among the training rows.
                predicted = predicted @ np.eye(self.n_classes)[_dense(model.classes_).astype(int)]
            yield predicted

    def _score(self, y: Array, predicted: Array) -> float:
        if self.target_type == "continuous":
            return float(r2_score(y, predicted))
        if self.target_type == "binary":
            return float(roc_auc_score(y, predicted[:, 1]))
        return float(np.log(predicted[np.arange(len(y)), y].clip(1e-15)).mean())


def _dense(values: Any) -> Array:
    values = values.toarray() if issparse(values) else values
    return np.asarray(values.to_numpy() if hasattr(values, "to_numpy") else to_host(values))


def _choose_encodings(encodings: Any, target_type: str, random_state: Any) -> dict[str, Any]:
    """`encodings` is None, a dict from names to transformers, or a list of built-in names and such pairs."""
    shared = {"target_type": target_type, "random_state": random_state}
    ours, as_objects = partial(TargetEncoder, **shared), FunctionTransformer(_as_objects)
    ordinal = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)
    one_hot = _BoundedOneHot(handle_unknown="infrequent_if_exist", sparse_output=False, dtype=np.float32)
    built_in = {
        "label": make_pipeline(as_objects, ordinal),
        "one-hot": make_pipeline(as_objects, one_hot),
        "frequency": ours(stats="frequency"),
        "mean": ours(smooth=0, cv=None),
        "smoothed": ours(smooth=5, cv=None),
        "k-fold": ours(smooth=5, cv=4),
        "expanding": ours(smooth=0, cv=Expanding()),
        "defaults": ours(),
        "joint": JointEncoder(**shared),
        "table": TableEncoder(**shared),
    }
    entries = encodings.items() if isinstance(encodings, Mapping) else built_in if encodings is None else encodings
    chosen, advice = {}, f"Give each a name of its own, and use a transformer or one of {list(built_in)}."
    for entry in entries if hasattr(entries, "__len__") and not isinstance(entries, str) else [entries]:
        name, method = entry if isinstance(entry, tuple) else (str(entry), entry)
        method = built_in.get(method) if isinstance(method, str) else method
        if name in chosen or not hasattr(method, "fit_transform"):
            raise ValueError(f"encodings has {entry!r}. {advice}")
        guesses = getattr(method, "target_type", None) == "auto"  # It is given class numbers, and would guess anew.
        chosen[name] = clone(method).set_params(target_type=target_type) if guesses else method
    if not chosen:
        raise ValueError(f"encodings is empty. {advice}")
    return chosen


class _BoundedOneHot(OneHotEncoder):  # type: ignore[misc]
    """Boosted trees need dense input, so past a budget the rarest levels of a column share one feature."""

    def fit(self, X: Array, y: Any = None) -> Any:
        budget = min(MAX_ONE_HOT_COLUMNS, MAX_ONE_HOT_CELLS // len(X))
        levels = [len(own) for own in OrdinalEncoder().fit(X).categories_]
        caps = (cap for cap in range(2, budget + 1) if np.minimum(levels, cap).sum() <= budget)
        self.max_categories = max(caps, default=2)
        return super().fit(X)


def _as_objects(keys: pd.DataFrame) -> Array:
    """scikit-learn's encoders take numbers or text, with NaN alone for a gap."""
    columns = [column if column.dtype.kind in "biuf" else column.astype(object).map(str) for _, column in keys.items()]
    return np.where(keys.isna().to_numpy(), np.nan, np.stack([own.to_numpy(dtype=object) for own in columns], axis=1))
