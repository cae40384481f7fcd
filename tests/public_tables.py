import pytest

from benchmarks import tables


def load(name):
    """A public table, or a skip where the folder that holds it is absent."""
    if name not in tables.available():
        pytest.skip(f"set GPU_MTE_DATA to the folder that holds the {name} table")
    return tables.load(name)
