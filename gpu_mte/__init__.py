"""Fast, leak-free mean target encoding and multiclass metrics, on a GPU or a CPU."""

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
    LeakError,
    MemoryLimitError,
    NoTargetError,
)
from gpu_mte.joint.encoder import JointEncoder
from gpu_mte.storage import read_encoder
from gpu_mte.storage.container import Source
from gpu_mte.study import compare_encodings
from gpu_mte.table.encoder import TableEncoder

__version__ = "0.3.0"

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
    "LeakError",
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


def load(path: Source) -> TargetEncoder | JointEncoder | TableEncoder:
    """Open a saved encoder, from a path, a binary file or bytes. It runs no code, and needs no GPU."""
    classes: dict[str, Any] = {"target": TargetEncoder, "joint": JointEncoder, "table": TableEncoder}
    with read_encoder(path) as saved:
        encoder: TargetEncoder = classes[saved.header.get("encoder", "target")](**saved.params)
        encoder._restore(saved)
    encoder.set_output(**saved.header["output"])
    return encoder
