"""Sums over earlier rows on the device; `time.cu` has the method."""

from typing import Any

import cupy

from gpu_mte.arrays import Array
from gpu_mte.backends.cuda.launch import launch, packed, packed_response
from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.types import KeyJob, MeanSpace, Response, Smoothing, SweepJob, Sweeps, SweptKey, Window

MOST_RUNS = 2**18
_SHORTEST_RUN = 4


class Scan:
    """Rows that are ready to be read from. `tags` is from `sorted_tags`, and `times` may be None."""

    def __init__(self, tags: Array | None, response: Response, times: Array | None, half_lives_per_tick: float) -> None:
        n_rows, width = len(response.values), response.width
        self._width, self._item = width, "float64" if times is None else times.dtype
        n_runs = max(1, min(n_rows // _SHORTEST_RUN, MOST_RUNS))
        runs, rate = cupy.empty((width, n_runs, 3)), cupy.asarray([half_lives_per_tick], dtype="float64")
        self._fields = (tags, n_rows, *packed_response(response), times, rate, runs, n_runs)
        self.n_threads = width * n_runs
        self.launch("sum_runs", self.n_threads)
        launch("time.cu", "carry_runs", width, runs, n_runs, width, item=self._item, by_block=True)

    def launch(self, kernel: str, n_items: int, *arguments: Any) -> None:
        launch("time.cu", kernel, n_items, *self._fields, *arguments, item=self._item)

    def sums_at(self, size: int, stops: Array, counts: Array | None = None) -> Array:
        """(size, stops, 1 + width). `counts` gets each code's rows at the last stop."""
        sums = cupy.empty((size, len(stops), 1 + self._width))
        self.launch("read_stops", size * self._width, size, stops, len(stops), sums, counts)
        return sums


def sorted_tags(codes: Array | None, rows: Array | None = None) -> Array | None:
    if codes is None:
        return None
    tags = cupy.empty(len(codes), dtype="int64")
    launch("time.cu", "make_tags", len(codes), packed(codes, "int32"), rows, len(codes), tags, item="float64")
    tags.sort()
    return tags


def running_sums(backend: Backend, window: Window, response: Response) -> Array:
    codes, _, usable, decay, readers = window
    n_readers = len(response.values if usable is None else usable)
    added, read = (None, None) if decay is None else (packed(times, "float64") for times in decay)
    tags, sums = sorted_tags(codes), cupy.empty((n_readers, 1 + response.width))
    scan, reader_tags = Scan(tags, response, added, 1.0), tags if readers is None else sorted_tags(readers)
    scan.launch("read_sums", scan.n_threads, reader_tags, n_readers, packed(usable, "int32"), read, None, sums)
    return sums


def sweeps(backend: Backend, job: SweepJob) -> Sweeps | None:
    """For the usual job: no weights, no statistics of a key's own, and labels that fall due in order of time."""
    has_weights = any(target.labels.weights is not None for target in job.targets)
    return _Sweeps(backend, job) if job.timeline.is_plain and not job.has_activity and not has_weights else None


class _Sweeps:
    """See `Sweeps`. Each key is sorted once, and scanned for each target and half-life."""

    def __init__(self, backend: Backend, job: SweepJob) -> None:
        self._backend, self._job, self._ticks = backend, job, packed(job.timeline.ticks)
        self._rows, self._n_usable = job.timeline.order.rows, packed(job.timeline.n_usable, "int32")
        self._stops = [cupy.asarray(target.stops, dtype="int64") for target in job.targets]
        # In input order: each row's prior under each half-life, and how many checkpoints it may use.
        self._priors: dict[int, Array] = {}
        self._phases: dict[int, Array] = {}

    def overall(self, target: int) -> Array:
        own, stops, n_rows = self._job.targets[target], self._stops[target], len(self._ticks)
        priors = self._priors[target] = cupy.empty((len(self._job.rates), n_rows, own.labels.width))
        phases = self._phases[target] = cupy.empty(n_rows, dtype="uint8")
        by_half_life = []
        for rate, out in zip(self._job.rates, priors, strict=True):
            scan = self._scan(None, own.labels, rate)
            readers = self._n_usable, self._rows
            scan.launch("read_priors", scan.n_threads, *readers, stops, len(stops), own.n_outcomes, out, phases)
            sums, squares = scan.sums_at(1, stops), cupy.zeros((1, len(stops), 1))
            if own.is_amount:
                scan.launch("square_stops", n_rows, stops, len(stops), sums, squares)
            by_half_life.append(cupy.concatenate([sums, squares], axis=2) if own.is_amount else sums)
        return cupy.concatenate(by_half_life)

    def encode_key(self, key: KeyJob) -> SweptKey:
        codes, size, first_used, estimate, means, _ = key
        tags, counts, totals = sorted_tags(codes, self._rows), cupy.empty(size), []
        for track in range(len(self._job.rates) * len(means)):
            h, target = divmod(track, len(means))
            labels, rate, out = self._job.targets[target].labels, self._job.rates[h], means[target]
            scan, strengths = self._scan(tags, labels, rate), cupy.full((1, labels.width), self._job.strength)
            sums = scan.sums_at(size, self._stops[target], counts)
            totals.append(sums[:, -1].copy())
            if sums.shape[1] > 1:
                strengths = cupy.concatenate([strengths, estimate(track, slice(-1), sums[:, :-1])])
            del sums
            if out is not None:
                sums = cupy.empty((len(codes), 1, 1 + labels.width))
                reading = (tags, len(codes), self._n_usable, self._ticks if rate else None, self._rows)
                scan.launch("read_sums", scan.n_threads, *reading, sums)
                if first_used:
                    sums *= (codes >= first_used)[:, None, None]
                self._write_means(target, h, sums, strengths, out)
        return SweptKey(totals, counts)

    def _write_means(self, target: int, h: int, sums: Array, strengths: Array, out: MeanSpace) -> None:
        fixed, width = self._job.targets[target].prior, strengths.shape[1]
        columns, phases = slice(h * width, (h + 1) * width), self._phases[target] if len(strengths) > 1 else None
        prior = self._priors[target][h] if fixed is None else cupy.zeros(strengths.shape) + fixed
        request = Smoothing(sums, None, phases, prior, fixed is None, strengths, out.parents[h] if out.parents else ())
        self._backend.smooth(request, out.values[columns])
        if out.is_known is not None:
            out.is_known[h] = sums[:, 0, 0] > 0

    def _scan(self, tags: Array | None, labels: Response, rate: float) -> Scan:
        return Scan(tags, labels, self._ticks if rate else None, rate)
