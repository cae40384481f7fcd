"""A fitted encoder for another runtime: an SQL query, an ONNX graph or a lazy Polars plan.

`sql/` and `onnx/` import libraries that are extras, so call `require_extra` before importing either.
"""

from importlib.util import find_spec


def require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        raise ImportError(f'This export needs {module}. Install it with: pip install "gpu_mte[{extra}]"')
