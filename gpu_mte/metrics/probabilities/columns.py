"""Which column of the scores stands for which class."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.data.column import INTEGER, Column, to_numpy
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.errors import DataWarning, warn
from gpu_mte.metrics.inputs import brief_list
from gpu_mte.metrics.labels import ABSENT, HOST, code_columns, positions_of, read_labels
from gpu_mte.metrics.probabilities.inputs import Outline, Scores


class Classes(NamedTuple):
    """The classes that are scored: those listed, or else sorted. Some may have no row."""

    labels: Array
    columns: Array
    """For each class, its column of the scores."""
    positions: Array
    """For each class, its position in the truth, or `ABSENT`."""

    def column_by_position(self) -> Array:
        present = self.positions != ABSENT
        return self.columns[present][self.positions[present].argsort()]


def match_classes(outline: Outline, labels: Any, *, insist_on_order: bool = True, pos_label: Any = None) -> Classes:
    """Columns go by their names, if those are the classes, and else stand for the sorted classes.

    One column stands for `pos_label`, or else the second of two classes, and is then given as column 1.
    """
    if outline.labels is None:
        return _match_indicators(outline)
    present, scores, listed = outline.labels, outline.scores, read_labels(labels)
    known = present
    if listed is not None:
        known, (ranks,) = code_columns([listed], HOST)
        if len(known) < len(listed):
            raise ValueError("Parameter 'labels' must be unique. List each class once.")
    named = name_columns(scores.names, known, may_add=listed is None) if scores.n_columns > 1 else None
    if named is not None and not _is_numbering(named):
        known, (of_columns,) = code_columns([named], HOST)
        columns = of_columns.argsort()
        order = np.arange(len(known)) if listed is None else ranks
    else:
        if listed is not None and (np.diff(ranks) < 0).any():
            _report_disorder(listed, known, scores.argument, insist_on_order)
        _require_column_each(outline, known, is_listed=listed is not None)
        columns = order = np.arange(len(known))
        if scores.n_columns > 1:
            warn_of_likely_order(scores, known.to_numpy())
        elif pos_label is not None:
            columns = (order == _require_position(pos_label, known)).astype(int)
    positions = positions_of(_as_column(known, "labels"), present)
    if np.count_nonzero(positions != ABSENT) < len(present):
        unlisted = present.to_numpy()[positions_of(_as_column(present, "y_true"), known) == ABSENT]
        raise ValueError(
            f"'y_true' contains labels not in parameter 'labels': {brief_list(unlisted)}. List every class, "
            "as the model's classes_ does, or drop those rows."
        )
    if scores.n_columns == 1:
        warn_of_other_class(scores, known, known.to_numpy()[columns.argmax()])
    return Classes(known.to_numpy()[order], columns[order], positions[order])


def name_columns(names: Sequence[Hashable] | None, labels: Vocabulary, may_add: bool) -> Column | None:
    """The class of each column, if the names tell: "cat", "1" for 1, or "p_cat" where all start with "p_".

    With `may_add`, a column may be named for a class that `labels` lacks.
    """
    if names is None:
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
            if len(Vocabulary.learn(named, HOST)[0]) == len(named):
                return named
        elif is_deliberate and len(names) == len(labels) and (positions != np.arange(len(names)))[found].any():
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
        values = labels.to_numpy().tolist() if len(labels) <= 2 else None
        if values not in ([0, 1], [-1, 1], [0], [-1], [1]):
            raise ValueError(
                f"y_true takes value in {{{brief_list(labels.to_numpy())[1:-1]}}} and pos_label is not specified: "
                "either make y_true take value in {0, 1} or {-1, 1} or pass pos_label explicitly."
            )
        pos_label = 1
    position = _require_position(pos_label, labels) if len(labels) > 1 else _position(pos_label, labels)
    scores = outline.scores
    if scores.n_columns == 1:
        warn_of_other_class(scores, labels, pos_label)
        return position, 0
    if (named := name_columns(scores.names, labels, may_add=True)) is not None:
        known, (of_columns,) = code_columns([named], HOST)
        if (rank := _position(pos_label, known)) != ABSENT:
            return position, int(of_columns.argsort()[rank])
    raise ValueError(
        f"y should be a 1d array, but {scores.argument} has {scores.n_columns} columns. Pass the positive "
        "class's alone, such as proba[:, 1], or a frame whose columns are named for the classes."
    )


def warn_of_other_class(scores: Scores, labels: Vocabulary, positive: Any) -> None:
    """For a single column named for another class. A numeric name is ignored, since 0 is a common default."""
    (name,) = scores.names or [None]
    if isinstance(name, str) and name != positive and _position(name, labels) != ABSENT:
        warn(
            f"{scores.argument} is named {name!r}, but is read as the score of the class {str(positive)!r}. "
            "Pass that class's column instead.",
            DataWarning,
        )


def warn_of_likely_order(scores: Scores, labels: Array) -> None:
    """For columns that are read as `labels`, by position, though names such as "P(Cat)" suggest another order."""
    names = scores.names
    if names is None or names == list(range(len(names))):
        return
    given, read = _stems(names), _stems(labels.tolist())
    if given != read and sorted(given) == sorted(read):
        warn(
            f"{scores.argument} has the columns {brief_list(names)}, which are not quite the names of the classes, "
            f"so they are read in the order {brief_list(labels)}. Name them exactly, or put them in that order.",
            DataWarning,
        )


def _stems(names: Sequence[Any]) -> list[str]:
    """The names without case, punctuation, and the start and the end that all share."""
    texts = [re.sub(r"[\W_]", "", str(name).casefold()) for name in names]
    for _ in ("start", "end"):
        shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))))
        texts = [text[shared:][::-1] for text in texts]
    return texts


def _require_position(pos_label: Any, labels: Vocabulary) -> int:
    if (position := _position(pos_label, labels)) == ABSENT:
        raise ValueError(f"pos_label={pos_label} is not a valid label. It should be one of {labels.to_numpy()}.")
    return position


def _position(label: Any, labels: Vocabulary) -> int:
    # A list is read through Arrow, whose first use costs more than a call on 100,000 rows.
    listed = read_labels(
        np.array([label]) if isinstance(label, int | float | np.number | np.bool_) else [label], "pos_label"
    )
    return int(positions_of(listed, labels)[0]) if listed and listed.type.kind == labels.type.kind else ABSENT


def _as_column(labels: Vocabulary, name: str) -> Column:
    return Column(name, labels.type, labels.values)


def _is_numbering(named: Column) -> bool:
    """Libraries call columns 0, 1, 2 and so on, whatever the classes are."""
    return named.type == INTEGER and np.array_equal(named.values, np.arange(len(named)))


def _without_prefix(names: Sequence[Hashable]) -> list[str]:
    texts = [str(name) for name in names]
    ends = [separator.end() for separator in re.finditer("[_ :=]", texts[0])]
    shared = [end for end in ends if all(text.startswith(texts[0][:end]) for text in texts)]
    return [text[max(shared, default=0) :] for text in texts]


def _as_labels(names: Sequence[Any], labels: Vocabulary) -> Column | None:
    """The names as values of the labels' kind. Polars, Arrow and files have only text for names."""
    if labels.type.kind == "number":
        names = [_as_number(name) if isinstance(name, str) else name for name in names]
    with suppress(TypeError, ValueError):
        named = read_labels(list(names), "the names of the columns")
        if named is not None and named.type.kind == labels.type.kind:
            return named
    return None


