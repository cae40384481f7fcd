"""cuDF containers in and out, with their rows left on the device."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import cudf
import cupy
import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends.cudf_backend import positions_in, require_blocking_stream
from gpu_mte.data.column import TEXT, Column, ValueType, array_column, categorical_column, read_array, read_arrow


def read_cudf(data: Any, name: Hashable) -> Column:
    """Read a cuDF Series or Index. Numbers without nulls are not copied."""
    require_blocking_stream()
    series = cudf.Series(data).reset_index(drop=True)
    dtype = series.dtype
    if series.null_count == len(series):
        return read_array(cupy.full(len(series), np.nan), name)
    if isinstance(dtype, cudf.CategoricalDtype):
        codes, missing = _filled(series.cat.codes)
        gaps = cupy.zeros(len(codes), dtype=bool) if missing is None else missing
        return categorical_column(read_cudf(series.cat.categories, name), codes, gaps)
    if dtype.kind in "biuf":
        values, missing = _filled(series)
        return read_array(values, name, missing)
    if (type := _time_type(dtype)) is not None:
        return array_column(name, type, *_filled(series.astype("int64")))
    missing = _missing(series)
    first = 0 if missing is None else int(missing.argmin())
    if cudf.api.types.is_string_dtype(dtype):
        return Column(name, TEXT, series if missing is None else series.fillna(series.iloc[first]), missing)
    sample = series.iloc[first : first + 1].to_arrow()
    read_arrow(sample, name)  # Refuses lists and structs by name.
    return _read_through_distinct(series, name, pa.types.is_decimal(sample.type))


def build_cudf(block: Array, names: Sequence[Hashable], frame: Any, kept: Sequence[int]) -> Any:
    """The rows of `block` as columns `names`, then the columns of `frame` at `kept`, with its index."""
    require_blocking_stream()
    columns = dict(zip(names, cupy.asarray(block), strict=True))
    for position in kept:
        columns[frame.columns[position]] = frame.iloc[:, position].reset_index(drop=True).copy()
    built = cudf.DataFrame(columns, nan_as_null=False)
    if cudf.get_option("spill"):
        built = built.copy()  # cuDF cannot spill memory that belongs to CuPy.
    built.index = frame.index
    return built


def _missing(series: Any) -> Array | None:
    return series.isna().values if series.null_count else None


def _filled(series: Any) -> tuple[Array, Array | None]:
    """Numbers with zeros for nulls, and where those are. cuDF itself would turn integers into floats."""
    missing = _missing(series)  # In floats, this and `fillna` both take in NaN too.
    if missing is not None:
        series = series.fillna(False if series.dtype.kind == "b" else 0)
    # cuDF can never again spill a buffer whose address was taken, so then that of a copy is.
    return (series.copy() if cudf.get_option("spill") else series).values, missing


def _time_type(dtype: Any) -> ValueType | None:
    """The type of a column that is stored as int64 counts of a unit, else None."""
    if dtype.kind not in "Mm":
        return None
    source = getattr(dtype, "pyarrow_dtype", dtype)
    unit = np.datetime_data(source)[0] if isinstance(source, np.dtype) else getattr(source, "unit", None)
    if unit is None:
        return None
    zone = pa.timestamp(unit, getattr(source, "tz", None)).tz
    return ValueType("datetime" if dtype.kind == "M" else "duration", unit, zone or "")


def _read_through_distinct(series: Any, name: Hashable, is_decimal: bool) -> Column:
    """For types that only the host can spell, such as decimals and intervals."""
    distinct = series.drop_duplicates(ignore_index=True).dropna()
    if len(distinct) == len(series):  # As the categories of a categorical always are.
        return read_arrow(series.to_arrow(), name)
    # An Index cannot hold decimals. Within one column, equal ones are spelt alike.
    # Under cudf.pandas a decimal cannot be cast to objects, which "str" may stand for.
    known, rows = (distinct.astype("string"), series.astype("string")) if is_decimal else (distinct, series)
    positions = positions_in(cudf.Index(known), rows)
    column = categorical_column(read_arrow(distinct.to_arrow(), name), positions, positions < 0)
    upload = cudf.Series.from_arrow if isinstance(column.values, pa.Array) else cupy.asarray
    # Left as a categorical, a decimal target would be taken for classes.
    return replace(column, values=upload(column.values)).decoded()
