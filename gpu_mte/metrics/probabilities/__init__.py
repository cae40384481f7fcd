"""Metrics of class probabilities and other scores.

`inputs.py` reads the input and `columns.py` says which column scores which class. Areas and curves then come
from one sort (`ranking.py`), and losses from one sum. All of it is array operations, for the host and a device alike.
"""
