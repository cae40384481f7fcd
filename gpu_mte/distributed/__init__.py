"""The encoder over Dask DataFrames. Each partition is a batch, and their states are merged as a tree.

Every task is a pure function of its inputs, so the scheduler can repeat the work of a lost worker.
"""
