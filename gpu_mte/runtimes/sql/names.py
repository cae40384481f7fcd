"""The user's names as an engine will take them. They are always quoted, so only case and length need care."""

import hashlib
from collections.abc import Iterable

from gpu_mte.errors import ExportError
from gpu_mte.runtimes.sql.dialect import Dialect


def require_distinct(names: Iterable[str], sql: Dialect) -> None:
    """Refuses columns of the source that the engine would take for one another."""
    seen: dict[bytes, str] = {}
    for name in names:
        require_valid(name, sql)
        cut = name.encode()[: sql.max_name_bytes].decode(errors="ignore").encode()
        if (other := seen.setdefault(cut.lower() if sql.ignores_case else cut, name)) != name:
            cause = "ignores case" if sql.ignores_case else f"reads {sql.max_name_bytes} bytes of a name"
            raise ExportError(
                f"{sql.title} {cause}, so it cannot tell the columns {other!r} and {name!r} apart. Rename one, "
                "and fit again."
            )


def require_valid(name: str, sql: Dialect) -> None:
    if not name or "\0" in name:
        raise ExportError(f"{name!r} cannot be a name in {sql.title}. Rename it, or set names='safe', and fit again.")


def within_limit(name: str, sql: Dialect) -> str:
    """The engine would cut a long name, and so make those of one key's features alike. A digest keeps them apart."""
    require_valid(name, sql)
    if sql.max_name_bytes is None or len(encoded := name.encode()) <= sql.max_name_bytes:
        return name
    return f"{encoded[: sql.max_name_bytes - 9].decode(errors='ignore')}_{hashlib.sha256(encoded).hexdigest()[:8]}"
