"""The GPU backend that needs only CuPy."""

from gpu_mte.backends.cupy_backend.backend import CupyBackend

__all__ = ["CupyBackend"]
