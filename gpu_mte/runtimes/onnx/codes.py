"""For each kind of key, the nodes that give the rows their codes."""

from collections.abc import Hashable, Mapping
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, UNKNOWN
from gpu_mte.data.column import FLOAT, INTEGER
from gpu_mte.data.vocabulary import Vocabulary, convert
from gpu_mte.encoding.keys.base import Calibration, ColumnKey, Key, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.state import State
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.onnx.graph import Graph
from gpu_mte.runtimes.policies import code_of_missing, refusals


class Input(NamedTuple):
    """One column, as a tensor of shape (rows,)."""

    tensor: str
    dtype: str
    """"string", "int64", "float32" or "float64"."""
    missing: Any
    """What stands for a missing value."""

    def as_double(self, graph: Graph) -> str:
        return self.tensor if self.dtype == "float64" else graph.cast(self.tensor, "float64")

    def is_missing(self, graph: Graph) -> str:
        if self.dtype == "string":
            return graph.cast(graph.find(self.tensor, [self.missing], [1], 0), "bool")
        if self.dtype == "int64":
            return graph("Equal", self.tensor, self.missing)
        return graph("Not", graph("Equal", self.tensor, self.tensor))


def code_keys(state: State, inputs: Mapping[Hashable, Input], graph: Graph) -> dict[Key, str]:
    codes: dict[Key, str] = {}
    found: dict[tuple[str, str, int], str] = {}  # Crosses that begin alike share those steps.
    for key in state.schema.keys:
        if isinstance(key, SingleKey):
            codes[key] = _code_single(key, state, inputs[key.column], graph)
            continue
        codebook, left = state.codebooks[key], codes[key.parts[0]]
        for step, size, part in zip(codebook.steps, codebook.part_sizes, key.parts[1:], strict=True):
            if (left, codes[part], id(step)) not in found:
                pairs = graph("Add", graph("Mul", left, size), codes[part])
                keys = [-1, *to_host(step.values).tolist()]  # An empty list of keys is not allowed.
                found[left, codes[part], id(step)] = graph.find(
                    pairs, keys, [UNKNOWN, *range(FIRST, step.size)], UNKNOWN
                )
            left = found[left, codes[part], id(step)]
        codes[key] = left
    return codes


def _code_single(key: SingleKey, state: State, column: Input, graph: Graph) -> str:
    known = _find(key, state.codebooks[key], state.schema.calibrations.get(key, ()), column, graph)
    codes = graph.choose(column.is_missing(graph), code_of_missing(key, state), known)
    for code, message in refusals(key, state).items():
        # A graph cannot raise, but an index out of bounds is an error.
        codes = graph(
            "Add", codes, graph("Gather", [0], graph.cast(graph("Equal", codes, code), "int64"), note=message)
        )
    return codes


@singledispatch
def _find(key: SingleKey, vocabulary: Vocabulary, calibration: Calibration, column: Input, graph: Graph) -> Any:
    """The code of each value, whatever it gives for a missing one."""
    raise unsupported_key(key)


@_find.register
def _column(key: ColumnKey, vocabulary: Vocabulary, calibration: Calibration, column: Input, graph: Graph) -> Any:
    values, codes = to_host(vocabulary.values), np.arange(FIRST, vocabulary.size)
    if column.dtype == "string":
        return graph.find(column.tensor, values.to_pylist(), codes, UNKNOWN) if len(codes) else UNKNOWN
    values, are_exact = convert(values, vocabulary.type, INTEGER if column.dtype == "int64" else FLOAT)
    if column.dtype == "float32":
        with np.errstate(over="ignore"):
            are_exact &= values.astype("float32") == values
    if not are_exact.all():
        raise ExportError(
            f"Column {key.column!r} has categories that {column.dtype} cannot hold exactly, so they would never match. "
            "Give its input a wider type, or convert it to text before the fit."
        )
    if not len(codes):
        return UNKNOWN
    if column.dtype == "int64":
        return graph.find(column.tensor, values.tolist(), codes, UNKNOWN)
    order, doubles = values.argsort(), column.as_double(graph)
    count = graph.count_at_or_below(doubles, values[order])
    is_found = graph("Equal", graph("Gather", np.append(np.nan, values[order]), count), doubles)
    return graph.choose(is_found, graph("Gather", np.append(UNKNOWN, codes[order]), count), UNKNOWN)


@_find.register
def _bins(key: Bins, vocabulary: Vocabulary, calibration: Calibration, column: Input, graph: Graph) -> Any:
    edges, codes = np.array(calibration, dtype=float), np.full(len(calibration) + 1, UNKNOWN)
    codes[np.searchsorted(edges, to_host(vocabulary.values), side="right")] = np.arange(FIRST, vocabulary.size)
    return graph("Gather", codes, graph.count_at_or_below(column.as_double(graph), edges))


def unsupported_key(key: Key) -> ExportError:
    return ExportError(
        f"{key!r} cannot be written in ONNX, which has only numbers and text. Compute its categories as a column of "
        "integers, and encode that."
    )
