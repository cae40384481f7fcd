"""Target encoding one row at a time, from the definitions. It shares no code with the package."""

import math
from functools import cache

import numpy as np
from scipy.optimize import minimize_scalar


class Nested(tuple):
    """A key of a child column and then its parents, where a plain tuple is a cross."""


def statistic(stat, own, everyone, smooth, prior=None, toward=None, first_prior=math.nan):
    """One encoding. `own` and `everyone` are lists of (target, weight); `toward` is a cross's parent value."""
    own, everyone = ([(y, w) for y, w in rows if y == y and w > 0] for rows in (own, everyone))
    n, total = (sum(w for _, w in rows) for rows in (own, everyone))
    if smooth == "auto":
        variance = _squares(everyone) / total if everyone else 0
        smooth = _squares(own) / n / variance if own and variance > 1e-20 else 0
    fallback = first_prior if prior is None else prior
    if stat in ("min", "max"):
        toward = statistic("mean", [], everyone, 0, prior, toward, first_prior)
        return {"min": min, "max": max}[stat](y for y, _ in own) if own else toward
    if stat == "std":
        if toward is None:
            toward = math.sqrt(_squares(everyone) / max(total - 1, total / 2)) if everyone else math.nan
        freedom = max(n - 1, 0)
        if freedom < 1e-9:
            return toward
        return math.sqrt((freedom * _squares(own) / max(n - 1, n / 2) + smooth * toward**2) / (freedom + smooth))
    measure = _mean if stat == "mean" else lambda rows: _quantile(rows, 0.5 if stat == "median" else float(stat[1:]))
    if toward is None:
        toward = measure(everyone) if everyone and (prior is None or stat != "mean") else fallback
    return (n * measure(own) + smooth * toward) / (n + smooth) if own else toward


def encode(
    train,
    targets,
    rows,
    usable,
    *,
    weights=None,
    keys=None,
    stats=("mean",),
    smooth=0,
    prior=None,
    skip_missing=False,
    strength_from=None,
    seen=None,
    in_time=False,
    kind="continuous",
):
    """Encode `rows` (tuples of key values, None for missing) from `train` and its numeric `targets` columns.

    `usable(i)` gives, for row i, a dict from each training row that it may use to a factor on its weight.
    `strength_from(i)` gives the same for the "bayes" strength where that differs, or None for a strength of 1.
    `seen(i)` gives the rows that it counts, if not all, or for training rows all but itself.
    `in_time` makes weights relative to the rows in use, and not to all.
    """
    weights = weights or [1] * len(train)

    def weighed(factors):
        unit = unit_of(weights, targets[0], factors if in_time else range(len(train))) if smooth == "bayes" else 1
        return {j: weights[j] * factor / unit for j, factor in factors.items()}

    first_prior = {"continuous": math.nan, "binary": 1 / 2, "multiclass": 1 / len(targets)}[kind]  # With no label.
    keys = [(column,) for column in range(len(train[0]))] if keys is None else keys

    def matches(key, row):
        if skip_missing and any(row[column] is None for column in key):
            return set()
        return {j for j, other in enumerate(train) if all(other[column] == row[column] for column in key)}

    def strength(stat, key, y, i):
        if smooth != "bayes":
            return smooth
        sample = (strength_from or usable)(i)
        if sample is None:
            return 1
        cells = [tuple(other[column] for column in key) for other in train]
        cells = [None if skip_missing and None in cell else cell for cell in cells]  # Skipped rows form one group.
        found = bayes_strength(*zip(*((cells[j], y[j], w) for j, w in weighed(sample).items()), strict=True))
        return found if stat == "mean" else min(found, 10)

    def value(stat, key, i, y, allowed):
        row = rows[i]
        if stat == "logit":
            mean = np.clip(value("mean", key, i, y, allowed), 1e-6, 1 - 1e-6)
            return math.log(mean / (1 - mean))
        if stat == "var":
            return value("std", key, i, y, allowed) ** 2
        toward = None
        if isinstance(key, Nested):
            toward = value(stat, Nested(key[1:]) if len(key) > 2 else key[1:], i, y, allowed)
        elif len(key) > 1:
            counted = {j for j in allowed if y[j] == y[j] and weights[j] > 0}
            known = [column for column in key if matches((column,), row) & counted]
            toward = np.mean([value(stat, (column,), i, y, allowed) for column in known or key])
        same = matches(key, row)
        everyone = {j: (y[j], w) for j, w in weighed(allowed).items()}
        own = [pair for j, pair in everyone.items() if j in same]
        return statistic(stat, own, list(everyone.values()), strength(stat, key, y, i), prior, toward, first_prior)

    def count(stat, key, i):
        counted = [j for j in range(len(train)) if j != i or rows is not train] if seen is None else seen(i)
        same = matches(key, rows[i]) if len(key) > 1 else {j for j in counted if train[j][key[0]] == rows[i][key[0]]}
        own = sum(j in same for j in counted)
        return own if stat == "count" else own and own / len(counted)

    result = []
    for i in range(len(rows)):
        allowed, line = usable(i), []
        for key in keys:
            for stat in stats:
                if stat in ("count", "frequency"):
                    line.append(count(stat, key, i))
                else:
                    line += [value(stat, key, i, y, allowed) for y in targets]
        result.append(line)
    return np.array(result)


