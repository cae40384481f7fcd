"""Arrow datasets and streams, DuckDB relations and Polars plans, against the same job in memory."""

import time

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from gpu_mte import Bins, DataWarning, Expanding, JointEncoder, TableEncoder, TargetEncoder
from gpu_mte.batches import sources

KEYS = ["city", "user"]
OPENERS = {
    "dataset": ds.dataset,
    "duckdb": lambda folder: duckdb.sql(f"FROM '{folder}/*.parquet'"),
    "polars": pl.scan_parquet,
}
each_source = pytest.mark.parametrize("open", OPENERS.values(), ids=OPENERS)


def collected(lazy):
    assert isinstance(lazy, pl.LazyFrame | pa.RecordBatchReader)
    return (lazy.collect() if isinstance(lazy, pl.LazyFrame) else lazy.read_all()).to_pandas()


def assert_same(encoder, source, rows, y, **extras):
    in_memory = clone(encoder)
    expected = in_memory.fit_transform(rows, y, **extras)
    options = {"rtol": 1e-6, "check_dtype": False}
    pd.testing.assert_frame_equal(collected(encoder.fit_transform(source, y, **extras)), expected, **options)
    if not isinstance(encoder.cv, Expanding):
        pd.testing.assert_frame_equal(collected(encoder.transform(source)), in_memory.transform(rows), **options)


@each_source
@pytest.mark.parametrize(
    ("y", "extras"),
    [
        ("amount", {"fold_ids": "fold"}),
        ("label", {"groups": "group"}),
        (["amount", "label"], {"sample_weight": "weight"}),
    ],
)
def test_given_folds_equal_in_memory(visits, folder, open, y, extras):
    encoder = TargetEncoder(KEYS, crosses=[KEYS], stats=["mean", "count", "std"], shuffle="groups" in extras)
    assert_same(encoder, open(folder), visits, y, **extras)


@pytest.mark.parametrize("params", [{"noise": 0.2}, {"columns": None, "min_count": 3}])
def test_what_depends_on_all_rows(visits, folder, params, backend):
    encoder = TargetEncoder(KEYS, backend=backend).set_params(**params)
    assert_same(encoder, ds.dataset(folder), visits, "amount", fold_ids="fold")


@each_source
def test_bins_come_from_all_rows(visits, folder, open):
    assert_same(TargetEncoder([Bins("at", 7), "user"]), open(folder), visits, "amount", fold_ids="fold")


@pytest.mark.parametrize("smooth", ["bayes", 3])
def test_in_order_of_time(visits, folder, smooth):
    encoder = TargetEncoder(KEYS, cv=Expanding(time="at", half_life=30, delay=2), smooth=smooth, prior=0.4)
    assert_same(encoder.set_params(stats=["mean", "recent_count"]), ds.dataset(folder), visits, "amount")
    with pytest.raises(ValueError, match="not in order of"):
        encoder.fit_transform(ds.dataset(sorted(map(str, folder.iterdir()), reverse=True)), "amount")


