import subprocess
import sys

import pytest

CAPPED = """
import resource
import numpy as np
from gpu_mte.metrics import ConfusionMatrix, compare_predictions, score_interval

few, many = np.arange(300) % 3, np.arange(60_000) % 20_000
matrix = ConfusionMatrix(backend="numpy").update(many, many)
resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (30, resource.RLIM_INFINITY))
for call in (
    lambda: ConfusionMatrix().update(few, few).interval(n_resamples=10**12),
    lambda: compare_predictions(few, few, few, n_resamples=10**12),
    lambda: score_interval(few, few, groups=np.arange(300), n_resamples=10**8),
    lambda: matrix.interval("f1", None, n_resamples=100_000),
    lambda: matrix.interval("f1", None, n_resamples=10_000),
):
    try:
        call()
    except (ValueError, MemoryError) as error:
        print(type(error).__name__, error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_resampling_past_a_limit_is_refused_before_it_starts():
    refusals = subprocess.check_output([sys.executable, "-c", CAPPED], text=True).splitlines()
    expected = [
        "ValueError n_resamples=1,000,000,000,000 is too many",
        "ValueError n_resamples=1,000,000,000,000 is too many",
        "ValueError n_resamples=100,000,000 is too many: the limit for these rows is 33,333,333",
        "MemoryLimitError n_resamples=100,000 of 20,000 scores each would keep more than the limit",
        "MemoryLimitError n_resamples=10,000 of 20,000 scores each would take 4.8 GB",
    ]
    assert [line[: len(start)] for line, start in zip(refusals, expected, strict=True)] == expected
    assert all("Take fewer resamples" in line for line in refusals)
