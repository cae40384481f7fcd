"""Probabilities in every container, on a device and on Dask, and the messages for bad ones."""

import subprocess
import sys
from decimal import Decimal

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.sparse import csr_array
from sklearn import metrics as reference
from sklearn.exceptions import UndefinedMetricWarning

from gpu_mte import DataWarning, metrics
from gpu_mte.arrays import is_cupy
from gpu_mte.errors import MemoryLimitError
from gpu_mte.metrics.probabilities import inputs
from tests.containers import CONTAINERS
from tests.doubles import recording
from tests.metrics.parity import IS_OLD_SKLEARN, OF_PROBABILITIES, assert_same, noisy_scores, placed, reference_function

pytestmark = pytest.mark.filterwarnings("error")

CODES, PROBA = noisy_scores(300, 3)
NAMES = np.array(["ant", "bee", "cat"], dtype=object)
TRUE = NAMES[CODES]
WEIGHTS = np.where(np.arange(300) < 60, 0, np.arange(300) % 4 / 2)
MULTICLASS = [
    ("roc_auc_score", {"multi_class": "ovr", "average": None}),
    ("roc_auc_score", {"multi_class": "ovr", "average": "micro"}),
    ("roc_auc_score", {"multi_class": "ovo", "average": "weighted"}),
    ("average_precision_score", {"average": "samples"}),
    ("log_loss", {}),
    ("brier_score_loss", {}),
    ("top_k_accuracy_score", {}),
]
ON_GPU = pytest.mark.parametrize("backend", ["cupy", "cudf"], indirect=True)


def binary_options(name):
    return {"k": 1} if name == "top_k_accuracy_score" else {}


def naive_brier_score(true, proba):
    true = np.asarray(true)
    is_class = true if true.ndim == 2 else true[:, None] == np.unique(true)
    return float(((is_class - np.asarray(proba)) ** 2).sum(axis=1).mean())


def multiclass_reference(name):
    """Older releases of scikit-learn have a Brier score for two classes only."""
    return naive_brier_score if IS_OLD_SKLEARN and name == "brier_score_loss" else reference_function(name)


def assert_multiclass(true, proba, plain_true=TRUE, plain_proba=PROBA):
    for name, options in MULTICLASS:
        expected = multiclass_reference(name)(plain_true, plain_proba, **options)
        assert_same(getattr(metrics, name)(true, proba, **options), expected)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container(container):
    assert_multiclass(container({"y": TRUE.tolist()}), container(dict(zip("xyz", PROBA.T.tolist(), strict=True))))
    true, chance = container({"y": (CODES == 1).tolist()}), container({"p": PROBA[:, 1].tolist()})
    for name in OF_PROBABILITIES:
        expected = reference_function(name)(CODES == 1, PROBA[:, 1], **binary_options(name))
        assert_same(getattr(metrics, name)(true, chance, **binary_options(name)), expected)


@pytest.mark.parametrize("column", [list, tuple, pd.Series, pd.Index, pd.array, pd.Categorical, pl.Series, pa.array])
def test_every_column(column):
    found = metrics.roc_auc_score(
        column(["b", "a", "b", "a"]), column([0.8, 0.4, 0.35, 0.1]), sample_weight=column([3, 1, 1, 1])
    )
    assert found == 7 / 8


def test_unusual_numbers_and_labels():
    assert metrics.roc_auc_score([0, 1, 1], [Decimal("0.2"), Decimal("0.1"), Decimal("0.3")]) == 0.5
    assert metrics.roc_auc_score([np.array(0), np.array(1)], [np.array(0.2), np.array(0.3)]) == 1
    assert metrics.roc_auc_score(pd.Series([1, 0], index=[1, 0]), pd.Series([0.9, 0.1])) == 1
    assert metrics.roc_auc_score(pd.Categorical(list("aab"), categories=list("cba")), range(3)) == 1
    assert metrics.roc_auc_score(np.array(["2021", "2020"], dtype="M8[D]"), [True, False]) == 1
    assert metrics.roc_auc_score(csr_array(np.eye(3)[CODES]), PROBA) == metrics.roc_auc_score(np.eye(3)[CODES], PROBA)


