"""Quantiles of the rows so far, from a Fenwick tree for each code whose leaves are its rows in order of value."""

from collections.abc import Sequence

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, frozen, kernel, prefetch
from gpu_mte.backends.protocol import Response, Window
from gpu_mte.backends.quantiles import between, probe_depths
from gpu_mte.backends.threads import blocks


def running_quantiles(window: Window, response: Response, totals: Array, levels: Sequence[float]) -> Array:
    """`totals` is the weight that each reader may use."""
    n_rows, values = len(totals), frozen(response.values.astype(np.float64, copy=False))
    codes = frozen(np.zeros(n_rows, dtype=np.int32) if window.codes is None else window.codes)
    readers = codes if window.readers is None else frozen(window.readers)
    starts = np.append(0, np.bincount(codes, minlength=window.size).cumsum())
    leaves, sorted_values = np.empty(n_rows, dtype=np.int32), np.empty(n_rows)
    _place(values.argsort(), codes, values, starts.copy(), leaves, sorted_values)

    trees = starts, np.full(n_rows, 0.0), sorted_values
    rows = codes, leaves, frozen(response.weights)
    out, n_added = np.empty((n_rows, len(levels))), 0
    for block in blocks(n_rows, 2**14):
        total = totals[block]
        usable = np.arange(block.start, block.start + len(total)) if window.before is None else window.before[block]
        probes = np.array([probe_depths(total, level) for level in levels])
        n_added = _descend(*trees, *rows, n_added, readers[block], frozen(usable), probes.reshape(-1, len(total)))
        for column, (level, (lower, upper)) in enumerate(zip(levels, probes, strict=True)):
            out[block, column] = between(lower, upper, total, level)
    return out


@kernel
def _place(by_value: Array, codes: Array, values: Array, cursors: Array, leaves: Array, sorted_values: Array) -> None:
    for i in range(len(by_value)):
        if i + AHEAD < len(by_value):
            prefetch(codes, by_value[i + AHEAD])
            prefetch(values, by_value[i + AHEAD])
        row = by_value[i]
        leaves[row] = leaf = cursors[codes[row]]
        sorted_values[leaf] = values[row]
        cursors[codes[row]] = leaf + 1


@kernel
def _descend(
    starts: Array, trees: Array, sorted_values: Array, codes: Array, leaves: Array, weights: Array, n_added: int,
    readers: Array, usable: Array, probes: Array,
) -> int:  # fmt: skip
    """Replace each depth in `probes` by the value found there. Returns how many rows the trees then hold."""
    for reader in range(len(readers)):
        while n_added < usable[reader]:
            if n_added + AHEAD < len(codes):
                prefetch(starts, codes[n_added + AHEAD])
                prefetch(trees, leaves[n_added + AHEAD])
                prefetch(sorted_values, leaves[n_added + AHEAD])
            start = starts[codes[n_added]]
            node, length = leaves[n_added] - start + 1, starts[codes[n_added] + 1] - start
            while node <= length:
                trees[np.uint64(start + node - 1)] += 1.0 if weights is None else weights[n_added]
                node += node & -node
            n_added += 1
        start = starts[readers[reader]]
        length, top = starts[readers[reader] + 1] - start, 1
        while 2 * top < length:
            top *= 2
        for probe in range(len(probes)):
            depth, below, step = probes[probe, reader], 0, top
            while step:
                if below + step < length:
                    weight = trees[np.uint64(start + below + step - 1)]
                    depth, below = depth - weight * (weight <= depth), below + step * (weight <= depth)
                step >>= 1
            probes[probe, reader] = sorted_values[start + below] if length else 0.0
    return n_added
