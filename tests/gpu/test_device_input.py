"""Arrays of other GPU libraries are read where they are, and so are the proxies of `cudf.pandas`."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sklearn_metrics

from gpu_mte import BackendUnavailableError, JointEncoder, TableEncoder, TargetEncoder, metrics
from gpu_mte.data.frames import unwrap
from tests.doubles import has_gpu, recording


class Dlpack:
    """It offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class CudaInterface:
    def __init__(self, array):
        self._array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def torch_tensor(array):
    if not has_gpu():
        pytest.skip("torch needs a real GPU")
    tensor = pytest.importorskip("torch").from_dlpack(array)
    return tensor.requires_grad_(tensor.is_floating_point())


@pytest.fixture(params=[Dlpack, CudaInterface, torch_tensor])
def share(request, cupy):
    return lambda array: request.param(cupy.asarray(array))


RNG = np.random.default_rng(0)
X, LABELS, WEIGHTS = RNG.integers(20, size=(3000, 2)), RNG.integers(3, size=3000), RNG.random(3000)


def test_memory_is_shared(cupy):
    array = cupy.arange(12).reshape(3, 4)[:, 1]
    for view in map(unwrap, [Dlpack(array), CudaInterface(array)]):
        assert (view.data.ptr, view.tolist()) == (array.data.ptr, [1, 5, 9])


def test_encoding_stays_on_the_device(cupy, share):
    # The search for copies would bring a sample of the rows to the host.
    encoder, reference = (TargetEncoder(copies="keep", backend=name) for name in ("auto", "numpy"))
    with recording() as ledger:
        encoded = encoder.fit_transform(share(X), share(LABELS), sample_weight=share(WEIGHTS))
    assert not ledger.is_kept or max(ledger.copies) < 500
    assert encoder.backend_ == "cupy"
    assert_allclose(encoded.get(), reference.fit_transform(X, LABELS, sample_weight=WEIGHTS), rtol=1e-6)
    assert_allclose(encoder.transform(share(X[:99])).get(), reference.transform(X[:99]), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("Encoder", [JointEncoder, TableEncoder])
def test_the_other_encoders(share, Encoder):
    encoded = Encoder().fit_transform(share(X), share(WEIGHTS + X[:, 0]))
    assert_allclose(encoded.get(), Encoder().fit_transform(X, WEIGHTS + X[:, 0]), atol=0.05)


def test_scores_stay_on_the_device(share):
    predicted, scores = X[:, 0] % 3, np.random.default_rng(1).dirichlet(np.ones(3), len(X))
    with recording() as ledger:
        matrix = metrics.confusion_matrix(share(LABELS), share(predicted))
        loss = metrics.log_loss(share(LABELS), share(scores))
        streamed = metrics.ConfusionMatrix().update(share(LABELS), share(scores))
    assert not ledger.is_kept or max(ledger.copies) < 500
    assert_array_equal(matrix.get(), sklearn_metrics.confusion_matrix(LABELS, predicted))
    assert loss == pytest.approx(sklearn_metrics.log_loss(LABELS, scores))
    assert streamed.accuracy() == pytest.approx(sklearn_metrics.accuracy_score(LABELS, scores.argmax(axis=1)))


def test_dlpack_on_the_host_needs_no_gpu():
    assert_array_equal(
        TargetEncoder().fit_transform(Dlpack(X), Dlpack(LABELS)), TargetEncoder().fit_transform(X, LABELS)
    )


def test_a_device_tensor_without_cupy_says_what_to_install(monkeypatch):
    class Tensor(Dlpack):
        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setitem(sys.modules, "gpu_mte.backends.cuda", None)
    with pytest.raises(BackendUnavailableError, match=r"pip install .cupy"):
        metrics.accuracy_score(Tensor(LABELS), Tensor(LABELS))


def test_an_old_cupy_is_refused_at_once(cupy, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "13.6.0")
    with recording() as ledger, pytest.raises(BackendUnavailableError, match=r"13\.6\.0 is too old.*14\.0\.1"):
        TargetEncoder(backend="cupy").fit(X, LABELS)
    assert not ledger.is_kept or not ledger.calls


HOST_PROXY_JOB = """
import cudf.pandas
cudf.pandas.install()
from decimal import Decimal
import pandas as pd
from cudf.pandas import fast_slow_proxy
from gpu_mte import TargetEncoder, metrics

frame = pd.DataFrame({"price": [Decimal("1.5"), Decimal(2)] * 2, "grade": pd.Categorical([1.0, 2.0, 3.0, 3.0])})
prices, grades = frame["price"], frame["grade"]
for proxy in (frame, prices, grades):
    proxy.as_cpu_object()

def upload(proxy):
    uploads.append(type(proxy))
    raise RuntimeError("cudf.pandas falls back to the host on any error")

uploads = []
fast_slow_proxy._FastSlowProxy._fsproxy_fast = property(upload)
results = [TargetEncoder(smooth=0).fit(X, y).transform(X) for X, y in [(frame, "grade"), (prices, grades)]]
assert metrics.accuracy_score(grades, grades) == 1
assert not uploads, uploads
for encoded in results:  # A categorical target holds classes, even if they are floats.
    assert cudf.pandas.is_proxy_object(encoded)
    assert encoded.as_cpu_object().to_numpy().tolist() == [[0.5, 0, 0.5], [0, 0.5, 0.5]] * 2
"""


def test_proxies_on_the_host_keep_their_types_and_are_not_uploaded():
    """The real `cudf.pandas` does this without a GPU too."""
    if importlib.util.find_spec("cudf") is None:
        pytest.skip("cuDF is not installed")
    subprocess.run([sys.executable, "-c", HOST_PROXY_JOB], check=True, cwd=Path(__file__).parents[2])
