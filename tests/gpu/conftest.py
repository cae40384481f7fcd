import sys

import pytest

from tests.doubles import gpu_libraries


@pytest.fixture(params=["cupy", "cudf"])
def gpu_backend(request):
    with gpu_libraries(request.param):
        yield request.param


@pytest.fixture
def cupy():
    with gpu_libraries("cupy"):
        yield sys.modules["cupy"]


@pytest.fixture
def cudf():
    with gpu_libraries("cudf"):
        import cudf

        yield cudf
