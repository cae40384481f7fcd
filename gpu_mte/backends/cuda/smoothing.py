"""Strengths and smoothed means on the device."""

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy.smoothing import with_parents_as_prior
from gpu_mte.backends.types import Smoothing


def likeliest_strength(backend: Backend, profile: Array, squares: Array) -> Array:
    strengths = cupy.empty(squares.shape)
    arguments = (packed(profile, "float64"), packed(squares, "float64"), *squares.shape, strengths)
    launch("smoothing.cu", "likeliest_strength", squares.size, *arguments, by_block=True)
    return strengths


def smooth(backend: Backend, request: Smoothing, out: Array) -> None:
    if request.is_mean and len(request.parents) == 2:
        parents = [
            part for values, is_known in request.parents for part in (packed(values, "float64"), packed(is_known))
        ]
        _smooth("means_toward_pair", *request[:3], request.strength, out, *parents)
        return
    request = with_parents_as_prior(request)
    if request.is_mean:
        _smooth(
            "smoothed_means",
            *request[:3],
            request.strength,
            out,
            packed(request.prior, "float64"),
            request.prior_by_row,
        )
        return

    def steps(values: Array, by_row: bool) -> tuple[int, int]:
        return len(out) * by_row, len(out) * (not by_row and len(values) > 1)

    is_auto = request.variance is not None
    strength = request.variance if is_auto else request.strength
    prior = (packed(request.prior, "float64"), *steps(request.prior, request.prior_by_row))
    rest = (*steps(strength, is_auto and request.variance_by_row), *prior, packed(request.spread, "float64"))
    _smooth("smoothed_moments", *request[:3], strength, out, *rest, is_auto, request.is_std)


def _smooth(kernel: str, sums: Array, cells: Array, folds: Array, strength: Array, out: Array, *rest: Array) -> None:
    width, n_rows = out.shape
    table = (packed(sums), None) if sums.dtype == "int32" else (None, packed(sums, "float64"))
    rows = (packed(cells, "int32"), packed(folds, "uint8"), packed(strength, "float64"), n_rows, out)
    launch("smoothing.cu", kernel, n_rows, *table, sums.shape[1], width, *rows, *rest, item=out.dtype)
