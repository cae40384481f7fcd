"""Sums over earlier rows on the device; `scan.cu` has the method."""

from typing import Any

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed, packed_response
from gpu_mte.backends.past import KeyPast, OverallPast
from gpu_mte.backends.types import SIZE_BINS, Decay, Response

MOST_RUNS = 2**18
_SHORTEST_RUN = 4


class Scan:
    """Rows that are ready to be read from. `tags` is from `sorted_tags`, and `times` may be None."""

    def __init__(self, tags: Array | None, response: Response, times: Array | None, half_lives_per_tick: float) -> None:
        n_rows, width = len(response.values), response.width
        self._item = "float64" if times is None else times.dtype
        n_runs = max(1, min(n_rows // _SHORTEST_RUN, MOST_RUNS))
        runs, rate = cupy.empty((width, n_runs, 3)), cupy.asarray([half_lives_per_tick], dtype="float64")
        self._fields = (tags, n_rows, *packed_response(response), times, rate, runs, n_runs)
        self.n_threads = width * n_runs
        self.launch("sum_runs", self.n_threads)
        launch("scan.cu", "carry_runs", width, runs, n_runs, width, item=self._item, by_block=True)

    def launch(self, kernel: str, n_items: int, *arguments: Any) -> None:
        launch("scan.cu", kernel, n_items, *self._fields, *arguments, item=self._item)


def sorted_tags(codes: Array | None, rows: Array | None = None) -> Array | None:
    if codes is None:
        return None
    tags = cupy.empty(len(codes), dtype="int64")
    launch("scan.cu", "make_tags", len(codes), packed(codes, "int32"), rows, len(codes), tags, item="float64")
    tags.sort()
    return tags


def running_sums(
    codes: Array | None, response: Response, usable: Array | None, decay: Decay | None, readers: Array | None
) -> Array:
    n_readers = len(response.values if usable is None else usable)
    added, read = (None, None) if decay is None else (packed(times, "float64") for times in decay)
    tags, sums = sorted_tags(codes), cupy.empty((n_readers, 1 + response.width))
    scan, reader_tags = Scan(tags, response, added, 1.0), tags if readers is None else sorted_tags(readers)
    scan.launch("read_sums", scan.n_threads, reader_tags, n_readers, packed(usable, "int32"), read, None, sums)
    return sums


class DevicePast:
    """The `Past` of `backends/past.py`."""

    def __init__(self, ticks: Array, delay: int) -> None:
        is_sorted = bool((ticks[1:] >= ticks[:-1]).all())
        self.rows = None if is_sorted else cupy.argsort(ticks, kind="stable").astype("int32")
        self.ticks = packed(ticks) if is_sorted else ticks.take(self.rows)
        self.n_usable = cupy.empty(len(ticks), dtype="int32")
        launch("scan.cu", "count_usable", len(ticks), self.ticks, len(ticks), delay, self.n_usable, item=ticks.dtype)

    def overall(self, labels: Response, rate: float, stops: list[int]) -> OverallPast:
        n_rows, n_stops, ends = len(self.ticks), len(stops), cupy.asarray(stops, dtype="int64")
        scan = self._scan(None, labels, rate)
        priors, phases = cupy.empty((n_rows, labels.width)), cupy.empty(n_rows, dtype="uint8")
        sums, squares = cupy.empty((n_stops, 1 + labels.width)), None
        scan.launch("read_priors", scan.n_threads, self.n_usable, self.rows, ends, n_stops, priors, phases, sums)
        if labels.values.dtype.kind == "f":
            squares = cupy.zeros((n_stops, 1))
            scan.launch("square_stops", n_rows, ends, n_stops, sums, squares)
        return OverallPast(priors, phases, sums, squares)

    def by_key(
        self, codes: Array, size: int, labels: Response, rate: float, stops: list[int], centres: Array, margin: float
    ) -> KeyPast:
        n_rows, width, tags = len(codes), labels.width, sorted_tags(codes, self.rows)
        scan = self._scan(tags, labels, rate)
        totals, counts = cupy.empty((size, 1, 1 + width)), cupy.empty(size)
        profile = cupy.zeros((len(stops) - 1, SIZE_BINS, 2 + width))
        ends, factor = cupy.asarray(stops, dtype="int64"), cupy.asarray([margin], dtype="float64")
        outputs = (totals, counts, factor, packed(centres, "float64"), profile)
        scan.launch("read_stops", size * width, size, ends, len(stops), *outputs)
        sums = cupy.empty((n_rows, 1, 1 + width))
        scan.launch(
            "read_sums", scan.n_threads, tags, n_rows, self.n_usable, self.ticks if rate else None, self.rows, sums
        )
        return KeyPast(sums, profile, totals, counts)

    def _scan(self, tags: Array | None, labels: Response, rate: float) -> Scan:
        return Scan(tags, labels, self.ticks if rate else None, rate)
