"""The scores and curves of probabilities, against scikit-learn's on generated input."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from gpu_mte import metrics
from gpu_mte.backends import Backend
from gpu_mte.metrics.probabilities import inputs
from tests.metrics.parity import (
    IS_OLD_SKLEARN,
    OF_PROBABILITIES,
    assert_same,
    noisy_scores,
    outcome,
    placed,
    reference_function,
)

pytestmark = pytest.mark.skipif(IS_OLD_SKLEARN, reason="the results are those of scikit-learn 1.9")

# But for reading labels and sorting many rows, `numba` runs the code of `numpy`, and `cudf` that of `cupy`.
EACH_BACKEND = pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
AVERAGES = ["macro", "weighted", "micro", "samples", None]


def check(name, true, score, backend, **options):
    if (name, backend) == ("roc_curve", "cupy") and np.all(options.get("sample_weight") == 0.1):
        options["drop_intermediate"] = False  # Which of such points are in line depends on the order of the additions.
    expected, their_warnings = outcome(reference_function(name), true, score, **options)
    if isinstance(expected, ValueError) and "At least 2 points" in str(expected):
        return  # Its partial area breaks down where a class has no weight. Ours is NaN, as the whole area is.
    rows = placed(true, backend), placed(score, backend)
    found, our_warnings = outcome(getattr(metrics, name), *rows, backend=backend, **options)
    if isinstance(expected, ValueError):
        assert isinstance(found, ValueError), expected
        return
    if isinstance(found, ValueError):
        raise found
    assert_same(found, expected)
    assert bool(our_warnings) == bool(their_warnings)


@st.composite
def samples(draw, n_classes=(2, 2)):
    """Few rows, so that ties, absent classes and weightless classes are common."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_rows, width = draw(st.sampled_from([1, 2, 3, 6, 20, 60])), draw(st.integers(*n_classes))
    counts = rng.integers(0, draw(st.sampled_from([2, 5, 10**9])), (n_rows, width)).astype(float)
    counts[counts.sum(axis=1) == 0] = 1
    weights = draw(st.sampled_from([None, rng.integers(0, 3, n_rows), rng.random(n_rows), np.full(n_rows, 0.1)]))
    if weights is not None and not weights.any():
        weights = None
    return rng.integers(0, width, n_rows), counts / counts.sum(axis=1, keepdims=True), weights


@pytest.mark.parametrize("name", OF_PROBABILITIES)
def test_signatures(name):
    ours, expected = (
        inspect.signature(f).parameters.values() for f in (getattr(metrics, name), reference_function(name))
    )
    described = [[(each.name, each.kind, each.default) for each in side] for side in (ours, expected)]
    assert described[0] == [*described[1], ("backend", inspect.Parameter.KEYWORD_ONLY, "auto")]


@EACH_BACKEND
@given(
    sample=samples(), names=st.sampled_from([[0, 1], [-1, 1], [False, True], [2.0, 7.0], ["no", "yes"]]), data=st.data()
)
def test_two_classes(backend, sample, names, data):
    codes, proba, weights = sample
    true, chance, weighted = np.array(names)[codes], proba[:, 1], {"sample_weight": weights}
    score = data.draw(st.sampled_from([chance, 9 * chance - 4, (chance * 7).astype(int) - 3, chance.astype("float32")]))
    positive = {"pos_label": data.draw(st.sampled_from(names))}
    if len(set(codes)) == 2 or names[0] != "no":
        check(
            "roc_auc_score", true, score, backend, max_fpr=data.draw(st.sampled_from([None, 0.1, 0.5, 1])), **weighted
        )
    check("average_precision_score", true, score, backend, **positive, **weighted)
    for name in ("roc_curve", "precision_recall_curve"):
        check(name, true, score, backend, drop_intermediate=data.draw(st.booleans()), **positive, **weighted)
        check(name, true, score, backend)
    for given_proba in (chance, proba):
        check("log_loss", true, given_proba, backend, normalize=data.draw(st.booleans()), labels=names, **weighted)
        check("log_loss", true, given_proba, backend)
        check("brier_score_loss", true, given_proba, backend, labels=names, **positive, **weighted)
        check("brier_score_loss", true, given_proba, backend, scale_by_half=data.draw(st.booleans()))
    check("top_k_accuracy_score", true, score, backend, k=data.draw(st.integers(1, 2)), labels=names, **weighted)
    for strategy in ("uniform", "quantile"):
        check(
            "calibration_curve",
            true,
            chance,
            backend,
            n_bins=data.draw(st.integers(1, 12)),
            strategy=strategy,
            **positive,
        )


@EACH_BACKEND
@given(sample=samples((3, 5)), is_text=st.booleans(), is_listed=st.booleans(), average=st.sampled_from(AVERAGES))
def test_several_classes(backend, sample, is_text, is_listed, average):
    codes, proba, weights = sample
    names = np.array(list("abcde") if is_text else [-7, 0, 3, 10**12, 10**13])[: proba.shape[1]]
    true, options = names[codes], {"sample_weight": weights, "labels": names if is_listed else None}
    check("roc_auc_score", true, proba, backend, multi_class="ovr", average=average, **options)
    if average is not None and len(set(codes)) > 1:
        check("roc_auc_score", true, proba, backend, multi_class="ovo", average=average, labels=options["labels"])
    check("average_precision_score", true, proba, backend, average=average, sample_weight=weights)
    check("log_loss", true, proba, backend, **options)
    check("brier_score_loss", true, proba, backend, **options)
    for k in (1, 2, 3):
        check("top_k_accuracy_score", true, proba, backend, k=k, normalize=k < 3, **options)
    check("roc_curve", true, proba[:, 0], backend, pos_label=true[0].item(), sample_weight=weights)


