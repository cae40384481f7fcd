"""Features as of each row's time, by a loop over all pairs of rows. It shares no code with the package."""

import math
from dataclasses import dataclass

import numpy as np

from tests import oracle


@dataclass
class Rule:
    delay: float = 0
    refresh: float | None = None
    half_lives: tuple = (math.inf,)

    def cutoff(self, time):
        return time // self.refresh * self.refresh if self.refresh else time

    def is_usable(self, time, label_time, cutoff):
        return time < cutoff and time <= cutoff - self.delay and label_time <= cutoff


def encode(train, times, label_times, targets, rows, at, rule, *, keys, stats, weights=None, **params):
    """The features of `rows` at the times `at`. The other arguments are those of `oracle.encode`."""
    weights = weights or [1] * len(train)
    cutoffs = [rule.cutoff(time) for time in at]

    def usable(half_life):
        return lambda i: {
            j: 0.5 ** ((cutoffs[i] - times[j]) / half_life)
            for j in range(len(train))
            if rule.is_usable(times[j], label_times[j], cutoffs[i])
        }

    def strength_from(half_life):
        """The fewest labels, in the order in which they became usable, that reached the last of 16, 64, ..."""
        due = [max(time + max(rule.delay, 1), label_time) for time, label_time in zip(times, label_times, strict=True)]

        def sample(i):
            ends = sorted({due[j] for j in usable(half_life)(i)})
            prefixes = ([j for j in range(len(due)) if due[j] <= end] for end in ends)
            if not (members := oracle.last_checkpoint(prefixes, weights, targets[0])):
                return None
            newest = max(times[j] for j in members if weights[j] and targets[0][j] == targets[0][j])
            return {j: 0.5 ** (max(newest - times[j], 0) / half_life) for j in members}

        return sample

    def of_key(stat, key, half_life, i):
        seen = [j for j in range(len(train)) if times[j] < cutoffs[i]]
        own = [j for j in seen if all(train[j][column] == rows[i][column] for column in key)]
        if len(key) > 1 and params.get("skip_missing") and any(rows[i][column] is None for column in key):
            own = []
        if stat == "since_last":
            return at[i] - max(times[j] for j in own) if own else math.nan
        if stat == "recent_count":
            return sum(0.5 ** ((cutoffs[i] - times[j]) / half_life) for j in own)
        return len(own) if stat == "count" else len(own) and len(own) / len(seen)

    columns = []
    for key in keys:
        for stat in stats:
            fades = stat not in ("count", "frequency", "since_last", "min", "max")
            for half_life in rule.half_lives if fades else rule.half_lives[:1]:
                if stat in ("count", "frequency", "since_last", "recent_count"):
                    columns.append([[of_key(stat, key, half_life, i)] for i in range(len(rows))])
                    continue
                shared = {"weights": weights, "keys": [key], "stats": [stat], "strength_from": strength_from(half_life)}
                columns.append(oracle.encode(train, targets, rows, usable(half_life), in_time=True, **shared, **params))
    return np.concatenate(columns, axis=1)
