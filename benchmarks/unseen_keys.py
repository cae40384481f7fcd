"""What the watch for doubtful keys adds to a clean `transform`: `python -m benchmarks.unseen_keys`.

The watch's own calls are timed inside the transform. A difference of two whole timings would be lost in their noise.
"""

import time
from contextlib import contextmanager
from statistics import median
from unittest.mock import patch

import numpy as np
import pandas as pd

from gpu_mte import TargetEncoder
from gpu_mte.data.unseen import Watches

TRAINING_ROWS = 500_000


def share_of_time(encoder: TargetEncoder, X: pd.DataFrame, n_calls: int = 32) -> float:
    spent, watching = 0.0, Watches.watching

    @contextmanager
    def timed_watching(*arguments):
        def timed_see(*seen):
            nonlocal spent
            start = time.perf_counter()
            see(*seen)
            spent += time.perf_counter() - start

        with watching(*arguments) as see:
            yield timed_see

    with patch.object(Watches, "watching", timed_watching):
        start = time.perf_counter()
        for _ in range(n_calls):
            encoder.transform(X)
        return spent / (time.perf_counter() - start)


def main() -> None:
    rng = np.random.default_rng(0)

    def draw(n_rows: int, n_ids: int) -> pd.DataFrame:
        return pd.DataFrame({name: (n_ids * rng.random(n_rows) ** 4).astype(int) for name in "abcd"})

    for n_ids, label in [(1000, "no unseen ids"), (2_000_000, "many unseen, as expected")]:
        encoder = TargetEncoder(backend="numba", n_jobs=1).fit(draw(TRAINING_ROWS, n_ids), rng.random(TRAINING_ROWS))
        for n_rows in (100, 10_000, 100_000, 1_000_000):
            encoder.transform(X := draw(n_rows, n_ids))
            share = median(share_of_time(encoder, X) for _ in range(3 if n_rows > 100_000 else 15))
            print(f"{label:>24}, {n_rows:>9,} rows: {share:.1%}")


if __name__ == "__main__":
    main()