def unit_of(weights, y, rows):
    """Under "bayes", weights that are not all whole are divided by their mean over those of the rows that count."""
    counted = [weights[j] for j in rows if weights[j] > 0 and y[j] == y[j]]
    return 1 if all(w == int(w) for w in counted) else math.fsum(counted) / len(counted)


def last_checkpoint(pasts, weights, y):
    """The last of these growing sets of rows that came to count for 16, 64, ... rows, or None."""
    found, before = None, []
    for past in pasts:
        counted = [weights[j] for j in past if weights[j] > 0 and y[j] == y[j]]
        size = sum if all(w == int(w) for w in counted) else len
        if any(size(before) < 4**power <= size(counted) for power in range(2, 32)):
            found = past
        before = counted
    return found


def all_rows(n_rows):
    return lambda i: dict.fromkeys(range(n_rows), 1)


def other_folds(folds):
    return lambda i: {j: 1 for j, fold in enumerate(folds) if fold != folds[i]}


def the_past(times, delay=0, half_life=math.inf):
    return lambda i: {
        j: 0.5 ** ((times[i] - time) / half_life)
        for j, time in enumerate(times)
        if time < times[i] and time <= times[i] - delay
    }


def the_past_at_checkpoints(times, weights, y, delay=0, half_life=math.inf):
    """The past of the first row whose past reached the last mark that row i passed."""
    past = the_past(times, delay)

    def sample(i):
        earlier = sorted((j for j in range(len(times)) if times[j] <= times[i]), key=times.__getitem__)
        rows = last_checkpoint(map(past, earlier), weights, y)
        return rows and {j: 0.5 ** ((max(times[k] for k in rows) - times[j]) / half_life) for j in rows}

    return sample


def bayes_strength(keys, y, weights=None):
    """The ratio m of variances, within categories over between them, that makes the targets most likely."""
    rows = zip(keys, y, [1] * len(y) if weights is None else weights, strict=True)
    return _most_likely_ratio(tuple((key, y, w) for key, y, w in rows if y == y and w > 0))


@cache
def _most_likely_ratio(rows):
    """The random-intercept model with its full covariance matrix: a row of weight w has the error variance 1 / w."""
    total = sum(w for _, _, w in rows)
    ceiling = max(100, 0.05 * total)
    if len({y for _, y, _ in rows}) < 2:
        return ceiling
    keys, y, w = zip(*rows, strict=True)
    scaled = np.sqrt(w) * (np.array(y) - np.average(y, weights=w))
    shared = np.sqrt(np.outer(w, w)) * [[a == b for a in keys] for b in keys]
    # The covariance is I + shared / m, whose eigenvectors serve every m.
    eigenvalues, eigenvectors = np.linalg.eigh(shared)
    squares = (scaled @ eigenvectors) ** 2

    def loss(log_m):
        variances = 1 + np.multiply.outer(np.exp(-log_m), eigenvalues)
        return total * np.log((squares / variances).sum(axis=-1)) + np.log(variances).sum(axis=-1)

    grid = np.linspace(math.log(1e-3), math.log(1e8), 1000)
    losses = loss(grid)
    best = np.flatnonzero(losses <= losses.min() + 1e-9 * total)[-1]  # Of equally likely ones, the strongest.
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    return min(math.exp(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-10}).x), ceiling)


def _mean(rows):
    return math.fsum(y * w for y, w in rows) / math.fsum(w for _, w in rows)


def _squares(rows):
    mean = _mean(rows) if rows else 0
    return math.fsum(w * (y - mean) ** 2 for y, w in rows)


def _quantile(rows, level):
    """With whole weights, NumPy's quantile of repeated rows. Else a "row" is the middle of each unit of weight."""
    if all(w == int(w) for _, w in rows):
        return np.quantile([y for y, w in rows for _ in range(int(w))], level)
    ys, ends = sorted(y for y, _ in rows), np.cumsum([w for _, w in sorted(rows)])
    position, last = level * max(ends[-1] - 1, 0), max(ends[-1] - 0.5, ends[-1] / 2)
    row = math.floor(position + 1e-9)
    lower, upper = (ys[sum(ends <= min(middle, last) * (1 + 1e-9))] for middle in (row + 0.5, row + 1.5))
    return lower + (position - row) * (upper - lower)
