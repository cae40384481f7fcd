"""Going: import from `gpu_mte.backends`."""

from gpu_mte.backends import parents_prior as parents_prior
