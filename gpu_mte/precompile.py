"""`python -m gpu_mte --compile`: fill Numba's disk cache, as when building an image."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from gpu_mte import metrics
from gpu_mte.encoder import TargetEncoder
from gpu_mte.encoding.time_settings import Expanding
from gpu_mte.errors import DataWarning

_N_ROWS = 150_000
"""Enough for most of the loops that only large input takes."""


def compile_common_jobs() -> str:
    """Returns the folder of the cache, or raises OSError if the loops could not be kept there."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # The data is made up, so the user has nothing to mend.
        for job in tqdm(list(_jobs()), unit="job", disable=None):
            job()
    from gpu_mte.backends.numba import jit, sums

    folder = sums._add_rows.stats.cache_path  # type: ignore[attr-defined]
    if folder is None or jit.unsaved:
        cause = jit.unsaved[0] if jit.unsaved else "neither the install nor the home folder is writable"
        raise OSError(f"The compiled loops could not be saved: {cause}. Set NUMBA_CACHE_DIR to a folder with room.")
    return str(folder)


def _jobs() -> Iterator[Callable[[], Any]]:
    """A loop is compiled for each mix of its arguments' types, so these vary the types and little else."""
    rng = np.random.default_rng(0)
    few, some, many = (rng.integers(levels, size=_N_ROWS) for levels in (10, 20_000, 2 * _N_ROWS))
    integers = {"few": few, "some": some, "many": many, "some sparse": some << 14, "many sparse": many << 12}
    keys = {**integers, **{f"{name}, int32": values.astype(np.int32) for name, values in integers.items()}}
    for name, values in (("few", few), ("many", many)):
        keys[f"{name} short"] = text = pa.array(values).cast(pa.string())
        keys[f"{name} long"] = pc.binary_repeat(text, 9)
    amounts, weights = rng.normal(size=_N_ROWS), rng.random(_N_ROWS)
    yield partial(_encode, pa.table(keys), few % 2)

    yield partial(_encode, some.astype(str).astype(object), few % 2)
    yield partial(_encode, pa.table({"some": some, "many": many}), few % 2, crosses=[("some", "many")])

    table = pa.table({"few": few, "many": many})
    longer = pa.concat_tables(4 * [table])  # Long enough for the loops that threads share.
    yield partial(_encode, longer, rng.integers(2, size=len(longer)), crosses=[("few", "many")])
    for y, w, dtype in product((few % 2, few % 3, few, amounts), (None, weights), ("float64", "float32")):
        yield partial(_encode, table, y, w, dtype=dtype)
        yield partial(_encode, table, y, w, dtype=dtype, stats=["mean", "std", "count"], crosses=[("few", "many")])
    for y, half_life, times in product((few % 2, few % 3, amounts), (None, 1000), (np.arange(_N_ROWS), some)):
        yield partial(_encode, table, y, times=times, cv=Expanding(half_life=half_life), prior=0)
    yield partial(_encode, table, amounts, times=some, cv=Expanding(), prior=0, stats="median")
    for y, n_half_lives in product((few % 2, few % 3), (2, 3, 4)):
        yield partial(_encode, table, y, times=some, cv=Expanding(half_life=[1000, 2000, 3000, 4000][:n_half_lives]))
    for dtype, w in product(("int64", "int32", "int8", "bool"), (None, weights)):
        yield partial(_score, few.astype(dtype), w)
    yield partial(_score, many, None)


def _encode(X: Any, y: Any, weights: Any = None, times: Any = None, **params: Any) -> None:
    encoder = TargetEncoder(backend="numba", **params)
    encoder.fit_transform(X, y, sample_weight=weights, time=times)
    encoder.fit(X, y, sample_weight=weights, time=times).transform(X[1:])


def _score(labels: Any, weights: Any) -> None:
    metrics.f1_score(labels, labels, average="macro", sample_weight=weights, backend="numba")
    if labels.max() < 100:
        stream = metrics.ConfusionMatrix(backend="numba")
        for _ in range(2):
            stream.update(labels, labels, sample_weight=weights)
