"""The training arguments, each of which is either a column of its own or the name of one in X."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_mte.arrays import is_instance
from gpu_mte.data.column import Column
from gpu_mte.data.frames import Frame, read_frame
from gpu_mte.data.numbers import require_length
from gpu_mte.data.read import read_column
from gpu_mte.errors import DataWarning, warn


class TargetNames(list[Hashable]):
    """A list that names columns if X has them, even where it is as long as a small batch."""


@dataclass(frozen=True)
class Inputs:
    source: Any
    """X as it was passed."""
    frame: Frame
    side_columns: tuple[Hashable, ...]
    targets: list[Column]
    has_target_names: bool
    sample_weight: Column | None = None
    groups: Column | None = None
    fold_ids: Column | None = None
    time: Column | None = None


def read_inputs(X: Any, y: Any, **extras: Any) -> Inputs:
    """`extras` are `sample_weight`, `groups`, `fold_ids` and `time`."""
    frame = read_frame(X)
    if y is None:
        raise ValueError("TargetEncoder requires y to be passed, but the target y is None.")
    side_columns = list(_target_names(y, frame))
    targets, has_names = ([frame.column(name) for name in side_columns], True) if side_columns else _read_targets(y)
    columns = {}
    for argument, value in extras.items():
        if is_name(value):
            side_columns.append(value)
            columns[argument] = frame.column(value)
        elif value is not None:
            columns[argument] = read_column(value, argument)
    for column in [*targets, *columns.values()]:
        require_length(column, frame.n_rows)
    return Inputs(X, frame, tuple(dict.fromkeys(side_columns)), targets, has_names, **columns)


def is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer)


def settle_names(y: Any, known: Collection[Hashable]) -> Any:
    """`y` as `TargetNames` if it lists only these names."""
    is_short = isinstance(y, list | tuple) and 0 < len(y) <= len(known)
    return TargetNames(y) if is_short and all(isinstance(name, str) and name in known for name in y) else y


def warn_if_target_is_a_feature(inputs: Inputs, features: tuple[Hashable, ...]) -> None:
    for target in inputs.targets if inputs.has_target_names else ():
        if isinstance(target.name, str) and target.name in features:
            warn(
                f"X has a column {target.name!r}, named like the target. If it is the target, using it leaks: "
                f"pass y={target.name!r}, or drop it from X.",
                DataWarning,
            )


def _target_names(y: Any, frame: Frame) -> list[Hashable]:
    if is_name(y):
        return [y]
    if isinstance(y, TargetNames) and all(name in frame for name in y):
        return y
    if isinstance(y, tuple) and len(y) != frame.n_rows and y in frame.names:
        return [y]
    if not isinstance(y, list | tuple) or not 0 < len(y) < len(frame.names):
        return []
    if not all(isinstance(name, str) for name in y) or len(set(y)) < len(y):
        return []
    if len(y) != frame.n_rows:
        return list(y) if any(name in frame for name in y) else []
    if all(name in frame for name in y):
        raise ValueError(f"y={y!r} could be column names or one label per row. Pass X[{y!r}], or an array of labels.")
    return []


def _read_targets(y: Any) -> tuple[list[Column], bool]:
    """The columns, and whether their names are the user's."""
    if is_instance(y, "pandas", "Categorical"):  # As a table it would become plain objects.
        return [read_column(y, "y")], False
    table = read_frame(y)
    if not table.names:
        raise ValueError("y has no columns. Pass one target value for each row.")
    if table.has_names:
        return [table.column(name) for name in table.names], True
    names = ["y"] if len(table.names) == 1 else [f"y{position}" for position in table.names]
    return [read_column(table.native_column(position), name) for position, name in enumerate(names)], False
