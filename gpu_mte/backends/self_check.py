"""The check of the cudf backend's first use. Unlike the kernels, its calls of cuDF have never run on a GPU."""

import os
from functools import cache

import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import FIRST, Response
from gpu_mte.errors import BackendCheckError

SWITCH = "GPU_MTE_SELF_CHECK"


def check_once(backend: Backend) -> None:
    """Raise `BackendCheckError` unless the backend agrees with NumPy. One success serves the whole process."""
    if os.environ.get(SWITCH) != "0":
        _check(type(backend))  # type: ignore[arg-type]  # mypy misses that classes are hashable.


@cache
def _check(kind: type[Backend]) -> None:
    try:
        for (step, actual), expected in zip(_job(kind()).items(), _job(Backend()).values(), strict=True):
            np.testing.assert_allclose(actual, expected, err_msg=f"It differs from numpy in {step}.")
    except MemoryError:
        raise
    except Exception as error:
        raise BackendCheckError(
            f"The {kind.name} backend failed the check of its first use, so its results cannot be trusted here. Use "
            f"backend='cupy', and report this with the output of `python -m gpu_mte`. {SWITCH}=0 skips the check."
        ) from error


def _job(backend: Backend) -> dict[str, Array]:
    """The steps that cuDF does, with results that do not depend on the order of the codes."""
    rng, move = np.random.default_rng(0), backend.asarray
    ids, folds, labels = (rng.integers(size, size=1000, dtype="int32") for size in (50, 3, 4))
    text = pa.array([f"customer {id}" for id in ids.tolist()], pa.large_string())
    codes, names = backend.factorize(text)
    results = {"finding text": to_host(backend.index(names).find(text)) - to_host(codes)}
    responses = {"sums": Response(move(ids / 7), move(labels / 3)), "counts": Response(move(labels), None, 4)}
    for step, response in responses.items():
        sums = backend.group_sums(codes, FIRST + len(names), move(folds.astype("uint8")), 3, response)
        results[step] = to_host(sums)[to_host(codes)]
    return results
