"""`crosses="auto"`: finding the combinations of columns that add out-of-fold signal.

On a sample of rows, the target is regressed on the columns' out-of-fold encodings. Crosses then join the
regression one at a time, best first, for as long as one explains more than chance and its cost in features
would. Whenever a pair joins, its extensions by one more column become candidates.
"""

import heapq
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from gpu_mte.arrays import Array, to_host
from gpu_mte.backends import FIRST, HOST, Backend, Parent, Response, Smoothing, parents_prior
from gpu_mte.encoding.accumulators import SPREAD, Cells, Summary, leave_folds_out, summarise
from gpu_mte.encoding.evidence import choose_strength
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.keys.combined import Cross
from gpu_mte.encoding.targets import Target

MAX_SAMPLE = 50_000
MAX_COLUMNS = 20
MAX_CLASSES = 6
MAX_CROSSES = 20
MAX_SINGLES = 0.7
"""The share of rows that may be alone in their cell. Beyond it, new rows would mostly meet unseen cells."""

# The first cross must clear a high bar, so that a table without interactions gets none. Once there is one,
# others are likely. Gains are shares of the remaining variance, for each column that a cross adds.
FALSE_ALARM_RATE = 0.05
FIRST_GAIN = 0.005
LATER_Z = 2.5
LATER_GAIN = 0.001

# A cross can also help with a negative slope, by taking off noise that it shares with the others. But with few cells
# or a weak slope, what shows is a fold's own targets, as what the other folds lack.
MIN_CELLS_TO_CORRECT = 100
CORRECTING_Z = 3.3  # One chance in two thousand.
N_SWEEPS = 3

_N_FOLDS = 5
_MOST_VALUES_KEPT = 2**23
"""Of the candidates' encodings, which every sweep looks at again."""

Members = tuple[Key, ...]


def search_crosses(
    codes: Mapping[Key, Array], targets: Sequence[Target], seed: int, backend: Backend, order: Array | None = None
) -> tuple[Key, ...]:
    """The chosen crosses, best first. The sample is drawn from the rows as `order` lists them, if it is given."""
    n_rows = len(targets[0].response.values)
    rows = backend.asarray(np.random.default_rng(seed).choice(n_rows, min(n_rows, MAX_SAMPLE), replace=False))
    rows = rows if order is None else order[rows]
    host = HOST if backend.on_device else backend
    regression = _Regression([_sample_response(target.response, rows) for target in targets], host)
    if n_rows < 4 * _N_FOLDS or not regression.residuals.any():
        return ()
    columns = {name: _renumber(to_host(column[rows]), host) for name, column in codes.items()}
    names = _shortlist(columns, regression)
    parents = {name: Parent(*regression.encode(columns[name])) for name in names}
    for parent in parents.values():
        regression.add(parent.values)

    pairs = list(combinations(names, 2))
    # Two rows of a cell each vouch for the other, which doubles the variance of the usual z-score.
    min_z = -ndtri(FALSE_ALARM_RATE / max(len(pairs), 1)) * 2**0.5
    width = sum(target.spec.width for target in targets)
    overfit = 5 * width / n_rows  # What the added columns cost a model that has few rows.
    min_gain = max(FIRST_GAIN * min(width, 5), overfit)

    chosen: list[Members] = []

    def cells_of(key: Members) -> Array:
        cells = columns[key[0]]
        for name in key[1:]:
            cells = _renumber(cells.astype(np.int64) * (columns[name].max() + 1) + columns[name], host)
        return cells

    kept: dict[Members, tuple[Array | None, int]] = {}

    def encode(key: Members) -> tuple[Array | None, int]:
        """The encoding, or None if too many rows are alone in their cells; and the number of cells."""
        if key in kept:
            return kept[key]
        cells, encoding = cells_of(key), None
        sizes = np.bincount(cells)
        if np.count_nonzero(sizes == 1) <= MAX_SINGLES * len(cells):
            encoding = regression.encode(cells, parents_prior([parents[name] for name in key]))[0].astype("float32")
        if len(kept) * regression.residuals.size < _MOST_VALUES_KEPT:
            kept[key] = encoding, len(sizes)
        return encoding, len(sizes)

    def rate(key: Members) -> _Candidate:
        (encoding, n_cells), gain, z = encode(key), 0.0, 0.0
        if encoding is not None:
            may_correct = chosen and n_cells >= MIN_CELLS_TO_CORRECT
            gain, z = regression.gain(encoding, CORRECTING_Z if may_correct else np.inf)
        # Rounding keeps the order of equal candidates the same on every backend.
        return _Candidate(-round(gain, 8) * (z > LATER_Z), [names.index(name) for name in key], z, key)

    queue = sorted(host.map(rate, pairs))
    if not any(-candidate.loss > min_gain and candidate.z > min_z for candidate in queue):
        return ()
    min_gain = max(LATER_GAIN * min(width, 5), overfit)
    tried: set[Members] = set()
    for sweep in range(N_SWEEPS):
        if sweep:  # A cross that said nothing at first may correct those that have joined since.
            queue = sorted(host.map(rate, [candidate.key for candidate in queue]))
        n_chosen = len(chosen)
        while queue and -queue[0].loss > min_gain and len(chosen) < MAX_CROSSES:
            key = heapq.heappop(queue).key
            fresh = rate(key)
            # Gains mostly fall as crosses join, so only the leader needs a second look.
            if -fresh.loss <= min_gain or (queue and fresh > queue[0]):
                heapq.heappush(queue, fresh)
                continue
            chosen.append(key)
            regression.add(encode(key)[0])
            for triple in (tuple(name for name in names if name in (*key, third)) for third in names):
                if len(triple) == 3 and len(key) == 2 and triple not in tried:
                    tried.add(triple)
                    heapq.heappush(queue, rate(triple))
        if len(chosen) in (n_chosen, MAX_CROSSES):
            break
    return tuple(Cross(*(member.given for member in members)) for members in chosen)


