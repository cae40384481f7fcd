"""`JointEncoder` and `TableEncoder` in SQL and ONNX, alone and with the model that follows them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skl2onnx
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_mte import Bins, Expanding, ExportError, JointEncoder, TableEncoder, Within, Words
from tests import public_tables
from tests.export.engines import ERRORS, run_onnx
from tests.joint.messy import make_messy

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
MESSY, AMOUNTS = make_messy(700)
MESSY["coupon"] = MESSY["uuid"].where(np.median(AMOUNTS) < AMOUNTS)
MESSY.loc[680:, ["city", "shop"]] = "new", 5
PLAIN = ["same", "coupon", "city", "side", "shop", "rooms", "price", "paid"]
TARGETS = {"amounts": AMOUNTS, "two classes": AMOUNTS > 1, "three classes": np.digitize(AMOUNTS, [0, 2])}


def table(columns, rows=slice(None)):
    return pa.Table.from_pandas(MESSY.loc[rows, columns], preserve_index=False)


@pytest.mark.parametrize("target", TARGETS)
def test_a_table_encoder(engine, target):
    columns = [*PLAIN, "at"]
    encoder = TableEncoder(backend="numpy").fit(table(columns, slice(599)), TARGETS[target][:600])
    assert {"price", "price_missing", "coupon_missing", "at"} <= set(encoder.get_feature_names_out())
    engine.check(encoder, table(columns, slice(600, None)), rtol=1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_table_encoder_in_onnx(target, dtype):
    encoder, new = (
        TableEncoder(dtype=dtype, backend="numpy").fit(table(PLAIN, slice(599)), TARGETS[target][:600]),
        table(PLAIN)[600:],
    )
    expected = np.column_stack(encoder.transform(new).columns)
    assert_allclose(run_onnx(encoder.to_onnx(), new), expected, rtol=1e-6 if dtype == "float32" else 1e-9, atol=1e-12)


@pytest.mark.parametrize("delay", [10, 650])
def test_a_table_encoder_in_time(engine, delay):
    rows = table(PLAIN).append_column("second", pa.array(range(700)))
    encoder = TableEncoder(cv=Expanding(delay, 100, time="second")).fit(rows[:600], AMOUNTS[:600])
    engine.check(encoder, rows[600:], rtol=1e-9)


@pytest.mark.parametrize("target", TARGETS)
def test_a_joint_encoder(engine, target):
    rows = table(["city", "shop", "rooms", "side"]).append_column("size", pa.array(AMOUNTS, mask=AMOUNTS > 3))
    keys = [Within("shop", "city"), Bins("size", 3)]
    encoder = JointEncoder(keys, crosses=[("city", "side")], numeric=["size", "rooms"])
    encoder.fit(rows[:600], TARGETS[target][:600])
    engine.check(encoder, rows[600:], rtol=1e-9)
    assert_allclose(run_onnx(encoder.to_onnx(), rows[600:]), np.column_stack(encoder.transform(rows[600:]).columns))


@pytest.mark.parametrize("oslo", ["Oslo", " Oslo"])
def test_a_table_encoders_query_tidies_text_as_transform_does(engine, oslo):
    towns = np.resize(np.array([oslo, "St. Louis", "007", "0", "é", None]), 700)
    coupons = MESSY["coupon"].to_numpy(object, na_value=None)
    encoder = TableEncoder().fit(pa.table({"town": towns, "coupon": coupons}), np.arange(700) % 6 + AMOUNTS)
    served = ["Oslo", "\tOSLO \n", "oslo.", "st.\xa0louis", "7", "7.0", "70", "00", ".", "é", "", " ", None, "Rome"]
    served += ["e\u0301"] * (engine.dialect != "sqlite")
    rows = pa.table({"town": served, "coupon": served})
    engine.check(encoder, rows, rtol=1e-9)
    means = encoder.transform(rows)["town_mean"].to_pylist()
    assert means[0] == means[1] == means[2] != means[13]
    if oslo != "Oslo":
        with pytest.raises(ExportError, match="'town' has cells to trim"):
            encoder.to_onnx()


def test_an_infinity_stops_a_joint_encoder_everywhere(engine):
    encoder, endless = JointEncoder([], numeric=["x"]).fit(pa.table({"x": [1.0, 2]}), [1.0, 3]), {"x": [1, -np.inf]}
    with pytest.raises(ERRORS, match="Column x has infinite values"):
        engine.encode(encoder, pa.table(endless))
    with pytest.raises(Exception, match="Column x has infinite values"):
        run_onnx(encoder.to_onnx(), endless)


@pytest.mark.parametrize(
    ("encoder", "column", "message"),
    [
        (TableEncoder(), "note", "'note' is split into words"),
        (JointEncoder([Words("note")]), "note", "'note' is split into words"),
        (TableEncoder(), "amount", "'amount' is parsed as amounts"),
        (TableEncoder(), "stamp", "'stamp' is parsed as datetimes"),
        (TableEncoder(), "wait", "'wait' is parsed as seconds"),
    ],
)
def test_words_and_parsing_are_refused_by_name(encoder, column, message):
    encoder.fit(MESSY[["city", column]], AMOUNTS)
    for export in (lambda: encoder.to_sql("events"), encoder.to_onnx):
        with pytest.raises(ExportError, match=message):
            export()


@pytest.fixture(scope="module")
def amazon():
    """A fitted pipeline, held-out rows, and its predictions for them."""
    X, y = public_tables.load("amazon").sample(None)
    pipeline = make_pipeline(TableEncoder(backend="numpy"), StandardScaler(), LogisticRegression(max_iter=1000))
    pipeline.fit(X[:-2000], y[:-2000])
    assert sum((~X[name][-2000:].isin(X[name][:-2000])).sum() for name in X) > 100
    return pipeline, X[-2000:], pipeline.predict_proba(X[-2000:])


def test_a_pipeline_predicts_the_same_in_sql(engine, amazon):
    (encoder, scaler, model), rows, expected = amazon
    engine.create("requests", pa.Table.from_pandas(rows.rename_axis("id").reset_index()))
    export = encoder.to_sql("requests", engine.dialect, keep=["id"])
    export.load(engine.connection)
    slopes = model.coef_[0] / scaler.scale_
    terms = [f'{slope} * "{name}"' for slope, name in zip(slopes, export.columns[1:], strict=True)]
    log_odds = " + ".join([str(model.intercept_[0] - slopes @ scaler.mean_), *terms])
    query = f"SELECT 1 / (1 + EXP(-({log_odds}))) FROM ({export.query}) AS features ORDER BY id"
    assert_allclose(np.ravel(engine.connection.execute(query).fetchall()), expected[:, 1], atol=1e-12, rtol=0)


def test_a_pipeline_predicts_the_same_in_onnx_runtime(amazon):
    pipeline, rows, expected = amazon
    model = skl2onnx.to_onnx(pipeline, rows[:1], options={LogisticRegression: {"zipmap": False}})
    assert_allclose(run_onnx(model, pd.DataFrame(rows)), expected, atol=1e-5, rtol=0)
