"""The saved file. docs/file-format.md describes it."""

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpu_mte.encoding.fitted import Fitted
from gpu_mte.errors import FileFormatError
from gpu_mte.storage.container import read_container, write_container
from gpu_mte.storage.parameters import params_from_json, params_to_json
from gpu_mte.storage.state import state_from_parts, state_to_parts


def write_encoder(
    path: str | os.PathLike[str], params: Mapping[str, Any], fitted: Fitted, output: Mapping[str, str]
) -> None:
    description, arrays = state_to_parts(fitted.state)
    header = {
        "params": params_to_json(params),
        "fitted_on": fitted.backend_name,
        "output": output,
        **description,
    }
    write_container(path, header, arrays)


def read_encoder(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Fitted, dict[str, str]]:
    """The encoder's parameters, what it learned, and its `set_output` arguments."""
    try:
        header, arrays = read_container(path)
        fitted = Fitted([state_from_parts(header, arrays)], header["fitted_on"])
        return params_from_json(header["params"], fitted), fitted, header["output"]
    except FileFormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        raise FileFormatError(
            f"{path} has a valid checksum but inconsistent contents ({error!r}), so gpu_mte did not write it as "
            "it is. Save the encoder again."
        ) from error