class _Candidate(NamedTuple):
    """Sorts best first."""

    loss: float
    """Minus the gain."""
    positions: list[int]
    z: float
    key: Members


class _Regression:
    """For each target column, a weighted least-squares fit on the encodings added so far."""

    def __init__(self, responses: Sequence[Response], host: Backend) -> None:
        n_rows = len(responses[0].values)
        self._folds = (np.arange(n_rows) % _N_FOLDS).astype(np.uint8)  # The sample is in random order.
        self._responses, self._host = responses, host
        self._overalls = [self._other_folds(None, response) for response in responses]
        columns, roots = [], []
        for values, weights, n_classes in responses:
            columns.append(values == np.arange(n_classes)[:, None] if n_classes else values[None])
            roots.append(np.broadcast_to(1.0 if weights is None else np.sqrt(weights), columns[-1].shape))
        self._roots = np.concatenate(roots)
        self._bases = np.empty((len(self._roots), 0, n_rows))
        self.residuals = np.concatenate(columns) * self._roots
        scale = np.linalg.norm(self.residuals, axis=1, keepdims=True)
        for fold in range(_N_FOLDS):  # A level for each fold, since each has a prior of its own.
            self.add(np.broadcast_to(self._folds == fold, self.residuals.shape))
        spread = np.linalg.norm(self.residuals, axis=1, keepdims=True)
        self.residuals *= (spread > 1e-9 * scale) / (spread + (spread == 0))

    def encode(self, cells: Array, toward: Array | None = None) -> tuple[Array, Array]:
        """(target columns, rows): the default encodings, and whether other folds have rows of the category."""
        out, is_known, start = np.empty(self.residuals.shape), np.empty(self.residuals.shape, dtype=bool), 0
        for response, overall in zip(self._responses, self._overalls, strict=True):
            part = slice(start, start := start + response.width)
            table, type = self._other_folds(cells, response), "multiclass" if response.n_classes else "continuous"
            strength = choose_strength("bayes", [(table, overall)], (_N_FOLDS, response.width), type, self._host)
            prior = overall.mean[0] if toward is None else toward[part].T
            self._host.smooth(Smoothing(table.sums, cells, self._folds, prior, toward is not None, strength), out[part])
            is_known[part] = table.n[cells, self._folds, 0] > 0
        return out, is_known

    def gain(self, encoding: Array, correcting_z: float = np.inf) -> tuple[float, float]:
        """The share of the remaining variance that an encoding would explain, and the z-score of that.

        Negative slopes count in place of positive ones only if their z-score passes `correcting_z`.
        """
        weighted, known, scale = self._project(encoding)
        slopes, z = _dot(weighted, self.residuals) * scale, 0.0  # The residuals have no part along the bases.
        variance = _dot(self.residuals, self.residuals).sum() + 1e-12
        if (slopes**2).sum() > LATER_GAIN * variance:  # Most candidates fail here, which halves their cost.
            by_row = (self._new_direction(weighted, known, scale) * self.residuals).sum(axis=0)
            z = float(slopes.sum() / (_dot(by_row, by_row) ** 0.5 + 1e-12))
        if -z > correcting_z:
            slopes, z = -slopes, -z
        return float((slopes.clip(0) ** 2).sum() / variance), z

    def add(self, encoding: Array) -> None:
        direction = self._new_direction(*self._project(encoding))
        self.residuals = self.residuals - direction * _dot(direction, self.residuals)[:, None]
        self._bases = np.concatenate([self._bases, direction[:, None]], axis=1)

    def _other_folds(self, codes: Array | None, response: Response) -> Summary:
        cells = Cells(codes, 1 if codes is None else codes.max() + 1, self._folds, _N_FOLDS)
        accumulators = [SPREAD] if codes is None and not response.n_classes else []
        return leave_folds_out(summarise(cells, response, accumulators, self._host), self._host)[0]

    def _project(self, encoding: Array) -> tuple[Array, Array, Array]:
        """The weighted encoding, its part along each basis, and one over the length of the rest, or else 0."""
        weighted = encoding * self._roots
        known, whole = _dot(self._bases, weighted[:, None]), _dot(weighted, weighted)
        rest = whole - _dot(known, known)
        return weighted, known, np.where(rest > 1e-10 * whole, rest, np.inf) ** -0.5

    def _new_direction(self, weighted: Array, known: Array, scale: Array) -> Array:
        """The part that the fit does not have yet, at unit length."""
        return (weighted - np.einsum("cb,cbr->cr", known, self._bases)) * scale[:, None]


