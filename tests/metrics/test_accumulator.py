import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from gpu_mte.arrays import to_host
from gpu_mte.errors import MemoryLimitError
from gpu_mte.metrics import ConfusionMatrix, counts
from tests.metrics.parity import assert_same, noisy_labels, placed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@given(
    n_classes=st.sampled_from([2, 9, 140, 900]),
    spell=st.sampled_from([np.asarray, lambda x: 5 - x * 10**10, lambda x: x.astype(str).astype(object)]),
    cuts=st.lists(st.integers(0, 400), max_size=5).map(sorted),
    weights=st.sampled_from([None, np.arange(400) % 3, np.arange(400) % 5 / 4]),
    is_listed=st.booleans(),
)
def test_any_split_equals_one_call(backend, n_classes, spell, cuts, weights, is_listed):
    true, predicted = map(spell, np.sort(noisy_labels(400, n_classes), axis=1))  # Labels appear late.
    labels = spell(np.arange(n_classes, -1, -2)) if is_listed else None
    streamed, parts = ConfusionMatrix(labels, backend=backend), []
    for rows in np.split(np.arange(400), cuts):
        batch = true[rows], predicted[rows], None if weights is None else weights[rows]
        streamed.update(*batch)
        parts.append(ConfusionMatrix(labels, backend=backend).update(*batch))

    options = {"labels": labels, "sample_weight": weights}
    expected = reference.confusion_matrix(true, predicted, **options)
    for matrix in (streamed, pickle.loads(pickle.dumps(sum(reversed(parts))))):
        assert matrix.labels.tolist() == (labels if is_listed else np.union1d(true, predicted)).tolist()
        np.testing.assert_array_equal(matrix.to_array(), expected, strict=True)
        np.testing.assert_array_equal(matrix.to_sparse().toarray(), expected)
    assert_same(streamed.f1("weighted"), reference.f1_score(true, predicted, average="weighted", **options))


@pytest.mark.parametrize("labels", [None, [3, 1, 8]])
def test_scores_are_those_of_the_functions(labels):
    true, predicted = noisy_labels(300, 5)
    matrix = ConfusionMatrix(labels).update(true, predicted)
    for name in ("precision", "recall", "f1"):
        for average in (None, "micro", "macro", "weighted"):
            expected = getattr(reference, f"{name}_score")(true, predicted, average=average, labels=labels)
            assert_same(getattr(matrix, name)(average=average), expected)
    assert_same(matrix.accuracy(), reference.accuracy_score(true, predicted))
    assert matrix.report() == reference.classification_report(true, predicted, labels=labels)


def test_long_batches_of_many_classes_are_sorted_in_blocks(monkeypatch):
    monkeypatch.setattr(counts, "_SORTED_ROWS", 300)
    true, predicted = noisy_labels(1000, 700)
    assert_same(ConfusionMatrix().update(true, predicted).to_array(), reference.confusion_matrix(true, predicted))


def test_scores_as_predictions(backend):
    scores = np.array([[0.1, 0.7, 0.2], [0.5, 0.5, 0.0], [-np.inf, -3, -2]])
    named = ConfusionMatrix(["z", "x", "y"], backend=backend).update(["x", "x", "y"], placed(scores, backend))
    assert named.to_array().tolist() == [[0, 0, 0], [1, 1, 0], [0, 0, 1]]
    numbered = ConfusionMatrix(backend=backend).update([1, 0, 1], pd.DataFrame(scores))
    assert numbered.to_array().tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("labels", "batch", "message"),
    [
        (None, (["a"], ["a"]), "Mix of label input types"),
        ([0, 1], (["a"], ["a"]), "Mix of label input types"),
        (None, ([5, 6], [5]), "inconsistent"),
        (None, ([5, 6], [5, None]), "missing"),
        (None, ([5, 6], [5, 6], [1, -1]), "negative"),
        (None, (np.eye(2), np.eye(2)), "multilabel"),
        (None, ([1, 2], np.eye(2)), r"ConfusionMatrix\(labels="),
        (None, (["a", "b"], np.eye(2)), r"ConfusionMatrix\(labels="),
        (None, ([0], [[np.nan, 1.0]]), "missing"),
        (None, ([0], np.array([[np.nan, 1.0]])), "NaN"),
        ([0, 1], ([0], [[0.1, 0.2, 0.7]]), "3 columns of scores for 2 labels"),
    ],
)
def test_a_bad_batch_changes_nothing(backend, labels, batch, message):
    matrix = ConfusionMatrix(labels, backend=backend).update([0, 1, 1], [0, 1, 0])
    with pytest.raises(ValueError, match=message):
        matrix.update(*batch)
    assert (matrix.labels.tolist(), matrix.to_array().tolist()) == ([0, 1], [[1, 0], [1, 1]])


def test_nothing_is_shared_with_the_caller():
    labels = np.array([0, 1])
    matrix = ConfusionMatrix(labels).update([0, 1], [0, 1])
    for array in (labels, matrix.labels, matrix.to_array(), matrix.to_sparse().data):
        array += 7
    for other in (matrix + matrix, sum([matrix]), copy.copy(matrix)):
        other.update([0], [1])
    assert (matrix.labels.tolist(), matrix.to_array().tolist()) == ([0, 1], [[1, 0], [0, 1]])


