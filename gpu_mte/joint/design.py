"""The rows of a joint model, as codes and numbers, and the products with them that fitting needs.

In the formulas X is the one-hot matrix of all terms and W the row weights. X is never built: multiplying by it is a
gather, and by its transpose a grouped sum. Rows gather from a table of slots: one for each code of each `_Lookup`, and
then one for each slope. A slot holds the sum of the effects that are linked to it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends import Backend, Response
from gpu_mte.backends.numpy.sums import add_up
from gpu_mte.backends.threads import cached_property, split
from gpu_mte.backends.types import JointRows
from gpu_mte.encoding.keys.words import Bag

MAX_PAIRED_CODES = 2**12
"""Small keys are looked up in pairs while their combinations stay in the CPU cache."""


class Term(NamedTuple):
    """A key, which has an effect for each code; or a text, whose codes get the effects of their words."""

    codes: Array
    n_codes: int
    bag: Bag | None = None
    columns: frozenset[Hashable] = frozenset()
    """Those that it reads."""


class _Lookup(NamedTuple):
    """One gather that serves several terms, as a cross does its parts."""

    codes: Array
    n_codes: int
    columns: frozenset[Hashable]
    members: dict[int, Array]
    """For the number of each term: its own code at each of these codes."""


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
        xp = self.backend.xp
        sums = [self.sums(lookup.codes, lookup.n_codes, response, sample) for lookup in self._lookups]
        diagonal = [part[:, :1] for part in sums]
        for column in self.numbers:
            sums.append(self.sums(None, 1, response.scaled(column), sample))
            diagonal.append(self.sums(None, 1, response.scaled(column**2), sample)[:, :1])
        return self._to_effects(xp.concatenate(sums, axis=-1)), self._to_effects(xp.concatenate(diagonal, axis=-1), 2)

    def sums(self, codes: Array | None, size: int, response: Response, sample: Sample) -> Array:
        """(models, 1 + width, size): each code's weight and weighted sums, over the rows of each model."""
        by_fold = self.backend.group_sums(codes, size, sample.folds, max(sample.n_folds, 1), response)
        by_model = self.backend.xp.empty((sample.n_folds + 1, 1 + response.width, size))
        by_model[-1] = self.backend.sum_other_folds(by_fold).T
        by_model[:-1] = by_fold[:, : sample.n_folds].transpose(1, 2, 0)
        return by_model

    def sweep(self, effects: Array, intercepts: Array, sample: Sample) -> Array:
        """X'W(X effects + intercepts) in one pass over the rows, for effects of shape (models, columns, effects)."""
        backend, table = self.backend, self._to_slots(effects)

        def sweep_block(block: tuple[slice, Array, Array]) -> Array:
            rows, slots, numbers = block
            weights, folds = (None if array is None else array[rows] for array in (sample.weights, sample.folds))
            return backend.effect_sums(JointRows(slots, numbers, weights, folds), table, intercepts)

        return self._to_effects(add_up(backend.map(sweep_block, self._blocks)))

    def predict(self, effects: Array, intercepts: Array, models: Array | None = None) -> Array:
        """(columns, rows): X effects + intercepts, where each row takes the model that `models` names, or the first."""
        xp, slots = self.backend.xp, self._to_slots(effects)
        *tables, slopes = (slots[..., span] for span in self._slot_spans)
        chosen = xp.zeros(1, dtype="int64") if models is None else models.astype("int64")
        out = xp.empty((effects.shape[1], self.n_rows))
        out[...] = intercepts.take(chosen, axis=0).T
        for lookup, table in zip(self._lookups, tables, strict=True):
            cells = lookup.codes if models is None else chosen * lookup.n_codes + lookup.codes
            for column in range(len(out)):
                out[column] += table[:, column].reshape(-1).take(cells)
        for position, values in enumerate(self.numbers):
            out += slopes[..., position].take(chosen, axis=0).T * values
        return out

    def _to_slots(self, effects: Array) -> Array:
        if self._links is None:
            return effects
        return self.backend.linked_sums(effects, *self._links, self._slot_spans[-1].stop)

    def _to_effects(self, sums: Array, power: int = 1) -> Array:
        if self._links is None:
            return sums
        effects, slots, shares = self._links
        return self.backend.linked_sums(sums, slots, effects, shares if power == 1 else shares**power, self.n_effects)

    @cached_property
    def _lookups(self) -> list[_Lookup]:
        """A sweep's time follows their number. A GPU would spend more on finding fewer than it saved."""
        xp = self.backend.xp
        lookups = [
            _Lookup(term.codes, term.n_codes, term.columns, {number: xp.arange(term.n_codes, dtype="int32")})
            for number, term in enumerate(self.terms)
        ]
        if self.backend.on_device or self.n_effects > self.n_rows:
            return lookups
        is_key = [term.bag is None for term in self.terms]
        merged = _merged([lookup for lookup, flag in zip(lookups, is_key, strict=True) if flag], self.n_rows)
        merged += [lookup for lookup, flag in zip(lookups, is_key, strict=True) if not flag]
        return merged if len(merged) < len(lookups) else lookups

    @cached_property
    def _links(self) -> tuple[Array, Array, Array] | None:
        """The effect, the slot and the share of each link; or None where each effect has a slot to itself."""
        if len(self._lookups) == len(self.terms) and all(term.bag is None for term in self.terms):
            return None
        xp, starts = self.backend.xp, [span.start for span in spans(self.sizes)]
        slopes = xp.arange(len(self.numbers), dtype="int32")
        links = [(starts[-1] + slopes, self._slot_spans[-1].start + slopes, xp.ones(len(slopes)))]
        for lookup, span in zip(self._lookups, self._slot_spans[:-1], strict=True):
            for number, codes in lookup.members.items():
                if (bag := self.terms[number].bag) is None:
                    slots = xp.arange(span.start, span.stop, dtype="int32")
                    links.append((starts[number] + codes, slots, xp.ones(len(codes))))
                else:
                    links.append((starts[number] + bag.words, span.start + bag.texts, bag.shares))
        effects, slots, shares = map(xp.concatenate, zip(*links, strict=True))
        return effects, slots, shares

    @cached_property
    def _term_numbers(self) -> Array:
        return self.backend.asarray(np.arange(len(self.sizes), dtype="int32").repeat(self.sizes))

    @cached_property
    def _slot_spans(self) -> list[slice]:
        return spans([*(lookup.n_codes for lookup in self._lookups), len(self.numbers)])

    @cached_property
    def _blocks(self) -> list[tuple[slice, Array, Array]]:
        """Each thread's rows, slots and numbers. The cut ignores the number of threads, so that the sums do too."""
        xp, n_slots = self.backend.xp, self._slot_spans[-1].stop
        n_blocks = 1 if self.backend.on_device else min(8, self.n_rows // max(16 * n_slots, 2**16))
        blocks = []
        for start, stop in split(self.n_rows, n_blocks):
            slots = xp.empty((len(self._lookups), stop - start), dtype="int32")
            for position, lookup in enumerate(self._lookups):
                slots[position] = lookup.codes[start:stop] + self._slot_spans[position].start
            blocks.append((slice(start, stop), slots, xp.ascontiguousarray(self.numbers[:, start:stop])))
        return blocks


def _merged(lookups: list[_Lookup], n_rows: int) -> list[_Lookup]:
    """On the host: a key joins the smallest lookup whose codes decide its own, and then small lookups pair up."""
    kept: list[_Lookup] = []
    for lookup in sorted(lookups, key=lambda lookup: -lookup.n_codes):
        for wider in reversed(kept):
            if lookup.columns <= wider.columns and 4 * wider.n_codes <= n_rows:
                own = np.zeros(wider.n_codes, dtype="int32")
                own[wider.codes] = lookup.codes
                if np.array_equal(own[wider.codes], lookup.codes):
                    wider.members.update(dict.fromkeys(lookup.members, own))
                    break
        else:
            kept.append(lookup)
    while len(kept) > 1 and (size := kept[-1].n_codes * kept[-2].n_codes) <= min(MAX_PAIRED_CODES, n_rows // 16):
        a, b = kept.pop(), kept.pop()
        members = {number: codes.repeat(b.n_codes) for number, codes in a.members.items()}
        members |= {number: np.tile(codes, a.n_codes) for number, codes in b.members.items()}
        kept.append(_Lookup(a.codes * b.n_codes + b.codes, size, a.columns | b.columns, members))
        kept.sort(key=lambda lookup: -lookup.n_codes)
    return kept


def spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
