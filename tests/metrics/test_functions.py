import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import coo_array, csr_matrix
from sklearn import metrics as reference
from sklearn.datasets import load_iris
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier

from gpu_mte import metrics
from tests.metrics.parity import (
    BY_CLASS,
    FUNCTIONS,
    IS_OLD_SKLEARN,
    assert_same,
    check,
    noisy_labels,
    usual_options,
)

ALPHABETS = [
    np.array([0, 1]),
    np.array([0, 1, 2, 3, 4]),
    np.array([1, 31, 32, 127, 128, 700], dtype=np.int32),
    np.array([-1, 1, -128, 127], dtype=np.int8),
    np.array([10**12, -5, 3, 2**62]),
    np.array([0.0, 2.0, -7.0, 1.0]),
    np.array([False, True]),
    np.array(["b", "a", "é", "", "a long name for a class"], dtype=object),
]


def draw_options(draw, name, labels, n_rows):
    """Any value of each of the function's options. Eighths add up exactly, so reports match to the letter."""
    weights = st.lists(st.integers(0, 16), min_size=n_rows, max_size=n_rows).filter(any).map(np.array)
    choices = {
        "labels": st.none() | st.lists(st.sampled_from(labels), min_size=1, unique=True),
        "sample_weight": st.none() | weights | weights.map(lambda whole: whole / 8),
        "average": [None, "binary", "micro", "macro", "weighted", "samples"],
        "zero_division": ["warn", 0, 1] + [np.nan] * (name != "jaccard_score"),
        "pos_label": st.just(1) | st.sampled_from(labels) if not isinstance(labels[0], str) else labels,
        "beta": [1, 0.5, 2, 0, np.inf],
        "normalize": [True, False] if name == "accuracy_score" else [None, "true", "pred", "all"],
        "weights": [None, "linear", "quadratic"],
        "digits": [2, 5],
        **{flag: [False, True] for flag in ("adjusted", "samplewise", "output_dict")},
    }
    return {
        option: draw(st.sampled_from(values) if isinstance(values, list) else values, label=option)
        for option, values in choices.items()
        if option in inspect.signature(getattr(reference, name)).parameters
    }


