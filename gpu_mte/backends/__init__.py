"""Choosing a backend. Only this package imports Numba, CuPy or cuDF, and only when one is chosen."""

# mypy: implicit-reexport
# ruff: noqa: F401

import os
from typing import Literal

import joblib

from gpu_mte.backends.auto import AutoBackend
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy.folds import Folds, fold_dtype, scramble
from gpu_mte.backends.numpy.keys import pair_words
from gpu_mte.backends.numpy.smoothing import parents_prior
from gpu_mte.backends.numpy.sums import divide, pooling_gain
from gpu_mte.backends.numpy.time import group_quantiles
from gpu_mte.backends.threads import Result
from gpu_mte.backends.types import (
    FIRST,
    MAX_FOLDS,
    MISSING,
    ROUNDING_MARGIN,
    UNKNOWN,
    Decay,
    KeyIndex,
    MeanSpace,
    Order,
    Parent,
    Queue,
    Response,
    Smoothing,
    Window,
)
from gpu_mte.errors import BackendUnavailableError
from gpu_mte.limits import is_whole, require, require_option

HOST = Backend()
"""NumPy on one thread, for work that is small or must stay on the host."""

BACKENDS = ("numpy", "numba", "cupy", "cudf")

Place = Literal["host", "cupy", "cudf"]

MIN_COMPILED_VALUES = 50_000
"""Below this many input values, `auto` never uses compiled code, so that serving a small batch never waits for it."""
MIN_THREADED_VALUES = 200_000

SAVED_PER_VALUE = 8e-9
"""The least that compiled loops save on encoding one value, in seconds."""

_INSTALL = {
    "numba": "pip install numba",
    "cupy": 'pip install "cupy-cuda13x[ctk]>=14.0.1" (cupy-cuda12x for CUDA 12)',
    "cudf": 'pip install "cudf-cu13>=26.2" (cudf-cu12 for CUDA 12)',
}


def select_backend(
    name: str, place: Place, n_values: int, n_jobs: int | None = None, *, saved_per_value: float = SAVED_PER_VALUE
) -> Backend:
    """The backend called `name`, or for "auto" the one that suits `n_values` values living in `place`."""
    source = "backend"
    if name == "auto":
        name, source = os.environ.get("GPU_MTE_BACKEND") or "auto", "GPU_MTE_BACKEND"
    require_option(source, name, ("auto", *BACKENDS))
    if name == "auto" and place != "host":
        name = place
    n_threads = _count_threads(n_jobs, n_values < MIN_THREADED_VALUES)
    if name == "auto" and n_values >= MIN_COMPILED_VALUES:
        return AutoBackend(n_threads, n_values * saved_per_value)
    if name in ("auto", "numpy"):
        return Backend(n_threads)
    try:
        backend = _load(name, n_threads)
    except (ImportError, RuntimeError) as error:
        needs = "" if name == "numba" else "It needs an NVIDIA GPU and driver. "
        raise BackendUnavailableError(
            f"The {name} backend cannot run here: {error}. {needs}Install it with: {_INSTALL[name]}. "
            "Or use backend='numpy'."
        ) from error
    if name == "cudf" and os.environ.get("GPU_MTE_SELF_CHECK") != "0":
        from gpu_mte.backends.cudf_backend import check_once

        check_once()
    return backend


def _load(name: str, n_threads: int) -> Backend:
    if name == "numba":
        from gpu_mte.backends.numba import NumbaBackend

        return NumbaBackend(n_threads)
    if name == "cupy":
        from gpu_mte.backends.cuda import CupyBackend

        return CupyBackend()
    from gpu_mte.backends.cudf_backend import CudfBackend

    return CudfBackend()


def _count_threads(n_jobs: int | None, is_small: bool) -> int:
    require(n_jobs is None or (is_whole(n_jobs) and n_jobs != 0), "n_jobs", "None or a non-zero integer", n_jobs)
    if is_small:
        return 1
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    n_cores: int = joblib.cpu_count()
    return max(1, n_cores + 1 + (n_jobs or -1))
