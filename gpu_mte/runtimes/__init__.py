"""What serves a fitted encoder: arrays, one row, SQL, ONNX and a lazy Polars plan. None has a formula of its own.

`sql/` and `onnx/` import libraries that are extras, so call `require_extra` before importing either.
"""

from importlib.util import find_spec

from gpu_mte.backends import MISSING, UNKNOWN
from gpu_mte.encoding.keys.base import SingleKey
from gpu_mte.encoding.state import State


def require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        raise ImportError(f"This export needs {module}. Install it with: pip install {module}")


def code_of_missing(key: SingleKey, state: State) -> int:
    """As a category that was never seen, a missing value is unknown."""
    is_unseen = state.settings.handle_missing == "category" and not state.codebooks[key].has_missing
    return UNKNOWN if is_unseen else MISSING


def refusals(key: SingleKey, state: State) -> dict[int, str]:
    """For each code that an "error" policy refuses, the message."""
    settings, name = state.settings, state.schema.labels[key.column]
    policies = {
        UNKNOWN: ("unknown categories", settings.handle_unknown),
        MISSING: ("missing values", settings.handle_missing),
    }
    return {code: f"Column {name} has {what}" for code, (what, policy) in policies.items() if policy == "error"}
