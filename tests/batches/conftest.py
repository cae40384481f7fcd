import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_mte.batches import sources


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    user = (300 * rng.random(3000) ** 2).astype(int)
    amount = rng.normal(user % 5, 2)
    amount[:400] = amount[::7] = np.nan  # The first batch has no target at all.
    return pd.DataFrame(
        {
            "city": pd.Series(rng.choice(["a", "b", "c", None], 3000), dtype="string"),
            "user": user,
            "amount": amount,
            "label": np.where(np.arange(3000) > 2000, user % 3, rng.integers(0, 2, 3000)),  # A class comes late.
            "weight": rng.integers(0, 4, 3000),
            "fold": np.where(np.arange(3000) < 500, "q", rng.choice(list("pqr"), 3000)),  # So do two folds.
            "group": rng.integers(0, 50, 3000),
            "at": np.sort(rng.integers(0, 200, 3000)),
        }
    )


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 200)


@pytest.fixture
def folder(visits, tmp_path, small_chunks):
    (tmp_path / "in").mkdir()
    table = pa.Table.from_pandas(visits, preserve_index=False).replace_schema_metadata()
    for number in range(3):
        pq.write_table(table.slice(1000 * number, 1000), tmp_path / f"in/{number}.parquet", row_group_size=330)
    return tmp_path / "in"
