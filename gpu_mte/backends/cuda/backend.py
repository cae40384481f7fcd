"""The backend protocol as CUDA kernels."""

from collections.abc import Sequence
from functools import cache

import cupy
from numpy.lib import NumpyVersion

from gpu_mte.arrays import Array, Values
from gpu_mte.backends.cuda import counting, keys, scan
from gpu_mte.backends.cuda import sums as tables
from gpu_mte.backends.cuda.folds import LazyDeal, Strata
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import Decay, KeyIndex, LazyFolds, Parent, Response, Smoothing

OLDEST_CUPY = "14.0.1"
"""Earlier ones compile as C++11, and cannot tell a non-blocking stream."""


class CupyBackend(Backend):
    """Works on the current device and stream. Raises `RuntimeError` where there is no usable GPU."""

    name = "cupy"
    on_device = True
    xp = cupy

    count_earlier = scan.count_earlier
    sweeps = scan.sweeps
    count_matrix = counting.count_matrix
    count_margins = counting.count_margins
    count_columns = counting.count_columns

    def __init__(self) -> None:
        if NumpyVersion(cupy.__version__) < OLDEST_CUPY:
            raise RuntimeError(f"CuPy {cupy.__version__} is too old, and {OLDEST_CUPY} or later is needed")
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no CUDA device is visible")
        _require_compiler()
        # What `class_numbers` has counted, which dealing would otherwise count again. A backend serves one call.
        self._counted: dict[int, Strata] = {}

    def asarray(self, array: Array) -> Array:
        return cupy.asarray(array)

    def factorize(self, values: Values) -> tuple[Array, Values]:
        return keys.factorize(values)

    def factorize_pairs(self, left: Array, right: Array, left_size: int, right_size: int) -> tuple[Array, Array]:
        return keys.factorize_all_pairs([(left, right, left_size, right_size)])[0]

    def factorize_all_pairs(self, pairs: Sequence[tuple[Array, Array, int, int]]) -> list[tuple[Array, Array]]:
        return keys.factorize_all_pairs(pairs)

    def class_numbers(self, values: Array) -> tuple[Array, int] | None:
        if (strata := Strata.of_labels(values)) is None:
            return None
        self._counted[id(strata.ids)] = strata
        return strata.ids, len(strata.counts)

    def index(self, distinct: Values) -> KeyIndex:
        return keys.HashIndex(distinct)

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        return CupyBackend.lazy_folds(self, strata, n_strata, n_rows, n_folds, seed).ids

    def lazy_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> LazyFolds:
        counted = None if strata is None else self._counted.pop(id(strata), None) or Strata.count(strata, n_strata)
        return LazyDeal(counted, n_rows, n_folds, seed, self)

    def group_sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response
    ) -> Array:
        return tables.group_sums(codes, size, folds, n_folds, response, compact=False)

    def compact_sums(self, codes: Array, size: int, folds: Array, n_folds: int, response: Response) -> Array:
        return tables.group_sums(codes, size, folds, n_folds, response, compact=True)

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        return tables.group_squares(codes, folds, response, centres)

    def sum_other_folds(self, sums: Array) -> Array:
        return tables.sum_other_folds(sums)[0]

    def pool_other_folds(self, sums: Array, spread: Array) -> Array:
        return tables.pool_other_folds(sums, spread)

    def size_profile(self, sums: Array, centre: Array) -> Array:
        return tables.size_profile(sums, centre)

    def sum_others_and_profile(self, sums: Array, centre: Array) -> tuple[Array, Array]:
        return tables.sum_other_folds(sums, centre)

    def likeliest_strength(self, profile: Array, squares: Array) -> Array:
        strengths = cupy.empty(squares.shape)
        arguments = (packed(profile, "float64"), packed(squares, "float64"), *squares.shape, strengths)
        launch("likelihood.cu", "likeliest_strength", squares.size, *arguments, by_block=True)
        return strengths

    def smoothed_means(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        prior: Array,
        prior_by_row: bool,
        strength: Array,
        out: Array,
    ) -> None:
        _smooth("smoothed_means", sums, cells, folds, strength, out, packed(prior, "float64"), prior_by_row)

    def means_toward_parents(
        self,
        sums: Array,
        cells: Array | None,
        folds: Array | None,
        parents: Sequence[Parent],
        strength: Array,
        out: Array,
    ) -> None:
        if len(parents) != 2:
            super().means_toward_parents(sums, cells, folds, parents, strength, out)
            return
        arrays = [array for values, is_known in parents for array in (packed(values, "float64"), packed(is_known))]
        _smooth("means_toward_pair", sums, cells, folds, strength, out, *arrays)

    def smoothed_moments(self, request: Smoothing, out: Array) -> None:
        def steps(values: Array, by_row: bool) -> tuple[int, int]:
            return len(out) * by_row, len(out) * (not by_row and len(values) > 1)

        is_auto = request.variance is not None
        strength = request.variance if is_auto else request.strength
        prior = (packed(request.prior, "float64"), *steps(request.prior, request.prior_by_row))
        rest = (*steps(strength, is_auto and request.variance_by_row), *prior, packed(request.spread, "float64"))
        _smooth("smoothed_moments", *request[:3], strength, out, *rest, is_auto, request.is_std)

    def running_sums(
        self,
        codes: Array | None,
        size: int,
        response: Response,
        usable: Array | None,
        decay: Decay | None,
        readers: Array | None = None,
    ) -> Array:
        return scan.running_sums(codes, response, usable, decay, readers)

    def effect_sums(
        self, slots: Array, numbers: Array, weights: Array | None, folds: Array | None, table: Array, intercepts: Array
    ) -> Array:
        if folds is not None and folds.dtype != "uint8":
            return super().effect_sums(slots, numbers, weights, folds, table, intercepts)
        n_rows, (n_models, n_columns, n_slots), sums = slots.shape[1], table.shape, cupy.zeros(table.shape)
        terms = (packed(slots, "int32"), len(slots), packed(numbers, "float64"), len(numbers))
        rows = (*terms, packed(weights, "float64"), packed(folds), n_rows)
        model = (packed(table, "float64"), packed(intercepts, "float64"), n_models * n_columns, n_columns, n_slots)
        launch("effects.cu", "effect_sums", n_rows if sums.size else 0, *rows, *model, sums)
        return sums


def _smooth(kernel: str, sums: Array, cells: Array, folds: Array, strength: Array, out: Array, *rest: Array) -> None:
    width, n_rows = out.shape
    table = (packed(sums), None) if sums.dtype == "int32" else (None, packed(sums, "float64"))
    rows = (packed(cells, "int32"), packed(folds, "uint8"), packed(strength, "float64"), n_rows, out)
    launch("smoothing.cu", kernel, n_rows, *table, sums.shape[1], width, *rows, *rest, item=out.dtype)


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
