"""ONNX nodes, added one call at a time. A tensor goes by its name, and anything else that is passed is a constant."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from gpu_mte.arrays import Array
from gpu_mte.errors import ExportError
from gpu_mte.runtimes.trace import Term, in_order, spelling

OPSET, ML_OPSET, ML_DOMAIN = 13, 2, "ai.onnx.ml"
"""As old as the operators allow, so that old runtimes will do."""

MAX_BYTES = 2**31 - 2**20

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "log": "Log",
    "sqrt": "Sqrt",
    "maximum": "Max",
    "minimum": "Min",
    "greater": "Greater",
    "less": "Less",
    "equal": "Equal",
    "bitwise_and": "And",
    "bitwise_or": "Or",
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

    def write_terms(self, outputs: Sequence[Term], inputs: Mapping[Term, str]) -> str:
        """The outputs side by side, as (rows, columns) doubles. The inputs are (rows,) tensors."""
        written: dict[Term, str] = {}
        for term in in_order(outputs, is_leaf=lambda term: term.operation == "take"):
            if term in inputs:
                written[term] = self("Unsqueeze", self.cast(inputs[term], "bool" if term.is_flag else "float64"), [1])
            elif term.operation == "isnan":
                written[term] = self("Not", self("Equal", written[term.args[0]], written[term.args[0]]))
            elif term.operation in ("constant", "take"):
                values = self.constant(term.data if term.is_flag else term.data.astype("float64"))
                written[term] = self("Gather", values, inputs[term.args[0]]) if term.args else values
            elif term.operation == "greater_equal":  # Runtimes lack it for doubles.
                args = [written[arg] for arg in term.args]
                written[term] = self("Or", self("Greater", *args), self("Equal", *args))
            else:
                written[term] = self(spelling(_OPERATORS, term), *(written[arg] for arg in term.args))
        columns = [self.cast(written[term], "float64") if term.is_flag else written[term] for term in outputs]
        return self("Concat", *columns, axis=1)

    def unless(self, flags: str, message: str, tensor: str, dtype: str) -> str:
        """The tensor, or an error if a flag is set. A graph cannot raise, but an index out of bounds is an error."""
        return self("Add", tensor, self("Gather", np.zeros(1, dtype), self.cast(flags, "int64"), note=message))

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
