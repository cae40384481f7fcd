import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

from gpu_mte import metrics
from gpu_mte.data import partitions
from tests.metrics.parity import FUNCTIONS, assert_same, noisy_labels, usual_options

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRUE, PREDICTED = np.sort(noisy_labels(600, 8), axis=1)
WEIGHTS = np.where(np.arange(600) < 100, 0, np.arange(600) % 4 / 2)
FRAME = pd.DataFrame({"true": TRUE, "predicted": PREDICTED, "weight": WEIGHTS})


@pytest.fixture(autouse=True)
def _threaded():
    with dask.config.set(scheduler="threads"):
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
def test_series_with_empty_and_weightless_partitions(name):
    frame = dd.from_pandas(FRAME.astype({"true": str, "predicted": str}), npartitions=12)
    frame = frame[frame["true"] != "3"]
    rows = frame.compute()
    ours, theirs = (
        getattr(module, name)(data["true"], data["predicted"], sample_weight=data["weight"], **usual_options(name))
        for module, data in (
            (metrics, frame),
            (reference, rows.astype({"true": object, "predicted": object})),
        )
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "predicted",
    [
        lambda: da.from_array(PREDICTED, chunks=((10, 0, 500, 90),)),
        lambda: da.from_array(PREDICTED, chunks=77),
        lambda: dd.from_pandas(FRAME.set_axis(FRAME.index[::-1]), npartitions=7, sort=False)[["predicted"]],
        lambda: dd.from_pandas(FRAME, npartitions=3)["predicted"].values,
        PREDICTED.tolist,
    ],
    ids=["as many chunks", "more chunks", "frame", "unknown chunks", "in memory"],
)
def test_partitions_that_do_not_line_up_pair_by_position(backend, predicted):
    true = dd.from_pandas(FRAME, npartitions=4)["true"]
    assert_same(
        metrics.confusion_matrix(true, predicted(), backend=backend),
        reference.confusion_matrix(TRUE, PREDICTED),
    )


def test_bad_collections_are_named():
    true = da.from_array(TRUE, chunks=300)
    with pytest.raises(ValueError, match="y_true has 600, y_pred has 599"):
        metrics.accuracy_score(true, true[1:])
    with pytest.raises(ValueError, match="empty"):
        metrics.accuracy_score(true[true < 0], true[true < 0])
    with pytest.raises(ValueError, match="missing labels"):
        metrics.accuracy_score(true, da.where(true == 7, np.nan, true))
    with pytest.raises(TypeError, match="Pass a Dask Series or array"):
        metrics.accuracy_score(true, dask.delayed(TRUE))


def test_shared_work_runs_once_so_that_rows_stay_paired():
    seeds = iter(range(100))
    frame = dd.from_pandas(FRAME, npartitions=5).map_partitions(
        lambda part: part.sample(frac=1, random_state=next(seeds)), meta=FRAME.iloc[:0]
    )
    assert metrics.accuracy_score(frame["true"], frame["predicted"]) == np.mean(TRUE == PREDICTED)
    assert next(seeds) == 5


def test_summaries_are_reduced_as_a_tree(monkeypatch):
    merge, widths = partitions._merge, []
    monkeypatch.setattr(partitions, "_merge", lambda add, *parts: widths.append(len(parts)) or merge(add, *parts))
    assert metrics.accuracy_score(da.from_array(TRUE, 20), da.from_array(PREDICTED, 20)) == np.mean(TRUE == PREDICTED)
    assert sorted(widths) == [4, 6, 8, 8, 8]


@pytest.mark.parametrize("name", ["classification_report", "accuracy_score", "multilabel_confusion_matrix"])
def test_indicator_arrays(name):
    true, predicted = np.random.default_rng(0).random((2, 600, 4)) < 0.5
    options = {"sample_weight": WEIGHTS, **usual_options(name)}
    ours = getattr(metrics, name)(da.from_array(true, (250, 3)), da.from_array(predicted, (250, 2)), **options)
    assert_same(ours, getattr(reference, name)(true, predicted, **options))


def test_matrices_and_comparisons():
    true, predicted, other = (da.from_array(labels, 70) for labels in (TRUE, PREDICTED, TRUE[::-1]))
    matrix = metrics.ConfusionMatrix(range(8)).update(true, da.from_array(np.eye(8)[PREDICTED], (70, 5)))
    assert_same(matrix.to_array(), reference.confusion_matrix(TRUE, PREDICTED))
    assert metrics.compare_predictions(true, predicted, other) == metrics.compare_predictions(
        TRUE, PREDICTED, TRUE[::-1]
    )
