"""A header, then one Arrow IPC file of named arrays with JSON in its metadata."""

import hashlib
import io
import json
import os
import secrets
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from gpu_mte.errors import FileFormatError

MAGIC = b"GPU_MTE\0"
VERSION = 2

_HEADER = struct.Struct("<8sQQ32s")  # Magic, version, the payload's length, its SHA-256.


def write_container(path: str | os.PathLike[str], header: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> None:
    pieces = container_pieces(header, arrays)
    with replacing(path) as file:
        file.writelines(pieces)


def container_pieces(header: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> list[Any]:
    """The file's bytes, as buffers that follow one another."""
    # The arrays differ in length, so each is the single row of a list column.
    columns = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    table = pa.table(columns, metadata={"gpu_mte": json.dumps(header)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    payload = sink.getvalue()
    return [_HEADER.pack(MAGIC, VERSION, len(payload), hashlib.sha256(payload).digest()), payload]


class InMemory(io.BytesIO):
    """A file's bytes within a pickle."""

    def __str__(self) -> str:
        return "The stored encoder"


def read_container(path: str | os.PathLike[str] | InMemory) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    # With a buffer, the payload would be read and then copied whole.
    with path if isinstance(path, InMemory) else open(path, "rb", buffering=0) as file:
        start = file.read(_HEADER.size)
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise FileFormatError(f"{path} is not a gpu_mte file. load opens only what TargetEncoder.save wrote.")
        if len(start) < _HEADER.size:
            raise FileFormatError(f"{path} is cut short (truncated) within its header. Copy or save it again.")
        _, version, length, digest = _HEADER.unpack(start)
        if version > VERSION:
            raise FileFormatError(
                f"{path} has format version {version}, newer than the {VERSION} that this release reads. "
                "Upgrade gpu_mte."
            )
        payload = file.read()
    if len(payload) < length:
        raise FileFormatError(
            f"{path} is cut short (truncated): {len(payload):,} of {length:,} bytes are there. Copy or save it again."
        )
    if version < 1 or len(payload) > length or hashlib.sha256(payload).digest() != digest:
        raise FileFormatError(f"{path} was altered or is corrupt: its checksum does not match. Copy or save it again.")
    table = pa.ipc.open_file(payload).read_all()
    table.validate(full=True)
    arrays = {name: table[name].chunk(0).flatten() for name in table.column_names}
    return json.loads(table.schema.metadata[b"gpu_mte"]), arrays


_DRAFT = ".gpu_mte-{}.tmp"
_SECONDS_TO_LOCK = 60


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft to write to, which takes the place of `path` once it is complete and on the disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist. Create it first.")
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(_DRAFT.format(secrets.token_hex(8)))
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # Where there are no locks, nobody can take the draft for abandoned either.
                _lock(file, wait=True)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if target.is_file():
                draft.chmod(target.stat().st_mode)
            if sys.platform == "win32":
                file.close()  # Windows does not rename an open file. Elsewhere the lock must last until then.
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer locks its draft before the first byte, and the system frees that lock when the writer dies."""
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            status = draft.stat()
            if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
                with draft.open("r+b") as file:
                    _lock(file, wait=False)
                draft.unlink()


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":  # There, an open file cannot be removed.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
