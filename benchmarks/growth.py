"""Each job at a size and at ten times that size, timed in turn."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.encoding import MAIN_KINDS, encode, in_turns, result
from benchmarks.workloads import hashed, make_table
from gpu_mte import Expanding


def _rows(kind: str, size: int) -> Callable[[], Any]:
    return encode(*make_table(kind, size))


def _classes(size: int, n_rows: int) -> Callable[[], Any]:
    return encode(*make_table("dense integers", n_rows, (300, 50_000), size), target_type="multiclass")


def _medians(size: int) -> Callable[[], Any]:
    X, y = make_table("dense integers", size, n_classes=0)
    return encode(X, y, np.arange(size), stats="median", cv=Expanding(), prior=0)


def _one_column(spell: Callable[[np.ndarray], Any], size: int) -> Callable[[], Any]:
    """The levels grow with the rows."""
    X, y = make_table("dense integers", size, (size // 4,))
    return encode(pd.DataFrame({"key": spell(X.iloc[:, 0].to_numpy())}), y)


def _urls(ids: np.ndarray) -> pd.Series:
    path = pc.binary_repeat(pa.array(hashed(ids)).cast(pa.string()), 8)
    return pd.Series(pc.binary_join_element_wise("https://example.com/", path, ""), dtype="string[pyarrow]")


def _uuids(ids: np.ndarray) -> pd.Series:
    return pd.Series([UUID(int=word * (2**64 + 1)) for word in hashed(ids).view(np.uint64).tolist()])


def jobs(n_rows: int) -> dict[str, tuple[Callable[[int], Callable[[], Any]], int, str]]:
    """For each: what makes its call from a size, the smaller size, and what the size counts."""
    return {
        **{kind: (partial(_rows, kind), n_rows, "rows") for kind in MAIN_KINDS},
        "classes": (partial(_classes, n_rows=n_rows // 8), 10, "classes"),
        "expanding medians": (_medians, n_rows // 40, "rows"),
        "URLs of 175 bytes": (partial(_one_column, _urls), n_rows // 10, "rows"),
        "UUID objects": (partial(_one_column, _uuids), n_rows // 20, "rows"),
    }


def compare(n_rows: int, names: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    for name, (make, size, unit) in jobs(n_rows).items():
        if name in names or not names:
            calls = {f"{own:,} {unit}": make(own) for own in (size, 10 * size)}
            for row in in_turns(f"growth, {name}", calls, n_turns=3):
                yield result(row["job"], row["library"], calls[row["library"]], warm_up=False, most=1) | row
