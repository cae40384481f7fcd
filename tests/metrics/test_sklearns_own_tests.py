import re
import subprocess
import sys
from pathlib import Path

import pytest
import sklearn

MODULES = [
    "sklearn.metrics.tests.test_ranking",
    "sklearn.metrics.tests.test_classification",
    "sklearn.metrics.tests.test_common",
    "sklearn.tests.test_calibration",
]


@pytest.mark.slow
@pytest.mark.skipif(not sklearn.__version__.startswith("1.9."), reason="other versions test other behaviour")
def test_the_metrics_of_probabilities_pass_them(tmp_path):
    (tmp_path / "pytest.ini").touch()
    options = ["-q", "--tb=short", "-c", tmp_path / "pytest.ini", "-p", "tests.metrics.in_place_of_sklearn"]
    command = [sys.executable, "-m", "pytest", *options, "--pyargs", *MODULES]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 500
