"""On a noise target no training feature may rank the rows, whichever road the label could take."""

import pickle
import warnings
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold
from sklearn.utils.class_weight import compute_sample_weight

from benchmarks import tables
from gpu_mte import Expanding, JointEncoder, LeakError, TableEncoder, TargetEncoder, load
from tests.containers import CONTAINERS
from tests.data_warnings import only_warning

N_ROWS = 6000
KEYS = {"user": 2000, "item": 300, "site": 20}
ENCODERS = {
    "target": lambda **params: TargetEncoder(
        crosses=[("user", "item")], stats=["mean", "count", "frequency"], **params
    ),
    "joint": JointEncoder,
    "table": lambda **params: TableEncoder(kinds=dict.fromkeys(KEYS, "category"), **params),
}


@cache
def log(signal=0.0, n_rows=N_ROWS, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({name: rng.integers(size, size=n_rows) for name, size in KEYS.items()})
    effects = np.random.default_rng(99).normal(size=KEYS["user"])
    return X.assign(y=(rng.random(n_rows) < 1 / (1 + np.exp(2.3 - signal * effects[X["user"]]))).astype(int))


def oversampled(rows):
    rare = rows[rows["y"] == 1]
    return pd.concat([rows, rare.sample(len(rows) - 2 * len(rare), replace=True, random_state=0)])


COPYINGS = {
    "none": lambda rows: rows,
    "oversampled": oversampled,
    "shuffled": lambda rows: oversampled(rows).sample(frac=1, random_state=0),
    "bootstrap": lambda rows: rows.sample(frac=1, replace=True, random_state=0),
    "a tenth doubled": lambda rows: pd.concat([rows, rows.sample(frac=0.1, random_state=0)]),
    "all doubled": lambda rows: pd.concat([rows, rows]),
    "repeated in place": lambda rows: rows.loc[rows.index.repeat(1 + 5 * rows["y"])],
}


def worst_surprise(features, y, origins):
    """In standard errors of an AUC from 0.5. Copies add no independent rows, so only the originals count in those."""
    features, y = np.asarray(features, dtype=float), np.asarray(y)
    n_positive = len(set(origins[y == 1]))
    return max(abs(roc_auc_score(y, column) - 0.5) for column in features.T) * np.sqrt(12 * n_positive)


def n_copies(X, y, **params):
    with warnings.catch_warnings(record=True, action="always") as caught:
        TargetEncoder(**params).fit(X, y)
    return sum(int(str(one.message).split()[0].replace(",", "")) for one in caught if "are copies" in str(one.message))


@pytest.mark.filterwarnings("ignore:.* rows are copies")
@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize(
    ("copying", "road"),
    [("none", "weights")]
    + [("shuffled", road) for road in ("plain", "index", "weights", "groups", "weights groups")]
    + [(copying, "plain") for copying in ("oversampled", "bootstrap", "a tenth doubled")],
)
def test_no_feature_of_any_encoder_ranks_a_noise_target(encoder, copying, road):
    rows = COPYINGS[copying](log())
    origins, y = rows.index.to_numpy(), rows["y"]
    weights = compute_sample_weight("balanced", log()["y"])[origins] if "weights" in road else None
    X = rows if road == "index" else rows.reset_index(drop=True)
    features = ENCODERS[encoder]().fit_transform(
        X, "y", sample_weight=weights, groups=origins if "groups" in road else None
    )
    assert worst_surprise(features, y, origins) < 4


@pytest.mark.filterwarnings("ignore:.* rows are copies")
@pytest.mark.parametrize(
    ("encoder", "ids"),
    [(encoder, "numbers") for encoder in ENCODERS] + [("table", "text")],
)
def test_nor_with_row_ids_that_were_given_after_the_copying(encoder, ids):
    rows = COPYINGS["shuffled"](log())
    X = rows.assign(id=np.arange(len(rows)) if ids == "numbers" else [f"r{number:x}z" for number in range(len(rows))])
    assert (
        worst_surprise(ENCODERS[encoder](backend="numpy").fit_transform(X, "y"), rows["y"], rows.index.to_numpy()) < 4
    )


@pytest.mark.filterwarnings("ignore:.* rows are copies")
def test_nor_in_one_column_whose_groups_name_the_originals(backend):
    rows = COPYINGS["shuffled"](log())
    origins, encoder = rows.index.to_numpy(), TargetEncoder(stats=["mean", "count"], backend=backend)
    assert worst_surprise(encoder.fit_transform(rows[["user"]], rows["y"], groups=origins), rows["y"], origins) < 4


@pytest.mark.filterwarnings("error::gpu_mte.DataWarning")
def test_groups_that_share_their_target_are_no_copies():
    rng = np.random.default_rng(0)
    patient = rng.integers(1500, size=N_ROWS)
    X = np.column_stack([patient % 300, rng.integers(3, size=N_ROWS)])
    y = rng.integers(2, size=1500)[patient]
    expected = TargetEncoder(copies="keep").fit_transform(X, y, groups=patient)
    assert_array_equal(TargetEncoder().fit_transform(X, y, groups=patient), expected)


def test_that_check_fails_where_copies_are_kept():
    rows = oversampled(log())
    features = ENCODERS["target"](copies="keep").fit_transform(rows, "y")
    assert worst_surprise(features, rows["y"], rows.index.to_numpy()) > 20


@pytest.mark.filterwarnings("ignore:.* rows are copies")
@pytest.mark.parametrize("scheme", ["folds", "fold_ids", "splitter", "pairs", "many folds", "shuffled", "row order"])
def test_nor_under_any_scheme(backend, scheme):
    rows = COPYINGS["shuffled"](log())
    params = {
        "splitter": {"cv": KFold(3)},
        "pairs": {"cv": [(train[100:], test) for train, test in KFold(3).split(rows)]},
        "many folds": {"cv": 100},
        "shuffled": {"cv": Expanding()},
        "row order": {"cv": Expanding(), "shuffle": False, "prior": 0.1},
    }.get(scheme, {})
    if scheme == "row order":  # Shuffled, the positive rows would first appear early, and that would show.
        rows = oversampled(log())
    encoder = TargetEncoder(["user"], stats=["mean", "count"], smooth=1, backend=backend, **{"prior": 0.1} | params)
    features = encoder.fit_transform(rows, "y", fold_ids=np.arange(len(rows)) % 4 if scheme == "fold_ids" else None)
    assert worst_surprise(features, rows["y"], rows.index.to_numpy()) < 4


@pytest.mark.parametrize("params", [{}, {"cv": Expanding(), "shuffle": False, "prior": 0.1}])
def test_nor_on_dask_where_copies_share_a_partition(params):
    import dask.dataframe as dd

    rows = COPYINGS["repeated in place"](log())
    X = dd.from_pandas(rows, npartitions=2).reset_index(drop=True)
    encoder = ENCODERS["target"](**params)
    features = only_warning(lambda: encoder.fit_transform(X, "y"), "^2,82. rows are copies")
    assert worst_surprise(features.compute(scheduler="sync"), rows["y"], rows.index.to_numpy()) < 4


@pytest.mark.filterwarnings("ignore:.* rows are copies")
@pytest.mark.parametrize("road", ["plan", "dataset", "batches"])
def test_nor_in_batches_which_refuse_copies_that_they_cannot_match(road):
    rows = COPYINGS["shuffled"](log())
    origins, encoder = rows.index.to_numpy(), ENCODERS["target"](backend="numpy")
    rows = rows.assign(w=compute_sample_weight("balanced", log()["y"])[origins])
    if road == "plan":
        features = encoder.fit_transform(pl.from_pandas(rows).lazy(), "y", sample_weight="w").collect()
    elif road == "dataset":
        source = ds.dataset(pa.Table.from_pandas(rows, preserve_index=False))
        with pytest.raises(ValueError, match="copies"):
            encoder.fit_transform(source, "y", sample_weight="w")
        return
    else:
        with pytest.raises(ValueError, match="copies"):
            encoder.partial_fit(rows, "y", sample_weight="w", fold_ids=np.arange(len(rows)) % 5)
        features = encoder.partial_fit(rows, "y", sample_weight="w", fold_ids=origins % 5).transform(
            rows, fold_ids=origins % 5
        )
    assert worst_surprise(features, rows["y"], origins) < 4


@pytest.mark.parametrize("copying", sorted(set(COPYINGS) - {"none"}))
def test_copies_count_once(backend, copying):
    rows = COPYINGS[copying](log(1.5))
    originals, new = rows.drop_duplicates(), log(1.5, seed=1)
    encoder = ENCODERS["target"](backend=backend)
    only_warning(lambda: encoder.fit(rows, "y"), f"^{len(rows) - len(originals):,} rows are copies")
    assert_array_equal(encoder.table("user")["count"], originals.drop_duplicates(list(KEYS)).groupby("user").size())
    means = TargetEncoder(crosses=[("user", "item")]).fit(originals, "y").transform(new)
    assert_allclose(encoder.transform(new)[means.columns], means, rtol=1e-6)


def test_batches_with_copies_warn_once():
    encoder = TargetEncoder().partial_fit(log(), "y")
    only_warning(lambda: [encoder.partial_fit(oversampled(log(seed=seed)), "y") for seed in (1, 2)], "rows are copies")
    assert_allclose(encoder.target_mean_, np.mean([log(seed=seed)["y"] for seed in range(3)]), atol=1e-3)


@pytest.mark.parametrize("container", CONTAINERS)
def test_copies_are_found_in_every_container(container):
    rows = COPYINGS["bootstrap"](log(n_rows=2000))
    X = CONTAINERS[container]({name: [f"v{value}" if value else None for value in rows[name]] for name in KEYS})
    assert n_copies(X, rows["y"].to_numpy()) == rows.duplicated().sum()


def test_copies_are_found_by_a_sample_in_chunks_and_beside_columns_of_lists():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"a": rng.integers(10**5, size=150_000).astype(str), "b": rng.random(150_000), "y": rng.random(150_000)}
    )
    rows = COPYINGS["a tenth doubled"](rows).assign(tags=[[1]] * 165_000)
    table = pa.Table.from_batches(pa.Table.from_pandas(rows, preserve_index=False).to_batches(50_000))
    assert n_copies(table, "y", columns=["a"]) == 15_000


