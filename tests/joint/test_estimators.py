"""What `JointEncoder` and `TableEncoder` share with `TargetEncoder`: checks, containers, files and serving."""

import pickle
from string import ascii_lowercase

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_selector
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import estimator_checks_generator

from gpu_mte import (
    Bins,
    DataWarning,
    DatePart,
    FileFormatError,
    JointEncoder,
    LeakError,
    TableEncoder,
    Within,
    Words,
    load,
)
from gpu_mte.storage.container import read_container, write_container
from tests.containers import CONTAINERS, values
from tests.joint.messy import make_messy

KEYS = ["city", Bins("price", 4), DatePart("at", "hour"), Within("shop", "side"), Words("note"), Words("note", "pairs")]
ENCODERS = {
    "joint": JointEncoder(KEYS, crosses=[("city", "rooms")], numeric=["rooms", "paid", "at"]),
    "table": TableEncoder(),
}
each_encoder = pytest.mark.parametrize("encoder", ENCODERS, indirect=True)


@pytest.fixture
def encoder(request):
    return clone(ENCODERS[request.param])


CHECKS = [pair for cls in (JointEncoder, TableEncoder) for pair in estimator_checks_generator(cls())]


@pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")
@pytest.mark.parametrize(("estimator", "check"), CHECKS, ids=lambda part: getattr(part, "func", type(part)).__name__)
def test_estimator_checks(estimator, check):
    if check.func.__name__ == "check_fit1d":  # A 1-D array is one column, as for TargetEncoder.
        with pytest.raises(AssertionError):
            check(estimator)
    else:
        check(estimator)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("estimator", [JointEncoder([0, Words(1)], numeric=[2]), TableEncoder()], ids=ENCODERS)
def test_every_container_gives_the_same_numbers(container, estimator):
    X, y = make_messy(120)
    columns = {name: X[name].astype(object).where(X[name].notna(), None).tolist() for name in ("city", "note", "rooms")}
    if container == "pandas categorical" and isinstance(estimator, TableEncoder):
        estimator = TableEncoder(kinds={"rooms": "number"})
    table, encoder = CONTAINERS[container](columns), clone(estimator)
    expected = encoder.fit_transform(pd.DataFrame(columns), y), encoder.transform(pd.DataFrame(columns))
    for ours, theirs in zip((encoder.fit_transform(table, y), encoder.transform(table)), expected, strict=True):
        assert type(ours) is (np.ndarray if container == "list" else type(table))
        assert_allclose(values(ours), theirs, atol=1e-6)


@each_encoder
@pytest.mark.parametrize("is_classes", [False, True])
def test_a_file_a_pickle_and_one_row_give_what_transform_gives(encoder, is_classes, tmp_path):
    X, y = make_messy(460)
    encoder.fit(X[:400], (np.digitize(y, [0, 2]) if is_classes else y)[:400])
    new = X[400:].assign(note=lambda rows: (rows["note"] + " unheard-of").where(rows.index % 9 > 0))
    new.loc[401, ["shop", "rooms"]] = 5
    expected = encoder.transform(new)
    encoder.save(tmp_path / "encoder.mte")
    loaded = load(tmp_path / "encoder.mte")
    assert (type(loaded), loaded.get_params()) == (type(encoder), encoder.get_params())
    assert loaded.crosses_ == encoder.crosses_
    served = pd.DataFrame([encoder.transform_one(row) for row in new.to_dict("records")], index=new.index)
    for copy in (served, loaded.transform(new), pickle.loads(pickle.dumps(encoder)).transform(new)):
        pd.testing.assert_frame_equal(copy, expected, rtol=1e-12, atol=1e-12)
    assert list(encoder.get_feature_names_out()) == list(expected)
    assert encoder.transform(new[:0]).shape == (0, expected.shape[1])
    if isinstance(encoder, TableEncoder):
        pd.testing.assert_frame_equal(loaded.plan_, encoder.plan_)


