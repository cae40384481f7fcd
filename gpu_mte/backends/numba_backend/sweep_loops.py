"""The loops of `sweeps.py`, which explains epochs and growth.

Tables are flat, and a cell begins with the number of its epoch. An empty array stands for None, so that a loop is
compiled once for each number of half-lives. `spans` is a tuple, for the compiler to unroll: the length of an epoch in
each half-life.
"""

from typing import Any

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numba_backend.jit import AHEAD, CACHED, helper, kernel, prefetch
from gpu_mte.backends.protocol import UNKNOWN

COUNT, LATEST, RECENT = 1, 2, 3
"""The places in a cell of `sweep_rows`."""

_1, _AHEAD, _COUNT, _LATEST, _RECENT = map(np.uint64, (1, AHEAD, COUNT, LATEST, RECENT))


@helper
def _root_of_fade(n_epochs: float, h: int, spans: Any, roots: Array) -> Any:
    """To be applied twice: the whole factor could round to zero where the faded sum does not."""
    return roots[np.uint64(n_epochs), h] if n_epochs < len(roots) else np.exp2(-n_epochs * spans[h] / 2)


@helper
def _enter_epoch(table: Array, cell: Any, first: Any, n_channels: Any, spans: Any, roots: Array, epoch: float) -> None:
    """Rescale a cell that is about to take a row of a later epoch."""
    at = cell + first
    for h in range(len(spans)):
        root, stop = _root_of_fade(epoch - table[cell], h, spans, roots), at + n_channels
        while at < stop:
            table[at] = table[at] * root * root
            at += _1
    table[cell] = epoch


@helper
def _add_label(
    table: Array, cell: Any, n_channels: Any, spans: Any, roots: Array, epoch: float, growth: Array, row: Any,
    weight: float, channel: Any, value: float, has_spread: bool,
) -> None:  # fmt: skip
    if epoch > table[cell]:
        _enter_epoch(table, cell, _1, n_channels, spans, roots, epoch)
    behind, at = table[cell] - epoch, cell + _1
    for h in range(len(spans)):
        grown = weight * growth[h, row]
        if behind:
            root = _root_of_fade(behind, h, spans, roots)
            grown = grown * root * root
        n = table[at]
        if has_spread and n > 0:
            distance = value - table[at + _1] / n
            table[at + _1 + _1] += grown * (n / (n + grown)) * distance * distance
        table[at] = n + grown
        table[at + channel] += grown * value
        at += n_channels


@helper
def _fetch(table: Array, code: Any, stride: Any) -> None:
    prefetch(table, np.uint64(code) * stride)
    prefetch(table, np.uint64(code) * stride + stride - _1)


@kernel
def sweep_labels(
    table: Array, spans: Any, roots: Array, epochs_per_tick: float, n_classes: int | None, has_spread: bool,
    codes: Array, times: Array, growth: Array, labels: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    first_used: int, strengths: Array, toward: Array, out: Array, is_known: Array,
) -> int:  # fmt: skip
    """Serves the readers from `start` to `stop`, then adds labels up to `last`. Returns how many are added by then."""
    width = _1 if n_classes is None else np.uint64(n_classes)
    n_channels = _1 + width + np.uint64(has_spread)
    stride = _1 + np.uint64(len(spans)) * n_channels
    overall, last_ahead = np.uint64(len(table)) - stride, len(codes) - AHEAD if len(table) * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        goal = last if reader == stop else usable[row] if len(usable) else reader
        while n_added < goal:
            other = np.uint64(n_added)
            if n_added < last_ahead:
                _fetch(table, codes[other + _AHEAD], stride)
            n_added += 1
            weight = weights[other] if len(weights) else 1.0
            if weight > 0:
                epoch = np.floor(times[other] * epochs_per_tick)
                channel = _1 if n_classes is None else _1 + np.uint64(labels[other])
                value = np.float64(labels[other]) if n_classes is None else 1.0
                label = epoch, growth, other, weight, channel, value
                _add_label(table, overall, n_channels, spans, roots, *label, has_spread)
                if len(codes):
                    _add_label(table, np.uint64(codes[other]) * stride, n_channels, spans, roots, *label, False)
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            _fetch(table, readers[row + _AHEAD], stride)
        cell, used = np.uint64(readers[row]) * stride, np.float64(readers[row] >= first_used)
        behind, at, column = np.floor(cutoffs[row] * epochs_per_tick) - table[cell], _1, np.uint64(0)
        for h in range(len(spans)):
            root, grown = used * _root_of_fade(behind, h, spans, roots) if behind > 0 else used, read_growth[h, row]
            n = table[cell + at] * root * root
            has_rows = n * 2.0**600 > grown * 2.0**-475  # Whether `n / grown` would round to more than zero.
            if len(is_known):
                is_known[h, row] = has_rows
            k = _1
            while k <= width:
                if len(toward):
                    prior = toward[column, row if toward.shape[1] > 1 else np.uint64(0)]
                else:
                    prior = table[overall + at + k] / table[overall + at]
                strength = strengths[column] * grown
                mean = (table[cell + at + k] * root * root + strength * prior) / (n + strength)
                out[column, row] = mean if has_rows else prior
                k += _1
                column += _1
            at += n_channels
    return n_added


