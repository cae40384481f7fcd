"""`to_onnx`: a model of standard operators, with an input for each column and one output matrix."""

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from gpu_mte.arrays import to_host
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.output import clear_of
from gpu_mte.encoding.schema import Schema
from gpu_mte.encoding.state import State
from gpu_mte.errors import ExportError
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.onnx.graph import OPSETS, Graph
from gpu_mte.runtimes.onnx.inputs import Input
from gpu_mte.runtimes.trace import Term, Trace, in_order, spelling

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "log": "Log",
    "sqrt": "Sqrt",
    "greater": "Greater",
    "equal": "Equal",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "where": "Where",
}


def to_onnx(export: Export, missing: Mapping[Any, Any], features_only: bool) -> ModelProto:
    (trace, outputs), schema = traced(export), export.fitted.schema
    beside = [] if features_only else columns_beside(schema)
    labels = {name: schema.labels[name] for name in schema.names if name in beside or name in schema.read_columns}
    if unread := [name for name in missing if name not in labels]:
        raise ValueError(f"missing names {unread[0]!r}, which is no input of the model. Those are {list(labels)}.")
    if "" in labels.values():
        raise ExportError("'' cannot be the name of an ONNX input. Rename the column, and fit again.")
    graph = Graph("mte".ljust(1 + max(map(len, labels.values())), "_"))
    tensors = {name: graph("Squeeze", label, [1]) for name, label in labels.items()}
    inputs = {name: Input(name, tensor, trace, graph, missing=missing.get(name)) for name, tensor in tensors.items()}
    dtype, (output,) = "float64" if beside else trace.state.settings.dtype, clear_of(["features"], labels.values(), ())
    last = helper.make_node("Identity", [write_output(trace, outputs, inputs, beside, dtype, graph)], [output])

    own = [labels[name] for name in beside]
    names = [*own, *export.names] if schema.keeps_all else [*export.names, *own]
    declared = [_matrix(labels[name], column.dtype, 1) for name, column in inputs.items()]
    body = helper.make_graph(
        [*graph.nodes, last], "gpu_mte", declared, [_matrix(output, dtype, len(names))], graph.constants
    )
    opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
    model = helper.make_model_gen_version(body, opset_imports=opsets, producer_name="gpu_mte")
    stand_ins = {labels[name]: column.missing for name, column in inputs.items() if column.missing is not None}
    helper.set_model_props(model, {"feature_names": json.dumps(names), "missing": json.dumps(stand_ins)})
    return model


def _matrix(name: str, dtype: str, width: int) -> Any:
    type = helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "string" else dtype))
    return helper.make_tensor_value_info(name, type, ["rows", width])


def traced(export: Export) -> tuple[Trace, list[Term]]:
    """`export.traced()`, unless ONNX cannot express it."""
    if (rule := export.fitted.settings.as_of) is not None:
        raise ExportError(
            f"Expanding(time={rule.time!r}) encodes each row as of its own time, which the ONNX export cannot express. "
            "Use to_sql or transform_one, or pass time= to fit for encodings that stand still."
        )
    trace, outputs = export.traced()
    if untidy := [name for name, tidying in trace.tidied.items() if tidying.is_needed]:
        raise ExportError(f"Column {untidy[0]!r} has cells to trim, which ONNX cannot do. Trim them before the fit.")
    return trace, [term.as_number() for term in outputs]


def columns_beside(schema: Schema) -> list[Hashable]:
    return [name for name in schema.names if name not in schema.side_columns] if schema.keeps_all else list(schema.kept)


def write_output(
    trace: Trace,
    outputs: Sequence[Term],
    inputs: Mapping[Hashable, Input],
    beside: Sequence[Hashable],
    dtype: str,
    graph: Graph,
) -> str:
    """The matrix that `transform` gives, where `beside` are the columns that are kept or pass through."""
    state = trace.state
    if texts := [name for name in beside if inputs[name].dtype == "string"]:
        raise ExportError(
            f"remainder={state.settings.remainder!r} would put the text column {texts[0]!r} in a matrix of numbers. "
            "Use remainder='drop' in a ColumnTransformer, or to_onnx(features_only=True)."
        )
    codes, written = _write_codes(state, inputs, graph), dict[Term, str]()
    for term in in_order(outputs, is_leaf=lambda term: term.operation == "take"):  # Each is (rows, width).
        match term.operation:
            case "code":
                written[term] = graph("Unsqueeze", graph.cast(codes[term.data], "float64"), [1])
            case "number":
                written[term] = graph("Unsqueeze", inputs[term.data.column].as_number(term.data.is_finite), [1])
            case "missing":
                written[term] = graph("Unsqueeze", inputs[term.data.column].is_missing(), [1])
            case "constant" | "take":
                values = graph.constant(term.data if term.is_flag else term.data.astype("float64"))
                written[term] = graph("Gather", values, codes[term.args[0].data]) if term.args else values
            case "isnan":
                written[term] = graph.is_nan(written[term.args[0]])
            case "greater_equal":
                written[term] = graph.at_least(*(written[arg] for arg in term.args))
            case _:
                written[term] = graph(spelling(_OPERATORS, term), *(written[arg] for arg in term.args))
    features = graph("Concat", *(written[term] for term in outputs), axis=1)
    features = graph.cast(graph.cast(features, state.settings.dtype), dtype)
    own = [graph.cast(graph("Unsqueeze", inputs[name].as_number(), [1]), dtype) for name in beside]
    return graph("Concat", *([*own, features] if state.schema.keeps_all else [features, *own]), axis=1)


def _write_codes(state: State, inputs: Mapping[Hashable, Input], graph: Graph) -> dict[Key, str]:
    @cache  # Crosses that begin alike share those steps.
    def write_step(left: str, step: Vocabulary, size: int, part: Key) -> str:
        return graph.code(graph("Add", graph("Mul", left, size), codes[part]), to_host(step.values).tolist())

    codes: dict[Key, str] = {key: inputs[key.column].codes(key) for key in state.schema.single_keys}
    for key in state.schema.keys[len(codes) :]:
        codebook, codes[key] = state.codebooks[key], codes[key.parts[0]]
        for step in zip(codebook.steps, codebook.part_sizes, key.parts[1:], strict=True):
            codes[key] = write_step(codes[key], *step)
    return codes
