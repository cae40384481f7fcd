"""What a GPU backend checks at its first use."""

import sys

import pytest

from gpu_mte import BackendCheckError, BackendUnavailableError, TargetEncoder
from gpu_mte.backends import select_backend


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, _no_self_check):
    monkeypatch.delenv("GPU_MTE_SELF_CHECK")
    if loaded := sys.modules.get("gpu_mte.backends.cudf_backend"):
        loaded.check_once.cache_clear()


def test_a_sound_cudf_is_checked_once(cudf, monkeypatch):
    select_backend("cudf", "host", 1)
    monkeypatch.setattr(sys.modules["gpu_mte.backends.cudf_backend"], "_job", None)
    assert select_backend("cudf", "host", 1).name == "cudf"


@pytest.mark.parametrize(
    ("kernel", "fault", "cause"),
    [
        ("group_sums", lambda self, codes, size, *rest: self.xp.ones((size, 3, 2)), "differs from numpy in sums"),
        ("index", lambda *arguments: 1 / 0, "division by zero"),
    ],
)
def test_a_faulty_cudf_is_refused_until_the_check_is_off(cudf, monkeypatch, kernel, fault, cause):
    from gpu_mte.backends.cudf_backend import CudfBackend

    monkeypatch.setattr(CudfBackend, kernel, fault)
    for _ in range(2):
        with pytest.raises(BackendCheckError, match=r"backend='cupy'.*GPU_MTE_SELF_CHECK=0") as caught:
            TargetEncoder(backend="cudf").fit([1, 2], [0.0, 1.0])
        assert cause in str(caught.value.__cause__)
    monkeypatch.setenv("GPU_MTE_SELF_CHECK", "0")
    assert select_backend("cudf", "host", 1).name == "cudf"


def test_cupy_that_cannot_compile_is_refused_before_any_work(cupy, monkeypatch):
    def no_headers(*arguments):
        raise Exception('catastrophic error: cannot open source file "cuda_fp16.h"')

    select_backend("cupy", "host", 1)
    sys.modules["gpu_mte.backends.cuda"]._require_compiler.cache_clear()
    monkeypatch.setattr(cupy, "arange", no_headers, raising=False)
    with pytest.raises(BackendUnavailableError, match=r"CUDA headers.*cuda_fp16.*\[ctk\]"):
        select_backend("cupy", "host", 1)
