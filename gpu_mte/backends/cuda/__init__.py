"""The GPU backend that needs only CuPy."""

from gpu_mte.backends.cuda.backend import CupyBackend

__all__ = ["CupyBackend"]
