"""Running the formula on terms in place of arrays, which records it as a graph of element-wise operations.

One row, SQL and ONNX each translate that graph, so none has a formula of its own. An operation is a NumPy function by
name, or one of these:

| Operation | `data` | Value |
|---|---|---|
| constant | (width,) | That, in every row |
| code | a key | The row's code |
| number | a `Number` | The column's value as a float, or NaN |
| missing | a `Number` | Whether it has none |
| time | a field of `RowTimes` | That |
| take | a (cells, width) table | The line that its argument names |
| searchsorted | sorted values, and a side | The place of its argument among them |
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpu_mte.arrays import Array, allow_underflow
from gpu_mte.backends import MISSING, UNKNOWN
from gpu_mte.encoding.as_of import AsOf, RowTimes
from gpu_mte.encoding.evidence import Evidence
from gpu_mte.encoding.keys.base import Key, SingleKey
from gpu_mte.encoding.lookup import Lookups, codes_beneath
from gpu_mte.encoding.output import Formula, Layout
from gpu_mte.encoding.state import State
from gpu_mte.encoding.statistics import TargetStatistic
from gpu_mte.errors import ExportError

_ARITHMETIC = {"add", "subtract", "multiply", "divide"}
_TESTS = {"greater", "greater_equal", "equal", "isnan", "missing"}


class Number(NamedTuple):
    column: Hashable
    kind: str
    """The `ValueType.kind` of its training values. Times count in seconds."""
    is_finite: bool = False
    """Whether an infinity is an error."""


class Tidying(NamedTuple):
    """How `TableEncoder` reads a text column: trimmed, with a blank as missing, and respelled as a known category."""

    spellings: Mapping[str, str]
    """From a category's plain form, which ignores case, a final period and padding zeros, to the category."""
    is_needed: bool
    """Whether some training cells were untidy."""


