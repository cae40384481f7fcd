"""Sums of rows that have times, weighed as of the latest of them."""

from collections.abc import Sequence
from typing import Any

from gpu_mte.arrays import Array
from gpu_mte.backends import UNKNOWN, Backend, Response
from gpu_mte.encoding.accumulators import Cells, Summary, summarise
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.settings import Settings
from gpu_mte.encoding.state import KeySums
from gpu_mte.encoding.time_settings import Span
from gpu_mte.encoding.times import Clock, TimedRows
from gpu_mte.limits import MOST_HALF_LIVES
from gpu_mte.sharing import cached_property

ROUNDING_MARGIN = 1 + 2.0**-36
"""Faded weights are raised by this before a strength is estimated. Whole half-lives make weights that lie exactly
between two size bins, and rounding would decide which one they join."""


class TimedSums:
    def __init__(self, rows: TimedRows, is_summed: Array | None, settings: Settings, backend: Backend) -> None:
        """Rows that are not flagged in `is_summed` are left waiting. None sums all."""
        self._settings, self._backend, self._times = settings, backend, rows.times
        self._summed = self._waiting = None
        self.rows, self.waiting_rows = rows, None
        if is_summed is not None:
            self._summed, self._waiting = backend.xp.flatnonzero(is_summed), backend.xp.flatnonzero(~is_summed)
            self.waiting_rows = rows.map(lambda part: part[self._waiting])
            if is_all_first := bool(is_summed[: len(self._summed)].all()):
                self._summed = slice(len(self._summed))
            self.rows = rows.map(lambda part: part[self._summed] if is_all_first else part.take(self._summed))
        self._faded: dict[int, Response] = {}
        self.tracks = TargetRows.of(self.rows.targets, settings, backend)

    @cached_property
    def clock(self) -> Clock | None:
        return self._times.clock(self._last) if len(self.rows) else None

    @property
    def label_weights(self) -> tuple[float, ...]:
        weights = [target.response.weights for target in self.rows.targets]
        return tuple(float(len(self.rows) if own is None else own.sum()) for own in weights)

    def total(self, number: int, codes: Array | None, size: int) -> Summary:
        """Of one track. `codes` are those of all rows."""
        track, cells = self.tracks[number], Cells(self._of_summed(codes), size)
        if not len(self.rows):
            return Summary.empty(size, track.spec.width, track.accumulators(codes), track.spec.type, self._backend)
        if track.half_life is not None and number not in self._faded:
            self._faded[number] = track.response.scaled(self._label_shares(track.half_life, track.response.weights))
        faded = self._faded.get(number, track.response)
        return summarise(cells, faded, track.accumulators(codes), self._backend, unfaded=track.response)

    def key_sums(self, codes: Array | None, size: int, totals: Sequence[Summary] = ()) -> KeySums:
        xp, wanted, own = self._backend.xp, self._settings.activity_read, self._of_summed(codes)

        recent = idle = None
        if "recent" in wanted and codes is not None:
            recent = xp.stack([self._weigh(own, size, response) for response in self._recent_rows])
        if "idle" in wanted and codes is not None:
            idle = self._backend.group_minima(own, size, None, 1, -self._since_last)[:, 0]
            idle[UNKNOWN] = float("inf")
            idle = xp.where(xp.isinf(idle), float("nan"), idle * self._times.tick_in_seconds)
        totals = totals or [self.total(number, codes, size) for number in range(len(self.tracks))]
        return KeySums(self._weigh(own, size, self._plain_rows), tuple(totals), recent, idle, self.waiting_codes(codes))

    def counts(self, codes: Array, size: int) -> Array:
        return self._weigh(self._of_summed(codes), size, self._plain_rows)

    def waiting_codes(self, codes: Array | None) -> Array | None:
        return None if codes is None or self._waiting is None else codes.take(self._waiting)

    def _weigh(self, summed_codes: Array | None, size: int, response: Response) -> Array:
        if not len(self.rows):
            return self._backend.xp.zeros(size)
        if summed_codes is None and response.weights is None:
            return self._backend.xp.full(1, float(len(self.rows)))
        weights = self._backend.group_sums(summed_codes, size, None, 1, response)[:, 0, 0].copy()
        weights[: 0 if summed_codes is None else UNKNOWN + 1] = 0
        return weights

    def _of_summed(self, codes: Array | None) -> Array | None:
        return codes if codes is None or self._summed is None else codes[self._summed]

    @cached_property
    def _last(self) -> Any:
        return self.rows.times.ticks.max().item() if len(self.rows) else 0

    @cached_property
    def _since_last(self) -> Array:
        """In ticks, and never positive."""
        ticks = self.rows.times.ticks
        if ticks.dtype.kind == "f":
            return ticks - self._last
        return -(self._last - ticks).view("uint64").astype("float64")  # The difference may not fit in int64.

    @cached_property
    def _plain_rows(self) -> Response:
        return Response(self._backend.xp.zeros(len(self.rows)), self.rows.weights)

    @cached_property
    def _recent_rows(self) -> list[Response]:
        faded = [self._plain_rows.scaled(self._shares[half_life]) for half_life in self._settings.half_lives]
        return faded or [self._plain_rows]

    @cached_property
    def _shares(self) -> dict[Span, Array]:
        """What is left of each row's weight, under each half-life."""
        rates = {half_life: self._times.half_lives_per_tick(half_life) for half_life in self._settings.half_lives}
        return {half_life: self._backend.xp.exp2(self._since_last * rate) for half_life, rate in rates.items()}

    def _label_shares(self, half_life: Span, weights: Array | None) -> Array:
        """Rows without a target can carry time far on. Fading then stops before the others round to nothing."""
        xp, since, rate = self._backend.xp, self._since_last, self._times.half_lives_per_tick(half_life)
        newest = 0.0 if weights is None else float(xp.where(weights > 0, since, since.min()).max()) * rate
        if -newest <= MOST_HALF_LIVES:
            return self._shares[half_life]
        return xp.exp2((since * rate - newest - MOST_HALF_LIVES).clip(None, 0))
