"""Each row is encoded from the other folds. One pass fills a table of sums per (code, fold), which serves them all."""

from gpu_mte.arrays import Array
from gpu_mte.encoding.accumulators.summary import Cells, Summary, Unmergeable, leave_folds_out, summarise
from gpu_mte.encoding.keys.base import Key
from gpu_mte.encoding.reading.batch import Batch
from gpu_mte.encoding.schemes.base import Scheme, TargetRows, require_other_rows
from gpu_mte.encoding.schemes.folds import Folds
from gpu_mte.encoding.statistics.evidence import Evidence


class KFoldScheme(Scheme):
    def __init__(self, batch: Batch, folds: Folds) -> None:
        super().__init__(batch)
        self.folds, self.n_folds = folds, folds.count
        self.others, self.overall, self.baselines = {}, {}, {}
        for target in self.targets:
            self.others[target], self.overall[target] = self.other_folds(target, None, 1)
            require_other_rows(target.spec, self.settings, self.others[target])
            self.baselines[target] = self.baseline(target, self.others[target].map(lambda part: part[0]), by_row=False)

    def cross_fit(self, target: TargetRows, key: Key, codes: Array, size: int) -> tuple[Evidence, Summary]:
        table, total = self.other_folds(target, codes, size)
        strength = target.strength([(table, self.others[target])], self.n_folds)
        table.clear(slice(key.first_used_code(self.settings)))
        return Evidence(table, codes, self.folds.ids, self.baselines[target], strength), total

    def other_folds(self, target: TargetRows, codes: Array | None, size: int) -> tuple[Summary, Summary]:
        """For each (code, fold) the summary of the other folds, and for each code the total."""
        cells, response, backend = Cells(codes, size, self.folds.ids, self.n_folds), target.response, self.backend
        accumulators = target.accumulators(codes)
        if codes is not None and not accumulators:
            return leave_folds_out(Summary(backend.compact_sums(*cells, response)), backend)
        mergeable = [accumulator for accumulator in accumulators if not isinstance(accumulator, Unmergeable)]
        others, total = leave_folds_out(summarise(cells, response, mergeable, backend), backend)
        for accumulator in accumulators:
            if isinstance(accumulator, Unmergeable):
                of_others, of_all = accumulator.of_other_folds(cells, response, backend)
                others, total = others.with_part(accumulator, of_others), total.with_part(accumulator, of_all)
        return others, total
