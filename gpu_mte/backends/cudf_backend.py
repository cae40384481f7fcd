"""The all-RAPIDS backend, and the reference on the device: cuDF matches text and sums targets by group-by."""

from functools import cache
from typing import Any

import cudf
import cupy
import numpy as np
import pyarrow as pa

from gpu_mte.arrays import Array, Values, is_cudf, to_host
from gpu_mte.backends.cuda import CupyBackend
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numpy import counting
from gpu_mte.backends.numpy.folds import Folds
from gpu_mte.backends.types import FIRST, UNKNOWN, KeyIndex, Response
from gpu_mte.errors import BackendCheckError


class CudfBackend(CupyBackend):
    """cuDF has no type for bytes, so those go to the kernels of the cupy backend."""

    name = "cudf"

    # By CuPy's `bincount`.
    count_matrix = counting.count_matrix
    count_margins = counting.count_margins

    def __init__(self) -> None:
        super().__init__()
        require_blocking_stream()

    def factorize(self, values: Values) -> tuple[Array, Values]:
        if not _is_text(values):
            return super().factorize(values)
        values = _on_device(values)
        distinct = values.drop_duplicates(ignore_index=True)  # `Series.factorize` would sort the rows.
        return TextIndex(distinct).find(values), distinct

    def index(self, distinct: Values) -> KeyIndex:
        return TextIndex(_on_device(distinct)) if _is_text(distinct) else super().index(distinct)

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Folds:
        return Folds(super().assign_folds(strata, n_strata, n_rows, n_folds, seed).ids, n_folds)

    def group_sums(
        self, codes: Array, size: int, folds: Array, n_folds: int, response: Response, compact: bool = False
    ) -> Array:
        values, weights, n_channels = response.values, response.weights, 1 + response.width
        if codes is None or not len(codes):
            return super().group_sums(codes, size, folds, n_folds, response)
        sums = cupy.zeros((size, n_folds, n_channels))
        # One integer names a group: its cell, and for classes its channel too.
        groups = codes.astype("int32" if sums.size < 2**31 else "int64")
        groups *= n_folds
        if folds is not None:
            groups += folds
        if response.n_classes:
            groups *= n_channels
            groups += values
            found, (n,) = _sum_by(groups, weights)
            sums.reshape(-1)[found + 1] = n
            sums[..., 0] = sums[..., 1:].sum(axis=-1)
        else:
            found, totals = _sum_by(groups, weights, values if weights is None else values * weights)
            sums.reshape(-1, 2)[found] = cupy.stack(totals, axis=1)
        return sums


class TextIndex:
    def __init__(self, distinct: Any) -> None:
        self._distinct = cudf.Index(distinct)

    def find(self, values: Values) -> Array:
        if not len(values):
            return cupy.empty(0, dtype="int32")
        positions = positions_in(self._distinct, _on_device(values)).astype("int32")
        return cupy.where(positions < 0, cupy.int32(UNKNOWN), positions + FIRST)


def _sum_by(groups: Array, weights: Array | None, terms: Array | None = None) -> tuple[Array, list[Array]]:
    """The groups that occur, in any order; then each one's weight and, if given, its sum of `terms`."""
    columns = {"group": groups, "n": groups if weights is None else cupy.ascontiguousarray(weights)}
    statistics = {"n": "count" if weights is None else "sum"}
    if terms is not None:
        columns["total"], statistics["total"] = cupy.ascontiguousarray(terms, "float64"), "sum"
    # `sort` is left alone: under cudf.pandas, turning it off costs another pass over the rows.
    result = cudf.DataFrame(columns, nan_as_null=False).groupby("group").agg(statistics)
    return result.index.values, [result[name].values.astype("float64", copy=False) for name in statistics]


def _is_text(values: Values) -> bool:
    return is_cudf(values) or (isinstance(values, pa.Array) and values.type == pa.large_string())


def _on_device(text: Values) -> Any:
    return text if is_cudf(text) else cudf.Series.from_arrow(text)


def require_blocking_stream() -> None:
    """cuDF ignores CuPy's current stream, so only the default stream's implicit waits order the two."""
    stream = cupy.cuda.get_current_stream()
    if stream.ptr and stream.is_non_blocking:
        raise ValueError(
            "cuDF does not wait for a non-blocking CuPy stream, so results could be wrong. Leave that "
            "stream for this call, or pass CuPy arrays to backend='cupy'."
        )


def positions_in(distinct: Any, values: Any) -> Array:
    """Each value's int64 position in the cuDF Index `distinct`, or -1. One hash join, and no sort."""
    if values.dtype != distinct.dtype:  # Left to `get_indexer`, a failed cast would silently match nothing.
        values = values.astype(distinct.dtype)
    return distinct.get_indexer(values)


@cache
def check_once() -> None:
    """Unlike the kernels, the calls of cuDF have never run on a GPU. One success serves the whole process."""
    try:
        for (step, actual), expected in zip(_job(CudfBackend()).items(), _job(Backend()).values(), strict=True):
            np.testing.assert_allclose(actual, expected, err_msg=f"It differs from numpy in {step}.")
    except MemoryError:
        raise
    except Exception as error:
        raise BackendCheckError(
            "The cudf backend failed the check of its first use, so its results cannot be trusted here. Use "
            "backend='cupy', and report this with the output of `python -m gpu_mte`. To skip the check, set "
            "GPU_MTE_SELF_CHECK=0."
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