@EACH_BACKEND
def test_a_weighted_curve_never_turns_back(backend):
    rng = np.random.default_rng(0)
    true, score, weights = (placed(part, backend) for part in (rng.integers(2, size=3000), *rng.random((2, 3000))))
    fpr, tpr, _ = metrics.roc_curve(true, score, sample_weight=weights)
    assert (fpr[1:] >= fpr[:-1]).all()
    assert (tpr[1:] >= tpr[:-1]).all()


@EACH_BACKEND
@given(sample=samples((2, 5)), average=st.sampled_from(AVERAGES), max_fpr=st.sampled_from([None, 0.3]))
def test_indicator_matrices(backend, sample, average, max_fpr):
    codes, proba, weights = sample
    true = (np.random.default_rng(codes).random(proba.shape) < 0.5).astype(int)
    options = {"average": average, "sample_weight": weights}
    if true.any():
        check("roc_auc_score", true, proba, backend, max_fpr=max_fpr, **options)
        check("average_precision_score", true, proba - 0.3, backend, **options)
    for name in ("log_loss", "brier_score_loss"):
        check(name, np.eye(proba.shape[1], dtype=int)[codes], proba, backend, sample_weight=weights)


EXTREMES = {
    "both zeros": [0.0, -0.0, 1.0, -1.0],
    "neighbours": [1.0, np.nextafter(1, 2), np.nextafter(1, 0), -1.0, np.nextafter(-1, 0)],
    "subnormal": [0.0, 5e-324, 1e-323, -5e-324, 1.5],
    "too far apart to scale": [8e307, -8e307, 5e-324, 1e-323, 1e-300, 0.0],
    "float32 far apart": np.array([1e38, 1e-30, 2e-30, 0, -1], dtype="float32"),
    "float16": np.array([0.1, 0.1001, 60000, -2], dtype="float16"),
    "integers past 2**53": [2**60, 2**60 + 1, 2**60 + 2, -5],
    "big-endian": np.array([0.3, 0.1, -2.5], dtype=">f8"),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("values", EXTREMES.values(), ids=EXTREMES)
def test_scores_tie_only_when_equal(values, weighted):
    rng = np.random.default_rng(0)
    true, score, weights = rng.integers(0, 2, 200), rng.choice(values, 200), rng.random(200) if weighted else None
    pairs = (score[:, None] > score) + 0.5 * (score[:, None] == score)
    each = np.ones(200) if weights is None else weights
    expected = np.average(pairs, weights=np.outer(each * true, each * (1 - true)))
    assert metrics.roc_auc_score(true, score, sample_weight=weights) == pytest.approx(expected, abs=1e-12)
    assert metrics.precision_recall_curve(true, score, sample_weight=weights)[2].tolist() == np.unique(score).tolist()


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_size_of_the_weights_does_not_matter(scale):
    true, proba = noisy_scores(300, 2)
    weights = np.arange(300.0)
    for function in (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss):
        expected = function(true, proba[:, 1], sample_weight=weights)
        assert function(true, proba[:, 1], sample_weight=scale * weights) == pytest.approx(expected)


@pytest.mark.parametrize("decimals", [1, 3, 15])
@pytest.mark.parametrize("weighted", [False, True])
def test_ties_across_blocks_and_threads(monkeypatch, decimals, weighted):
    monkeypatch.setattr(inputs, "_BLOCK_VALUES", 800)
    monkeypatch.setattr(inputs, "select_backend", lambda *arguments, **options: Backend(3))
    true, proba = noisy_scores(3000, 3)
    options = {"sample_weight": np.arange(3000) % 3 if weighted else None}
    for name in ("roc_auc_score", "average_precision_score", "roc_curve", "precision_recall_curve", "log_loss"):
        check(name, true == 1, proba[:, 1].round(decimals), "auto", **options)
    check("roc_auc_score", true, proba, "auto", multi_class="ovr", **options)
    check("average_precision_score", true[:80], proba[:80].round(decimals), "auto", average="samples")
    check("top_k_accuracy_score", true, proba.round(decimals), "auto", **options)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_a_certain_miss_costs_what_the_type_allows(dtype):
    eps = np.finfo("float64" if dtype == "int64" else dtype).eps
    assert metrics.log_loss([0, 1], np.array([1, 0], dtype=dtype)) == pytest.approx(-np.log(float(eps)))


def test_scorers():
    X, y = load_iris(return_X_y=True)
    ours = reference.make_scorer(metrics.roc_auc_score, response_method="predict_proba", multi_class="ovr")
    found, expected = (cross_val_score(LogisticRegression(), X[:, :2], y, scoring=s) for s in (ours, "roc_auc_ovr"))
    np.testing.assert_allclose(found, expected)


def test_log_loss_takes_the_name_that_older_scikit_learn_has():
    with pytest.warns(FutureWarning, match="y_proba"):
        assert metrics.log_loss([0, 1], y_pred=[0.2, 0.5]) == pytest.approx(-np.log(0.8 * 0.5) / 2)
