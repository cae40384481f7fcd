"""Merging the spreads of cells by Chan's update, which is free of the cancellation in a sum of squares."""

from typing import Any, NamedTuple

from gpu_mte.arrays import Array
from gpu_mte.backends.smoothing import divide


class Moments(NamedTuple):
    n: Array
    total: Array
    spread: Array

    def pooled(self, other: "Moments") -> "Moments":
        spread = self.spread + other.spread + pooling_gain(self.n, self.total, other.n, other.total)
        return Moments(self.n + other.n, self.total + other.total, spread)


def pooling_gain(a_n: Array, a_total: Array, b_n: Array, b_total: Array) -> Array:
    """What pooling two cells adds to their spreads."""
    return divide(a_n * b_n, a_n + b_n) * (divide(a_total, a_n) - divide(b_total, b_n)) ** 2


def pool_other_folds(sums: Array, spread: Array, xp: Any) -> Array:
    """See `Backend.pool_other_folds`."""
    n_folds = sums.shape[1]
    by_fold = [xp.ascontiguousarray(part.T) for part in (sums[..., 0], sums[..., 1], spread)]
    own = [Moments(*(part[fold] for part in by_fold)) for fold in range(n_folds)]
    up_to = [own[0]]
    for fold in range(1, n_folds):
        up_to.append(up_to[-1].pooled(own[fold]))
    total, after = up_to[-1].spread.copy(), own[-1]
    others = [up_to[-2].spread] if n_folds > 1 else []
    for fold in range(n_folds - 2, 0, -1):
        others.append(up_to[fold - 1].pooled(after).spread)
        after = own[fold].pooled(after)
    others.append(after.spread if n_folds > 1 else xp.zeros(len(total)))
    spread[...] = xp.stack(others[::-1]).T
    return total
