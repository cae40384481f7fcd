import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.doubles import gpu_libraries

# Hypothesis draws literals from whichever local modules are loaded, so even seeded examples would follow test order.
providers.is_local_module_file = lambda path: False

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1500)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _no_default_backend(monkeypatch):
    monkeypatch.delenv("GPU_MTE_BACKEND", raising=False)


@pytest.fixture(params=["numpy", "numba", "cupy", "cudf"])
def backend(request):
    """Each backend's name. The GPU ones run on real hardware where there is some, else over doubles."""
    if request.param in ("numpy", "numba"):
        yield request.param
    else:
        with gpu_libraries(request.param):
            yield request.param
