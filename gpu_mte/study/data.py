"""A user's table as the keys, other features and target of a study, on the host."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.data.column import FLOAT, Column, to_arrow
from gpu_mte.data.frames import table_in
from gpu_mte.data.numbers import as_floats
from gpu_mte.encoding.encoder import TargetEncoder
from gpu_mte.encoding.inputs import read_inputs, warn_if_target_is_a_feature
from gpu_mte.encoding.schema import build_schema
from gpu_mte.encoding.settings import check_parameters
from gpu_mte.encoding.targets import read_targets


@dataclass(frozen=True)
class StudyData:
    keys: Any
    """A pandas frame."""
    others: Array
    y: Array
    """Amounts, or class numbers."""
    target_type: str
    n_classes: int
    rows: Array
    """The positions in the user's X of these rows, which are those with a target."""

    @classmethod
    def read(cls, X: Any, y: Any, columns: Any, target_type: str) -> "StudyData":
        inputs, backend = read_inputs(X, y), NumpyBackend()
        if len(inputs.targets) > 1:
            raise ValueError(f"compare_encodings takes one target, got {len(inputs.targets)}. Call it once for each.")
        settings, _ = check_parameters(TargetEncoder(target_type=target_type).get_params())
        (target,) = read_targets(inputs.targets, None, settings, backend, ())
        spec, weights = target.spec, target.response.weights
        rows = np.arange(inputs.frame.n_rows) if weights is None else np.flatnonzero(weights)
        y = (target.response.values + spec.shift if target.strata is None else target.strata)[rows]
        if len(np.unique(y)) < 2:
            raise ValueError("The target has fewer than two values, so there is nothing to compare. Pass more rows.")

        schema = build_schema(inputs.frame, columns, None, "passthrough", inputs.side_columns)
        warn_if_target_is_a_feature(inputs, schema.columns + schema.kept)
        read: dict[Hashable, Column] = {
            name: inputs.frame.column(name).decoded() for name in (*schema.columns, *schema.kept)
        }
        names = list(schema.columns)
        if columns is None:
            names = [name for name in names if read[name].type != FLOAT] or names
        keys = {schema.labels[name]: _with_gaps(read.pop(name), rows) for name in names}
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
        return cls(table_in("pandas", pa.table(keys)), others, y, spec.type, len(spec.classes or ()), rows)


def _with_gaps(column: Column, rows: Array) -> Any:
    mask = None if column.missing is None else to_host(column.missing)[rows]
    return to_arrow(column.type, column.values).take(pa.array(rows, mask=mask))
