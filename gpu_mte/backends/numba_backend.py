"""Going: import from `gpu_mte.backends.numba`."""

from gpu_mte.backends.numba import NumbaBackend as NumbaBackend
