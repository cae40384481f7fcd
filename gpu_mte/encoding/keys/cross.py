"""Temporary: goes with the last import of it."""

from gpu_mte.encoding.keys.combined import Cross as Cross
