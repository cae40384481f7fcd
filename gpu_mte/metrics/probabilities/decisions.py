"""Turning probabilities into the labels that score best."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_dask, is_instance, namespace, to_host
from gpu_mte.backends import Backend
from gpu_mte.data.frames import place_of
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.averaging import Averaging
from gpu_mte.metrics.batch import deliver, is_on_device
from gpu_mte.metrics.checks import brief_list
from gpu_mte.metrics.formulas import Margins
from gpu_mte.metrics.labels import ABSENT, HOST, code_columns, read_labels
from gpu_mte.metrics.probabilities import weight_search
from gpu_mte.metrics.probabilities.columns import match_classes, name_columns, warn_of_likely_order, warn_of_other_class
from gpu_mte.metrics.probabilities.rows import Rows, Source
from gpu_mte.metrics.probabilities.scores import Scores, array_backend, check_scores, each_block, read_scores
from gpu_mte.metrics.resampling import Metric


@dataclass(frozen=True, eq=False)
class Decisions:
    """A weight for each class, as `tune_decisions` gives it. It can be pickled, and holds nothing on a GPU.

    `labels` and `weights` are NumPy arrays in the order of the columns of probabilities. `score` and `plain_score`
    are those of the weighted and the plain argmax on the rows that were tuned on, so `score` flatters.
    """

    labels: Array
    weights: Array
    score: float
    plain_score: float

    @property
    def threshold(self) -> float:
        """For two classes: the probability of the second above which it is predicted."""
        if len(self.weights) != 2:
            raise AttributeError(f"Only two classes have a threshold, and there are {len(self.weights)}. See weights.")
        return float(self.weights[0] / self.weights.sum())

    def predict(self, proba: Any, *, backend: str = "auto") -> Array:
        """The label with the greatest `weights * proba` in each row; the first, where several tie.

        `proba` has a column for each of `labels`, in that order or named for them; for two classes the second's
        alone will do. The result is a NumPy array; for numeric labels a CuPy array if `proba` is on a GPU; and a
        Dask array if it is on Dask.
        """
        if is_dask(proba):
            predict, meta = partial(self.predict, backend=backend), self.labels[:0]
            if not is_instance(proba, "dask.array", "Array"):
                return proba.map_partitions(predict, meta=meta)
            if proba.ndim == 1:
                return proba.map_blocks(predict, meta=meta)
            return proba.rechunk({1: -1}).map_blocks(predict, drop_axis=1, meta=meta)
        matrix, names = read_scores(proba, "proba")
        chosen = np.empty(0, dtype=np.int32)
        if len(matrix):
            compute = array_backend(backend, place_of(proba), matrix.size)
            matrix = compute.asarray(matrix)
            scores = check_scores(matrix, names, "proba", compute)
            scores.require_probabilities()
            chosen = _choose(self._in_order(matrix, scores), self.weights, compute)
        if is_on_device(proba) and self.labels.dtype.kind in "biuf":
            return deliver(self.labels, True).take(deliver(chosen, True))
        return self.labels.take(to_host(chosen))

    def _in_order(self, matrix: Array, scores: Scores) -> Array:
        n_classes = len(self.labels)
        if max(scores.n_columns, 2) != n_classes:
            raise ValueError(
                f"proba has {scores.n_columns} columns, and the decisions were tuned for the {n_classes} classes "
                f"{brief_list(self.labels)}. Pass a column for each, and a single row as [row]."
            )
        if scores.names is None:
            return _with_both_classes(matrix)
        known, ranks = _sorted(self.labels)
        if scores.n_columns == 1:
            warn_of_other_class(scores, known, self.labels[1])
            return _with_both_classes(matrix)
        if (named := name_columns(scores.names, known, may_add=False)) is None:
            warn_of_likely_order(scores, self.labels)
            return matrix
        columns = code_columns([named], HOST)[1][0].argsort()[ranks]
        return matrix[:, namespace(matrix).asarray(columns)]


def tune_decisions(
    y_true: Any,
    proba: Any,
    metric: str = "f1",
    average: str = "macro",
    *,
    labels: Any = None,
    pos_label: Any = None,
    beta: float = 1.0,
    sample_weight: Any = None,
    backend: str = "auto",
) -> Decisions:
    """A weight for each class, such that the class with the greatest weighted probability scores best.

    `proba` has shape (n_rows, n_classes), and should come from rows that the model was not trained on. For two
    classes it may have shape (n_rows,), and is then for `pos_label`: by default the greater label, or 1 with
    `average="binary"`. `labels` lists the classes where `y_true` lacks some. `metric`, `average` and `beta` are
    those of `ConfusionMatrix.interval`.

    For two classes the result is the exact best threshold. For more it is a search that holds small classes
    back from fitting their few rows; one with fewer than 10 is not tuned.

    >>> decisions = tune_decisions(["ok"] * 30 + ["fraud"] * 10, [0.9] * 30 + [0.7] * 10)
    >>> decisions.predict([0.88, 0.72]).tolist(), round(decisions.plain_score, 2), decisions.score
    (['ok', 'fraud'], 0.43, 1.0)
    """
    scored_label = pos_label if average == "binary" and pos_label is not None else 1
    scorer = Metric(metric, Averaging(average, None, scored_label, 0, beta))
    if scorer.is_per_class:
        raise ValueError("Tuning needs one score. Choose an average, such as 'macro'.")
    with Source(y_true, proba, sample_weight, backend, "proba").gathered() as rows:
        if rows.outline.labels is None:
            raise ValueError("y_true is a matrix, and a decision is one class a row. Tune each column on its own.")
        rows.outline.scores.require_probabilities()
        is_lone_column = rows.scores.shape[1] == 1
        if pos_label is not None and average != "binary" and not is_lone_column:
            warn("pos_label is ignored, since proba has a column for each class and average is not 'binary'.")
        classes = match_classes(rows.outline, labels, pos_label=scored_label if average == "binary" else pos_label)
        by_column = classes.columns.argsort()
        names, has_rows = classes.labels[by_column], classes.positions[by_column] != ABSENT
        truth = rows.backend.asarray(classes.column_by_position().astype(np.int32)).take(rows.truth)
        rows = replace(rows, truth=truth, scores=_with_both_classes(rows.scores))

        known, ranks = _sorted(names)
        scored = scorer.classes(known, np.sort(ranks[has_rows]))
        objective = partial(_score, scorer, ranks.argsort()[scored])
        _warn_of_small_classes(rows, names)
        if is_lone_column:
            _warn_if_backward(rows, names)
        search = weight_search.best_of_two if len(names) == 2 else weight_search.best_of_many
        candidates = [np.ones(len(names)), np.exp(search(rows, objective))]
        plain_score, score = (
            float(objective(weight_search.margins_of_choices(rows, _choose(rows.scores, weights, rows.backend))))
            for weights in candidates
        )
    if score > plain_score or np.isnan(plain_score):
        return Decisions(names, candidates[1], score, plain_score)
    return Decisions(names, candidates[0], plain_score, plain_score)


def _score(scorer: Metric, columns: Array, margins: Margins) -> Array:
    return scorer(margins, namespace(margins.hits).asarray(columns))


def _sorted(labels: Array) -> tuple[Vocabulary, Array]:
    """The labels as a sorted set, and the position of each in it."""
    listed = read_labels(labels)
    assert listed is not None
    known, (ranks,) = code_columns([listed], HOST)
    return known, ranks


def _with_both_classes(matrix: Array) -> Array:
    if matrix.shape[1] > 1:
        return matrix
    second = matrix[:, 0].astype("float64")
    return namespace(matrix).stack([1 - second, second]).T


def _choose(proba: Array, weights: Array, backend: Backend) -> Array:
    weights = backend.asarray(weights)

    def choose(rows: slice) -> Array:
        return (proba[rows].astype("float64").clip(weight_search.FLOOR, None) * weights).argmax(axis=1).astype("int32")

    return backend.xp.concatenate(each_block(choose, proba, backend))


def _warn_if_backward(rows: Rows, names: Array) -> None:
    """A lone column that falls as its class gets likelier is the other's. No threshold would mend that."""
    chances, is_second = rows.scores[:, 1], rows.is_class(1)
    share, spread = float(is_second.mean()), float(chances.std())
    covariance = float(((chances - chances.mean()) * is_second).mean())
    # Four standard errors, which a model without skill passes once in 30,000 times.
    if spread > 1e-12 and covariance < -4 * spread * (share * (1 - share) / len(chances)) ** 0.5:
        other, positive = names.tolist()
        warn(
            f"proba is read as the probability of {positive!r}, but is higher in the rows of {other!r}. "
            f"If it is that class's, pass pos_label={other!r}.",
            DataWarning,
        )


def _warn_of_small_classes(rows: Rows, names: Array) -> None:
    n_rows = weight_search.effective_rows(rows)
    if np.count_nonzero(n_rows) < 2:
        raise ValueError("y_true has rows of only one class, so there is nothing to weigh it against. Pass more rows.")
    if (is_small := n_rows < weight_search.FEWEST_ROWS).any():
        outcome = "the threshold fits those rows and may not suit others" if len(names) == 2 else "they are not tuned"
        warn(
            f"y_true has fewer than {weight_search.FEWEST_ROWS} rows of the classes {brief_list(names[is_small])}, "
            f"so {outcome}. Tune on more rows, such as those of cross_val_predict.",
            DataWarning,
        )
