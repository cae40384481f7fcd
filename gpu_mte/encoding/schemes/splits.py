"""A separate fit for each split of a splitter whose training rows are not all the other rows."""

from collections.abc import Iterator

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators import Cells, Summary
from gpu_mte.encoding.batch import Batch
from gpu_mte.encoding.evidence import Evidence
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.schemes.base import Scheme, TargetRows, require_other_rows
from gpu_mte.encoding.schemes.folds import Folds


class SplitScheme(Scheme):
    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self.folds, self.baselines = folds, {}
        self._overalls = {target: list(self._each_split(target, None, 1)) for target in self.targets}
        for target, overalls in self._overalls.items():
            by_split = Summary.join(overalls).map(lambda part: part[:, 0])
            require_other_rows(target.spec, self.settings, by_split)
            self.baselines[target] = self.baseline(target, by_split, by_row=False)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        xp, ids = self.backend.xp, self.folds.ids
        strengths, pieces, tested = [], [], []
        for fold, table in enumerate(self._each_split(target, codes, size)):
            strengths.append(target.strength([(table, self._overalls[target][fold])], 1))
            table.clear(slice(key.first_used_code(self.settings)))
            tested.append(xp.flatnonzero(ids == fold))
            pieces.append(table.take(codes[tested[-1]]))
        cells = xp.empty(len(codes), dtype="int32")
        cells[xp.concatenate(tested)] = xp.arange(len(codes), dtype="int32")
        strength = None if strengths[0] is None else xp.concatenate(strengths)
        evidence = Evidence(Summary.join(pieces), cells, ids, self.baselines[target], strength)
        return evidence, self.total(target, codes, size)

    def _each_split(self, target: TargetRows, codes: Array | None, size: int) -> Iterator[Summary]:
        for rows in self.folds.train_rows or ():
            yield target.summarise(Cells(None if codes is None else codes[rows], size), target.response.take(rows))
