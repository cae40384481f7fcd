"""Which `LabelCounter` serves each backend."""

from typing import Any, cast

from gpu_mte.backends.auto import AutoBackend
from gpu_mte.backends.counting import LabelCounter, PortableCounter
from gpu_mte.backends.protocol import Backend


def label_counter(backend: Backend) -> LabelCounter:
    return cast("LabelCounter", _DelegatingCounter(backend)) if isinstance(backend, AutoBackend) else _counter(backend)


def _counter(backend: Backend) -> LabelCounter:
    if backend.name == "numba":
        from gpu_mte.backends.numba_backend.counting import CompiledCounter

        return CompiledCounter(backend)
    if backend.name == "cupy":
        from gpu_mte.backends.cuda.counting import KernelCounter

        return KernelCounter(backend)
    if backend.name == "cudf":
        from gpu_mte.backends.cudf_backend import BincountCounter

        return BincountCounter(backend)
    return PortableCounter(backend)


class _DelegatingCounter:
    """Counts with whichever backend `auto` chooses at that moment."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, method: str) -> Any:
        return lambda *args: self._backend.delegate(lambda chosen: getattr(_counter(chosen), method)(*args))
