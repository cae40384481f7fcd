"""Working through many keys so that one wait for the device serves them all.

Each key must learn how many categories it has before its tables can be made. So each runs in a thread of its own,
one at a time and in order, up to the point where it asks. Then all their counts are copied at once, and they go on.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Any

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.types import Item, Result

MOST_WAITING = 128
MOST_WAITING_BYTES = 2**29
"""No further key is started while those that wait hold this much. A wait is nothing beside a key that large."""

_PER_THREAD_STREAM = 2

_this_thread = threading.local()


def read_count(count: Array, held_bytes: int) -> int:
    """The value of a one-entry array. `held_bytes` is the device memory that the caller keeps while it waits."""
    task = getattr(_this_thread, "task", None)
    return int(count.item() if task is None else task.wait_for(count, held_bytes))


def map_in_lockstep(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    device, stream = cupy.cuda.Device(), cupy.cuda.get_current_stream()
    if len(items) < 2 or hasattr(_this_thread, "task") or stream.ptr == _PER_THREAD_STREAM:
        return [function(item) for item in items]
    allocator, results = _recycling_allocator(), {}
    positions, waiting = deque(range(len(items))), list[_Task]()

    def work() -> None:
        cupy.cuda.Device(device.id).use()  # All three of these belong to a thread.
        with stream, cupy.cuda.using_allocator(allocator):
            while positions:
                position = positions.popleft()
                results[position] = function(items[position])

    try:
        while positions or waiting:
            while positions and _has_room(waiting):
                waiting.append(_Task(work))
                if not waiting[-1].advance(None):
                    waiting.pop()
            if waiting:
                counts = cupy.concatenate([task.count for task in waiting]).tolist()
                waiting = [task for task, count in zip(waiting, counts, strict=True) if task.advance(count)]
    finally:
        positions.clear()
        for task in waiting:
            task.cancel()
    return [results[position] for position in range(len(items))]


def _has_room(waiting: list["_Task"]) -> bool:
    return len(waiting) < MOST_WAITING and sum(task.held_bytes for task in waiting) < MOST_WAITING_BYTES


def _recycling_allocator() -> Any:
    """Importing cuDF swaps CuPy's pool for a driver call per array. A pool over that lets keys share their scratch."""
    allocator = cupy.cuda.get_allocator()
    return allocator if allocator == cupy.get_default_memory_pool().malloc else cupy.cuda.MemoryPool(allocator).malloc


class _Task:
    """A call that can be paused."""

    count: Array = None
    held_bytes = 0

    def __init__(self, function: Callable[[], None]) -> None:
        self._answers: SimpleQueue[int | CancelledError | None] = SimpleQueue()
        self._stops: SimpleQueue[bool | BaseException] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(function,), name="gpu_mte", daemon=True)
        self._thread.start()

    def advance(self, answer: int | None) -> bool:
        """Run until it waits again, and say so, or until it ends."""
        self._answers.put(answer)
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        return stop

    def cancel(self) -> None:
        self._answers.put(CancelledError())
        self._thread.join()

    def wait_for(self, count: Array, held_bytes: int) -> int | None:
        self.count, self.held_bytes = count, held_bytes
        self._stops.put(True)
        return self._next_answer()

    def _next_answer(self) -> int | None:
        if isinstance(answer := self._answers.get(), CancelledError):
            raise answer
        return answer

    def _run(self, function: Callable[[], None]) -> None:
        _this_thread.task = self
        try:
            self._next_answer()
            function()
        except BaseException as error:
            self._stops.put(error)
        else:
            self._stops.put(False)
