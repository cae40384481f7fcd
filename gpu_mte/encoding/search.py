"""`crosses="auto"`: finding the combinations of columns that add out-of-fold signal.

On a sample of rows, the columns' own effects are taken off the target. A candidate is then judged by how well
the other rows of a cell predict each row's residual. The best is kept and taken off too, until none is
significant. Whenever a pair is kept, its extensions by one more column become candidates.
"""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.special import chdtrc

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import numpy_keys
from gpu_mte.backends.protocol import FIRST, Backend
from gpu_mte.encoding.schema import Key
from gpu_mte.encoding.targets import Target

MAX_SAMPLE = 100_000
MAX_COLUMNS = 24
MAX_TARGET_COLUMNS = 6
MAX_CROSSES = 20
FALSE_ALARM_RATE = 0.05
"""For the whole search, on a target that no cross says anything about."""
MIN_GAIN = 2e-4
"""The share of the remaining variance that a cross must explain."""

_STRENGTH = 3.0


def search_crosses(
    codes: Mapping[Hashable, Array], targets: Sequence[Target], seed: int, backend: Backend
) -> tuple[Key, ...]:
    """The chosen crosses, best first."""
    n_rows = len(targets[0].response.values)
    rows = np.arange(n_rows)
    if n_rows > MAX_SAMPLE:
        rows = np.sort(np.random.default_rng(seed).choice(n_rows, MAX_SAMPLE, replace=False))
    residuals, counted = _sample_targets(targets, backend.asarray(rows))
    if not residuals.any():
        return ()
    kept_rows = backend.asarray(rows[counted])
    columns = {name: _renumber(to_host(column[kept_rows])) for name, column in codes.items()}
    names = _shortlist(columns, residuals)
    _remove_main_effects([columns[name] for name in names], residuals)

    pairs = list(combinations(names, 2))
    level = FALSE_ALARM_RATE / max(len(pairs), 1)

    def cells_of(key: Key) -> Array:
        cells = columns[key[0]]
        for name in key[1:]:
            cells = _renumber(cells * (columns[name].max() + 1) + columns[name])
        return cells

    def entry(key: Key) -> tuple[float, list[int]]:
        # Rounding keeps the order of equal candidates the same on every backend.
        return -round(_gain(cells_of(key), residuals, level), 9), [names.index(name) for name in key]

    queue = [entry(pair) for pair in pairs]
    heapq.heapify(queue)
    tried = {frozenset(pair) for pair in pairs}
    chosen: list[Key] = []
    while queue and len(chosen) < MAX_CROSSES:
        stale_gain, positions = heapq.heappop(queue)
        if -stale_gain < MIN_GAIN:
            break
        key = tuple(names[position] for position in positions)
        fresh = entry(key)
        if -fresh[0] < MIN_GAIN or (
            queue and fresh > queue[0]
        ):  # Gains mostly fall, so few need a second look.
            heapq.heappush(queue, fresh)
            continue
        chosen.append(key)
        _remove_effect(cells_of(key), residuals)
        for triple in (tuple(name for name in names if name in (*key, third)) for third in names):
            if len(triple) == 3 and frozenset(triple) not in tried:
                tried.add(frozenset(triple))
                heapq.heappush(queue, entry(triple))
    return tuple(chosen)


def _sample_targets(targets: Sequence[Target], rows: Array) -> tuple[Array, Array]:
    """Centred and scaled (target columns, counted rows), and which of the rows count."""
    parts, counted = [], np.zeros(len(rows), dtype=bool)
    for target in targets:
        values, weights, n_classes = (to_host(part) for part in target.response.take(rows))
        weights = np.ones(len(values)) if weights is None else weights
        if not weights.any():
            continue
        counted |= weights > 0
        columns = values[None]
        if n_classes:
            columns = (
                values == np.argsort(-np.bincount(values, weights), kind="stable")[:MAX_TARGET_COLUMNS, None]
            )
        centred = (columns - np.average(columns, axis=1, weights=weights)[:, None]) * np.sqrt(weights)
        parts.append(centred / (np.linalg.norm(centred) or 1.0))
    return np.concatenate(parts or [np.zeros((1, len(rows)))])[:, counted], counted


def _renumber(cells: Array) -> Array:
    return numpy_keys.factorize(cells)[0].astype(np.int64) - FIRST


def _shortlist(columns: Mapping[Hashable, Array], residuals: Array) -> list[Hashable]:
    """The columns worth crossing, in their own order. On wide data, those that say most alone."""
    names = [name for name, cells in columns.items() if 1 <= cells.max() < 0.9 * len(cells)]
    ranked = sorted(names, key=lambda name: -round(_gain(columns[name], residuals, 0.5), 9))
    return [name for name in names if name in ranked[:MAX_COLUMNS]]


def _remove_main_effects(columns: Sequence[Array], residuals: Array) -> None:
    """Backfitting. It fits in sample, which can only make a cross look worse, never better."""
    effects = [np.zeros((len(residuals), cells.max() + 1)) for cells in columns]
    for _ in range(5):
        for cells, effect in zip(columns, effects, strict=True):
            n = np.bincount(cells)
            step = (_cell_sums(cells, residuals) - _MAIN * effect) / (n + _MAIN)
            effect += step
            residuals -= step.take(cells, axis=1)


_MAIN = 10.0


def _remove_effect(cells: Array, residuals: Array) -> None:
    sums, n = _cell_sums(cells, residuals), np.bincount(cells)
    predicted = (sums.take(cells, axis=1) - residuals) / (n[cells] - 1 + _STRENGTH)
    slope = min((predicted * residuals).sum() / (predicted**2).sum(), 1.0)
    residuals -= _RATE * slope * (sums / (n + _STRENGTH)).take(cells, axis=1)


_RATE = 1.0


def _gain(cells: Array, residuals: Array, level: float) -> float:
    """The share of variance that each row's cell mates explain, or 0 if chance would at this `level`."""
    n = np.bincount(cells)
    squared = residuals**2
    sums, squares = _cell_sums(cells, residuals), _cell_sums(cells, squared)
    scale = (n > 1) / (n - 1 + _STRENGTH)
    agreement = (scale * (sums**2 - squares)).sum()
    if agreement <= 0:
        return 0.0
    # Under random signs, the agreement is about a shifted chi-square with these mean and variance.
    mean = (scale * squares).sum()
    variance = 2 * (scale**2 * (squares**2 - _cell_sums(cells, squared**2))).sum()
    if variance <= 0 or chdtrc(2 * mean**2 / variance, 2 * mean * (agreement + mean) / variance) > level:
        return 0.0
    predicted_squares = (scale**2 * ((n - 2) * sums**2 + squares)).sum()
    return float(agreement**2 / predicted_squares / squared.sum())


def _cell_sums(cells: Array, rows: Array) -> Array:
    return np.stack([np.bincount(cells, row) for row in rows])
