"""Rows in order of falling score, as the steps of a curve. Rows with equal scores take one step together."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpu_mte.arrays import Array, is_cupy, namespace
from gpu_mte.backends import Backend, Result
from gpu_mte.metrics.probabilities.inputs import block_size, each_block


class Steps(NamedTuple):
    """The weight of the true and the false positives, before and after each step."""

    true_before: Array
    false_before: Array
    true: Array
    false: Array

    @classmethod
    def between(cls, true: Array, false: Array) -> "Steps":
        return cls(true[:-1], false[:-1], true[1:], false[1:])


class Curve(NamedTuple):
    """The distinct scores, falling, and the weight of the positives and the negatives that reach each."""

    thresholds: Array
    true: Array
    false: Array


def rank(
    is_positive: Array, values: Array, weights: Array | None, extent: tuple[float, float], backend: Backend
) -> "Ranking":
    """`values` lie within `extent`. Rows without weight are left out; at least one has some."""
    lowest, highest = extent
    if values.dtype.kind != "f" and max(-lowest, highest) < 2**53:
        values = values.astype("float64")
    elif values.dtype == "float16":
        values = values.astype("float32")
    if weights is None and values.dtype.kind == "f":
        # Dividing by this brings every score within (-2, 2).
        unit = 2.0 ** max(0, math.frexp(max(-lowest, highest))[1] - 1)
        keys = _pack(is_positive, values, unit, lowest < 0, backend)
        if keys is not None:
            return _PackedRanking(keys, unit, backend)
    return _WeightedRanking(is_positive, values, weights, backend)


def _pack(is_positive: Array, values: Array, unit: float, has_signs: bool, backend: Backend) -> Array | None:
    """Integers that rise as the score falls, with the row's label in the lowest bit.

    Sorting these is several times as fast as an argsort, and leaves nothing to look up. The bits of a float
    order as its size does, and below 2 the top bit of its exponent is free, which makes room for the label.
    None if scaling would round a score, which takes scores hundreds of binary orders of magnitude apart.
    """
    xp, n_bits = backend.xp, 8 * values.itemsize
    keys = xp.empty(len(values), dtype=f"int{n_bits}")

    def pack(rows: slice) -> bool:
        scaled = values[rows] / unit if unit > 1 else xp.ascontiguousarray(values[rows])
        bits = scaled.view(keys.dtype)
        doubled = bits << 1  # This drops the sign, so the two zeros tie.
        if has_signs:
            doubled *= (bits >> n_bits - 1) | 1
        xp.subtract(is_positive[rows], doubled, out=keys[rows])
        return unit == 1 or bool((scaled * unit == values[rows]).all())

    return keys if all(each_block(pack, values, backend)) else None


def _labels(keys: Array) -> Array:
    return (keys.astype("uint8") & 1).view(bool)


class _PackedRanking:
    """Unweighted rows, as the keys of `_pack`. Steps are made a block at a time, so the keys are all the memory."""

    def __init__(self, keys: Array, unit: float, backend: Backend) -> None:
        keys = backend.sort_integers(keys)
        self._keys, self._unit, self._backend = keys, unit, backend
        spans = [slice(0, len(keys))] if backend.on_device else _spans(keys, low_bits=1)
        counts = backend.map(lambda span: int(backend.xp.count_nonzero(_labels(keys[span]))), spans)
        self._blocks = list(zip(spans, np.cumsum([0, *counts]).tolist(), strict=False))
        self.positives: float = sum(counts)
        self.negatives: float = len(keys) - self.positives

    def curve(self) -> Curve:
        def part(keys: Array, start: int, true_before: int) -> Curve:
            ends = _ends_of_ties(keys >> 1)
            true = (keys & 1).cumsum()[ends] + float(true_before)
            doubled = -(keys[ends] & ~1)
            sizes = (abs(doubled) >> 1).view(f"float{8 * keys.itemsize}") * self._unit
            return Curve(namespace(keys).copysign(sizes, doubled).astype(sizes.dtype), true, ends + (start + 1) - true)

        return Curve(*map(self._backend.xp.concatenate, zip(*self._each_block(part), strict=True)))

    def add_up(self, term: Callable[[Steps], Array]) -> float:
        """The sum of `term` over the steps. It must be 0 for a step without positives, which may be left out."""
        xp = self._backend.xp

        def part(keys: Array, start: int, true_before: int) -> float:
            labels, changes = _labels(keys), (keys[1:] ^ keys[:-1]).view(f"uint{8 * keys.itemsize}")
            if not len(changes) or changes.min() > 1:  # Each positive is a step of its own.
                rows = xp.flatnonzero(labels)
                true = xp.arange(true_before, true_before + len(rows) + 1, dtype="float64")
                false = rows + start - true[:-1]
                return float(term(Steps(true[:-1], false, true[1:], false)).sum())
            ends = _ends_of_ties(keys >> 1)
            true = from_zero(labels.cumsum()[ends]) + true_before
            return float(term(Steps.between(true, from_zero(ends + 1) + start - true)).sum())

        return math.fsum(self._each_block(part))

    def _each_block(self, function: Callable[[Array, int, int], Result]) -> list[Result]:
        return self._backend.map(lambda block: function(self._keys[block[0]], block[0].start, block[1]), self._blocks)


class _WeightedRanking:
    def __init__(self, is_positive: Array, values: Array, weights: Array | None, backend: Backend) -> None:
        if weights is None:
            weights = backend.xp.ones(len(values))
        elif not weights.all():
            kept = backend.xp.flatnonzero(weights)
            is_positive, values, weights = is_positive[kept], values[kept], weights[kept]
        order, row_bits, spans = _near_order(values, backend)
        ordered, (true, false) = backend.xp.empty_like(values), backend.xp.zeros((2, len(values) + 1))

        def gather(span: slice) -> None:
            rows = order[span] & row_bits
            scores = ordered[span] = values.take(rows)
            if (scores[1:] > scores[:-1]).any():  # A stable sort of such a near order is quick.
                mended = (-scores).argsort(kind="stable")
                rows, ordered[span] = rows.take(mended), scores.take(mended)
            own = weights.take(rows)
            true[1:][span] = own * is_positive.take(rows)
            false[1:][span] = own - true[1:][span]

        backend.map(gather, spans)
        backend.map(_accumulate, [true, false])
        if (ordered[1:] == ordered[:-1]).any():
            ends = _ends_of_ties(ordered)
            ordered, true, false = ordered[ends], from_zero(true[1:][ends]), from_zero(false[1:][ends])
        self._thresholds, self._true, self._false = ordered, true, false
        self.positives, self.negatives = float(self._true[-1]), float(self._false[-1])
        self._backend = backend

    def curve(self) -> Curve:
        return Curve(self._thresholds, self._true[1:], self._false[1:])

    def add_up(self, term: Callable[[Steps], Array]) -> float:
        steps = Steps.between(self._true, self._false)

        def part(rows: slice) -> float:
            return float(term(Steps(*(side[rows] for side in steps))).sum())

        return math.fsum(each_block(part, steps.true, self._backend))


Ranking = _PackedRanking | _WeightedRanking


def _accumulate(terms: Array) -> None:
    """In place."""
    if not is_cupy(terms):
        terms.cumsum(out=terms)
        return
    # A parallel scan rounds each total in its own way, so a curve would dip at a zero. Zeros are left out of it.
    is_added = terms != 0
    n_added = is_added.cumsum()
    added = namespace(terms).zeros(len(terms) + 1)
    added[n_added * is_added] = terms
    added.cumsum().take(n_added, out=terms)


def _near_order(values: Array, backend: Backend) -> tuple[Array, int, list[slice]]:
    """The rows by falling value, the bits that hold their numbers, and spans that no misplaced row has left."""
    if backend.on_device or values.dtype.kind != "f":
        return backend.xp.argsort(_reversed(values), kind="stable"), -1, [slice(None)]
    # NumPy's sort is far quicker than its argsort, so the row number takes the place of the value's last bits.
    order = np.empty(len(values), dtype=np.int64)
    row_bits = (1 << len(values).bit_length()) - 1

    def tag(rows: slice) -> None:
        bits = (0.0 - values[rows].astype(np.float64)).view(np.int64)
        bits ^= (bits >> 63) & (2**63 - 1)  # Negative floats order backward.
        order[rows] = (bits & ~row_bits) | np.arange(rows.start, rows.start + len(bits))

    each_block(tag, values, backend)
    order = backend.sort_integers(order)
    return order, row_bits, _spans(order, row_bits)


def _spans(keys: Array, low_bits: int) -> list[slice]:
    """Blocks of sorted keys on the host. Keys that differ only in their `low_bits` stay together."""
    cuts = sorted({len(keys), *keys.searchsorted(keys[:: block_size(len(keys))] & ~low_bits).tolist()})
    return [slice(*span) for span in pairwise(cuts)]


def _reversed(values: Array) -> Array:
    return 0.0 - values if values.dtype.kind == "f" else ~values


def _ends_of_ties(ordered: Array) -> Array:
    """The flat position of the last of each run of equal values on the last axis."""
    xp = namespace(ordered)
    is_last = xp.ones(ordered.shape, dtype=bool)
    is_last[..., :-1] = ordered[..., 1:] != ordered[..., :-1]
    return xp.flatnonzero(is_last)


def from_zero(totals: Array) -> Array:
    xp = namespace(totals)
    return xp.concatenate([xp.zeros(1), totals])


def rank_each_row(indicators: Array, values: Array) -> tuple[Steps, Array]:
    """The steps of every row's own ranking of its labels, and the row that each step belongs to."""
    xp, width = namespace(values), values.shape[1]
    order = xp.argsort(_reversed(values), axis=1)
    ends = _ends_of_ties(xp.take_along_axis(values, order, axis=1))
    rows = ends // width
    true = xp.take_along_axis(indicators, order, axis=1).cumsum(axis=1).reshape(-1)[ends].astype("float64")
    false = ends % width + 1 - true
    continues = xp.concatenate([xp.zeros(1, dtype=bool), rows[1:] == rows[:-1]])
    return Steps(from_zero(true[:-1]) * continues, from_zero(false[:-1]) * continues, true, false), rows
