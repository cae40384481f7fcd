"""Opens pickles of version 0.1.0, which name classes by the modules that they had then."""

import sys
from dataclasses import fields, replace
from types import ModuleType, SimpleNamespace
from typing import Any

from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding import state
from gpu_mte.encoding.accumulators import Summary
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.column import ColumnKey
from gpu_mte.encoding.keys.combined import Combinations
from gpu_mte.encoding.keys.cross import Cross
from gpu_mte.encoding.reading.schema import Schema
from gpu_mte.encoding.reading.targets import TargetSpec
from gpu_mte.encoding.reading.times import Clock
from gpu_mte.encoding.state import KeySums, State
from gpu_mte.loading import load


def register() -> None:
    classes: dict[str, dict[str, Any]] = {
        "encoder": {"TargetEncoder": TargetEncoder, "load": load},
        "crosses": {"Cross": SimpleNamespace},
        "schema": {"Schema": SimpleNamespace},
        "summary": {
            "Summary": lambda sums, spread, quantiles: {"sums": sums, "spread": spread, "quantiles": quantiles}
        },
        "targets": {"TargetSpec": TargetSpec},
        "timeline": {"Clock": Clock},
    }
    for name, contents in classes.items():
        module = sys.modules[f"gpu_mte.encoding.{name}"] = ModuleType(f"gpu_mte.encoding.{name}")
        vars(module).update(contents)
    setattr(state.State, "__setstate__", _restore_state)  # noqa: B010


def _restore_state(restored: State, saved: dict[str, Any]) -> None:
    vars(restored).update(vars(_upgraded(SimpleNamespace(**saved))) if "vocabularies" in saved else saved)


def _upgraded(old: SimpleNamespace) -> State:
    """A key was a tuple of column names then, and the empty tuple stood for all rows."""

    def key(names: tuple[Any, ...]) -> Key:
        return ColumnKey(*names) if len(names) == 1 else Cross(*names)

    def sums(names: tuple[Any, ...]) -> KeySums:
        summaries = []
        for spec, parts in zip(old.targets, old.sums[names].summaries, strict=True):
            accumulators = old.settings.accumulators(spec.type, overall=not names)
            summaries.append(Summary(parts["sums"], {kind: parts[kind.name] for kind in accumulators}))
        return KeySums(old.sums[names].counts, tuple(summaries))

    schema = {field.name: vars(old.schema)[field.name] for field in fields(Schema) if field.name in vars(old.schema)}
    schema |= {"columns": tuple(map(ColumnKey, old.schema.columns)), "crosses": tuple(map(key, old.schema.crosses))}
    codebooks = {key((name,)): vocabulary for name, vocabulary in old.vocabularies.items()}
    codebooks |= {key(names): Combinations(cross.steps, cross.column_sizes) for names, cross in old.crosses.items()}
    by_key = {key(names): sums(names) for names in old.sums if names}
    half_life = vars(old.settings)["half_life"]
    settings = replace(old.settings, half_lives=(half_life,) if half_life else ())
    return State(settings, Schema(**schema), old.targets, codebooks, by_key, sums(()), old.clock)