@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_labels_match_scikit_learn(backend, name, data):
    alphabet = data.draw(st.sampled_from(ALPHABETS))
    n_rows = data.draw(st.integers(1, 12))
    picks = arrays(np.int64, (2, n_rows), elements=st.integers(0, len(alphabet) - 1), fill=st.nothing())
    true, predicted = alphabet[data.draw(picks)]
    options = draw_options(data.draw, name, alphabet.tolist(), n_rows)
    check(name, true, predicted, backend, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
@given(data=st.data())
def test_indicators_match_scikit_learn(backend, name, data):
    n_rows, n_labels = data.draw(st.integers(1, 6)), data.draw(st.integers(2, 4))
    flags = data.draw(arrays(bool, (2, n_rows, n_labels), fill=st.nothing()))
    true, predicted = flags.astype(data.draw(st.sampled_from(["int8", "int64", "float64"])))
    if data.draw(st.booleans()):
        true, predicted = csr_matrix(true), coo_array(predicted)
    options = draw_options(data.draw, name, list(range(n_labels + 1)), n_rows)
    if name == "classification_report" and options["sample_weight"] is not None:
        chosen = np.isin(range(n_labels), options["labels"] or range(n_labels))
        # With no label at all, scikit-learn's empty bincount prints a support of 0 where it otherwise prints 0.0.
        options["output_dict"] |= not flags[..., chosen].any()
    check(name, true, predicted, backend, **options)


@pytest.mark.parametrize("zero_division", ["warn", np.nan])
def test_a_multilabel_row_of_no_weight_is_undefined(backend, zero_division):
    true, predicted = np.array([[[0, 1], [0, 0]], [[0, 1], [0, 1]]])
    options = {"average": "samples", "sample_weight": np.array([0, 1]), "zero_division": zero_division}
    check("precision_recall_fscore_support", true, predicted, backend, **options)


@pytest.mark.parametrize("n_classes", [20, 150, 1200])
def test_more_classes_match_scikit_learn(backend, n_classes):
    true, predicted = noisy_labels(3000, n_classes)
    weights = np.random.default_rng(1).random(3000).round(1)
    listed = np.random.default_rng(2).permutation(n_classes + 5)[: n_classes * 3 // 4]
    for name in FUNCTIONS:
        check(name, true, predicted, backend, sample_weight=weights, **usual_options(name))
    for normalize in (None, "true", "pred", "all"):
        check("confusion_matrix", true, predicted, backend, labels=listed, normalize=normalize)
    for distance in ("linear", "quadratic"):
        check("cohen_kappa_score", true, predicted, backend, labels=listed, weights=distance)


@pytest.mark.skipif(IS_OLD_SKLEARN, reason="the signatures follow the newest scikit-learn")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures_are_scikit_learns_plus_backend(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, repr(parameter.default)) for parameter in listed]

    # From 1.10, "warn" stands for average=None while scikit-learn announces a change of that default.
    expected = [
        (n, kind, "None" if (n, default) == ("average", "'warn'") else default)
        for n, kind, default in parameters(reference)
    ]
    assert parameters(metrics) == [*expected, ("backend", inspect.Parameter.KEYWORD_ONLY, "'auto'")]


def test_absent_classes(backend):
    rows = [0, 0, 1, 1], [0, 1, 1, 1]
    assert metrics.f1_score(*rows, average="macro", backend=backend) == pytest.approx(11 / 15)
    with pytest.warns(UndefinedMetricWarning) as caught:
        assert metrics.f1_score(*rows, average="macro", labels=range(4), backend=backend) == pytest.approx(11 / 30)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("true", "predicted", "options", "expected"),
    [
        ([0, 0, 1, 1], [0, 2, 1, 1], {}, 5 / 9),
        ([0, 0, 1, 1], [0, 2, 1, 1], {"labels": [0, 1]}, 5 / 6),
        ([0, 1, 2], [1, 2, 0], {"zero_division": 1}, 0),
        ([-5, 10**12, 10**12], [-5, 10**12, -5], {}, 2 / 3),
    ],
)
def test_known_macro_f1(backend, true, predicted, options, expected):
    assert metrics.f1_score(true, predicted, average="macro", backend=backend, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("true", "predicted", "labels", "expected"),
    [
        (np.uint8([19, 3]), np.uint8([19, 3]), range(20), np.diag(np.isin(range(20), [3, 19])).astype(int)),
        ([-5, 10**12, 10**12], [-5, 10**12, -5], None, [[1, 0], [1, 1]]),
        ([2, 2], [2, 2], range(3), np.diag([0, 0, 2])),
        ([0.0, 2.0, 2.0], [0, 2, 0], None, [[1, 0], [1, 1]]),
        ([2**53, 2**53 + 1, 2**53 + 1], [2.0**53] * 3, None, [[1, 0], [2, 0]]),
        (np.uint64([2**64 - 1, 1]), [-1, 1], None, [[0, 0, 0], [0, 1, 0], [1, 0, 0]]),
        ([True, False], [1, 2], None, [[0, 0, 1], [0, 1, 0], [0, 0, 0]]),
    ],
)
def test_known_matrices(backend, true, predicted, labels, expected):
    assert (
        metrics.confusion_matrix(true, predicted, labels=labels, backend=backend).tolist()
        == np.array(expected).tolist()
    )


def test_report_text_with_names_and_mixed_number_types():
    check("classification_report", [0.0, 2.0, 2.0], [0, 2, 0], "auto")
    check("classification_report", [0, 1, 2], [0, 1, 1], "auto", target_names=["x", "y" * 30, "z"])
    check("classification_report", [0, 1, 2], [0, 1, 1], "auto", target_names=["x"])
    check("classification_report", [0, 1, 2], [0, 1, 1], "auto", target_names=["x"], labels=[1, 0])


def test_repeated_labels_count_twice_in_scores():
    check("recall_score", [0, 1, 2, 2], [0, 1, 1, 2], "auto", labels=[2, 2, 0], average="macro")


def test_large_weights_do_not_overflow():
    true, predicted = noisy_labels(100, 3)
    for name in ("matthews_corrcoef", "cohen_kappa_score"):
        ours = getattr(metrics, name)(true, predicted, sample_weight=np.full(100, 10**15))
        assert_same(ours, getattr(reference, name)(true, predicted))


def test_constant_predictions_have_no_correlation_despite_rounding():
    weights = np.random.default_rng(0).random(1000)
    assert metrics.matthews_corrcoef(np.arange(1000) % 37, np.zeros(1000), sample_weight=weights) == 0


@pytest.mark.parametrize("name", [*BY_CLASS[:-1], "accuracy_score", "matthews_corrcoef", "cohen_kappa_score"])
def test_scorers_in_cross_validation(name):
    X, y = load_iris(return_X_y=True)
    model = DecisionTreeClassifier(max_depth=2, random_state=0)
    ours, theirs = (
        cross_val_score(
            model,
            X,
            np.array(["a", "b", "c"])[y],
            scoring=reference.make_scorer(
                getattr(module, name),
                **usual_options(name),
                **({"pos_label": None} if name in BY_CLASS else {}),
            ),
            error_score="raise",
        )
        for module in (metrics, reference)
    )
    assert_same(ours, theirs)
