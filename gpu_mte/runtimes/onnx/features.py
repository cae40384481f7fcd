"""The lookups of a fitted state as tables to gather from, with their fallbacks."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from gpu_mte.backends import UNKNOWN, NumpyBackend
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.lookup import Lookup, build_lookups
from gpu_mte.encoding.output import Layout
from gpu_mte.encoding.pruning import compacted
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import DerivedStatistic
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.onnx.codes import Input, code_keys
from gpu_mte.runtimes.onnx.graph import Graph
from gpu_mte.runtimes.policies import blank_codes
from gpu_mte.runtimes.symbolic import Symbolic


def write_features(state: State, lookups: Mapping[Key, Lookup], inputs: Mapping[Hashable, Input], graph: Graph) -> str:
    """A (rows, features) tensor of doubles."""
    codes, layout = code_keys(state, inputs, graph), Layout.of(state.schema, state.settings, state.targets)
    values: dict[Key, str] = {}
    are_known: dict[Key, str] = {}
    averaged = {parent for key in state.schema.keys if len(key.parents) > 1 for parent in key.parents}
    for key in state.schema.keys:
        lookup = lookups[key]
        values[key] = graph("Gather", lookup.values.T, codes[key])
        if key.parents:
            average = _average_of_known(
                [values[parent] for parent in key.parents], [are_known.get(parent, "") for parent in key.parents], graph
            )
            is_unseen = graph("Unsqueeze", graph("Equal", codes[key], UNKNOWN), [1])
            values[key] = graph.choose(is_unseen, _fall_back(lookup, average, graph), values[key])
        if key in averaged:
            targets = [
                target for (_, target), part in lookup.layout.parts.items() for _ in range(part.start, part.stop)
            ]
            are_known[key] = graph(
                "Gather", graph("Gather", lookup.is_known.T.astype("float64"), codes[key]), targets, axis=1
            )

    blocks, is_of_target = [], np.isin(np.arange(layout.key_width), layout.target_columns)
    for key in layout.keys:
        block = _columns(values[key], slice(0, layout.key_width), graph)
        if blanks := blank_codes(state):
            flags = [graph("Equal", codes[leaf], code) for leaf in key.leaves for code in blanks]
            is_blank = graph("Unsqueeze", reduce(partial(graph, "Or"), flags), [1])
            block = graph.choose(graph("And", is_blank, is_of_target), np.nan, block)
        blocks.append(block)
    return graph("Concat", *blocks, axis=1)


def _average_of_known(values: Sequence[str], are_known: Sequence[str], graph: Graph) -> str:
    """See `Lookup.fall_back`."""
    if len(values) == 1:
        return values[0]
    add = partial(graph, "Add")
    n_known, known = reduce(add, are_known), reduce(add, map(partial(graph, "Mul"), values, are_known))
    of_all = graph("Div", reduce(add, values), float(len(values)))
    return graph.choose(graph("Greater", n_known, 0.0), graph("Div", known, n_known), of_all)


def _fall_back(lookup: Lookup, average: str, graph: Graph) -> str:
    """The values of an unseen combination."""
    parts, is_averaged = lookup.layout.parts, np.zeros(lookup.layout.key_width, dtype=bool)
    is_averaged[[column for column, _ in lookup.averaged_columns]] = True
    plain, blocks = graph.choose(is_averaged, average, lookup.values[:, UNKNOWN]), []
    if not lookup.derived_columns:
        return plain
    for (stat, target), part in parts.items():
        if isinstance(stat, DerivedStatistic):
            source = Symbolic.row([_columns(plain, parts[stat.source, target], graph)], graph)
            blocks.append(stat.formula(source).terms.item())
        else:
            blocks.append(_columns(plain, part, graph))
    return graph("Concat", *blocks, axis=1)


def _columns(matrix: str, part: slice, graph: Graph) -> str:
    return graph("Slice", matrix, [part.start], [part.stop], [1])


def write_output(
    fitted: Fitted, inputs: Mapping[Hashable, Input], beside: Sequence[Hashable], dtype: str, graph: Graph
) -> str:
    """The matrix that `transform` gives, where `beside` are the columns that are kept or pass through."""
    if texts := [name for name in beside if inputs[name].dtype == "string"]:
        raise ExportError(
            f"remainder={fitted.settings.remainder!r} would put the text column {texts[0]!r} in a matrix of numbers. "
            "Use remainder='drop' in a ColumnTransformer, or to_onnx(features_only=True)."
        )
    state = compacted(fitted.served)
    features = write_features(state, build_lookups(state, NumpyBackend()), inputs, graph)
    features = graph.cast(graph.cast(features, state.settings.dtype), dtype)
    numbers = [graph.choose(inputs[name].is_missing(graph), np.nan, inputs[name].as_double(graph)) for name in beside]
    own = [graph.cast(graph("Unsqueeze", column, [1]), dtype) for column in numbers]
    return graph("Concat", *([*own, features] if state.schema.keeps_all else [features, *own]), axis=1)


def columns_beside(schema: Schema) -> list[Hashable]:
    return [name for name in schema.names if name not in schema.side_columns] if schema.keeps_all else list(schema.kept)
