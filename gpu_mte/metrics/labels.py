"""Class labels. A set of them is a sorted `Vocabulary` on the host, and a class is a position in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, is_array, to_host
from gpu_mte.backends import FIRST, HOST, Backend
from gpu_mte.data.column import DECIMAL, EMPTY, FLOAT, INTEGER, Column
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary, convert

NO_LABELS = Vocabulary(EMPTY, np.empty(0, dtype=np.int64))
ABSENT = -1
"""The position of a label that is not in the set."""
Coded = tuple[Vocabulary, list[Array]]
"""A set of labels, and for each of several columns the positions of its values in the set."""


def require_complete(column: Column) -> Column:
    if column.missing is not None:
        raise ValueError(
            f"{column.name} has {int(column.missing.sum()):,} missing labels (None, NaN or NA). "
            "Drop those rows, or give them a class of their own."
        )
    return column


def require_comparable(a: Any, b: Any, a_name: Any, b_name: Any) -> None:
    """`a` and `b` are columns or vocabularies."""
    if a.type.kind != b.type.kind and EMPTY not in (a.type, b.type):
        raise ValueError(
            f"Mix of label input types: {a.type} in {a_name} and {b.type} in {b_name}, which never match. "
            "Convert them to one kind."
        )


def read_labels(labels: Any, name: str = "labels") -> Column | None:
    """A user's list of labels, in its own order, on the host."""
    if labels is None:
        return None
    if isinstance(labels, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order. Pass sorted({name}).")
    column = require_complete(read_column(labels, name)).decoded()
    if not len(column):
        raise ValueError(f"'{name}' should contain at least one label.")
    values = to_host(column.values)
    return Column(name, column.type, values.copy() if is_array(values) else values)


def sort_labels(listed: Column) -> tuple[Vocabulary, Array]:
    """The set of the listed labels, which must differ, and the position of each in it."""
    labels, (positions,) = code_columns([listed], HOST)
    if len(labels) < len(listed):
        raise ValueError(f"{listed.name} has repeated entries. List each label once.")
    return labels, positions


def positions_of(listed: Column, labels: Vocabulary) -> Array:
    """Where each listed label stands in `labels`, or `ABSENT`."""
    require_comparable(listed, labels, listed.name, "the data")
    return np.maximum(labels.find(listed, HOST) - FIRST, ABSENT)


def position_of(label: Any, labels: Vocabulary) -> int:
    """As `positions_of`, but a label of another kind is merely absent."""
    # A list is read through Arrow, whose first use costs more than a call on 100,000 rows.
    listed = np.array([label]) if isinstance(label, int | float | np.number | np.bool_) else [label]
    column = read_column(listed, "pos_label")
    return int(positions_of(column, labels)[0]) if column.type.kind == labels.type.kind else ABSENT


def pick(per_class: Array, positions: Array) -> Array:
    """The entries at `positions` on the last axis, with 0 for `ABSENT`."""
    return per_class.take(positions, axis=-1) * (positions != ABSENT)


def code_columns(columns: Sequence[Column], backend: Backend, are_classes: bool = True) -> Coded:
    """The labels of all columns, and each row's position in them as int32, where the backend computes."""
    learned = [Vocabulary.learn(column, backend) for column in columns]
    for column, (vocabulary, _) in zip(columns, learned, strict=True):
        if are_classes and not _is_whole(vocabulary):
            raise ValueError(
                f"{column.name} holds continuous or infinite values, and classification metrics need classes. "
                "Pass predicted labels rather than probabilities, or bin the values."
            )
    labels, moves = join_labels([vocabulary for vocabulary, _ in learned], backend)
    codes = []
    for move in moves:  # Popping frees each column's first codes before the next are made.
        table = np.concatenate([np.zeros(FIRST, dtype=np.int32), move])
        codes.append(backend.take(backend.asarray(table), learned.pop(0)[1]))
    return labels, codes


def join_labels(parts: Sequence[Vocabulary], backend: Backend = HOST) -> Coded:
    """The sorted union, and for each part the new positions of its values, on the host."""
    if all(part.type == parts[0].type and is_array(part.values) for part in parts):
        # Asking for the index makes the sort a stable one, which merges sorted parts in linear time.
        joined = np.concatenate([to_host(part.values) for part in parts])
        values, _, moves = np.unique(joined, return_index=True, return_inverse=True)
        ends = np.cumsum([len(part) for part in parts])
        return Vocabulary(parts[0].type, values), np.split(moves.astype(np.int32), ends[:-1])
    union, tables = parts[0], [backend.xp.arange(parts[0].size, dtype="int32")]
    for part in parts[1:]:
        require_comparable(union, part, "some rows", "others")
        union, old, new = union.union(part, "labels", backend)
        tables = [*(old.take(table) for table in tables), new]
    labels, ranks = union.sorted()
    if labels.type == INTEGER and any(part.type == FLOAT for part in parts):
        # As in scikit-learn, whose reports call the class "1.0" when either column holds floats.
        floats, exact = convert(labels.values, INTEGER, FLOAT)
        labels = Vocabulary(FLOAT, floats) if exact.all() else labels
    return labels, [ranks.take(to_host(table)[FIRST:] - FIRST) for table in tables]


def _is_whole(vocabulary: Vocabulary) -> bool:
    values = vocabulary.values
    if vocabulary.type == DECIMAL:
        return all(number.is_finite() and number == int(number) for number in vocabulary.to_numpy())
    return vocabulary.type != FLOAT or bool(((values.round() == values) & (abs(values) < np.inf)).all())