def test_float32_frames_keep_their_precision():
    proba = np.float32([[0, 1], [0.3, 0.7]])
    assert metrics.log_loss([0, 1], pd.DataFrame(proba)) == pytest.approx(reference.log_loss([0, 1], proba))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
@pytest.mark.parametrize(
    ("true", "names"),
    [(TRUE, NAMES), (TRUE, "p_" + NAMES), (CODES, ["0", "1", "2"]), (CODES * 5.0, ["y_0.0", "y_5.0", "y_10.0"])],
)
def test_named_columns_may_come_in_any_order(frame, true, names):
    tied = np.where(np.arange(300)[:, None] % 2, PROBA, 1 / 3)
    assert_multiclass(true, frame({names[k]: tied[:, k] for k in (2, 0, 1)}), plain_proba=tied)


def test_names_tell_absent_classes_and_the_positive_one():
    frame, kept = pd.DataFrame(PROBA, columns=NAMES).iloc[:, ::-1], CODES != 1
    assert metrics.log_loss(TRUE[kept], frame[kept]) == pytest.approx(
        reference.log_loss(TRUE[kept], PROBA[kept], labels=NAMES)
    )
    with pytest.warns(UndefinedMetricWarning, match=r"the class \['bee'\]"):
        areas = metrics.roc_auc_score(
            TRUE[kept], frame[kept], multi_class="ovr", average=None, labels=["bee", "cat", "ant"]
        )
    np.testing.assert_allclose(
        areas, [np.nan, *(reference.roc_auc_score(CODES[kept] == k, PROBA[kept, k]) for k in (2, 0))]
    )
    assert_same(metrics.roc_curve(TRUE, frame, pos_label="ant"), reference.roc_curve(CODES == 0, PROBA[:, 0]))
    assert metrics.roc_auc_score([False, True], pl.DataFrame({"true": [0.1, 0.8], "false": [0.9, 0.2]})) == 1


def test_indicator_frames_are_matched_by_name():
    true, frame = pd.get_dummies(TRUE), pd.DataFrame(PROBA, columns=NAMES).iloc[:, [1, 2, 0]]
    for name, options in MULTICLASS[:-1]:
        expected = multiclass_reference(name)(true.to_numpy(int), PROBA, **options)
        assert_same(getattr(metrics, name)(true, frame, **options), expected)


def test_default_column_numbers_are_no_names():
    for frame in (pd.DataFrame(PROBA), pl.DataFrame(PROBA)):
        assert_multiclass(CODES + 1, frame)
        with pytest.raises(ValueError, match="Number of classes in y_true"):
            metrics.log_loss(CODES.clip(0, 1) + 1, frame)


@pytest.mark.parametrize("spelling", [str.upper, "P({})".format, "{}_proba".format])
def test_names_that_are_nearly_the_classes_warn_if_out_of_order(spelling):
    frame = pd.DataFrame(PROBA, columns=list(map(spelling, NAMES)))
    assert_multiclass(TRUE, frame)
    with pytest.warns(DataWarning, match=r"read in the order \['ant', 'bee', 'cat'\]"):
        assert metrics.log_loss(TRUE, frame.iloc[:, ::-1]) == pytest.approx(reference.log_loss(TRUE, PROBA[:, ::-1]))


def test_an_id_left_among_the_scores_is_not_ranked_in_silence():
    frame = pd.DataFrame(PROBA, columns=NAMES)
    with pytest.warns(DataWarning, match=r"columns \['id'\] of y_score are ranked as classes"):
        metrics.top_k_accuracy_score(TRUE, frame.assign(id=range(300)))
    logits = np.log(frame).assign(dog=-99)
    assert metrics.top_k_accuracy_score(TRUE, logits, labels=logits.columns) == reference.top_k_accuracy_score(
        TRUE, PROBA
    )


@pytest.mark.parametrize("scores", [None, 0.5])
def test_scores_that_are_no_column_are_named(scores):
    with pytest.raises(TypeError, match="y_proba must hold a score for each row"):
        metrics.log_loss(TRUE, scores)


def changed(value):
    proba = PROBA.copy()
    proba[5, 1] = value
    return proba


