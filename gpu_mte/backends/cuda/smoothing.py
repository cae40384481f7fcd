"""Strengths and smoothed means on the device."""

from collections.abc import Sequence

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import Parent, Smoothing


def likeliest_strength(backend: Backend, profile: Array, squares: Array) -> Array:
    strengths = cupy.empty(squares.shape)
    arguments = (packed(profile, "float64"), packed(squares, "float64"), *squares.shape, strengths)
    launch("smoothing.cu", "likeliest_strength", squares.size, *arguments, by_block=True)
    return strengths


def smoothed_means(
    backend: Backend,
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
    backend: Backend,
    sums: Array,
    cells: Array | None,
    folds: Array | None,
    parents: Sequence[Parent],
    strength: Array,
    out: Array,
) -> None:
    if len(parents) != 2:
        Backend.means_toward_parents(backend, sums, cells, folds, parents, strength, out)
        return
    arrays = [array for values, is_known in parents for array in (packed(values, "float64"), packed(is_known))]
    _smooth("means_toward_pair", sums, cells, folds, strength, out, *arrays)


def smoothed_moments(backend: Backend, request: Smoothing, out: Array) -> None:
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
