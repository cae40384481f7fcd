"""Encoders that use what format 2 added. `python -m tests.released.version_2` wrote their files and outputs.

The files record the format, so never write them with later code.
"""

import gzip
import json

import numpy as np

from gpu_mte import Bins, DatePart, Expanding, JointEncoder, TableEncoder, TargetEncoder, Within, Words
from tests.released import cases

FILES = cases.FILES / "version-2"
KEYS = ["text", Bins("day", 4), DatePart("when", "weekday"), Within("integer", "shop")]


def rows(batch):
    frame = cases.rows(batch)[["text", "integer", "shop", "day", "when", "amount", "bought", "grade"]]
    title = frame["grade"] + " " + frame["text"].fillna("") + " " + frame["shop"].astype(str)
    return frame.assign(title=title, known=frame["when"] + frame["shop"] * np.timedelta64(20, "D"))


def keys_and_statistics():
    encoder = TargetEncoder(KEYS, crosses=[("text", "shop")], stats=["mean", "var", "min", "max"], names="safe")
    return encoder.fit(rows("first"), "amount")


def pruned():
    return TargetEncoder(["text"], crosses=[("text", "integer")], min_count=2).fit(rows("first"), "grade").prune()


def waiting_labels():
    cv = Expanding(half_life=["7D", "60D"], time="when", label_time="known", refresh="1D")
    encoder = TargetEncoder(["text", "shop"], cv=cv, stats=["mean", "count", "recent_count", "since_last"], prior=0.5)
    return encoder.fit(rows("first"), "bought")


def joint():
    encoder = JointEncoder([*KEYS, Words("title")], numeric=["day"])
    return encoder.fit(rows("first"), "bought")


def table():
    frame = rows("first").sample(150, replace=True, random_state=0).drop(columns=["known", "bought"])
    return TableEncoder(kinds={"title": "text"}).fit(frame, "grade")


ENCODERS = {make.__name__: make for make in (keys_and_statistics, pruned, waiting_labels, joint, table)}
TARGETS_OF_BATCHES = {"keys_and_statistics": "amount", "pruned": "grade", "waiting_labels": "bought"}


def observe(name, encoder):
    """The names and values of the features, and where it takes batches, the values after one more."""
    record = {"names": encoder.get_feature_names_out().tolist(), "values": [encoder.transform(rows("new"))]}
    if name in TARGETS_OF_BATCHES:
        record["values"].append(encoder.partial_fit(rows("further"), TARGETS_OF_BATCHES[name]).transform(rows("new")))
    return record | {"values": np.hstack(record["values"]).tolist()}


if __name__ == "__main__":
    FILES.mkdir()
    for name, make in ENCODERS.items():
        make().save(FILES / f"{name}.mte")
    outputs = {name: observe(name, make()) for name, make in ENCODERS.items()}
    (FILES / "outputs.json.gz").write_bytes(gzip.compress(json.dumps(outputs).encode(), mtime=0))
