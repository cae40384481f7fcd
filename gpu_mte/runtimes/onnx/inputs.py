"""The type of each input, what stands for a missing value in it, and the nodes that give the rows their codes."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, UNKNOWN, NumpyBackend
from gpu_mte.data.column import EMPTY, FLOAT, INTEGER, ValueType
from gpu_mte.data.frames import read_column
from gpu_mte.data.vocabulary import Vocabulary, convert
from gpu_mte.encoding.keys.base import Calibration, ColumnKey, Key, SingleKey
from gpu_mte.encoding.keys.bins import Bins
from gpu_mte.encoding.state import State
from gpu_mte.errors import DataWarning, ExportError, warn
from gpu_mte.runtimes import code_of_missing, refusals
from gpu_mte.runtimes.onnx.graph import Graph
from gpu_mte.runtimes.trace import Term, Trace, in_order

_STAND_INS: dict[str, tuple[Any, ...]] = {"string": ("", "<missing>"), "int64": (-(2**63), 2**63 - 1)}
_DTYPES = {"text": "string", "uuid": "string", "float64": "float64", "empty": "float64"}


class Input(NamedTuple):
    """One column, as a tensor of shape (rows,)."""

    tensor: str
    dtype: str
    """"string", "int64", "float32" or "float64"."""
    missing: Any
    """What stands for a missing value."""

    def as_double(self, graph: Graph) -> str:
        return self.tensor if self.dtype == "float64" else graph.cast(self.tensor, "float64")

    def as_number(self, graph: Graph) -> str:
        """Doubles, with NaN for a missing value."""
        return graph.choose(self.is_missing(graph), np.nan, self.as_double(graph))

    def is_missing(self, graph: Graph) -> str:
        if self.dtype == "string":
            return graph.cast(graph.find(self.tensor, [self.missing], [1], 0), "bool")
        if self.dtype == "int64":
            return graph("Equal", self.tensor, self.missing)
        return graph("Not", graph("Equal", self.tensor, self.tensor))


def write_inputs(
    trace: Trace, outputs: Sequence[Term], inputs: Mapping[Hashable, Input], graph: Graph
) -> dict[Term, str]:
    """A tensor for each input of the traced formula."""
    tensors = {trace.codes[key]: codes for key, codes in _code_keys(trace.state, inputs, graph).items()}
    for term in in_order(outputs):
        if term.operation == "missing":
            tensors[term] = inputs[term.data.column].is_missing(graph)
        elif term.operation == "number":
            tensors[term] = number = inputs[term.data.column].as_number(graph)
            if term.data.is_finite:
                message = f"Column {trace.state.schema.labels[term.data.column]} has infinite values"
                tensors[term] = graph.unless(graph("Equal", graph("Abs", number), np.inf), message, number, "float64")
    return tensors


def _code_keys(state: State, inputs: Mapping[Hashable, Input], graph: Graph) -> dict[Key, str]:
    codes: dict[Key, str] = {}
    found: dict[tuple[str, str, int], str] = {}  # Crosses that begin alike share those steps.
    for key in state.schema.keys:
        if isinstance(key, SingleKey):
            codes[key] = _code_single(key, state, inputs[key.column], graph)
            continue
        codebook, left = state.codebooks[key], codes[key.parts[0]]
        for step, size, part in zip(codebook.steps, codebook.part_sizes, key.parts[1:], strict=True):
            if (left, codes[part], id(step)) not in found:
                pairs = graph("Add", graph("Mul", left, size), codes[part])
                keys = [-1, *to_host(step.values).tolist()]  # An empty list of keys is not allowed.
                found[left, codes[part], id(step)] = graph.find(
                    pairs, keys, [UNKNOWN, *range(FIRST, step.size)], UNKNOWN
                )
            left = found[left, codes[part], id(step)]
        codes[key] = left
    return codes


def _code_single(key: SingleKey, state: State, column: Input, graph: Graph) -> str:
    if isinstance(key, Bins):  # `natural_dtype` has refused all keys but these two.
        known = _bins(key, state.codebooks[key], state.schema.calibrations.get(key, ()), column, graph)
    else:
        known = _column(key, state.codebooks[key], column, graph)
    codes = graph.choose(column.is_missing(graph), code_of_missing(key, state), known)
    for code, message in refusals(key, state).items():
        codes = graph.unless(graph("Equal", codes, code), message, codes, "int64")
    return codes


def _column(key: SingleKey, vocabulary: Vocabulary, column: Input, graph: Graph) -> Any:
    values, codes = to_host(vocabulary.values), np.arange(FIRST, vocabulary.size)
    if column.dtype == "string":
        return graph.find(column.tensor, values.to_pylist(), codes, UNKNOWN) if len(codes) else UNKNOWN
    values, are_exact = convert(values, vocabulary.type, INTEGER if column.dtype == "int64" else FLOAT)
    if column.dtype == "float32":
        with np.errstate(over="ignore"):
            are_exact &= values.astype("float32") == values
    if not are_exact.all():
        raise ExportError(
            f"Column {key.column!r} has categories that {column.dtype} cannot hold exactly, so they would never match. "
            "Give its input a wider type, or convert it to text before the fit."
        )
    if not len(codes):
        return UNKNOWN
    if column.dtype == "int64":
        return graph.find(column.tensor, values.tolist(), codes, UNKNOWN)
    order, doubles = values.argsort(), column.as_double(graph)
    count = graph.count_at_or_below(doubles, values[order])
    is_found = graph("Equal", graph("Gather", np.append(np.nan, values[order]), count), doubles)
    return graph.choose(is_found, graph("Gather", np.append(UNKNOWN, codes[order]), count), UNKNOWN)


def _bins(key: Bins, vocabulary: Vocabulary, calibration: Calibration, column: Input, graph: Graph) -> Any:
    edges, codes = np.array(calibration, dtype=float), np.full(len(calibration) + 1, UNKNOWN)
    codes[np.searchsorted(edges, to_host(vocabulary.values), side="right")] = np.arange(FIRST, vocabulary.size)
    if column.dtype == "float32":
        edges = _as_float32(key, edges)
    return graph("Gather", codes, graph.count_at_or_below(column.as_double(graph), edges))


def _as_float32(key: Bins, edges: Array) -> Array:
    """A value on an edge stays on it if both are rounded alike.

    A given edge that rounds down is refused: `transform` puts the float64 9.99 above 9.99, and the float32 below.
    """
    with np.errstate(over="ignore"):
        rounded = edges.astype("float32").astype("float64")
    if (rounded[1:] == rounded[:-1]).any() or (not key.samples_rows and (rounded < edges).any()):
        raise ExportError(
            f"Column {key.column!r} has edges of bins that float32 cannot hold, so values on them would fall into the "
            "wrong bin. Give its input the type DoubleTensorType."
        )
    return rounded


def require_timeless(state: State) -> None:
    if state.history is not None:
        raise ExportError(
            f"Expanding(time={state.history.rule.time!r}) encodes each row as of its own time, which the ONNX export "
            "cannot express. Use to_sql or transform_one, or pass time= to fit for encodings that stand still."
        )


def natural_dtype(name: Hashable, trace: Trace) -> str:
    """A column that is only binned, or passes through, is taken for floats."""
    for key in trace.state.schema.single_keys:
        if key.column == name and not isinstance(key, ColumnKey | Bins):
            raise ExportError(
                f"{key!r} cannot be written in ONNX, which has only numbers and text. Compute its categories as a "
                "column of integers, and encode that."
            )
    vocabulary, kind = _vocabulary(name, trace.state), trace.kinds.get(name, "number")
    type = vocabulary.type if vocabulary is not None else FLOAT if kind == "number" else ValueType(kind)
    if type.name not in _DTYPES and type.kind != "number":
        raise ExportError(
            f"Column {name!r} holds {type.kind} values, for which ONNX has no type. Convert it to text or to integers "
            "before the fit."
        )
    return _DTYPES.get(type.name, "int64")


def require_same_kind(name: Hashable, dtype: str, trace: Trace) -> None:
    vocabulary = _vocabulary(name, trace.state)
    is_text = natural_dtype(name, trace) == "string"
    if is_text != (dtype == "string") and (vocabulary is None or vocabulary.type != EMPTY):
        raise ExportError(
            f"Column {name!r} must be {'text' if is_text else 'numbers'} here, but its ONNX input is {dtype}. Give "
            "it another type, or keep it from passing through the encoder."
        )


def stand_in(name: Hashable, dtype: str, state: State, chosen: Any = None) -> Any:
    """Only floats have a NaN, so another type gives up one value that is not a category."""
    if dtype not in _STAND_INS:
        if chosen is not None and chosen == chosen:
            raise ValueError(f"Column {name!r} holds floats, so NaN is its missing value. Leave it out of missing.")
        return np.nan
    if chosen is not None and not isinstance(chosen, str if dtype == "string" else Integral):
        raise ValueError(f"The input for column {name!r} is {dtype}, so {chosen!r} cannot stand for missing in it.")
    candidates = _STAND_INS[dtype] if chosen is None else (chosen,)
    free = [value for value in candidates if not _is_category(value, name, state)]
    if not free:
        raise ExportError(
            f"{candidates[-1]!r} is a category of column {name!r}, so it cannot stand for missing. Choose another "
            "value with to_onnx(missing=...)."
        )
    if free[0] != candidates[0]:
        warn(
            f"{candidates[0]!r} is a category of column {name!r}, so pass {free[0]!r} to the ONNX model for a missing "
            "value. to_onnx(missing=...) chooses another.",
            DataWarning,
        )
    return free[0] if dtype == "string" else int(free[0])


def _vocabulary(name: Hashable, state: State) -> Vocabulary | None:
    return state.codebooks.get(ColumnKey(name))


def _is_category(value: Any, name: Hashable, state: State) -> bool:
    vocabulary = _vocabulary(name, state)
    if vocabulary is None or vocabulary.type.name == "uuid":
        return False
    return bool(vocabulary.find(read_column([value], name), NumpyBackend())[0] >= FIRST)
