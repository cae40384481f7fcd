"""Many Python strings or UUIDs as an Arrow array, in a few calls for each block rather than several for each row."""

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array
from gpu_mte.backends.threads import blocks

_BLOCK = 2**13
"""Objects lie all over memory. So many stay in cache from one pass over them to the next."""
_UUID_GROUPS = ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32))


def join_strings(strings: Array) -> pa.Array | None:
    """None if some object is no string, or holds a zero character or invalid text.

    `str.join` takes a third of the time of Arrow's conversion. Both hold Python's lock, but here other threads get
    a turn after each block.
    """
    offsets, pieces = np.zeros(len(strings) + 1, dtype=np.int64), []
    for rows in blocks(len(strings), _BLOCK):
        block = strings[rows].tolist()
        block.append("")
        try:
            joined = np.frombuffer("\0".join(block).encode(), np.uint8)
        except (TypeError, UnicodeEncodeError):
            return None
        is_end = joined == 0
        ends = np.flatnonzero(is_end)
        if len(ends) != len(block) - 1:
            return None
        offsets[1:][rows] = ends - np.arange(len(ends)) + offsets[rows.start]
        pieces.append(joined[~is_end])
    return _from_buffers(offsets, np.concatenate(pieces))


def spell_uuids(uuids: Array) -> pa.Array:
    """`str` of each UUID."""
    text = np.full((len(uuids), 36), ord("-"), dtype=np.uint8)
    for rows in blocks(len(uuids), _BLOCK):
        digits = b"".join([uuid.int.to_bytes(16) for uuid in uuids[rows].tolist()]).hex().encode()
        by_row = np.frombuffer(digits, np.uint8).reshape(-1, 32)
        for n_dashes, (start, stop) in enumerate(_UUID_GROUPS):
            text[rows, start + n_dashes : stop + n_dashes] = by_row[:, start:stop]
    return _from_buffers(36 * np.arange(len(uuids) + 1, dtype=np.int64), text.reshape(-1))


def _from_buffers(offsets: Array, data: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
