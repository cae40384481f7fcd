"""Encoders that use what format 3 added. `python -m tests.released.version_3` wrote their files and outputs.

The files record the format, so never write them with later code.
"""

import json

import numpy as np

from gpu_mte import Expanding, TargetEncoder
from tests.released.cases import FILES as ALL_FILES
from tests.released.cases import rows

FILES = ALL_FILES / "version-3"
PARAMS = {"columns": ["text", "shop"], "stats": ["mean", "count"]}


def relative_weights():
    return TargetEncoder(cv=None, **PARAMS).fit(rows("first"), "amount", sample_weight="weight")


def in_time():
    return TargetEncoder(cv=Expanding("7D", time="when"), **PARAMS).fit(rows("first"), "amount", sample_weight="weight")


def by_fold():
    return TargetEncoder(**PARAMS).partial_fit(rows("first"), "amount", fold_ids="hour", batch_id="first")


ENCODERS = {make.__name__: make for make in (relative_weights, in_time, by_fold)}


def observe(name, encoder):
    """The features of new rows, before and after one more batch."""
    sides = {"fold_ids": "hour"} if name == "by_fold" else {"sample_weight": "weight"}
    values = [
        encoder.transform(rows("new")),
        encoder.partial_fit(rows("further"), "amount", **sides).transform(rows("new")),
    ]
    if name == "by_fold":
        encoder.partial_fit(rows("first"), "amount", fold_ids="hour", batch_id="first")  # Known, and so skipped.
        values.append(encoder.transform(rows("first"), fold_ids="hour")[: len(rows("new"))])
    return np.hstack(values).tolist()


if __name__ == "__main__":
    FILES.mkdir()
    for name, make in ENCODERS.items():
        make().save(FILES / f"{name}.mte")
    (FILES / "outputs.json").write_text(json.dumps({name: observe(name, make()) for name, make in ENCODERS.items()}))
