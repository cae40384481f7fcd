"""A stand-in for the `cudf` module, with the behaviour in which cuDF differs from pandas.

Groups come back shuffled, NaN is not null, integers keep their nulls, and nothing reaches the host unasked.
A column is an Arrow array on the host, and labels and grouping are pandas'. The arrays that go in and out are the real
CuPy's.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tests.doubles.signatures import like, like_class
from tests.emulator import ledger

__version__ = "26.10.2"

CategoricalDtype = pd.CategoricalDtype

options = {"spill": False}
get_option = like("cudf.get_option")(lambda name: options[name])

_shuffler = np.random.default_rng(0)
_views = {}
"""For the id of each column whose `values` were taken: the column, those values on the host, and on the device."""


@contextmanager
def read_only_views():
    """Fails if anything was written to a column's `values`, which in cuDF would change the user's column."""
    try:
        yield
        for _, numbers, on_device in _views.values():
            np.testing.assert_array_equal(_to_host(on_device), numbers, "A cuDF column was overwritten.")
    finally:
        _views.clear()


def _to_host(array):
    """cuDF would read the array where it is, so this copy is not counted."""
    with ledger.paused():
        return cupy.asnumpy(array)


def _to_column(data, dtype=None, nan_as_null=True):
    """Any accepted input as an Arrow array, and the dtype that cuDF reports for it."""
    if isinstance(data, _OneColumn):
        if dtype is None:
            return data._column, data._dtype
        data = data._to_pandas()
    if isinstance(data, cupy.ndarray):
        data = _to_host(data)
    if dtype is not None:
        data = pd.Series(data, dtype=dtype)
    column = data if isinstance(data, pa.Array) else pa.array(data, from_pandas=bool(nan_as_null))
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_null(column.type) or pa.types.is_string(column.type):
        column = column.cast(pa.large_string())
    if column.type in (pa.binary(), pa.large_binary(), pa.float16()):
        raise NotImplementedError(f"cuDF has no {column.type} columns")
    declared = getattr(data, "dtype", None)
    return column, declared if pd.api.types.is_extension_array_dtype(declared) else _dtype_of(column)


def _dtype_of(column):
    type = column.type
    if pa.types.is_large_string(type):
        return np.dtype(object)
    if pa.types.is_dictionary(type):
        return CategoricalDtype(column.dictionary.to_pandas())
    if pa.types.is_decimal(type) or pa.types.is_nested(type) or pa.types.is_date(type):
        return pd.ArrowDtype(type)
    return pd.api.types.pandas_dtype(type.to_pandas_dtype())


class _OnDevice:
    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a host NumPy array via __array__ is not allowed.")

    def __iter__(self):
        raise TypeError(f"{type(self).__name__} object is not iterable.")

    def __bool__(self):
        raise ValueError(f"The truth value of a {type(self).__name__} is ambiguous.")

    def __reduce__(self):
        raise RuntimeError("A pickle of a cuDF object would not open without a GPU.")


class _OneColumn(_OnDevice):
    def __len__(self):
        return len(self._column)

    @property
    def ndim(self):
        return 1

    @property
    def shape(self):
        return (len(self),)

    @property
    def dtype(self):
        return self._dtype

    @property
    def name(self):
        return self._name

    @property
    def values(self):
        if id(self._column) not in _views:
            numbers = self._numbers()
            _views[id(self._column)] = self._column, numbers, cupy.asarray(numbers)
        return _views[id(self._column)][-1].view()

    def _numbers(self):
        if self._dtype.kind not in "biuf" or not len(self):
            raise TypeError(f"No CuPy array for {len(self)} rows of {self._dtype}")
        if self._column.null_count and (self._dtype.kind == "b" or not isinstance(self._dtype, np.dtype)):
            raise ValueError("Column must have no nulls")
        return self._column.to_numpy(zero_copy_only=False)  # Like cuDF, floats where there are nulls.

    def to_cupy(self):
        return self.values

    def to_arrow(self):
        ledger.note_copy(len(self))
        type = self._column.type
        if pa.types.is_timestamp(type):
            return self._column.cast(pa.timestamp(type.unit))  # Only the dtype knows the zone.
        return self._column.cast(pa.string()) if pa.types.is_large_string(type) else self._column

    def to_numpy(self):
        return self.to_pandas().to_numpy()

    def to_pandas(self):
        ledger.note_copy(len(self))
        return self._to_pandas()

    def _to_pandas(self):
        declared = {self._column.type: self._dtype} if hasattr(self._dtype, "__from_arrow__") else {}
        return self._column.to_pandas(types_mapper=declared.get).rename(self._name)


@like_class("cudf.Index")
class Index(_OneColumn):
    def __init__(self, data=None, dtype=None, name=None):
        self._column, self._dtype = _to_column(data, dtype)
        self._name = getattr(data, "name", None) if name is None else name
        if pa.types.is_decimal(self._column.type):
            raise NotImplementedError("Unsupported column type passed to create an Index: decimal")

    def get_indexer(self, target):
        ledger.note_wait(2)
        known, wanted = self._column, target._column
        if isinstance(known, pa.ExtensionArray):
            known, wanted = (pa.array(map(str, part.to_pylist())) for part in (known, wanted))
        if len(known.unique()) < len(known):
            raise ValueError("Cannot get index for a non-unique Index.")
        if target.dtype != self.dtype:  # cuDF reconciles the two in ways that can silently match nothing.
            return cupy.full(len(target), -1)
        return cupy.asarray(pc.index_in(wanted, known).fill_null(-1).to_numpy().astype("int64"))

    def _to_pandas(self):
        return pd.Index(super()._to_pandas())


@like_class("cudf.Series")
class Series(_OneColumn):
    def __init__(self, data=None, index=None, dtype=None, name=None, nan_as_null=True):
        self._column, self._dtype = _to_column(data, dtype, nan_as_null)
        self._name = getattr(data, "name", None) if name is None else name
        if index is None:
            index = data.index if isinstance(data, Series | pd.Series) else np.arange(len(self))
        self._index = Index(index)

    @classmethod
    def from_arrow(cls, array):
        return cls(array)

    @property
    def index(self):
        return self._index

    @property
    def null_count(self):
        return self._column.null_count

    @property
    def cat(self):
        return _Categories(self)

    @property
    def iloc(self):
        return _Indexer(self._at)

    def astype(self, dtype):
        if self._dtype.kind in "Mm" and dtype == "int64":
            return Series(self._column.cast(pa.int64()), self._index, name=self._name)
        if _is_string_dtype(self._dtype) and dtype != "category" and _is_string_dtype(dtype):
            return self._with(self._column, dtype=pd.api.types.pandas_dtype(dtype))
        if pa.types.is_decimal(self._column.type) and dtype in ("str", "string"):
            return Series(self._column.cast(pa.large_string()), self._index, name=self._name)
        return Series(self, dtype=dtype)

    def copy(self):
        return self._with(self._column.take(np.arange(len(self))))

    def to_pylibcudf(self):
        """For text only, which cuDF keeps with 32-bit offsets until it outgrows them."""
        text = pa.concat_arrays([pa.array(["before the slice"]), self._column.cast(pa.string())])
        _, offsets, data = text.buffers()
        return _Column(data, 1, "STRING", _Column(offsets, 0, "INT32")), {}

    def drop_duplicates(self, ignore_index=False):
        ledger.note_wait()
        firsts = {repr(value): row for row, value in reversed(list(enumerate(self._column.to_pylist())))}
        distinct = self._rows(np.array(sorted(firsts.values())))
        return distinct.reset_index(drop=True) if ignore_index else distinct

    def dropna(self):
        return self._rows(np.flatnonzero(~self.isna()._numbers()))

    def fillna(self, value):
        filler = pa.scalar(value).cast(self._column.type)
        return self._with(pc.if_else(self.isna()._column, filler, self._column))

    def isna(self):
        return Series(self._column.is_null(nan_is_null=True), self._index)

    def reset_index(self, drop=False):
        if not drop:
            raise NotImplementedError
        return self._with(self._column, np.arange(len(self)))

    def take(self, indices):
        return self._rows(_to_host(indices))

    def to_frame(self, name=None):
        return DataFrame({name: self})

    def _at(self, position):
        if isinstance(position, slice):
            return self._rows(np.arange(len(self))[position])
        ledger.note_copy(1)
        return self._column[position].as_py()

    def _rows(self, positions):
        return self._with(self._column.take(positions), self._index._column.take(positions))

    def _with(self, column, index=None, dtype=None):
        series = Series(column, self._index if index is None else index, name=self._name)
        series._dtype = self._dtype if dtype is None else dtype
        return series

    def _to_pandas(self):
        return super()._to_pandas().set_axis(self._index._to_pandas())


@like_class("cudf.DataFrame")
class DataFrame(_OnDevice):
    def __init__(self, data=None, index=None, nan_as_null=True):
        columns = {name: Series(values, nan_as_null=nan_as_null) for name, values in data.items()}
        labels = [values.index for values in data.values() if isinstance(values, Series | pd.Series)]
        labels = [Index(own) for own in labels]
        if any(not own._column.equals(labels[0]._column) for own in labels):
            raise NotImplementedError("cuDF would align these by label.")
        (n_rows,) = {len(column) for column in columns.values()} or {0}
        self._columns, self._index = columns, labels[0] if labels else Index(np.arange(n_rows))
        if index is not None:
            if labels:
                raise NotImplementedError("cuDF would align these by label.")
            self.index = index

    def __len__(self):
        return len(self._index)

    def __getitem__(self, name):
        if isinstance(name, list):
            return DataFrame({one: self[one] for one in name})
        return Series(self._columns[name], self._index, name=name)

    @property
    def ndim(self):
        return 2

    @property
    def shape(self):
        return len(self), len(self._columns)

    @property
    def columns(self):
        return pd.Index(list(self._columns))

    @property
    def index(self):
        return self._index

    @index.setter
    def index(self, labels):
        if self._columns and len(labels) != len(self):
            raise ValueError("Length mismatch")
        self._index = Index(labels)

    @property
    def iloc(self):
        return _Indexer(self._at)

    def copy(self):
        return DataFrame({name: self[name].copy() for name in self._columns})

    def groupby(self, by):
        return _GroupBy(self, by)

    def take(self, indices):
        return DataFrame({name: self[name].take(indices) for name in self._columns})

    def to_cupy(self):
        return cupy.asarray(np.stack([column._numbers() for column in self._columns.values()]).T)

    def to_numpy(self):
        return self.to_pandas().to_numpy()

    def to_pandas(self):
        return pd.DataFrame({name: self[name].to_pandas() for name in self._columns})

    def _at(self, position):
        rows, column = position
        if rows != slice(None):
            raise NotImplementedError
        return self[list(self._columns)[column]]


@like_class("pylibcudf.Column")
class _Column:
    def __new__(cls, buffer, offset, type_name, *children):
        column = super().__new__(cls)
        column._buffer, column._offset, column._type_name, column._children = buffer, offset, type_name, children
        return column

    def data(self):
        return cupy.asarray(np.frombuffer(self._buffer, "uint8"))

    def offset(self):
        return self._offset

    def child(self, index):
        return self._children[index]

    def type(self):
        return SimpleNamespace(id=lambda: SimpleNamespace(name=self._type_name))


class _Indexer:
    def __init__(self, select):
        self._select = select

    def __getitem__(self, position):
        return self._select(position)


@like_class("cudf.core.accessors.categorical.CategoricalAccessor")
class _Categories:
    def __init__(self, parent):
        self._parent = parent

    @property
    def categories(self):
        return Index(self._parent.dtype.categories)

    @property
    def codes(self):
        """A missing row's code is null, where pandas has -1."""
        return Series(self._parent._column.indices, self._parent.index)


@like_class("cudf.core.groupby.groupby.DataFrameGroupBy")
class _GroupBy:
    def __init__(self, obj, by):
        self._frame, self._key = obj, by

    def agg(self, func):
        ledger.note_wait()
        frame = pd.DataFrame({name: self._frame[name]._numbers() for name in [self._key, *func]})
        if frame.isna().any(axis=None) or any(frame[name].dtype != float for name in func if func[name] == "sum"):
            raise NotImplementedError("cuDF would spread a NaN, and sums in the column's own precision.")
        result = frame.sample(frac=1, random_state=_shuffler).groupby(self._key, sort=False).agg(func)
        return from_pandas(result)


@like("cudf.from_pandas")
def from_pandas(obj, nan_as_null=True):
    if isinstance(obj, pd.DataFrame):
        return DataFrame({name: obj[name] for name in obj}, nan_as_null=nan_as_null)
    return Index(obj) if isinstance(obj, pd.Index) else Series(obj, nan_as_null=nan_as_null)


def _is_string_dtype(obj):
    return pd.api.types.is_string_dtype(obj)


api = SimpleNamespace(types=SimpleNamespace(is_string_dtype=like("cudf.api.types.is_string_dtype")(_is_string_dtype)))
