import datetime as dt
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from enum import Enum

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.sparse import csr_array
from sklearn import metrics as reference

from gpu_mte import DataWarning, metrics
from gpu_mte.errors import MemoryLimitError
from tests.metrics.parity import FUNCTIONS, assert_same, noisy_labels, usual_options

TRUE, PREDICTED = np.array([2, 0, 2, 2, 0, 1, 1]), np.array([0, 0, 2, 2, 0, 2, 1])
MATRIX = [[2, 0, 0], [0, 1, 1], [1, 0, 2]]
NAMES = np.array(["ant", "bee", "cat"])
Animal = Enum("Animal", {name: name for name in NAMES.tolist()})


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype)


NUMBERS = {
    **{kind: lambda x, kind=kind: x.astype(kind) for kind in ("int8", "uint16", "uint64", "float32", ">i4", "O")},
    "list": np.ndarray.tolist,
    "column vector": lambda x: x[:, None],
    "list of rows": lambda x: x[:, None].tolist(),
    "strided": lambda x: np.repeat(x, 2)[::2],
    "read-only": read_only,
    "shuffled index": lambda x: pd.Series(x, index=range(len(x), 0, -1)),
    "nullable": lambda x: pd.Series(x, dtype="Int16"),
    "one-column frame": lambda x: pd.DataFrame({"y": x}),
    "categorical": lambda x: pd.Categorical(x, categories=[9, 2, 1, 0]),
    "polars": pl.Series,
    "lazy polars": lambda x: pl.LazyFrame({"y": x}),
    "chunked": lambda x: pa.chunked_array([x[:3], x[3:]]),
    "decimals": lambda x: [Decimal(int(value)) for value in x],
}
TEXTS = {
    "fixed width": lambda x: x,
    "objects": lambda x: x.astype(object),
    "pandas": lambda x: pd.Series(x, dtype="string"),
    "categorical": lambda x: pd.Series(pd.Categorical(x, categories=["cat", "unused", "bee", "ant"])),
    "polars enum": lambda x: pl.Series(x, dtype=pl.Enum(["cat", "ant", "bee"])),
    "view": lambda x: pa.array(x.tolist(), pa.string_view()),
    "dictionary with repeats": lambda x: pa.DictionaryArray.from_arrays(np.arange(len(x)), x.tolist()),
    "python enum": lambda x: [Animal(value) for value in x],
}


@pytest.mark.parametrize("kind", NUMBERS)
def test_numbers_in_any_container(backend, kind):
    for predicted in (PREDICTED, NUMBERS[kind](PREDICTED)):
        assert metrics.confusion_matrix(NUMBERS[kind](TRUE), predicted, backend=backend).tolist() == MATRIX


@pytest.mark.parametrize("kind", TEXTS)
def test_text_in_any_container(backend, kind):
    for predicted in (NAMES[PREDICTED], TEXTS[kind](NAMES[PREDICTED]), pd.Categorical(NAMES[PREDICTED])):
        assert metrics.confusion_matrix(TEXTS[kind](NAMES[TRUE]), predicted, backend=backend).tolist() == MATRIX


def test_dates_match_across_units(backend):
    days = np.array(["2020-01-01", "2020-01-02", "2021-01-01"], dtype="M8[D]")
    matrix = metrics.confusion_matrix(days[TRUE], pd.Series(days[PREDICTED].astype("M8[ns]")), backend=backend)
    assert matrix.tolist() == MATRIX
    assert metrics.recall_score(days[TRUE], days[PREDICTED], labels=[dt.date(2020, 1, 2)], average="macro") == 0.5


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, np.ndarray.tolist, csr_array, np.bool_])
def test_indicators_in_any_container(container):
    true, predicted = np.eye(3, dtype=int)[TRUE], np.eye(3, dtype=int)[PREDICTED]
    tables = metrics.multilabel_confusion_matrix(container(true), predicted)
    assert_same(tables, reference.multilabel_confusion_matrix(true, predicted))


