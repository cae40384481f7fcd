from contextlib import contextmanager

import pytest


@contextmanager
def gpu_libraries(name):
    pytest.skip("the GPU doubles are not written yet")
    yield
