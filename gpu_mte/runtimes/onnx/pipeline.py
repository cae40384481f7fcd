"""The encoder as a step of a pipeline that skl2onnx converts. The user has chosen the inputs' types and shapes."""

from collections.abc import Hashable
from typing import Any

from onnx import helper
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

from gpu_mte.errors import ExportError
from gpu_mte.runtimes.fitted import Fitted
from gpu_mte.runtimes.onnx.graph import ML_DOMAIN, ML_OPSET, OPSET, Graph
from gpu_mte.runtimes.onnx.inputs import Input, require_same_kind, require_timeless, stand_in
from gpu_mte.runtimes.onnx.model import columns_beside, write_output

_DTYPES = {"String": "string", "Float": "float32", "Double": "float64"}


def parse(fitted: Fitted, scope: Any, inputs: list[Any]) -> list[Any]:
    """Declares the output. It is float32, which is all that ONNX's classifiers take, unless every input is double."""
    require_timeless(fitted.served)
    operators = list(scope.operators.values())
    # A ColumnTransformer joins its columns into one tensor, which fails for mixed types and rounds large ids.
    for operator in operators:
        if (
            operator.type == "SklearnConcat"
            and [item.raw_name for item in inputs] == ["merged_columns"]
            and inputs[0] is operator.outputs[0]
        ):
            inputs = operators[-1].inputs = list(operator.inputs)
            del scope.operators[operator.onnx_name], scope.variables[operator.outputs[0].onnx_name]
    is_double = all(isinstance(item.type, DoubleTensorType) for item in inputs)
    shape = [None, len(fitted.names) + len(columns_beside(fitted.schema))]
    return [scope.declare_local_variable("features", (DoubleTensorType if is_double else FloatTensorType)(shape))]


def convert(fitted: Fitted, scope: Any, operator: Any, container: Any) -> None:
    if container.target_opset < OPSET:
        raise ExportError(f"TargetEncoder needs a target_opset of {OPSET} or more, got {container.target_opset}.")
    graph, state, beside = Graph(f"{operator.outputs[0].full_name}_"), fitted.served, columns_beside(fitted.schema)
    inputs = {}
    for name, (variable, position) in _match(fitted, operator.inputs).items():
        if name in beside or name in fitted.schema.read_columns:
            dtype = _DTYPES.get(type(variable.type).__name__.removesuffix("TensorType"), "int64")
            require_same_kind(name, dtype, state)
            is_flat = len(variable.type.shape) == 1
            tensor = variable.full_name if is_flat else graph("Gather", variable.full_name, position, axis=1)
            tensor = graph.cast(tensor, dtype) if dtype == "int64" else tensor
            inputs[name] = Input(tensor, dtype, stand_in(name, dtype, state))
    output = operator.outputs[0]
    matrix = write_output(
        fitted, inputs, beside, "float64" if isinstance(output.type, DoubleTensorType) else "float32", graph
    )

    for constant in graph.constants:
        container.add_initializer(constant.name, constant.data_type, list(constant.dims), constant)
    for node in graph.nodes:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        version = ML_OPSET if node.domain == ML_DOMAIN else OPSET
        container.add_node(
            node.op_type, list(node.input), list(node.output), node.domain, version, node.name, **attributes
        )
    container.add_node("Identity", [matrix], [output.full_name], name=scope.get_unique_operator_name("Identity"))


def _match(fitted: Fitted, variables: list[Any]) -> dict[Hashable, tuple[Any, int]]:
    """Each column's variable, and its position there. As for frames: by name if the names allow, else by position."""
    schema = fitted.schema
    needed = [*schema.read_columns, *columns_beside(schema)]
    own = [name for name in schema.names if name not in schema.side_columns]
    unstated = len(own) if len(variables) == 1 else 1
    columns = [
        (variable, position)
        for variable in variables
        for position in range(1 if len(variable.type.shape) == 1 else variable.type.shape[1] or unstated)
    ]
    by_name = {variable.raw_name: (variable, 0) for variable in variables}
    if len(columns) == len(variables) and all(schema.labels[name] in by_name for name in needed):
        return {name: by_name[schema.labels[name]] for name in needed}
    for names in (own, schema.names):
        if len(names) == len(columns):
            return dict(zip(names, columns, strict=True))
    raise ExportError(
        f"The ONNX inputs have {len(columns)} columns, but the encoder was fitted on {list(schema.names)}. Give an "
        "input for each, by name or in that order."
    )
