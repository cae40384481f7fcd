"""Strengths and smoothed means on the device."""

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy.smoothing import parents_prior
from gpu_mte.backends.types import Smoothing


def likeliest_strength(backend: Backend, profile: Array, squares: Array) -> Array:
    strengths = cupy.empty(squares.shape)
    arguments = (packed(profile, "float64"), packed(squares, "float64"), *squares.shape, strengths)
    launch("smoothing.cu", "likeliest_strength", squares.size, *arguments, by_block=True)
    return strengths


def smooth(backend: Backend, request: Smoothing, out: Array) -> None:
    """The kernel averages two parents on the way. Any other number of them is averaged first."""
    (width, n_rows), sums, parents = out.shape, request.sums, request.parents
    toward: list[Array]
    if len(parents) == 2:
        (a, knows_a), (b, knows_b) = parents
        toward = [None, False, packed(a, "float64"), packed(knows_a), packed(b, "float64"), packed(knows_b)]
    else:
        prior = parents_prior(parents).T if parents else request.prior
        toward = [packed(prior, "float64"), request.prior_by_row or bool(parents), None, None, None, None]
    table = (packed(sums), None) if sums.dtype == "int32" else (None, packed(sums, "float64"))
    rows = (packed(request.cells, "int32"), packed(request.folds, "uint8"), n_rows)
    formula = (packed(request.strength, "float64"), packed(request.spread, "float64"), request.is_auto, request.is_std)
    arguments = (*table, sums.shape[1], width, *rows, *toward, *formula, out)
    launch("smoothing.cu", "smooth", n_rows, *arguments, item=out.dtype)
