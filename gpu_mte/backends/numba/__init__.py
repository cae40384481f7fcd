"""The tuned CPU backend: fused loops without the GIL, on threads.

`auto` starts a kernel again in NumPy if it meets a loop that is not compiled. So a kernel that changes its input
does so in a single loop.
"""

from gpu_mte.backends.kernels import Backend
from gpu_mte.backends.numba import counting, effects, folds, keys, smoothing, strings, sums, time


class NumbaBackend(Backend):
    name = "numba"

    read_strings = strings.read_strings
    factorize = strings.factorize
    factorize_pairs = keys.factorize_pairs
    index = strings.index
    take = keys.take

    assign_folds = folds.assign_folds

    add_rows = sums.add_rows
    add_squares = sums.add_squares
    sum_other_folds_part = sums.sum_other_folds_part
    sum_others_and_tally_part = sums.sum_others_and_tally_part
    pool_other_folds_part = sums.pool_other_folds_part
    size_profile_part = sums.size_profile_part

    likeliest_strength = smoothing.likeliest_strength
    smooth_rows = smoothing.smooth_rows
    gather_rows = smoothing.gather_rows

    running_sums = sums.running_sums
    running_quantiles = time.running_quantiles
    sweeps = time.sweeps

    effect_sums = effects.effect_sums
    linked_sums = effects.linked_sums

    count_matrix = counting.count_matrix
    add_to_matrix = counting.add_to_matrix
    count_margins = counting.count_margins
    sort_by_buckets = counting.sort_by_buckets
