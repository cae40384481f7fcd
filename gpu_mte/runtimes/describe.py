"""`TableEncoder.summary`."""

from typing import Any

import numpy as np

from gpu_mte.encoding.listing import describe, unseen_shares


def describe_keys(fitted: Any, sizes: Any, new_rows: Any) -> dict[str, list[Any]]:
    keys = fitted.schema.output_keys
    columns = describe(fitted.state, keys)
    columns["strength"] = [np.median(fitted.listing.strengths(key)) for key in keys]
    columns["bytes"] = [sizes[key] for key in keys]
    if new_rows is not None:
        unseen = unseen_shares(fitted.served, *new_rows)
        columns["unseen"] = [unseen[key] for key in keys]
    return columns
