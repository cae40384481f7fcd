"""The graph gives what `transform` gives, in ONNX Runtime."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skl2onnx
from numpy.testing import assert_allclose
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpu_mte import Bins, DataWarning, DatePart, ExportError, TargetEncoder
from gpu_mte.runtimes.onnx import graph
from tests.export.engines import run_onnx, session_of

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "home town": rng.choice(["a", "b", None], 200),
        "id": 2**53 + rng.integers(0, 9, 200),
        "size": rng.integers(0, 64, 200) / 8,
    }
)
Y = rng.random(200) < 0.2 + X["id"].to_numpy() % 2 / 2


def test_the_model_describes_itself():
    encoder = TargetEncoder(["home town", "id", Bins("size", 4)]).fit(X, Y)
    model = encoder.to_onnx()
    assert [(item.name, item.type, item.shape) for item in session_of(model).get_inputs()] == [
        ("home town", "tensor(string)", ["rows", 1]),
        ("id", "tensor(int64)", ["rows", 1]),
        ("size", "tensor(double)", ["rows", 1]),
    ]
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props} == {
        "feature_names": ["home town", "id", "size_bin"],
        "missing": {"home town": "", "id": -(2**63)},
    }
    assert run_onnx(model, X[:0]).shape == (0, 3)


def test_floats_and_bins_are_exact_at_the_edges():
    edges = [-1e300, 0.0, 0.1, 7.0]
    rows = pa.table(
        {"features": [*edges, *np.nextafter(edges, -np.inf), -0.0, np.inf, -np.inf, np.nan], "mte_Add1": [None] * 12}
    )
    encoder = TargetEncoder(["features", Bins("features", edges), "mte_Add1"], smooth=0).fit(rows, np.arange(12.0))
    assert_allclose(run_onnx(encoder.to_onnx(), rows), np.column_stack(encoder.transform(rows).columns))


def test_a_stand_in_for_missing_is_never_a_category():
    encoder = TargetEncoder(smooth=0).fit(pd.DataFrame({"k": ["", None, "a"]}), [1.0, 2, 6])
    with pytest.warns(DataWarning, match="pass '<missing>'"):
        assert run_onnx(encoder.to_onnx(), {"k": ["", "<missing>", "?"]}).ravel().tolist() == [1, 2, 3]
    assert run_onnx(encoder.to_onnx(missing={"k": "?"}), {"k": ["", "<missing>", "?"]}).ravel().tolist() == [1, 3, 2]
    for missing, message in [({"k": "a"}, "is a category"), ({"k": 0}, "cannot stand"), ({"j": 0}, "no input")]:
        with pytest.raises(ValueError, match=message):
            encoder.to_onnx(missing=missing)


@pytest.mark.parametrize(
    ("policy", "value", "message"), [("unknown", "new", "unknown categories"), ("missing", None, "missing values")]
)
def test_an_error_policy_stops_the_run(policy, value, message):
    model = (
        TargetEncoder(smooth=0, **{f"handle_{policy}": "error"})
        .fit(pd.DataFrame({"k": ["a", "b"]}), [1.0, 2])
        .to_onnx()
    )
    assert run_onnx(model, {"k": ["b"]}) == 2
    with pytest.raises(Exception, match=f"Column k has {message}"):
        run_onnx(model, {"k": ["b", value]})


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("k", [dt.date(2024, 1, 1)], "Column 'k' holds datetime"),
        ("k", [b"x"], "Column 'k' holds bytes"),
        ("k", [2**64 - 1], "Column 'k' has categories that int64 cannot hold"),
        (DatePart("k", "day"), [dt.date(2024, 1, 1)], "DatePart"),
    ],
)
def test_what_onnx_cannot_express_is_refused_by_name(key, values, message):
    with pytest.raises(ExportError, match=message):
        TargetEncoder([key]).fit(pd.DataFrame({"k": values}), [1.0]).to_onnx()


def test_a_model_too_large_for_onnx_is_refused(monkeypatch):
    monkeypatch.setattr(graph, "MAX_BYTES", 1000)
    with pytest.raises(ExportError, match="Prune"):
        TargetEncoder().fit(np.arange(500), np.arange(500.0)).to_onnx()


def test_the_remainder():
    for remainder in ("passthrough", "keep"):
        encoder = TargetEncoder(["id"], remainder=remainder).fit(X[["id", "size"]], Y)
        assert_allclose(run_onnx(encoder.to_onnx(), X), encoder.transform(X[["id", "size"]]))
    encoder = TargetEncoder(["home town"], remainder="keep").fit(X, Y)
    assert_allclose(run_onnx(encoder.to_onnx(features_only=True), X), encoder.transform(X)[["home town_mean"]])
    with pytest.raises(ExportError, match="text column 'home town'"):
        encoder.to_onnx()


TYPES = [
    ("home town", StringTensorType([None, 1])),
    ("id", Int64TensorType([None, 1])),
    ("size", FloatTensorType([None, 1])),
]
CROSSED = {"crosses": [("home town", "id")], "stats": ["logit", "frequency"]}


@pytest.mark.parametrize(
    "steps",
    [
        [TargetEncoder(["home town", "id", Bins("size", 4)], **CROSSED), StandardScaler()],
        [TargetEncoder(["home town", "id"], remainder="passthrough")],
        [make_column_transformer((TargetEncoder(**CROSSED), ["id", "home town"]), (StandardScaler(), ["size"]))],
        [
            make_column_transformer(
                (make_pipeline(TargetEncoder(), StandardScaler()), ["home town", "id"]), (TargetEncoder(), ["size"])
            )
        ],
    ],
)
def test_skl2onnx_converts_a_whole_pipeline(steps):
    pipeline = make_pipeline(*steps, LogisticRegression()).fit(X[:150], Y[:150])
    model = skl2onnx.convert_sklearn(pipeline, initial_types=TYPES, options={LogisticRegression: {"zipmap": False}})
    assert_allclose(run_onnx(model, X), pipeline.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64", "str"])
def test_skl2onnx_takes_one_matrix(dtype):
    rows = rng.integers(0, 9, (200, 3)).astype(dtype)
    for step in (TargetEncoder([2, 0], crosses=[(0, 1)]), make_column_transformer((TargetEncoder(), [2, 0]))):
        pipeline = make_pipeline(step, Ridge()).fit(rows, Y * 1.0)
        (predicted,) = session_of(skl2onnx.to_onnx(pipeline, rows[:1])).run(None, {"X": rows})
        assert_allclose(predicted.ravel(), pipeline.predict(rows), atol=1e-5)


def test_skl2onnx_takes_the_types_from_a_frame():
    rows = X.fillna("c")
    pipeline = make_pipeline(TargetEncoder(), RandomForestRegressor(3, random_state=0)).fit(rows, Y * 1.0)
    assert_allclose(
        run_onnx(skl2onnx.to_onnx(pipeline, rows[:1].astype({"home town": object})), rows).ravel(),
        pipeline.predict(rows),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ([TYPES[0], ("id", FloatTensorType([None, 1])), TYPES[2]], "'id' has categories that float32 cannot hold"),
        ([TYPES[0], ("id", StringTensorType([None, 1])), TYPES[2]], "'id' must be numbers"),
        (TYPES[:2], r"called \['home town', 'id'\], but the encoder needs .*'size'"),
        ([("X", FloatTensorType([None, 2]))], "inputs have 2 columns"),
        ([("place", TYPES[0][1]), *TYPES[1:]], "Name each input for its column"),
    ],
)
def test_inputs_that_would_not_match_are_refused(types, message):
    with pytest.raises(ExportError, match=message):
        skl2onnx.convert_sklearn(TargetEncoder().fit(X, Y), initial_types=types)


def test_inputs_are_matched_by_the_names_that_skl2onnx_gives_them():
    rows = pd.DataFrame({"from town": list("aabb"), "2nd town": list("abbb")})
    encoder = TargetEncoder(smooth=0).fit(rows, [1.0, 3, 5, 7])
    types = [(name, StringTensorType([None, 1])) for name in ("_2nd_town", "from_town")]
    model = skl2onnx.convert_sklearn(encoder, initial_types=types)
    assert_allclose(run_onnx(model, {"from_town": ["a"], "_2nd_town": ["b"]}), [[2, 5]])


def test_float32_values_on_an_edge_stay_in_their_bin_or_are_refused():
    rows, types = pd.DataFrame({"price": [4.99, 9.99, 19.99, 19.99]}), [("price", FloatTensorType([None, 1]))]
    learned = TargetEncoder([Bins("price", 3)], smooth=0).fit(rows, [1.0, 2, 3, 3])
    assert_allclose(run_onnx(skl2onnx.convert_sklearn(learned, initial_types=types), rows).ravel(), [1, 2, 3, 3])
    given = TargetEncoder([Bins("price", [9.99, 19.99])]).fit(rows, [1.0, 2, 3, 3])
    with pytest.raises(ExportError, match=r"'price' has edges of bins that float32 cannot hold.*DoubleTensorType"):
        skl2onnx.convert_sklearn(given, initial_types=types)
