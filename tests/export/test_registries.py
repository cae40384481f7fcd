"""skops and MLflow store a fitted pipeline, which holds no class of ours but those that the user wrote."""

import copy
import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from gpu_mte import Bins, Expanding, JointEncoder, TableEncoder, TargetEncoder, Within

rng = np.random.default_rng(0)
X = pd.DataFrame({"city": rng.choice(["a", "b", None], 90), "id": rng.integers(0, 9, 90), "size": rng.normal(size=90)})
X["at"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(90), unit="h")
Y, NEW = rng.normal(size=90), X.assign(at=X["at"] + pd.Timedelta(days=9))


def used_pipeline(encoder):
    pipeline = make_pipeline(encoder, Ridge()).fit(X, Y)
    encoder.transform_one(NEW.iloc[0].to_dict())
    return pipeline


@pytest.mark.parametrize(
    ("encoder", "classes"),
    [
        (TargetEncoder(["city", "id"], crosses=[("city", "id")], stats=["mean", "std"]), {"TargetEncoder"}),
        (TargetEncoder([Bins("size", 3), Within("id", "city")], min_count=2), {"TargetEncoder", "Bins", "Within"}),
        (TargetEncoder(["city"], prior=0, cv=Expanding("2h", "1D", time="at")), {"TargetEncoder", "Expanding"}),
        (JointEncoder(["city", "id"], numeric=["size"]), {"JointEncoder"}),
        (TableEncoder(), {"TableEncoder"}),
    ],
)
def test_skops(encoder, classes):
    pipeline = used_pipeline(encoder)
    stored = skops.io.dumps(pipeline)
    untrusted = skops.io.get_untrusted_types(data=stored)
    assert {name.rpartition(".")[2] for name in untrusted} == classes
    loaded, row = skops.io.loads(stored, trusted=untrusted), NEW.iloc[1].to_dict()
    assert_allclose(loaded.predict(NEW), pipeline.predict(NEW))
    assert loaded[0].transform_one(row) == pytest.approx(encoder.transform_one(row), nan_ok=True)
    assert loaded[0].get_params() == encoder.get_params()


@pytest.mark.parametrize("format", ["skops", "cloudpickle"])
def test_mlflow(format, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow.sklearn

    pipeline = used_pipeline(TargetEncoder(["city", "id"], crosses=[("city", "id")]))
    trusted = {"skops_trusted_types": ["gpu_mte.encoder.TargetEncoder"]} if format == "skops" else {}
    mlflow.sklearn.save_model(pipeline, "model", serialization_format=format, pip_requirements=[], **trusted)
    assert_allclose(mlflow.pyfunc.load_model("model").predict(NEW), pipeline.predict(NEW))


def test_a_pickle_keeps_what_the_file_cannot():
    rows = pd.DataFrame({dt.date(2024, 1, 1): list("aabb")})
    assert_allclose(
        pickle.loads(pickle.dumps(TargetEncoder(smooth=0).fit(rows, Y[:4]))).transform(rows[:1]), Y[:2].mean()
    )
    encoder = copy.deepcopy(TargetEncoder(["city"], names=str.upper).fit(X[:3], list("uvw")))
    assert list(encoder.partial_fit(X[:1], ["z"]).get_feature_names_out()) == ["CITY_U", "CITY_V", "CITY_W", "CITY_Z"]
