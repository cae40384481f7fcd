"""ONNX nodes, added one call at a time. A tensor goes by its name, and anything else that is passed is a constant."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, UNKNOWN
from gpu_mte.errors import ExportError

OPSETS = {"": 13, "ai.onnx.ml": 2}
"""By domain. They are as old as the operators allow, so that old runtimes will do."""

MAX_BYTES = 2**31 - 2**20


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
        self._n_bytes += self.nodes[-1].ByteSize()
        if self._n_bytes > MAX_BYTES:
            raise ExportError("The model would be over the 2 GB that ONNX allows. Prune the encoder, or drop crosses.")
        return output

    def constant(self, values: Any) -> str:
        self._n_bytes += np.asarray(values).nbytes
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"{self._prefix}{len(self.constants)}"))
        return str(self.constants[-1].name)

    def cast(self, tensor: str, dtype: str) -> str:
        return self("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def is_nan(self, tensor: str) -> str:
        return self("Not", self("Equal", tensor, tensor))

    def at_least(self, a: str, b: str) -> str:
        """Runtimes lack GreaterOrEqual for doubles."""
        return self("Or", self("Greater", a, b), self("Equal", a, b))

    def unless(self, flags: str, message: str, tensor: str, dtype: str) -> str:
        """The tensor, or an error if a flag is set. A graph cannot raise, but an index out of bounds is an error."""
        return self("Add", tensor, self("Gather", np.zeros(1, dtype), self.cast(flags, "int64"), note=message))

    def code(self, tensor: str, values: list[Any]) -> str:
        """The code of each element among `values`, which are text or integers."""
        if not values:  # An empty list of keys is not allowed.
            return self("Expand", UNKNOWN, self("Shape", tensor))
        keys: dict[str, Any] = {"keys_strings" if isinstance(values[0], str) else "keys_int64s": values}
        codes = list(range(FIRST, FIRST + len(values)))
        return self("LabelEncoder", tensor, domain="ai.onnx.ml", values_int64s=codes, default_int64=UNKNOWN, **keys)

    def count_at_or_below(self, doubles: str, edges: Array) -> str:
        """`searchsorted(edges, doubles, "right")`, by halving. NaN gets 0."""
        n_steps = max(len(edges).bit_length(), 1)
        padded = self.constant(np.concatenate([[np.nan], edges, np.full(2**n_steps - len(edges) - 1, np.nan)]))
        count = self.constant(0)
        for step in 2 ** np.arange(n_steps)[::-1]:
            more = self("Add", count, step)
            count = self("Where", self.at_least(doubles, self("Gather", padded, more)), more, count)
        return count
