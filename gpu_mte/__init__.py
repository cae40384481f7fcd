"""Fast, leak-free mean target encoding and multiclass metrics, on a GPU or a CPU."""

import os
from typing import Any

from gpu_mte import metrics
from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.encoding.keys.within import Within
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import (
    BackendCheckError,
    BackendUnavailableError,
    ColumnTypeError,
    DataWarning,
    ExportError,
    FileFormatError,
    MemoryLimitError,
    NoTargetError,
)
from gpu_mte.joint.encoder import JointEncoder
from gpu_mte.storage import read_encoder
from gpu_mte.study import compare_encodings
from gpu_mte.table.encoder import TableEncoder

__version__ = "0.2.0"

__all__ = [
    "BackendCheckError",
    "BackendUnavailableError",
    "Bins",
    "ColumnTypeError",
    "DataWarning",
    "DatePart",
    "Expanding",
    "ExportError",
    "FileFormatError",
    "JointEncoder",
    "MemoryLimitError",
    "NoTargetError",
    "TableEncoder",
    "TargetEncoder",
    "Within",
    "Words",
    "compare_encodings",
    "load",
    "metrics",
]

_ENCODERS: dict[str, Any] = {"target": TargetEncoder, "joint": JointEncoder, "table": TableEncoder}


def load(path: str | os.PathLike[str]) -> Any:
    """Open a file written by an encoder's `save`. Nothing in it is run, and no GPU is needed."""
    with read_encoder(path) as saved:
        encoder = _ENCODERS[saved.header.get("encoder", "target")](**saved.params)
        encoder._restore(saved)
    return encoder.set_output(**saved.header["output"])
