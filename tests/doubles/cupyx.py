"""A stand-in for the `cupyx` module."""

import numpy as np

from tests.doubles.signatures import like

empty_pinned = like("cupyx.empty_pinned")(lambda shape, dtype=float: np.full(shape, 113, dtype))