def _as_number(text: str) -> Any:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return {"false": False, "true": True}.get(text.lower(), text)


def _match_indicators(outline: Outline) -> Classes:
    scores, names, n_labels = outline.scores, outline.indicator_names, outline.n_indicators
    if scores.n_columns != n_labels:
        raise ValueError(
            f"y_true has {n_labels} columns of indicators and {scores.argument} has {scores.n_columns}. "
            "Give each label one column of scores."
        )
    columns = np.arange(n_labels)
    if names and scores.names and len(set(names)) == n_labels and set(names) == set(scores.names):
        by_name = {name: column for column, name in enumerate(scores.names)}
        columns = np.array([by_name[name] for name in names])
    return Classes(np.fromiter(names or range(n_labels), dtype=object), columns, np.arange(n_labels))


def _report_disorder(listed: Column, known: Vocabulary, argument: str, is_error: bool) -> None:
    remedy = (
        f"Pass labels={brief_list(known.to_numpy())} with the columns of {argument} in that order, or a frame "
        "whose columns are named for the classes."
    )
    if is_error:
        raise ValueError(f"Parameter 'labels' must be ordered. {remedy}")
    given = brief_list(to_numpy(listed.type, listed.values))
    warn(f"Labels passed were {given}, but the columns are read in sorted order. {remedy}", DataWarning)


def _require_column_each(outline: Outline, known: Vocabulary, is_listed: bool) -> None:
    scores, shown = outline.scores, brief_list(known.to_numpy()[:30])
    if len(known) == max(scores.n_columns, 2):
        return
    if scores.n_columns == 1 and len(known) > 2:
        raise ValueError(
            f"`{scores.argument}` needs to be of shape `(n_samples, n_classes)`, since there are {len(known):,} "
            "classes, but it has one column. Pass the whole result of predict_proba."
        )
    if is_listed:
        raise ValueError(
            f"Number of given labels, {len(known)}, not equal to the number of columns in '{scores.argument}', "
            f"{scores.n_columns}. List at least two labels, one for each column, as the model's classes_ does."
        )
    cause = "y_true contains only one label" if len(known) == 1 else f"y_true has {len(known):,}"
    raise ValueError(
        f"Number of classes in y_true not equal to the number of columns in '{scores.argument}', "
        f"{scores.n_columns}: {cause}, {shown}. Say which class each column is for, with labels=model.classes_ "
        "or with a frame whose columns are named for them."
    )
