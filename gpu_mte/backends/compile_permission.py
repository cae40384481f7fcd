"""How `auto` asks for a compiled loop without waiting for the compiler."""

from contextvars import ContextVar

may_compile = ContextVar("may_compile", default=True)


class NotCompiledError(Exception):
    """A loop is neither in memory nor on disk, and `may_compile` is off."""
