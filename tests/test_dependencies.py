"""Whatever the package imports is declared, and a default fit stays short enough to follow."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_mte import TargetEncoder

ROOT = Path(__file__).parent.parent
PROVIDES = {
    "scikit-learn": ["sklearn"],
    "dask": ["dask", "distributed"],
    "cudf-cu13": ["cudf", "rmm", "pylibcudf"],
    "cupy-cuda13x": ["cupy", "cupyx"],
}


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        lines for name, lines in project["optional-dependencies"].items() if name not in ("test", "lint", "bench")
    ]
    packages = {re.match(r"[\w-]+", line)[0] for lines in [project["dependencies"], *extras] for line in lines}
    declared = {module for package in packages for module in PROVIDES.get(package, [package])}
    imported = set()
    for path in (ROOT / "gpu_mte").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    assert imported - declared - sys.stdlib_module_names - {"gpu_mte"} == set()


def test_a_default_fit_runs_through_at_most_30_files():
    X, files = pd.DataFrame({"id": np.arange(900) % 50, "text": list("abc") * 300}), set()
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        TargetEncoder(backend="numpy").fit_transform(X, np.arange(900) % 7 < 3)
    finally:
        sys.setprofile(None)
    assert 10 < sum(ROOT / "gpu_mte" in file.parents for file in files) <= 30
