"""ONNX nodes, added one call at a time. A tensor goes by its name, and anything else that is passed is a constant."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from gpu_mte.arrays import Array
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.symbolic import unsupported

OPSET, ML_OPSET, ML_DOMAIN = 13, 2, "ai.onnx.ml"
"""As old as the operators allow, so that old runtimes will do."""

MAX_BYTES = 2**31 - 2**20

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "log": "Log",
    "sqrt": "Sqrt",
    "maximum": "Max",
    "minimum": "Min",
    "greater": "Greater",
    "less": "Less",
    "where": "Where",
}


class Graph:
    def __init__(self, prefix: str) -> None:
        """No tensor outside this graph may have a name that starts with `prefix`."""
        self._prefix, self._n_bytes = prefix, 0
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, note: str = "", **attributes: Any) -> str:
        """Adds a node, and gives its output. A runtime's error quotes the `note`."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        output = f"{self._prefix}{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], f"{note} {output}".lstrip(), **attributes))
        self._count(self.nodes[-1].ByteSize())
        return output

    def constant(self, values: Any) -> str:
        array, name = np.asarray(values), f"{self._prefix}constant{len(self.constants)}"
        self._count(array.nbytes)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, tensor: str, dtype: str) -> str:
        return self("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def choose(self, flags: Any, chosen: Any, otherwise: Any) -> str:
        return self("Where", flags, chosen, otherwise)

    def apply(self, operation: str, *operands: Any) -> str:
        """See `Language`."""
        if operation not in _OPERATORS:
            raise unsupported(operation)
        return self(_OPERATORS[operation], *(term if isinstance(term, str) else float(term) for term in operands))

    def find(self, tensor: str, keys: list[Any], values: Any, default: int) -> str:
        """The value of each element among `keys`, which are text or integers."""
        kind = "keys_strings" if isinstance(keys[0], str | bytes) else "keys_int64s"
        attributes = {kind: keys, "values_int64s": np.asarray(values).tolist(), "default_int64": default}
        return self("LabelEncoder", tensor, domain=ML_DOMAIN, **attributes)

    def count_at_or_below(self, doubles: str, edges: Array) -> str:
        """`searchsorted(edges, doubles, "right")`, by halving. NaN gets 0."""
        n_steps = max(len(edges).bit_length(), 1)
        padded = self.constant(np.concatenate([[np.nan], edges, np.full(2**n_steps - len(edges) - 1, np.nan)]))
        count: Any = 0
        for step in 2 ** np.arange(n_steps)[::-1]:
            more = self("Add", count, step)
            edge = self("Gather", padded, more)
            count = self.choose(self("Or", self("Less", edge, doubles), self("Equal", edge, doubles)), more, count)
        return str(count)

    def _count(self, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        if self._n_bytes > MAX_BYTES:
            raise ExportError("The model would be over the 2 GB that ONNX allows. Prune the encoder, or drop crosses.")
