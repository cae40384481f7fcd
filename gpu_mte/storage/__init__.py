"""The saved file. docs/file-format.md describes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from gpu_mte.encoding.pruning import compacted
from gpu_mte.errors import FileFormatError, quote
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.storage.container import Destination, Source, name_of, read_container, write_container
from gpu_mte.storage.parameters import params_from_json, params_to_json
from gpu_mte.storage.state import state_from_parts, state_to_parts


class Saved(NamedTuple):
    params: dict[str, Any]
    fitted: Fitted
    header: dict[str, Any]
    arrays: dict[str, pa.Array]


def write_encoder(
    file: Destination,
    fitted: Fitted,
    model: tuple[dict[str, Any], dict[str, pa.Array]] | None,
    params: Mapping[str, Any],
    output: Mapping[str, str],
) -> None:
    """`model` has the header entries and arrays of an encoder that learns more. It goes by the codes as they are."""
    header, arrays = state_to_parts(compacted(fitted.whole) if model is None else fitted.state)
    header |= {"params": params and params_to_json(params, fitted), "fitted_on": fitted.backend_name, "output": output}
    more, own_arrays = model or ({}, {})
    write_container(file, header | more, arrays | own_arrays)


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
