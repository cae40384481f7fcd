"""The table of precision, recall and F1 by class, laid out as scikit-learn's is."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpu_mte.data.column import Column, to_numpy
from gpu_mte.errors import warn
from gpu_mte.limits import require
from gpu_mte.metrics.averaging import PRECISION_RECALL_F, Averaging
from gpu_mte.metrics.counts import ClassCounts, class_counts
from gpu_mte.metrics.inputs import Labels
from gpu_mte.metrics.labels import positions_of, read_labels

_HEADINGS = ("precision", "recall", "f1-score", "support")

Line = tuple[str, Any, Any, Any, Any]


def classification_report(
    y_true: Labels,
    y_pred: Labels,
    *,
    labels: ArrayLike | None = None,
    target_names: Sequence[str] | None = None,
    sample_weight: ArrayLike | None = None,
    digits: int = 2,
    output_dict: bool = False,
    zero_division: str | float = "warn",
    backend: str = "auto",
) -> str | dict[str, Any]:
    """Precision, recall, F1 and support by class, and their averages, as text or as a dict.

    `target_names`, of shape (n_classes,), replaces the labels' own names. See
    `precision_recall_fscore_support` for the other parameters.

    >>> classification_report(["no", "no", "yes"], ["no", "yes", "yes"], output_dict=True)["yes"]["recall"]
    1.0
    """
    listed = read_labels(labels)
    counts = class_counts(y_true, y_pred, sample_weight, backend, listed, by_row=True)
    return build_report(counts, listed, target_names, digits, output_dict, zero_division)


def build_report(
    counts: ClassCounts,
    listed: Column | None,
    target_names: Sequence[str] | None,
    digits: int,
    output_dict: bool,
    zero_division: str | float,
) -> str | dict[str, Any]:
    require(isinstance(digits, Integral) and digits >= 0, "digits", "a whole number of at least 0", digits)
    counts = replace(counts, on_device=False)

    def scores(average: str | None) -> list[Any]:
        return [Averaging(average, listed, 1, zero_division).score(name, counts) for name in PRECISION_RECALL_F]

    support = counts.select(listed).true
    if not counts.is_multilabel and not counts.margins.hits.any():
        support = support.astype(float)  # scikit-learn prints "3.0" when nothing was predicted right.
    names = _names(counts, listed, target_names)
    classes = list(zip(names, *(part.tolist() for part in [*scores(None), support]), strict=False))
    averages = ["micro", "macro", "weighted"] + ["samples"] * counts.is_multilabel
    totals: list[Any] = [(f"{average} avg", *scores(average), support.sum().item()) for average in averages]
    if not counts.is_multilabel and lists_every_label(counts, listed):
        totals[0] = ("accuracy", None, None, *totals[0][3:])
    return _as_dict(classes + totals) if output_dict else _as_text(classes, totals, digits)


def lists_every_label(counts: ClassCounts, listed: Column | None) -> bool:
    return listed is None or bool(np.isin(np.arange(len(counts.labels)), positions_of(listed, counts.labels)).all())


def _names(counts: ClassCounts, listed: Column | None, target_names: Sequence[str] | None) -> list[str]:
    labels = counts.labels if listed is None else listed
    if target_names is None:
        return [str(label) for label in to_numpy(labels.type, labels.values)]
    if len(target_names) != len(labels):
        if listed is None:
            raise ValueError(
                f"Number of classes, {len(labels)}, does not match size of target_names, "
                f"{len(target_names)}. Try specifying the labels parameter."
            )
        warn(f"labels size, {len(labels)}, does not match size of target_names, {len(target_names)}")
    return list(target_names)


def _as_dict(lines: list[Line]) -> dict[str, Any]:
    return {
        name: values[2] if values[0] is None else dict(zip(_HEADINGS, map(float, values), strict=True))
        for name, *values in lines
    }


def _as_text(classes: list[Line], totals: list[Line], digits: int) -> str:
    width = max(digits, *(len(str(line[0])) for line in classes + totals))

    def lay_out(name: Any, cells: Sequence[Any]) -> str:
        return f"{name!s:>{width}} " + "".join(f" {cell:>9}" for cell in cells) + "\n"

    def block(lines: list[Line]) -> str:
        return "".join(
            lay_out(name, [*("" if score is None else f"{score:.{digits}f}" for score in scores), support])
            for name, *scores, support in lines
        )

    return "\n".join([lay_out("", _HEADINGS), block(classes), block(totals)])
