import gc
import threading
import time
import weakref

import pytest

from gpu_mte.backends.threads import Threads
from tests.test_process import run_python


def test_large_calls_after_the_main_thread_has_ended():
    code = """
import atexit, threading, numpy as np
from gpu_mte import TargetEncoder
keys = np.arange(1_000_000).reshape(-1, 2) % 7

def encode():
    print(TargetEncoder(n_jobs=2).fit_transform(keys, np.ones(len(keys))).mean())

atexit.register(encode)
threading.Thread(target=lambda: (threading.main_thread().join(), encode())).start()"""
    assert run_python(code).split() == ["1.0", "1.0"]


def test_earlier_values_of_n_jobs_leave_no_threads_behind():
    for n_threads in range(11, 1, -1):
        Threads(n_threads).map(str, range(20))
    deadline = time.monotonic() + 60
    while sum(thread.name.startswith("gpu_mte") for thread in threading.enumerate()) > 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_nested_work_keeps_to_its_share_of_threads():
    threads, running, seen, all_three = Threads(3), set(), [], threading.Barrier(3, timeout=60)

    def leaf(number):
        running.add(threading.get_ident())
        seen.append(len(running))
        threading.Event().wait(0.001)
        running.remove(threading.get_ident())
        return number

    threads.map(lambda _: all_three.wait(), range(3))
    assert threads.map(lambda n: threads.map(leaf, range(n)), range(12)) == [list(range(n)) for n in range(12)]
    assert max(seen) <= 3
    assert threads.n_free == 3


def test_the_first_failing_item_is_the_one_raised():
    with pytest.raises(ValueError, match="'b'"):
        Threads(4).map(int, ["1", "b", "c", "d"])


def test_a_finished_job_is_freed_without_a_collection():
    """Otherwise each call would hold its arrays, and the next would have to take fresh memory."""
    gc.disable()
    try:
        freed = weakref.ref(function := lambda item: item)
        Threads(2).map(function, range(4))
        del function
        deadline = time.monotonic() + 60
        while freed() is not None:  # A helper may still be on its way out.
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        gc.enable()
