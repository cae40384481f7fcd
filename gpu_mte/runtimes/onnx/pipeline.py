"""The encoder as a step of a pipeline that skl2onnx converts. The user has chosen the inputs' types and shapes."""

import re
from collections.abc import Hashable
from typing import Any

from onnx import helper
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType

from gpu_mte.encoding.schema import Schema
from gpu_mte.errors import ExportError
from gpu_mte.runtimes import Export
from gpu_mte.runtimes.onnx import columns_beside, traced, write_output
from gpu_mte.runtimes.onnx.graph import OPSETS, Graph
from gpu_mte.runtimes.onnx.inputs import Input

_DTYPES = {StringTensorType: "string", FloatTensorType: "float32", DoubleTensorType: "float64"}


def parse(export: Export, scope: Any, inputs: list[Any]) -> list[Any]:
    """Declares the output. It is float32, which is all that ONNX's classifiers take, unless every input is double."""
    operators = list(scope.operators.values())
    # A ColumnTransformer joins its columns into one tensor, which fails for mixed types and rounds large ids.
    is_merged = [item.raw_name for item in inputs] == ["merged_columns"]
    for operator in operators if is_merged else ():
        if operator.type == "SklearnConcat" and inputs[0] is operator.outputs[0]:
            inputs = operators[-1].inputs = list(operator.inputs)
            del scope.operators[operator.onnx_name], scope.variables[operator.outputs[0].onnx_name]
    is_double = all(isinstance(item.type, DoubleTensorType) for item in inputs)
    shape = [None, len(export.names) + len(columns_beside(export.fitted.schema))]
    return [scope.declare_local_variable("features", (DoubleTensorType if is_double else FloatTensorType)(shape))]


def convert(export: Export, scope: Any, operator: Any, container: Any) -> None:
    if container.target_opset < OPSETS[""]:
        raise ExportError(f"The encoder needs a target_opset of {OPSETS['']} or more, got {container.target_opset}.")
    (trace, outputs), schema, (output,) = traced(export), export.fitted.schema, operator.outputs
    graph, beside, inputs = Graph(f"{output.full_name}_"), columns_beside(schema), {}
    are_named = all(variable in scope.input_variables for variable in operator.inputs)
    for name, (variable, position) in _match(schema, operator.inputs, are_named).items():
        if name in beside or name in schema.read_columns:
            dtype, is_flat = _dtype(variable), len(variable.type.shape) == 1
            tensor = variable.full_name if is_flat else graph("Gather", variable.full_name, position, axis=1)
            inputs[name] = Input(name, graph.cast(tensor, dtype) if dtype == "int64" else tensor, trace, graph, dtype)
    matrix = write_output(trace, outputs, inputs, beside, _dtype(output), graph)

    for constant in graph.constants:
        container.add_initializer(constant.name, constant.data_type, list(constant.dims), constant)
    for node in graph.nodes:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        ends = list(node.input), list(node.output)
        container.add_node(node.op_type, *ends, node.domain, OPSETS[node.domain], node.name, **attributes)
    container.add_node("Identity", [matrix], [output.full_name], name=scope.get_unique_operator_name("Identity"))


def _dtype(variable: Any) -> str:
    return _DTYPES.get(type(variable.type), "int64")


def _match(schema: Schema, variables: list[Any], are_named: bool) -> dict[Hashable, tuple[Any, int]]:
    """Each column's variable, and its position there. As for frames: by name if both sides have names.

    The user has named the variables if they are the model's inputs, and not those that an earlier step gives.
    """
    needed = [*schema.read_columns, *columns_beside(schema)]
    own = [name for name in schema.names if name not in schema.side_columns]
    unstated = len(own) if len(variables) == 1 else 1
    columns = [
        (variable, position)
        for variable in variables
        for position in range(1 if len(variable.type.shape) == 1 else variable.type.shape[1] or unstated)
    ]
    if len(columns) == len(variables):
        for spell in (str, _as_skl2onnx_spells):
            by_name = {spell(variable.raw_name): (variable, 0) for variable in variables}
            wanted = {name: spell(schema.labels[name]) for name in needed}
            if len(by_name) == len(variables) and len(by_name.keys() & wanted.values()) == len(wanted):
                return {name: by_name[label] for name, label in wanted.items()}
        if are_named and schema.has_names and len(own) > 1:
            raise ExportError(
                f"The ONNX inputs are called {[variable.raw_name for variable in variables]}, but the encoder needs "
                f"{list(wanted)}. Name each input for its column."
            )
    for names in (own, schema.names):
        if len(names) == len(columns):
            return dict(zip(names, columns, strict=True))
    raise ExportError(
        f"The ONNX inputs have {len(columns)} columns, but the encoder was fitted on {list(schema.names)}. Give an "
        "input for each, by name or in that order."
    )


def _as_skl2onnx_spells(name: str) -> str:
    return re.sub(r"[^\w+]|^(?=[0-9])", "_", name)
