"""Device memory, which is host memory with a guard page beside every allocation."""

import bisect
import ctypes
import mmap
import random

import numpy as np

_GARBAGE = 0xA5
_ALIGNMENT = 16
"""Enough for the widest load. A GPU aligns to 256 bytes, which would hide most reads past an array's end."""


class Memory:
    """An address is never used twice, so a kernel that touches a freed array faults too.

    CuPy still frees arrays while Python exits and empties this module, so `free` uses no global name.
    """

    def __init__(self):
        self._mmap = ctypes.CDLL(None).mmap
        self._mmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        self._mmap.restype = ctypes.c_ssize_t
        self._anywhere = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._in_place = self._anywhere | 0x10  # MAP_FIXED
        self._random = random.Random(0)
        self._allocations, self._sorted_addresses = {}, []
        self.used_bytes = self.peak_bytes = 0

    def allocate(self, n_bytes):
        """An array can touch only one of its two guard pages. Most touch the one at their end."""
        room = _round_up(n_bytes or 1, mmap.PAGESIZE)
        first_page = self._mmap(0, room + 2 * mmap.PAGESIZE, 0, self._anywhere, -1, 0) + mmap.PAGESIZE
        self._mmap(first_page, room, mmap.PROT_READ | mmap.PROT_WRITE, self._in_place | mmap.MAP_POPULATE, -1, 0)
        ctypes.memset(first_page, _GARBAGE, room)
        address = first_page if self._random.random() < 0.25 else first_page + room - _round_up(n_bytes, _ALIGNMENT)
        self._allocations[address] = n_bytes, first_page, room
        bisect.insort(self._sorted_addresses, address)
        self.used_bytes += n_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return address

    def free(self, address):
        if address:
            n_bytes, first_page, room = self._allocations.pop(address)
            self._mmap(first_page, room, 0, self._in_place, -1, 0)
            self._sorted_addresses.remove(address)
            self.used_bytes -= n_bytes

    def size_around(self, address):
        """The size of the allocation that holds `address`, or 0 if none does."""
        position = bisect.bisect(self._sorted_addresses, address)
        start = self._sorted_addresses[position - 1] if position else None
        n_bytes, *_ = self._allocations.get(start, [0])
        return n_bytes if n_bytes and address < start + n_bytes else 0

    def __contains__(self, address):
        return self.size_around(address) > 0


memory = Memory()


def _round_up(n_bytes, unit):
    return -(-n_bytes // unit) * unit


def as_numpy(address, dtype, shape):
    buffer = (ctypes.c_char * (int(np.prod(shape)) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(buffer, dtype).reshape(shape)


def allocate_like_rmm(n_bytes):
    """What `import cudf` makes of CuPy's allocator: no pool, and memory that belongs to an object outside CuPy."""
    from cupy.cuda import MemoryPointer, UnownedMemory

    owner = _DeviceBuffer(n_bytes)
    return MemoryPointer(UnownedMemory(owner.address, n_bytes, owner, device_id=0), 0)


class _DeviceBuffer:
    def __init__(self, n_bytes):
        self._free, self.address = memory.free, memory.allocate(n_bytes) if n_bytes else 0

    def __del__(self):
        self._free(self.address)
