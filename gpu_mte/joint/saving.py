"""A joint model as JSON and flat Arrow arrays. docs/file-format.md describes them."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import to_host
from gpu_mte.data.column import EMPTY, TEXT
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.state import State
from gpu_mte.joint.model import Formula, JointModel
from gpu_mte.joint.quantities import Quantity
from gpu_mte.storage.parameters import from_json, to_json


def model_to_parts(model: JointModel) -> tuple[dict[str, Any], dict[str, pa.Array]]:
    keys, words, quantities = model.formula
    description = {
        "keys": to_json(list(keys)),
        "words": to_json(list(words)),
        "quantities": [to_json(astuple(quantity)) for quantity in quantities],
        "intercepts": model.intercepts.tolist(),
        "strengths": model.strengths.tolist(),
        "n_sweeps": model.n_sweeps,
    }
    arrays = {
        f"joint/words{number}": pa.array(to_host(model.vocabularies[key].values)) for number, key in enumerate(words)
    }
    return description, arrays | {"joint/effects": pa.array(model.effects.reshape(-1))}


def model_from_parts(state: State, saved: Mapping[str, Any], arrays: Mapping[str, pa.Array]) -> JointModel:
    """Raises a ValueError or a LookupError if they do not suit one another or the state."""
    quantities = [Quantity(*from_json(entry)) for entry in saved["quantities"]]
    formula = Formula(from_json(saved["keys"]), from_json(saved["words"]), quantities)
    if {key.column for key in formula.words}.union(one.column for one in quantities) - set(state.schema.also_read):
        raise ValueError("the joint model reads a column that the schema lacks")
    vocabularies = {}
    for number, key in enumerate(formula.words):
        words = arrays[f"joint/words{number}"]
        if words.null_count or (len(words) and words.type != pa.large_string()):
            raise ValueError("a list of words has gaps, or is not text")
        vocabularies[key] = Vocabulary(TEXT, words) if len(words) else Vocabulary(EMPTY, np.empty(0, dtype="int64"))
    width = sum(spec.width for spec in state.targets)
    model = JointModel(
        formula,
        vocabularies,
        arrays["joint/effects"].cast(pa.float64()).to_numpy().reshape(width, -1),
        np.array(saved["intercepts"], dtype="float64").reshape(width),
        np.array(saved["strengths"], dtype="float64"),
        saved["n_sweeps"],
    )
    if model.effects.shape[1] != sum(model.sizes(state)):
        raise ValueError("the joint model has the wrong number of effects")
    return model
