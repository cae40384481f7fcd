"""Temporary: goes with the last import of it."""

from gpu_mte.encoding.schema import Schema as Schema
