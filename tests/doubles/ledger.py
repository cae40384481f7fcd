"""What the doubles were asked to do that is slow on a real GPU."""

from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Ledger:
    is_kept = True

    copies: list = field(default_factory=list)
    """The number of values in each copy from the device to the host."""
    synchronisations: int = 0
    """How often the host waited for the device, copies included."""
    calls: list = field(default_factory=list)
    """The name of each library function and kernel that was called."""
    largest_allocation: float = float("inf")
    """In bytes. A larger array raises CuPy's `OutOfMemoryError`."""


active = []


@contextmanager
def recording(**limits):
    active.append(ledger := Ledger(**limits))
    try:
        yield ledger
    finally:
        active.remove(ledger)


def note_call(name):
    for ledger in active:
        ledger.calls.append(name)


def note_wait(times=1):
    for ledger in active:
        ledger.synchronisations += times


def note_copy(n_values, waits=True):
    note_wait(waits)
    for ledger in active:
        ledger.copies.append(n_values)
