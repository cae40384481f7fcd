"""The rows of a joint model, as codes and numbers, and the products with them that fitting and predicting need.

In the formulas X is the one-hot matrix of all terms and W the row weights. X is never built: multiplying by it is a
gather, and by its transpose a grouped sum. The last axis of every table runs over the effects of all terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend, Response
from gpu_mte.backends.threads import split
from gpu_mte.sharing import cached_property


class Bag(NamedTuple):
    """The words of some distinct texts: the text with code `texts[i]` holds `shares[i]` of the word `words[i]`."""

    texts: Array
    words: Array
    shares: Array
    n_words: int


class Term(NamedTuple):
    """A key, which has an effect for each code; or a text, whose codes get the effects of their words."""

    codes: Array
    n_codes: int
    bag: Bag | None = None

    @property
    def n_effects(self) -> int:
        return self.n_codes if self.bag is None else self.bag.n_words

    def to_codes(self, effects: Array, backend: Backend) -> Array:
        if self.bag is None:
            return effects
        return backend.linked_sums(effects, self.bag.words, self.bag.texts, self.bag.shares, self.n_codes)

    def to_effects(self, sums: Array, backend: Backend, squared: bool = False) -> Array:
        if self.bag is None:
            return sums
        shares = self.bag.shares**2 if squared else self.bag.shares
        return backend.linked_sums(sums, self.bag.texts, self.bag.words, shares, self.n_effects)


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
    def spans(self) -> list[slice]:
        """Where the effects of each term lie, and then the slopes, of which there may be none."""
        return _spans([*(term.n_effects for term in self.terms), len(self.numbers)])

    @property
    def n_effects(self) -> int:
        return int(self.spans[-1].stop)

    def moments(self, response: Response, sample: Sample) -> tuple[Array, Array]:
        """For each model: X'W[1, y], (models, 1 + width, effects); and the diagonal of X'WX, (models, effects)."""
        backend, sums, diagonal = self.backend, [], []
        for term in self.terms:
            by_code = self.sums(term.codes, term.n_codes, response, sample)
            sums.append(term.to_effects(by_code, backend))
            diagonal.append(term.to_effects(by_code[:, 0], backend, squared=True))
        for column in self.numbers:
            sums.append(self.sums(None, 1, response.scaled(column), sample))
            diagonal.append(self.sums(None, 1, response.scaled(column**2), sample)[:, 0])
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
        backend = self.backend
        if all(term.bag is None for term in self.terms):
            return self._sweep_slots(effects, intercepts, sample)
        parts = [
            term.to_codes(effects[..., span], backend) for term, span in zip(self.terms, self.spans[:-1], strict=True)
        ]
        table = backend.xp.concatenate([*parts, effects[..., self.spans[-1]]], axis=-1)
        sums = self._sweep_slots(table, intercepts, sample)
        *spans, slopes = self._slot_spans
        parts = [term.to_effects(sums[..., span], backend) for term, span in zip(self.terms, spans, strict=True)]
        return backend.xp.concatenate([*parts, sums[..., slopes]], axis=-1)

    def predict(self, effects: Array, intercepts: Array, models: Array | None = None) -> Array:
        """(columns, rows): X effects + intercepts, where each row takes the model that `models` names, or the first."""
        backend, xp = self.backend, self.backend.xp
        chosen = xp.zeros(1, dtype="int64") if models is None else models.astype("int64")
        out = xp.empty((effects.shape[1], self.numbers.shape[1]))
        out[...] = intercepts.take(chosen, axis=0).T
        for term, span in zip(self.terms, self.spans[:-1], strict=True):
            table = term.to_codes(effects[..., span], backend)
            cells = term.codes if models is None else chosen * term.n_codes + term.codes
            for column in range(len(out)):
                out[column] += table[:, column].reshape(-1).take(cells)
        for position, values in enumerate(self.numbers, self.spans[-1].start):
            out += effects[..., position].take(chosen, axis=0).T * values
        return out

    def _sweep_slots(self, table: Array, intercepts: Array, sample: Sample) -> Array:
        def sweep(block: _Block) -> Array:
            weights, folds = (None if array is None else array[block.rows] for array in (sample.weights, sample.folds))
            return self.backend.effect_sums(block.slots, block.numbers, weights, folds, table, intercepts)

        total, *others = self.backend.map(sweep, self._blocks)
        for part in others:
            total += part
        return total

    @cached_property
    def _slot_spans(self) -> list[slice]:
        """The table that the rows read has a slot for each code of each term, and then one for each slope."""
        return _spans([*(term.n_codes for term in self.terms), len(self.numbers)])

    @cached_property
    def _blocks(self) -> list["_Block"]:
        """Threads share the rows out while a table for each is cheap. The cut ignores their number, and so do sums."""
        xp, n_rows = self.backend.xp, self.numbers.shape[1]
        n_blocks = 1 if self.backend.on_device else min(8, n_rows // max(16 * self._slot_spans[-1].stop, 2**16))
        blocks = []
        for start, stop in split(n_rows, n_blocks):
            slots = xp.empty((len(self.terms), stop - start), dtype="int32")
            for position, term in enumerate(self.terms):
                slots[position] = term.codes[start:stop] + self._slot_spans[position].start
            blocks.append(_Block(slice(start, stop), slots, xp.ascontiguousarray(self.numbers[:, start:stop])))
        return blocks


class _Block(NamedTuple):
    rows: slice
    slots: Array
    numbers: Array


def _spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
