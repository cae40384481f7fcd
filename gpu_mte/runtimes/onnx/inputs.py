"""The type of each input, and what stands for a missing value in it."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np

from gpu_mte.backends import FIRST, NumpyBackend
from gpu_mte.data.column import EMPTY
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import ColumnKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.state import State
from gpu_mte.errors import DataWarning, ExportError, warn
from gpu_mte.runtimes.onnx.codes import unsupported_key

_STAND_INS: dict[str, tuple[Any, ...]] = {"string": ("", "<missing>"), "int64": (-(2**63), 2**63 - 1)}
_DTYPES = {"text": "string", "uuid": "string", "float64": "float64", "empty": "float64"}


def require_timeless(state: State) -> None:
    if state.history is not None:
        raise ExportError(
            f"Expanding(time={state.history.rule.time!r}) encodes each row as of its own time, which the ONNX export "
            "cannot express. Use to_sql or transform_one, or pass time= to fit for encodings that stand still."
        )


def natural_dtype(name: Hashable, state: State) -> str:
    """A column that is only binned, or passes through, is taken for floats."""
    for key in state.schema.single_keys:
        if key.column == name and not isinstance(key, ColumnKey | Bins):
            raise unsupported_key(key)
    if (vocabulary := _vocabulary(name, state)) is None:
        return "float64"
    type = vocabulary.type
    if type.name not in _DTYPES and type.kind != "number":
        raise ExportError(
            f"Column {name!r} holds {type.kind} values, for which ONNX has no type. Convert it to text or to integers "
            "before the fit."
        )
    return _DTYPES.get(type.name, "int64")


def require_same_kind(name: Hashable, dtype: str, state: State) -> None:
    vocabulary = _vocabulary(name, state)
    is_text = natural_dtype(name, state) == "string"
    if is_text != (dtype == "string") and (vocabulary is None or vocabulary.type != EMPTY):
        raise ExportError(
            f"Column {name!r} must be {'text' if is_text else 'numbers'} here, but its ONNX input is {dtype}. Give "
            "it another type, or keep it from passing through the encoder."
        )


def stand_in(name: Hashable, dtype: str, state: State, chosen: Any = None) -> Any:
    """Only floats have a NaN, so another type gives up one value that is not a category."""
    if dtype not in _STAND_INS:
        if chosen is not None and chosen == chosen:
            raise ValueError(f"Column {name!r} holds floats, so NaN is its missing value. Leave it out of missing.")
        return np.nan
    if chosen is not None and not isinstance(chosen, str if dtype == "string" else Integral):
        raise ValueError(f"The input for column {name!r} is {dtype}, so {chosen!r} cannot stand for missing in it.")
    candidates = _STAND_INS[dtype] if chosen is None else (chosen,)
    free = [value for value in candidates if not _is_category(value, name, state)]
    if not free:
        raise ExportError(
            f"{candidates[-1]!r} is a category of column {name!r}, so it cannot stand for missing. Choose another "
            "value with to_onnx(missing=...)."
        )
    if free[0] != candidates[0]:
        warn(
            f"{candidates[0]!r} is a category of column {name!r}, so pass {free[0]!r} to the ONNX model for a missing "
            "value. to_onnx(missing=...) chooses another.",
            DataWarning,
        )
    return free[0] if dtype == "string" else int(free[0])


def _vocabulary(name: Hashable, state: State) -> Vocabulary | None:
    return state.codebooks.get(ColumnKey(name))


def _is_category(value: Any, name: Hashable, state: State) -> bool:
    vocabulary = _vocabulary(name, state)
    if vocabulary is None or vocabulary.type.name == "uuid":
        return False
    return bool(vocabulary.find(read_column([value], name), NumpyBackend())[0] >= FIRST)
