"""The synthetic tables that the speed benchmarks run on."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

LEVELS = (100, 10_000, 100_000, 1_000_000)
FIRST_CALL_LEVELS = (300, 5_000, 70_000, 700_000)


def hashed(ids: np.ndarray) -> np.ndarray:
    mixed = (ids + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))).view(np.int64)


def _text(ids: np.ndarray, prefix: str, digits: int = 0) -> pd.Series:
    text = pc.utf8_lpad(pa.array(ids).cast(pa.string()), digits, "0")
    return pd.Series(pc.binary_join_element_wise(prefix, text, ""), dtype="string[pyarrow]")


KINDS = {
    "dense integers": lambda ids: ids,
    "hashed integers": hashed,
    "short strings": lambda ids: _text(ids, "id_"),
    "categoricals": lambda ids: _text(ids, "id_").astype("category"),
    "36-character strings": lambda ids: _text(ids, "6f1c2a9e-41d7-4b08-9c55-", 12),
    "object strings": lambda ids: _text(ids, "id_").astype(object),
    "multiples of 2^32": lambda ids: ids << 32,
}


def make_table(
    kind: str, n_rows: int, levels: Sequence[int] = LEVELS, n_classes: int = 2
) -> tuple[pd.DataFrame, pd.Series]:
    """Skewed ids, `floor(levels * u**3)`, and a target that each column says a little about. 0 classes: amounts."""
    rng = np.random.default_rng(0)
    columns, score = {}, rng.normal(size=n_rows)
    for count in levels:
        ids = (count * rng.random(n_rows) ** 3).astype(np.int64)
        score += 0.3 * rng.normal(size=count)[ids]
        columns[f"levels_{count}"] = KINDS[kind](ids)
    if not n_classes:
        return pd.DataFrame(columns), pd.Series(score)
    edges = np.quantile(score, np.arange(1, n_classes) / n_classes)
    return pd.DataFrame(columns), pd.Series(np.searchsorted(edges, score))


def make_vocabularies(levels: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Ten text columns with one row for each level, and amounts."""
    names = _text(np.arange(levels), "id_")
    return pd.DataFrame({f"column{number}": names for number in range(10)}), np.random.default_rng(0).normal(
        size=levels
    )


def make_labels(n_rows: int, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """True and predicted classes, of which about 70% agree."""
    rng = np.random.default_rng(0)
    true = rng.integers(n_classes, size=n_rows)
    return true, np.where(rng.random(n_rows) < 0.7, true, rng.integers(n_classes, size=n_rows))
