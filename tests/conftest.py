import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.doubles import gpu_libraries, has_driver, has_gpu

collect_ignore = ["doubles/shadow.py", "gpu/plan.py"]  # Importing either loads the real CuPy.

# OpenMP's threads spin while they wait, so scikit-learn's boosting crawls when other workers hold the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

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
settings.register_profile("brief", settings.get_profile("quick"), max_examples=10)
settings.register_profile("long", settings.get_profile("quick"), max_examples=1500)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _no_default_backend(monkeypatch):
    monkeypatch.delenv("GPU_MTE_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    """Which test came first would otherwise show in its counts of calls."""
    monkeypatch.setenv("GPU_MTE_SELF_CHECK", "0")


def pytest_terminal_summary(terminalreporter):
    if has_gpu():
        terminalreporter.write_line("The GPU backends ran on a real GPU.")
    elif has_driver():
        message = "This machine has an NVIDIA driver but no working CuPy here, so the GPU backends ran on doubles."
        terminalreporter.write_line(f"{message} Use `make test-gpu`.", yellow=True)


@pytest.fixture(params=["numpy", "numba", "cupy", "cudf"])
def backend(request):
    """Each backend's name. The GPU ones run on real hardware where there is some, else over doubles."""
    if request.param in ("numpy", "numba"):
        yield request.param
    else:
        with gpu_libraries(request.param):
            yield request.param
