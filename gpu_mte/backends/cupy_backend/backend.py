"""The backend protocol as CUDA kernels."""

import cupy

from gpu_mte.arrays import Array, Values, is_array, to_host
from gpu_mte.backends import numpy_keys
from gpu_mte.backends.cupy_backend import keys
from gpu_mte.backends.cupy_backend.launch import launch, packed
from gpu_mte.backends.portable import PortableBackend
from gpu_mte.backends.protocol import MAX_FOLDS, SIZE_BINS, KeyIndex, Response


class CupyBackend(PortableBackend):
    """Works on the current device and stream. Raises `RuntimeError` where there is no usable GPU."""

    name = "cupy"
    on_device = True
    xp = cupy

    def __init__(self) -> None:
        if not cupy.cuda.runtime.getDeviceCount():
            raise RuntimeError("no CUDA device is visible")

    def asarray(self, array: Array) -> Array:
        return cupy.asarray(array)

    def factorize(self, values: Values) -> tuple[Array, Values]:
        if is_array(values):
            return keys.factorize(packed(values))
        codes, distinct = numpy_keys.factorize(to_host(values))
        return cupy.asarray(codes), distinct

    def index(self, distinct: Values) -> KeyIndex:
        return keys.index(packed(distinct)) if is_array(distinct) else keys.HostTextIndex(to_host(distinct))

    def assign_folds(self, strata: Array | None, n_strata: int, n_rows: int, n_folds: int, seed: int) -> Array:
        if strata is None or not n_rows:
            folds = cupy.empty(n_rows, dtype="uint8")
            launch("folds.cu", "deal_rows", n_rows, n_rows, n_folds, seed, folds)
            return folds
        run_length = 8 * max(4, n_strata)  # The counts then take half a byte a row at most.
        n_runs = -(-n_rows // run_length)
        runs = (packed(strata, "int32"), n_rows, run_length, n_runs)
        counts = cupy.zeros(n_strata * n_runs, dtype="int32")
        launch("folds.cu", "count_strata", n_runs, *runs, counts)
        ends = counts.cumsum(dtype="int32")
        stratum_ends = ends[n_runs - 1 :: n_runs].copy()
        words = cupy.empty(-(-n_rows // 8), dtype="uint64")
        launch("folds.cu", "deal_strata", n_runs, *runs, ends, stratum_ends, n_folds, seed, words)
        return words.view("uint8")[:n_rows]

    def group_sums(
        self, codes: Array | None, size: int, folds: Array | None, n_folds: int, response: Response
    ) -> Array:
        values, n_rows, width = response.values, len(response.values), response.width
        targets = (None, packed(values, "int32")) if response.n_classes else (packed(values, "float64"), None)
        rows = (packed(codes, "int32"), packed(folds, "uint8"), *targets, packed(response.weights, "float64"))
        sums = cupy.zeros((size, n_folds, 1 + width))
        launch("sums.cu", "group_sums", n_rows, *rows, n_rows, size, n_folds, width, sums)
        return sums

    def compact_sums(self, codes: Array, size: int, folds: Array, n_folds: int, response: Response) -> Array:
        return self.group_sums(codes, size, folds, n_folds, response)

    def group_squares(self, codes: Array | None, folds: Array | None, response: Response, centres: Array) -> Array:
        n_rows, squares = len(response.values), cupy.zeros(centres.shape)
        cells = (packed(codes, "int32"), packed(folds, "uint8"))
        targets = (packed(response.values, "float64"), packed(response.weights, "float64"))
        tables = (*centres.shape, packed(centres, "float64"), squares)
        launch("sums.cu", "group_squares", n_rows, *cells, *targets, n_rows, *tables)
        return squares

    def sum_other_folds(self, sums: Array) -> Array:
        size, n_folds, n_channels = sums.shape
        if n_folds > MAX_FOLDS:
            raise ValueError(f"A table of sums has at most {MAX_FOLDS} folds, got {n_folds}.")
        others, totals = packed(sums, "float64"), cupy.empty((size, n_channels))
        launch("sums.cu", "sum_other_folds", totals.size, others, size, n_folds, n_channels, totals)
        if others is not sums:
            sums[...] = others
        return totals

    def size_profile(self, sums: Array, centre: Array) -> Array:
        size, (n_folds, width) = len(sums), centre.shape
        profile = cupy.zeros((n_folds, SIZE_BINS, 2 + width))
        tables = (packed(sums, "float64"), size, n_folds, width, packed(centre, "float64"), profile)
        launch("sums.cu", "size_profile", size * n_folds, *tables)
        return profile.get()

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
        width, n_rows = out.shape
        table = (packed(sums, "float64"), sums.shape[1], width)
        rows = (packed(cells, "int32"), packed(folds, "uint8"))
        shrinkage = (packed(prior, "float64"), prior_by_row, packed(strength, "float64"))
        launch("smoothing.cu", "smoothed_means", n_rows, *table, *rows, *shrinkage, n_rows, out, item=out.dtype)
