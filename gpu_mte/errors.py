"""Every error and warning that a user may want to catch, and the one way to give a warning."""

import inspect
import warnings

# Pipelines, searches and decorators stand between the user's line and ours.
_BETWEEN_USER_AND_US = {"gpu_mte", "sklearn", "joblib", "contextlib", "functools"}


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


class MemoryLimitError(MemoryError):
    """A job does not fit in memory; the message gives the remedy."""


class NoTargetError(ValueError):
    """The rows hold nothing to learn from."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the user's line, however deep in the library it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN_USER_AND_US:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
