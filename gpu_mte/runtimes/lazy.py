"""`transform` as a step of a Polars plan."""

from collections.abc import Callable
from typing import Any

import polars as pl

from gpu_mte.data.frames import read_frame
from gpu_mte.encoding.schema import Schema


def transform_lazily(plan: Any, schema: Schema, transform: Callable[[Any], Any]) -> Any:
    """Reads nothing now. As an element-wise expression, `transform` streams, and filters and selections pass it by.

    Columns go by position, since Polars would read a name such as "*" or "^a$" as a pattern.
    """
    no_rows = pl.DataFrame(schema=plan.collect_schema())
    frame, output = read_frame(no_rows), transform(no_rows).schema
    own = schema.match(frame)
    passed = [frame.position(own[name]) for name in schema.kept]
    everything = list(range(no_rows.width))
    read = {frame.position(own[name]) for name in schema.read_columns}.union(passed) if schema.has_names else everything
    before = everything if schema.keeps_all else []
    features = dict(list(output.items())[len(before) : len(output) - len(passed)])

    def encode(rows: Any) -> Any:
        encoded = transform(rows.struct.unnest())
        return pl.DataFrame([encoded.get_column(name) for name in features]).to_struct()

    name = "features" + "_" * max(map(len, output))
    struct = pl.struct(pl.nth(sorted(read))).map_batches(encode, pl.Struct(features), is_elementwise=True).alias(name)
    return plan.select(*map(pl.nth, before), struct, *map(pl.nth, passed)).unnest(name)
