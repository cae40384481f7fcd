"""The rows of a joint model, as codes and numbers, and the products with them that fitting needs.

In the formulas X is the one-hot matrix of all terms and W the row weights. X is never built: multiplying by it is a
gather, and by its transpose a grouped sum. The last axis of every table runs over the effects of all terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend, Response
from gpu_mte.backends.threads import split
from gpu_mte.encoding.keys.words import Bag
from gpu_mte.sharing import cached_property


class Term(NamedTuple):
    """A key, which has an effect for each code; or a text, whose codes get the effects of their words."""

    codes: Array
    n_codes: int
    bag: Bag | None = None

    def to_codes(self, effects: Array, backend: Backend) -> Array:
        if self.bag is None:
            return effects
        return backend.linked_sums(effects, self.bag.words, self.bag.texts, self.bag.shares, self.n_codes)

    def to_effects(self, sums: Array, backend: Backend, squared: bool = False) -> Array:
        if self.bag is None:
            return sums
        shares = self.bag.shares**2 if squared else self.bag.shares
        return backend.linked_sums(sums, self.bag.texts, self.bag.words, shares, self.bag.vocabulary.size)


class Sample(NamedTuple):
    """The rows that each model learns from. Model f leaves fold f out, and the last model takes every row."""

    weights: Array | None
    folds: Array | None = None
    n_folds: int = 0


@dataclass(frozen=True)
class Design:
    terms: Sequence[Term]
    numbers: Array
    """(columns, rows), standardised. Their slopes come after the effects of the terms."""
    backend: Backend

    @cached_property
    def sizes(self) -> list[int]:
        """The number of effects of each term, and then of slopes, of which there may be none."""
        sizes = [term.n_codes if term.bag is None else term.bag.vocabulary.size for term in self.terms]
        return [*sizes, len(self.numbers)]

    @property
    def n_effects(self) -> int:
        return sum(self.sizes)

    @property
    def n_rows(self) -> int:
        return int(self.numbers.shape[1])

    @cached_property
    def is_key(self) -> Array:
        """For each effect, whether it is a key's, as opposed to a word's or a slope."""
        return self.spread(self.backend.asarray(np.array([*(term.bag is None for term in self.terms), False])))

    def by_term(self, table: Array) -> Array:
        """The sum over the effects of each term, and over the slopes."""
        return self.backend.xp.stack([table[..., span].sum(axis=-1) for span in spans(self.sizes)], axis=-1)

    def spread(self, by_term: Array) -> Array:
        """Each term's value, repeated for each of its effects."""
        return by_term.take(self._term_numbers, axis=-1) if self.backend.on_device else by_term.repeat(self.sizes, -1)

    def moments(self, response: Response, sample: Sample) -> tuple[Array, Array]:
        """X'W[1, y], as (models, 1 + width, effects); and the diagonal of X'WX, as (models, 1, effects)."""
        backend, sums, diagonal = self.backend, [], []
        for term in self.terms:
            by_code = self.sums(term.codes, term.n_codes, response, sample)
            sums.append(term.to_effects(by_code, backend))
            diagonal.append(term.to_effects(by_code[:, :1], backend, squared=True))
        for column in self.numbers:
            sums.append(self.sums(None, 1, response.scaled(column), sample))
            diagonal.append(self.sums(None, 1, response.scaled(column**2), sample)[:, :1])
        return backend.xp.concatenate(sums, axis=-1), backend.xp.concatenate(diagonal, axis=-1)

    def sums(self, codes: Array | None, size: int, response: Response, sample: Sample) -> Array:
        """(models, 1 + width, size): each code's weight and weighted sums, over the rows of each model."""
        by_fold = self.backend.group_sums(codes, size, sample.folds, max(sample.n_folds, 1), response)
        by_model = self.backend.xp.empty((sample.n_folds + 1, 1 + response.width, size))
        by_model[-1] = self.backend.sum_other_folds(by_fold).T
        by_model[:-1] = by_fold[:, : sample.n_folds].transpose(1, 2, 0)
        return by_model

    def sweep(self, effects: Array, intercepts: Array, sample: Sample) -> Array:
        """X'W(X effects + intercepts) in one pass over the rows, for effects of shape (models, columns, effects)."""
        backend, has_words = self.backend, any(term.bag is not None for term in self.terms)
        table = backend.xp.concatenate(self._by_code(effects), axis=-1) if has_words else effects

        def sweep_block(block: tuple[slice, Array, Array]) -> Array:
            rows, slots, numbers = block
            weights, folds = (None if array is None else array[rows] for array in (sample.weights, sample.folds))
            return backend.effect_sums(slots, numbers, weights, folds, table, intercepts)

        sums, *others = backend.map(sweep_block, self._blocks)
        for other in others:
            sums += other
        if not has_words:
            return sums
        *parts, slopes = (sums[..., span] for span in self._slot_spans)
        parts = [term.to_effects(part, backend) for term, part in zip(self.terms, parts, strict=True)]
        return backend.xp.concatenate([*parts, slopes], axis=-1)

    def predict(self, effects: Array, intercepts: Array, models: Array | None = None) -> Array:
        """(columns, rows): X effects + intercepts, where each row takes the model that `models` names, or the first."""
        xp, (*tables, slopes) = self.backend.xp, self._by_code(effects)
        chosen = xp.zeros(1, dtype="int64") if models is None else models.astype("int64")
        out = xp.empty((effects.shape[1], self.n_rows))
        out[...] = intercepts.take(chosen, axis=0).T
        for term, table in zip(self.terms, tables, strict=True):
            cells = term.codes if models is None else chosen * term.n_codes + term.codes
            for column in range(len(out)):
                out[column] += table[:, column].reshape(-1).take(cells)
        for position, values in enumerate(self.numbers):
            out += slopes[..., position].take(chosen, axis=0).T * values
        return out

    def _by_code(self, effects: Array) -> list[Array]:
        """For each term, what each of its codes adds to a row; and then the slopes."""
        *parts, slopes = (effects[..., span] for span in spans(self.sizes))
        return [*(term.to_codes(part, self.backend) for term, part in zip(self.terms, parts, strict=True)), slopes]

    @cached_property
    def _term_numbers(self) -> Array:
        return self.backend.asarray(np.arange(len(self.sizes), dtype="int32").repeat(self.sizes))

    @cached_property
    def _slot_spans(self) -> list[slice]:
        """The table that the rows read has a slot for each code of each term, and then one for each slope."""
        return spans([*(term.n_codes for term in self.terms), len(self.numbers)])

    @cached_property
    def _blocks(self) -> list[tuple[slice, Array, Array]]:
        """Each thread's rows, slots and numbers. The cut ignores the number of threads, so that the sums do too."""
        xp, n_slots = self.backend.xp, self._slot_spans[-1].stop
        n_blocks = 1 if self.backend.on_device else min(8, self.n_rows // max(16 * n_slots, 2**16))
        blocks = []
        for start, stop in split(self.n_rows, n_blocks):
            slots = xp.empty((len(self.terms), stop - start), dtype="int32")
            for position, term in enumerate(self.terms):
                slots[position] = term.codes[start:stop] + self._slot_spans[position].start
            blocks.append((slice(start, stop), slots, xp.ascontiguousarray(self.numbers[:, start:stop])))
        return blocks


def spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