@each_encoder
def test_each_backend_agrees(encoder, backend):
    X, y = make_messy(150)
    expected = encoder.set_params(backend="numpy").fit_transform(X, y), encoder.transform(X)
    assert_allclose(encoder.set_params(backend=backend).fit_transform(X, y), expected[0], atol=1e-5)
    assert_allclose(encoder.transform(X), expected[1], atol=1e-5)


@each_encoder
def test_output_settings_and_side_columns(encoder, tmp_path):
    X, y = make_messy(100)
    X = X.assign(y=y, weight=2.0, fold=np.arange(100) % 2).set_axis(np.arange(100)[::-1])
    encoder.set_params(dtype="float32", names=str.upper)
    features = encoder.fit_transform(X, "y", sample_weight="weight", fold_ids="fold")
    assert (features.columns[-1], set(features.dtypes)) == ("JOINT", {np.dtype("float32")})
    assert not {"Y", "WEIGHT", "FOLD"} & set(features)
    assert_array_equal(features.index, X.index)
    encoder.set_output(transform="polars").save(tmp_path / "encoder.mte")
    served = load(tmp_path / "encoder.mte").transform(X.drop(columns=["y", "weight", "fold"]))
    assert served.row(5, named=True) == pytest.approx(encoder.transform_one(X.iloc[5].to_dict()), rel=1e-6)


def test_the_joint_column_goes_beside_the_others(tmp_path):
    X, y = make_messy(100)
    X = X[["city", "rooms", "side"]]
    encoder = JointEncoder(make_column_selector("city"), numeric=["rooms"], remainder="passthrough")
    assert list(encoder.fit_transform(X, y)) == ["joint", "rooms", "side"]
    encoder.save(tmp_path / "encoder.mte")
    assert load(tmp_path / "encoder.mte").columns == ["city"]
    assert list(encoder.set_params(remainder="keep").set_output(transform="pandas").fit_transform(X, y)) == [
        *X,
        "joint",
    ]


@each_encoder
def test_doubtful_keys_are_warned_of(encoder):
    X, y = make_messy(200)
    encoder.fit(X, y)
    with pytest.warns(DataWarning, match="'city'"):
        encoder.transform(X.assign(city=X["city"].str.replace(" ", "  ")))


@each_encoder
def test_batches_and_dask_are_refused_with_the_remedy(encoder):
    X, y = make_messy(60)
    with pytest.raises(NotFittedError, match=type(encoder).__name__):
        encoder.transform(X)
    partitions = dd.from_pandas(X.assign(y=y), 2)
    with pytest.raises(TypeError, match=r"Dask.*sample.*TargetEncoder"):
        encoder.fit_transform(partitions, "y")
    for method in ("partial_fit", "merge"):
        assert not hasattr(encoder, method)
        with pytest.raises(NotImplementedError, match=f"no {method}.*TargetEncoder"):
            getattr(encoder, method)(X, y)


@each_encoder
def test_transform_takes_a_dask_frame(encoder):
    X, y = make_messy(160)
    encoder.fit(X[:120], y[:120])
    pd.testing.assert_frame_equal(encoder.transform(dd.from_pandas(X[120:], 3)).compute(), encoder.transform(X[120:]))


@pytest.mark.parametrize("estimator", [JointEncoder([Words("t")]), TableEncoder()], ids=ENCODERS)
def test_training_rows_that_would_leak_through_words_are_refused(estimator):
    rng = np.random.default_rng(0)
    words, vocabulary = rng.integers(0, 676, (1000, 3)), [a + b for a in ascii_lowercase for b in ascii_lowercase]
    X = pd.DataFrame({"t": [" ".join(vocabulary[word] for word in row) for row in words]})
    with pytest.raises(LeakError, match="Words"):
        clone(estimator).fit(X, rng.normal(size=676)[words].sum(axis=1)).transform(X)


@each_encoder
def test_a_file_whose_effects_do_not_suit_its_keys_is_refused(encoder, tmp_path):
    path = tmp_path / "encoder.mte"
    encoder.fit(*make_messy(60)).save(path)
    header, arrays = read_container(path)
    write_container(path, header, arrays | {"joint/effects": arrays["joint/effects"][1:]})
    with pytest.raises(FileFormatError, match="number of effects"):
        load(path)
