"""What the emulated device was asked to do that takes time on a real one."""

from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    name: str
    n_blocks: int | None
    """None where a library such as CUB or Thrust would choose."""
    n_bytes: int
    """Read from global memory and written to it."""
    array_bytes: tuple
    """For each parameter, the size of the allocation that it points into, or 0."""


@dataclass(eq=False)
class Ledger:
    is_kept = True

    launches: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    """The name of each launch, and of each call to the cuDF double."""
    copies: list = field(default_factory=list)
    """The size of each copy to the host, in 8-byte words."""
    synchronisations: int = 0
    """How often the host waited for the device."""


_active = []


@contextmanager
def recording():
    _active.append(ledger := Ledger())
    try:
        yield ledger
    finally:
        _active.remove(ledger)


@contextmanager
def paused():
    ledgers, _active[:] = _active[:], []
    try:
        yield
    finally:
        _active.extend(ledgers)


def note_call(name):
    for ledger in _active:
        ledger.calls.append(name)


def note_launch(name, n_blocks, n_bytes, array_bytes):
    note_call(name)
    for ledger in _active:
        ledger.launches.append(Launch(name, n_blocks, n_bytes, array_bytes))


def note_copy(n_words):
    for ledger in _active:
        ledger.copies.append(n_words)


def note_wait(times=1):
    for ledger in _active:
        ledger.synchronisations += times
