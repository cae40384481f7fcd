"""Every error and warning that a user may want to catch, and the one way to give a warning."""

import reprlib
import sys
import unicodedata
import warnings

# Pipelines, searches and decorators stand between the user's line and ours.
_BETWEEN_USER_AND_US = {"gpu_mte", "sklearn", "joblib", "numpy", "contextlib", "functools"}

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80
_REPR.maxlist = _REPR.maxtuple = 20


class DataWarning(UserWarning):
    """The input is probably a mistake. The message names the column, the cause and the remedy."""


class BackendCheckError(RuntimeError):
    """A GPU backend disagreed with `numpy` in the check of its first use."""


class BackendUnavailableError(RuntimeError):
    """The backend that was asked for cannot run on this machine."""


class ColumnTypeError(TypeError, ValueError):
    """A column holds the wrong kind of values. Other libraries raise either base class for this."""


class ExportError(ValueError):
    """SQL or ONNX cannot express something about this encoder; the message names it."""


class FileFormatError(ValueError):
    """The file is not one that this release can open; the message gives the cause."""


class LeakError(ValueError):
    """The call would put each row's own target into its features; the message names the right call."""


class MemoryLimitError(MemoryError):
    """A job does not fit in memory; the message gives the remedy."""


class NeedsAllRowsError(ValueError):
    """The job cannot be done in batches; the message gives the cause."""


class NoTargetError(ValueError):
    """The rows hold nothing to learn from."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the user's line, however deep in the library it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN_USER_AND_US:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def quote(value: object, width: int = 80) -> str:
    """`repr` for a message: one line at most, however large the value."""
    text = " ".join(line.strip() for line in _REPR.repr(value).splitlines())
    return text if len(text) <= width else text[: width - 3] + "..."


def show(value: object) -> str:
    """A key or a label for a message."""
    if value is None:
        return "missing (None or NaN)"
    if not isinstance(value, str | bytes):
        return str(value)[:80]
    # Escapes tell apart what would look the same on the screen.
    is_plain = isinstance(value, bytes) or unicodedata.is_normalized("NFKC", value)
    return quote(value) if is_plain else quote(value).encode("ascii", "backslashreplace").decode()[:80]
