"""Putting rows in order of time, and working out which earlier rows each may use."""

from dataclasses import dataclass

import numpy as np

from gpu_mte.arrays import Array, namespace, to_host
from gpu_mte.backends.protocol import Backend, Decay
from gpu_mte.encoding.reading.times import Times
from gpu_mte.encoding.schemes.ordered import Order, first_of_run
from gpu_mte.encoding.settings import Span

CHECKPOINT_WEIGHTS = [4.0**power for power in range(2, 32)]
"""The "bayes" strength is estimated afresh when the past reaches each of these weights."""


@dataclass(frozen=True)
class Timeline:
    """The other fields are in `order`."""

    order: Order
    before: Array | None = None
    """How many rows from the start each row may use; None means all that precede it."""
    decay: Decay | None = None

    @classmethod
    def of(cls, times: Times, delay: Span | None, half_life: Span | None) -> "Timeline":
        xp = namespace(times.ticks)
        is_sorted = bool((times.ticks[1:] >= times.ticks[:-1]).all())
        order = Order(None if is_sorted else xp.argsort(times.ticks, kind="stable"))
        ticks = order.arrange(times.ticks)
        before = first_of_run(ticks)
        if wait := times.delay_in_ticks(delay):
            span = ticks[-1].item() - ticks[0].item()
            waited = xp.searchsorted(ticks, ticks - min(wait, span + 1), side="right")
            before = xp.minimum(waited, xp.arange(len(ticks)) if before is None else before)
        if half_life is None:
            return cls(order, before)
        # Counting from the first row keeps later rows from touching earlier ones, even in rounding.
        ages = (ticks - ticks[0]) / times.half_life_in_ticks(half_life)
        return cls(order, before, Decay(ages, ages))

    def checkpoints(
        self, weights: Array | None, n_rows: int, backend: Backend, weight_so_far: float = 0.0
    ) -> list[tuple[int, int]]:
        """Pairs of how many rows a strength is estimated from, and the first row that may use all of them."""
        xp, before = backend.xp, self.before
        goals = np.array(CHECKPOINT_WEIGHTS) - weight_so_far - 1e-6
        goals = backend.asarray(goals[goals > 0])
        if weights is None:
            needed = xp.ceil(goals.clip(0, n_rows)).astype("int64")
        else:
            needed = xp.searchsorted(weights.cumsum(), goals) + 1
        first_rows = needed if before is None else xp.searchsorted(before, needed)
        rows = sorted({row for row in to_host(first_rows).tolist() if row < n_rows})
        return [(row if before is None else int(before[row]), row) for row in rows]