@kernel
def sweep_rows(
    table: Array, spans: Any, roots: Array, epochs_per_tick: float,
    codes: Array, times: Array, growth: Array, weights: Array, n_added: int, last: int,
    readers: Array, cutoffs: Array, read_growth: Array, usable: Array, start: int, stop: int,
    read_times: Array, tick: float, count: Array, recent: Array, idle: Array,
) -> int:  # fmt: skip
    """As `sweep_labels`."""
    stride = _RECENT + np.uint64(len(spans))
    last_ahead = len(codes) - AHEAD if len(table) * 8 > CACHED else 0
    for reader in range(start, stop + 1):
        row = np.uint64(reader)
        goal = last if reader == stop else usable[row] if len(usable) else reader
        while n_added < goal:
            other = np.uint64(n_added)
            if n_added < last_ahead:
                _fetch(table, codes[other + _AHEAD], stride)
            n_added += 1
            if codes[other] == UNKNOWN:
                continue
            cell, time, weight = np.uint64(codes[other]) * stride, times[other], weights[other] if len(weights) else 1.0
            epoch = np.floor(time * epochs_per_tick)
            if epoch > table[cell]:
                _enter_epoch(table, cell, _RECENT, _1, spans, roots, epoch)
            table[cell + _COUNT] += weight
            table[cell + _LATEST] = table[cell + _LATEST] if table[cell + _LATEST] > time else time
            behind = table[cell] - epoch
            for h in range(len(spans)):
                root = _root_of_fade(behind, h, spans, roots) if behind else 1.0
                table[cell + _RECENT + np.uint64(h)] += weight * growth[h, other] * root * root
        if reader == stop:
            break
        if reader < last_ahead and len(usable):
            _fetch(table, readers[row + _AHEAD], stride)
        cell = np.uint64(readers[row]) * stride
        if len(count):
            count[0, row] = table[cell + _COUNT]
        if len(idle):
            idle[0, row] = (read_times[row] - table[cell + _LATEST]) * tick
        if len(recent):
            behind = np.floor(cutoffs[row] * epochs_per_tick) - table[cell]
            for h in range(len(spans)):
                root = _root_of_fade(behind, h, spans, roots) if behind > 0 else 1.0
                recent[h, row] = table[cell + _RECENT + np.uint64(h)] / read_growth[h, row] * root * root
    return n_added


@kernel
def copy_faded(
    cells: Array, first: int, spans: Any, roots: Array, epoch: float, factors: Array, skips_empty: bool, out: Array
) -> int:
    """`out`, (half-lives, cells, channels), gets the sums brought to `epoch`, times each half-life's factor.

    Returns how many cells it holds.
    """
    n_channels, n_copied = np.uint64(out.shape[2]), np.uint64(0)
    for cell in range(np.uint64(len(cells))):
        at, behind, weight = np.uint64(first), epoch - cells[cell, 0], 0.0
        for h in range(len(spans)):
            root, channel = _root_of_fade(behind, h, spans, roots), np.uint64(0)
            weight += cells[cell, at]
            while channel < n_channels:
                out[h, n_copied, channel] = cells[cell, at + channel] * factors[h] * root * root
                channel += _1
            at += n_channels
        n_copied += np.uint64(weight > 0 or not skips_empty)
    return int(n_copied)
