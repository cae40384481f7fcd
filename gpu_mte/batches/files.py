"""Parquet files and folders, for the command line. An output appears whole or not at all."""

import re
import shutil
import tempfile
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

_MOST_WRITERS = 4


def open_parquet(path: Path, needed: Collection[Hashable] = ()) -> ds.Dataset:
    """A file, or a folder's files in order of name, with part.2 before part.10. Folders like `day=1` give columns."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a Parquet file or folder.")
    format = ds.ParquetFileFormat(pre_buffer=False)  # Arrow would otherwise keep all that it has read of a file.
    dataset = ds.dataset(path, format=format, partitioning="hive")
    files = sorted(dataset.get_fragments(), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.path))
    if not files:
        raise FileNotFoundError(f"{path} holds no files. Give a Parquet file or folder.")
    stored = pa.unify_schemas([file.physical_schema for file in files], promote_options="permissive")
    for file, name in product(files, stored.names):
        if name in needed and name not in file.physical_schema.names:
            raise ValueError(
                f"{file.path} lacks the column {name!r}, which other files have. Add it, or move the file."
            )
    schema = pa.unify_schemas([dataset.schema, stored], promote_options="permissive")
    return ds.FileSystemDataset(files, schema, format, dataset.filesystem)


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
