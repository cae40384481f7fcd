"""One row's crosses where there are too many combinations for a dictionary and a finished value of each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_mte.arrays import Array
from gpu_mte.backends.numpy_backend import NumpyBackend
from gpu_mte.backends.protocol import Parent
from gpu_mte.encoding.accumulators.summary import Summary
from gpu_mte.encoding.fitted.lookup import Lookup
from gpu_mte.encoding.rare import without_rare
from gpu_mte.encoding.statistics.base import KeyStatistic, TargetStatistic
from gpu_mte.encoding.statistics.evidence import Activity


class ManyCrosses:
    """Works out the values from the sums on each call. To the statistics, each cross is a row with its own fold."""

    def __init__(self, lookups: Sequence[Lookup], parents: Array) -> None:
        """`parents` is (crosses, parents of each): their positions in what `values` is given."""
        self._first, self._parents, self._backend = lookups[0], parents.T, NumpyBackend()
        self._rows = np.arange(len(lookups), dtype="int32")
        self._counts = [lookup.state.sums[lookup.key].stored.counts for lookup in lookups]
        self._tables, self._evidence = [], []
        for by_cross in zip(*(lookup.evidence for lookup in lookups), strict=True):
            strength = None if by_cross[0].strength is None else np.concatenate([one.strength for one in by_cross])
            self._evidence.append(replace(by_cross[0], folds=self._rows, strength=strength))
            self._tables.append([one.table for one in by_cross])

    def values(self, codes: Sequence[int], parent_values: Array, are_known: Array) -> list[list[float]]:
        """What each `Lookup.values` would hold, from the parents' (columns, keys) and (targets, keys)."""
        layout, state = self._first.layout, self._first.state
        block = np.empty((layout.key_width, len(codes)))
        evidence = [
            replace(evidence, table=_gather(tables, codes))
            for evidence, tables in zip(self._evidence, self._tables, strict=True)
        ]
        if min_count := state.settings.min_count:
            evidence = [without_rare(one, min_count)[0] for one in evidence]
        for (stat, target), part in layout.parts.items():
            if isinstance(stat, KeyStatistic):
                counts = np.array([counts[code] for counts, code in zip(self._counts, codes, strict=True)], dtype=float)
                block[part] = stat.formula(Activity(counts, state.overall.counts, self._rows, self._backend))
            elif isinstance(stat, TargetStatistic):
                shift = state.targets[target].shift if stat.is_location else 0.0
                parents = [Parent(parent_values[part, at] - shift, are_known[None, target, at]) for at in self._parents]
                stat.write(evidence[target], parents, self._backend, block[part])
                block[part] += shift
        for column, derived, source in self._first.derived_columns:
            block[column] = derived.formula(block[source])
        return block.T.tolist()


def _gather(tables: Sequence[Summary], codes: Sequence[int]) -> Summary:
    cells = list(zip(tables, codes, strict=True))
    parts = {
        kind: np.array([table.parts[kind][code] for table, code in cells], dtype=float) for kind in tables[0].parts
    }
    return Summary(np.array([table.sums[code] for table, code in cells], dtype=float), parts)
