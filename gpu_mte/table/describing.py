"""`plan_`: what was done with each column, in words."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.keys.column import SingleKey
from gpu_mte.encoding.keys.cross import Cross
from gpu_mte.encoding.keys.date_part import DatePart
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.table.outputs import Flag
from gpu_mte.table.planning import Treatment


def describe(
    treatments: Sequence[Treatment],
    parsings: Mapping[Hashable, str],
    flags: Sequence[Flag],
    schema: Schema,
    has_joint: bool,
) -> dict[str, list[Any]]:
    """The columns of a table with a row for each treatment."""
    flagged = {flag.column for flag in flags}
    crosses = [key for key in schema.keys if isinstance(key, Cross)]

    def in_words(treatment: Treatment) -> str:
        steps = []
        if treatment.is_number:
            steps.append("kept as seconds since 1970" if treatment.kind == "date" else "kept")
            steps += ["gaps filled with the median and flagged"] * bool(treatment.missing)
        if treatment.column in flagged:
            steps.append("one-hot")
        elif treatment.means:
            steps.append(f"mean and count by {_listed(treatment.means)}")
        keys = [*treatment.means, *treatment.levels, *treatment.details, *treatment.words]
        if keys and has_joint:
            steps.append(f"joint model by {_listed(keys)}")
        if steps and treatment.column in parsings:
            steps.insert(0, f"read as {parsings[treatment.column]}")
        return "; ".join(steps) or "dropped"

    def partners(name: Hashable) -> str:
        groups = [[part.column for part in cross.parts if isinstance(part, SingleKey)] for cross in crosses]
        others = dict.fromkeys(other for group in groups if name in group for other in group if other != name)
        return ", ".join(schema.labels[other] for other in others)

    return {
        "column": [schema.labels[treatment.column] for treatment in treatments],
        "kind": [treatment.kind for treatment in treatments],
        "distinct": [treatment.n_distinct for treatment in treatments],
        "missing": [treatment.missing for treatment in treatments],
        "treatment": list(map(in_words, treatments)),
        "crossed_with": [partners(treatment.column) for treatment in treatments],
    }


def _listed(keys: Sequence[Key]) -> str:
    return ", ".join(map(_name, keys))


def _name(key: Key) -> str:
    if isinstance(key, Bins):
        return f"{key.bins} bins"
    return key.part if isinstance(key, DatePart) else key.unit if isinstance(key, Words) else "value"
