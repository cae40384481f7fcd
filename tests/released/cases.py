"""The encoders that were saved by the first release, the rows they saw, and what is recorded of them.

The files were made from these rows, so a change here needs `make_files.py` to be run again.
"""

import datetime as dt
import gzip
import inspect
import pickle
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.model_selection import KFold

from gpu_mte import Expanding, TargetEncoder

FILES = Path(__file__).parent / "files"
START = dt.datetime(2024, 1, 1)
KEY_KINDS = {
    "text": lambda i: f"é{i}",
    "bytes": lambda i: bytes([i, 255]),
    "integer": lambda i: 2**53 + i,
    "unsigned": lambda i: 2**63 + i,
    "float": lambda i: i / 4,
    "bool": lambda i: i % 2 == 0,
    "decimal": lambda i: Decimal(i) / 10,
    "date": lambda i: dt.date(2024, 1, 1 + i),
    "datetime": lambda i: pd.Timestamp(START) + pd.Timedelta(i, "ns"),
    "zoned": lambda i: START.replace(hour=i, tzinfo=dt.UTC),
    "duration": lambda i: dt.timedelta(minutes=i),
    "time_of_day": lambda i: dt.time(i, 30),
    "uuid": lambda i: UUID(int=i),
    "interval": lambda i: pd.Interval(i, i + 1),
    "period": lambda i: pd.Period("2024-01", "M") + i,
    "empty": lambda i: None,
}
BATCHES = {"first": (0, 60, 5), "further": (1, 30, 6), "new": (2, 24, 7)}
"""Seed, rows and distinct values. Each batch brings a value that the earlier ones lack."""


@cache
def rows(batch):
    seed, n_rows, n_values = BATCHES[batch]
    random = np.random.RandomState(seed)  # Its stream never changes, unlike a Generator's.
    codes = {name: random.randint(-1, n_values, n_rows) for name in KEY_KINDS}
    frame = pd.DataFrame(
        {
            name: pd.Series([None if i < 0 else value(i) for i in codes[name].tolist()], dtype=object)
            for name, value in KEY_KINDS.items()
        }
    )
    signal = codes["text"] + codes["integer"] % 2 + random.normal(size=n_rows)
    return frame.assign(
        categorical=frame["text"].astype("category"),
        shop=random.randint(0, 3, n_rows),
        hour=random.randint(0, n_values, n_rows),
        amount=np.where(np.arange(n_rows) == 7, np.nan, 1000 + signal),
        bought=(signal > 2).astype(int),
        grade=np.array(["low", "mid", "top", "rare"])[np.digitize(signal, [1, 3, 9 if batch == "first" else 5])],
        weight=random.randint(0, 5, n_rows) / 2,
        day=100.0 * seed + random.randint(0, 100, n_rows),
    ).assign(when=lambda frame: START + pd.to_timedelta(frame["day"], "D"))


CONTAINERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "numpy": lambda frame: frame.to_numpy(),
}


@dataclass(frozen=True)
class Case:
    params: dict = field(default_factory=dict)
    y: str | list = "bought"
    keys: tuple = ("text", "integer", "shop")
    sides: dict = field(default_factory=dict)
    """For `sample_weight` and `time`, the column that holds them."""
    by_name: bool = False
    """Whether the target and `sides` are passed as names of columns of X."""
    container: str = "pandas"
    output: str | None = None
    takes_batches: bool = True
    served: str = "new"

    def X(self, batch, more=()):
        return CONTAINERS[self.container](rows(batch)[[*self.keys, *more]])

    def arguments(self, batch):
        if self.by_name:
            return {"X": self.X(batch, [self.y, *self.sides.values()]), "y": self.y, **self.sides}
        sides = {argument: rows(batch)[column] for argument, column in self.sides.items()}
        return {"X": self.X(batch), "y": rows(batch)[self.y], **sides}

    def fit(self):
        encoder = TargetEncoder(**self.params).set_output(transform=self.output)
        return encoder.fit(**self.arguments("first"))


