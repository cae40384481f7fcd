"""The policies for unknown and missing values, in the terms that every export needs."""

from gpu_mte.backends import MISSING, UNKNOWN
from gpu_mte.encoding.keys.base import SingleKey
from gpu_mte.encoding.state import State


def code_of_missing(key: SingleKey, state: State) -> int:
    """As a category that was never seen, a missing value is unknown."""
    is_unseen = state.settings.handle_missing == "category" and not state.codebooks[key].has_missing
    return UNKNOWN if is_unseen else MISSING


def blank_codes(state: State) -> list[int]:
    """The codes of a single key that make it NaN, with every key that rests on it."""
    policies = {UNKNOWN: state.settings.handle_unknown, MISSING: state.settings.handle_missing}
    return [code for code, policy in policies.items() if policy == "nan"]


def refusals(key: SingleKey, state: State) -> dict[int, str]:
    """For each code that an "error" policy refuses, the message."""
    settings, name = state.settings, state.schema.labels[key.column]
    policies = {
        UNKNOWN: ("unknown categories", settings.handle_unknown),
        MISSING: ("missing values", settings.handle_missing),
    }
    return {code: f"Column {name} has {what}" for code, (what, policy) in policies.items() if policy == "error"}
