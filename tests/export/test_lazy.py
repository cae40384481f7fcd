"""`transform` of a Polars `LazyFrame` is a step of its plan."""

import numpy as np
import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

from gpu_mte import Bins, DataWarning, Expanding, JointEncoder, TableEncoder, TargetEncoder
from gpu_mte.runtimes.fitted import Fitted

rng = np.random.default_rng(0)
X = pl.DataFrame(
    {"*": rng.choice(["a", "b", "c"], 300), "^i.$": rng.integers(0, 9, 300), "features": rng.normal(size=300)}
)
Y = rng.normal(size=300)
KEYS = ["*", "^i.$"]


@pytest.mark.parametrize("remainder", ["drop", "passthrough", "keep"])
@pytest.mark.parametrize(
    "encoder",
    [
        TargetEncoder(KEYS, crosses=[("*", Bins("features", 3))], stats=["mean", "count"], dtype="float32"),
        JointEncoder(KEYS, numeric=["features"]),
    ],
)
def test_the_plan_gives_what_transform_gives(encoder, remainder):
    expected = encoder.set_params(remainder=remainder).fit(X, Y).transform(X)
    plan = encoder.transform(X.lazy())
    assert plan.collect_schema() == expected.schema
    for engine in ("in-memory", "streaming"):
        assert plan.collect(engine=engine).equals(expected)
    assert plan.head(0).collect().schema == expected.schema


def test_a_table_encoder_and_one_fitted_without_names():
    rows = X.rename({"*": "a", "^i.$": "b"})
    for encoder in (TableEncoder().fit(rows, Y), TargetEncoder([1]).fit(rows.to_numpy(), Y)):
        assert_frame_equal(encoder.transform(rows.lazy()).collect(), encoder.transform(rows))


def test_nothing_is_read_until_it_is_collected_and_then_only_what_is_needed():
    rows, asked = X.rename({"*": "a", "^i.$": "b"}), []

    def source(columns, predicate, n_rows, batch_size):
        asked.append(columns)
        yield rows.select(columns)

    encoder = TargetEncoder(["b"]).fit(rows, Y)
    expected, plan = encoder.transform(rows), encoder.transform(register_io_source(source, schema=rows.schema))
    encoder.fit(rows, -Y)
    assert asked == []
    assert_frame_equal(plan.collect(), expected)
    assert asked == [["b"]]


def test_it_streams_to_parquet_in_batches(tmp_path, monkeypatch):
    rows, sizes, transform = pl.DataFrame({"k": np.arange(200_000) % 7}), [], Fitted.transform
    rows.write_parquet(tmp_path / "in.parquet", row_group_size=10_000)
    encoder = TargetEncoder(remainder="keep", backend="numpy").fit(rows[:300], Y)
    expected = encoder.transform(rows)
    monkeypatch.setattr(Fitted, "transform", lambda *given: sizes.append(given[1].n_rows) or transform(*given))
    encoder.transform(pl.scan_parquet(tmp_path / "in.parquet")).sink_parquet(tmp_path / "out.parquet")
    assert sum(sizes) == len(rows) >= 4 * max(sizes)
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), expected)


def test_errors_come_when_they_can_be_known():
    encoder = TargetEncoder(handle_unknown="error").fit(pl.DataFrame({"k": ["a"]}), [1.0])
    with pytest.raises(ValueError, match="lacks the columns"):
        encoder.transform(pl.LazyFrame({"j": ["a"]}))
    plan = encoder.transform(pl.LazyFrame({"k": ["new"]}))
    with pytest.raises(ValueError, match="unknown categories"):
        plan.collect()


def test_a_plan_warns_when_it_is_collected():
    encoder = TargetEncoder().fit(pl.DataFrame({"k": ["oslo", "lima"] * 50}), Y[:100])
    with pytest.warns(DataWarning, match="differ in case"):
        encoder.transform(pl.LazyFrame({"k": ["Oslo", "Lima"] * 50})).collect()


def test_each_row_is_encoded_as_of_its_own_time():
    rows = pl.DataFrame({"k": X["*"], "at": np.arange(300), "known": np.arange(300) + 40})
    encoder = TargetEncoder(["k"], cv=Expanding(half_life=50, time="at", label_time="known")).fit(rows[:200], Y[:200])
    later = rows[200:].drop("known")
    assert_frame_equal(encoder.transform(later.lazy()).collect(engine="streaming"), encoder.transform(later))
