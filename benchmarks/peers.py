"""The other libraries' encoders, each with a way to check that it and gpu_mte agree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.model_selection import StratifiedKFold

from gpu_mte import TargetEncoder

SMOOTH = 10
N_FOLDS = 5


@dataclass(frozen=True)
class Peer:
    run: Callable[[], Any]
    expected: Callable[[], Any]
    """What gpu_mte gives with this peer's method and folds."""


def scikit_learn_encoder() -> preprocessing.TargetEncoder:
    encoder = preprocessing.TargetEncoder(smooth=SMOOTH, cv=N_FOLDS).set_output(transform="pandas")
    if encoder.shuffle == "deprecated":
        return encoder.set_params(cv=StratifiedKFold(N_FOLDS, shuffle=True, random_state=0))
    return encoder.set_params(random_state=0)


def scikit_learn(X: pd.DataFrame, y: pd.Series) -> Peer:
    ours = TargetEncoder(smooth=SMOOTH, cv=StratifiedKFold(N_FOLDS, shuffle=True, random_state=0))
    return Peer(lambda: scikit_learn_encoder().fit_transform(X, y), lambda: ours.fit_transform(X, y))


def category_encoders(X: pd.DataFrame, y: pd.Series) -> Peer:
    """Its m-estimate has the same formula but no folds, so it does less work, and leaks."""
    from category_encoders import MEstimateEncoder

    return Peer(
        lambda: MEstimateEncoder(cols=list(X), m=SMOOTH).fit_transform(X, y),
        lambda: TargetEncoder(smooth=SMOOTH, cv=None).fit_transform(X, y),
    )


def polars(X: pd.DataFrame, y: pd.Series) -> Peer:
    """Window sums, total less own fold. It is handed a Polars frame and its folds, untimed."""
    import polars as pl

    folds = np.random.default_rng(0).integers(0, N_FOLDS, len(y), dtype=np.uint8)
    frame = pl.from_pandas(X).with_columns(y=y.to_numpy(), fold=folds)
    # A 0/1 target's count and sum fit in one integer, which halves the number of windows.
    packed = pl.col("y") + 2**32

    def others(*keys: str) -> pl.Expr:
        total = pl.col("packed").sum()
        return (total.over(keys) if keys else total) - total.over(*keys, "fold")

    def run() -> pl.DataFrame:
        sums = frame.lazy().with_columns(packed=packed).select(*(others(name).alias(name) for name in X), all=others())
        prior = (pl.col("all") & (2**32 - 1)) / (pl.col("all") // 2**32)
        means = (
            ((pl.col(name) & (2**32 - 1)) + SMOOTH * pl.col("all")) / (pl.col(name) // 2**32 + SMOOTH) for name in X
        )
        return sums.with_columns(all=prior).select(means).collect()

    return Peer(run, lambda: TargetEncoder(smooth=SMOOTH).fit_transform(X, y, fold_ids=folds))


PEERS = {"scikit-learn": scikit_learn, "category_encoders": category_encoders, "polars": polars}
