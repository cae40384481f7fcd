"""Arrays of expressions. Given these, a statistic's own formula writes itself out as SQL or as ONNX nodes."""

from typing import Any, Protocol, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpu_mte.errors import ExportError


class Language(Protocol):
    def apply(self, operation: str, *operands: Any) -> Any:
        """The expression for the NumPy function of this name. Each operand is an expression or a number."""


class Symbolic(NDArrayOperatorsMixin):
    """It indexes and broadcasts like a NumPy array, and hands each element-wise operation to its language."""

    def __init__(self, terms: Any, language: Language) -> None:
        self.terms, self._language = terms, language

    @classmethod
    def row(cls, terms: list[Any], language: Language) -> Self:
        """Of shape (1, terms): to a formula, one row stands for all."""
        return cls(np.fromiter(terms, dtype=object, count=len(terms))[None], language)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.terms.shape)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.terms[index], self._language)

    def reshape(self, *shape: int) -> Self:
        return type(self)(self.terms.reshape(*shape), self._language)

    def clip(self, low: Any, high: Any) -> Any:
        raised = self if low is None else self._apply("maximum", (self, low))
        return raised if high is None else self._apply("minimum", (raised, high))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Self:
        if method != "__call__" or options:
            raise unsupported(f"{ufunc.__name__}.{method}")
        return self._apply(ufunc.__name__, inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Self:
        if function is not np.where:
            raise unsupported(function.__name__)
        return self._apply("where", inputs)

    def _apply(self, operation: str, inputs: Any) -> Self:
        each = np.frompyfunc(lambda *operands: self._language.apply(operation, *operands), len(inputs), 1)
        terms = each(*(item.terms if isinstance(item, Symbolic) else item for item in inputs))
        return type(self)(terms, self._language)


def unsupported(operation: str) -> ExportError:
    return ExportError(f"A statistic uses {operation}, which this export cannot express. Leave it out of stats.")
