"""Temporary: goes with the last import of it."""
