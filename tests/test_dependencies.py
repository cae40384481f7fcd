"""Whatever the package imports is declared: as a dependency, or else in an extra."""

import ast
import re
import sys
import tomllib
from pathlib import Path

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