def test_conflicting_labels_cannot_be_added():
    with pytest.raises(ValueError, match="different labels"):
        ConfusionMatrix([0, 1]) + ConfusionMatrix([1, 0])
    with pytest.raises(ValueError, match="Mix of label input types"):
        ConfusionMatrix([0, 1]) + ConfusionMatrix().update(["a"], ["a"])


def test_without_rows_there_is_a_matrix_but_no_score():
    assert ConfusionMatrix().update([], []).to_array().shape == (0, 0)
    assert ConfusionMatrix(["a", "b"]).to_array().tolist() == [[0, 0], [0, 0]]
    assert repr(ConfusionMatrix(["a", "b"])) == "<ConfusionMatrix of 2 classes and 0 rows>"
    for method in ("accuracy", "f1", "report", "interval", "macro_gap", "plot"):
        with pytest.raises(ValueError, match="empty"):
            getattr(ConfusionMatrix(["a"]), method)()
    with pytest.raises(ValueError, match="zero for every row"):
        ConfusionMatrix().update([0], [0], [0]).accuracy()


def test_many_classes_take_memory_in_proportion():
    true, predicted = noisy_labels(200_000, 100_000)
    tracemalloc.start()
    matrix = ConfusionMatrix(backend="numpy")
    for rows in np.array_split(np.arange(len(true)), 7):
        matrix.update(true[rows], predicted[rows])
    f1 = matrix.f1()
    with pytest.raises(MemoryLimitError, match="to_sparse"):
        matrix.to_array()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert_same(f1, reference.f1_score(true, predicted, average="macro"))
    assert matrix.to_sparse().nnz == len(set(zip(true, predicted, strict=True)))


def test_threads_may_update_one_matrix():
    true, predicted = noisy_labels(20_000, 300)
    matrix = ConfusionMatrix()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(matrix.update, np.split(true, 100), np.split(predicted, 100)))
    assert_same(matrix.to_array(), reference.confusion_matrix(true, predicted))


@pytest.mark.parametrize("labels", [None, [9, 5, 4, 3, 2, 1, 0]])
def test_macro_gap_splits_accuracy_less_macro_f1(backend, labels):
    true, predicted = noisy_labels(500, 6)
    matrix = ConfusionMatrix(labels, backend=backend).update(true, predicted)
    f1 = reference.f1_score(true, predicted, average=None, labels=labels)
    shares = np.array([(np.sum(true == label) + np.sum(predicted == label)) / 1000 for label in matrix.labels])
    assert_same(matrix.macro_gap(), (f1 - f1.mean()) * (shares - 1 / len(f1)))
    assert to_host(matrix.macro_gap()).sum() == pytest.approx(np.mean(true == predicted) - f1.mean())


def test_macro_gap_needs_every_class():
    with pytest.raises(ValueError, match="outside labels"):
        ConfusionMatrix([0, 1]).update([0, 1], [0, 2]).macro_gap()


def test_batches_of_every_sort_in_one_stream(backend):
    batches = [
        ([0, 1], [1, 1]),
        ([1, 0, 40], [1, 0, 0]),  # Outgrows the open table after two rows.
        ([1, 1, -3], [0, 1, 2]),  # Fits no table, again after two rows.
        ([0, 2], [2, 2], [2, 3]),
        ([1, 40], [1, 1]),
        ([True], [False]),
        ([2.0], [7.0]),
        ([0], [0]),
    ]
    matrix, true, predicted, weights = ConfusionMatrix(backend=backend), [], [], []
    for batch in batches:
        matrix.update(*(placed(np.array(column), backend) for column in batch))
        true, predicted = true + batch[0], predicted + batch[1]
        weights += batch[2] if len(batch) > 2 else [1] * len(batch[0])
    assert_same(matrix.f1(None), reference.f1_score(true, predicted, sample_weight=weights, average=None))
    assert_same(matrix.to_array(), reference.confusion_matrix(true, predicted, sample_weight=weights))


@pytest.mark.parametrize("matrix", [ConfusionMatrix(["a"]), ConfusionMatrix().update(["a"], ["a"])])
def test_integers_cannot_join_text(matrix):
    with pytest.raises(ValueError, match="Mix of label input types"):
        matrix.update([0], [0])
    assert matrix.labels.tolist() == ["a"]


@pytest.mark.parametrize("late_label", [299, 600, -1])
def test_a_stream_into_a_matrix_too_large_for_the_cache(backend, late_label):
    true, predicted = np.random.default_rng(0).integers(0, 300, (2, 3, 20_000))
    predicted[2, -1] = late_label
    matrix = ConfusionMatrix(backend=backend)
    for batch in zip(true, predicted, strict=True):
        matrix.update(*batch)
    assert np.array_equal(matrix.to_array(), reference.confusion_matrix(true.ravel(), predicted.ravel()))