class Term(NDArrayOperatorsMixin):
    """`width` numbers for each row. It has no axis of rows, so transposing it or adding an axis changes nothing."""

    def __init__(self, trace: "Trace", operation: str, args: Sequence["Term"] = (), data: Any = None) -> None:
        self.trace, self.operation, self.args, self.data = trace, operation, args, data
        self._parts: dict[tuple[int, ...], Term] = {}
        has_values = operation in ("constant", "take")
        self.width: int = data.shape[-1] if has_values else max((arg.width for arg in args), default=1)
        is_logic = operation.startswith("bitwise") and args[0].is_flag
        self.is_flag: bool = data.dtype == bool if has_values else operation in _TESTS or is_logic

    def __hash__(self) -> int:
        return id(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Term":
        return self.trace.apply(ufunc.__name__ if method == "__call__" else method, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> "Term":
        if function is np.searchsorted:
            table, side = operands[0], options.get("side", "left")
            return self.trace.term("searchsorted", [self], (table, side), (id(table), side))
        return self.trace.apply(function.__name__, *operands)

    def __getitem__(self, index: Any) -> "Term":
        """Only the last index counts, which chooses columns."""
        last = index[-1] if isinstance(index, tuple) else index
        if last is None or self.width == 1:
            return self
        part = last if isinstance(last, slice) else slice(last, last + 1)
        if (name := part.indices(self.width)) not in self._parts:
            if self.operation in ("constant", "take"):
                self._parts[name] = Term(self.trace, self.operation, self.args, self.data[..., part])
            else:
                self._parts[name] = self.trace.apply(self.operation, *(arg[part] for arg in self.args))
        return self._parts[name]

    @property
    def columns(self) -> list["Term"]:
        return [self[column] for column in range(self.width)]

    def as_number(self) -> "Term":
        return self.trace.apply("where", self, 1.0, 0.0) if self.is_flag else self

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.width

    def _unchanged(self, *_: Any, **__: Any) -> Self:
        return self

    T, reshape, astype = property(_unchanged), _unchanged, _unchanged

    def clip(self, low: float | None, high: float | None) -> "Term":
        raised = self if low is None else self.trace.apply("maximum", self, low)
        return raised if high is None else self.trace.apply("minimum", raised, high)

    def take_from(self, table: Array, axis: int = 0) -> Any:
        """`table.take(self, axis)`."""
        lines = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        return self.trace.term("take", [self], lines, id(table), table)


class Trace:
    """The terms of one state. Equal ones are made once, and what a key's code alone decides is worked out ahead."""

    def __init__(self, state: State, most_cells: float = math.inf) -> None:
        """A key is worked out from its sums, row by row, if its table of features would have over `most_cells`.

        The combined keys count as one table.
        """
        self.state, self.layout = state, Layout.of(state.schema, state.settings, state.targets)
        self._terms: dict[Hashable, tuple[Term, Any]] = {}
        self.kinds: dict[Hashable, str] = {}
        """Of the columns that `read` was asked for."""
        self.tidied: dict[Hashable, Tidying] = {}
        self.codes = {key: self.term("code", (), key, key) for key in state.schema.keys}
        self.times = RowTimes(*(self.term("time", (), name, name) for name in RowTimes._fields))
        cells = {key: state.codebooks[key].size * self.layout.key_width for key in self.codes}
        of_combined = sum(own for key, own in cells.items() if key.parts)
        self._tabled = {self.codes[key] for key in cells if (of_combined if key.parts else cells[key]) <= most_cells}

    @allow_underflow
    def features(self, source: Lookups | AsOf) -> list[Any]:
        """The output columns, as terms of any width."""
        formula = _TracedFormula(self.layout, self.state.settings)
        write = (
            partial(source.write, overall=source.overall_at(self.times)) if isinstance(source, AsOf) else source.write
        )
        for key, code in self.codes.items():
            write(formula, key, code)
        formula.apply_policies()
        return [formula.part(key, *part) for key in self.layout.keys for part in self.layout.parts]

    def read(self, operation: str, column: Hashable, kind: str, is_finite: bool = False) -> Term:
        """The input "number" or "missing"."""
        self.kinds[column] = kind
        return self.term(operation, (), number := Number(column, kind, is_finite), number)

    def term(self, operation: str, args: Sequence[Term], data: Any, name: Hashable = None, owner: Any = None) -> Term:
        """`name` tells `data` from other data. If it is the id of an `owner`, that is kept alive."""
        identity = operation, name, *map(id, args)
        if identity not in self._terms:
            self._terms[identity] = Term(self, operation, args, data), owner
        return self._terms[identity][0]

    def apply(self, operation: str, *operands: Any) -> Term:
        """Operations that others can express are rewritten here, so that the runtimes need few."""
        args = [operand if isinstance(operand, Term) else self._constant(operand) for operand in operands]
        if operation == "invert":
            return self.apply("equal", args[0].as_number(), 0.0)
        if operation == "less":
            return self.apply("greater", args[1], args[0])
        if operation in ("maximum", "minimum"):  # A NaN in the first stays.
            return self.apply("where", args[1] > args[0] if operation == "maximum" else args[0] > args[1], *args[::-1])
        if operation == "isinf":
            return self.apply("equal", self.apply("maximum", args[0], -args[0]), math.inf)
        if operation == "arcsinh":
            size = self.apply("maximum", args[0], -args[0])
            return self.apply("multiply", np.where(args[0] < 0, -1.0, 1.0), np.log(size + np.sqrt(size * size + 1)))
        if operation in _ARITHMETIC:
            args = [arg.as_number() for arg in args]
        if operation == "where" and args[0].operation == "constant" and args[0].width == 1:
            chosen = args[1 if args[0].data[0] else 2]
            if chosen.width == max(arg.width for arg in args):
                return chosen
        sources = {arg.args[0] if arg.operation == "take" else None for arg in args if arg.operation != "constant"}
        if len(sources) == 1 and (code := sources.pop()) in self._tabled:
            return Term(self, "take", [code], getattr(np, operation)(*(_signed(arg.data) for arg in args)))
        return self.term(operation, args, None)

    def worked_out_ahead(self, key: Key, term: Any) -> Any:
        """Replaces a combined key's term by a table of its values, and by its parents' values for an unknown code.

        The table can be made because a known combination tells the codes of all its parts.
        """
        code, are_tabled = self.codes[key], all(self.codes[own] in self._tabled for own in (key, *key.ancestors))
        if not key.parts or self.state.history is not None or not are_tabled:
            return term
        lines = {self.codes[own]: codes for own, codes in codes_beneath(self.state, key).items()}
        seen = code.take_from(evaluate(term, lines))
        return self.apply("where", code == UNKNOWN, evaluate(term, {code: np.array([UNKNOWN])}), seen)

    def _constant(self, values: Array) -> Term:
        values = np.ravel(values)
        return self.term("constant", (), values, (values.dtype, values.tobytes()))


class _TracedFormula(Formula):
    def _evaluate(self, key: Key, stat: TargetStatistic, track: int, evidence: Evidence) -> Any:
        term: Any = super()._evaluate(key, stat, track, evidence)
        return term.trace.worked_out_ahead(key, term)


def in_order(outputs: Iterable[Term], is_leaf: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """Every term that the outputs need, each after its arguments."""
    ordered: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in ordered:
            for arg in () if is_leaf(term) else term.args:
                visit(arg)
            ordered[term] = None

    for output in outputs:
        visit(output)
    return list(ordered)


def total(terms: Sequence[Any]) -> Any:
    """Their sum, added in pairs so that the graph stays shallow."""
    half = len(terms) // 2
    return terms[0].trace.apply("add", total(terms[:half]), total(terms[half:])) if half else terms[0]


def count_uses(terms: Iterable[Term], outputs: Iterable[Term]) -> Counter[Term]:
    return Counter([*outputs, *(arg for term in terms for arg in term.args)])


def evaluate(output: Term, inputs: Mapping[Term, Array]) -> Any:
    """With each row's value of some inputs. The result is (rows, width) if it needs no others, and else a term."""
    values: dict[Term, Any] = {term: rows[:, None] for term, rows in inputs.items()}
    for term in in_order([output]):
        args = [values[arg] for arg in term.args]
        if term.operation == "constant":
            values[term] = term.data
        elif all(value is arg for value, arg in zip(args, term.args, strict=True)):
            values.setdefault(term, term)
        elif term.operation == "take":
            values[term] = _signed(term.data[args[0][:, 0]])
        elif term.operation == "searchsorted":
            values[term] = np.searchsorted(term.data[0], args[0], side=term.data[1])
        else:
            values[term] = getattr(np, term.operation)(*args)
    return values[output]


def spelling(operations: Mapping[str, str], term: Term) -> str:
    """How a runtime writes the term's operation."""
    if term.operation not in operations:
        raise ExportError(f"A statistic uses {term.operation}, which cannot be written here. Leave it out of stats.")
    return operations[term.operation]


def code_of_missing(key: SingleKey, state: State) -> int:
    """As a category that was never seen, a missing value is unknown."""
    is_unseen = state.settings.handle_missing == "category" and not state.codebooks[key].has_missing
    return UNKNOWN if is_unseen else MISSING


def refusals(key: SingleKey, state: State) -> dict[int, str]:
    """For each code that an "error" policy refuses, the message."""
    policies = {UNKNOWN: state.settings.handle_unknown, MISSING: state.settings.handle_missing}
    causes, name = {UNKNOWN: "unknown categories", MISSING: "missing values"}, state.schema.labels[key.column]
    return {code: f"Column {name} has {causes[code]}" for code, policy in policies.items() if policy == "error"}


def _signed(table: Array) -> Array:
    """Whole sums are stored narrow, and would wrap around in arithmetic."""
    return table.astype(float) if table.dtype.kind == "u" else table
