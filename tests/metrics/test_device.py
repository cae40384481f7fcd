import pickle
import sys

import numpy as np
import pytest
from sklearn import metrics as reference

from gpu_mte import metrics
from gpu_mte.arrays import is_cupy
from gpu_mte.errors import MemoryLimitError
from tests.doubles import recording
from tests.metrics.parity import FUNCTIONS, assert_same, noisy_labels, placed, usual_options

pytestmark = pytest.mark.parametrize("backend", ["cupy", "cudf"], indirect=True)

TRUE, PREDICTED = noisy_labels(20_000, 10)


@pytest.mark.parametrize("scale", [1, -(10**10), 1.0])
def test_no_rows_reach_the_host(backend, scale):
    rows = [placed(labels * scale, backend) for labels in (TRUE, PREDICTED)]
    weights = placed(np.arange(len(TRUE)) % 3, backend)
    with recording() as ledger:
        for name in FUNCTIONS:
            getattr(metrics, name)(*rows, sample_weight=weights, **usual_options(name))
        metrics.ConfusionMatrix().update(*rows)
        metrics.compare_predictions(*rows, rows[0], n_resamples=20)
    assert max(ledger.copies) <= 100


def test_small_integers_take_one_count_and_few_waits(backend):
    rows = placed(TRUE, backend), placed(PREDICTED, backend)
    with recording() as ledger:
        metrics.f1_score(*rows, average="macro")
    assert ledger.calls.count("cupy_bincount_kernel" if backend == "cudf" else "confusion") == 1
    assert ledger.synchronisations <= 4


def test_indicators_and_scores_stay_on_the_device(backend):
    true, predicted = (placed(np.eye(10)[labels], backend) for labels in (TRUE, PREDICTED))
    with recording() as ledger:
        score = metrics.f1_score(true, predicted, average="samples")
        assert is_cupy(metrics.multilabel_confusion_matrix(true, predicted, samplewise=True))
        matrix = metrics.ConfusionMatrix(range(10)).update(placed(TRUE, backend), predicted)
    assert not ledger.is_kept or max(ledger.copies) <= 100
    assert score == pytest.approx(matrix.accuracy()) == np.mean(TRUE == PREDICTED)


@pytest.mark.parametrize("on_device", [True, False])
def test_arrays_come_back_where_the_labels_are(backend, on_device):
    rows = [placed(labels, backend) if on_device else labels for labels in (TRUE, PREDICTED)]
    matrix = metrics.ConfusionMatrix(backend=backend).update(*rows)
    arrays = [
        metrics.confusion_matrix(*rows, backend=backend),
        metrics.multilabel_confusion_matrix(*rows, backend=backend),
        *metrics.precision_recall_fscore_support(*rows, backend=backend),
        matrix.to_array(),
        matrix.f1(None),
        matrix.macro_gap(),
        *matrix.interval("f1", None),
    ]
    assert {is_cupy(array) for array in arrays} == {on_device}
    assert b"cupy.ndarray" not in pickle.dumps(matrix)
    assert isinstance(pickle.loads(pickle.dumps(matrix)).to_array(), np.ndarray)


def test_mixed_places_and_device_options(backend):
    labels = np.array([3, 1, 2])
    ours = metrics.confusion_matrix(TRUE, placed(PREDICTED, backend), labels=placed(labels, backend))
    assert_same(ours, reference.confusion_matrix(TRUE, PREDICTED, labels=labels))
    on_host = metrics.confusion_matrix(placed(TRUE, backend), placed(PREDICTED, backend), backend="numpy")
    assert is_cupy(on_host)
    assert_same(on_host, reference.confusion_matrix(TRUE, PREDICTED))


def test_cudf_categoricals_and_frames(backend):
    if backend != "cudf":
        pytest.skip("needs cuDF")
    cudf, names = sys.modules["cudf"], np.array(list("jihgfedcba"), dtype=object)
    true, predicted = cudf.Series(names[TRUE]).astype("category"), cudf.DataFrame({"y": names[PREDICTED]})
    assert_same(metrics.confusion_matrix(true, predicted), reference.confusion_matrix(names[TRUE], names[PREDICTED]))
    flags = [cudf.DataFrame({"low": labels < 5, "odd": labels % 2}) for labels in (TRUE, PREDICTED)]
    assert metrics.accuracy_score(*flags) == np.mean(((TRUE < 5) == (PREDICTED < 5)) & (TRUE % 2 == PREDICTED % 2))


def test_running_out_of_device_memory_gives_the_remedy(backend):
    rows = placed(TRUE, backend), placed(PREDICTED, backend)
    with recording(largest_allocation=1000), pytest.raises(MemoryLimitError, match=r"GPU memory.*batches"):
        metrics.accuracy_score(*rows)


def test_a_stream_of_small_integers_is_added_up_on_the_device(backend):
    rows = placed(TRUE, backend), placed(PREDICTED, backend)
    matrix = metrics.ConfusionMatrix().update(*rows)
    with recording() as ledger:
        matrix.update(*rows)
    assert not ledger.is_kept or max(ledger.copies) <= 2
    assert_same(matrix.update(TRUE, PREDICTED).to_array(), 3 * reference.confusion_matrix(TRUE, PREDICTED))
