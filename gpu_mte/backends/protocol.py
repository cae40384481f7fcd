"""Going: import from `gpu_mte.backends`."""

from gpu_mte.backends.kernels import Backend as Backend
from gpu_mte.backends.types import *  # noqa: F403
