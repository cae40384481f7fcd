"""The file's bytes: a header, then one Arrow IPC file of named arrays with JSON in its metadata."""

import hashlib
import io
import json
import os
import secrets
import shutil
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

import pyarrow as pa

from gpu_mte.errors import FileFormatError

MAGIC = b"GPU_MTE\0"
VERSION = 3

Destination = str | os.PathLike[str] | IO[bytes]
Source = Destination | bytes

_HEADER = struct.Struct("<8sQQ32s")  # Magic, version, the payload's length, its SHA-256.
_LONGEST_PATH = 1024
_DRAFT = ".gpu_mte-{}.tmp"
_SECONDS_TO_LOCK = 60


def write_container(file: Destination, header: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> None:
    if isinstance(file, io.TextIOBase) or not (isinstance(file, str | os.PathLike) or hasattr(file, "write")):
        raise TypeError(f"save takes a path or a file opened in binary mode ('wb'), got {type(file).__name__}.")
    # The arrays differ in length, so each is the single row of a list column.
    columns = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    table = pa.table(columns, metadata={"gpu_mte": json.dumps(header)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    payload = memoryview(sink.getvalue())
    with replacing(file) if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
        stream.write(_HEADER.pack(MAGIC, VERSION, len(payload), _checksum(payload, VERSION)))
        shutil.copyfileobj(pa.BufferReader(payload), stream, 2**24)


def _checksum(payload: bytes | memoryview, version: int) -> bytes:
    """From format 3 on it covers the version too, so that one flipped bit cannot pass a file off as an older one."""
    checksum = hashlib.sha256(bytes([version]) if version >= 3 else b"")
    checksum.update(payload)
    return checksum.digest()


def name_of(source: Source) -> str:
    """For messages."""
    return str(source) if isinstance(source, str | os.PathLike) else "The stored encoder"


def _opened(source: Source) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and (len(source) > _LONGEST_PATH or "\0" in source):
        raise TypeError("load got text that is no path. Pass a file's contents as bytes: read it in binary mode.")
    if isinstance(source, str | os.PathLike):
        return open(source, "rb", buffering=0)  # With a buffer, the payload would be read and then copied whole.
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(
            f"load takes a path, bytes or a file opened in binary mode ('rb'), got {type(source).__name__}."
        )
    return nullcontext(source)


def read_container(source: Source) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    path = name_of(source)
    with _opened(source) as file:
        start = b""
        while len(start) < _HEADER.size and (more := file.read(_HEADER.size - len(start))):  # Streams may give less.
            start += more
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise FileFormatError(f"{path} is not a gpu_mte file. load opens only what an encoder's save wrote.")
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
    if version < 1 or len(payload) > length or _checksum(payload, version) != digest:
        raise FileFormatError(f"{path} was altered or is corrupt: its checksum does not match. Copy or save it again.")
    table = pa.ipc.open_file(payload).read_all()
    table.validate(full=True)
    arrays = {name: table[name].chunk(0).flatten() for name in table.column_names}
    return json.loads(table.schema.metadata[b"gpu_mte"]), arrays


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
            with suppress(OSError):  # On a file system without locks, no draft is ever removed as abandoned.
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
