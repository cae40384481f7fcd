"""The random signs that strengths are estimated with. They hash the categories, so neither the order of the rows nor
that of the codes changes the estimate.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, scramble
from gpu_mte.data.column import NANOSECONDS
from gpu_mte.data.vocabulary import Vocabulary
from gpu_mte.encoding.keys.base import Codebook, Key


def draw_signs(keys: Sequence[Key], codebooks: Mapping[Key, Codebook], n_slopes: int) -> Array:
    """On the host: -1 or 1 for each code of each key, and then for each slope."""
    hashes: dict[Key, Array] = {}

    def hash_codes(key: Key) -> Array:
        if key not in hashes and not key.parts:
            hashes[key] = np.append(np.arange(FIRST), _hash_values(codebooks[key]))
        elif key not in hashes:
            hashes[key] = 0
            for part, codes in zip(key.parts, codebooks[key].part_codes(), strict=True):
                hashes[key] = scramble(hashes[key] + hash_codes(part)[codes])
        return hashes[key]

    terms = [*map(hash_codes, keys), np.arange(n_slopes)]
    bits = np.concatenate([scramble(term + scramble(number + 1)) & 1 for number, term in enumerate(terms)])
    return 2.0 * bits - 1


def _hash_values(vocabulary: Vocabulary) -> Array:
    values = to_host(vocabulary.values)
    if isinstance(values, pa.Array):
        return scramble(np.fromiter(map(zlib.crc32, values.cast(pa.large_binary()).to_pylist()), "int64", len(values)))
    # Equal values hash alike, whatever their type or unit.
    words = (values.astype("float64") * NANOSECONDS.get(vocabulary.type.unit, 1)).view("int64")
    return scramble(scramble(words >> 32) + words)
