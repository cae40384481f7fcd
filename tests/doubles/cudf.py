"""A stand-in for the `cudf` module."""
