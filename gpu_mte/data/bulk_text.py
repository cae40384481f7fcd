"""Many UUIDs as an Arrow array, in a few calls for each block rather than several for each row."""

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends.threads import blocks

_BLOCK = 2**13
"""Objects lie all over memory. So many stay in cache from one pass over them to the next."""
_UUID_GROUPS = ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32))


def spell_uuids(uuids: Array) -> pa.Array:
    """`str` of each UUID."""
    text = np.full((len(uuids), 36), ord("-"), dtype=np.uint8)
    for rows in blocks(len(uuids), _BLOCK):
        digits = b"".join([uuid.int.to_bytes(16) for uuid in uuids[rows].tolist()]).hex().encode()
        by_row = np.frombuffer(digits, np.uint8).reshape(-1, 32)
        for n_dashes, (start, stop) in enumerate(_UUID_GROUPS):
            text[rows, start + n_dashes : stop + n_dashes] = by_row[:, start:stop]
    offsets = 36 * np.arange(len(uuids) + 1, dtype=np.int64)
    return pa.Array.from_buffers(pa.large_string(), len(uuids), [None, pa.py_buffer(offsets), pa.py_buffer(text)])