@pytest.mark.parametrize("library", ["cupy", "cudf"])
def test_copies_and_training_rows_are_found_on_the_device(cudf, library):
    import cupy

    rows = COPYINGS["bootstrap"](log(2, n_rows=2500))
    X = (
        cudf.from_pandas(rows[list(KEYS)].astype({"item": str}))
        if library == "cudf"
        else cupy.asarray(rows[list(KEYS)].to_numpy())
    )
    encoder = TargetEncoder(smooth=1)
    only_warning(lambda: encoder.fit(X, cupy.asarray(rows["y"].to_numpy())), f"^{rows.duplicated().sum():,} rows are")
    with pytest.raises(LeakError):
        encoder.transform(X)


def honest_tables():
    rng = np.random.default_rng(0)
    user, few = rng.integers(1500, size=N_ROWS), rng.integers(30, size=(2, N_ROWS))
    habit = np.where(rng.random(N_ROWS) < 0.7, user % 50, rng.integers(50, size=N_ROWS))
    of_user, noise = rng.integers(2, size=1500)[user], rng.integers(2, size=N_ROWS)
    return {
        "one column": ([user], of_user),
        "a function of one key": ([user, few[0] % 3], of_user),
        "a function of one of two related keys": ([user, habit], of_user),
        "a function of two keys": (few, rng.integers(2, size=(30, 30))[few[0], few[1]]),
        "a function of two related keys": (
            [shop := user % 400, shelf := (7 * shop + few[0] % 3) % 50],
            rng.normal(size=(400, 50))[shop, shelf],
        ),
        "few distinct rows": ([user % 100, user % 100 // 3], rng.integers(2, size=100)[user % 100]),
        "twins with their own targets": ([user, habit], noise),
        "a constant column": ([user, 0 * user], of_user),
    }


@pytest.mark.parametrize("name", honest_tables())
def test_honest_repeats_keep_their_features(name):
    columns, y = honest_tables()[name]
    X = np.column_stack(columns)
    assert n_copies(X, y) == 0
    assert_array_equal(TargetEncoder().fit_transform(X, y), TargetEncoder(copies="keep").fit_transform(X, y))


def test_equal_rows_at_other_times_are_no_copies():
    rows = oversampled(log())
    encoder = TargetEncoder(cv=Expanding(), smooth=0).fit(rows, "y", time=np.arange(len(rows)))
    assert encoder.target_mean_ == pytest.approx(0.5)


@pytest.mark.parametrize("name", tables.available())
def test_public_tables_hold_no_copies_until_they_are_resampled(name):
    table = tables.load(name)
    X, y = table.sample(30_000)
    assert n_copies(X, y, columns=table.categorical[:1]) == n_copies(X[table.categorical], y) == 0
    rows = np.random.default_rng(0).integers(len(X), size=len(X))
    if X.duplicated().mean() < 0.05:  # More honest twins, which disagree, hide the copies.
        assert n_copies(X.iloc[rows], np.asarray(y)[rows], columns=table.categorical[:1]) > 0.3 * len(X)


def test_oversampling_costs_no_quality():
    rows, new = log(1.5), log(1.5, seed=1)
    kept = TargetEncoder(copies="keep").fit(oversampled(rows), "y").transform(new)["user"]
    found = only_warning(lambda: TargetEncoder().fit(oversampled(rows), "y"), "copies").transform(new)["user"]
    assert (
        log_loss(new["y"], found) < log_loss(new["y"], np.full(len(new), rows["y"].mean())) < log_loss(new["y"], kept)
    )


@pytest.mark.parametrize("encoder", ENCODERS)
def test_transform_refuses_the_rows_that_fit_was_given(encoder, tmp_path):
    rows, fitted = log(2), ENCODERS[encoder]().fit(log(2), "y")
    for same in (rows, rows.copy()[list(KEYS)], pl.from_pandas(rows), rows.to_dict("records")):
        with pytest.raises(LeakError, match=r"in 'user', .* fit_transform, .* fold_ids.* cv=None"):
            fitted.transform(same)
    assert len(fitted.transform(log(2, seed=1))) == N_ROWS
    fitted.save(tmp_path / "encoder")
    expected = load(tmp_path / "encoder").transform(rows)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(rows), expected)
    fitted.fit_transform(rows, "y")
    assert_allclose(fitted.transform(rows), expected, atol=0.02)  # A pipeline may score its training rows.


def test_it_refuses_them_on_every_backend_in_batches_and_when_lazy(backend):
    import dask.dataframe as dd

    X, y = log(2)[list(KEYS)].to_numpy(), log(2)["y"].to_numpy()
    encoder = TargetEncoder(backend=backend).partial_fit(X[:3000], y[:3000]).partial_fit(X[3000:], y[3000:])
    with pytest.raises(LeakError):
        encoder.transform(X[3000:])
    for lazy in (dd.from_pandas(log(2), npartitions=2), pl.from_pandas(log(2)).lazy()):
        with pytest.raises(LeakError):
            TargetEncoder().fit(lazy, "y").transform(lazy)


@pytest.mark.parametrize(
    ("params", "n_rows"),
    [
        ({"cv": None}, N_ROWS),
        ({"smooth": 0}, N_ROWS),
        ({"smooth": 1}, 999),
        ({"columns": ["site"], "smooth": 1}, N_ROWS),
        ({"stats": "count"}, N_ROWS),
    ],
)
def test_it_allows_them_where_that_is_meant_or_harmless(params, n_rows):
    rows = log(2)[:n_rows]
    assert len(TargetEncoder(**params).fit(rows, "y").transform(rows)) == n_rows


def test_the_same_keys_on_another_day_are_new_rows():
    encoder = TargetEncoder(["user"]).fit(log(2).assign(day=1), "y")
    assert len(encoder.transform(log(2).assign(day=2))) == N_ROWS