SUMMED = ["mean", "count", "frequency", "std"]
CROSSES = [("text", "shop"), ("text", "integer", "shop")]
CASES = {
    "defaults": Case(),
    "key_kinds": Case({"smooth": 2}, keys=(*KEY_KINDS, "categorical")),
    "binary": Case({"stats": [*SUMMED, "logit"], "smooth": 3.5}),
    "continuous": Case({"stats": SUMMED}, "amount"),
    "quantiles": Case({"stats": ["median", "mean", "q0.9"], "smooth": 1}, "amount", takes_batches=False),
    "classes": Case({"stats": ["mean", "logit", "count"]}, "grade"),
    "several_targets": Case({"stats": ["mean", "std"]}, ["amount", "bought", "grade"]),
    "smooth_auto": Case({"smooth": "auto"}, ["amount", "bought", "grade"]),
    "unsmoothed": Case({"smooth": 0, "target_type": "continuous", "dtype": "float32"}),
    "fixed_prior": Case({"prior": 0.25, "smooth": 4, "noise": 0.1, "cv": KFold(3), "n_jobs": 1}),
    "crosses": Case({"crosses": CROSSES, "stats": ["mean", "count"]}, ["amount", "bought"]),
    "crosses_only": Case({"columns": [], "crosses": CROSSES, "smooth": 2}, "grade"),
    "crosses_auto": Case({"crosses": "auto"}),
    "unknown_nan": Case({"handle_unknown": "nan", "handle_missing": "prior", "crosses": CROSSES[:1]}),
    "missing_nan": Case({"handle_missing": "nan", "stats": ["mean", "count"], "crosses": CROSSES[:1]}),
    "errors": Case({"handle_unknown": "error", "handle_missing": "error"}, keys=("shop", "hour"), served="first"),
    "categories": Case({"categories": [["é0", "é2", "é6", None], [0, 1, 9]]}, keys=("text", "shop")),
    "passthrough": Case({"columns": ["text"], "remainder": "passthrough"}, keys=("shop", "text", "weight")),
    "weights": Case({"stats": SUMMED}, ["amount", "bought"], sides={"sample_weight": "weight"}),
    "named_sides": Case({}, "amount", sides={"sample_weight": "weight"}, by_name=True),
    "expanding": Case({"cv": Expanding(delay=3)}, sides={"time": "day"}),
    "decay": Case({"cv": Expanding(half_life=40), "stats": SUMMED, "smooth": 2}, "amount", sides={"time": "day"}),
    "decay_by_date": Case(
        {"cv": Expanding(delay=dt.timedelta(days=2), half_life=dt.timedelta(days=30)), "crosses": CROSSES[:1]},
        sides={"time": "when", "sample_weight": "weight"},
        by_name=True,
    ),
    "polars": Case(container="polars"),
    "arrow": Case(container="arrow"),
    "numpy": Case({"crosses": [(0, 1)]}, keys=("shop", "hour"), container="numpy"),
    "set_output": Case(output="polars"),
}


def observe(encoder, case):
    """What a user can see of a fitted encoder, as `numbers` to compare closely and `facts` to compare exactly."""
    X = case.X(case.served)
    encoded, means = encoder.transform(X), encoder.target_mean_
    table = encoder.table((encoder.crosses_ or encoder.columns or case.keys)[0])
    numbers = {
        "transform": np.asarray(encoded, dtype=float),
        "encodings_": np.concatenate(encoder.encodings_),
        "smooth_": encoder.smooth_,
        "target_mean_": np.hstack(means if isinstance(means, list) else [means]),
        "table": np.asarray(table["count"], dtype=float),
    }
    facts = {
        "container": type(encoded).__module__.partition(".")[0],
        "table": type(table).__module__.partition(".")[0],
        "names": encoder.get_feature_names_out(),
        "categories_": encoder.categories_,
        "classes_": encoder.classes_,
        "crosses_": encoder.crosses_,
        "target_type_": encoder.target_type_,
        "backend_": encoder.backend_,
        "n_features_in_": encoder.n_features_in_,
        "feature_names_in_": getattr(encoder, "feature_names_in_", None),
    }
    return {"numbers": {name: array.tolist() for name, array in numbers.items()}, "facts": _as_text(facts)}


def _as_text(value):
    if isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items()}
    return [_as_text(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else str(value)


def served_rows(case):
    return rows(case.served)[list(case.keys)].head(6).to_dict("records")


def parameters_of(function):
    """Each parameter's name, kind and default."""
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def unpickle(name):
    """An object that `make_pickles.py` stored."""
    return pickle.loads(pickle.loads(gzip.decompress((FILES / "pickles.gz").read_bytes()))[name])
