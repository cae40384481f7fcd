"""A user's table as the keys, other features and target of a study, on the host."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.model_selection import KFold, StratifiedKFold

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


@dataclass(frozen=True)
class StudyData:
    keys: Any
    """A pandas frame."""
    others: Array
    other_names: list[str]
    y: Array
    """Amounts, or class numbers."""
    target_type: str
    n_classes: int
    has_target: Array
    """For each of the user's rows, whether it is among these."""

    @classmethod
    def read(cls, X: Any, y: Any, columns: Any, target_type: str) -> "StudyData":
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
