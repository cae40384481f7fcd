"""A fitted joint model, and its predictions for new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import FIRST, UNKNOWN
from gpu_mte.data.frames import read_column
from gpu_mte.data.plain_columns import is_missing
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Coder, Key
from gpu_mte.encoding.keys.words import Words
from gpu_mte.encoding.state import State
from gpu_mte.joint.design import Design, Term
from gpu_mte.joint.quantities import Quantity
from gpu_mte.joint.texts import require_text, text_term
from gpu_mte.runtimes.python import RowCoder
from gpu_mte.sharing import cached_property


class Formula(NamedTuple):
    """What the target is regressed on. Effects lie in this order."""

    keys: Sequence[Key]
    words: Sequence[Words]
    quantities: Sequence[Quantity]

    def design(
        self, coder: Coder, n_rows: int, known: Mapping[Words, Vocabulary]
    ) -> tuple[Design, dict[Any, Vocabulary]]:
        """The rows whose codes `coder` holds, and the vocabulary of each text, which is learned unless `known`."""
        backend, vocabularies = coder.backend, {}
        terms = [Term(coder.codes[key], coder.codebooks[key].size) for key in self.keys]
        for key in self.words:
            term, vocabularies[key] = text_term(key, coder.column(key.column), known.get(key), backend)
            terms.append(term)
        numbers = backend.xp.empty((len(self.quantities), n_rows))
        for position, quantity in enumerate(self.quantities):
            numbers[position] = quantity.standardised(quantity.values(coder.column(quantity.column), backend))
        return Design(terms, numbers, backend), vocabularies


@dataclass(frozen=True, eq=False)
class JointModel:
    """On the host. Its columns are those of all targets, side by side. The keys' codebooks are in a `State`."""

    formula: Formula
    vocabularies: Mapping[Words, Vocabulary]
    effects: Array
    """(columns, effects). Those of unknown codes are zero."""
    intercepts: Array
    strengths: Array
    """(targets, keys and words)."""
    n_sweeps: int

    def predict(self, coder: Coder, n_rows: int) -> Array:
        """(columns, rows), for the rows whose codes `coder` holds."""
        design, _ = self.formula.design(coder, n_rows, self.vocabularies)
        return design.predict(coder.backend.asarray(self.effects[None]), coder.backend.asarray(self.intercepts[None]))

    def sizes(self, state: State) -> list[int]:
        """How many effects each key has, then each text, then the slopes."""
        keys, words, quantities = self.formula
        sizes = [state.codebooks[key].size for key in keys] + [self.vocabularies[key].size for key in words]
        return [*sizes, len(quantities)]


class RowPredictor:
    """`JointModel.predict` for one row."""

    def __init__(self, model: JointModel, state: State, coder: RowCoder) -> None:
        self._model, self._coder = model, coder
        starts = accumulate(model.sizes(state), initial=0)
        self._keys = [(state.schema.keys.index(key), next(starts)) for key in model.formula.keys]
        self._words = [(key, next(starts)) for key in model.formula.words]
        self._slopes = list(enumerate(model.formula.quantities, next(starts)))

    def predict(self, row: Mapping[Any, Any], codes: Sequence[int]) -> Array:
        """`codes` are the row's, from the coder."""
        positions = [start + codes[number] for number, start in self._keys]
        factors = [1.0] * len(positions)
        for key, start in self._words:
            text = self._coder.value(row, key.column)
            if not isinstance(text, str) and not is_missing(text):
                require_text(read_column([text], key.column))
            words, known = key.split(text) if isinstance(text, str) else [], self._word_codes[key]
            positions += [start + known.get(word, UNKNOWN) for word in words]
            factors += [len(words) ** -0.5 for _ in words]
        for position, quantity in self._slopes:
            positions.append(position)
            factors.append(quantity.standardised(quantity.value(self._coder.value(row, quantity.column))))
        return self._model.effects.take(positions, axis=1) @ np.array(factors) + self._model.intercepts

    @cached_property
    def _word_codes(self) -> dict[Words, dict[str, int]]:
        return {
            key: {word: code for code, word in enumerate(vocabulary.to_numpy().tolist(), FIRST)}
            for key, vocabulary in self._model.vocabularies.items()
        }
