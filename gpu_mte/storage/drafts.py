"""Replacing a file whole or not at all, and clearing away what a killed process left of its attempt."""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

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
