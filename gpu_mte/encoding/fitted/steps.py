"""A key's sums after each waiting row has joined them, so that any later time is a search and a fade away."""

from dataclasses import dataclass

from gpu_mte.arrays import Array, namespace
from gpu_mte.backends.protocol import UNKNOWN, Backend, Decay, Response
from gpu_mte.encoding.accumulators.summary import Summary, Window, summarise_windows
from gpu_mte.encoding.schemes.base import TargetRows
from gpu_mte.encoding.schemes.timeline import Queue
from gpu_mte.encoding.state import KeySums

POSITION_BITS = 32
POSITION_MASK = 2**POSITION_BITS - 1


@dataclass(frozen=True)
class Steps:
    """A table has a cell for each code, with the state's own sums, and then one for each row of a queue."""

    codes: Array
    """Of the queue's rows."""
    size: int
    tags: Array
    """Sorted: each row's code above its position."""

    @classmethod
    def of(cls, codes: Array, size: int) -> "Steps":
        xp = namespace(codes)
        return cls(codes, size, xp.sort((codes.astype("int64") << POSITION_BITS) + xp.arange(len(codes))))

    def cells(self, codes: Array, n_joined: Array) -> Array:
        """The cell that holds each code's sums once the first `n_joined` rows have joined."""
        xp = namespace(codes)
        last = xp.searchsorted(self.tags, (codes.astype("int64") << POSITION_BITS) + n_joined) - 1
        tags = self.tags[last]
        return xp.where((last >= 0) & (tags >> POSITION_BITS == codes), self.size + (tags & POSITION_MASK), codes)

    def window(self, stamps: Array, rate: float) -> Window:
        """Each row with those before it."""
        ages, joined = stamps * rate, namespace(stamps).arange(1, len(stamps) + 1, dtype="int64")
        return Window(self.codes, self.size, joined, Decay(ages, ages) if rate else None, self.codes)

    def table(self, settled: Array, by_row: Array) -> Array:
        return namespace(settled).concatenate([settled, by_row])


@dataclass(frozen=True)
class LabelSteps:
    """One track of one key."""

    table: Summary
    stamps: Array
    """The time as of which each cell is weighed."""
    rate: float
    """Half-lives per tick."""

    @classmethod
    def of(
        cls, steps: Steps, queue: Queue, track: TargetRows, settled: Summary, rate: float, first_used: int | None
    ) -> "LabelSteps":
        """Without a `first_used` code, this is all rows as one category."""
        xp, labels = track.backend.xp, queue.order.arrange_response(track.response)
        stamps = queue.label_stamps(labels.weights) if first_used is None else queue.stamps
        faded, settled = queue.pre_faded(labels, rate), settled.map(lambda part: part[:, 0])
        own = summarise_windows(steps.window(stamps, rate), faded, settled.parts, track.backend, unfaded=labels)
        table = Summary.join([settled, own + settled.take(steps.codes).faded(xp.exp2(-stamps * rate)[:, None])])
        table.clear(steps.table(xp.arange(steps.size), steps.codes) < (first_used or 0))
        return cls(table, steps.table(xp.zeros(steps.size), stamps), rate)

    def at(self, cells: Array, cutoffs: Array, most_half_lives: float | None = None) -> Summary:
        summary = self.table.take(cells)
        if not self.rate:
            return summary
        ages = ((cutoffs - self.stamps.take(cells)) * self.rate).clip(0, most_half_lives)
        return summary.faded(namespace(ages).exp2(-ages)[:, None])


@dataclass(frozen=True)
class SeenSteps:
    """What one key's rows say without their targets."""

    counts: Array
    recent: Array | None
    """(half-lives, cells), as of `stamps`."""
    latest: Array | None
    """The time of each cell's latest row, or NaN."""
    stamps: Array

    @classmethod
    def of(
        cls,
        steps: Steps,
        queue: Queue,
        rows: Response,
        settled: KeySums,
        rates: list[float],
        tick: float,
        backend: Backend,
    ) -> "SeenSteps":
        """`tick` is the length of one in the unit of `KeySums.idle`. The rows of `UNKNOWN` must have no weight."""
        xp = backend.xp

        def weigh(earlier: Array, rate: float) -> Array:
            window = steps.window(queue.stamps, rate)
            own = summarise_windows(window, queue.pre_faded(rows, rate), [], backend).sums[:, 0]
            return steps.table(earlier, own + earlier.take(steps.codes) * xp.exp2(-queue.stamps * rate))

        recent = latest = None
        if settled.recent is not None:
            recent = xp.stack([weigh(earlier, rate) for earlier, rate in zip(settled.recent, rates, strict=True)])
        if settled.idle is not None:
            earlier = -settled.idle / tick
            own = xp.where(earlier.take(steps.codes) > queue.times, earlier.take(steps.codes), queue.times)
            latest = steps.table(earlier, xp.where(steps.codes == UNKNOWN, float("nan"), own))
        return cls(weigh(settled.counts, 0.0), recent, latest, steps.table(xp.zeros(steps.size), queue.stamps))
