import importlib
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests import doubles, emulator

GPU_FIXTURES = {"cupy", "cudf", "gpu_backend"}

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


def pytest_addoption(parser):
    group = parser.getgroup("emulator", "the GPU backends without a GPU")
    group.addoption("--emulator", choices=emulator.VERSIONS, help="run the real CuPy of this version on the CPU")
    group.addoption(
        "--emulator-pool", action="store_true", help="keep CuPy's memory pool, as when cuDF is not imported"
    )
    group.addoption("--emulator-sm", type=int, default=75, help="the compute capability to compile for; 75 is a T4")


def pytest_configure(config):
    config.addinivalue_line("markers", "device: needs a GPU or the emulator; set from the test's fixtures")
    if not (version := config.option.emulator):
        return
    if obstacle := emulator.obstacle(version):
        doubles.why_no_device = obstacle
    else:
        emulator.start(version, uses_pool=config.option.emulator_pool, compute_capability=config.option.emulator_sm)


def pytest_ignore_collect(collection_path):
    """The tests' helpers have no doctests, and some of them import CuPy."""
    is_helper = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return (is_helper and Path(__file__).parent in collection_path.parents) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each new CuPy kernel takes a while to compile, so `make test` leaves out device tests outside tests/gpu."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("backend") in ("cupy", "cudf") or GPU_FIXTURES & set(getattr(item, "fixturenames", ())):
            item.add_marker("device")
            if item.path.parent.name != "gpu":
                item.add_marker("slow")


@pytest.fixture(autouse=True)
def _no_default_backend(monkeypatch):
    monkeypatch.delenv("GPU_MTE_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    """Which test came first would otherwise show in its counts of calls."""
    monkeypatch.setenv("GPU_MTE_SELF_CHECK", "0")


def pytest_terminal_summary(terminalreporter):
    if emulator.running:
        terminalreporter.write_line(f"The GPU backends ran on an emulator, not on a GPU: {emulator.running}.")
    elif doubles.has_gpu():
        cudf = "the real cuDF" if doubles.has_real_cudf() else "a double in place of cuDF"
        terminalreporter.write_line(f"The GPU backends ran on a real GPU, with {cudf}.")
    else:
        terminalreporter.write_line(f"The GPU backends were not tested: {doubles.why_no_device}.", yellow=True)


@pytest.fixture(params=["numpy", "numba", "cupy", "cudf"])
def backend(request):
    """Each backend's name."""
    if request.param in ("numpy", "numba"):
        yield request.param
    else:
        with doubles.gpu_libraries(request.param):
            yield request.param


@pytest.fixture(params=["cupy", "cudf"])
def gpu_backend(request):
    with doubles.gpu_libraries(request.param):
        yield request.param


@pytest.fixture
def cupy():
    with doubles.gpu_libraries("cupy"):
        yield importlib.import_module("cupy")


@pytest.fixture
def cudf():
    with doubles.gpu_libraries("cudf"):
        yield importlib.import_module("cudf")