def _dot(a: Array, b: Array) -> Array:
    """Along the last axis. Not by BLAS, whose threads take ten times as long when another process wants a core."""
    return np.einsum("...i,...i->...", a, b)


def _sample_response(response: Response, rows: Array) -> Response:
    """On the host, with amounts centred and the rarer classes joined into one."""
    values, weights, n_classes = (to_host(part) for part in response.take(rows))
    if n_classes > MAX_CLASSES:
        ranks = np.argsort(np.argsort(-np.bincount(values, weights, n_classes), kind="stable"))
        values, n_classes = np.minimum(ranks, MAX_CLASSES - 1).astype(np.int32)[values], MAX_CLASSES
    return Response(values if n_classes else values - values.mean(), weights, n_classes)


def _renumber(cells: Array, host: Backend) -> Array:
    return host.factorize(cells)[0] - FIRST


def _shortlist(columns: Mapping[Key, Array], regression: _Regression) -> list[Key]:
    """The columns worth crossing, in their own order. On wide data, those that say most alone."""
    names = [name for name, cells in columns.items() if cells.any()]
    if len(names) <= MAX_COLUMNS:
        return names
    ranked = sorted(names, key=lambda name: -round(regression.gain(regression.encode(columns[name])[0])[0], 8))
    return [name for name in names if name in ranked[:MAX_COLUMNS]]
