"""The saved file. docs/file-format.md describes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_mte.encoding.pruning import compacted
from gpu_mte.errors import FileFormatError, quote
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.storage.container import Source, name_of, read_container
from gpu_mte.storage.parameters import params_from_json, params_to_json
from gpu_mte.storage.state import state_from_parts, state_to_parts


class Saved(NamedTuple):
    params: dict[str, Any]
    fitted: Fitted
    header: dict[str, Any]
    arrays: dict[str, pa.Array]


def encoder_contents(
    params: Mapping[str, Any],
    fitted: Fitted,
    output: Mapping[str, str],
    model: tuple[dict[str, Any], dict[str, pa.Array]] | None = None,
) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    """The file's header and arrays. `model` adds those of an encoder that learns more than its keys' sums."""
    state = compacted(fitted.whole) if model is None else fitted.state  # A model goes by the codes as they are.
    description, arrays = state_to_parts(state)
    if model is not None:
        description, arrays = description | model[0], arrays | model[1]
    header = {
        "params": params_to_json(params, fitted) if params else {},  # A pickle holds them itself.
        "fitted_on": fitted.backend_name,
        "output": output,
        **description,
    }
    return header, arrays


@contextmanager
def read_encoder(source: Source) -> Iterator[Saved]:
    """What the file holds. An error while the caller makes an encoder of that is blamed on the file too."""
    header, arrays = read_container(source)
    try:
        fitted = Fitted([state_from_parts(header, arrays)], header["fitted_on"])
        yield Saved(params_from_json(header["params"], fitted), fitted, header, arrays)
    except (LookupError, TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        raise FileFormatError(
            f"{name_of(source)} has a valid checksum but inconsistent contents ({quote(error)}), so gpu_mte "
            "did not write it as it is. Save the encoder again."
        ) from error