def test_seeded_folds_hide_a_rows_own_target_wherever_the_chunks_end(monkeypatch):
    y = np.random.default_rng(0).normal(size=4000)
    source, results = ds.dataset(pa.table({"id": np.arange(4000) // 2, "y": y})), []
    for rows, seed in (333, 0), (4096, 0), (333, None):
        monkeypatch.setattr(sources, "CHUNK_ROWS", rows)
        results.append(collected(TargetEncoder(smooth=0, prior=0, random_state=seed).fit_transform(source, "y"))["id"])
    partners = y[np.arange(4000) ^ 1]
    assert all(np.all((result == partners) | (result == 0)) for result in results)
    assert 0.77 < np.mean(results[0] == partners) < 0.83  # A partner shares the fold one time in five.
    assert results[0].equals(results[1])
    assert not results[0].equals(results[2])


@each_source
@pytest.mark.parametrize("change", ["amount", "city", "fold", "fewer", "more"])
def test_a_source_that_changes_between_the_passes_is_an_error(folder, open, change):
    lazy = TargetEncoder(KEYS).fit_transform(open(folder), "amount", fold_ids="fold")
    rows = pq.read_table(folder / "2.parquet")
    if change in rows.column_names:
        column = rows[change].to_pylist()
        changed = pa.array(
            [*column[:-1], next(old for old in column if old not in (None, column[-1]))], rows[change].type
        )
        rows = rows.set_column(rows.column_names.index(change), change, changed)
    rows = {"fewer": rows[:800], "more": pa.concat_tables([rows, rows[:1]])}.get(change, rows)
    pq.write_table(rows, folder / "2.parquet")
    # Each library wraps the error in its own. Polars keeps a file's old metadata, and may fail on that first.
    with pytest.raises(Exception, match=r"changed since it was fitted|Invalid column metadata"):
        collected(lazy)


def test_only_the_needed_columns_are_read(folder):
    broken = duckdb.sql(f"SELECT *, error('was read')::INT AS other FROM '{folder}/*.parquet'")
    assert list(collected(TargetEncoder(KEYS).fit_transform(broken, "label"))) == [
        f"{key}_{label}" for key in KEYS for label in range(3)
    ]


@each_source
@pytest.mark.parametrize("remainder", ["keep", "passthrough"])
def test_columns_beside_the_features(visits, folder, open, remainder):
    encoder = TargetEncoder(["user"], remainder=remainder)
    expected = clone(encoder).fit_transform(pq.read_table(folder), "label", fold_ids="fold").to_pandas()
    features = collected(encoder.fit_transform(open(folder), "label", fold_ids="fold"))
    pd.testing.assert_frame_equal(features, expected, check_dtype=False)


def test_a_polars_result_is_a_plan_like_any_other(visits, small_chunks):
    rows = pl.from_pandas(visits).with_columns(
        pl.col("fold").cast(pl.Enum(list("rqp"))), pl.col("city").cast(pl.Categorical)
    )
    encoder = TargetEncoder(KEYS, remainder="keep")
    expected = clone(encoder).fit_transform(rows, "amount", fold_ids="fold").lazy()
    lazy = encoder.fit_transform(rows.lazy(), "amount", fold_ids="fold")
    encoder.fit(rows[:500], "label")  # The plan keeps what it was made with.
    for query in (
        lambda q: q,
        lambda q: q.head(450),
        lambda q: q.filter(pl.col("user") > 9).select("user_mean").head(300),
    ):
        pd.testing.assert_frame_equal(query(lazy).collect().to_pandas(), query(expected).collect().to_pandas())


@pytest.mark.parametrize("params", [{"cv": KFold(3)}, {"stats": "median"}, {"cv": Expanding(), "prior": 0}])
def test_what_needs_all_rows_collects_a_plan_and_refuses_other_sources(visits, folder, params):
    assert_same(TargetEncoder(KEYS, **params), pl.scan_parquet(folder), visits, "amount")
    with pytest.raises(ValueError, match="in memory"):
        TargetEncoder(KEYS, **params).fit_transform(ds.dataset(folder), "amount")


def test_a_stream_can_be_fitted_or_transformed_once(visits, folder):
    def stream():
        return ds.dataset(folder).scanner().to_reader()

    encoder, expected = TargetEncoder(KEYS).fit(stream(), "label"), TargetEncoder(KEYS)
    in_folds = expected.fit_transform(visits, "label", fold_ids="fold")
    assert_allclose(collected(encoder.transform(stream())), expected.transform(visits))
    by_fold = TargetEncoder(KEYS).partial_fit(stream(), "label", fold_ids="fold", batch_id=1)
    by_fold.partial_fit(stream(), "label", fold_ids="fold", batch_id=1)
    assert_allclose(collected(by_fold.transform(stream(), fold_ids="fold")), in_folds)
    with pytest.raises(ValueError, match="only once"):
        encoder.fit_transform(stream(), "amount")
    with pytest.raises(ValueError, match="name of a column"):
        encoder.fit(ds.dataset(folder), visits["amount"])


@pytest.mark.parametrize("encoder", [JointEncoder(KEYS), TableEncoder()])
def test_other_encoders_transform_a_source(visits, folder, encoder):
    encoder.fit_transform(visits[KEYS], visits["label"])
    assert_allclose(collected(encoder.transform(ds.dataset(folder))), encoder.transform(visits))


@pytest.mark.parametrize(("rows", "message"), [(slice(0), "empty"), (slice(400), "in every row")])
def test_nothing_to_learn_from(visits, small_chunks, rows, message):
    with pytest.raises(ValueError, match=message):
        TargetEncoder(KEYS).fit_transform(ds.dataset(pa.Table.from_pandas(visits[rows])), "amount")


@pytest.mark.parametrize("labels", [[0, 1, 2], ["no", "yes", "no"]])
def test_the_first_labels_may_come_after_many_chunks(visits, small_chunks, labels):
    rows = pa.table({"user": visits["user"], "city": visits["city"], "y": [None] * 1200 + labels * 600})
    encoder = TargetEncoder(shuffle=False)
    assert_allclose(
        collected(encoder.fit_transform(ds.dataset(rows), "y")), clone(encoder).fit_transform(rows, "y").to_pandas()
    )


@pytest.mark.parametrize("keys", [["user", "item"], ["user"]])
def test_copies_in_other_chunks_do_not_leak(monkeypatch, keys):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 2000)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": rng.integers(0, 9000, 30_000), "item": rng.integers(0, 3000, 30_000)})
    rows["y"] = rng.random(30_000) < 0.07
    oversampled = pd.concat([rows, *[rows[rows["y"]]] * 3], ignore_index=True)
    with pytest.raises(ValueError, match="copies of others"):
        TargetEncoder(keys).fit_transform(ds.dataset(pa.table(oversampled)), "y")
    with pytest.warns(DataWarning, match="copies"):  # A plan can be collected.
        features = collected(TargetEncoder(keys).fit_transform(pl.from_pandas(oversampled).lazy(), "y"))
    assert abs(roc_auc_score(oversampled["y"], features["user"]) - 0.5) < 0.03
    # Rows that differ in a column that is not encoded are no copies.
    TargetEncoder(keys).fit_transform(ds.dataset(pa.table(oversampled.assign(price=rng.random(len(oversampled))))), "y")
    with pytest.raises(ValueError, match="fold_ids puts them in different folds"):
        TargetEncoder(keys).partial_fit(oversampled, "y", fold_ids=np.arange(len(oversampled)) % 5)


def test_a_large_file_is_not_read_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 20_000)
    rows = pa.table({"x": np.arange(2_000_000) % 7})
    pq.write_table(rows, tmp_path / "x.parquet", row_group_size=20_000)
    before, chunks = pa.total_allocated_bytes(), sources.Source(ds.dataset(tmp_path)).chunks()
    next(chunks)
    time.sleep(0.3)
    assert pa.total_allocated_bytes() - before < rows.nbytes / 4


def test_a_failed_fit_leaves_the_connection_usable(folder):
    connection = duckdb.connect()
    with pytest.raises(ValueError, match="sample_weight has missing") as held:
        TargetEncoder(KEYS).fit(connection.sql(f"FROM '{folder}/*.parquet'"), "label", sample_weight="amount")
    assert held.traceback
    assert connection.sql("SELECT 1").fetchall() == [(1,)]


def test_a_filtered_dataset(visits, folder):
    source, rows = ds.dataset(folder).filter(ds.field("user") > 9), visits[visits["user"] > 9].reset_index(drop=True)
    assert_same(TargetEncoder(KEYS), source, rows, "label", fold_ids="fold")
