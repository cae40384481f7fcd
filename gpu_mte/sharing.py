"""Temporary: goes with the last import of it."""

from gpu_mte.backends.threads import cached_property as cached_property
from gpu_mte.backends.threads import lock_of as lock_of
