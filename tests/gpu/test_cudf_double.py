"""The cuDF double takes no call that cuDF refuses, and is strict where cuDF is."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.doubles import signatures


@pytest.fixture
def double(cupy):
    return importlib.import_module("tests.doubles.cudf")


def test_the_snapshot_covers_everything_that_the_double_offers(double):
    assert set(signatures.PARAMETERS) == signatures.DECLARED


def test_the_snapshot_matches_the_installed_cudf():
    if importlib.util.find_spec("cudf") is None:
        pytest.skip("cuDF is not installed")
    # In its own process, since importing cuDF changes the allocators of CuPy and Numba.
    command = [sys.executable, "-m", "tests.doubles.signatures", "--check"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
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
    "misuse", [np.asarray, list, bool, lambda text: text.values, lambda text: text.fillna("", method="ffill")]
)
def test_the_double_refuses(double, misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse(double.Series(["a"]))


def test_a_write_to_the_users_column_is_noticed(double):
    with pytest.raises(AssertionError, match="overwritten"), double.read_only_views():
        double.Series([1, 2]).values.fill(0)
