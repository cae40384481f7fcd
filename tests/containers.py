"""One table in each kind of container."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def _chunked(columns):
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, 1), table.slice(1)])


CONTAINERS = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": lambda columns: pd.DataFrame({name: pd.array(values) for name, values in columns.items()}),
    "pandas categorical": lambda columns: pd.DataFrame(columns, dtype=object).astype("category"),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": _chunked,
    "numpy": lambda columns: np.array(list(columns.values()), dtype=object).T,
    "list": lambda columns: [list(row) for row in zip(*columns.values(), strict=True)],
}


def values(output):
    """Any output as a 2-D NumPy array."""
    if isinstance(output, pl.LazyFrame):
        output = output.collect()
    if isinstance(output, pa.Table | pa.RecordBatch):
        output = output.to_pandas()
    return output if isinstance(output, np.ndarray) else output.to_numpy()


def column(output):
    """An output of one column as a 1-D array."""
    (only,) = values(output).T
    return only
