"""`TargetEncoder`'s methods for other runtimes. Each imports its library only when it is called."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu_mte.base import BaseEncoder
from gpu_mte.runtimes import require_extra

if TYPE_CHECKING:
    from gpu_mte.runtimes.sql import SqlExport


class Exports(BaseEncoder):
    def to_sql(
        self, table: str | Sequence[str], dialect: str = "duckdb", *, keep: Any = None, prefix: str = "mte"
    ) -> "SqlExport":
        """A query that gives what `transform` gives for a table's rows, with NULL for NaN, and the tables it joins.

        Under `Expanding(time=...)` it encodes each row as of its own time, or as of `as_of_` if that is later.

        Parameters
        ----------
        table : str or tuple of str
            The name of a table or view, or its parts, as in `("analytics", "events")`. Text is one name, dots and all.
        dialect : "duckdb", "sqlite" or "postgres", default "duckdb"
        keep : list of str, optional
            Columns to put before the features. SQL gives rows in any order, so keep an id. None follows `remainder`.
        prefix : str, default "mte"
            What the names of the encoder's tables begin with.

        Returns
        -------
        An object with `query`, the SQL text; `tables`, a dict from name to Arrow table; `columns`, the names of the
        query's columns; and `load(connection)`, which creates the tables.
        """
        require_extra("sql", "sqlglot")
        from gpu_mte.runtimes.sql import to_sql

        return to_sql(self._fitted, table, dialect, keep, prefix)

    def to_onnx(self, *, missing: Mapping[Any, Any] | None = None, features_only: bool = False) -> Any:
        """An ONNX `ModelProto` with an input of shape (rows, 1) for each column, named for it, and one output matrix.

        Text is a string input, integers and booleans are int64, and floats are double. For a missing value pass ""
        in text, -2**63 in integers and NaN in floats. The model's metadata lists these, and the output's columns.

        Parameters
        ----------
        missing : dict from column to value, optional
            Another text or integer to stand for missing.
        features_only : bool, default False
            Leave out the columns that `remainder` would put beside the features.
        """
        require_extra("onnx", "onnx")
        from gpu_mte.runtimes.onnx.model import to_onnx

        return to_onnx(self._fitted, missing or {}, features_only)

    # skl2onnx looks for the next three on any step of a pipeline, so there is nothing to register.

    def onnx_parser(self) -> Any:
        from gpu_mte.runtimes.onnx.pipeline import parse

        return partial(parse, self._fitted)

    def onnx_shape_calculator(self) -> Any:
        return lambda operator: None  # The parser has given the shape.

    def onnx_converter(self) -> Any:
        from gpu_mte.runtimes.onnx.pipeline import convert

        return partial(convert, self._fitted)
