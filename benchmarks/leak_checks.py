"""What the checks for copies and for training rows add to a default fit and transform.

    python -m benchmarks.leak_checks

They are timed inside the job, since a difference of two whole timings would be lost in their noise.
"""

import time
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import numpy as np
import pandas as pd

from gpu_mte import TargetEncoder
from gpu_mte.encoding import batch

CHECKS = [(batch, "find_copies"), (TargetEncoder, "_remember_rows"), (TargetEncoder, "_refuse_training_rows")]
SIZES = (10, 1000, 100_000, 50, 10_000)


def share_of_time(X: pd.DataFrame, y: np.ndarray, new: pd.DataFrame, method: str) -> float:
    spent = 0.0

    def timed(check):
        def call(*arguments):
            nonlocal spent
            start = time.process_time()
            result = check(*arguments)
            spent += time.process_time() - start
            return result

        return call

    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        start, encoder = time.process_time(), TargetEncoder()
        getattr(encoder, method)(X, y)
        encoder.transform(new)
        return spent / (time.process_time() - start)


def main() -> None:
    rng = np.random.default_rng(0)

    def draw(n_rows: int, dtype: str) -> pd.DataFrame:
        return pd.DataFrame({size: (size * rng.random(n_rows) ** 3).astype(int) for size in SIZES}).astype(dtype)

    for dtype, n_rows in [(dtype, n_rows) for dtype in ("int64", "str") for n_rows in (10_000, 100_000, 1_000_000)]:
        X, y, new = draw(n_rows, dtype), rng.integers(2, size=n_rows), draw(n_rows, dtype)
        shares = {name: median(share_of_time(X, y, new, name) for _ in range(5)) for name in ("fit_transform", "fit")}
        print(f"{dtype:>6}, {n_rows:>9,} rows:", ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))


if __name__ == "__main__":
    main()
