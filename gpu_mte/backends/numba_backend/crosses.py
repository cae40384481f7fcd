"""The two row-sized steps that a cross of two keys adds to those of a column."""

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import frozen, kernel
from gpu_mte.backends.protocol import Parent


def pair_words(left: Array, right: Array, right_size: int) -> Array:
    """As int32, which they must fit in."""
    words = np.empty(len(left), dtype=np.int32)
    _pair(frozen(left), frozen(right), right_size, words)
    return frozen(words)


def average_parents(a: Parent, b: Parent) -> Array:
    """`portable.parents_prior` for two parents."""
    out = np.empty(a.values.shape)
    _average(frozen(a.values), frozen(a.is_known[0]), frozen(b.values), frozen(b.is_known[0]), out)
    return out


@kernel
def _pair(left: Array, right: Array, right_size: int, out: Array) -> None:
    for row in range(len(out)):
        out[row] = left[row] * right_size + right[row]


@kernel
def _average(a: Array, a_is_known: Array, b: Array, b_is_known: Array, out: Array) -> None:
    for k in range(len(out)):
        for row in range(len(a_is_known)):
            own_a, own_b = a[k, row], b[k, row]
            known = own_a if a_is_known[row] else own_b
            out[k, row] = (own_a + own_b) / 2 if a_is_known[row] == b_is_known[row] else known
