"""Encode a folder of Parquet files on a small Dask cluster, and save the encoder for serving."""

import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

from gpu_mte import TargetEncoder, load


def main(folder: Path, n_rows: int = 200_000) -> None:
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"user": rng.integers(0, 20_000, n_rows), "site": rng.integers(0, 300, n_rows)})
    visits["clicked"] = rng.random(n_rows) < 0.1 + 0.1 * (visits["site"] % 3)
    dd.from_pandas(visits, npartitions=4).to_parquet(folder / "visits")

    encoder = TargetEncoder(["user", "site"], verbose=True)
    features = encoder.fit_transform(dd.read_parquet(folder / "visits"), "clicked")  # Fits now.
    features.to_parquet(folder / "features")  # Reads the visits again, and encodes them.
    encoder.save(folder / "encoder.mte")

    print(pd.read_parquet(folder / "features").describe())
    print(load(folder / "encoder.mte").transform_one({"user": 7, "site": 2}))


if __name__ == "__main__":
    cluster = {"n_workers": 2, "memory_limit": "2GB", "host": "127.0.0.1", "dashboard_address": None}
    with Client(**cluster), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
