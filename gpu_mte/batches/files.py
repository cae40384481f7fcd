"""Parquet files and folders, for the command line. An output appears whole or not at all."""

import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

_MOST_WRITERS = 4


def open_parquet(path: Path) -> ds.Dataset:
    """A file, or a folder's files in order of name. Folders named like `day=1` give columns."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a Parquet file or folder.")
    # Arrow would otherwise keep all that it has read of a file, and take the first file's columns for those of all.
    format = ds.ParquetFileFormat(pre_buffer=False)
    dataset = ds.dataset(path, format=format, partitioning="hive")
    if not dataset.files:
        raise FileNotFoundError(f"{path} holds no files. Give a Parquet file or folder.")
    schemas = [dataset.schema, *(file.physical_schema for file in dataset.get_fragments())]
    return ds.dataset(path, pa.unify_schemas(schemas, promote_options="permissive"), format, partitioning="hive")


def require_apart(written: Path, *others: Path) -> None:
    for other in others:
        if written.resolve().is_relative_to(other.resolve()) or other.resolve().is_relative_to(written.resolve()):
            raise ValueError(f"Writing {written} would change {other}. Choose a path outside it.")
    if not written.resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {written}: its folder does not exist. Create it first.")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden path beside `path`, which is moved there if the block ends without an error."""
    if path.exists() and (not path.is_dir() or _is_file_name(path) or any(path.iterdir())):
        raise FileExistsError(f"{path} exists already. Remove it, or choose another output.")
    folder = Path(tempfile.mkdtemp(prefix=".gpu_mte-", suffix=".unfinished", dir=path.resolve().parent))
    try:
        yield folder / f"draft{path.suffix}"
        (folder / f"draft{path.suffix}").rename(path.resolve())
    finally:
        shutil.rmtree(folder)


def write_parquet(chunks: Iterable[pa.Table | pa.RecordBatch], schema: pa.Schema, path: Path) -> None:
    """One file if `path` ends in .parquet. Otherwise a folder with a file for each chunk, written side by side."""
    # Arrow tries a dictionary for every column. Giving up on large ones early halves the time to write.
    options = {"dictionary_pagesize_limit": 2**17}
    if _is_file_name(path):
        with pq.ParquetWriter(path, schema, **options) as file:
            _in_threads(((file.write, chunk) for chunk in chunks), 1)
        return
    path.mkdir()
    write = partial(pq.write_table, **options)
    pq.write_table(schema.empty_table(), path / _part(0))  # Stays only if there are no rows.
    calls = ((write, pa.table(chunk), path / _part(number)) for number, chunk in enumerate(chunks))
    _in_threads(calls, min(pa.cpu_count(), _MOST_WRITERS))


def _is_file_name(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _part(number: int) -> str:
    return f"part-{number:06}.parquet"


def _in_threads(calls: Iterable[tuple[Any, ...]], n_threads: int) -> None:
    """`ThreadPoolExecutor.map` would take all chunks at once, and hold them in memory."""
    pending = deque[Future[None]]()
    with ThreadPoolExecutor(n_threads) as pool:
        for call in calls:
            if len(pending) == n_threads:
                pending.popleft().result()
            pending.append(pool.submit(*call))
        for future in pending:
            future.result()
