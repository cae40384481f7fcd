"""Opening a saved encoder."""

import os
from typing import Any

from gpu_mte.encoder import TargetEncoder
from gpu_mte.joint.encoder import JointEncoder
from gpu_mte.storage import read_encoder
from gpu_mte.table.encoder import TableEncoder

_ENCODERS: dict[str, Any] = {"target": TargetEncoder, "joint": JointEncoder, "table": TableEncoder}


def load(path: str | os.PathLike[str]) -> Any:
    """Open a file written by an encoder's `save`. Nothing in it is run, and no GPU is needed."""
    with read_encoder(path) as saved:
        encoder = _ENCODERS[saved.header.get("encoder", "target")](**saved.params)
        encoder._restore(saved)
    return encoder.set_output(**saved.header["output"])