@pytest.mark.parametrize(("name", "options"), [*MULTICLASS, ("tune_decisions", {})])
@pytest.mark.parametrize(
    ("true", "proba", "message"),
    [
        (TRUE, changed(np.nan), "missing scores in 1 rows"),
        (TRUE, pd.DataFrame(changed(np.nan)).astype("Float64"), "missing scores in 1 rows"),
        (TRUE, np.ma.masked_invalid(changed(np.nan)), "missing scores in 1 rows"),
        (TRUE, changed(-np.inf), "infinity"),
        (TRUE, np.full((300, 4), 0.25), r"columns in '\w+', 4: y_true has 3, \['ant', 'bee', 'cat'\]"),
        (TRUE, PROBA[:, 0], "whole result of predict_proba|column of probabilities for each"),
        (TRUE, PROBA[1:], r"inconsistent numbers of samples: \[300, 299\]"),
        (TRUE, TRUE, "must hold numbers"),
        (TRUE, [PROBA, PROBA], "list of matrices"),
        (TRUE, pd.Series(list(PROBA)), "np.stack"),
        (TRUE, pd.DataFrame(PROBA, columns=["bee", "ant", "cta"]), "named for only some of the classes"),
        ([None, *TRUE[1:]], PROBA, "1 missing labels"),
        (PROBA[:, 0], PROBA, "continuous"),
        ([], [], "empty input"),
    ],
)
def test_bad_input_is_named(name, options, true, proba, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(true, proba, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.roc_auc_score(TRUE, changed(0.9), multi_class="ovr"), "sum up to 1.0.* 1 rows do not"),
        (lambda: metrics.roc_auc_score(TRUE, PROBA), "multi_class must be 'ovr'.* or 'ovo'"),
        (lambda: metrics.roc_auc_score([0, 1], np.eye(2)), r"proba\[:, 1\]"),
        (lambda: metrics.roc_auc_score([0, 1], [0, 1], max_fpr=0), "max_fpr must be"),
        (lambda: metrics.roc_auc_score([0, 1], [0, 1], sample_weight=[0, 0]), "zero for every row"),
        (lambda: metrics.roc_auc_score([0, 1], [0, 1], sample_weight=[1, -1]), "negative"),
        (lambda: metrics.roc_auc_score([0, 1], [0, 1], backend="gpu"), "backend must be"),
        (lambda: metrics.roc_curve(["a", "b"], [0, 1], pos_label="A"), "pos_label=A is not a valid label"),
        (lambda: metrics.log_loss(TRUE, 2 * PROBA), "greater than 1.*not decision_function"),
        (lambda: metrics.log_loss(TRUE, PROBA, labels=["ant", "bee", "cow"]), r"not in parameter 'labels': \['cat'\]"),
        (lambda: metrics.top_k_accuracy_score(CODES, pd.DataFrame(PROBA), labels=[2, 1, 0]), "must be ordered"),
        (lambda: metrics.top_k_accuracy_score(TRUE, PROBA, k=0), "k must be"),
        (lambda: metrics.calibration_curve([0, 1], [0, 1], n_bins=10**12), "n_bins must be from 1 to"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("function", [metrics.log_loss, metrics.brier_score_loss])
def test_doubtful_input_warns_at_the_callers_line(function):
    calls = {
        "do not sum to one.* 1 rows": lambda: function(TRUE, changed(0.9)),
        "read in sorted order": lambda: function(TRUE, PROBA, labels=NAMES[::-1]),
        "named 'no', but is read as the score of the class 'yes'": lambda: function(
            ["no", "yes"],
            pd.Series([0.9, 0.2], name="no"),
            **({} if function is metrics.log_loss else {"pos_label": "yes"}),
        ),
    }
    for message, call in calls.items():
        with pytest.warns(DataWarning, match=message) as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_first_call_does_not_load_a_compiler():
    code = """
import sys, numpy as np
from gpu_mte import metrics
true, proba = np.arange(400_000) % 4, np.full((400_000, 4), 0.25)
metrics.roc_auc_score(true == 0, proba[:, 0]), metrics.log_loss(true, proba)
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@ON_GPU
def test_no_rows_reach_the_host(backend):
    plain = noisy_scores(5000, 3)
    true, proba, flags, chance = (placed(part, backend) for part in (*plain, plain[0] == 1, plain[1][:, 1]))
    with recording() as ledger:
        results = [getattr(metrics, name)(true, proba, **options) for name, options in MULTICLASS]
        results += [getattr(metrics, name)(flags, chance, **binary_options(name)) for name in OF_PROBABILITIES]
        results += [metrics.calibration_curve(flags, chance, strategy="quantile")]
        results += [metrics.roc_curve(flags, chance, sample_weight=chance)]
    assert max(ledger.copies) <= 100  # Counts of classes and of bins.
    parts = [part for result in results for part in (result if isinstance(result, tuple) else [result])]
    assert all(type(part) is float or is_cupy(part) for part in parts)


@ON_GPU
def test_places_may_be_mixed(backend):
    assert_multiclass(TRUE, placed(PROBA, backend))
    assert_multiclass(placed(CODES, backend), PROBA)
    assert isinstance(metrics.roc_curve(CODES == 0, PROBA[:, 0], backend=backend)[0], np.ndarray)
    if backend == "cudf":
        cudf = sys.modules["cudf"]
        assert_multiclass(
            cudf.Series(TRUE).astype("category"), cudf.DataFrame({NAMES[k]: PROBA[:, k] for k in (1, 2, 0)})
        )


@ON_GPU
def test_running_out_of_device_memory_gives_the_remedy(backend):
    true, chance = placed(CODES == 0, backend), placed(PROBA[:, 0], backend)
    with recording(largest_allocation=1000), pytest.raises(MemoryLimitError, match=r"GPU memory.*sample"):
        metrics.roc_auc_score(true, chance)


@pytest.fixture
def partitioned():
    """Sorted by class, so that most partitions hold one; some are empty, and some have no weight."""
    frame = pd.DataFrame(PROBA, columns=NAMES).assign(true=TRUE).sort_values("true").assign(weight=WEIGHTS)
    frame = frame.reset_index(drop=True).assign(kept=lambda table: ~table.index.isin(range(90, 150)))
    lazy = dd.from_pandas(frame, npartitions=10)
    with dask.config.set(scheduler="sync"):
        yield lazy[lazy["kept"]], frame[frame["kept"]]


def test_dask_gives_the_exact_result(partitioned):
    lazy, frame = partitioned
    assert_multiclass(lazy["true"], lazy[["cat", "ant", "bee"]], frame["true"], frame[NAMES].to_numpy())
    for name in OF_PROBABILITIES:
        found, expected = (
            function(
                data["true"] == "bee",
                data["bee"],
                **binary_options(name),
                **({"strategy": "quantile"} if name == "calibration_curve" else {"sample_weight": data["weight"]}),
            )
            for function, data in ((getattr(metrics, name), lazy), (reference_function(name), frame))
        )
        assert_same(found, expected)
    with dask.config.set(scheduler="sync"):
        assert_multiclass(TRUE, da.from_array(PROBA, chunks=(77, 2)))


def test_gathered_columns_of_a_shuffled_frame_stay_paired():
    frame = pd.DataFrame({"true": CODES == 0, "chance": PROBA[:, 0], "weight": WEIGHTS, "key": np.arange(300) % 7})
    lazy = dd.from_pandas(frame, npartitions=6).shuffle("key")
    with dask.config.set(scheduler="threads"):
        found = metrics.roc_auc_score(lazy["true"], lazy["chance"], sample_weight=lazy["weight"])
    assert_same(found, reference.roc_auc_score(CODES == 0, PROBA[:, 0], sample_weight=WEIGHTS))


@pytest.mark.slow
def test_sums_do_not_gather_partitions(partitioned, monkeypatch):
    monkeypatch.delattr(inputs, "_computed")
    lazy, frame = partitioned
    for name in ("log_loss", "brier_score_loss", "top_k_accuracy_score", "calibration_curve"):
        # Only the last partitions go below 0, and the threshold of top-k accuracy must follow in all.
        found, expected = (
            function(
                data["true"] == "bee",
                data["bee"] - (name[0] == "t") * (data["true"] == "cat").astype(int),
                **binary_options(name),
            )
            for function, data in ((getattr(metrics, name), lazy), (reference_function(name), frame))
        )
        assert_same(found, expected)


@pytest.mark.slow
def test_dask_workers_in_other_processes():
    true, proba = da.from_array(CODES, chunks=150), da.from_array(changed(0.9), chunks=150)
    with dask.config.set(scheduler="processes", num_workers=1), pytest.warns(DataWarning, match="1 rows"):
        metrics.log_loss(true, proba)
