"""`to_onnx`: a model with an input for each column, and one output matrix."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gpu_mte.encoding.naming import clear_of
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.onnx.codes import Input
from gpu_mte.runtimes.onnx.features import columns_beside, write_output
from gpu_mte.runtimes.onnx.graph import ML_DOMAIN, ML_OPSET, OPSET, Graph
from gpu_mte.runtimes.onnx.inputs import natural_dtype, require_timeless, stand_in

_TYPES = {
    "string": TensorProto.STRING,
    "int64": TensorProto.INT64,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
}


def to_onnx(fitted: Fitted, missing: Mapping[Any, Any], features_only: bool) -> Any:
    state, schema, labels = fitted.served, fitted.schema, fitted.schema.labels
    require_timeless(state)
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
        dtype = natural_dtype(name, state)
        inputs[name] = Input(
            graph("Squeeze", labels[name], [1]), dtype, stand_in(name, dtype, state, missing.get(name))
        )
    dtype = "float64" if beside else state.settings.dtype
    matrix, (output,) = write_output(fitted, inputs, beside, dtype, graph), clear_of(["features"], input_names, ())

    own = [labels[name] for name in beside]
    names = [*own, *fitted.names] if schema.keeps_all else [*fitted.names, *own]
    body = helper.make_graph(
        [*graph.nodes, helper.make_node("Identity", [matrix], [output])],
        "TargetEncoder",
        [helper.make_tensor_value_info(labels[name], _TYPES[inputs[name].dtype], ["rows", 1]) for name in columns],
        [helper.make_tensor_value_info(output, _TYPES[dtype], ["rows", len(names)])],
        graph.constants,
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)]
    model = helper.make_model_gen_version(body, opset_imports=opsets, producer_name="gpu_mte")
    stand_ins = {labels[name]: column.missing for name, column in inputs.items() if column.missing is not np.nan}
    helper.set_model_props(model, {"feature_names": json.dumps(names), "missing": json.dumps(stand_ins)})
    return model
