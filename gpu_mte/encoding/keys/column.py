"""Temporary: goes with the last import of it."""

from gpu_mte.encoding.keys.base import SingleKey as SingleKey
