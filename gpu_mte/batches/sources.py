"""Tables that are read a chunk at a time: Arrow datasets and streams, DuckDB relations and Polars plans."""

import sys
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from gpu_mte.arrays import Array, is_instance

CHUNK_ROWS = 2**20
_CHUNK_VALUES = 2**24
"""A wide table has fewer rows in a chunk."""


def is_plan(data: object) -> bool:
    return is_instance(data, "polars", "LazyFrame")


def _is_dataset(data: object) -> bool:
    return is_instance(data, "pyarrow.dataset", "Dataset")


def _is_relation(data: object) -> bool:
    return is_instance(data, "duckdb", "DuckDBPyRelation")


class Source:
    """Every pass cuts the rows at the same places, whichever columns it reads."""

    def __init__(self, data: Any, verbose: bool = False) -> None:
        self._data, self._verbose = data, verbose
        self._query: pa.RecordBatchReader | None = None
        self.can_reread = not isinstance(data, pa.RecordBatchReader)
        self.library = "polars" if is_plan(data) else "pyarrow"
        if is_plan(data):
            self.no_rows = sys.modules["polars"].DataFrame(schema=data.collect_schema()).to_arrow()
        else:
            reader = pa.RecordBatchReader.from_stream(data.limit(0)) if _is_relation(data) else data
            self.no_rows = reader.schema.empty_table()
        self.names: list[str] = self.no_rows.column_names
        # pandas stores an index that is no range as columns. They are neither keys nor part of a row's content.
        index = (self.no_rows.schema.pandas_metadata or {}).get("index_columns", ())
        self.index_columns = [name for name in index if isinstance(name, str)]
        self.chunk_rows = min(CHUNK_ROWS, _CHUNK_VALUES // max(1, len(self.names)))

    def chunks(self, columns: Collection[Hashable] | None = None, task: str = "Reading") -> Iterator[pa.Table]:
        """One pass. Columns that are not asked for are not read, and hold nulls, so that positions stay valid."""
        wanted = [name for name in self.names if columns is None or name in columns]
        total = self._data.count_rows() if self._verbose and _is_dataset(self._data) else None
        with tqdm(desc=task, total=total, unit=" rows", unit_scale=True, disable=not self._verbose) as progress:
            for chunk in _in_chunks(self._read(wanted), self.chunk_rows):
                arrays = [chunk[name] if name in wanted else pa.nulls(len(chunk)) for name in self.names]
                yield pa.table(arrays, self.names)
                progress.update(len(chunk))

    def count_rows(self) -> int:
        return int(self._data.count_rows()) if _is_dataset(self._data) else sum(map(len, self._read(self.names[:1])))

    def take(self, rows: Array, columns: Collection[Hashable] | None = None) -> pa.Table:
        """One pass for the rows with these rising numbers."""
        chunks = enumerate(self.chunks(columns, "Sampling"))
        numbers, positions = np.divmod(rows, self.chunk_rows)
        return pa.concat_tables([chunk.take(positions[numbers == number]) for number, chunk in chunks])

    def lazily(self, chunks: Callable[[], Iterator[pa.Table]], schema: pa.Schema) -> Any:
        """A `LazyFrame` for a Polars plan, and otherwise an Arrow stream. Nothing is read before that is."""
        if not is_plan(self._data):
            batches = (batch for chunk in chunks() for batch in chunk.combine_chunks().to_batches())
            return pa.RecordBatchReader.from_batches(schema, batches)
        import polars as pl
        from polars.io.plugins import register_io_source

        def scan(columns: list[str] | None, predicate: Any, n_rows: int | None, _: Any) -> Iterator[Any]:
            for chunk in chunks():
                frame = pl.DataFrame(chunk).cast(types).slice(0, n_rows)
                n_rows = None if n_rows is None else n_rows - len(frame)
                frame = frame if predicate is None else frame.filter(predicate)
                yield frame if columns is None else frame[columns]
                if n_rows == 0:
                    return

        # Arrow's types do not tell an Enum from a Categorical, so columns that pass through get theirs back.
        own, types = self._data.collect_schema(), dict(pl.DataFrame(schema.empty_table()).schema)
        types |= {
            field.name: own[field.name] for field in schema if field.name in own and pa.types.is_dictionary(field.type)
        }
        return register_io_source(scan, schema=types)

    def close(self) -> None:
        """Ends an unfinished pass over a relation, since a DuckDB connection runs one query at a time."""
        if self._query is not None:
            self._query.close()

    def _read(self, columns: list[str]) -> Iterator[pa.Table]:
        data = self._data
        if is_plan(data):
            selected = data.select(sys.modules["polars"].nth([self.names.index(name) for name in columns]))
            return (frame.to_arrow() for frame in selected.collect_batches(chunk_size=self.chunk_rows))
        if _is_dataset(data):
            data = _scan(data, columns)
        elif _is_relation(data):
            quoted = ('"' + name.replace('"', '""') + '"' for name in columns)
            self.close()
            data = self._query = pa.RecordBatchReader.from_stream(data.project(", ".join(quoted)))
        return (pa.Table.from_batches([batch]) for batch in data)


def checksum(chunk: pa.Table, columns: Collection[Hashable]) -> int:
    """Of every value of these columns and its position, however Arrow has laid them out."""
    total = len(chunk)
    for column in (chunk[name] for name in chunk.column_names if name in columns):
        type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        values = column.cast(_PLAIN_TYPES.get(type, type))
        parts = [values.is_null().cast("uint8"), values.drop_null()] if values.null_count else [values]
        for part in filter(len, parts):
            for buffer in filter(None, pa.concat_arrays(part.chunks).buffers()[1:]):
                total = zlib.crc32(buffer, total)
    return total


_PLAIN_TYPES = {pa.bool_(): pa.uint8(), pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def _scan(dataset: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """A row group at a time, since Arrow decodes a whole file ahead however slowly its batches are taken."""
    options = {"columns": columns, "use_threads": False, "batch_readahead": 0, "fragment_readahead": 0}
    try:
        files = dataset.get_fragments()
    except ValueError:  # A filtered dataset does not show its files.
        yield from dataset.to_batches(**options)
        return
    for file in files:
        pieces = [file]
        if hasattr(file, "split_by_row_group") and file.filesystem is not None:
            # A new fragment, since one keeps the footer that it has read, also after its file is rewritten.
            pieces = file.format.make_fragment(
                file.path, file.filesystem, file.partition_expression
            ).split_by_row_group()
        for piece in pieces:
            yield from piece.to_batches(schema=dataset.schema, **options)


def _in_chunks(tables: Iterator[pa.Table], n_rows: int) -> Iterator[pa.Table]:
    held, n_held = [], 0
    for table in tables:
        held.append(table)
        n_held += len(table)
        while n_held >= n_rows:
            joined = pa.concat_tables(held)
            yield joined.slice(0, n_rows)
            held, n_held = [joined.slice(n_rows)], n_held - n_rows
    if n_held:
        yield pa.concat_tables(held)
