"""Which column of the scores stands for which class."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, namespace
from gpu_mte.data.column import INTEGER, Column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.inputs import brief_list, warn_of_order
from gpu_mte.metrics.labels import ABSENT, position_of, positions_of, read_labels, sort_labels
from gpu_mte.metrics.probabilities.inputs import Outline


class Classes(NamedTuple):
    """The class of each column of the scores. A single column counts as column 1."""

    labels: Array
    positions: Array
    """In the truth, or `ABSENT` for a class without rows."""
    order: Array
    """The columns, in the order of the listed classes or else of the sorted ones."""

    def columns_of(self, truth: Array) -> Array:
        """The column of the class at each of these positions."""
        columns = self.positions.argsort()[np.count_nonzero(self.positions == ABSENT) :].astype(np.int32)
        return truth if (columns == np.arange(len(columns))).all() else namespace(truth).asarray(columns).take(truth)


def match_classes(outline: Outline, labels: Any, *, insist_on_order: bool = True, pos_label: Any = None) -> Classes:
    """Columns go by their names, if those are the classes, and else stand for the sorted classes.

    One column stands for `pos_label`, or else the second of two classes.
    """
    present, listed = outline.labels, read_labels(labels)
    if present is None:
        columns = np.arange(outline.n_columns)
        return Classes(np.fromiter(outline.names or range(outline.n_columns), dtype=object), columns, columns)
    known, wanted = (present, np.arange(len(present))) if listed is None else sort_labels(listed)
    named = name_columns(outline, known, may_add=listed is None)
    if named is not None and not _is_numbering(named):
        known, ranks = sort_labels(named)
    else:
        _check_order_and_count(outline, known, wanted, "y_true" if listed is None else "labels", insist_on_order)
        ranks = wanted = np.arange(len(known))
        if outline.n_columns == 1 and pos_label is not None and _require_position(pos_label, known) == 0:
            ranks = ranks[::-1]
        warn_of_names(outline, known, known.to_numpy()[ranks])
    positions = positions_of(Column("labels", known.type, known.values), present)
    if np.count_nonzero(positions != ABSENT) < len(present):
        unlisted = np.delete(present.to_numpy(), positions[positions != ABSENT])
        raise ValueError(
            f"'y_true' contains labels not in parameter 'labels': {brief_list(unlisted)}. List every class, "
            "as the model's classes_ does, or drop those rows."
        )
    order = ranks.argsort()
    return Classes(known.to_numpy()[ranks], positions[ranks], order if listed is None else order[wanted])


def name_columns(outline: Outline, labels: Vocabulary, may_add: bool) -> Column | None:
    """The class of each column, if the names tell: "cat", "1" for 1, or "p_cat" where all start with "p_".

    With `may_add`, a column may be named for a class that `labels` lacks.
    """
    names = outline.names
    if names is None or len(names) == 1:
        return None
    for spelling, is_whole_name in ((names, True), (_without_prefix(names), False)):
        named = _as_labels(spelling, labels)
        if named is None:
            continue
        is_deliberate = is_whole_name and not _is_numbering(named)
        positions = positions_of(named, labels)
        found = positions != ABSENT
        is_complete = len(np.unique(positions[found])) == found.sum() == len(labels)
        if is_complete and (found.all() or (may_add and is_deliberate)):
            return named
        if is_deliberate and len(names) == len(labels) and (positions != np.arange(len(names)))[found].any():
            raise ValueError(
                f"The columns {brief_list(names)} are named for only some of the classes "
                f"{brief_list(labels.to_numpy())}. Name one for each class, or pass an array in that order."
            )
    return None


def positive_class(outline: Outline, pos_label: Any) -> tuple[int, int]:
    """The position of `pos_label` in the truth, or `ABSENT`, and its column of the scores."""
    labels = outline.labels
    if labels is None:
        raise ValueError("multilabel-indicator format is not supported here. Pass one column of y_true at a time.")
    if pos_label is None:
        if labels.to_numpy()[:3].tolist() not in ([0, 1], [-1, 1], [0], [-1], [1]):
            raise ValueError(
                f"y_true has the labels {brief_list(labels.to_numpy())}. Say which is scored, with pos_label."
            )
        pos_label = 1
    position = _require_position(pos_label, labels) if len(labels) > 1 else position_of(pos_label, labels)
    if outline.n_columns == 1:
        warn_of_names(outline, labels, [pos_label])
        return position, 0
    if (named := name_columns(outline, labels, may_add=True)) is not None:
        known, ranks = sort_labels(named)
        if (rank := position_of(pos_label, known)) != ABSENT:
            return position, int(ranks.argsort()[rank])
    raise ValueError(
        f"y should be a 1d array, but {outline.argument} has {outline.n_columns} columns. Pass the positive "
        "class's alone, such as proba[:, 1], or a frame whose columns are named for the classes."
    )


def warn_of_names(outline: Outline, known: Vocabulary, read_as: Sequence[Any] | Array) -> None:
    """For columns that are read by position, though their names suggest otherwise. One is read as the last class."""
    names = outline.names
    if names is None or names == list(range(len(names))):  # Libraries number columns so, whatever the classes.
        return
    if len(names) > 1:
        warn_of_order(outline.argument, names, np.asarray(read_as).tolist())
    elif isinstance(names[0], str) and names[0] != read_as[-1] and position_of(names[0], known) != ABSENT:
        warn(
            f"{outline.argument} is named {names[0]!r}, but is read as the score of the class {str(read_as[-1])!r}. "
            "Pass that class's column instead.",
            DataWarning,
        )


def _require_position(pos_label: Any, labels: Vocabulary) -> int:
    if (position := position_of(pos_label, labels)) == ABSENT:
        raise ValueError(f"pos_label={pos_label} is not a valid label. Use one of {brief_list(labels.to_numpy())}.")
    return position


def _is_numbering(named: Column) -> bool:
    """Libraries call columns 0, 1, 2 and so on, whatever the classes are."""
    return named.type == INTEGER and np.array_equal(named.values, np.arange(len(named)))


def _without_prefix(names: Sequence[Hashable]) -> list[str]:
    texts = [str(name) for name in names]
    prefix = re.sub("[^_ :=]*$", "", commonprefix(texts))  # noqa: RUF071
    return [text.removeprefix(prefix) for text in texts]


def _as_labels(names: Sequence[Any], labels: Vocabulary) -> Column | None:
    """The names as values of the labels' kind. Polars, Arrow and files have only text for names."""
    if labels.type.kind == "number":
        names = [_as_number(name) if isinstance(name, str) else name for name in names]
    with suppress(TypeError, ValueError):
        named = read_labels(list(names), "The list of column names")
        if named is not None and named.type.kind == labels.type.kind:
            return named
    return None


def _as_number(text: str) -> Any:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return {"false": False, "true": True}.get(text.lower(), text)


def _check_order_and_count(outline: Outline, known: Vocabulary, wanted: Array, source: str, is_strict: bool) -> None:
    """For columns that stand for the sorted classes. `wanted` is the order that `source` lists them in."""
    argument, shown = outline.argument, brief_list(known.to_numpy())
    if (np.diff(wanted) < 0).any():
        message = (
            f"Parameter 'labels' must be ordered, since the columns of {argument} are read in sorted order. Pass "
            f"labels={shown} with the columns in that order, or name the columns for the classes."
        )
        if is_strict:
            raise ValueError(message)
        warn(message, DataWarning)
    if len(known) != max(outline.n_columns, 2):
        raise ValueError(
            f"Number of classes in {source} not equal to the number of columns in '{argument}', "
            f"{outline.n_columns}: {source} has {len(known):,}, {shown}. Pass the whole result of predict_proba, "
            "with labels=model.classes_ or with columns named for the classes."
        )
