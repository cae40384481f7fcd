"""The doubles take no call that the real libraries refuse, and are strict where those are."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.doubles import cudf as cudf_double
from tests.doubles import cupy as cupy_double
from tests.doubles import cupyx, gpu_libraries, has_gpu, ledger, signatures  # noqa: F401  (cupyx declares its names)

ROOT = Path(__file__).parents[2]


def test_snapshot_covers_everything_that_the_doubles_offer():
    assert set(signatures.PARAMETERS) == signatures.DECLARED


def test_the_package_asks_cupy_only_for_what_the_double_has():
    """So also on lines that no test reaches with a device array. The snapshot shows that the real CuPy has it too."""
    sources = "".join(path.read_text() for path in (ROOT / "gpu_mte").rglob("*.py"))
    names = set(re.findall(r"(?:\bxp|\bnamespace\([^()]*\)|(?<![\w`])cupy)\.(\w+)\(", sources))
    assert {"zeros", "searchsorted", "RawModule"} <= names
    assert [name for name in names if not hasattr(cupy_double, name)] == []


@pytest.mark.parametrize("library", ["cupy", "cudf"])
def test_snapshot_matches_the_installed_library(library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    # In its own process, since importing cuDF changes the allocators of CuPy and Numba.
    command = [sys.executable, "-m", "tests.doubles.signatures", "--check", library]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("recorded", "installed", "agrees"),
    [
        ("a, b=...", "a, b=..., *, c=...", True),
        ("a, b=...", "a, c=...", False),
        ("a, b=...", "a, *, b=...", False),
        ("a, b=...", "a, b", False),
        ("a", "a, b", False),
    ],
)
def test_a_newer_library_may_only_add_optional_parameters(recorded, installed, agrees):
    assert signatures.still_accepts(recorded, installed) == agrees


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, array: np.asarray(array),
        lambda xp, array: array + np.arange(3),
        lambda xp, array: np.arange(3) * array,
        lambda xp, array: array.__setitem__(slice(None), np.arange(3)),
        lambda xp, array: xp.sum([1, 2]),
        lambda xp, array: xp.concatenate([array, np.arange(3)]),
        lambda xp, array: xp.searchsorted(array, np.arange(3)),
        lambda xp, array: xp.bincount(array / 2),
        lambda xp, array: xp.divide(array, array, where=array > 0),
        lambda xp, array: array.max(initial=0),
        lambda xp, array: array.take(array, mode="clip"),
        lambda xp, array: xp.argsort(array, kind="quicksort"),
        lambda xp, array: xp.asarray(["a"]),
        lambda xp, array: array.view("M8[s]"),
        lambda xp, array: range(array.max()),
        lambda xp, array: xp.zeros(array.max()),
        lambda xp, array: np.asarray(cudf_double.Series(array)),
        lambda xp, array: list(cudf_double.Series(array)),
        lambda xp, array: cudf_double.Series(["a"]).values,
        lambda xp, array: cudf_double.Series(array).fillna(0, method="ffill"),
    ],
)
def test_doubles_refuse(cupy, misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse(cupy_double, cupy_double.arange(3))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda array: (array.astype("int64"), np.int64(4)),
        lambda array: (array[::2], np.int64(2)),
        lambda array: (np.zeros(4, "int32"), np.int64(4)),
        lambda array: (array, np.int32(4)),
        lambda array: (array,),
    ],
)
def test_a_launch_with_wrong_arguments_is_refused(cupy, arguments):
    code = '#define KERNEL extern "C" void\nKERNEL set(int* words, long long n) { atomicMax(words, (int)n); }'
    kernel, array = cupy_double.RawModule(code=code).get_function("set"), cupy_double.zeros(4, dtype="int32")
    kernel((1,), (1,), (array, np.int64(4)))
    assert array.tolist() == [4, 0, 0, 0]
    with pytest.raises((TypeError, ValueError)):
        kernel((1,), (1,), arguments(array))


def test_ledger_sees_copies_and_waits():
    array = cupy_double.arange(10)
    with ledger.recording() as book:
        total = (array * 2).sum()
        assert (book.copies, book.synchronisations) == ([], 0)
        assert (int(total), len(array[array > 6]), len(array.get())) == (90, 3, 10)
    assert (book.copies, book.synchronisations) == ([1, 10], 3)


@pytest.mark.skipif(has_gpu(), reason="the real libraries are in use")
def test_doubles_leave_nothing_behind():
    from gpu_mte.backends import select_backend
    from gpu_mte.errors import BackendUnavailableError

    for name in ("cupy", "cudf"):
        with gpu_libraries(name):
            assert select_backend(name, "host", 1).xp is cupy_double
    assert sys.modules.get("cupy") is not cupy_double
    with pytest.raises(BackendUnavailableError, match="NVIDIA GPU"):
        select_backend("cupy", "host", 1)