@pytest.mark.parametrize(
    ("true", "predicted", "weights", "message"),
    [
        (["1", "2"], [1, 2], None, "Mix of label input types: text in"),
        (["a", np.nan], ["a", "a"], None, "1 missing labels"),
        ([1, 2], pd.Series([1, None], dtype="Int64"), None, "1 missing labels"),
        (pd.Categorical(["a", None]), ["a", "a"], None, "1 missing labels"),
        ([0, 1], [0.2, 0.9], None, "continuous"),
        ([0, 1], [0, np.inf], None, "infinite"),
        ([0, 1], [Decimal("0.5"), Decimal(1)], None, "continuous"),
        ([0, 1], [0, 1, 1], None, "inconsistent numbers of samples"),
        ([0, 1], [0, 1], [1], "inconsistent numbers of samples"),
        ([], [], None, "empty"),
        ([0, 1], [0, 1], [1, -1], "negative"),
        ([0, 1], [0, 1], [1, np.nan], "missing"),
        ([0, 1], [0, 1], [0, 0], "non-zero"),
        ([0, 1], [[0.2, 0.8], [0.6, 0.4]], None, "mix of labels and matrices"),
        (np.eye(2), [[0.2, 0.8], [0.6, 0.4]], None, "only 0 and 1"),
        (np.eye(2), np.eye(3)[:2], None, "one shape"),
        ([["a", "b"]], [["a", "b"]], None, "multioutput"),
        (np.zeros((2, 2, 2)), [0, 1], None, "one column"),
    ],
)
def test_bad_input_is_named(backend, true, predicted, weights, message):
    for name in FUNCTIONS:
        with pytest.raises(ValueError, match=message):
            getattr(metrics, name)(true, predicted, sample_weight=weights, backend=backend, **usual_options(name))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("f1_score", {}, "Target is multiclass but average='binary'"),
        ("f1_score", {"average": "mean"}, "average must be one of"),
        ("f1_score", {"average": "samples"}, "Samplewise"),
        ("f1_score", {"average": None, "zero_division": 2}, "zero_division must be"),
        ("f1_score", {"average": None, "labels": ["0"]}, "Mix of label input types"),
        ("f1_score", {"average": None, "labels": []}, "at least one label"),
        ("fbeta_score", {"average": None, "beta": -1}, "beta must be"),
        ("confusion_matrix", {"normalize": True}, "normalize must be one of"),
        ("confusion_matrix", {"labels": [1, 1]}, "repeated"),
        ("confusion_matrix", {"labels": [7]}, "must be in y_true"),
        ("accuracy_score", {"normalize": "all"}, "True or False"),
        ("accuracy_score", {"backend": "gpu"}, "backend must be"),
        ("cohen_kappa_score", {"weights": "cubic"}, "weights must be one of"),
        ("cohen_kappa_score", {"replace_undefined_by": 2}, "from -1 to 1"),
        ("classification_report", {"digits": -1}, "digits must be"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(TRUE, PREDICTED, **options)


def test_high_bins_need_no_matrix(backend):
    labels = np.arange(70_000)
    support = metrics.precision_recall_fscore_support(labels, labels, backend=backend)[3]
    assert support.tolist() == [1] * 70_000
    assert metrics.cohen_kappa_score(labels, labels, weights="quadratic", backend=backend) == 1
    with pytest.raises(MemoryLimitError, match=r"70,000 classes.*to_sparse"):
        metrics.confusion_matrix(labels, labels, backend=backend)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_under_a_memory_cap_scores_work_and_a_dense_matrix_is_refused():
    script = """
import resource
import numpy as np
from gpu_mte.metrics import ConfusionMatrix, confusion_matrix, f1_score
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31,) * 2)
labels = np.arange(32_000)
print(f1_score(labels, labels, average="macro"), ConfusionMatrix().update(labels, labels).to_sparse().nnz)
confusion_matrix(labels, labels)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout == "1.0 32000\n"
    assert "MemoryLimitError" in result.stderr
    assert "to_sparse" in result.stderr.splitlines()[-1]


def test_many_threads_at_once(backend):
    jobs = [noisy_labels(5000, n_classes) for n_classes in (3, 40, 300, 4000)] * 2
    with ThreadPoolExecutor(8) as pool:
        scores = list(pool.map(lambda job: metrics.f1_score(*job, average="macro", backend=backend), jobs))
    assert scores == pytest.approx([reference.f1_score(*job, average="macro") for job in jobs])


def test_labels_gathered_in_a_loop():
    true, predicted = ([np.array(label) for label in labels] for labels in ([0, 1, 2, 2], [0, 2, 2, 2]))
    assert metrics.confusion_matrix(true, predicted).tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 2]]
    assert metrics.ConfusionMatrix(true[:3]).update(true, predicted, true).accuracy() == 0.8


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, lambda columns: dd.from_dict(columns, npartitions=2)]
)
def test_indicator_frames_in_another_column_order_warn(frame):
    flags = {"cat": [1, 0, 1], "dog": [0, 1, 0]}
    with pytest.warns(DataWarning, match=r"y_pred has the columns \['dog', 'cat'\].*\['cat', 'dog'\]") as caught:
        assert metrics.accuracy_score(frame(flags), frame(dict(reversed(flags.items())))) == 0
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert metrics.accuracy_score(frame(flags), frame(flags)) == 1
        assert metrics.accuracy_score(frame(flags), frame({f"is_{name}": flags[name] for name in flags})) == 1


def test_scores_named_for_the_classes_in_another_order_warn():
    scores = pd.DataFrame({"dog": [0.1], "cat": [0.9]})
    with pytest.warns(DataWarning, match=r"\['dog', 'cat'\].*\['cat', 'dog'\]"):
        metrics.ConfusionMatrix(["cat", "dog"]).update(["cat"], scores)
    with pytest.warns(DataWarning, match=r"\[1, -1\].*\[-1, 1\]"):
        metrics.ConfusionMatrix([-1, 1]).update([1], scores.set_axis([1, -1], axis=1))
    with warnings.catch_warnings(action="error"):
        assert metrics.ConfusionMatrix(["dog", "cat"]).update(["cat"], scores).accuracy() == 1
        assert metrics.ConfusionMatrix([1, 0]).update([0], pd.DataFrame(scores.to_numpy())).accuracy() == 1
