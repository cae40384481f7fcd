"""`to_onnx`: a model of standard operators, with an input for each column and one output matrix."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from gpu_mte.encoding.output import clear_of
from gpu_mte.encoding.schema import Schema
from gpu_mte.errors import ExportError
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.onnx.graph import ML_DOMAIN, ML_OPSET, OPSET, Graph
from gpu_mte.runtimes.onnx.inputs import Input, natural_dtype, require_timeless, stand_in, write_inputs
from gpu_mte.runtimes.trace import Term, Trace


def to_onnx(export: Export, missing: Mapping[Any, Any], features_only: bool) -> ModelProto:
    require_timeless(export.fitted.served)
    (trace, outputs), schema = export.traced(), export.fitted.schema
    state, labels = trace.state, schema.labels
    beside = [] if features_only else columns_beside(schema)
    columns = [name for name in schema.names if name in beside or name in schema.read_columns]
    if unread := [name for name in missing if name not in columns]:
        raise ValueError(f"missing names {unread[0]!r}, which is no input of the model. Those are {columns}.")
    if "" in (input_names := [labels[name] for name in columns]):
        raise ExportError("'' cannot be the name of an ONNX input. Rename the column, and fit again.")
    prefix = "mte_"
    while any(name.startswith(prefix) for name in input_names):
        prefix += "_"
    graph, inputs = Graph(prefix), {}
    for name in columns:
        dtype = natural_dtype(name, trace)
        inputs[name] = Input(
            graph("Squeeze", labels[name], [1]), dtype, stand_in(name, dtype, state, missing.get(name))
        )
    dtype = "float64" if beside else state.settings.dtype
    matrix, (output,) = (
        write_output(trace, outputs, inputs, beside, dtype, graph),
        clear_of(["features"], input_names, ()),
    )

    own = [labels[name] for name in beside]
    names = [*own, *export.names] if schema.keeps_all else [*export.names, *own]
    body = helper.make_graph(
        [*graph.nodes, helper.make_node("Identity", [matrix], [output])],
        "gpu_mte",
        [_matrix(labels[name], inputs[name].dtype, 1) for name in columns],
        [_matrix(output, dtype, len(names))],
        graph.constants,
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)]
    model = helper.make_model_gen_version(body, opset_imports=opsets, producer_name="gpu_mte")
    stand_ins = {labels[name]: column.missing for name, column in inputs.items() if column.missing is not np.nan}
    helper.set_model_props(model, {"feature_names": json.dumps(names), "missing": json.dumps(stand_ins)})
    return model


def _matrix(name: str, dtype: str, width: int) -> Any:
    type = helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "string" else dtype))
    return helper.make_tensor_value_info(name, type, ["rows", width])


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
    if untidy := [name for name, tidying in trace.tidied.items() if tidying.is_needed]:
        raise ExportError(f"Column {untidy[0]!r} has cells to trim, which ONNX cannot do. Trim them before the fit.")
    if texts := [name for name in beside if inputs[name].dtype == "string"]:
        raise ExportError(
            f"remainder={state.settings.remainder!r} would put the text column {texts[0]!r} in a matrix of numbers. "
            "Use remainder='drop' in a ColumnTransformer, or to_onnx(features_only=True)."
        )
    features = graph.write_terms(outputs, write_inputs(trace, outputs, inputs, graph))
    features = graph.cast(graph.cast(features, state.settings.dtype), dtype)
    own = [graph.cast(graph("Unsqueeze", inputs[name].as_number(graph), [1]), dtype) for name in beside]
    return graph("Concat", *([*own, features] if state.schema.keeps_all else [features, *own]), axis=1)


def columns_beside(schema: Schema) -> list[Hashable]:
    return [name for name in schema.names if name not in schema.side_columns] if schema.keeps_all else list(schema.kept)
