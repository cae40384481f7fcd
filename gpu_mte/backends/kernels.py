"""The table of kernels: all the row-sized work that encoders and metrics ask of a backend.

A kernel is a function whose first argument is the backend. The one in `numpy/` is its definition, and has the contract
as its docstring. Another backend is a subclass that lists the kernels it replaces, from files of the same names.

Arrays passed in live where the backend computes (see `Backend.asarray`). They may be read-only or strided, and are
never changed unless a kernel says so. Codes are int32 and folds are uint8.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends.numpy import counting, effects, folds, keys, smoothing, sums, time
from gpu_mte.backends.threads import Item, Result, Threads


class Backend:
    name = "numpy"
    """What `backend_` reports."""
    on_device = False
    xp: Any = np
    """The array namespace: `numpy` or `cupy`."""
    threads = Threads(1)

    read_strings = keys.read_strings
    factorize = keys.factorize
    factorize_pairs = keys.factorize_pairs
    factorize_all_pairs = keys.factorize_all_pairs
    class_numbers = keys.class_numbers
    index = keys.index
    take = keys.take

    assign_folds = folds.assign_folds

    group_sums = sums.group_sums
    group_squares = sums.group_squares
    group_minima = sums.group_minima
    sum_other_folds = sums.sum_other_folds
    pool_other_folds = sums.pool_other_folds
    size_profile = sums.size_profile
    sum_others_and_profile = sums.sum_others_and_profile

    likeliest_strength = smoothing.likeliest_strength
    smooth = smoothing.smooth

    running_sums = time.running_sums
    running_minima = time.running_minima
    running_quantiles = time.running_quantiles
    count_earlier = time.count_earlier
    sweeps = time.sweeps

    effect_sums = effects.effect_sums
    linked_sums = effects.linked_sums

    count_matrix = counting.count_matrix
    add_to_matrix = counting.add_to_matrix
    count_margins = counting.count_margins
    count_cells = counting.count_cells
    sort_integers = counting.sort_integers

    # Inner steps of the kernels above, on the host. Numba replaces these and keeps NumPy's way of sharing the work
    # among threads, so that the two add the same numbers in the same order.
    add_rows = sums.add_rows
    add_squares = sums.add_squares
    sum_other_folds_part = sums.sum_other_folds_part
    sum_others_and_tally_part = sums.sum_others_and_tally_part
    pool_other_folds_part = sums.pool_other_folds_part
    size_profile_part = sums.size_profile_part
    smooth_rows = smoothing.smooth_rows
    gather_rows = smoothing.gather_rows
    sort_by_buckets = counting.sort_by_buckets

    def __init__(self, n_threads: int = 1) -> None:
        self.threads = Threads(n_threads)

    def asarray(self, array: Array) -> Array:
        """A NumPy or CuPy array, moved to where this backend computes."""
        return to_host(array)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to independent items, several at once if the backend has threads."""
        # Each item in flight holds its own scratch memory, so at most half of them run at once.
        return self.threads.map(function, items, most=max(2, len(items) // 2))

    def delegate(self, work: Callable[["Backend"], Result]) -> Result:
        """Call `work` with the backend that is to do it: this one, or the one that `auto` chooses for now.

        `auto` starts `work` again on NumPy if it meets a loop that is not compiled, so a false start must do no harm.
        """
        return work(self)
