"""The check that a GPU backend makes of itself at its first use."""

import sys

import pytest

from gpu_mte import BackendCheckError, BackendUnavailableError, TargetEncoder
from gpu_mte.backends import select_backend, self_check


@pytest.fixture(autouse=True)
def _first_use(monkeypatch, _no_self_check):
    monkeypatch.delenv(self_check.SWITCH)
    monkeypatch.setattr(self_check, "_passed", set())


def test_a_sound_backend_is_checked_once(gpu_backend, monkeypatch):
    select_backend(gpu_backend, "host", 1)
    assert self_check._passed == {gpu_backend}
    monkeypatch.setattr(self_check, "_job", None)
    assert select_backend(gpu_backend, "host", 1).name == gpu_backend


@pytest.mark.parametrize(
    ("primitive", "fault", "cause"),
    [
        ("smoothed_means", lambda *arguments: arguments[-1].fill(0.5), "differs from numpy in means"),
        ("likeliest_strength", lambda self, profile, squares: squares, "differs from numpy in the strength"),
        ("effect_sums", lambda self, *arguments: arguments[-2], "differs from numpy in a joint model's sweep"),
        ("past", lambda *arguments: 1 / 0, "raised ZeroDivisionError.* in sums in time"),
        ("index", lambda *arguments: 1 / 0, "raised ZeroDivisionError.* in finding keys"),
    ],
)
def test_a_faulty_backend_is_refused_until_the_check_is_off(cupy, monkeypatch, primitive, fault, cause):
    from gpu_mte.backends.cuda import CupyBackend

    monkeypatch.setattr(CupyBackend, primitive, fault)
    for _ in range(2):
        with pytest.raises(BackendCheckError, match=f"{cause}.*backend='numba'.*GPU_MTE_SELF_CHECK=0"):
            TargetEncoder(backend="cupy").fit([1, 2], [0.0, 1.0])
    monkeypatch.setenv("GPU_MTE_SELF_CHECK", "0")
    assert select_backend("cupy", "host", 1).name == "cupy"


def test_cupy_that_cannot_compile_is_refused_before_any_work(cupy, monkeypatch):
    def no_headers(*arguments):
        raise Exception('catastrophic error: cannot open source file "cuda_fp16.h"')

    select_backend("cupy", "host", 1)
    sys.modules["gpu_mte.backends.cuda.backend"]._require_compiler.cache_clear()
    monkeypatch.setattr(cupy, "arange", no_headers, raising=False)
    with pytest.raises(BackendUnavailableError, match=r"CUDA headers.*cuda_fp16.*\[ctk\]"):
        select_backend("cupy", "host", 1)
