"""Opening a saved encoder."""

import os
from typing import Any

from gpu_mte.encoder import TargetEncoder
from gpu_mte.storage import read_encoder


def load(path: str | os.PathLike[str]) -> Any:
    """Open a file written by an encoder's `save`. Nothing in it is run, and no GPU is needed."""
    with read_encoder(path) as saved:
        encoder = TargetEncoder(**saved.params)
    encoder._learned = saved.fitted
    return encoder.set_output(**saved.header["output"])
