"""The GPU backend that needs only CuPy. Each module here launches the kernels in the `.cu` file of its name."""

from functools import cache

import cupy
from numpy.lib import NumpyVersion

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda import counting, effects, folds, keys, smoothing, sums, time
from gpu_mte.backends.kernels import Backend

OLDEST_CUPY = "14.0.1"
"""Earlier ones compile as C++11, and cannot tell a non-blocking stream."""


class CupyBackend(Backend):
    """Works on the current device and stream. Raises `RuntimeError` where there is no usable GPU."""

    name = "cupy"
    on_device = True
    xp = cupy

    factorize = keys.factorize
    factorize_pairs = keys.factorize_pairs
    factorize_all_pairs = keys.factorize_all_pairs
    index = keys.index

    class_numbers = folds.class_numbers
    assign_folds = folds.assign_folds

    group_sums = sums.group_sums
    group_squares = sums.group_squares
    sum_other_folds = sums.sum_other_folds
    pool_other_folds = sums.pool_other_folds
    size_profile = sums.size_profile
    sum_others_and_profile = sums.sum_others_and_profile

    likeliest_strength = smoothing.likeliest_strength
    smooth = smoothing.smooth

    running_sums = time.running_sums
    sweeps = time.sweeps

    effect_sums = effects.effect_sums

    count_matrix = counting.count_matrix
    count_margins = counting.count_margins

    def __init__(self) -> None:
        if NumpyVersion(cupy.__version__) < OLDEST_CUPY:
            raise RuntimeError(f"CuPy {cupy.__version__} is too old, and {OLDEST_CUPY} or later is needed")
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no CUDA device is visible")
        _require_compiler()
        self.counted_strata: dict[int, folds.Strata] = {}
        """What `class_numbers` has counted in this call, so that folds need not count it again."""

    def asarray(self, array: Array) -> Array:
        return cupy.asarray(array)


@cache
def _require_compiler() -> None:
    """CuPy imports and finds the device without NVRTC or the CUDA headers, and fails only at its first kernel."""
    try:
        cupy.arange(2)
    except MemoryError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"CuPy cannot compile kernels, most likely for want of the CUDA headers ({error})"
        ) from error
