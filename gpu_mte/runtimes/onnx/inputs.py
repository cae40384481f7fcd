"""The type of each input, what stands for a missing value in it, and the nodes that give the rows their codes."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np

from gpu_mte.arrays import to_host
from gpu_mte.backends import FIRST, HOST, UNKNOWN
from gpu_mte.data.column import EMPTY, FLOAT, INTEGER, ValueType
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary, convert
from gpu_mte.encoding.keys.base import ColumnKey, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.errors import DataWarning, ExportError, warn
from gpu_mte.runtimes.onnx.graph import Graph
from gpu_mte.runtimes.trace import Trace, code_of_missing, refusals

_STAND_INS: dict[str, tuple[Any, ...]] = {"string": ("", "<missing>"), "int64": (-(2**63), 2**63 - 1)}
_DTYPES = {"text": "string", "uuid": "string", "float64": "float64", "empty": "float64"}


class Input:
    """One column, as a tensor of shape (rows,)."""

    def __init__(
        self, name: Hashable, tensor: str, trace: Trace, graph: Graph, dtype: str | None = None, missing: Any = None
    ) -> None:
        """`dtype` is "string", "int64", "float32" or "float64". It and `missing` are the user's choices, if any."""
        self._name, self._tensor, self._state, self._graph = name, tensor, trace.state, graph
        self._vocabulary: Vocabulary | None = trace.state.codebooks.get(ColumnKey(name))
        for key in trace.state.schema.single_keys:
            if key.column == name and not isinstance(key, ColumnKey | Bins):
                raise ExportError(
                    f"{key!r} cannot be written in ONNX, which has only numbers and text. Compute its categories as a "
                    "column of integers, and encode that."
                )
        # A column that is only binned, or passes through, is taken for floats.
        kind = trace.kinds.get(name, "number")
        type = self._vocabulary.type if self._vocabulary is not None else FLOAT if kind == "number" else ValueType(kind)
        if type.name not in _DTYPES and type.kind != "number":
            raise self._refusal(f"holds {type.kind} values, for which ONNX has no type", "Fit on text or integers")
        natural = _DTYPES.get(type.name, "int64")
        self.dtype = dtype or natural
        if (natural == "string") != (self.dtype == "string") and type != EMPTY:
            raise self._refusal(
                f"must be {'text' if natural == 'string' else 'numbers'} here, but its ONNX input is {dtype}",
                "Give it another type, or keep it from passing through the encoder",
            )
        self.missing = self._stand_in(missing)

    def is_missing(self) -> str:
        if self.dtype in _STAND_INS:
            return self._graph.cast(self._graph.code(self._tensor, [self.missing]), "bool")
        return self._graph.is_nan(self._tensor)

    def as_number(self, is_finite: bool = False) -> str:
        """Doubles, with NaN for a missing value."""
        graph = self._graph
        doubles = graph("Where", self.is_missing(), np.nan, graph.cast(self._tensor, "float64"))
        if not is_finite:
            return doubles
        message = f"Column {self._state.schema.labels[self._name]} has infinite values"
        return graph.unless(graph("Equal", graph("Abs", doubles), np.inf), message, doubles, "float64")

    def codes(self, key: SingleKey) -> str:
        graph = self._graph
        known = self._bins(key) if isinstance(key, Bins) else self._values(self._state.codebooks[key])
        codes = graph("Where", self.is_missing(), code_of_missing(key, self._state), known)
        for code, message in refusals(key, self._state).items():
            codes = graph.unless(graph("Equal", codes, code), message, codes, "int64")
        return codes

    def _values(self, vocabulary: Vocabulary) -> str:
        graph = self._graph
        if self.dtype == "string":
            return graph.code(self._tensor, vocabulary.to_numpy().tolist())
        values, are_exact = convert(
            to_host(vocabulary.values), vocabulary.type, INTEGER if self.dtype == "int64" else FLOAT
        )
        with np.errstate(over="ignore"):
            if not (are_exact & (values.astype(self.dtype) == values)).all():
                raise self._refusal(
                    f"has categories that {self.dtype} cannot hold exactly, so they would never match",
                    "Give its input a wider type, or convert it to text before the fit",
                )
        if self.dtype == "int64":
            return graph.code(self._tensor, values.tolist())
        order, doubles = values.argsort(), self.as_number()
        count = graph.count_at_or_below(doubles, values[order])
        is_found = graph("Equal", graph("Gather", np.append(np.nan, values[order]), count), doubles)
        return graph("Where", is_found, graph("Gather", np.append(UNKNOWN, FIRST + order), count), UNKNOWN)

    def _bins(self, key: Bins) -> str:
        """With float32, a value on an edge stays on it if both are rounded alike.

        A given edge that rounds down is refused: `transform` puts the float64 9.99 above 9.99, and the float32 below.
        """
        edges, vocabulary = np.array(self._state.schema.calibrations.get(key, ()), float), self._state.codebooks[key]
        codes = np.full(len(edges) + 1, UNKNOWN)
        codes[np.searchsorted(edges, to_host(vocabulary.values), side="right")] = np.arange(FIRST, vocabulary.size)
        with np.errstate(over="ignore"):
            rounded = edges.astype("float32").astype("float64") if self.dtype == "float32" else edges
        if (rounded[1:] == rounded[:-1]).any() or (not key.samples_rows and (rounded < edges).any()):
            raise self._refusal(
                "has edges of bins that float32 cannot hold, so values on them would fall into the wrong bin",
                "Give its input the type DoubleTensorType",
            )
        return self._graph("Gather", codes, self._graph.count_at_or_below(self.as_number(), rounded))

    def _stand_in(self, chosen: Any) -> Any:
        """Only floats have a NaN, so another type gives up one value that is not a category."""
        name, dtype = self._name, self.dtype
        if dtype not in _STAND_INS:
            if chosen is not None and chosen == chosen:
                raise ValueError(f"Column {name!r} holds floats, so NaN is its missing value. Leave it out of missing.")
            return None
        if chosen is not None and not isinstance(chosen, str if dtype == "string" else Integral):
            raise ValueError(f"The input for column {name!r} is {dtype}, so {chosen!r} cannot stand for missing in it.")
        free = candidates = list(_STAND_INS[dtype]) if chosen is None else [chosen]
        if self._vocabulary is not None and self._vocabulary.type.name != "uuid":
            codes = self._vocabulary.find(read_column(candidates, name), HOST)
            free = [value for value, code in zip(candidates, codes, strict=True) if code == UNKNOWN]
        taken = f"{candidates[0]!r} is a category of column {name!r}"
        remedy = "Choose another with to_onnx(missing=...)."
        if not free:
            raise ExportError(f"{taken}, so it cannot stand for missing. {remedy}")
        if free[0] != candidates[0]:
            warn(f"{taken}, so pass {free[0]!r} to the ONNX model for a missing value. {remedy}", DataWarning)
        return free[0] if dtype == "string" else int(free[0])

    def _refusal(self, cause: str, remedy: str) -> ExportError:
        return ExportError(f"Column {self._name!r} {cause}. {remedy}.")
